//! Reading a trace on another machine.
//!
//! The user's own `ssh` runs `gradtape serve` there. That lists the headers of the trace's chunks, and sends the payloads
//! that are asked for. All else happens here, so the other machine is trusted no more than a file is.

mod address;
mod cache;
mod link;
mod listing;
mod protocol;
mod server;
mod ssh;

pub use address::{Address, login_here};
pub use link::check_connections;
pub use server::serve;

use crate::read::{OpenError, Trace};
use std::path::Path;

/// Opens a trace on this machine, or on another if the path is an [`Address`].
pub fn open(path: impl AsRef<Path>) -> Result<Trace, OpenError> {
    let path = path.as_ref();
    match Address::of(path) {
        Some(address) => link::Link::to(&address)?.trace(path),
        None => Trace::open(path),
    }
}
