//! What the recorder knows of each live storage.

use super::fingerprint::Fingerprint;
use super::intervals::Intervals;
use super::keyframes::Presence;
use super::taint::Taint;
use super::{Host, Ledger};
use crate::format::{Event, EventId, NameId, Role};
use crate::semantics::same_elements;
use gradtape_kernels::{Layout, Stats};
use std::ops::{Index, IndexMut};

/// A live storage. Handles are small, and are reused once freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub(super) u32);

impl Handle {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Default)]
pub(super) struct Storage {
    pub id: EventId,
    pub bytes: u64,
    pub device: Option<NameId>,
    pub label: Option<NameId>,
    pub role: Option<Role>,
    /// `None` until an op makes it, or it is seen to arrive.
    pub writer: Option<EventId>,
    /// Set while any part of it may hold a non-finite value.
    pub taint: Option<Taint>,
    /// What this rank put into a collective that is yet to fill it.
    pub sent: Option<Taint>,
    /// While some of it has never been measured, the parts that have.
    pub measured_parts: Option<Intervals>,
    /// The latest statistics of any view, good until the next write.
    pub latest: Option<(Layout, Stats)>,
    pub fingerprint: Fingerprint,
    pub presence: Presence,
    /// The pass whose gradients it was computed from.
    pub gradient_pass: Option<u64>,
    /// The storage of the parameter whose gradient it is.
    pub gradient_of: Option<EventId>,
    /// Its last writer did arithmetic on floats, and did not just copy, cast or fill.
    pub is_computed: bool,
    /// For a census: the op that made it or first met it, that op's site, and the layout that it gave.
    pub birth: Option<(EventId, NameId, Layout)>,
    /// An op that made an autograd node took it or gave it.
    pub in_graph: bool,
    is_live: bool,
}

impl Storage {
    pub fn is_covered_by(&self, layout: &Layout) -> bool {
        layout.span() == (0..self.bytes) && layout.is_dense()
    }

    /// Whether the trace shows that this view is finite, unless it was written unseen.
    pub fn is_known_finite(&self, layout: &Layout) -> bool {
        self.taint.is_none()
            && self.measured_parts.as_ref().is_none_or(|parts| parts.first_gap(layout.span()).is_none())
    }

    /// The statistics of a view, without its digest, if they are at hand.
    pub fn known_stats(&self, layout: &Layout) -> Option<Stats> {
        let (_, stats) = self.latest.as_ref().filter(|(known, _)| same_elements(known, layout))?;
        Some(Stats { digest: 0, ..*stats })
    }

    /// Parameters and the like: long-lived, and the same from one update to the next.
    pub fn is_state(&self) -> bool {
        matches!(self.role, Some(Role::Parameter | Role::Buffer | Role::OptimizerState))
    }
}

#[derive(Default)]
pub(super) struct Storages {
    slots: Vec<Storage>,
    /// Their frees are in the trace, so nothing that is still to be recorded can mean them.
    pub vacant: Vec<Handle>,
    count: u64,
}

impl Storages {
    /// With the vacant slots, which have no bytes.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Storage> {
        self.slots.iter_mut()
    }

    pub fn live(&self) -> impl Iterator<Item = &Storage> {
        self.slots.iter().filter(|storage| storage.is_live)
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn state_bytes(&self) -> u64 {
        self.slots.iter().filter(|storage| storage.is_state()).map(|storage| storage.bytes).sum()
    }

    pub fn live_bytes(&self) -> u64 {
        self.slots.iter().map(|storage| storage.bytes).sum()
    }
}

impl Index<Handle> for Storages {
    type Output = Storage;

    fn index(&self, handle: Handle) -> &Storage {
        &self.slots[handle.index()]
    }
}

impl IndexMut<Handle> for Storages {
    fn index_mut(&mut self, handle: Handle) -> &mut Storage {
        &mut self.slots[handle.index()]
    }
}

impl Ledger {
    pub fn new_storage(&mut self, handle: Handle, bytes: u64, device: Option<NameId>) {
        let id = self.emit(&mut Event::Storage { bytes, device });
        self.gauges.change(device, 0, bytes);
        let slots = &mut self.storages.slots;
        slots.resize_with(slots.len().max(handle.index() + 1), Storage::default);
        slots[handle.index()] = Storage { id, bytes, device, is_live: true, ..Storage::default() };
        self.storages.count += 1;
    }

    pub fn free_storage(&mut self, handle: Handle) {
        self.lose_held(handle);
        self.loses_values(handle);
        self.emit(&mut Event::Free { storage: self.storages[handle].id });
        let storage = &mut self.storages[handle];
        self.gauges.change(storage.device, std::mem::take(&mut storage.bytes), 0);
        storage.is_live = false;
        self.storages.count -= 1;
        self.storages.vacant.push(handle);
    }

    pub fn resize_storage(&mut self, handle: Handle, bytes: u64) {
        let storage = &mut self.storages[handle];
        self.gauges.change(storage.device, storage.bytes, bytes);
        let kept = std::mem::replace(&mut storage.bytes, bytes).min(bytes);
        storage.measured_parts.get_or_insert_with(|| {
            let mut parts = Intervals::default();
            parts.insert(0..kept);
            parts
        });
        (storage.latest, storage.fingerprint) = (None, Fingerprint::default());
        let storage = storage.id;
        self.lose_held(handle);
        self.emit(&mut Event::Resize { storage, bytes });
    }

    pub fn label(&mut self, handle: Handle, role: Role, label: NameId) {
        (self.storages[handle].label, self.storages[handle].role) = (Some(label), Some(role));
    }

    /// The statistics of a view, without its digest. Measures only if no known figures serve.
    pub(super) fn stats_of(&mut self, handle: Handle, layout: &Layout, host: &mut dyn Host) -> Option<Stats> {
        let storage = &mut self.storages[handle];
        if storage.known_stats(layout).is_none() {
            storage.latest = Some((layout.clone(), host.measure(handle, layout)?));
        }
        storage.known_stats(layout)
    }

    /// The statistics of a view, if it holds a non-finite value. Free for a storage that is known to be finite.
    pub(super) fn non_finite_stats(&mut self, handle: Handle, layout: &Layout, host: &mut dyn Host) -> Option<Stats> {
        if !layout.dtype.is_float() || self.storages[handle].is_known_finite(layout) {
            return None;
        }
        self.stats_of(handle, layout, host).filter(|stats| !stats.is_finite())
    }
}
