//! Dividing the run into passes, and following gradients from backward to their update.

use super::keyframes::Reason;
use super::sites::SiteFacts;
use super::taint::{Class, Taint};
use super::{Call, Handle, Host, Ledger, Operand};
use crate::format::*;
use crate::write::Worth;
use gradtape_kernels::Stats;
use gradtape_ops::Special;
use rustc_hash::{FxHashMap, FxHashSet};

/// A pass that never ends, such as validation with gradients on, is divided at the next model call after this.
const MOST_OPS_IN_PASS: u64 = 1 << 20;

impl Skip {
    /// This many skips in a row at the end of a run mean that it has stopped learning.
    pub const STALLED_AT_END: u32 = 5;
    /// This many mean so whatever follows: halving the scale so often takes any usual one far below 1.
    pub const STALLED: u32 = 32;
}

#[derive(Default)]
pub(super) struct OpenPass {
    pub scaled: bool,
    number: u64,
    record: Pass,
    ops_before: u64,
    /// Modules that the program has called directly.
    models: FxHashSet<usize>,
    has_graph: bool,
    /// What the latest backward pass left alive, which tells whether more of this pass is to come.
    retained_graph: bool,
    created_graph: bool,
    running_backward: u32,
    /// Where the latest backward pass was called, and the first storage among the parameters that got a gradient.
    backward_place: NameId,
    first_parameter: Option<EventId>,
    /// Just past the last op that belongs with the latest backward pass, and the ops up to there.
    tail: (EventId, u64),
    used_gradients: bool,
    /// The program has found a bad value in the forward pass, or has begun backward from one.
    failed_check: bool,
    /// The first non-finite value in its graph or its backward pass.
    pub first_bad: Option<(EventId, Tensor)>,
    /// An optimizer that stepped from a gradient hook, before backward was over.
    early_update: Option<u32>,
    /// By parameter, with their numbers of elements.
    gradients: FxHashMap<usize, (Stats, u64)>,
    bad_gradient: Option<(EventId, Tensor)>,
    /// A scaler's checks by their first parameter, each with the first bad gradient that it found.
    checks: Vec<(EventId, Option<(EventId, Tensor)>)>,
}

impl OpenPass {
    pub fn has_run_backward(&self) -> bool {
        self.record.backward
    }

    fn gradient_norm(&self) -> Option<f64> {
        let squared = |&(stats, count): &(Stats, u64)| match stats.is_finite() {
            true => stats.rms.powi(2) * count as f64,
            false => f64::NAN,
        };
        let squares = self.gradients.values().map(squared).reduce(|sum, square| sum + square)?;
        Some(squares.sqrt() / self.record.loss_scale.unwrap_or(1.0))
    }

    /// Whether little or nothing is left of the gradients once their non-finite elements are taken out.
    fn has_nothing_to_learn(&self) -> bool {
        let sum = |of: fn(&Stats, u64) -> u64| self.gradients.values().map(|(stats, count)| of(stats, *count)).sum();
        let sound: u64 = sum(|stats, count| count.saturating_sub(stats.non_finite() + stats.zeros));
        !self.gradients.is_empty() && sound <= sum(|stats, _| stats.non_finite())
    }
}

#[derive(Default)]
pub(super) struct History {
    began_forward: bool,
    kept_backward: bool,
    kept_forward: bool,
    /// By the label of their parameter.
    gradient_labels: FxHashMap<Option<NameId>, NameId>,
    updates: FxHashMap<Option<u32>, u64>,
    streaks: FxHashMap<Option<EventId>, u32>,
    /// Since the program's own streak began, it has thrown gradients or a batch away.
    has_discarded: bool,
    skips: u64,
}

impl Ledger {
    /// The program calls a module directly. `model` is any number that tells live modules apart.
    pub fn model_called(&mut self, model: usize, host: &mut dyn Host) {
        let pass = &self.pass;
        let repeats =
            pass.models.contains(&model) && (!pass.has_graph || self.ops - pass.ops_before > MOST_OPS_IN_PASS);
        self.forward_begins(pass.record.backward && !pass.created_graph, repeats, host);
        // Setting a model up may have looked like a forward pass, as sharding it does.
        if self.pass.number == 0 && self.pass.models.is_empty() && self.window.broken {
            self.cut();
        }
        self.pass.models.insert(model);
    }

