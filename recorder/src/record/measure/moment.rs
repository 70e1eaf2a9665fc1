use super::inspect::{copy_later, element_at, positions};
use super::live::Live;
use super::queue::Queue;
use super::snapshot::Snapshot;
use crate::format::{Facts, Names, Op};
use crate::record::{Handle, Host, ViewOf, size};
use crate::semantics::Kind;
use gradtape_kernels::{Later, Layout, Stats, View};
use std::ops::Range;

const LARGEST_FETCHED_BYTES: u64 = 256 << 20;

/// An event's snapshot, with what has happened since.
#[derive(Clone, Copy)]
pub(super) struct Past<'a> {
    pub snapshot: &'a Snapshot,
    pub live: &'a Live,
    pub later: &'a Queue,
}

/// How the stages read memory.
pub struct Moment<'a> {
    /// `None` if the event is on time.
    past: Option<Past<'a>>,
    host: &'a mut dyn Host,
}

impl<'a> Moment<'a> {
    pub(super) fn new(past: Option<Past<'a>>, host: &'a mut dyn Host) -> Moment<'a> {
        Moment { past, host }
    }

    pub fn now(host: &'a mut dyn Host) -> Moment<'a> {
        Moment { past: None, host }
    }

    /// The same, for a shorter time.
    pub fn again(&mut self) -> Moment<'_> {
        Moment { past: self.past, host: self.host }
    }

    pub fn is_unchanged(&self, storage: Handle) -> bool {
        self.past.is_none_or(|past| past.live[storage].changed_at <= past.snapshot.clock())
    }

    /// The whole storage, if it can be read in place. Memory as it is now would show an unseen write too soon.
    pub fn bytes(&mut self, storage: Handle) -> Option<&[u8]> {
        if self.past.is_some() { None } else { self.host.bytes(storage) }
    }

    /// Statistics that were asked for in time, and so cost nothing.
    pub fn measured(&self, view: ViewOf) -> Option<(&'a Layout, Option<Stats>)> {
        let snapshot = self.past?.snapshot;
        let found = snapshot.view(view)?;
        let recounted = |stats| if found.intact.is_some() { snapshot.recounted(view, stats) } else { stats };
        Some((&found.layout, found.later.get().map(|it| recounted(it.stats))))
    }

    pub fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats> {
        match self.measured((storage, layout)) {
            Some((_, stats)) => stats,
            None => self.is_unchanged(storage).then(|| self.host.measure(storage, layout))?,
        }
    }

    fn copied(&self, storage: Handle, range: &Range<u64>) -> Option<&'a [u8]> {
        self.past?.snapshot.copied(storage, range)
    }

    /// From just before a later op overwrote it.
    fn copied_later(&mut self, storage: Handle, range: &Range<u64>) -> Option<&'a [u8]> {
        let Past { snapshot, later, .. } = self.past?;
        let first = later.snapshots().find_map(|it| it.with_copy_of(storage))?;
        if !first.has_arrived() {
            self.host.wait();
        }
        first.bytes(storage, range, snapshot.clock())
    }

    /// Appends a range of a storage's bytes.
    pub fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        let bytes = match self.copied(storage, &range) {
            None if self.is_unchanged(storage) => return self.host.copy(storage, range, into),
            found => found.or_else(|| self.copied_later(storage, &range)),
        };
        bytes.map(|bytes| into.extend_from_slice(bytes)).is_some()
    }

    /// A copy that costs no wait, if the storage is still as it was.
    pub fn copy_later(&mut self, storage: Handle, range: Range<u64>) -> Option<Later<Vec<u8>>> {
        self.is_unchanged(storage).then(|| copy_later(self.host, storage, range))
    }

    /// For such copies.
    pub fn wait(&mut self) {
        self.host.wait();
    }

    /// A copy that is made at every step in case it is needed, and so is not worth a wait.
    pub fn copy_at_hand(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        let is_near = self.past.is_none_or(|past| past.snapshot.is_awaited() || !past.live[storage].on_device);
        (is_near || self.copied(storage, &range).is_some()) && self.copy(storage, range, into)
    }

    /// Calls `look` with a view in main memory, by way of a copy if need be.
    fn look_at<T>(&mut self, (storage, layout): ViewOf, look: impl FnOnce(View) -> T) -> Option<T> {
        if let Some(bytes) = self.bytes(storage) {
            return View::new(bytes, layout).ok().map(look);
        }
        let (span, mut copy) = (layout.span(), Vec::new());
        (size(&span) <= LARGEST_FETCHED_BYTES && self.copy(storage, span, &mut copy)).then_some(())?;
        View::new(&copy, &Layout { offset: 0, ..layout.clone() }).ok().map(look)
    }

    /// The first few row-major positions of `kind` in a view. `may_fetch` allows a copy from a device.
    pub fn positions(&mut self, view: ViewOf, kind: Kind, most: usize, may_fetch: bool) -> Vec<u64> {
        let measured = self.past.and_then(|past| past.snapshot.view(view)).filter(|it| it.layout == *view.1);
        let inspection = measured.and_then(|it| it.later.get()?.inspection.as_ref());
        let known = inspection.map(|it| it.positions[kind as usize].clone()).unwrap_or_default();
        let found = (known.len() < most && may_fetch).then(|| self.look_at(view, |it| positions(&it, kind, most)));
        found.flatten().unwrap_or(known)
    }

    /// What an input held at `position`, where `kind` first is in an output that it broadcasts to.
    pub fn sample(&mut self, input: ViewOf, output: ViewOf, kind: Kind, position: u64) -> Option<f64> {
        let element = element_at(input.1, output.1, position)?;
        let measured = self.past.and_then(|past| past.snapshot.view(output));
        let inspected = measured.and_then(|it| it.input(|storage, layout| (storage, layout) == input));
        inspected
            .and_then(|it| it.samples[kind as usize])
            .or_else(|| self.look_at((input.0, &element), |it| it.get(0))?)
    }

    pub fn redraw(&mut self, op: &Op, names: &Names, output: usize, generator: &[u8]) -> Option<Vec<u8>> {
        self.host.redraw(op, names, output, generator)
    }

    pub fn redraw_mask(&mut self, op: &Op, names: &Names, generator: &[u8], most_bytes: u64) -> Option<Vec<u8>> {
        self.host.redraw_mask(op, names, generator, most_bytes)
    }

    pub fn settings(&mut self) -> Facts {
        self.host.settings()
    }
}
