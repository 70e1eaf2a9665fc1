//! Memory as it was at one moment.

use super::Present;
use crate::format::{Facts, Names, Op};
use crate::record::keyframes::size;
use crate::record::{Handle, Host};
use crate::semantics::same_elements;
use gradtape_kernels::{Later, Layout, Stats};
use std::ops::Range;

pub(super) type Measured = (Layout, Later<Stats>);
pub(super) type Copied = (Range<u64>, Later<Vec<u8>>);

#[derive(Default)]
pub struct Glimpse {
    /// By the clock of [`Present`].
    pub(super) moment: u64,
    /// Both are in the order of their handles, since one op may take thousands of tensors.
    pub(super) views: Vec<(Handle, Measured)>,
    pub(super) copies: Vec<(Handle, Copied)>,
    /// For an op, the moment before it ran.
    pub earlier: Option<Box<Glimpse>>,
}

fn of<T>(all: &[(Handle, T)], storage: Handle) -> impl Iterator<Item = &T> + Clone {
    let first = all.partition_point(|(handle, _)| handle.index() < storage.index());
    all[first..].iter().take_while(move |(handle, _)| *handle == storage).map(|(_, item)| item)
}

impl Glimpse {
    pub(super) fn sorted(mut self) -> Glimpse {
        self.views.sort_by_key(|(handle, _)| handle.index());
        self.copies.sort_by_key(|(handle, _)| handle.index());
        self
    }

    pub(super) fn has_arrived(&self) -> bool {
        self.views.iter().rev().all(|(_, (_, stats))| stats.is_settled())
            && self.copies.iter().all(|(_, (_, bytes))| bytes.is_settled())
            && self.earlier.as_ref().is_none_or(|earlier| earlier.has_arrived())
    }

    pub(super) fn copied_bytes(&self) -> u64 {
        let earlier = self.earlier.as_ref().map_or(0, |earlier| earlier.copied_bytes());
        earlier + self.copies.iter().map(|(_, (range, _))| size(range)).sum::<u64>()
    }

    fn stats(&self, storage: Handle, layout: &Layout) -> Option<&Later<Stats>> {
        let mut views = of(&self.views, storage);
        // Only the very same view has the right digest.
        let exact = views.clone().find(|(known, _)| known == layout);
        exact.or_else(|| views.find(|(known, _)| same_elements(known, layout))).map(|(_, stats)| stats)
    }

    fn bytes(&self, storage: Handle, range: &Range<u64>) -> Option<&[u8]> {
        of(&self.copies, storage).find_map(|(copied, bytes)| {
            bytes.get()?.get(range.start.checked_sub(copied.start)? as usize..)?.get(..size(range) as usize)
        })
    }
}

/// Answers the ledger for the moment of a glimpse.
pub struct Past<'a> {
    glimpse: &'a Glimpse,
    present: &'a Present,
    host: &'a mut dyn Host,
}

impl<'a> Past<'a> {
    pub(super) fn new(glimpse: &'a Glimpse, present: &'a Present, host: &'a mut dyn Host) -> Past<'a> {
        Past { glimpse, present, host }
    }

    pub fn earlier(&mut self) -> Option<Past<'_>> {
        Some(Past::new(self.glimpse.earlier.as_ref()?, self.present, self.host))
    }

    fn is_unchanged(&self, storage: Handle) -> bool {
        self.present[storage].changed_at <= self.glimpse.moment
    }

    /// An op's inputs are looked at once, before it runs, and stay so unless it writes them.
    fn find<T>(&self, storage: Handle, look: impl Fn(&'a Glimpse) -> Option<T>) -> Option<T> {
        let is_written = || of(&self.glimpse.views, storage).next().is_some();
        look(self.glimpse).or_else(|| look(self.glimpse.earlier.as_ref().filter(|_| !is_written())?))
    }

    fn copied(&self, storage: Handle, range: &Range<u64>) -> Option<&'a [u8]> {
        self.find(storage, |glimpse| glimpse.bytes(storage, range))
    }
}

impl Host for Past<'_> {
    /// Memory as it is now would show an unseen write too soon.
    fn bytes(&mut self, storage: Handle) -> Option<&[u8]> {
        let now = Some(&self.present[storage]).filter(|now| !now.on_device)?;
        self.copied(storage, &(0..now.bytes))
    }

    fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats> {
        match self.find(storage, |glimpse| glimpse.stats(storage, layout)) {
            Some(stats) => stats.get().copied(),
            None => self.is_unchanged(storage).then(|| self.host.measure(storage, layout))?,
        }
    }

    fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        match self.copied(storage, &range) {
            Some(bytes) => into.extend_from_slice(bytes),
            None => return self.is_unchanged(storage) && self.host.copy(storage, range, into),
        }
        true
    }

    fn copy_at_hand(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        (!self.present[storage].on_device || self.copied(storage, &range).is_some()) && self.copy(storage, range, into)
    }

    fn redraw(&mut self, op: &Op, names: &Names, output: usize, generator: &[u8]) -> Option<Vec<u8>> {
        self.host.redraw(op, names, output, generator)
    }

    fn settings(&mut self) -> Facts {
        self.host.settings()
    }
}
