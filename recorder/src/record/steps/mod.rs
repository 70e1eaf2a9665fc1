//! Dividing the run into passes, and following gradients from backward to their update.

mod boundary;
mod pass;
#[cfg(test)]
mod tests;

pub(super) use boundary::{Boundary, Check, EndedPass, PassState};

use super::handle::PerStorage;
use super::measure::{Moment, Storages};
use super::{Call, Handle, Operand};
use crate::format::{Access, EventId, NameId, Phase, Role, Tensor, Update};
use gradtape_kernels::Stats;
use gradtape_ops::Special;
use pass::{OpenPass, Position, Stage};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;

/// A pass that never ends, such as validation with gradients on, is divided at the next model call after this.
const MOST_OPS_IN_PASS: u64 = 1 << 20;

#[derive(Default)]
struct Origin {
    /// The pass whose gradients it was computed from.
    gradient_pass: Option<u64>,
    /// The storage of the parameter whose gradient it is.
    gradient_of: Option<EventId>,
    /// That is a plain tensor, and no module's.
    is_of_bare: bool,
}

#[derive(Default)]
pub(super) struct Steps {
    pass: OpenPass,
    has_begun: bool,
    ops: u64,
    updates: FxHashMap<Option<u32>, u64>,
    storages: PerStorage<Origin>,
    /// The last pass in which each site began a graph, or took a parameter into one.
    layers: FxHashMap<NameId, u64>,
    /// The storages of the parameters that optimizers hold.
    held: FxHashSet<EventId>,
    boundaries: VecDeque<Boundary>,
}

impl Steps {
    pub fn next_boundary(&mut self) -> Option<Boundary> {
        self.boundaries.pop_front()
    }

    pub fn state(&self) -> PassState {
        self.pass.state()
    }

    pub fn is_in_backward(&self) -> bool {
        matches!(self.pass.stage(), Stage::Backward { .. })
    }

    pub fn has_run_backward(&self) -> bool {
        self.pass.has_run_backward()
    }

    pub fn add(&mut self, storage: Handle) {
        self.storages.set(storage, Origin::default());
    }

    pub fn optimizer_holds(&mut self, parameters: impl Iterator<Item = EventId>) {
        self.held.extend(parameters);
    }

    /// Whether freeing or zeroing this storage now gives a gradient up.
    pub fn drops_gradient(&self, storage: Handle, storages: &Storages) -> bool {
        let Origin { gradient_of, is_of_bare, .. } = self.storages[storage];
        // An input may want its gradient, as those of a checkpoint do. With no optimizer, any tensor may be trained.
        let is_of_input =
            || is_of_bare && !self.held.is_empty() && gradient_of.is_some_and(|it| !self.held.contains(&it));
        storages[storage].role == Some(Role::Gradient) && !self.is_in_backward() && !is_of_input()
    }

    fn at(&self, event: EventId) -> Position {
        Position { event, ops: self.ops }
    }

    pub fn model_called(&mut self, model: usize, now: EventId) {
        let is_endless = self.pass.ops_since(self.ops) > MOST_OPS_IN_PASS;
        let repeats = self.pass.has_called(model) && (self.pass.stage() == Stage::NoGraph || is_endless);
        self.forward_begins(matches!(self.pass.stage(), Stage::Gradients { created_graph: false, .. }), repeats, now);
        if self.pass.calls(model) && self.pass.number() == 0 {
            self.boundaries.push_back(Boundary::FirstModelCall);
        }
    }

    /// The next op, outside backward and outside any optimizer, adds to an autograd graph. `batch_is_bad` says that
    /// the program has found a non-finite value in this forward pass.
    pub fn graph_grows(&mut self, call: &Call, storages: &Storages, batch_is_bad: bool, now: EventId) {
        let stage = self.pass.stage();
        if stage != Stage::Forward {
            if self.reads_gradients(call) {
                self.pass.uses_gradients(None);
            }
            self.forward_begins(matches!(stage, Stage::Gradients { retained_graph: false, .. }), false, now);
        }
        // A program that gives a batch up comes back to the same layer with no backward pass between.
        if batch_is_bad && stage == Stage::Forward && self.layers.get(&call.op.site) == Some(&self.pass.number()) {
            self.forward_begins(false, true, now);
        }
        // A bare tensor is known as a parameter only once it has had a gradient.
        let takes_parameter = || call.inputs().any(|(_, input)| storages[input].role == Some(Role::Parameter));
        if self.pass.stage() == Stage::NoGraph || takes_parameter() {
            self.layers.insert(call.op.site, self.pass.number());
        }
        self.pass.graph_grows();
    }

    fn forward_begins(&mut self, follows_backward: bool, repeats: bool, now: EventId) {
        if self.is_in_backward() {
            return;
        }
        let mut is_new_step = false;
        if follows_backward {
            is_new_step = self.end_after_backward();
        } else if repeats {
            self.boundaries.push_back(Boundary::PassIsWhole { trains: self.has_run_backward() });
            self.end_pass(self.at(now), None);
            is_new_step = true;
        }
        if !std::mem::replace(&mut self.has_begun, true) {
            self.boundaries.extend([Boundary::StepBegins, Boundary::TrainingBegins]);
        } else if is_new_step {
            self.boundaries.push_back(Boundary::StepBegins);
        } else if self.pass.stage() == Stage::NoGraph {
            self.boundaries.push_back(Boundary::ForwardBegins);
        }
    }

    /// Returns whether the program has updated its parameters by hand.
    fn end_after_backward(&mut self) -> bool {
        let update = self.pass.was_applied_by_hand().then(|| self.count_update(None));
        self.end_pass(self.pass.end_of_backward(), update);
        update.is_some()
    }

