//! Following non-finite values forwards, storage by storage.

use super::Reason;
use crate::format::{Access, Effect, EventId, HarmKind, Input, NameId, Output, Phase, Role, Sighting};
use crate::record::handle::PerStorage;
use crate::record::measure::{Moment, Storages};
use crate::record::sites::SiteFacts;
use crate::record::steps::PassState;
use crate::record::{Call, Handle};
use crate::semantics::{Kind, holds_garbage, inputs_of};
use gradtape_kernels::MOST_POSITIONS;
use gradtape_ops::Special;
use rustc_hash::{FxHashMap, FxHashSet};

/// What is computed from a constant table is of the first generation. Only what is computed from itself gets further.
const GENERATION_OF_STATE: u8 = 2;
/// Finding positions that a device did not give means copying the tensor, so that is done only so often for a site.
const MOST_FETCHES: u32 = 4;

/// What a non-finite value is, least alarming first. Where several meet, the most alarming goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// A mask or a placeholder.
    Deliberate,
    /// It began where the user declared that harmless.
    Excused,
    /// In gradients under a loss scale, where it is routine.
    Scaled,
    /// In gradients, where it matters only once applied.
    Gradient,
    /// It came from outside, as missing labels do.
    Data,
    Computed,
}

#[derive(Clone, Copy, Debug)]
pub struct Taint {
    pub class: Class,
    pub origin: EventId,
    pub site: NameId,
    /// Its origin is a multiplication of the program's own.
    pub began_in_product: bool,
    /// It has been through a model or a loss, so it is more than a statistic on the side.
    pub in_model: bool,
    /// It has been part of an autograd graph, so its batch may yet be skipped.
    pub in_graph: bool,
    /// The last step in which it was computed with, and how many steps it had been handed on to by then.
    step: Option<u64>,
    generation: u8,
}

impl Taint {
    pub fn new(class: Class, origin: EventId, facts: &SiteFacts) -> Taint {
        let (site, began_in_product) = (facts.id, facts.flow.is(Special::Multiply) && !facts.site.scaler);
        Taint { class, origin, site, began_in_product, in_model: false, in_graph: false, step: None, generation: 0 }
    }
}

/// The judgement of one non-finite output.
pub struct Verdict {
    pub output: usize,
    pub taint: Taint,
    /// What it may do by being where it is.
    pub harm: Option<HarmKind>,
    pub sighting: Option<Sighting>,
    pub keep: Option<Reason>,
}

#[derive(Default)]
struct Followed {
    /// Set while any part of it may hold a non-finite value.
    taint: Option<Taint>,
    /// The last step in which it was made, or filled from outside.
    made_in: u64,
}

#[derive(Default)]
struct SiteHistory {
    /// One bit for each kind of non-finite value that it has given.
    kinds_seen: u8,
    /// The last step in which one began here, and how many times that has happened.
    last_began: Option<u64>,
    times_began: u32,
}

#[derive(Default)]
pub struct Taints {
    storages: PerStorage<Followed>,
    /// What this rank put into the collectives that are yet to fill each storage.
    sent: FxHashMap<Handle, Taint>,
    sites: FxHashMap<NameId, SiteHistory>,
    /// Origins of harm to the training itself. All that they go on to poison is old news.
    reported: FxHashSet<EventId>,
    step: u64,
}

/// Whether values that begin in this output were asked for.
fn is_deliberate(call: &Call, at: usize, kind: Kind, role: Option<Role>, storages: &Storages) -> bool {
    let (op, facts, output) = (&call.op, &call.facts, &call.op.outputs[at]);
    if kind.is_inf() && facts.flow.marks == Some(at) {
        return true;
    }
    // Only the rank that sent it can tell.
    let Some(stats) = output.stats.filter(|_| op.collective.is_none()) else { return false };
    if facts.is_observation {
        let is_mask = stats.peak() == 0.0;
        let is_literal = facts.spells_infinity || matches!(role, Some(Role::Parameter | Role::Buffer));
        let is_placeholder = stats.nan == output.tensor.layout.numel() && stats.nan == 1;
        return if kind.is_inf() { is_mask || is_literal } else { is_placeholder };
    }
    // The log of zeros and ones is the other usual way to make a mask, unless they are saturated probabilities.
    let is_indicator = |input: &Input| input.stats.is_some_and(|it| it.min == 0.0 && it.max == 1.0 && it.is_finite());
    let is_log_mask = facts.flow.is(Special::Log)
        && !call.inputs().any(|(_, storage)| storages[storage].is_computed)
        && stats.peak() == 0.0
        && inputs_of(op, output).all(|(_, input)| is_indicator(input));
    (facts.flow.is_given(op, kind) && (kind.is_inf() || facts.flow.moves)) || (is_log_mask && kind == Kind::NegInf)
}