    /// The next op, outside backward and outside any optimizer, adds to an autograd graph.
    pub fn graph_grows(&mut self, call: &Call, host: &mut dyn Host) {
        if self.pass.record.backward || !self.pass.has_graph {
            self.pass.used_gradients |= self.reads_gradients(call);
            self.forward_begins(self.pass.record.backward && !self.pass.retained_graph, false, host);
        }
        // A program that gives a batch up comes back to the same layer with no backward pass between.
        let number = self.pass.number;
        if self.pass.failed_check && !self.pass.record.backward && self.facts(call.op.site).last_pass == Some(number) {
            self.forward_begins(false, true, host);
        }
        // A bare tensor is known as a parameter only once it has had a gradient.
        if !self.pass.has_graph || call.inputs.iter().any(|&input| self.storages[input].role == Some(Role::Parameter)) {
            self.facts(call.op.site).last_pass = Some(self.pass.number);
        }
        self.pass.has_graph = true;
    }

    /// Whether this op is an optimizer's, and writes to the model or to the optimizer's own state.
    pub(super) fn updates_state(&mut self, call: &Call) -> bool {
        let mut inputs = call.op.inputs.iter().zip(&call.inputs);
        inputs.any(|(input, &handle)| input.access.writes() && self.storages[handle].is_state())
            && self.facts(call.op.site).site.phase == Phase::Optimizer
    }

    /// A storage is freed or zeroed. If it is a gradient, the update that it was for has been applied or never will be.
    pub(super) fn loses_values(&mut self, handle: Handle) {
        if self.storages[handle].role == Some(Role::Gradient) && self.pass.running_backward == 0 {
            self.harms.update_is_skipped();
            self.history.has_discarded = true;
        }
    }

    fn forward_begins(&mut self, follows_backward: bool, repeats: bool, host: &mut dyn Host) {
        if self.pass.running_backward > 0 {
            return;
        }
        // Loading and initialising a model would be slow to replay, and tell nothing.
        let is_first = !std::mem::replace(&mut self.history.began_forward, true);
        let mut cut = is_first;
        if follows_backward {
            let update = self.manual_update();
            cut |= update.is_some();
            self.end_pass(self.pass.tail, update, host);
        } else if repeats {
            self.keep_if_due(host);
            self.end_pass((self.next_event(), self.ops), None, host);
            cut = true;
        }
        if cut || (!self.pass.has_graph && self.window.is_spent()) {
            self.cut();
        }
        // All later steps hang on this one, so it must not break first, as it would if the model were dropped.
        if is_first && self.runs_on && self.storages.live_bytes() <= self.first_step_bytes() {
            self.keep(Reason::FirstStep, host);
        }
    }

    /// The first pass with a backward, and the first without, are kept so that a healthy run replays too. So is one
    /// now and then, to run on from.
    pub(super) fn keep_if_due(&mut self, host: &mut dyn Host) {
        if self.history.began_forward {
            self.forecast();
        }
        self.keep_if_asked(host);
        let history = &mut self.history;
        let trains = self.pass.record.backward;
        if self.ops > 0 && !history.kept_backward && (trains || !history.kept_forward) {
            (history.kept_backward, history.kept_forward) = (trains, true);
            self.keep(Reason::FirstStep, host);
        } else if trains == history.kept_backward {
            self.keep(Reason::Periodic, host);
        }
    }

