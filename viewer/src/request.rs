//! What a pane asks of the window.

use crate::keys::Command;
use gradtape_debugger::inspect::Values;
use std::path::PathBuf;
use std::sync::Arc;

pub(crate) enum Request {
    Command(Command),
    Open(PathBuf, Option<u32>),
    Demo,
    /// Show this element of the selected op's result.
    Element(Vec<u64>),
    SaveTensor(Arc<Values>),
    Tell(String),
}
