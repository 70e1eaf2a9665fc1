//! The accounts of memory: each pass's peak, an allocator's blocks, and a census at the start of each segment of
//! events, so that memory can be read without the segments before.

mod addresses;

use super::handle::PerStorage;
use super::journal::Journal;
use super::measure::{Storage, Storages};
use super::sites::SiteFacts;
use super::{Call, Handle};
use crate::format::{Alive, AllocatorAction, AllocatorEvent, Census, Event, EventId, NameId, Tensor, Usage};
use crate::pool::Pool;
use addresses::Addresses;
use gradtape_kernels::Layout;
use std::collections::BTreeMap;

/// About what a storage takes in a census, once compressed.
const ALIVE_BYTES: u64 = 16;
/// More might not fit in a chunk.
const MOST_ALIVE: u64 = 200_000;
/// Segments grow by up to this factor where much is alive, so that censuses stay a small part of them.
const MOST_SEGMENT_GROWTH: u64 = 4;

#[derive(Default)]
struct Origin {
    /// The op that made it or first met it, that op's site, and the layout that it gave.
    first_use: Option<(EventId, NameId, Layout)>,
    /// An op that made an autograd node took it or gave it.
    in_graph: bool,
}

#[derive(Default)]
pub(super) struct Accounts {
    /// Being recorded may keep the front end from adding gradients in place.
    joins_out_of_place: bool,
    /// The open pass's figures. `end_bytes` is what is alive now.
    usage: Vec<Usage>,
    origins: PerStorage<Origin>,
    addresses: Addresses,
    pools: BTreeMap<Option<NameId>, Pool>,
    workspaces: BTreeMap<EventId, Alive>,
    /// Where the latest segment begins.
    segment: EventId,
}

impl Accounts {
    pub fn new(joins_out_of_place: bool) -> Accounts {
        Accounts { joins_out_of_place, ..Accounts::default() }
    }

    fn change(&mut self, device: Option<NameId>, from: u64, to: u64) {
        match self.usage.iter_mut().find(|usage| usage.device == device) {
            Some(usage) => usage.end_bytes = usage.end_bytes.saturating_sub(from).saturating_add(to),
            None => self.usage.push(Usage { device, end_bytes: to, ..Usage::default() }),
        }
    }

    pub fn add(&mut self, storage: Handle, bytes: u64, device: Option<NameId>) {
        self.origins.set(storage, Origin::default());
        self.change(device, 0, bytes);
    }

    pub fn resize(&mut self, storage: &Storage, bytes: u64) {
        self.change(storage.device, storage.bytes, bytes);
    }

    pub fn is_at(&mut self, storage: &Storage, address: u64) {
        self.addresses.add(storage, address);
    }

    pub fn op_ends(&mut self, call: &Call, id: EventId) {
        let outputs =
            call.op.outputs.iter().zip(&call.output_storages).map(|(it, (storage, _))| (&it.tensor, *storage));
        for (tensor, storage) in outputs.chain(call.inputs().map(|(input, storage)| (&input.tensor, storage))) {
            let origin = &mut self.origins[storage];
            origin.first_use.get_or_insert_with(|| (id, call.op.site, tensor.layout.clone()));
            origin.in_graph |= call.op.node;
        }
    }

    /// Call after each op. Two gradients that autograd would have added in place make no peak, and nor does what
    /// is only run again.
    pub fn note_peak(&mut self, facts: &SiteFacts) {
        if !(facts.site.again || (self.joins_out_of_place && facts.joins_gradients)) {
            self.usage.iter_mut().for_each(|usage| usage.peak_bytes = usage.peak_bytes.max(usage.end_bytes));
        }
    }

    pub fn end_pass(&mut self) -> Vec<Usage> {
        let ended = self.usage.iter().copied().filter(|usage| usage.peak_bytes > 0).collect();
        self.usage.iter_mut().for_each(|usage| usage.peak_bytes = usage.end_bytes);
        ended
    }

    pub fn allocator_step(&mut self, step: AllocatorEvent, journal: &mut Journal) {
        let id = journal.next_event();
        if step.action == AllocatorAction::BlockAlloc && step.storage.is_none() {
            let (bytes, device, op) = (step.requested_bytes.unwrap_or(step.bytes), step.device, step.op);
            self.workspaces.insert(id, Alive { id, bytes, device, op, workspace: true, ..Alive::default() });
        }
        if step.action != AllocatorAction::Refused
            && let Some(ended) = self.pools.entry(step.device).or_default().apply(&step, step.storage.unwrap_or(id))
        {
            self.workspaces.remove(&ended.owner);
        }
        journal.emit(&mut Event::Allocator(step));
    }

    pub fn allocator_batch(&mut self, steps: Vec<AllocatorEvent>, journal: &mut Journal) {
        self.addresses.with_storages(steps).into_iter().for_each(|step| self.allocator_step(step, journal));
    }

    /// Ask between ops.
    pub fn segment_is_due(&self, storages: &Storages, journal: &mut Journal) -> bool {
        let (length, usual) = (journal.next_event().0 - self.segment.0, journal.space().share.segment_events());
        length >= (storages.count() * MOST_SEGMENT_GROWTH).clamp(usual, usual * MOST_SEGMENT_GROWTH)
            || journal.writer().has_fed_a_segment()
    }

    pub fn begin_segment(&mut self, storages: &Storages, journal: &mut Journal) {
        self.segment = journal.next_event();
        let fits = storages.count() <= MOST_ALIVE.min(journal.space().share.recent_bytes() / ALIVE_BYTES);
        journal.writer().begin_segment(fits.then(|| self.census(storages)).as_ref());
    }

    fn census(&self, storages: &Storages) -> Census {
        let storages = storages.live().map(|(handle, storage @ &Storage { id, bytes, device, .. })| {
            let label = storage.label();
            let Origin { ref first_use, in_graph } = self.origins[handle];
            let (op, site) = first_use.as_ref().map(|(op, site, _)| (*op, *site)).unzip();
            let tensor = first_use.as_ref().map(|(.., layout)| Tensor { label, ..Tensor::unplaced(layout.clone()) });
            Alive { id, bytes, device, op, site, tensor, in_graph, workspace: false }
        });
        let mut alive: Vec<_> = storages.chain(self.workspaces.values().cloned()).collect();
        alive.sort_by_key(|alive| alive.id);
        let allocator = self.pools.iter().flat_map(|(&device, pool)| pool.steps(device)).collect();
        Census { before: self.segment, alive, allocator }
    }
}
