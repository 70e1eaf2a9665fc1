//! An allocator that tells of its blocks only now and then knows them by address.

use crate::format::{AllocatorAction, AllocatorEvent, EventId, NameId};
use crate::record::measure::Storage;
use rustc_hash::FxHashMap;

type Address = (Option<NameId>, u64);

#[derive(Default)]
pub struct Addresses {
    /// The storages that have had each address since it last told, in order, with their sizes.
    storages: FxHashMap<Address, Vec<(EventId, u64)>>,
    /// Live blocks that no storage has claimed.
    unclaimed: FxHashMap<Address, AllocatorEvent>,
}

impl Addresses {
    pub fn add(&mut self, storage: &Storage, address: u64) {
        self.storages.entry((storage.device, address)).or_default().push((storage.id, storage.bytes));
    }

    pub fn with_storages(&mut self, mut steps: Vec<AllocatorEvent>) -> Vec<AllocatorEvent> {
        let mut storages = std::mem::take(&mut self.storages);
        // Latest first, so that a storage which is still alive surely gets its own block.
        for step in steps.iter_mut().rev().filter(|step| step.action == AllocatorAction::BlockAlloc) {
            let had_it = storages.get_mut(&(step.device, step.address));
            let own = had_it.and_then(|all| all.pop_if(|(_, bytes)| step.requested_bytes == Some(*bytes)));
            step.storage = own.map(|(storage, _)| storage);
        }
        // A storage that no op made may be met long after its block.
        for (address, earlier) in storages {
            if let Some((&(storage, _), block)) = earlier.first().zip(self.unclaimed.get(&address).cloned()) {
                let free = AllocatorEvent::new(AllocatorAction::BlockFree, block.device, block.address, block.bytes);
                steps.splice(0..0, [free, AllocatorEvent { storage: Some(storage), ..block }]);
            }
        }
        for step in &steps {
            let address = (step.device, step.address);
            match step.action {
                AllocatorAction::BlockAlloc if step.storage.is_none() => {
                    _ = self.unclaimed.insert(address, step.clone())
                }
                AllocatorAction::BlockFree => _ = self.unclaimed.remove(&address),
                _ => {}
            }
        }
        steps
    }
}
