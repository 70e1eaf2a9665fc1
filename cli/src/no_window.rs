//! `gradtape view` where no window can open.

use crate::args::{DEFAULT_TRACE, View};
use crate::render;
use anyhow::{Context, Result, ensure};
use gradtape_debugger::attempts;
use gradtape_debugger::diagnose::Question;
use gradtape_recorder::format::EventId;
use gradtape_recorder::remote::login_here;
use std::io::stderr;
use std::path::{Path, PathBuf, absolute};

/// Writes the page, and tells how to see it or the trace from another machine.
pub fn write_page(view: &View, why: &str) -> Result<i32> {
    ensure!(view.other.is_none(), "{why}, and a page shows one run. `gradtape diff` compares two as text");
    let trace = view.trace.as_deref().unwrap_or(Path::new(DEFAULT_TRACE));
    let run = attempts::open(trace, view.attempt)?;
    let file = PathBuf::from(run.trace.name()).with_extension("html");
    let output = run.spare(&file).map_err(Into::into).and_then(|()| view.force.output(&file));
    let output =
        output.with_context(|| format!("{why}, and `gradtape export --format html -o FILE` is needed, since"))?;
    let question = Question { failure: view.failure, ..Question::default() };
    let options = gradtape_page::Options { question, step: view.step, op: view.op.map(EventId), rank: None };
    let page = gradtape_page::page(&run, &options)?;
    output.write(|file| file.write_all(page.as_bytes()))?;
    let (file, login) = (absolute(file)?, login_here());
    let from_afar = |path: &Path| render::quoted(&format!("{login}:{}", path.display()));
    let address =
        if run.trace.is_remote() { render::quoted(&trace.to_string_lossy()) } else { from_afar(&absolute(trace)?) };
    let commands = [
        (format!("scp {} .", from_afar(&file)), "fetch the page"),
        (format!("gradtape view {address}"), "open the whole trace in the viewer, through ssh"),
    ];
    let done = format!("Wrote {}, a page for any browser, since {why}.\n{}", file.display(), gradtape_page::DISCLOSES);
    let _ = render::from_your_own_machine(&done, commands).write_to(stderr());
    Ok(0)
}