/// Notes where `kind` first appears in an output, and what the inputs held there.
fn locate(call: &mut Call, at: usize, kind: Kind, may_fetch: bool, memory: &mut Moment) {
    let output = &mut call.op.outputs[at];
    let view = (call.output_storages[at].0, &output.tensor.layout);
    let most = kind.count(output.stats.as_ref()).min(MOST_POSITIONS as u64) as usize;
    output.bad = memory.positions(view, kind, most, may_fetch);
    let Some(&first) = output.bad.first() else { return };
    for (input, &storage) in call.op.inputs.iter_mut().zip(&call.input_storages) {
        let is_intact = input.access == Access::Read && storage != view.0;
        if is_intact && input.sample.is_none() && (input.list_index.is_none() || input.list_index == output.list_index)
        {
            input.sample = memory.sample((storage, &input.tensor.layout), view, kind, first);
        }
    }
}

impl Taints {
    pub fn of(&self, storage: Handle) -> Option<Taint> {
        self.storages[storage].taint
    }

    pub fn is_reported(&self, taint: &Taint) -> bool {
        self.reported.contains(&taint.origin)
    }

    pub fn is_news(&self, taint: &Taint) -> bool {
        taint.class >= Class::Gradient && !self.is_reported(taint)
    }

    /// One that has been reported wins, so that what it poisons is not reported again.
    fn most_alarming(&self, taints: impl Iterator<Item = Taint>) -> Option<Taint> {
        taints.max_by_key(|it| (it.class, self.is_reported(it), std::cmp::Reverse(it.origin), it.generation))
    }

    pub fn add(&mut self, storage: Handle) {
        self.storages.set(storage, Followed::default());
        self.all_received(storage);
    }

    pub fn all_received(&mut self, storage: Handle) {
        if !self.sent.is_empty() {
            self.sent.remove(&storage);
        }
    }

    pub fn set(&mut self, storage: Handle, taint: Taint) {
        self.storages[storage].taint = Some(taint);
    }

    pub fn join(&mut self, storage: Handle, taint: Taint) {
        self.storages[storage].taint = self.most_alarming(self.of(storage).into_iter().chain([taint]));
    }

    pub fn report(&mut self, taint: &Taint) {
        self.reported.insert(taint.origin);
    }

    pub fn step_begins(&mut self) {
        self.step += 1;
    }

    /// Judges each non-finite output of an op, and completes its record. The caller joins each verdict's taint.
    pub fn op_ends(
        &mut self,
        call: &mut Call,
        id: EventId,
        pass: PassState,
        storages: &Storages,
        memory: &mut Moment,
    ) -> Vec<Verdict> {
        if call.op.collective.is_some() {
            self.note_what_was_sent(call);
        }
        let mut verdicts = Vec::new();
        for at in 0..call.op.outputs.len() {
            if call.op.outputs[at].is_non_finite() {
                verdicts.push(self.judge(call, at, id, pass, storages, memory));
            }
        }
        for (output, handle, _) in call.results() {
            let followed = &mut self.storages[handle];
            followed.taint.take_if(|_| output.stats.is_some() && storages[handle].is_covered_by(&output.tensor.layout));
            if output.effect != Effect::Written || call.facts.is_observation {
                followed.made_in = self.step;
            }
        }
        verdicts
    }

    /// Lets the results of a collective inherit from what this rank put in, so that old news stays old.
    fn note_what_was_sent(&mut self, call: &Call) {
        let taints =
            call.inputs().filter(|(input, _)| input.is_non_finite()).filter_map(|(_, storage)| self.of(storage));
        if let Some(sent) = self.most_alarming(taints.filter(|taint| taint.class > Class::Deliberate)) {
            self.sent.extend(call.output_storages.iter().map(|&(storage, _)| (storage, sent)));
        }
    }

