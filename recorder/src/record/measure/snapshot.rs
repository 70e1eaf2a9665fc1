//! Memory as it was at one event.

use crate::record::{Handle, ViewOf, size};
use crate::semantics::{Kind, same_elements};
use gradtape_kernels::{InspectedInput, Later, Layout, Measurement, Stats};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

pub(super) struct Measured {
    pub storage: Handle,
    pub layout: Layout,
    pub later: Later<Measurement>,
    /// For an input that its op only reads: its place in a list, and the view as the op has it.
    pub intact: Option<(Option<u32>, Layout)>,
    /// For an output: the inputs that the device looks at if it is not finite.
    pub inspected: Vec<(Handle, Layout)>,
}

impl Measured {
    pub fn new((storage, layout): ViewOf, later: Later<Measurement>) -> Measured {
        Measured { storage, layout: layout.clone(), later, intact: None, inspected: Vec::new() }
    }

    pub(super) fn input(&self, is_it: impl Fn(Handle, &Layout) -> bool) -> Option<&InspectedInput> {
        let inputs = &self.later.get()?.inspection.as_ref()?.inputs;
        inputs.get(self.inspected.iter().position(|(storage, layout)| is_it(*storage, layout))?)
    }
}

#[derive(Clone)]
pub(super) struct Copied {
    pub storage: Handle,
    pub range: Range<u64>,
    pub bytes: Later<Vec<u8>>,
    pub unchanged_since: u64,
}

pub struct Snapshot {
    clock: u64,
    /// Both are in the order of their storages, since one op may take thousands of tensors.
    views: Vec<Measured>,
    copies: Vec<Copied>,
    /// For an op, its inputs before it ran.
    inputs: Option<Arc<Snapshot>>,
    /// The program waits until the event is through, so memory can still be read.
    is_awaited: bool,
    /// The storages that the device has counted again, in order, each with the output that made it do so.
    recounts: OnceLock<Vec<(Handle, usize)>>,
}

fn of<T>(all: &[T], storage: Handle, key: fn(&T) -> Handle) -> impl Iterator<Item = &T> + Clone {
    all[all.partition_point(|it| key(it) < storage)..].iter().take_while(move |it| key(it) == storage)
}

impl Snapshot {
    pub(super) fn new(clock: u64, mut views: Vec<Measured>, mut copies: Vec<Copied>) -> Snapshot {
        views.sort_by_key(|view| view.storage);
        copies.sort_by_key(|copy| copy.storage);
        Snapshot { clock, views, copies, inputs: None, is_awaited: false, recounts: OnceLock::new() }
    }

    pub(super) fn awaited(self, is_awaited: bool) -> Snapshot {
        Snapshot { is_awaited, ..self }
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub(super) fn after(self, inputs: Option<Arc<Snapshot>>) -> Snapshot {
        Snapshot { is_awaited: inputs.as_ref().is_some_and(|it| it.is_awaited), inputs, ..self }
    }

    pub(super) fn has_arrived(&self) -> bool {
        self.views.iter().rev().all(|view| view.later.is_settled())
            && self.copies.iter().all(|copy| copy.bytes.is_settled())
            && self.inputs.as_ref().is_none_or(|inputs| inputs.has_arrived())
    }

    pub(super) fn copied_bytes(&self) -> u64 {
        let of_inputs = self.inputs.as_ref().map_or(0, |inputs| inputs.copied_bytes());
        of_inputs + self.copies.iter().map(|copy| size(&copy.range)).sum::<u64>()
    }

    pub(super) fn kinds(&self) -> impl Iterator<Item = Kind> {
        self.views.iter().flat_map(|view| Kind::among(view.later.get().map(|it| &it.stats)))
    }

    pub(super) fn intact_by_list_index(&self) -> Vec<(Option<u32>, ViewOf<'_>)> {
        let intact = self
            .views
            .iter()
            .filter_map(|it| it.intact.as_ref().map(|(list_index, own)| (*list_index, (it.storage, own))));
        let mut intact = Vec::from_iter(intact);
        intact.sort_by_key(|(list_index, _)| *list_index);
        intact
    }

    /// An op's inputs are looked at once, before it runs, and stay so unless it writes them.
    fn find<'a, T>(&'a self, storage: Handle, look: impl Fn(&'a Snapshot) -> Option<T>) -> Option<T> {
        let is_written = || of(&self.views, storage, |it| it.storage).next().is_some();
        look(self).or_else(|| look(self.inputs.as_ref().filter(|_| !is_written())?))
    }

    pub(super) fn view(&self, (storage, layout): ViewOf) -> Option<&Measured> {
        self.find(storage, |snapshot| {
            let mut views = of(&snapshot.views, storage, |it| it.storage);
            // Only the very same view has the right digest.
            views.clone().find(|it| it.layout == *layout).or_else(|| views.find(|it| same_elements(&it.layout, layout)))
        })
    }

    /// An input's statistics may be older than a write that no op made. The device then counts again.
    pub(super) fn recounted(&self, (storage, layout): ViewOf, stats: Stats) -> Stats {
        let is_it = |other, theirs: &Layout| other == storage && same_elements(theirs, layout);
        let recounts = self.recounts.get_or_init(|| {
            let outputs = self.views.iter().enumerate();
            let bad = outputs.filter(|(_, output)| output.later.get().is_some_and(|it| it.inspection.is_some()));
            let mut all = Vec::from_iter(bad.flat_map(|(at, it)| it.inspected.iter().map(move |input| (input.0, at))));
            all.sort();
            all
        });
        let counts = of(recounts, storage, |it| it.0).find_map(|&(_, at)| self.views[at].input(is_it)?.counts);
        counts.map_or(stats, |[nan, pos_inf, neg_inf]| Stats { nan, pos_inf, neg_inf, ..stats })
    }

    pub(super) fn clock(&self) -> u64 {
        self.clock
    }

    /// Of its op's inputs, if that copied this storage.
    pub(super) fn with_copy_of(&self, storage: Handle) -> Option<&Snapshot> {
        self.inputs.as_deref().filter(|inputs| of(&inputs.copies, storage, |it| it.storage).next().is_some())
    }

    pub(super) fn copied(&self, storage: Handle, range: &Range<u64>) -> Option<&[u8]> {
        self.find(storage, |it| it.bytes(storage, range, self.clock))
    }

    /// From a copy of contents that were the same at `clock`.
    pub(super) fn bytes(&self, storage: Handle, range: &Range<u64>, clock: u64) -> Option<&[u8]> {
        of(&self.copies, storage, |it| it.storage).filter(|copy| copy.unchanged_since <= clock).find_map(|copy| {
            copy.bytes.get()?.get(range.start.checked_sub(copy.range.start)? as usize..)?.get(..size(range) as usize)
        })
    }
}
