//! Opening a trace: a folder or a packed file, finished or growing, whole or damaged.
//!
//! A trace is data from strangers. Nothing here trusts a length, follows a link or opens a path that a record names.

mod archives;
mod chunks;
mod error;
mod rank;
mod records;
mod regions;
mod scan;
mod skipped;
mod source;
mod steps;
mod trace;

pub(crate) use chunks::Chunk;
pub use error::OpenError;
pub use rank::{Gap, Keyframe, Rank};
pub use regions::Regions;
pub(crate) use source::{Elsewhere, Source, read_at};
pub use steps::{NumberedPass, Steps};
pub use trace::Trace;
