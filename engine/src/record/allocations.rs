//! Tying what the allocator does to the ops and storages that it does it for.

use super::{Locked, Recorder};
use crate::allocator::Step;
use crate::device::State;
use gradtape_recorder::format::{AllocatorAction, AllocatorEvent};
use gradtape_recorder::record::{Handle, OpNumber};

impl Recorder {
    /// Says which storage a block that was just allocated became.
    pub(super) fn name_block(&mut self, address: u64, storage: Handle) {
        let made_it = |step: &AllocatorEvent| (step.action, step.address) == (AllocatorAction::BlockAlloc, address);
        if let Some((_, named)) = self.steps.iter_mut().rfind(|(step, _)| made_it(step)) {
            *named = Some(storage);
        }
    }

    pub(super) fn write_steps(&mut self, op: Option<OpNumber>) {
        for (step, storage) in self.steps.drain(..) {
            self.recording.allocator_event(step, op, storage);
        }
    }
}

impl State {
    fn take_allocator_steps(&mut self, handle: Option<Handle>) {
        let capacity = self.allocator.memory().capacity;
        let (Some(recorder), Some(steps)) = (&mut self.recorder, &mut self.allocator.steps) else { return };
        recorder.steps.extend(steps.drain(..).map(|Step { action, address, bytes, requested_bytes }| {
            let capacity_bytes = (action == AllocatorAction::Refused).then_some(capacity);
            let (device, stream, op, storage) = (recorder.device, 0, None, None);
            (
                AllocatorEvent { action, device, address, bytes, requested_bytes, capacity_bytes, stream, op, storage },
                handle,
            )
        }));
    }

    /// The steps wait to learn their op and their storage.
    pub fn note_allocator_steps(&mut self) {
        self.take_allocator_steps(None);
    }

    pub fn note_free(&mut self, handle: Option<Handle>) {
        self.take_allocator_steps(handle);
        self.record(|Locked { recorder, .. }| {
            if recorder.running_ops == 0 {
                recorder.write_steps(None);
            }
            if let Some(handle) = handle {
                // The handle may be another storage's by the time that these are written.
                recorder.steps.iter_mut().for_each(|(_, named)| _ = named.take_if(|named| *named == handle));
                recorder.recording.free_storage(handle);
            }
        });
    }
}