    fn judge(
        &mut self,
        call: &mut Call,
        at: usize,
        id: EventId,
        pass: PassState,
        storages: &Storages,
        memory: &mut Moment,
    ) -> Verdict {
        let (op, flow, output, handle) = (&call.op, &call.facts.flow, &call.op.outputs[at], call.output_storages[at].0);
        let (storage, stats) = (&storages[handle], output.stats.unwrap_or_default());
        let mut beginning = Kind::ALL.into_iter().filter(|&kind| flow.begins(op, output, kind)).peekable();
        let began = beginning.peek().is_some();
        let unasked = beginning.find(|&kind| !is_deliberate(call, at, kind, storage.role, storages));
        let taint = self.taint_of(call, output, unasked, id, pass, storages);

        let before = call.inputs().find(|(input, updated)| input.access == Access::Update && *updated == handle);
        let before = before.and_then(|(input, _)| input.stats).unwrap_or_default();
        let is_worse = stats.nan > before.nan || stats.non_finite() > before.non_finite();
        // Loading a checkpoint may put a mask, or an impossible transition, into a buffer.
        let loads_mask = flow.moves && taint.class == Class::Data && stats.nan == 0;
        let is_ruined = storage.is_state() && output.effect == Effect::Written && is_worse && !loads_mask;
        let outlives = output.effect == Effect::Written && self.storages[handle].made_in != self.step;
        let spoils_old_values = outlives && is_worse && (taint.in_model || !flow.moves);
        // It is no state that has a name, but it goes from step to step as state does.
        let is_carried = (spoils_old_values || taint.generation >= GENERATION_OF_STATE)
            && storage.role.is_none()
            && output.tensor.layout.numel() > 1
            && holds_garbage(&stats);
        let harm = is_ruined.then_some(HarmKind::State).or(is_carried.then_some(HarmKind::Carried));

        let (is_news, site, on_host) = (self.is_news(&taint), op.site, storage.device.is_none());
        let history = self.sites.entry(site).or_default();
        let resumes = unasked.is_some() && history.last_began.is_none_or(|last| last + 1 < self.step);
        call.op.outputs[at].deliberate = began && unasked.is_none();
        if let Some(kind) = unasked {
            locate(call, at, kind, on_host || history.times_began < MOST_FETCHES, memory);
            (history.last_began, history.times_began) = (Some(self.step), history.times_began.saturating_add(1));
        }
        let mut verdict = Verdict { output: at, taint, harm, sighting: None, keep: None };
        if is_news {
            let seen = history.kinds_seen;
            history.kinds_seen = Kind::among(Some(&stats)).fold(seen, |bits, kind| bits | 1 << kind as u8);
            verdict.sighting = (seen == 0).then_some(Sighting { op: id, site, began: unasked.is_some() });
            let first = (history.kinds_seen != seen).then_some(Reason::FirstNonFinite);
            verdict.keep = first.or((resumes || outlives).then_some(Reason::NonFiniteAgain));
        }
        verdict
    }

    /// The most alarming taint among the non-finite inputs of an output.
    fn inherited(&self, call: &Call, output: &Output, id: EventId) -> Option<Taint> {
        if call.op.collective.is_some() {
            return self.sent.get(&call.output_storages.first()?.0).copied();
        }
        let unmeasured = Taint::new(Class::Data, id, &call.facts);
        let bad = inputs_of(&call.op, output).filter(|(_, input)| input.is_non_finite());
        self.most_alarming(bad.map(|(at, _)| self.of(call.input_storages[at]).unwrap_or(unmeasured)))
    }

    fn taint_of(
        &self,
        call: &Call,
        output: &Output,
        unasked: Option<Kind>,
        id: EventId,
        pass: PassState,
        storages: &Storages,
    ) -> Taint {
        let facts = &call.facts;
        let here = |class| Taint::new(if facts.harmless { Class::Excused } else { class }, id, facts);
        let has_nan = Kind::Nan.count(output.stats.as_ref()) > 0;
        let mut taint = match (self.inherited(call, output, id), unasked) {
            // An accidental Inf that turns into a NaN is still the cause.
            (Some(taint), Some(Kind::Nan)) if taint.class > Class::Deliberate => taint,
            (Some(taint), Some(_)) if self.is_reported(&taint) => taint,
            (_, Some(_)) if facts.is_observation => here(Class::Data),
            (_, Some(_)) => here(Class::Computed),
            (Some(taint), None) if taint.class > Class::Deliberate => taint,
            // A placeholder stops being one when it is computed with.
            (Some(_), None) if has_nan && !facts.flow.moves => here(Class::Data),
            (Some(_), None) if facts.flow.is_loss => here(Class::Computed),
            (_, None) => Taint::new(Class::Deliberate, id, facts),
        };
        let takes_state = || call.inputs().any(|(_, storage)| storages[storage].is_state());
        let is_layer = facts.site.module.is_some() && (output.tensor.layout.numel() > 1 || takes_state());
        let meets_state = !facts.flow.moves && takes_state() && call.op.inputs.len() > 1;
        taint.in_model |= is_layer || facts.flow.is_loss || meets_state;
        taint.in_graph |= call.op.node;
        if !facts.flow.moves && taint.step.replace(self.step).is_some_and(|last| last < self.step) {
            taint.generation = taint.generation.saturating_add(1);
        }
        let in_backward = facts.site.phase == Phase::Backward && !facts.site.recomputed;
        if in_backward || (facts.site.scaler && taint.origin == id) {
            let is_scaled = pass.is_scaled || facts.site.scaler;
            taint.class = taint.class.min(if is_scaled { Class::Scaled } else { Class::Gradient });
        }
        taint
    }
}
