//! Getting records to the disk without holding up the training thread.

mod files;
mod folder;
mod launch;
mod pack;
mod postscript;
mod queue;

pub(crate) use folder::attempt_number;
pub use folder::{FolderError, RankFolder, begin_attempt};
pub use launch::Launch;
pub use pack::Pack;
pub use postscript::add_postscript;
pub use queue::Writer;
