//! A run as one HTML file that needs no server and no network.
//!
//! `gradtape-debugger` gives the answer, lays out every picture of the graph, and redacts all text as for a report. The
//! scripts in `assets` only draw. The tests are in `tests/page`, in a real browser.
//!
//! This crate is internal to gradtape, and has no stable interface.

mod answer;
mod drawing;
mod file;
mod focus;
mod graph;
mod layers;
mod memory;
mod ops;
mod place;
mod threads;
mod timeline;

pub use focus::Options;

use focus::Focus;
use gradtape_debugger::report::{Redactor, rounded_diagnosis};
use gradtape_debugger::words::counted;
use gradtape_debugger::{Error, Run};
use graph::Graph;
use serde_json::json;

const MOST_BYTES: usize = 1_900_000;

pub const DISCLOSES: &str = "It discloses what a report's text does: source lines, the names of files, modules and \
    parameters, shapes, marks and error messages, with statistics to 2 digits. It holds no tensor.";

pub fn page(run: &Run, options: &Options) -> Result<String, Error> {
    let diagnosis = rounded_diagnosis(run, &options.question)?;
    let focus = Focus::new(run, &diagnosis, options)?;
    let (redactor, rank) = (Redactor::new(run, focus.rank), focus.rank);
    let (badge, tone) = diagnosis.badge();
    let ranks = if run.ranks.len() > 1 { format!(", rank {} of {}", rank.number, run.ranks.len()) } else { "".into() };
    let around_the_graph = || {
        json!({
            "name": run.trace.name(),
            "verdict": diagnosis.verdict,
            "badge": [badge, tone],
            "about": format!("{} on {}{ranks}", counted(diagnosis.coverage.ops, "op"), run.framework()),
            "answer": answer::answer(&diagnosis, &redactor, rank.number),
            "memory": memory::memory(&diagnosis, &redactor, rank.number),
            "timeline": timeline::timeline(&focus, &diagnosis, &redactor),
            "layers": layers::layers(rank, diagnosis.failure.as_ref()),
            "environment": Vec::from_iter(redactor.environment()),
            "discloses": DISCLOSES,
        })
    };
    let (mut data, graph) = threads::together(around_the_graph, || Graph::load(&focus));
    let mut drawn = graph.draw(&redactor);
    loop {
        data["graph"] = drawn.facts();
        let html = file::html(&data, &drawn.boxes, &drawn.pictures);
        if html.len() <= MOST_BYTES || !drawn.halve() {
            run.trace.check_connection()?;
            return Ok(html);
        }
    }
}
