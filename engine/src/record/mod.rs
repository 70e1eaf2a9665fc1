//! Telling a device's recording what the engine does.

mod environment;
mod exits;
mod flags;
mod ops;
mod recheck;
mod training;

pub use flags::{Flags, parse_max_size, parse_share, parse_size, parse_step, typed_dtype, typed_path};
pub use ops::{DTYPE_NAMES, GENERATOR_BYTES};

use crate::context::Context;
use crate::device::Locked;
use crate::{Device, Error, Tensor};
use gradtape_recorder::record::Operand;
use std::panic::Location;

impl Locked<'_> {
    /// The recording hears of a storage when it first meets it, so it never hears of an op's workspace.
    fn operand(&mut self, tensor: &Tensor) -> Operand {
        let storage = tensor.storage();
        let new = || self.new_storage(storage.address(), storage.bytes, storage.block.map(|block| block.id));
        Operand::plain(*storage.seen.lock().get_or_insert_with(new), tensor.layout().clone())
    }
}

impl Device {
    /// Puts a note of the program's own into the trace, if there is one.
    pub fn mark(&self, text: &str) {
        self.record(|locked| locked.recording().mark(text.to_owned()));
    }

    /// Keeps the values of the step that is under way, so that it replays. After an optimizer's step that is the next
    /// one. Does nothing unless recording.
    pub fn keep(&self) {
        self.record(|locked| locked.with_host(|recording, host| recording.keep(host)));
    }

    /// Records an error that no op raised, unless it comes from one that did. Unlike a `Stray`, it gets a keyframe,
    /// and keeps its facts about memory and the device.
    #[track_caller]
    pub(crate) fn blame(&self, error: Error) -> Error {
        let (context, line) = (Context::current(), Location::caller());
        if !context.lowering {
            self.record(|locked| locked.blame(&error, &context, line));
        }
        error.at(context.lines(line).next())
    }
}
