//! The pass that is under way.

use super::{Boundary, Check, EndedPass, PassState};
use crate::format::{EventId, NameId, Pass, Update};
use gradtape_kernels::Stats;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    NoGraph,
    Forward,
    /// One call may run inside another. An optimizer may step from a gradient hook, before backward is over.
    Backward {
        calls: u32,
        early_update: Option<u32>,
    },
    /// What backward left alive tells whether more of this pass is to come.
    Gradients {
        retained_graph: bool,
        created_graph: bool,
    },
}

/// A place in the run, with the number of ops before it.
#[derive(Clone, Copy, Default)]
pub struct Position {
    pub event: EventId,
    pub ops: u64,
}

#[derive(Default)]
pub struct OpenPass {
    number: u64,
    stage: Stage,
    record: Pass,
    ops_before: u64,
    is_scaled: bool,
    /// Modules that the program has called directly.
    models: FxHashSet<usize>,
    backward_place: NameId,
    /// Just past the last op that belongs with the latest backward pass.
    end_of_backward: Position,
    used_gradients: bool,
    /// By the storage and offset of their parameter, with their numbers of elements.
    gradients: BTreeMap<(EventId, u64), (Stats, u64)>,
    checks: Vec<Check>,
}

impl OpenPass {
    pub fn number(&self) -> u64 {
        self.number
    }

    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn state(&self) -> PassState {
        PassState { is_scaled: self.is_scaled, is_forward: self.stage == Stage::Forward }
    }

    pub fn first_event(&self) -> EventId {
        self.record.first_event
    }

    pub fn end_of_backward(&self) -> Position {
        self.end_of_backward
    }

    pub fn ops_since(&self, ops: u64) -> u64 {
        ops - self.ops_before
    }

    pub fn has_run_backward(&self) -> bool {
        self.record.backward
    }

    pub fn has_called(&self, model: usize) -> bool {
        self.models.contains(&model)
    }

    pub fn is_skipped(&self) -> bool {
        self.has_left_update_out() || self.checks.iter().any(|check| check.bad.is_some())
    }

    /// Its optimizer will step all the same, inside compiled code.
    pub fn leaves_update_out(&mut self) {
        self.record.skipped = true;
    }

    pub fn has_left_update_out(&self) -> bool {
        self.record.skipped
    }

    pub fn was_applied_by_hand(&self) -> bool {
        self.used_gradients && !self.is_scaled
    }

    /// Returns whether this is its first call of a model.
    pub fn calls(&mut self, model: usize) -> bool {
        self.models.insert(model) && self.models.len() == 1
    }

    pub fn graph_grows(&mut self) {
        if self.stage == Stage::NoGraph {
            self.stage = Stage::Forward;
        }
    }

    /// An op reads them, and belongs with backward if it ends `until`.
    pub fn uses_gradients(&mut self, until: Option<Position>) {
        (self.used_gradients, self.end_of_backward) = (true, until.unwrap_or(self.end_of_backward));
    }

    /// What has just been run again belongs to this pass, even after its backward.
    pub fn lasts_until(&mut self, position: Position) {
        self.end_of_backward = position;
    }

    pub fn scales_loss(&mut self, scale: Option<f64>) {
        (self.is_scaled, self.record.loss_scale) = (true, scale);
    }

    pub fn backward_begins(&mut self, place: NameId) -> bool {
        if let Stage::Backward { calls, .. } = &mut self.stage {
            *calls += 1;
            return false;
        }
        (self.stage, self.backward_place) = (Stage::Backward { calls: 1, early_update: None }, place);
        true
    }

    pub fn losses(&mut self, losses: &[Stats]) {
        let value = |it: &Stats| {
            let non_finite = [(it.pos_inf, f64::INFINITY), (it.neg_inf, f64::NEG_INFINITY), (it.nan, f64::NAN)];
            non_finite.iter().find(|(count, _)| *count > 0).map_or(it.mean, |(_, value)| *value)
        };
        if !losses.is_empty() {
            let sum = losses.iter().map(value).fold(0.0, |sum, loss| sum + loss);
            self.record.loss = Some(sum / self.record.loss_scale.unwrap_or(1.0));
        }
    }

