//! The pinned main memory through which everything reaches and leaves a device, and what is awaited there.

use crate::driver::Result;
use crate::report::{REPORT_BYTES, Report, Request};
use gradtape_kernels::{DeviceError, Later, Measurement};
use memmap2::{MmapMut, MmapRaw};
use std::collections::VecDeque;
use std::ops::Range;

pub const RING_BYTES: usize = 8 << 20;
/// A driver's own queue holds about a thousand launches, so the host is seldom this far ahead.
const SLOTS: u64 = 1 << 13;

pub enum Awaited {
    Measurement(Request, Later<Measurement>),
    /// Where in the ring they will be.
    Bytes(Range<usize>, Later<Vec<u8>>),
}

pub struct Mailbox {
    /// A ring for copies, and then a slot for each ticket's report. These pages are ours, so they outlive a dead context.
    pages: MmapRaw,
    /// How much of the ring the device may still be using.
    used: usize,
    /// In the order of their tickets.
    awaited: VecDeque<Awaited>,
    first_ticket: u64,
    has_f64: bool,
}

impl Mailbox {
    pub fn new(has_f64: bool) -> Result<Mailbox> {
        let bytes = RING_BYTES + SLOTS as usize * REPORT_BYTES;
        let pages = MmapMut::map_anon(bytes).map_err(|_| DeviceError::OutOfMemory(bytes as u64))?;
        // After a fork, the next write would move a page away from where the device has it.
        #[cfg(target_os = "linux")]
        pages.advise(memmap2::Advice::DontFork).map_err(|error| DeviceError::Invalid(error.to_string()))?;
        Ok(Mailbox { pages: pages.into(), used: 0, awaited: VecDeque::new(), first_ticket: 1, has_f64 })
    }

    pub fn at(&self, offset: usize) -> *mut u8 {
        self.pages.as_mut_ptr().wrapping_add(offset)
    }

    pub fn bytes(&self) -> usize {
        self.pages.len()
    }

    /// A part of the ring, if it has room before the next wait.
    pub fn reserve(&mut self, bytes: usize) -> Option<Range<usize>> {
        let range = Some(self.used..self.used + bytes).filter(|range| range.end <= RING_BYTES)?;
        self.used = range.end.next_multiple_of(64);
        Some(range)
    }

    pub fn next_ticket(&self) -> u64 {
        self.first_ticket + self.awaited.len() as u64
    }

    pub fn is_full(&self) -> bool {
        self.awaited.len() as u64 == SLOTS
    }

    pub fn is_empty(&self) -> bool {
        self.awaited.is_empty()
    }

    /// Whether the next ticket's slot does not follow the one before.
    pub fn wraps_around(&self) -> bool {
        self.next_ticket().is_multiple_of(SLOTS)
    }

    pub fn slot(&self, ticket: u64) -> *mut u8 {
        self.at(RING_BYTES + (ticket % SLOTS) as usize * REPORT_BYTES)
    }

    /// It gets the next ticket.
    pub fn expect(&mut self, awaited: Awaited) {
        self.awaited.push_back(awaited);
    }

    fn first_report(&self) -> Option<Report> {
        let slot = self.slot(self.first_ticket).cast::<u64>();
        // SAFETY: the slot is aligned and ours, and any bits are words.
        Report::read(self.first_ticket, |word| unsafe { slot.add(word).read_volatile() })
    }

    fn settle(&self, awaited: Awaited, report: Option<Report>) {
        match awaited {
            Awaited::Measurement(request, later) => later.settle(report.map(|it| request.answer(&it, self.has_f64))),
            Awaited::Bytes(range, later) => later.settle(report.map(|_| {
                std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
                // SAFETY: the range is in the ring, and the report says that the copy into it is over.
                unsafe { std::slice::from_raw_parts(self.at(range.start), range.len()) }.to_vec()
            })),
        }
    }

    fn settle_first(&mut self, report: Option<Report>) {
        if let Some(awaited) = self.awaited.pop_front() {
            self.first_ticket += 1;
            self.settle(awaited, report);
        }
    }

    /// Settles what has arrived, up to the first that has not.
    pub fn collect(&mut self) {
        while !self.is_empty()
            && let Some(report) = self.first_report()
        {
            self.settle_first(Some(report));
        }
    }

    /// The latest ones were never sent.
    pub fn give_up(&mut self, count: usize) {
        for awaited in self.awaited.split_off(self.awaited.len() - count) {
            self.settle(awaited, None);
        }
    }

    /// The device has stopped, so what has not arrived never will.
    pub fn settle_all(&mut self) {
        while !self.is_empty() {
            self.settle_first(self.first_report());
        }
        self.used = 0;
    }
}