    /// Backward is about to start from these tensors, at `place`.
    pub fn backward_begins(&mut self, place: NameId, roots: Vec<Operand>, host: &mut dyn Host) {
        self.pass.running_backward += 1;
        if self.pass.running_backward > 1 {
            return;
        }
        self.pass.backward_place = place;
        let mut loss = None;
        for root in roots.into_iter().filter(|root| root.layout.numel() == 1) {
            let handle = root.storage;
            self.catch_up(place, handle, &root.layout, true, host);
            let Some(stats) = self.stats_of(handle, &root.layout, host) else { continue };
            let infinities =
                [(stats.pos_inf, f64::INFINITY), (stats.neg_inf, f64::NEG_INFINITY), (stats.nan, f64::NAN)];
            *loss.get_or_insert(0.0) +=
                infinities.iter().find(|(count, _)| *count > 0).map_or(stats.mean, |found| found.1);
            let only_scaled = self.overflowed_by_scaling(&root, &stats);
            let value = self.tensor(root);
            if let (false, Some(writer)) = (stats.is_finite() || only_scaled, value.writer)
                && self.harm(HarmKind::Loss, writer, place, handle, &value, host)
            {
                self.fail_check(writer, &value);
            }
        }
        self.pass.record.loss =
            loss.map(|loss| loss / self.pass.record.loss_scale.unwrap_or(1.0)).or(self.pass.record.loss);
    }

    pub fn backward_ends(&mut self, retained_graph: bool, created_graph: bool, host: &mut dyn Host) {
        let tail = (self.next_event(), self.ops);
        let pass = &mut self.pass;
        pass.running_backward = pass.running_backward.saturating_sub(1);
        if pass.running_backward == 0 {
            (pass.record.backward, pass.retained_graph, pass.created_graph) = (true, retained_graph, created_graph);
            (pass.tail, pass.used_gradients) = (tail, false);
            let measures = [pass.record.loss, pass.gradient_norm()];
            self.look_for_spike(self.pass.backward_place, self.pass.first_parameter, measures, host);
            self.keep_if_due(host);
            if let Some(optimizer) = self.pass.early_update {
                self.optimizer_stepped(optimizer, host);
            }
        }
    }

    /// Backward has delivered a gradient: into `parameter`, or else to the program.
    pub fn gradient(&mut self, parameter: Option<Handle>, gradient: Operand, host: &mut dyn Host) {
        let handle = gradient.storage;
        let Some(stats) = self.stats_of(handle, &gradient.layout, host) else { return };
        if let Some(parameter) = parameter {
            self.pass.gradients.insert(parameter.index(), (stats, gradient.layout.numel()));
            let id = self.storages[parameter].id;
            self.storages[handle].gradient_of = Some(id);
            self.pass.first_parameter = Some(self.pass.first_parameter.map_or(id, |first| first.min(id)));
            if !self.storages[handle].is_state() {
                let label = self.gradient_label(self.storages[parameter].label);
                self.label(handle, Role::Gradient, label);
            }
        }
        let storage = &self.storages[handle];
        if !stats.is_finite()
            && self.pass.bad_gradient.is_none()
            && storage.taint.is_some_and(|taint| taint.class != Class::Excused)
        {
            self.pass.bad_gradient = storage.writer.map(|writer| (writer, self.tensor(gradient)));
        }
    }

    fn gradient_label(&mut self, parameter: Option<NameId>) -> NameId {
        if let Some(&label) = self.history.gradient_labels.get(&parameter) {
            return label;
        }
        let name = parameter.and_then(|label| self.names.label(label)).map(|label| label.name.clone());
        let label = self.intern(Name::Label(Label { role: Role::Gradient, name: name.unwrap_or_default() }));
        *self.history.gradient_labels.entry(parameter).or_insert(label)
    }

    pub fn new_optimizer(&mut self, optimizer: Optimizer) {
        self.summarise(Summary::Optimizer(optimizer));
        self.harms.new_trial();
    }

    pub fn optimizer_stepped(&mut self, optimizer: u32, host: &mut dyn Host) {
        if self.pass.running_backward > 0 {
            self.pass.early_update.get_or_insert(optimizer);
            return;
        }
        if self.harms.awaits_update() {
            self.update_is_applied(host);
        }
        self.keep_if_due(host);
        let update = self.count_update(Some(optimizer));
        self.end_pass((self.next_event(), self.ops), Some(update), host);
        self.cut();
    }

    fn count_update(&mut self, optimizer: Option<u32>) -> Update {
        let count = self.history.updates.entry(optimizer).or_default();
        *count += 1;
        Update { optimizer, count: *count }
    }

    fn manual_update(&mut self) -> Option<Update> {
        (self.pass.used_gradients && !self.pass.scaled).then(|| self.count_update(None))
    }

