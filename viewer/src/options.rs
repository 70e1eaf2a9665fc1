//! What the window is opened with.

use egui::Theme;
use gradtape_recorder::format::EventId;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// What fills the middle of the window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pane {
    Graph,
    Values,
    Memory,
    Run,
    Diff,
    Layers,
}

/// Records a run that fails at the given path.
pub type Demo = Arc<dyn Fn(&Path) -> Result<(), String> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Options {
    pub trace: Option<PathBuf>,
    /// A second trace, to compare with the first.
    pub other: Option<PathBuf>,
    pub attempt: Option<u32>,
    /// Counting from 1.
    pub failure: Option<usize>,
    /// Where to begin, if not at the answer. With both, it is the same op in that step.
    pub step: Option<u64>,
    pub op: Option<EventId>,
    /// Of that op. By default it is that of the answer.
    pub rank: Option<u32>,
    /// By default, the one that shows the answer.
    pub pane: Option<Pane>,
    pub theme: Option<Theme>,
    /// Computes the values of a PyTorch trace that the engine cannot.
    pub python: Option<OsString>,
    pub demo: Option<Demo>,
    /// Where recent files and the theme are kept, if anywhere.
    pub settings: Option<PathBuf>,
}
