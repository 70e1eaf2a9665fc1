//! The viewer, as `gradtape view` asks for it.

use gradtape_cli::{Pane, Theme, View, Window};
use gradtape_engine::raw::Output;
use gradtape_recorder::format::EventId;
use gradtape_viewer::{self as viewer, Options};
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

const WINDOW: [u32; 2] = [1600, 950];
const PICTURE: [u32; 2] = [1920, 1080];

pub struct Desktop;

/// In a process of its own, since a recording takes charge of its process's signals and panics.
fn demo(trace: &Path) -> Result<(), String> {
    match std::env::current_exe().and_then(|own| Command::new(own).args(["demo", "-o"]).arg(trace).output()) {
        Ok(done) if done.status.success() => Ok(()),
        Ok(done) => Err(String::from_utf8_lossy(&done.stderr).trim().to_owned()),
        Err(error) => Err(format!("cannot run the demo: {error}")),
    }
}

fn options(view: &View, python: OsString) -> Options {
    Options {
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
        demo: Some(Arc::new(demo)),
        settings: viewer::settings_file(),
    }
}

impl Window for Desktop {
    fn screenshot(&self, view: &View, python: OsString, output: &Output) -> Result<(), String> {
        viewer::screenshot(options(view, python), view.size.unwrap_or(PICTURE), output)
    }

    fn open(&self, view: &View, python: OsString) -> Result<(), String> {
        if !viewer::has_display() {
            return Err("there is no display to open a window on".to_owned());
        }
        let opened = viewer::open_window(options(view, python), view.size.unwrap_or(WINDOW));
        opened.map_err(|why| format!("no window could be opened ({})", why.trim_end_matches('.')))
    }
}
