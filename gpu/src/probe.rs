//! Looking at another library's CUDA memory, in that library's context and streams.

use crate::cuda::{self, Streams};
use crate::driver::{Buffer, Result};
use crate::item::{Item, Located};
use crate::queue::Queue;
use crate::report::agree;
use gradtape_kernels::{DType, DeviceError, Later, Layout, Measurement, Serial, View};

/// With more at work since the last wait, a new one has to wait for them.
const MOST_BUSY_STREAMS: usize = 16;

/// An [`Outbox`](gradtape_kernels::Outbox) for one device. Its own memory comes from the driver, so the other library's
/// figures do not move. Requests gather until [`Probe::submit`], and then share launches.
pub struct Probe(Queue<Streams>);

/// Small numbers in any dtype, with a NaN near the start.
fn sample_bytes() -> Vec<u8> {
    let byte = |at: u32| (at.wrapping_mul(at).wrapping_mul(0x9e37_79b1) >> 24) as u8 & 0xbf;
    (0..36_000).map(|at| if (16..24).contains(&at) { 0xff } else { byte(at) }).collect()
}

impl Probe {
    /// This waits for the whole device, and compares the kernels with the CPU's.
    pub fn open(device: usize) -> Result<Probe, String> {
        let description = cuda::describe_all()?.into_iter().nth(device).ok_or("the driver has no such device")?;
        let streams = Streams::open(device, MOST_BUSY_STREAMS)?;
        if streams.has_a_rival_context() {
            return Err("the program has a CUDA context of its own".to_owned());
        }
        let mut probe = Queue::new(Box::new(streams), &description).map(Probe).map_err(|error| error.to_string())?;
        probe.check().map(|()| probe).map_err(|error| error.to_string())
    }

    fn check(&mut self) -> Result {
        let (bytes, line) = (sample_bytes(), |dtype, length| Layout::contiguous(dtype, &[length]));
        let transposed =
            Layout { strides: [1, 32].into_iter().collect(), ..Layout::contiguous(DType::BF16, &[32, 20]) };
        let others = [DType::F16, DType::F64, DType::I64, DType::Bool].map(|dtype| line(dtype, 301));
        // Alone and together, which takes each of the kernels.
        for layouts in [vec![line(DType::F32, 9000)], [&others[..], &vec![transposed; 5]].concat()] {
            let address = self.0.show(&bytes)?;
            // SAFETY: each layout lies in the bytes, which the device can read until the wait.
            let ask = |layout| unsafe { self.measure_later(Located { address, layout }, &[], [false; 3]) };
            let answers = layouts.iter().map(ask).collect::<Result<Vec<_>>>()?;
            self.0.wait()?;
            for (layout, answer) in layouts.iter().zip(answers) {
                let truth = View::new(&bytes, layout).ok().map(|view| view.stats(&Serial));
                if !answer.get().zip(truth).is_some_and(|(ours, truth)| agree(ours.stats, truth, 1e-5 * truth.rms)) {
                    return Err(DeviceError::Invalid(format!("they disagree with the CPU about a sample of {layout}")));
                }
            }
        }
        Ok(())
    }

    /// Makes it the stream of the requests that follow. Returns false if it is being captured, so that there can be none.
    ///
    /// # Safety
    /// The stream must belong to the device's primary context, and stay as it is until those have been submitted.
    pub unsafe fn use_stream(&mut self, stream: usize) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        unsafe {
            if self.0.driver.is_capturing(stream)? {
                return Ok(false);
            }
            if stream != self.0.driver.current() {
                self.0.submit()?;
                while !self.0.driver.switch_to(stream) {
                    self.0.wait()?;
                }
            }
        }
        Ok(true)
    }

    /// An input that is elsewhere is `None`.
    ///
    /// # Safety
    /// The views must be memory of this device until they are submitted, and when the stream gets there.
    pub unsafe fn measure_later(
        &mut self,
        tensor: Located,
        inputs: &[Option<Located>],
        suspect: [bool; 3],
    ) -> Result<Later<Measurement>> {
        // SAFETY: the caller vouches for it.
        unsafe { self.0.measure_later(Item::measuring(tensor, inputs, suspect)?) }
    }

    /// # Safety
    /// As for [`Probe::measure_later`].
    pub unsafe fn read_later(&mut self, address: u64, bytes: u64) -> Result<Later<Vec<u8>>> {
        // SAFETY: the caller vouches for it.
        unsafe { self.0.read_later(Buffer(address), 0, bytes) }
    }

    /// Launches the requests so far. Call it before the other library queues anything more.
    pub fn submit(&mut self) -> Result {
        self.0.submit()
    }

    /// Settles the results that have arrived, with no call to the driver. Returns whether that is all of them.
    pub fn collect(&mut self) -> bool {
        self.0.collect()
    }

    /// Settles all results, with a wait if any has not arrived.
    pub fn wait(&mut self) -> Result {
        self.0.wait_for_answers()
    }
}
