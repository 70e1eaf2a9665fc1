//! Collectives, whose results arrive some time after the op has returned.
//!
//! Nothing here waits or asks the backend. A correct program waits before it touches a result, so the result is looked
//! at just before that first use, and never while it is in flight.

use crate::format::{Access, Collective, NameId};
use crate::record::{Call, Handle, Operand, Produced, Running};
use gradtape_ops::{Special, Traits};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A view that a collective will fill.
pub struct Delivery {
    pub view: Operand,
    pub collective: Collective,
    pub site: NameId,
    /// Gloo delivers a reduce-scatter by a copy inside its wait, from a buffer of its own.
    may_come_by_copy: bool,
}

#[derive(Default)]
pub struct InFlight {
    deliveries: FxHashMap<Handle, Vec<Delivery>>,
    /// How many collectives each group has begun.
    counts: FxHashMap<NameId, u64>,
}

impl InFlight {
    pub fn is_empty(&self) -> bool {
        self.deliveries.is_empty()
    }

    pub fn holds(&self, storage: Handle) -> bool {
        self.deliveries.contains_key(&storage)
    }

    pub fn next_in(&mut self, group: NameId) -> Collective {
        let count = self.counts.entry(group).or_default();
        *count += 1;
        Collective { group, number: *count - 1 }
    }

    /// Takes note of what a collective that has returned will fill, and gives those storages.
    pub fn add(&mut self, running: &mut Running, traits: &Traits, is_new: impl Fn(Handle) -> bool) -> Vec<Handle> {
        let (site, mut filled) = (running.site, Vec::new());
        let may_come_by_copy = traits.collective == Some(gradtape_ops::Collective::ReduceScatter);
        for (output, (storage, produced)) in running.outputs.iter().zip(&mut running.storages) {
            let is_filled = std::mem::replace(produced, Produced::Unwritten) == Produced::Written || is_new(*storage);
            if let Some(collective) = running.collective.filter(|_| is_filled && output.tensor.layout.numel() > 0) {
                let view = Operand::plain(*storage, output.tensor.layout.clone());
                self.deliveries.entry(*storage).or_default().push(Delivery {
                    view,
                    collective,
                    site,
                    may_come_by_copy,
                });
                filled.push(*storage);
            }
        }
        filled
    }

    /// If this op is the backend delivering a result, makes it one that does nothing, since the collective accounts
    /// for what it writes.
    pub fn absorb_delivery(&mut self, call: &mut Call) -> bool {
        let Some((target, storage)) = call.inputs().next() else { return false };
        let is_copy = target.access == Access::Overwrite && call.facts.flow.is(Special::Assign);
        let mut deliveries = self.deliveries.get_mut(&storage).into_iter().flatten();
        let found = deliveries.find(|it| is_copy && it.may_come_by_copy && it.view.layout == target.tensor.layout);
        let Some(delivery) = found else { return false };
        delivery.may_come_by_copy = false;
        call.op.inputs.iter_mut().for_each(|input| input.access = Access::Ignore);
        true
    }

    /// Removes one delivery that overlaps these bytes.
    pub fn take(&mut self, storage: Handle, span: &Range<u64>) -> Option<Delivery> {
        let deliveries = self.deliveries.get_mut(&storage)?;
        let overlaps = |own: Range<u64>| own.start < span.end && span.start < own.end;
        let delivery = deliveries.remove(deliveries.iter().position(|it| overlaps(it.view.layout.span()))?);
        if deliveries.is_empty() {
            self.forget(storage);
        }
        Some(delivery)
    }

    pub fn forget(&mut self, storage: Handle) {
        if !self.is_empty() {
            self.deliveries.remove(&storage);
        }
    }
}
