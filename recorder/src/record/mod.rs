//! Recording a run. A front end describes each op before and after it runs, and this decides what the trace holds.
//!
//! ```text
//! call.begin(site)  add_input()...  before()   the op runs   add_output()...  after()
//! ```
//!
//! The [`Recording`] keeps up with the program, and the *ledger* makes the decisions. On the CPU they go in step. On
//! a GPU the ledger follows as far behind as the device does, so that nobody waits for it.

mod backlog;
mod call;
mod census;
mod collectives;
mod evidence;
mod fingerprint;
mod guard;
mod harm;
mod host;
mod intervals;
mod keyframes;
mod ledger;
mod near_miss;
mod observe;
mod ops;
mod passes;
mod recording;
mod signal;
mod sites;
mod spikes;
mod storages;
mod taint;
mod usage;

pub use call::{Call, OpNumber, Operand, Produced};
pub use host::Host;
pub use intervals::Intervals;
pub use keyframes::Budgets;
pub use observe::Route;
pub use recording::Recording;
pub use storages::Handle;

use crate::Harmless;
use ledger::Ledger;

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The name of the front end.
    pub source: String,
    pub world_size: u32,
    pub job: String,
    pub restarts: u32,
    pub harmless: Vec<Harmless>,
    pub budgets: Budgets,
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
