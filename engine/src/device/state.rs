//! What a device's lock guards.

use super::recorder::{Locked, Recorder, say};
use crate::allocator::{Allocator, Block, Driver, Memory, segment_bytes};
use crate::conventions::Conventions;
use crate::error::error;
use crate::{Error, Result};
use bytesize::ByteSize;
use gradtape_kernels::{self as kernels, Segment};
use gradtape_recorder::record::{Handle, Recording};
use std::panic::{AssertUnwindSafe, catch_unwind};

const PANICKED: &str = "a bug in gradtape made it panic";

pub(crate) struct State {
    pub kernels: Box<dyn kernels::Device>,
    pub allocator: Allocator,
    recorder: Option<Recorder>,
    pub generator: Generator,
    pub conventions: Conventions,
}

/// All that decides what a random op gives.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Generator {
    pub seed: u64,
    pub draw: u64,
}

impl Driver for Box<dyn kernels::Device> {
    fn allocate(&mut self, bytes: u64) -> Option<Segment> {
        self.as_mut().allocate(bytes).ok()
    }

    fn release(&mut self, segment: Segment) {
        self.as_mut().release(segment);
    }
}

impl State {
    pub fn new(kernels: Box<dyn kernels::Device>, capacity: u64) -> State {
        let (generator, conventions) = Default::default();
        State { kernels, allocator: Allocator::new(capacity), recorder: None, generator, conventions }
    }

    pub fn allocate(&mut self, bytes: u64) -> Result<Block> {
        let block = self.allocator.allocate(bytes, &mut self.kernels);
        self.note_allocator_steps(None);
        if block.is_none() {
            // A device that has failed refuses memory too.
            self.kernels.wait()?;
        }
        block.ok_or_else(|| {
            let Memory { allocated, reserved, capacity, .. } = self.allocator.memory();
            let [wanted, capacity, used, cached, largest] =
                [bytes, capacity, allocated, reserved - allocated, self.allocator.largest_free()].map(ByteSize);
            let segment = ByteSize(segment_bytes(bytes));
            let message = format!(
                "out of memory on {}: no room for {wanted}, which needs a segment of {segment}. Of {capacity}, \
                 tensors hold {used}, and {cached} is cached in pieces of at most {largest}",
                self.kernels.name()
            );
            Error::out_of_memory(bytes, message)
        })
    }

    pub fn begin_recording(&mut self, recording: Recording, recheck_share: f64) {
        self.allocator.steps = Some(Vec::new());
        self.recorder = Some(Recorder::new(recording, &*self.kernels, recheck_share));
    }

    /// Whatever goes wrong in `work` ends the recording, and never the run.
    pub fn record<T>(&mut self, work: impl FnOnce(&mut Locked) -> T) -> Option<T> {
        let mut locked = self.recorder.as_mut()?.lock(&mut *self.kernels, self.allocator.memory());
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut locked)));
        locked.recording().take_notices().into_iter().for_each(say);
        let failure = if outcome.is_ok() { locked.recording().failure() } else { Some(PANICKED) };
        if let Some(failure) = failure.map(str::to_owned) {
            self.end_recording(Some(failure)).unwrap_or_else(say);
        }
        outcome.ok()
    }

    /// Hands over what the allocator has done, for `storage` if that is known already.
    pub fn note_allocator_steps(&mut self, storage: Option<Handle>) {
        let capacity = self.allocator.memory().capacity;
        if let (Some(recorder), Some(steps)) = (&mut self.recorder, &mut self.allocator.steps) {
            recorder.note_steps(steps.drain(..), capacity, storage);
        }
    }

    pub fn note_free(&mut self, storage: Option<Handle>) {
        self.note_allocator_steps(storage);
        self.record(|locked| locked.free_storage(storage));
    }

    /// A fault that the recording took from the device, and owes to the program.
    pub fn take_fault(&mut self) -> Result<()> {
        let Some(recorder) = &mut self.recorder else { return Ok(()) };
        recorder.take_fault(&mut *self.kernels)
    }

    pub fn end_recording(&mut self, gave_up: Option<String>) -> Result<()> {
        self.allocator.steps = None;
        let Some(recorder) = self.recorder.take() else { return Ok(()) };
        let close = || recorder.close(gave_up.clone(), &mut *self.kernels, self.allocator.memory());
        let failure = catch_unwind(AssertUnwindSafe(close)).unwrap_or(Some(PANICKED.to_owned()));
        gave_up.or(failure).map_or(Ok(()), |reason| Err(error!(File: "recording stopped: {reason}")))
    }

    pub fn close_recording(&mut self) {
        self.end_recording(None).unwrap_or_else(say);
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.close_recording();
    }
}
