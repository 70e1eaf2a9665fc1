//! Values that are still finite, but only just.

use super::sites::SiteFacts;
use super::{Call, Ledger};
use crate::format::{Arg, EventId, NearMiss, NearMissKind, Output, Phase, Summary};
use crate::semantics::inputs_of;
use gradtape_kernels::{Layout, Stats};

/// The share of its dtype's range from which a value is one doubling away from overflow.
const CLOSE_TO_OVERFLOW: f64 = 0.5;
/// The share of a gradient that must newly be zero, and by which either kind must worsen to be written again.
const MARKED_SHARE: f64 = 0.1;

fn zero_share(layout: &Layout, stats: &Stats) -> f64 {
    stats.zeros as f64 / layout.numel().max(1) as f64
}

impl Ledger {
    pub(super) fn look_for_near_misses(&mut self, call: &Call, facts: &SiteFacts, id: EventId) {
        for output in &call.op.outputs {
            let dtype = output.tensor.layout.dtype;
            let Some(stats) = output.stats.filter(|stats| dtype.is_float() && stats.is_finite()) else { continue };
            let in_backward = facts.site.phase == Phase::Backward;
            let found = if stats.peak() >= dtype.largest() * CLOSE_TO_OVERFLOW {
                // A scaler keeps gradients near the top of the range on purpose.
                let routine = (in_backward && self.pass.scaled) || facts.is_observation;
                (!routine && self.grew_here(call, output))
                    .then(|| (NearMissKind::Overflow, stats.peak() / dtype.largest()))
            } else if in_backward && stats.rms < dtype.smallest_normal() && stats.zeros > 0 {
                self.underflowed_share(call, output, &stats).map(|share| (NearMissKind::Underflow, share))
            } else {
                None
            };
            let Some((kind, share)) = found else { continue };
            let worst = self.near_misses.entry((call.op.site, kind)).or_default();
            if share >= *worst + MARKED_SHARE {
                *worst = share;
                let dtype = dtype.name().to_owned();
                self.summarise(Summary::NearMiss(NearMiss { kind, op: id, site: call.op.site, dtype, share }));
            }
        }
    }

    fn known_inputs<'a>(&'a self, call: &'a Call, output: &'a Output) -> impl Iterator<Item = &'a (Layout, Stats)> {
        let known =
            inputs_of(&call.op, output).filter_map(|(index, _)| self.storages[call.inputs[index]].latest.as_ref());
        known.filter(|(layout, _)| layout.dtype.is_float())
    }

    /// False for a mask made of the dtype's lowest value, and for ops that only pass a large value on.
    fn grew_here(&self, call: &Call, output: &Output) -> bool {
        let dtype = output.tensor.layout.dtype;
        let close = dtype.largest() * CLOSE_TO_OVERFLOW;
        !call.op.args.iter().any(|arg| matches!(*arg, Arg::Float(value) if value.abs() >= close))
            && !self.known_inputs(call, output).any(|(layout, stats)| {
                stats.peak() >= close && (layout.dtype == dtype || stats.peak() == dtype.largest())
            })
    }

    /// The share of zeros that no input accounts for, in a gradient small enough to be losing its last bits.
    fn underflowed_share(&self, call: &Call, output: &Output, stats: &Stats) -> Option<f64> {
        let layout = &output.tensor.layout;
        let is_cast = self.known_inputs(call, output).any(|(input, _)| input.dtype != layout.dtype);
        let moves = self.sites.get(&call.op.site).is_some_and(|facts| facts.flow.moves);
        // Nothing but zeros, or zeros from an op that fills, more likely means a dead branch.
        if !is_cast && (moves || stats.peak() == 0.0) {
            return None;
        }
        let inherited =
            self.known_inputs(call, output).map(|(layout, stats)| zero_share(layout, stats)).reduce(f64::max)?;
        Some(zero_share(layout, stats) - inherited).filter(|&share| share >= MARKED_SHARE)
    }
}
