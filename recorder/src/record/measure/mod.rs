//! Asking devices for statistics, and joining them to their events whenever they come.
//!
//! Events leave in the order that they came. By the time that an op's statistics arrive, later ops may have overwritten
//! or freed its tensors. So an event that has to wait takes a [`Snapshot`]: the statistics and the small values that
//! later stages are likely to need, requested in the device's own order. Those stages read memory through a [`Moment`],
//! which answers from the snapshot, or from memory that has not changed since.

mod collectives;
mod fingerprint;
mod inspect;
mod live;
mod moment;
mod queue;
mod snapshot;
mod storages;
#[cfg(test)]
mod tests;

pub(super) use collectives::{Delivery, InFlight};
pub use inspect::{element_at, positions};
pub(super) use moment::Moment;
pub(super) use snapshot::Snapshot;
pub(super) use storages::{Storage, Storages, Unseen};

use super::event::{Event, Note};
use super::{Call, Handle, Host, Running};
use crate::format::{NameId, Role};
use live::Live;
use moment::Past;
use queue::Queue;
use std::sync::Arc;

pub(super) struct Measure {
    live: Live,
    queue: Queue,
}

impl Measure {
    /// With a seed, for tests, the CPU acts as a device whose answers come late.
    pub fn new(undo_bytes: u64, delay_seed: Option<u64>) -> Measure {
        Measure { live: Live::new(undo_bytes, delay_seed.is_some()), queue: Queue::new(delay_seed) }
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.queue.is_full()
    }

    /// No event that is still to come out means it.
    pub fn free_handle(&mut self) -> Handle {
        self.live.free_handle()
    }

    pub fn bytes(&self, storage: Handle) -> u64 {
        self.live[storage].bytes
    }

    pub fn role(&self, storage: Handle) -> Option<Role> {
        self.live[storage].role
    }

    pub fn is_on_device(&self, storage: Handle) -> bool {
        self.live[storage].on_device
    }

    /// Whether no op has taken or given it.
    pub fn is_new(&self, storage: Handle) -> bool {
        self.live[storage].is_new
    }

    pub fn live_bytes(&self, is_wanted: impl Fn(Option<NameId>) -> bool) -> u64 {
        self.live.bytes(is_wanted)
    }

    /// Whether all earlier events must be through before this op, which is about to overwrite what a keyframe may need.
    pub fn must_wait_for(&mut self, call: &Call, host: &mut dyn Host) -> bool {
        self.live.loses_old_values(call) && self.is_late(call.input_storages.iter().copied(), host)
    }

    fn is_late(&self, mut storages: impl Iterator<Item = Handle>, host: &mut dyn Host) -> bool {
        !self.is_idle()
            || storages.any(|storage| self.live[storage].on_device && (self.queue.delays() || host.queues(storage)))
    }

    /// Gives the note back if there is nothing for it to wait behind.
    pub fn push_note(&mut self, note: Note) -> Option<Note> {
        self.live.note(&note);
        if self.is_idle() {
            self.live.is_through(&note);
            return Some(note);
        }
        self.queue.push(Event::Note(note), Some(self.live.empty_snapshot().into()));
        None
    }

    /// With `keeps_up`, the op waits for whatever is read of its inputs. Call [`Measure::op_runs`] before it runs.
    pub fn push_op(&mut self, call: Box<Call>, running: &mut Running, keeps_up: bool, host: &mut dyn Host) {
        let is_late = self.is_late(call.input_storages.iter().copied(), host);
        running.copied_bytes = live::largest_copied_output(&call);
        running.inputs = is_late.then(|| Arc::new(self.live.snapshot_of_inputs(&call, keeps_up, host)));
        let snapshot = running.inputs.clone().map(|inputs| self.live.empty_snapshot().after(Some(inputs)));
        self.live.op_begins(&call);
        self.queue.push(Event::OpBegins(call), snapshot.map(Box::new));
    }

    pub fn op_runs(&mut self) {
        self.live.op_runs();
    }

    pub fn push(&mut self, mut event: Event, host: &mut dyn Host) {
        self.live.before(&mut event);
        let snapshot = match &mut event {
            Event::OpEnds(running) => {
                let is_late = running.inputs.is_some() || self.is_late(running.result_storages(), host);
                is_late.then(|| self.live.snapshot_of_outputs(running, host).after(running.inputs.take()))
            }
            event => {
                let is_late = self.is_late(event.views().iter().map(|view| view.storage), host);
                is_late.then(|| self.live.snapshot_of(event.views(), host))
            }
        };
        self.live.after(&event);
        self.queue.push(event, snapshot.map(Box::new));
    }

    /// Returns false if a device reports an error.
    pub fn wait(&mut self, host: &mut dyn Host) -> bool {
        self.queue.has_been_awaited();
        host.wait()
    }

    /// The next event, if its results have arrived.
    #[inline]
    pub fn pop(&mut self) -> Option<(Event, Option<Box<Snapshot>>)> {
        self.queue.pop().inspect(|popped| match popped {
            (Event::Note(note), _) => self.live.is_through(note),
            (Event::OpEnds(running), Some(snapshot)) => self.live.site_gave(running.site, snapshot),
            _ => {}
        })
    }

    /// Memory as it was for the event that has just come out.
    pub fn moment<'a>(&'a self, snapshot: Option<&'a Snapshot>, host: &'a mut dyn Host) -> Moment<'a> {
        Moment::new(snapshot.map(|snapshot| Past { snapshot, live: &self.live, later: &self.queue }), host)
    }
}
