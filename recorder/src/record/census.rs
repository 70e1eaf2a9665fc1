//! Beginning each segment of events with all that is alive, so that memory can be read without the segments before.

use super::{Call, Ledger};
use crate::format::{Alive, AllocatorAction, AllocatorEvent, Census, Event, EventId, NameId, Tensor};
use crate::pool::Pool;
use std::collections::BTreeMap;

/// About what a storage takes in a census, once compressed.
const ALIVE_BYTES: u64 = 16;
/// More might not fit in a chunk.
const MOST_ALIVE: u64 = 200_000;
/// Segments grow by up to this factor where much is alive, so that censuses stay a small part of them.
const STRETCH: u64 = 4;

/// What a census needs besides the storages.
#[derive(Default)]
pub(super) struct Censuses {
    /// Where the latest segment begins.
    latest: EventId,
    pools: BTreeMap<Option<NameId>, Pool>,
    workspaces: BTreeMap<EventId, Alive>,
}

impl Ledger {
    pub(super) fn emit_step(&mut self, step: AllocatorEvent) {
        let (id, censuses) = (self.next_event(), &mut self.censuses);
        if step.action == AllocatorAction::BlockAlloc && step.storage.is_none() {
            let (bytes, device, op) = (step.requested_bytes.unwrap_or(step.bytes), step.device, step.op);
            censuses.workspaces.insert(id, Alive { id, bytes, device, op, workspace: true, ..Alive::default() });
        }
        if step.action != AllocatorAction::Refused
            && let Some(ended) = censuses.pools.entry(step.device).or_default().apply(&step, step.storage.unwrap_or(id))
        {
            censuses.workspaces.remove(&ended.owner);
        }
        self.emit(&mut Event::Allocator(step));
    }

    /// Notes what a census says of the storages that an op has met.
    pub(super) fn register(&mut self, call: &Call, id: EventId) {
        let outputs = call.op.outputs.iter().zip(&call.outputs).map(|(output, (handle, _))| (&output.tensor, handle));
        for (tensor, &handle) in outputs.chain(call.op.inputs.iter().map(|input| &input.tensor).zip(&call.inputs)) {
            let storage = &mut self.storages[handle];
            storage.birth.get_or_insert_with(|| (id, call.op.site, tensor.layout.clone()));
            storage.in_graph |= call.op.node;
        }
    }

    fn census(&self) -> Census {
        let storages = self.storages.live().map(|storage| {
            let (op, site, layout) = storage
                .birth
                .clone()
                .map_or((None, None, None), |(op, site, layout)| (Some(op), Some(site), Some(layout)));
            let tensor = layout.map(|layout| Tensor { label: storage.label, ..Tensor::unplaced(layout) });
            let (id, bytes, device, in_graph) = (storage.id, storage.bytes, storage.device, storage.in_graph);
            Alive { id, bytes, device, op, site, tensor, in_graph, workspace: false }
        });
        let mut alive: Vec<_> = storages.chain(self.censuses.workspaces.values().cloned()).collect();
        alive.sort_by_key(|alive| alive.id);
        let allocator = self.censuses.pools.iter().flat_map(|(&device, pool)| pool.steps(device)).collect();
        Census { before: self.next_event(), alive, allocator }
    }

    /// Call between ops.
    pub(super) fn begin_segment_if_due(&mut self) {
        let (alive, usual) = (self.storages.count(), self.space.share.segment_events());
        let length = self.next_event().0 - self.censuses.latest.0;
        if length >= (alive * STRETCH).clamp(usual, usual * STRETCH) || self.writer.has_fed_a_segment() {
            self.check_space();
            self.break_if_too_long();
            let fits = alive <= MOST_ALIVE.min(self.space.share.recent_bytes() / ALIVE_BYTES);
            self.writer.begin_segment(fits.then(|| self.census()).as_ref());
            self.censuses.latest = self.next_event();
        }
    }
}
