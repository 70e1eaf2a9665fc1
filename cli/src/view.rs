//! `gradtape view`.

use crate::args::View;
use crate::ask::no_such_op;
use crate::no_window::write_page;
use crate::render;
use anyhow::{Error, Result, bail};
use gradtape_debugger::Node;
use gradtape_debugger::diagnose::{Question, diagnose};
use gradtape_engine::raw::Output;
use gradtape_recorder::format::EventId;
use gradtape_recorder::remote;
use std::ffi::OsString;

/// The desktop viewer. The executable brings it, so that the Python module, which uses this library in every training
/// process, links no window library. `python` is the one that replays.
pub trait Window {
    fn screenshot(&self, view: &View, python: OsString, output: &Output) -> Result<(), String>;
    /// Returns when the window is closed, or with the reason why none opened.
    fn open(&self, view: &View, python: OsString) -> Result<(), String>;
}

/// A number that was mistyped is better told in the terminal than in a window.
fn check(view: &View) -> Result<()> {
    let has_numbers = view.failure.is_some() || view.step.is_some() || view.op.is_some();
    let Some(trace) = view.trace.as_ref().filter(|_| has_numbers) else { return Ok(()) };
    let run = gradtape_debugger::attempts::open(trace, view.attempt)?;
    if view.failure.is_some() {
        diagnose(&run, &Question { failure: view.failure, ..Question::default() })?;
    }
    if let Some(op) = view.op.filter(|&op| run.ranks.iter().all(|rank| Node::get(rank, EventId(op)).is_none())) {
        bail!(no_such_op(op));
    }
    if let Some(step) = view.step.filter(|&step| run.ranks.iter().all(|it| it.steps.events_in(step).is_none())) {
        bail!("the run ended before step {step}");
    }
    Ok(())
}

pub fn run(view: &View, window: Option<&dyn Window>, python: OsString) -> Result<i32> {
    // A password is asked for here, in the terminal, and the window then shares the connection.
    let traces = [&view.trace, &view.other].into_iter().flatten().filter(|trace| !trace.exists());
    let _connected = traces.map(remote::open).collect::<Result<Vec<_>, _>>()?;
    check(view)?;
    let Some(window) = window else { return write_page(view, "this gradtape was built without the viewer") };
    let Some(file) = &view.screenshot else {
        return window.open(view, python).map_or_else(|why| write_page(view, &why), |()| Ok(0));
    };
    window.screenshot(view, python, &view.force.output(file)?).map_err(Error::msg)?;
    let shown = "It discloses what the window shows, which may be real values, source lines and paths.";
    let _ = render::text(&format!("Wrote {}. {shown}", file.display())).write_to(std::io::stderr());
    Ok(0)
}
