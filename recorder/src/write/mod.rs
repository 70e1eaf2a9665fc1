//! Getting records to the disk without holding up the training thread.

mod earlier;
mod files;
mod folder;
mod launch;
mod merge;
mod pack;
mod postscript;
mod queue;
mod retention;
mod share;

pub(crate) use folder::attempt_number;
pub use folder::{FolderError, RankFolder, begin_attempt};
pub use launch::{Launch, Process};
pub use pack::Pack;
pub use postscript::{add_postscript, watch_exit_status};
pub(crate) use queue::Space;
pub use queue::Writer;
pub(crate) use retention::Worth;
pub use share::{DEFAULT_MAX_BYTES, LEAST_MAX_BYTES, Share};