    /// Returns false if another is under way.
    pub fn backward_begins(&mut self, place: NameId) -> bool {
        self.pass.backward_begins(place)
    }

    /// The single values that backward begins from.
    pub fn losses(&mut self, losses: &[Stats]) {
        self.pass.losses(losses);
    }

    pub fn loss_is(&mut self, loss: Option<f64>, scale: Option<f64>) {
        self.pass.loss_is(loss, scale);
    }

    pub fn gradient_norm_is(&mut self, norm: f64) {
        self.pass.gradient_norm_is(norm);
    }

    /// A parameter goes by its storage and its offset there.
    pub fn gradient(&mut self, parameter: (EventId, u64), is_bare: bool, gradient: &Operand, stats: Stats) {
        let origin = &mut self.storages[gradient.storage];
        (origin.gradient_of, origin.is_of_bare) = (Some(parameter.0), is_bare);
        self.pass.gradient(parameter, stats, gradient.layout.numel());
    }

    pub fn backward_ends(&mut self, retained_graph: bool, created_graph: bool, now: EventId) {
        let Some((ended, early_update)) = self.pass.backward_ends(retained_graph, created_graph, self.at(now)) else {
            return;
        };
        self.boundaries.extend([ended, Boundary::PassIsWhole { trains: true }]);
        if let Some(optimizer) = early_update {
            self.optimizer_stepped(optimizer, now);
        }
    }

    /// A skip adds to a streak only if it has a value to explain it.
    pub fn update_is_checked(&mut self, is_skipped: bool, bad: Option<(EventId, Tensor)>) {
        if is_skipped {
            self.boundaries.push_back(Boundary::UpdateSkipped);
            self.pass.leaves_update_out();
        }
        if bad.is_some() || !is_skipped {
            self.pass.check(Check { first_parameter: EventId::default(), bad });
        }
    }

    pub fn optimizer_stepped(&mut self, optimizer: u32, now: EventId) {
        if self.pass.defers_update(optimizer) {
            return;
        } else if self.pass.has_left_update_out() {
            self.end_pass(self.at(now), None);
            return self.boundaries.push_back(Boundary::StepBegins);
        }
        self.boundaries.extend([Boundary::UpdateApplied, Boundary::PassIsWhole { trains: self.has_run_backward() }]);
        let update = self.count_update(Some(optimizer));
        self.end_pass(self.at(now), Some(update));
        self.boundaries.push_back(Boundary::StepBegins);
    }

    pub fn ran_again(&mut self, now: EventId) {
        self.pass.lasts_until(self.at(now));
    }

    fn count_update(&mut self, optimizer: Option<u32>) -> Update {
        let count = self.updates.entry(optimizer).or_default();
        *count += 1;
        Update { optimizer, count: *count }
    }

    fn reads_gradients(&self, call: &Call) -> bool {
        call.reads().any(|(_, storage)| self.storages[storage].gradient_pass == Some(self.pass.number()))
    }

    pub fn op_ends(&mut self, call: &Call, id: EventId, storages: &Storages, memory: &mut Moment) {
        let facts = &call.facts;
        self.ops += u64::from(!facts.is_observation);
        let after = self.at(EventId(id.0 + 1));
        let uses_gradients = self.has_run_backward() && self.reads_gradients(call);
        if uses_gradients {
            self.pass.uses_gradients(Some(after));
        }
        if uses_gradients || facts.site.phase == Phase::Backward {
            for (_, storage, _) in call.results().filter(|(_, storage, _)| !storages[*storage].is_state()) {
                self.storages[storage].gradient_pass = Some(self.pass.number());
            }
        }
        if call.inputs().all(|(input, _)| input.access == Access::Overwrite)
            && call.inputs().any(|(_, zeroed)| self.drops_gradient(zeroed, storages))
        {
            self.boundaries.push_back(Boundary::GradientsDropped);
        }
        match facts.flow.special {
            Some(Special::Multiply) if facts.site.scaler && facts.site.phase == Phase::Forward => {
                let scale = call.inputs().nth(1);
                let scale = scale.and_then(|(scale, storage)| storages.stats(storage, &scale.tensor.layout, memory));
                self.pass.scales_loss(scale.map(|stats| stats.mean));
            }
            Some(Special::CheckGradients) => self.checks_gradients(call, id),
            Some(Special::UpdateScale) if self.pass.is_skipped() => self.end_pass(after, None),
            _ => {}
        }
    }

    fn checks_gradients(&mut self, call: &Call, id: EventId) {
        let mut gradients = call.op.inputs.iter().filter(|input| input.list_index.is_some());
        let bad = gradients.find(|input| input.is_non_finite());
        self.boundaries.extend(bad.map(|_| Boundary::UpdateSkipped));
        // One line may check for several optimizers, so a check goes by what it checks.
        let first_parameter = call.inputs().find_map(|(_, it)| self.storages[it].gradient_of).unwrap_or_default();
        self.pass.check(Check { first_parameter, bad: bad.map(|input| (id, input.tensor.clone())) });
    }

    /// `is_whole` is false if the recorder gave up.
    pub fn run_ends(&mut self, is_whole: bool, now: EventId) {
        self.boundaries.extend(is_whole.then(|| Boundary::PassIsWhole { trains: self.has_run_backward() }));
        if self.pass.was_applied_by_hand() {
            self.end_after_backward();
        }
        if self.pass.first_event() < now {
            self.end_pass(self.at(now), None);
        }
    }

    fn end_pass(&mut self, end: Position, update: Option<Update>) {
        self.boundaries.push_back(Boundary::PassEnded(Box::new(self.pass.end(end, update))));
    }
}
