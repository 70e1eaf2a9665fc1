//! Values that are still finite, but only just.

use super::Flag;
use crate::format::{EventId, NameId, NearMiss, NearMissKind, Output, Phase, Summary};
use crate::record::Call;
use crate::record::measure::Storages;
use crate::record::steps::PassState;
use crate::semantics::inputs_of;
use gradtape_kernels::{Layout, Stats};
use rustc_hash::FxHashMap;

/// The share of its dtype's range from which a value is one doubling away from overflow.
const CLOSE_TO_OVERFLOW: f64 = 0.5;
/// The share of a gradient that must newly be zero, and by which either kind must worsen to be written again.
const MARKED_SHARE: f64 = 0.1;

/// The worst so far at each site.
#[derive(Default)]
pub struct NearMisses(FxHashMap<(NameId, NearMissKind), f64>);

impl NearMisses {
    pub fn op_ends(&mut self, call: &Call, op: EventId, pass: PassState, storages: &Storages, flags: &mut Vec<Flag>) {
        let (site, in_backward) = (call.op.site, call.facts.site.phase == Phase::Backward);
        for output in &call.op.outputs {
            let dtype = output.tensor.layout.dtype;
            let Some(stats) = output.stats.filter(|stats| dtype.is_float() && stats.is_finite()) else { continue };
            let found = if stats.peak() >= dtype.largest() * CLOSE_TO_OVERFLOW {
                // A scaler keeps gradients near the top of the range on purpose.
                let is_routine = (in_backward && pass.is_scaled) || call.facts.is_observation;
                let share = stats.peak() / dtype.largest();
                (!is_routine && grew_here(call, output, storages)).then_some((NearMissKind::Overflow, share))
            } else if in_backward && stats.rms < dtype.smallest_normal() && stats.zeros > 0 {
                underflowed_share(call, output, &stats, storages).map(|share| (NearMissKind::Underflow, share))
            } else {
                None
            };
            let Some((kind, share)) = found else { continue };
            let worst = self.0.entry((site, kind)).or_default();
            if share >= *worst + MARKED_SHARE {
                *worst = share;
                let dtype = dtype.name().to_owned();
                flags.push(Flag::Found(Summary::NearMiss(NearMiss { kind, op, site, dtype, share })));
            }
        }
    }
}

fn known_inputs<'a>(
    call: &'a Call,
    output: &'a Output,
    storages: &'a Storages,
) -> impl Iterator<Item = &'a (Layout, Stats)> {
    let known = inputs_of(&call.op, output).filter_map(|(at, _)| storages[call.input_storages[at]].latest.as_ref());
    known.filter(|(layout, _)| layout.dtype.is_float())
}

/// False for a mask made of the dtype's lowest value, and for ops that only pass a large value on.
fn grew_here(call: &Call, output: &Output, storages: &Storages) -> bool {
    let dtype = output.tensor.layout.dtype;
    let close = dtype.largest() * CLOSE_TO_OVERFLOW;
    let was_as_large = |(layout, stats): &(Layout, Stats)| {
        stats.peak() >= close && (layout.dtype == dtype || stats.peak() == dtype.largest())
    };
    !call.scalars().any(|scalar| scalar >= close) && !known_inputs(call, output, storages).any(was_as_large)
}

/// The share of zeros that no input accounts for, in a gradient small enough to be losing its last bits.
fn underflowed_share(call: &Call, output: &Output, stats: &Stats, storages: &Storages) -> Option<f64> {
    let zero_share = |layout: &Layout, stats: &Stats| stats.zeros as f64 / layout.numel().max(1) as f64;
    let (layout, inputs) = (&output.tensor.layout, || known_inputs(call, output, storages));
    let is_cast = inputs().any(|(input, _)| input.dtype != layout.dtype);
    // Nothing but zeros, or zeros from an op that fills, more likely means a dead branch.
    if !is_cast && (call.facts.flow.moves || stats.peak() == 0.0) {
        return None;
    }
    let inherited = inputs().map(|(layout, stats)| zero_share(layout, stats)).reduce(f64::max)?;
    Some(zero_share(layout, stats) - inherited).filter(|&share| share >= MARKED_SHARE)
}
