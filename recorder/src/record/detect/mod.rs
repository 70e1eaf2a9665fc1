//! Noticing harm, skipped updates, spikes and near misses as they happen.
//!
//! This only has to be good enough to decide what to keep and what may be harm. Diagnosis walks the recorded ops, and
//! has the last word on the cause.

mod flag;
mod harm;
mod near_miss;
mod regions;
mod risk;
mod skips;
mod spikes;
mod taint;
#[cfg(test)]
mod tests;

pub(super) use flag::{Flag, Reason};

use super::measure::{Moment, Storages};
use super::sites::SiteFacts;
use super::steps::{Boundary, PassState};
use super::{Call, Handle, Operand, Route};
use crate::format::{EventId, Harm, HarmKind, Phase, Summary, Tensor};
use crate::semantics::holds_garbage;
use gradtape_kernels::{DType, Stats};
use gradtape_ops::{Decision, Special};
use harm::Harms;
use near_miss::NearMisses;
use regions::SuspectCalls;
use risk::Risks;
use skips::Skips;
use spikes::Spikes;
use taint::{Class, Taint, Taints, Verdict};

#[derive(Default)]
pub(super) struct Detect {
    taints: Taints,
    harms: Harms,
    skips: Skips,
    spikes: Spikes,
    near_misses: NearMisses,
    risks: Risks,
    suspect_calls: SuspectCalls,
    flags: Vec<Flag>,
}

/// An op, with its site.
type At<'a> = (EventId, &'a SiteFacts);

impl Detect {
    pub fn has_flags(&self) -> bool {
        !self.flags.is_empty()
    }

    pub fn take_flags(&mut self) -> Vec<Flag> {
        std::mem::take(&mut self.flags)
    }

    /// Whether something that is worth stopping a run for has happened since this was last asked.
    pub fn take_harm(&mut self) -> bool {
        self.harms.take_news() | self.skips.take_stall()
    }

    /// Whether a storage may hold a non-finite value that the program did not mean.
    pub fn is_followed(&self, storage: Handle) -> bool {
        self.taints.of(storage).is_some_and(|taint| taint.class > Class::Deliberate)
    }

    /// Whether the program has found a bad value in this forward pass, or has begun backward from one.
    pub fn doubts_batch(&self) -> bool {
        self.skips.has_failed_check()
    }

    /// Whether a diagnosis may find that skipped batches kept the run from learning.
    pub fn may_have_stalled(&self) -> bool {
        self.skips.may_have_stalled()
    }

    /// Whether an op that updates in place may go non-finite, by what its inputs hold.
    pub fn may_ruin_inputs(&mut self, call: &Call, storages: &Storages) -> bool {
        self.risks.op_may_go_wrong(call, storages, &self.taints)
    }

    pub fn update_may_go_wrong(&mut self, call: &Call, storages: &Storages) -> bool {
        self.risks.update_may_go_wrong(call, storages, &self.taints)
    }

    /// The calls of regions that gave a non-finite value which may matter.
    pub fn suspect_calls(&mut self) -> &mut SuspectCalls {
        &mut self.suspect_calls
    }

    pub fn add(&mut self, storage: Handle) {
        self.taints.add(storage);
    }

    pub fn all_received(&mut self, storage: Handle) {
        self.taints.all_received(storage);
    }

    /// A new optimizer begins a new trial, which can fail anew.
    pub fn new_trial(&mut self) {
        self.harms.new_trial();
        self.risks.new_optimizer();
    }

    pub fn boundary(&mut self, boundary: &Boundary, now: EventId) {
        match *boundary {
            Boundary::BackwardEnded { place, model, loss, gradient_norm } => {
                if let Some(spike) = self.spikes.add(place, model, [loss, gradient_norm], now) {
                    self.flags.extend([Flag::Found(Summary::Spike(spike)), Flag::Keep(Reason::Spike)]);
                }
            }
            Boundary::GradientsDropped => {
                self.harms.update_is_skipped();
                self.skips.gradients_are_dropped();
            }
            Boundary::UpdateSkipped => self.harms.update_is_skipped(),
            Boundary::UpdateApplied => self.update_is_applied(),
            Boundary::PassEnded(ref pass) => {
                if self.skips.has_bad_gradient() {
                    self.harms.bad_gradients_are_left();
                }
                self.risks.pass_ended(pass.record.update.is_some());
                self.skips.pass_ended(pass, self.harms.has_ruined(), &mut self.flags);
                if self.flags.contains(&Flag::Stalling) {
                    self.taints.step_begins();
                }
            }
            Boundary::StepBegins => self.taints.step_begins(),
            _ => {}
        }
    }

