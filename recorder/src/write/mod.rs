//! Getting records to the disk without holding up the training thread.

mod disk;
mod earlier;
mod files;
mod folder;
mod launch;
mod merge;
mod pack;
mod postscript;
mod priority;
mod queue;
mod retention;
mod share;
mod writer;

pub use folder::{FolderError, RankFolder, begin_attempt};
pub use launch::{Launch, Process};
pub use pack::Pack;
pub use postscript::{add_postscript, watch_exit_status};
pub(crate) use priority::Priority;
pub use share::{LEAST_MAX_BYTES, Share};
pub(crate) use writer::Space;
pub use writer::Writer;
