//! `gradtape view`.

use crate::args::{Pane, Theme, View};
use crate::ask::no_such_op;
use crate::no_window::write_page;
use crate::render;
use anyhow::{Error, Result, bail};
use gradtape_debugger::Node;
use gradtape_debugger::diagnose::{Question, diagnose};
use gradtape_recorder::format::EventId;
use gradtape_recorder::remote;
use gradtape_viewer::{self as viewer, Options};
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

const WINDOW: [u32; 2] = [1600, 950];
const PICTURE: [u32; 2] = [1920, 1080];

/// In a process of its own, since a recording takes charge of its process's signals and panics.
fn demo(own_python: Option<&OsStr>, trace: &Path) -> Result<(), String> {
    let run = || {
        let mut command = Command::new(own_python.map_or_else(std::env::current_exe, |python| Ok(python.into()))?);
        command.args(own_python.iter().flat_map(|_| ["-m", "gradtape"])).args(["demo", "-o"]).arg(trace).output()
    };
    match run() {
        Ok(done) if done.status.success() => Ok(()),
        Ok(done) => Err(String::from_utf8_lossy(&done.stderr).trim().to_owned()),
        Err(error) => Err(format!("cannot run the demo: {error}")),
    }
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

/// `own_python` is the interpreter that this is running in, if any, and `python` the one that replays.
pub fn run(view: &View, own_python: Option<OsString>, python: OsString) -> Result<i32> {
    // A password is asked for here, in the terminal, and the window then shares the connection.
    let traces = [&view.trace, &view.other].into_iter().flatten().filter(|trace| !trace.exists());
    let _connected = traces.map(remote::open).collect::<Result<Vec<_>, _>>()?;
    check(view)?;
    let options = Options {
        step: view.step,
        op: view.op.map(EventId),
        rank: None,
        trace: view.trace.clone(),
        other: view.other.clone(),
        attempt: view.attempt,
        failure: view.failure,
        pane: view.pane.map(|pane| match pane {
            Pane::Graph => viewer::Pane::Graph,
            Pane::Values => viewer::Pane::Values,
            Pane::Memory => viewer::Pane::Memory,
            Pane::Run => viewer::Pane::Run,
            Pane::Layers => viewer::Pane::Layers,
        }),
        theme: view.theme.map(|theme| viewer::Theme::from_dark_mode(matches!(theme, Theme::Dark))),
        python: Some(python),
        demo: Some(Arc::new(move |trace| demo(own_python.as_deref(), trace))),
        settings: viewer::settings_file(),
    };
    if let Some(file) = &view.screenshot {
        viewer::screenshot(options, view.size.unwrap_or(PICTURE), &view.force.output(file)?).map_err(Error::msg)?;
        let shown = "It discloses what the window shows, which may be real values, source lines and paths.";
        let _ = render::text(&format!("Wrote {}. {shown}", file.display())).write_to(std::io::stderr());
    } else if !viewer::has_display() {
        return write_page(view, "there is no display to open a window on");
    } else if let Err(why) = viewer::open_window(options, view.size.unwrap_or(WINDOW)) {
        return write_page(view, &format!("no window could be opened ({})", why.trim_end_matches('.')));
    }
    Ok(0)
}
