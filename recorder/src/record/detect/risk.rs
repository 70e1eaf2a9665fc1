//! Telling beforehand that an update in place may go wrong.
//!
//! An op that ruins its own operand leaves nothing to replay from, and copying every operand of a large update would
//! cost too much. So operands are copied only if the op's inputs say that it may go non-finite. Where statistics come
//! late, that takes a wait before each op, which is worth it only if the update as a whole may go wrong.

use super::taint::Taints;
use crate::format::{Access, Phase, Role};
use crate::record::Call;
use crate::record::measure::Storages;
use gradtape_kernels::{DType, Layout, Stats};

/// How far below the end of its dtype's range a product may already be too close.
const MARGIN: f64 = 16.0;
/// The first update makes an optimizer's state, and the second is the first to use it.
const UPDATES_TO_KNOW: u32 = 2;
/// Optimizers take turns, as in a GAN. More than this many are trials of a sweep, which come one after another.
const MOST_OPTIMIZERS: u32 = 4;
/// After so many close calls that came to nothing, they are the program's habit.
const MOST_CLOSE_CALLS: u32 = 32;

pub struct Risks {
    optimizers: u32,
    /// This many of the coming updates are suspect, whatever their inputs.
    suspect_updates: u32,
    /// An op of the update that is under way may have gone wrong.
    is_close: bool,
    close_calls: u32,
    /// The most gradients in one update that were too small to be squared.
    most_vanishing: usize,
}

/// The largest of an op's numbers, or 1. By this order a NaN is the largest.
fn factor(call: &Call) -> f64 {
    call.scalars().chain([1.0]).max_by(f64::total_cmp).unwrap_or(1.0)
}

fn may_overflow((layout, stats): &(Layout, Stats), factor: f64) -> bool {
    !factor.is_finite() || stats.peak() * stats.peak().max(factor) >= layout.dtype.largest() / MARGIN
}

impl Default for Risks {
    fn default() -> Risks {
        Risks { optimizers: 0, suspect_updates: UPDATES_TO_KNOW, is_close: false, close_calls: 0, most_vanishing: 0 }
    }
}

impl Risks {
    pub fn new_optimizer(&mut self) {
        let optimizers = MOST_OPTIMIZERS.min(self.optimizers + 1);
        *self = Risks { optimizers, suspect_updates: UPDATES_TO_KNOW * optimizers, ..Risks::default() };
    }

    pub fn pass_ended(&mut self, has_updated: bool) {
        if !has_updated {
            return;
        }
        self.suspect_updates = self.suspect_updates.saturating_sub(1);
        if std::mem::take(&mut self.is_close) && self.close_calls < MOST_CLOSE_CALLS {
            self.close_calls += 1;
            self.suspect_updates = self.suspect_updates.max(self.optimizers).max(1);
        }
    }

    pub fn op_may_go_wrong(&mut self, call: &Call, storages: &Storages, taints: &Taints) -> bool {
        let (facts, factor) = (&call.facts, factor(call));
        // The lists of one op are equally long, and its tensors come before its other parameters.
        let list_len = call.op.inputs.iter().filter_map(|input| input.list_index).max().map_or(1, |it| it as usize + 1);
        let mut reads = call.inputs().enumerate().filter(|(_, (input, _))| input.access.reads());
        let is_risky = reads.any(|(at, (input, handle))| {
            let storage = &storages[handle];
            if let Some(taint) = taints.of(handle) {
                return taints.is_news(&taint);
            }
            // A window seldom breaks before the update, and activations are few beside a model.
            if input.access == Access::Update && storage.role.is_none() && facts.site.phase != Phase::Optimizer {
                return true;
            }
            storage.latest.as_ref().filter(|(layout, _)| layout.dtype.is_float()).is_some_and(|latest @ (_, stats)| {
                let is_divisor = facts.divisor == Some(at / list_len);
                facts.flow.hazard.is_some_and(|it| it.may_strike(is_divisor, stats.min, stats.max, stats.zeros > 0))
                    || may_overflow(latest, factor)
            })
        });
        self.is_close |= is_risky && facts.site.phase == Phase::Optimizer;
        is_risky
    }

    /// By the statistics of the gradients and the state, before `call` writes to any of it.
    pub fn update_may_go_wrong(&mut self, call: &Call, storages: &Storages, taints: &Taints) -> bool {
        let has_gradients = || storages.live().any(|(_, it)| it.role == Some(Role::Gradient));
        let writes_state = call.writes().any(|(_, storage)| storages[storage].role.is_some_and(Role::is_updated));
        if !writes_state || !(call.facts.site.phase == Phase::Optimizer || has_gradients()) {
            return false;
        }
        let (factor, mut vanishing) = (factor(call), 0);
        let mut is_risky = self.suspect_updates > 0;
        for (handle, storage) in storages.live().filter(|(_, it)| it.role.is_some_and(|role| role != Role::Buffer)) {
            is_risky |= taints.of(handle).is_some_and(|taint| taints.is_news(&taint));
            if let Some(latest @ (layout, stats)) = storage.latest.as_ref().filter(|(it, _)| it.dtype.is_float()) {
                // The usual constants that keep a divisor from 0 are themselves 0 in half precision.
                let is_narrow = layout.dtype == DType::F16 && storage.role == Some(Role::OptimizerState);
                is_risky |= is_narrow || may_overflow(latest, factor);
                let vanishes = stats.peak().powi(2) < layout.dtype.smallest_normal();
                vanishing += usize::from(vanishes && storage.role == Some(Role::Gradient));
            }
        }
        is_risky |= vanishing > self.most_vanishing;
        self.most_vanishing = self.most_vanishing.max(vanishing);
        is_risky
    }
}
