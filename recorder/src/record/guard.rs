//! Keeping an in-place op replayable when its step no longer is.
//!
//! An op that ruins its own operand leaves nothing to replay from, and copying every operand of a large update would
//! cost too much. So operands are copied only if the op's inputs say that it may go non-finite.

use super::keyframes::size;
use super::taint::Class;
use super::{Call, Host, Ledger};
use crate::format::{Access, Arg, Phase};

/// How far below the end of its dtype's range a product may already be too close.
const MARGIN: f64 = 16.0;

impl Ledger {
    pub(super) fn guard(&mut self, call: &mut Call, host: &mut dyn Host) {
        if !self.window.broken || !self.looks_risky(call) {
            return;
        }
        let updated = || call.op.inputs.iter().zip(&call.inputs).filter(|(input, _)| input.access == Access::Update);
        let mut copies = Vec::new();
        let fits =
            updated().map(|(input, _)| size(&input.tensor.layout.span())).sum::<u64>() <= self.window.budgets.guard;
        if fits && updated().all(|(input, &handle)| host.copy(handle, input.tensor.layout.span(), &mut copies)) {
            call.guard = Some(copies);
        }
    }

    fn looks_risky(&mut self, call: &Call) -> bool {
        let facts = *self.facts(call.op.site);
        let scalars = call.op.args.iter().filter_map(|arg| match *arg {
            Arg::Float(value) => Some(value.abs()),
            _ => None,
        });
        // By this order a NaN is the largest.
        let factor = scalars.chain([1.0]).max_by(f64::total_cmp).unwrap_or(1.0);
        let mut read = call.op.inputs.iter().zip(&call.inputs).filter(|(input, _)| input.access.reads());
        read.any(|(input, &handle)| {
            let storage = &self.storages[handle];
            if let Some(taint) = storage.taint {
                return taint.class >= Class::Gradient && !self.harms.is_reported(&taint);
            }
            // A window seldom breaks before the update, and activations are few beside a model.
            if input.access == Access::Update && storage.role.is_none() && facts.site.phase != Phase::Optimizer {
                return true;
            }
            storage.latest.as_ref().filter(|(layout, _)| layout.dtype.is_float()).is_some_and(|(layout, stats)| {
                let is_first = input.access != Access::Read;
                let at_singularity =
                    facts.flow.hazard.is_some_and(|it| it.may_strike(is_first, stats.min, stats.max, stats.zeros > 0));
                let reach = stats.peak() * stats.peak().max(factor);
                at_singularity || !factor.is_finite() || reach >= layout.dtype.largest() / MARGIN
            })
        })
    }
}
