//! Tying what the allocator does to the ops and storages that it does it for.

use super::{Recorder, Turn};
use crate::allocator::Step;
use crate::device::State;
use gradtape_recorder::format::{AllocatorAction, AllocatorEvent, EventId};
use gradtape_recorder::record::Handle;

impl Recorder {
    /// Says which storage a block that was just allocated became.
    pub(super) fn name_block(&mut self, address: u64, storage: Handle) {
        let made_it =
            |step: &&mut AllocatorEvent| (step.action, step.address) == (AllocatorAction::BlockAlloc, address);
        if let Some(step) = self.steps.iter_mut().rfind(made_it) {
            step.storage = Some(self.recording.storage_id(storage));
        }
    }

    pub(super) fn write_steps(&mut self, op: Option<EventId>) {
        for step in self.steps.drain(..) {
            self.recording.allocator_event(AllocatorEvent { op, ..step });
        }
    }
}

impl State {
    fn take_allocator_steps(&mut self, storage: Option<EventId>) {
        let capacity = self.allocator.memory().capacity;
        let (Some(recorder), Some(steps)) = (&mut self.recorder, &mut self.allocator.steps) else { return };
        recorder.steps.extend(steps.drain(..).map(|Step { action, address, bytes, requested_bytes }| {
            let capacity_bytes = (action == AllocatorAction::Refused).then_some(capacity);
            let (device, stream, op) = (recorder.device, 0, None);
            AllocatorEvent { action, device, address, bytes, requested_bytes, capacity_bytes, stream, op, storage }
        }));
    }

    /// The steps wait to learn their op and their storage.
    pub fn note_allocator_steps(&mut self) {
        self.take_allocator_steps(None);
    }

    pub fn note_free(&mut self, handle: Option<Handle>) {
        let storage = handle.and_then(|handle| {
            self.turn(|Turn { recorder, .. }| {
                let id = recorder.recording.storage_id(handle);
                recorder.recording.free_storage(handle);
                id
            })
        });
        self.take_allocator_steps(storage);
        if self.recorder.as_ref().is_some_and(|recorder| recorder.running_ops == 0) {
            self.turn(|turn| turn.recorder.write_steps(None));
        }
    }
}