    fn reads_gradients(&self, call: &Call) -> bool {
        let mut read = call.op.inputs.iter().zip(&call.inputs).filter(|(input, _)| input.access.reads());
        read.any(|(_, &handle)| self.storages[handle].gradient_pass == Some(self.pass.number))
    }

    pub(super) fn advance_pass(&mut self, call: &Call, facts: &SiteFacts, id: EventId, host: &mut dyn Host) {
        let uses_gradients = self.pass.record.backward && self.reads_gradients(call);
        if uses_gradients {
            (self.pass.used_gradients, self.pass.tail) = (true, (self.next_event(), self.ops));
        }
        if uses_gradients || facts.site.phase == Phase::Backward {
            for (output, &(handle, _)) in call.op.outputs.iter().zip(&call.outputs) {
                if output.effect != Effect::Alias && !self.storages[handle].is_state() {
                    self.storages[handle].gradient_pass = Some(self.pass.number);
                }
            }
        }
        if call.op.inputs.iter().all(|input| input.access == Access::Overwrite) {
            call.inputs.iter().for_each(|&zeroed| self.loses_values(zeroed));
        }
        match facts.flow.special {
            Some(Special::Multiply) if facts.site.scaler && facts.site.phase == Phase::Forward => {
                self.pass.scaled = true;
                if let (Some(scale), Some(&handle)) = (call.op.inputs.get(1), call.inputs.get(1)) {
                    self.pass.record.loss_scale =
                        self.stats_of(handle, &scale.tensor.layout, host).map(|stats| stats.mean);
                }
            }
            Some(Special::CheckGradients) => {
                let bad = call
                    .op
                    .inputs
                    .iter()
                    .find(|input| input.lane.is_some() && input.stats.is_some_and(|stats| !stats.is_finite()));
                let bad = bad.map(|input| (id, input.tensor.clone()));
                if bad.is_some() {
                    self.harms.update_is_skipped();
                }
                // One line may check for several optimizers, so a check goes by what it checks.
                let check = call.inputs.iter().find_map(|&input| self.storages[input].gradient_of).unwrap_or_default();
                match self.pass.checks.iter_mut().find(|(known, _)| *known == check) {
                    Some((_, found)) => *found = found.take().or(bad),
                    None => self.pass.checks.push((check, bad)),
                }
            }
            Some(Special::UpdateScale) if self.pass.checks.iter().any(|(_, bad)| bad.is_some()) => {
                self.end_pass((self.next_event(), self.ops), None, host);
            }
            _ => {}
        }
    }

    /// Whether a diagnosis may find that skipped batches kept the run from learning.
    pub(super) fn may_have_stalled(&self) -> bool {
        let History { streaks, skips, .. } = &self.history;
        !streaks.is_empty() || (*skips >= Skip::STALLED_AT_END.into() && skips * 4 > self.pass.number)
    }

    pub(super) fn end_last_pass(&mut self, host: &mut dyn Host) {
        if let Some(update) = self.manual_update() {
            self.end_pass(self.pass.tail, Some(update), host);
        }
        if self.pass.record.first_event < self.next_event() {
            self.end_pass((self.next_event(), self.ops), None, host);
        }
    }

