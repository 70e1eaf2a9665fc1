//! Recording a run. A front end tells a [`Recording`] what happens, and stages take each event in one direction:
//!
//! ```text
//! front end ─► measure ─► steps ─► detect, learning ─► capture ─► write
//! ```
//!
//! - `measure` asks a device for statistics, and holds each event back until they have come. The CPU's come at once.
//! - `steps` divides the run into passes and steps.
//! - `detect` raises flags: harm, skipped updates, spikes and near misses.
//! - `learning` counts what becomes of parameters and gradients, and keeps the layers' history.
//! - `capture` keeps what a replay needs, and makes a keyframe of it when a flag asks for one.
//! - The `journal` hands records to [`crate::write`], along with the accounts of `memory`.
//!
//! Only `pipeline` knows more than one stage.

mod call;
mod capture;
mod detect;
mod event;
mod handle;
mod host;
mod intervals;
mod journal;
mod learning;
mod measure;
mod memory;
mod pipeline;
mod recording;
mod sites;
mod steps;
#[cfg(test)]
mod testing;

pub use call::{Call, OpNumber, Operand, Produced, Running};
pub use capture::Budgets;
pub use event::Route;
pub use handle::Handle;
pub use host::{Host, ViewOf};
pub use intervals::Intervals;
pub use learning::Optimizing;
pub use measure::{element_at, positions};
pub use recording::Recording;

use crate::Harmless;
use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The name of the front end.
    pub source: String,
    pub world_size: u32,
    pub job: String,
    pub restarts: u32,
    pub harmless: Vec<Harmless>,
    pub budgets: Budgets,
    /// The steps whose values the user wants.
    pub keep: Vec<u64>,
    /// The front end gives the same bits every time, so a replay can run on from a keyframe through later steps.
    pub runs_on: bool,
    /// Being recorded may keep the front end from adding gradients in place.
    pub joins_out_of_place: bool,
    /// Say at the start that a failure will be replayable, and not only that it will not.
    pub tells_all: bool,
}

/// What there is left to tell the user when a recording has ended.
pub struct Closed {
    pub notices: Vec<String>,
    /// Why the trace could not be written.
    pub failure: Option<String>,
}

fn size(range: &Range<u64>) -> u64 {
    range.end - range.start
}
