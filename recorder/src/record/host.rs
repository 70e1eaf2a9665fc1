use super::Handle;
use crate::format::{Facts, Names, Op};
use gradtape_kernels::{Later, Layout, Measurement, Stats};
use std::ops::Range;

pub type ViewOf<'a> = (Handle, &'a Layout);

/// The front end's memory. Each method fails softly, since a storage can be gone or unreadable.
pub trait Host {
    /// The whole storage, if it is in main memory.
    fn bytes(&mut self, storage: Handle) -> Option<&[u8]>;

    /// This may wait for a device.
    fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats>;

    /// Appends a range of the storage's bytes, from any device.
    fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool;

    /// The bytes that a random op wrote to one of its outputs, drawn again from the generator's state before it.
    fn redraw(&mut self, _op: &Op, _names: &Names, _output: usize, _generator: &[u8]) -> Option<Vec<u8>> {
        None
    }

    /// The dropout mask that never left an op's kernel, likewise, if it takes at most so many bytes.
    fn redraw_mask(&mut self, _op: &Op, _names: &Names, _generator: &[u8], _most_bytes: u64) -> Option<Vec<u8>> {
        None
    }

    /// The settings that change results, as they stand.
    fn settings(&mut self) -> Facts {
        Facts::new()
    }

    /// Whether this storage is on a device that takes requests, and answers in its own time.
    fn queues(&mut self, _storage: Handle) -> bool {
        false
    }

    /// Asks for a view as the ops so far will leave it. `None` unless its device takes requests. The other arguments
    /// are as for [`gradtape_kernels::Outbox::measure_later`].
    fn measure_later(&mut self, _view: ViewOf, _inputs: &[ViewOf], _suspect: [bool; 3]) -> Option<Later<Measurement>> {
        None
    }

    /// Likewise its bytes.
    fn copy_later(&mut self, _storage: Handle, _range: Range<u64>) -> Option<Later<Vec<u8>>> {
        None
    }

    /// Settles the results that have arrived.
    fn collect(&mut self) {}

    /// Waits for the rest. Returns false if a device reports an error.
    fn wait(&mut self) -> bool {
        true
    }
}