    fn end_pass(&mut self, (end_event, ops_so_far): (EventId, u64), update: Option<Update>, host: &mut dyn Host) {
        let record = Pass { first_event: end_event, ..Pass::default() };
        let next = OpenPass { number: self.pass.number + 1, record, ops_before: ops_so_far, ..OpenPass::default() };
        let ended = std::mem::replace(&mut self.pass, next);
        let (loss_scale, gradient_norm) = (ended.record.loss_scale, ended.gradient_norm());
        let skipped = ended.checks.iter().any(|(_, bad)| bad.is_some());
        let (is_wiped_out, has_bad_gradient) = (ended.has_nothing_to_learn(), ended.bad_gradient.is_some());
        for (check, bad) in ended.checks {
            self.count_skip(Some(check), bad, loss_scale, host);
        }
        let is_applied = update.is_some_and(|update| update.optimizer.is_some());
        let bad = match (is_applied, ended.scaled) {
            _ if skipped || self.harms.has_ruined => None,
            (true, _) => ended.bad_gradient.or(ended.first_bad).filter(|_| is_wiped_out),
            (false, true) => None,
            (false, false) => ended.bad_gradient,
        };
        if has_bad_gradient {
            self.harms.bad_gradients_are_left();
        }
        let waits_with_bad_loss = !is_applied && !ended.scaled && ended.record.loss.is_some_and(|it| !it.is_finite());
        // The record of a failed check was written at once.
        if ended.failed_check && bad.is_none() && (!ended.record.backward || waits_with_bad_loss) {
            self.lengthen_streak(None, host);
            self.history.has_discarded |= !ended.record.backward;
        } else if ended.record.backward {
            self.count_skip(None, bad, None, host);
            self.history.has_discarded |= is_applied;
        }
        let memory = self.gauges.end_pass();
        self.summarise(Summary::Pass(Pass {
            end_event,
            ops_so_far,
            seconds: self.started.elapsed().as_secs_f64(),
            gradient_norm,
            skipped,
            update,
            retained_graph: ended.retained_graph,
            memory,
            ..ended.record
        }));
    }

    /// The program has tested or read a non-finite value. If that is of its forward pass, it may now give the batch up.
    pub(super) fn program_looked(&mut self, op: EventId, taint: Taint, value: &Tensor) {
        let is_of_forward = self.pass.has_graph && !self.pass.record.backward && self.pass.running_backward == 0;
        let is_loss_or_output = value.layout.numel() == 1 || taint.in_model;
        if is_of_forward && is_loss_or_output && taint.in_graph && !self.harms.is_reported(&taint) {
            self.fail_check(op, value);
        }
    }

    /// Writes the skip before it is certain, since the program may exit at once.
    fn fail_check(&mut self, op: EventId, value: &Tensor) {
        if !std::mem::replace(&mut self.pass.failed_check, true) && !self.harms.has_ruined {
            let streak = self.history.streaks.get(&None).map_or(1, |streak| streak.saturating_add(1));
            let (check, value, loss_scale, lost) = (None, value.clone(), None, None);
            self.summarise(Summary::Skip(Skip { op, check, value, before_backward: true, streak, loss_scale, lost }));
            self.history.streaks.entry(None).or_default();
            self.history.has_discarded &= streak > 1;
        }
    }

    /// Lengthens a check's streak if it found a bad value, and ends it otherwise.
    fn count_skip(
        &mut self,
        check: Option<EventId>,
        bad: Option<(EventId, Tensor)>,
        loss_scale: Option<f64>,
        host: &mut dyn Host,
    ) {
        let Some((op, value)) = bad else {
            if let Some(streak) = self.history.streaks.remove(&check) {
                // A stall is diagnosed from its last skip.
                if streak >= Skip::STALLED {
                    self.hold_from(self.next_event(), Worth::Failure);
                }
                let accumulated = check.is_none() && !self.history.has_discarded;
                self.summarise(Summary::Recovered { check, accumulated });
            }
            return;
        };
        let streak = self.history.streaks.get(&check).map_or(1, |streak| streak.saturating_add(1));
        self.history.has_discarded &= check.is_some() || streak > 1;
        self.summarise(Summary::Skip(Skip {
            op,
            check,
            value,
            before_backward: false,
            streak,
            loss_scale,
            lost: None,
        }));
        self.lengthen_streak(check, host);
        if streak > Skip::STALLED_AT_END {
            self.cut();
        }
    }

    fn lengthen_streak(&mut self, check: Option<EventId>, host: &mut dyn Host) {
        self.history.skips += 1;
        let streak = self.history.streaks.entry(check).or_default();
        *streak = streak.saturating_add(1);
        let streak = *streak;
        // By the time that the run ends, the model may be gone. So each length that can count as a stall is kept.
        match streak {
            2 => self.keep(Reason::NonFiniteAgain, host),
            Skip::STALLED_AT_END | Skip::STALLED => self.keep(Reason::Skips, host),
            _ => {}
        }
        self.harms.fresh |= streak == Skip::STALLED;
    }
}
