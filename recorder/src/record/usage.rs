//! How much each device's storages hold, and which blocks of an allocator they are.

use super::{Handle, Ledger};
use crate::format::{AllocatorAction, AllocatorEvent, EventId, NameId, Usage};
use rustc_hash::FxHashMap;

type Device = Option<NameId>;

/// The open pass's figures. `end_bytes` is what is alive now.
#[derive(Default)]
pub(super) struct Gauges(Vec<Usage>);

impl Gauges {
    pub fn change(&mut self, device: Device, from: u64, to: u64) {
        let at = self.0.iter().position(|usage| usage.device == device).unwrap_or_else(|| {
            self.0.push(Usage { device, ..Usage::default() });
            self.0.len() - 1
        });
        self.0[at].end_bytes = self.0[at].end_bytes.saturating_sub(from).saturating_add(to);
    }

    pub fn live_bytes(&self, is_wanted: impl Fn(Device) -> bool) -> u64 {
        self.0.iter().filter(|usage| is_wanted(usage.device)).map(|usage| usage.end_bytes).fold(0, u64::saturating_add)
    }

    pub fn end_pass(&mut self) -> Vec<Usage> {
        let ended = self.0.iter().copied().filter(|usage| usage.peak_bytes > 0).collect();
        self.0.iter_mut().for_each(|usage| usage.peak_bytes = usage.end_bytes);
        ended
    }
}

/// An allocator that tells of its blocks only now and then knows them by address.
#[derive(Default)]
pub(super) struct Addresses {
    /// The storages that have had each address since it last told, in order, with their sizes.
    storages: FxHashMap<(Device, u64), Vec<(EventId, u64)>>,
    /// Live blocks that no storage has claimed.
    unclaimed: FxHashMap<(Device, u64), AllocatorEvent>,
}

impl Ledger {
    /// Call after each op. Two gradients that autograd would have added in place make no peak.
    pub(super) fn note_peak(&mut self, site: NameId) {
        let has_grown = self.gauges.0.iter().any(|usage| usage.end_bytes > usage.peak_bytes);
        if has_grown && !(self.joins_out_of_place && self.facts(site).joins_gradients) {
            self.gauges.0.iter_mut().for_each(|usage| usage.peak_bytes = usage.peak_bytes.max(usage.end_bytes));
        }
    }

    pub(super) fn storage_is_at(&mut self, handle: Handle, address: u64) {
        let storage = &self.storages[handle];
        self.addresses.storages.entry((storage.device, address)).or_default().push((storage.id, storage.bytes));
    }

    pub(super) fn allocator_batch(&mut self, mut steps: Vec<AllocatorEvent>) {
        let mut storages = std::mem::take(&mut self.addresses.storages);
        // Latest first, so that a storage which is still alive surely gets its own block.
        for step in steps.iter_mut().rev().filter(|step| step.action == AllocatorAction::BlockAlloc) {
            let had_it = storages.get_mut(&(step.device, step.address));
            let own = had_it.and_then(|all| all.pop_if(|(_, bytes)| step.requested_bytes == Some(*bytes)));
            step.storage = own.map(|(storage, _)| storage);
        }
        // A storage that no op made may be met long after its block.
        for (key, earlier) in storages {
            if let Some((&(storage, _), block)) = earlier.first().zip(self.addresses.unclaimed.get(&key).cloned()) {
                let free = AllocatorEvent::new(AllocatorAction::BlockFree, block.device, block.address, block.bytes);
                steps.splice(0..0, [free, AllocatorEvent { storage: Some(storage), ..block }]);
            }
        }
        for step in steps {
            let key = (step.device, step.address);
            match step.action {
                AllocatorAction::BlockAlloc if step.storage.is_none() => {
                    self.addresses.unclaimed.insert(key, step.clone());
                }
                AllocatorAction::BlockFree => _ = self.addresses.unclaimed.remove(&key),
                _ => {}
            }
            self.emit_step(step);
        }
    }
}
