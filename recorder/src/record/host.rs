use super::Handle;
use crate::format::{Facts, Names, Op};
use gradtape_kernels::{Later, Layout, Stats};
use std::ops::Range;

/// The front end's memory. Each method fails softly, since a storage can be gone or unreadable.
pub trait Host {
    /// The whole storage, if it is in main memory.
    fn bytes(&mut self, storage: Handle) -> Option<&[u8]>;

    /// This may wait for a device.
    fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats>;

    /// Appends a range of the storage's bytes, from any device.
    fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool;

    /// A copy that is made at every step in case it is needed, and so is not worth a wait.
    fn copy_at_hand(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        self.copy(storage, range, into)
    }

    /// The bytes that a random op wrote to one of its outputs, drawn again from the generator's state before it.
    fn redraw(&mut self, _op: &Op, _names: &Names, _output: usize, _generator: &[u8]) -> Option<Vec<u8>> {
        None
    }

    /// The settings that change results, as they stand.
    fn settings(&mut self) -> Facts;

    /// Whether the next two give this storage's results with no wait.
    fn queues(&mut self, _storage: Handle) -> bool {
        false
    }

    /// The statistics of a view, as the ops so far will leave it.
    fn measure_later(&mut self, storage: Handle, layout: &Layout) -> Later<Stats> {
        Later::settled(self.measure(storage, layout))
    }

    /// Likewise its bytes.
    fn copy_later(&mut self, storage: Handle, range: Range<u64>) -> Later<Vec<u8>> {
        let mut copy = Vec::new();
        Later::settled(self.copy(storage, range, &mut copy).then_some(copy))
    }

    /// Settles the results that have arrived.
    fn collect(&mut self) {}

    /// Waits for the rest. Returns false if a device reports an error.
    fn wait(&mut self) -> bool {
        true
    }
}
