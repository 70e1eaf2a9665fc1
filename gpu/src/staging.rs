//! A driver's queue, with the pinned main memory through which everything reaches and leaves the device.

use crate::driver::{Buffer, Driver, Kernel, MOST_BUFFERS, Result};
use crate::job::Job;
use crate::report::{REPORT_BYTES, REPORT_WORDS, Request};
use gradtape_kernels::{DeviceError, Later, Measurement};
use memmap2::{MmapMut, MmapRaw};
use std::collections::VecDeque;

const RING_BYTES: usize = 8 << 20;
/// Holds the longest program.
const JOB_BYTES: u64 = 1 << 20;
/// A driver's own queue is shorter than this, so the host is never this far ahead.
const MOST_AWAITED: u64 = 1 << 13;

enum Awaited {
    Report(Request, Later<Measurement>),
    /// Where in the ring they will be.
    Bytes(std::ops::Range<usize>, Later<Vec<u8>>),
}

pub struct Queue {
    // The driver goes first, and waits for its queue as it does.
    pub driver: Box<dyn Driver>,
    /// The ring, and then a slot for each awaited report. These pages are ours, so they outlive a dead context.
    pinned: MmapRaw,
    /// How much of the ring the queue may still be reading.
    used: usize,
    /// Each job overwrites the one before, in the queue's order.
    job: Buffer,
    words: Vec<u64>,
    /// In the queue's order.
    awaited: VecDeque<Awaited>,
    next_ticket: u64,
    /// Tickets up to this one have left their slots.
    settled_ticket: u64,
}

impl Queue {
    pub fn new(mut driver: Box<dyn Driver>) -> Result<Queue> {
        let bytes = RING_BYTES + MOST_AWAITED as usize * REPORT_BYTES;
        let pinned = MmapRaw::from(MmapMut::map_anon(bytes).map_err(|_| DeviceError::OutOfMemory(bytes as u64))?);
        let (job, words, awaited) = (driver.allocate(JOB_BYTES)?, Vec::new(), VecDeque::new());
        let mut queue = Queue { job, driver, pinned, used: 0, words, awaited, next_ticket: 1, settled_ticket: 0 };
        // SAFETY: the queue drops its driver before its memory.
        unsafe { queue.driver.pin(queue.pinned.as_mut_ptr(), bytes) }.map(|()| queue)
    }

    pub fn wait(&mut self) -> Result {
        let mut waited = self.driver.wait();
        if let Err(DeviceError::Fault(fault)) = &mut waited {
            fault.is_late = true;
        }
        self.collect();
        self.settle(self.awaited.len(), waited.is_ok());
        waited.map(|()| self.used = 0)
    }

    /// Copies have no seal, but one that was queued before a report arrives before it.
    pub fn collect(&mut self) {
        let request = |(at, awaited): (usize, &Awaited)| match awaited {
            Awaited::Report(request, _) => Some((at, *request)),
            Awaited::Bytes(..) => None,
        };
        while let Some((at, request)) = self.awaited.iter().enumerate().find_map(request)
            && request.read(&self.report(request.ticket)).is_some()
        {
            self.settle(at + 1, true);
        }
    }

    fn settle(&mut self, count: usize, has_run: bool) {
        for _ in 0..count {
            match self.awaited.pop_front() {
                Some(Awaited::Report(request, later)) => {
                    later.settle(request.read(&self.report(request.ticket)));
                    self.settled_ticket = request.ticket;
                }
                // SAFETY: the range is in the ring, and the copy into it is over.
                Some(Awaited::Bytes(range, bytes)) => bytes.settle(has_run.then(|| unsafe {
                    std::slice::from_raw_parts(self.pinned.as_ptr().add(range.start), range.len()).to_vec()
                })),
                None => {}
            }
        }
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

    /// A copy that would take much of the ring is waited for.
    ///
    /// # Safety
    /// The source must lie in its buffer.
    pub unsafe fn read_later(&mut self, from: Buffer, offset: u64, bytes: u64) -> Result<Later<Vec<u8>>> {
        if !(1..=RING_BYTES as u64 / 2).contains(&bytes) {
            let mut copy = Vec::new();
            // SAFETY: the caller vouches for the source.
            return unsafe { self.read(from, offset, bytes, &mut copy) }.map(|()| Later::settled(Some(copy)));
        }
        let (staged, copy) = (self.reserve(bytes as usize)?, Later::pending());
        // SAFETY: that part of the ring is pinned, and is read only once the copy is known to be over.
        unsafe { self.driver.download(from, offset, staged, bytes as usize) }?;
        let start = staged.addr() - self.pinned.as_ptr().addr();
        self.awaited.push_back(Awaited::Bytes(start..start + bytes as usize, copy.clone()));
        Ok(copy)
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
        self.pinned.as_mut_ptr().wrapping_add(RING_BYTES + (ticket % MOST_AWAITED) as usize * REPORT_BYTES).cast()
    }

    /// A ticket whose slot is free.
    pub fn ticket(&mut self) -> Result<u64> {
        if self.next_ticket - self.settled_ticket > MOST_AWAITED {
            self.wait()?;
        }
        self.next_ticket += 1;
        Ok(self.next_ticket - 1)
    }

    /// # Safety
    /// The buffer must begin with a report.
    pub unsafe fn send_report(&mut self, from: Buffer, request: Request) -> Result<Later<Measurement>> {
        // SAFETY: the slot is pinned, and is only ever read by volatile loads.
        unsafe { self.driver.download(from, 0, self.slot(request.ticket).cast(), REPORT_BYTES) }?;
        let later = Later::pending();
        self.awaited.push_back(Awaited::Report(request, later.clone()));
        Ok(later)
    }

    /// What a ticket's slot holds now. The device may be halfway through it.
    fn report(&self, ticket: u64) -> [u64; REPORT_WORDS] {
        // SAFETY: the slot is aligned and ours, and any bits are words.
        std::array::from_fn(|word| unsafe { self.slot(ticket).add(word).read_volatile() })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.driver.release(self.job);
    }
}
