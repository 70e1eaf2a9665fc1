//! A driver's queue, with the pinned main memory through which everything reaches and leaves the device.

use crate::driver::{Buffer, Driver, Kernel, MOST_BUFFERS, Result};
use crate::job::Job;
use crate::measure::{MOST_AWAITED, TALLY_WORDS};
use gradtape_kernels::DeviceError;
use memmap2::{MmapMut, MmapRaw};

const RING_BYTES: usize = 8 << 20;
pub const TALLY_BYTES: usize = 8 * TALLY_WORDS;
/// Holds the longest program.
const JOB_BYTES: u64 = 1 << 20;

pub struct Queue {
    // The driver goes first, and waits for its queue as it does.
    pub driver: Box<dyn Driver>,
    /// The ring, and then a slot for each awaited tally. These pages are ours, so they outlive a dead context.
    pinned: MmapRaw,
    /// How much of the ring the queue may still be reading.
    used: usize,
    /// Each job overwrites the one before, in the queue's order.
    job: Buffer,
    words: Vec<u64>,
}

impl Queue {
    pub fn new(mut driver: Box<dyn Driver>) -> Result<Queue> {
        let bytes = RING_BYTES + MOST_AWAITED * TALLY_BYTES;
        let pinned = MmapRaw::from(MmapMut::map_anon(bytes).map_err(|_| DeviceError::OutOfMemory(bytes as u64))?);
        let mut queue = Queue { job: driver.allocate(JOB_BYTES)?, driver, pinned, used: 0, words: Vec::new() };
        // SAFETY: the queue drops its driver before its memory.
        unsafe { queue.driver.pin(queue.pinned.as_mut_ptr(), bytes) }.map(|()| queue)
    }

    pub fn wait(&mut self) -> Result {
        self.driver.wait().map(|()| self.used = 0)
    }

    /// The host waits only when it has come round the whole ring.
    fn reserve(&mut self, bytes: usize) -> Result<*mut u8> {
        if self.used + bytes > RING_BYTES {
            self.wait()?;
        }
        let start = self.pinned.as_mut_ptr().wrapping_add(self.used);
        self.used += bytes.next_multiple_of(64);
        Ok(start)
    }

    /// # Safety
    /// The target must lie in its buffer.
    pub unsafe fn write(&mut self, to: Buffer, offset: u64, bytes: &[u8]) -> Result {
        for (chunk, offset) in bytes.chunks(RING_BYTES).zip((offset..).step_by(RING_BYTES)) {
            let staged = self.reserve(chunk.len())?;
            // SAFETY: that part of the ring is pinned, and nothing else touches it before the next wait.
            unsafe {
                staged.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                self.driver.upload(staged, to, offset, chunk.len())?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// The source must lie in its buffer.
    pub unsafe fn read(&mut self, from: Buffer, offset: u64, bytes: u64, into: &mut Vec<u8>) -> Result {
        into.try_reserve(bytes as usize).map_err(|_| DeviceError::OutOfMemory(bytes))?;
        for start in (0..bytes).step_by(RING_BYTES) {
            let length = (bytes - start).min(RING_BYTES as u64) as usize;
            let staged = self.reserve(length)?;
            // SAFETY: that part of the ring is pinned, and is read only after the wait.
            unsafe {
                self.driver.download(from, offset + start, staged, length)?;
                self.wait()?;
                into.extend_from_slice(std::slice::from_raw_parts(staged, length));
            }
        }
        Ok(())
    }

    /// # Safety
    /// All that the job reaches must lie in its streams' buffers.
    pub unsafe fn launch(&mut self, kernel: Kernel, groups: u64, job: &Job) -> Result {
        if groups == 0 {
            return Ok(());
        }
        let groups =
            i32::try_from(groups).map_err(|_| DeviceError::Invalid("that is too much for one kernel".to_owned()))?;
        let mut words = std::mem::take(&mut self.words);
        job.encode(&mut words)?;
        let mut arguments = [self.job; 1 + MOST_BUFFERS];
        for (argument, stream) in arguments[1..].iter_mut().zip(&job.streams) {
            *argument = stream.buffer.unwrap_or(self.job);
        }
        assert!(8 * words.len() as u64 <= JOB_BYTES, "the contract bounds a program's length");
        // SAFETY: words are bytes too, the job fits its buffer, and the caller vouches for the rest.
        unsafe {
            self.write(self.job, 0, std::slice::from_raw_parts(words.as_ptr().cast(), 8 * words.len()))?;
            self.words = words;
            self.driver.launch(kernel, groups as u32, &arguments)
        }
    }

    fn slot(&self, ticket: u64) -> *mut u64 {
        self.pinned.as_mut_ptr().wrapping_add(RING_BYTES + (ticket % MOST_AWAITED as u64) as usize * TALLY_BYTES).cast()
    }

    /// # Safety
    /// The buffer must begin with a tally.
    pub unsafe fn send_tally(&mut self, from: Buffer, ticket: u64) -> Result {
        // SAFETY: the slot is pinned, and is only ever read by volatile loads.
        unsafe { self.driver.download(from, 0, self.slot(ticket).cast(), TALLY_BYTES) }
    }

    /// What a ticket's slot holds now. The device may be halfway through it.
    pub fn tally(&self, ticket: u64) -> [u64; TALLY_WORDS] {
        // SAFETY: the slot is aligned and ours, and any bits are words.
        std::array::from_fn(|word| unsafe { self.slot(ticket).add(word).read_volatile() })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.driver.release(self.job);
    }
}