    fn update_is_applied(&mut self) {
        if self.harms.awaits_update() {
            self.harms.update_is_applied(&mut self.taints, &mut self.flags);
        }
    }

    pub fn op_begins(&mut self, call: &Call, storages: &Storages) {
        let updates_state = || call.writes().any(|(_, storage)| storages[storage].is_state());
        if self.harms.awaits_update() && call.facts.site.phase == Phase::Optimizer && updates_state() {
            self.update_is_applied();
        }
    }

    /// Completes the op's record. Returns whether it has given something that is worth a keyframe.
    pub fn op_ends(
        &mut self,
        call: &mut Call,
        id: EventId,
        pass: PassState,
        storages: &Storages,
        memory: &mut Moment,
    ) -> bool {
        let verdicts = self.taints.op_ends(call, id, pass, storages, memory);
        // The program never sees these values.
        if call.facts.site.again {
            verdicts.iter().for_each(|it| self.taints.join(call.output_storages[it.output].0, it.taint));
            return false;
        }
        if call.facts.is_region && verdicts.iter().any(|verdict| self.may_need_explaining(verdict)) {
            self.suspect_calls.add(id);
        }
        self.flags
            .extend(verdicts.iter().filter_map(|it| it.sighting.clone()).map(|it| Flag::Found(Summary::Sighting(it))));
        self.near_misses.op_ends(call, id, pass, storages, &mut self.flags);
        // The rank that sent a bad value may need this rank's shards to replay its step.
        let may_keep = !call.facts.is_observation || call.op.collective.is_some();
        let reasons = || verdicts.iter().filter_map(|verdict| verdict.keep).filter(|_| may_keep);
        let news = reasons().find(|&reason| reason == Reason::FirstNonFinite).or_else(|| reasons().next());
        self.flags.extend(news.map(Flag::Keep));
        for verdict in &verdicts {
            let (storage, _) = call.output_storages[verdict.output];
            let value = || Tensor { writer: Some(id), ..call.op.outputs[verdict.output].tensor.clone() };
            self.taints.join(storage, verdict.taint);
            if let Some(kind) = verdict.harm {
                self.harm(kind, (id, &call.facts), (storage, value()), storages);
            }
            if verdict.taint.class == Class::Gradient || (verdict.taint.class > Class::Gradient && call.op.node) {
                self.skips.bad_value(|| (id, value()));
            }
        }
        self.look_at_use(call, id, pass, storages, memory);
        news.is_some()
    }

    /// A streak of skipped updates is explained by its last, which nothing foretells.
    fn may_need_explaining(&self, Verdict { taint, keep, .. }: &Verdict) -> bool {
        let may_be_skipped = matches!(taint.class, Class::Scaled | Class::Gradient) || self.skips.may_have_stalled();
        taint.class >= Class::Scaled && !self.taints.is_reported(taint) && (keep.is_some() || may_be_skipped)
    }

    /// Reports a non-finite value, unless its history makes it routine in this place. Returns whether it counts.
    fn harm(
        &mut self,
        kind: HarmKind,
        (op, facts): At,
        (storage, value): (Handle, Tensor),
        storages: &Storages,
    ) -> bool {
        let mut taint = self.taints.of(storage).unwrap_or(Taint::new(Class::Data, op, facts));
        let role = storages[storage].role;
        if !harm::counts(kind, &taint, facts, role) {
            return false;
        }
        if kind == HarmKind::State {
            taint.class = Class::Computed;
            self.taints.set(storage, taint);
        }
        let harm = Harm { kind, op, site: facts.id, value, origin: Some(taint.origin) };
        self.harms.add(harm, role, taint, &mut self.taints, &mut self.flags)
    }

