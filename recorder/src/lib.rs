//! The gradtape trace.
//!
//! - [`mod@format`] defines the records and their framing, as `docs/reference/format.md` specifies them.
//! - [`record`] turns a front end's ops into records: statistics, harm, passes and keyframes.
//! - [`mod@write`] compresses and stores records off the training thread.
//! - [`read`] opens a trace, whole or damaged.
//! - [`remote`] opens one on another machine, through ssh.
//! - [`pool`] lays out an allocator's blocks from its steps, for a census and for a diagnosis alike.
//! - [`secrets`] keeps tokens, keys and passwords out of every record.
//! - [`semantics`] says how non-finite values pass through an op, on which recording and diagnosis must agree.

pub mod format;
mod harmless;
mod home;
mod lock;
pub mod pool;
pub mod read;
pub mod record;
pub mod remote;
pub mod secrets;
pub mod semantics;
pub mod write;

pub use harmless::Harmless;
pub use home::expand_home;
