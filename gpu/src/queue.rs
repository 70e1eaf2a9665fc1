//! Requests to a device, which go out in batches and are answered through a mailbox.

use crate::batch::Batch;
use crate::driver::{Buffer, Description, Driver, Reader, Result};
use crate::item::Item;
use crate::mailbox::{Awaited, Mailbox, RING_BYTES};
use crate::report::Request;
use gradtape_kernels::{DeviceError, Later, Measurement};
use std::ops::Range;

/// Up to this, a copy shares the launch that measures. One group would be slow over more.
const LARGEST_SHARED_COPY: u64 = 32 << 10;

pub struct Queue<D: ?Sized> {
    // The driver goes first, and waits for its work as it does.
    pub driver: Box<D>,
    mailbox: Mailbox,
    /// The mailbox's address on the device, if buffers are addresses there.
    mapped_at: Option<u64>,
    batch: Batch,
}

impl<D: Reader + ?Sized> Queue<D> {
    pub fn new(mut driver: Box<D>, device: &Description) -> Result<Queue<D>> {
        let mailbox = Mailbox::new(device.has_f64)?;
        // SAFETY: the queue drops its driver before its mailbox, and a failure pins nothing.
        let mapped_at = unsafe { driver.pin(mailbox.at(0), mailbox.bytes()) }?;
        Ok(Queue { driver, mailbox, mapped_at, batch: Batch::new(device.units) })
    }

    /// What the kernel that measures takes for a place in a buffer.
    pub fn address(&self, buffer: Buffer, offset: u64) -> u64 {
        self.mapped_at.map_or(offset, |_| buffer.0.wrapping_add(offset))
    }

    /// Launches what has been asked for. Call it before anything else is queued.
    pub fn submit(&mut self) -> Result {
        let count = self.batch.len();
        if count == 0 {
            return Ok(());
        }
        let ticket = self.mailbox.next_ticket() - count as u64;
        // SAFETY: whoever asked has vouched for each item, and the slots are pinned and follow each other.
        let launched = unsafe { self.driver.measure(self.batch.take(ticket, self.mailbox.slot(ticket))) };
        launched.inspect_err(|_| self.mailbox.give_up(count))
    }

    /// Returns whether all has arrived.
    pub fn collect(&mut self) -> bool {
        self.mailbox.collect();
        self.mailbox.is_empty()
    }

    pub fn wait(&mut self) -> Result {
        let (submitted, mut waited) = (self.submit(), self.driver.wait());
        if let Err(DeviceError::Fault(fault)) = &mut waited {
            fault.is_late = true;
        }
        self.mailbox.settle_all();
        waited.and(submitted)
    }

    /// Spares the wait if all has arrived. That is only for a queue that uploads nothing, since the ring begins anew.
    pub fn wait_for_answers(&mut self) -> Result {
        if !self.collect() {
            return self.wait();
        }
        self.mailbox.settle_all();
        Ok(())
    }

    fn make_room_for(&mut self, item: &Item) -> Result {
        if self.mailbox.is_full() {
            self.wait()?;
        }
        let can_share = self.mapped_at.is_some() && self.batch.has_room_for(item) && !self.mailbox.wraps_around();
        if can_share { Ok(()) } else { self.submit() }
    }

    /// # Safety
    /// All that the item reaches must be this device's memory when the device gets there.
    pub unsafe fn measure_later(&mut self, (item, request): (Item, Request)) -> Result<Later<Measurement>> {
        self.make_room_for(&item)?;
        let later = Later::pending();
        self.batch.push(&item);
        self.mailbox.expect(Awaited::Measurement(request, later.clone()));
        Ok(later)
    }

    /// The host waits only when it has come round the whole ring.
    fn reserve(&mut self, bytes: usize) -> Result<Range<usize>> {
        loop {
            match self.mailbox.reserve(bytes.min(RING_BYTES)) {
                Some(range) => return Ok(range),
                None => self.wait()?,
            }
        }
    }

    /// Puts bytes where the device can read them until the next wait, and returns their address there.
    pub fn show(&mut self, bytes: &[u8]) -> Result<u64> {
        let range = self.reserve(bytes.len())?;
        // SAFETY: that part of the ring is ours until then, and no longer than the bytes.
        unsafe { self.mailbox.at(range.start).copy_from_nonoverlapping(bytes.as_ptr(), range.len()) };
        Ok(self.mapped_at.unwrap_or_default() + range.start as u64)
    }

    /// # Safety
    /// The source must lie in its buffer.
    pub unsafe fn read(&mut self, from: Buffer, offset: u64, bytes: u64, into: &mut Vec<u8>) -> Result {
        into.try_reserve(bytes as usize).map_err(|_| DeviceError::OutOfMemory(bytes))?;
        for start in (0..bytes).step_by(RING_BYTES) {
            let range = self.reserve((bytes - start) as usize)?;
            // SAFETY: that part of the ring is pinned, and is read only after the wait.
            unsafe {
                self.driver.download(from, offset + start, self.mailbox.at(range.start), range.len())?;
                self.wait()?;
                into.extend_from_slice(std::slice::from_raw_parts(self.mailbox.at(range.start), range.len()));
            }
        }
        Ok(())
    }

    /// A copy that would take much of the ring is waited for.
    ///
    /// # Safety
    /// The source must lie in its buffer when the device gets there.
    pub unsafe fn read_later(&mut self, from: Buffer, offset: u64, bytes: u64) -> Result<Later<Vec<u8>>> {
        if !(1..=RING_BYTES as u64 / 2).contains(&bytes) {
            let mut copy = Vec::new();
            // SAFETY: the caller vouches for the source.
            return unsafe { self.read(from, offset, bytes, &mut copy) }.map(|()| Later::settled(Some(copy)));
        }
        // A wait for room in the batch would free the ring, so it comes first.
        let mut item = Item::copying(0, 0, 0);
        self.make_room_for(&item)?;
        let (range, copy) = (self.reserve(bytes as usize)?, Later::pending());
        match self.mapped_at.filter(|_| bytes <= LARGEST_SHARED_COPY) {
            Some(ring) => item = Item::copying(self.address(from, offset), ring + range.start as u64, bytes),
            // SAFETY: that part of the ring is pinned, and is read only once the item's report has come.
            None => unsafe { self.driver.download(from, offset, self.mailbox.at(range.start), range.len()) }?,
        }
        self.batch.push(&item);
        self.mailbox.expect(Awaited::Bytes(range, copy.clone()));
        Ok(copy)
    }
}

impl Queue<dyn Driver> {
    /// # Safety
    /// The target must lie in its buffer.
    pub unsafe fn write(&mut self, to: Buffer, offset: u64, bytes: &[u8]) -> Result {
        for (chunk, offset) in bytes.chunks(RING_BYTES).zip((offset..).step_by(RING_BYTES)) {
            let range = self.reserve(chunk.len())?;
            // SAFETY: that part of the ring is pinned, and nothing else touches it before the next wait.
            unsafe {
                self.mailbox.at(range.start).copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                self.driver.upload(self.mailbox.at(range.start), to, offset, chunk.len())?;
            }
        }
        Ok(())
    }
}