    /// Looks at what an op has made of a non-finite input, where its outputs do not show that.
    fn look_at_use(&mut self, call: &Call, id: EventId, pass: PassState, storages: &Storages, memory: &mut Moment) {
        let (facts, dtypes) = (&call.facts, || call.op.outputs.iter().map(|output| output.tensor.layout.dtype));
        let is_item = facts.flow.is(Special::Item);
        if !is_item && !facts.flow.drops_nan && dtypes().all(DType::is_float) {
            return;
        }
        for (input, storage) in call.reads() {
            let Some(taint) = self.taints.of(storage).filter(|taint| taint.class >= Class::Data) else { continue };
            if facts.flow.drops_nan {
                self.harms.is_handled(taint.site, &mut self.flags);
                continue;
            }
            let value = &input.tensor;
            let matters = value.layout.numel() == 1 || taint.in_model || taint.class == Class::Computed;
            if !matters || self.taints.is_reported(&taint) {
                continue;
            }
            let Some(stats) = storages.non_finite_stats(storage, &value.layout, memory) else { continue };
            let is_test = facts.flow.decides == Some(Decision::Equality) && call.inputs().all(|(_, it)| it == storage);
            // Inside a model, a comparison guards a branch, and the values beside a choice carry the NaN on.
            let is_final = facts.site.module.is_none() || dtypes().all(|it| !it.is_float() && it != DType::Bool);
            let decides = facts.flow.decides.is_some() && !is_test && is_final && holds_garbage(&stats);
            if is_item || decides {
                let kind = if is_item { HarmKind::Result } else { HarmKind::Decided };
                self.harm(kind, (id, facts), (storage, value.clone()), storages);
            }
            if is_item || dtypes().all(|dtype| dtype == DType::Bool) {
                self.program_looked(id, taint, value, pass);
            }
        }
    }

    /// The program has tested or read a non-finite value. If that is of its forward pass, it may now give the batch up.
    fn program_looked(&mut self, op: EventId, taint: Taint, value: &Tensor, pass: PassState) {
        let is_loss_or_output = value.layout.numel() == 1 || taint.in_model;
        if pass.is_forward && is_loss_or_output && taint.in_graph && !self.taints.is_reported(&taint) {
            self.skips.fail_check(op, value, self.harms.has_ruined(), &mut self.flags);
        }
    }

    /// The host reads a view that is not finite.
    pub fn read(
        &mut self,
        route: Route,
        stats: &Stats,
        at: At,
        value: (Handle, Tensor),
        pass: PassState,
        storages: &Storages,
    ) {
        let Some(taint) = self.taints.of(value.0) else { return };
        // A 0/0 among metrics is routine, as is -Inf among logits. One bad number, or a model's NaN, is not.
        let is_result = value.1.layout.numel() == 1 || (taint.in_model && holds_garbage(stats));
        match route {
            Route::Save if holds_garbage(stats) => _ = self.harm(HarmKind::Saved, at, value, storages),
            Route::Save | Route::Pointer => {}
            _ if is_result && self.harm(HarmKind::Result, at, value.clone(), storages) => {
                self.program_looked(at.0, taint, &value.1, pass);
            }
            _ => {}
        }
    }

    /// Backward begins from this one value, at `place`.
    pub fn loss(&mut self, loss: Operand, stats: &Stats, place: &SiteFacts, storages: &Storages) {
        let (storage, value) = (loss.storage, storages.tensor(loss));
        let Some(writer) = value.writer.filter(|_| !stats.is_finite()) else { return };
        // A loss that is scaled by hand may be infinite only by that last product, in half precision.
        let began_in_scaling = self.taints.of(storage).is_some_and(|it| it.origin == writer && it.began_in_product);
        let is_only_scaled = began_in_scaling && stats.nan == 0 && value.layout.dtype == DType::F16;
        if !is_only_scaled && self.harm(HarmKind::Loss, (writer, place), (storage, value.clone()), storages) {
            self.skips.fail_check(writer, &value, self.harms.has_ruined(), &mut self.flags);
        }
    }

    pub fn gradient(&mut self, gradient: Operand, stats: &Stats, storages: &Storages) {
        if !stats.is_finite() && self.taints.of(gradient.storage).is_some_and(|taint| taint.class != Class::Excused) {
            self.skips.bad_gradient(storages.tensor(gradient));
        }
    }

    /// Checks that new state is not ruined from the start.
    pub fn new_state(&mut self, view: Operand, storages: &Storages, memory: &mut Moment) {
        let storage = view.storage;
        if let Some(taint) = self.taints.of(storage).filter(|taint| taint.class > Class::Excused)
            && let Some(writer) = storages[storage].writer
            && storages.non_finite_stats(storage, &view.layout, memory).is_some()
        {
            let origin = SiteFacts { id: taint.site, ..SiteFacts::default() };
            self.harm(HarmKind::State, (writer, &origin), (storage, storages.tensor(view)), storages);
        }
    }
}
