//! Getting records to the disk without holding up the training thread.

mod disk;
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
mod status;

pub use folder::{FolderError, RankFolder, begin_attempt};
pub(crate) use folder::{attempt_number, rank_number};
pub use launch::{Launch, Process};
pub use pack::Pack;
pub use postscript::{add_postscript, watch_exit_status};
pub(crate) use queue::Space;
pub use queue::Writer;
pub(crate) use retention::Priority;
pub use share::{LEAST_MAX_BYTES, Share};
pub(crate) use status::why_stopped;
