//! Collectives, whose results arrive some time after the op has returned.
//!
//! Nothing here waits or asks the backend. A correct program waits before it touches a result, so the result is looked
//! at just before that first use, and never while it is in flight.

use super::taint::Class;
use super::{Call, Handle, Host, Ledger, Operand, Produced};
use crate::format::{Access, Collective, Effect, NameId, OpDef};
use gradtape_ops::{Special, Traits};
use rustc_hash::FxHashMap;

/// A view that a collective will fill.
#[derive(Clone)]
pub(super) struct Expected {
    pub operand: Operand,
    collective: Collective,
    site: NameId,
    /// Gloo delivers a reduce-scatter by a `copy_` inside `wait`, from a buffer of its own.
    may_come_by_copy: bool,
}

#[derive(Default)]
pub(super) struct InFlight {
    views: FxHashMap<usize, Vec<Expected>>,
    /// How many collectives each group has begun.
    counts: FxHashMap<NameId, u64>,
}

impl InFlight {
    pub fn is_empty(&self) -> bool {
        self.views.is_empty()
    }

    pub fn holds(&self, handle: Handle) -> bool {
        self.views.contains_key(&handle.index())
    }

    pub fn next_in(&mut self, group: NameId) -> Collective {
        let count = self.counts.entry(group).or_default();
        *count += 1;
        Collective { group, number: *count - 1 }
    }

    /// Takes note of what a collective that has returned will fill, and gives those storages.
    pub fn add(&mut self, call: &mut Call, collective: Collective, traits: &Traits) -> Vec<Handle> {
        let site = call.op.site;
        let may_come_by_copy = traits.collective == Some(gradtape_ops::Collective::ReduceScatter);
        let mut filled = Vec::new();
        for (output, (handle, produced)) in call.op.outputs.iter().zip(&mut call.outputs) {
            let is_filled = *produced == Produced::Written || !call.inputs.contains(handle);
            *produced = Produced::Unwritten;
            if is_filled && output.tensor.layout.numel() > 0 {
                let operand = Operand::plain(*handle, output.tensor.layout.clone());
                let expected = Expected { operand, collective, site, may_come_by_copy };
                self.views.entry(handle.index()).or_default().push(expected);
                filled.push(*handle);
            }
        }
        filled
    }

    /// If this op is the backend delivering a result, makes it one that does nothing, since the collective accounts
    /// for what it writes.
    pub fn absorb_delivery(&mut self, call: &mut Call, traits: &Traits) {
        let Some((target, handle)) = call.op.inputs.first().zip(call.inputs.first()) else { return };
        let mut views = self.views.get_mut(&handle.index()).into_iter().flatten();
        if let Some(view) = views.find(|view| view.may_come_by_copy && view.operand.layout == target.tensor.layout)
            && target.access == Access::Overwrite
            && traits.is(Special::Assign)
        {
            (view.may_come_by_copy, call.is_delivery) = (false, true);
            call.op.inputs.iter_mut().for_each(|input| input.access = Access::Ignore);
        }
    }

    /// Removes one view that overlaps these bytes.
    pub fn take(&mut self, handle: Handle, span: &std::ops::Range<u64>) -> Option<Expected> {
        let views = self.views.get_mut(&handle.index())?;
        let overlaps = |own: std::ops::Range<u64>| own.start < span.end && span.start < own.end;
        let view = views.remove(views.iter().position(|view| overlaps(view.operand.layout.span()))?);
        if views.is_empty() {
            self.forget(handle);
        }
        Some(view)
    }

    pub fn forget(&mut self, handle: Handle) {
        if !self.is_empty() {
            self.views.remove(&handle.index());
        }
    }
}

impl Ledger {
    /// Lets the results of a collective inherit from what this rank put in, so that old news stays old.
    pub(super) fn note_what_was_sent(&mut self, call: &Call) {
        let bad = call.op.inputs.iter().zip(&call.inputs).filter(|(it, _)| it.stats.is_some_and(|it| !it.is_finite()));
        let taints = bad.filter_map(|(_, &handle)| self.storages[handle].taint);
        if let Some(sent) = taints.filter(|taint| taint.class > Class::Deliberate).max_by_key(|it| self.alarm(it)) {
            call.outputs.iter().for_each(|&(handle, _)| self.storages[handle].sent = Some(sent));
        }
    }

    /// Records a result that is about to be used. `is_last` says that no other is in flight to its storage.
    pub(super) fn received(&mut self, expected: Expected, is_last: bool, host: &mut dyn Host) {
        let handle = expected.operand.storage;
        self.set_in_flight(handle, !is_last);
        let mut call = Call::default();
        call.begin(self.observation_site(expected.site, OpDef::RECEIVED));
        call.op.collective = Some(expected.collective);
        call.add_output(expected.operand, Produced::Written, None);
        self.name_outputs(&mut call);
        call.op.outputs[0].effect = Effect::Written;
        self.after(&mut call, host);
        self.contents_came_from_outside(handle);
        self.storages[handle].sent.take_if(|_| is_last);
    }
}