    pub fn loss_is(&mut self, loss: Option<f64>, scale: Option<f64>) {
        let record = &mut self.record;
        (record.loss, record.loss_scale) = (loss.or(record.loss.map(|scaled| scaled / scale.unwrap_or(1.0))), scale);
    }

    pub fn gradient_norm_is(&mut self, norm: f64) {
        self.record.gradient_norm = Some(norm);
    }

    pub fn gradient(&mut self, parameter: (EventId, u64), stats: Stats, elements: u64) {
        self.gradients.insert(parameter, (stats, elements));
    }

    /// Returns whether the update has to wait for the end of backward.
    pub fn defers_update(&mut self, optimizer: u32) -> bool {
        let Stage::Backward { early_update, .. } = &mut self.stage else { return false };
        early_update.get_or_insert(optimizer);
        true
    }

    /// For the outermost call, gives its boundary and the optimizer that stepped during it.
    pub fn backward_ends(
        &mut self,
        retained_graph: bool,
        created_graph: bool,
        now: Position,
    ) -> Option<(Boundary, Option<u32>)> {
        let early_update = match &mut self.stage {
            Stage::Backward { calls: 1, early_update } => *early_update,
            Stage::Backward { calls, .. } => {
                *calls -= 1;
                return None;
            }
            _ => None,
        };
        self.stage = Stage::Gradients { retained_graph, created_graph };
        (self.record.backward, self.record.retained_graph) = (true, retained_graph);
        (self.end_of_backward, self.used_gradients) = (now, false);
        let (place, model) = (self.backward_place, self.gradients.keys().next().map(|(storage, _)| *storage));
        let (loss, gradient_norm) = (self.record.loss, self.gradient_norm());
        Some((Boundary::BackwardEnded { place, model, loss, gradient_norm }, early_update))
    }

    pub fn check(&mut self, check: Check) {
        match self.checks.iter_mut().find(|known| known.first_parameter == check.first_parameter) {
            Some(known) => known.bad = known.bad.take().or(check.bad),
            None => self.checks.push(check),
        }
    }

    fn gradient_norm(&self) -> Option<f64> {
        let squared = |&(stats, elements): &(Stats, u64)| match stats.is_finite() {
            true => stats.rms.powi(2) * elements as f64,
            false => f64::NAN,
        };
        let squares = self.gradients.values().map(squared).reduce(|sum, square| sum + square);
        Some(squares.map(f64::sqrt).or(self.record.gradient_norm)? / self.record.loss_scale.unwrap_or(1.0))
    }

    fn has_nothing_to_learn(&self) -> bool {
        let sum = |of: fn(&Stats, u64) -> u64| self.gradients.values().map(|(stats, count)| of(stats, *count)).sum();
        let sound: u64 = sum(|stats, count| count.saturating_sub(stats.non_finite() + stats.zeros));
        !self.gradients.is_empty() && sound <= sum(|stats, _| stats.non_finite())
    }

    /// It becomes the next pass.
    pub fn end(&mut self, end: Position, update: Option<Update>) -> EndedPass {
        let (gradient_norm, skipped) = (self.gradient_norm(), self.is_skipped());
        let has_nothing_to_learn = self.has_nothing_to_learn();
        let record = Pass { first_event: end.event, ..Pass::default() };
        let next = OpenPass { number: self.number + 1, record, ops_before: end.ops, ..OpenPass::default() };
        let OpenPass { record, is_scaled, checks, .. } = std::mem::replace(self, next);
        let record = Pass { end_event: end.event, ops_so_far: end.ops, gradient_norm, skipped, update, ..record };
        EndedPass { record, is_scaled, checks, has_nothing_to_learn }
    }
}
