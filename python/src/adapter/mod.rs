//! The PyTorch adapter's native half: it turns what the dispatch mode sees into calls on a `Recording`.
//!
//! Anything that happens once for an op, a line or a module is asked of the Python half, the *bridge*, and cached.

mod accessor;
mod allocator;
mod arguments;
mod autograd;
mod bridge;
mod collectives;
mod deep_graphs;
mod dispatch;
mod dlpack;
mod draws;
mod faults;
mod host;
mod memory;
mod modules;
mod places;
mod probes;
mod recorder;
mod schema;
mod shortage;
mod termination;
mod threads;

pub use recorder::Recorder;
pub use threads::{Threads, measure};

use gradtape_recorder::format::NameId;
use gradtape_recorder::record::{Call, OpNumber, Recording};
use pyo3::prelude::*;
use std::sync::Arc;

/// All that a recording in progress knows. Only one thread at a time has it.
struct State {
    recording: Recording,
    bridge: Arc<bridge::Bridge>,
    memory: memory::Memory,
    allocator: allocator::Allocator,
    shortages: shortage::Shortages,
    schemas: schema::Schemas,
    places: places::Places,
    modules: modules::Modules,
    autograd: autograd::Autograd,
    constants: arguments::Constants,
    groups: collectives::Groups,
    #[expect(clippy::vec_box, reason = "a call is large, and moves several times for each op")]
    spare_calls: Vec<Box<Call>>,
    /// The last op that raised since the last update, and its message.
    last_error: Option<(OpNumber, String)>,
    /// The site of the op that is under way.
    running: Option<NameId>,
}

/// An object's identity. A table keyed by it must keep the object alive, or learn of its death.
fn address<T>(object: &Bound<'_, T>) -> usize {
    object.as_ptr() as usize
}
