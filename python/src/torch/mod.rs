//! The native half of the PyTorch front end: it turns what the dispatch mode sees into calls on a `Recording`.
//!
//! Anything that happens once for an op, a line or a module is asked of the Python half, the *bridge*, and cached.

mod accessor;
mod allocator;
mod arguments;
mod autograd;
mod bridge;
mod collectives;
mod context;
mod deep_graphs;
mod devices;
mod dlpack;
mod draws;
mod errors;
mod host;
mod last_words;
mod modules;
mod ops;
mod places;
mod recorder;
mod regions;
mod schema;
mod shared;
mod shortage;
mod sites;
mod storages;
mod tensors;
mod threads;

pub use recorder::Recorder;
pub use regions::RegionCall;
pub use threads::{Threads, measure};

use pyo3::prelude::*;

/// An object's identity. A table keyed by it must keep the object alive, or learn of its death.
fn address<T>(object: &Bound<'_, T>) -> usize {
    object.as_ptr() as usize
}
