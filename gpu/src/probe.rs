//! Looking at another library's CUDA memory, in that library's context and stream.

use crate::driver::{Buffer, Result};
use crate::job::View;
use crate::{Gpu, cuda};
use gradtape_kernels::{DeviceError, Later, Layout, Measurement};
use std::ops::Range;

/// An [`Outbox`](gradtape_kernels::Outbox) for one borrowed stream. Its own memory comes from the driver, so the
/// other library's figures do not move.
pub struct Probe(Gpu);

fn within(range: &Range<u64>, storage: &Range<u64>) -> Result {
    match range.is_empty() || range.end <= storage.end - storage.start {
        true => Ok(()),
        false => Err(DeviceError::Invalid("the view does not lie in its storage".to_owned())),
    }
}

impl Probe {
    /// # Safety
    /// The stream must belong to that device's primary context, and outlive the probe.
    pub unsafe fn on_stream(device: usize, stream: usize) -> Result<Probe, String> {
        let description = cuda::describe_all()?.into_iter().nth(device).ok_or("the driver has no such device")?;
        let driver = cuda::open(device, Some(std::ptr::with_exposed_provenance_mut(stream)))?;
        Gpu::new(description, Box::new(driver)).map(Probe).map_err(|error| error.to_string())
    }

    /// Each view comes with the addresses of its storage. An input that is elsewhere is `None`.
    ///
    /// # Safety
    /// Those must be memory of this device when the stream gets there.
    pub unsafe fn measure_later(
        &mut self,
        tensor: (Range<u64>, &Layout),
        inputs: &[Option<(Range<u64>, &Layout)>],
        suspect: [bool; 3],
    ) -> Result<Later<Measurement>> {
        let view = |(storage, layout): &(Range<u64>, &Layout)| {
            within(&layout.span(), storage)?;
            Ok(View::new((!storage.is_empty()).then_some(Buffer(storage.start)), 0, layout))
        };
        let input = |it: &(_, &Layout)| Ok((view(it)?, it.1.is_dense().then(|| it.1.numel())));
        let inputs = inputs.iter().map(|it| it.as_ref().map(input).transpose()).collect::<Result<Vec<_>>>()?;
        self.0.queue_tally(view(&tensor)?, &inputs, suspect)
    }

    /// # Safety
    /// As for [`Probe::measure_later`].
    pub unsafe fn read_later(&mut self, storage: Range<u64>, part: Range<u64>) -> Result<Later<Vec<u8>>> {
        within(&part, &storage)?;
        // SAFETY: the part lies in the storage, which the caller vouches for.
        unsafe { self.0.queue.read_later(Buffer(storage.start), part.start, part.end - part.start) }
    }

    /// Settles the results that have arrived, with no call to the driver.
    pub fn collect(&mut self) {
        self.0.queue.collect();
    }

    /// Waits for the stream, and settles all results.
    pub fn wait(&mut self) -> Result {
        self.0.queue.wait()
    }
}
