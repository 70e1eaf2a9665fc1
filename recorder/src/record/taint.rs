//! Following non-finite values forwards, storage by storage.
//!
//! This only has to be good enough to decide, while the run goes on, what to keep and what may be harm. Diagnosis
//! walks the recorded ops and has the last word on the cause.

use super::keyframes::Reason;
use super::sites::SiteFacts;
use super::{Call, Handle, Host, Ledger};
use crate::format::{Access, Effect, EventId, HarmKind, NameId, Op, Output, Phase, Role, Sighting, Summary};
use crate::semantics::{Kind, holds_garbage, inputs_of};
use gradtape_kernels::{Dims, Layout, View};
use gradtape_ops::Special;

/// What is computed from a constant table is of the first generation. Only what is computed from itself gets further.
const GENERATION_OF_STATE: u8 = 2;
const POSITIONS_KEPT: u64 = 8;
/// Finding positions on a device means copying the tensor to the host, so it is done for few and modest ones.
const DEVICE_SEARCHES: u32 = 4;
const DEVICE_SEARCH_BYTES: u64 = 256 << 20;

/// What a non-finite value is, least alarming first. Where several meet, the most alarming goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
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
pub(super) struct Taint {
    pub class: Class,
    pub origin: EventId,
    pub site: NameId,
    /// It has been through a model or a loss, so it is more than a statistic on the side.
    pub in_model: bool,
    /// It has been part of an autograd graph, so its batch may yet be skipped.
    pub in_graph: bool,
    /// The last window in which it was computed with, and how many windows it had been handed on to by then.
    window: Option<u64>,
    generation: u8,
}

impl Taint {
    pub fn new(class: Class, origin: EventId, site: NameId) -> Taint {
        Taint { class, origin, site, in_model: false, in_graph: false, window: None, generation: 0 }
    }
}

/// The judgement of one non-finite output.
pub(super) struct Verdict {
    output: usize,
    taint: Taint,
    /// The output holds non-finite values that its inputs do not account for.
    began: bool,
    /// It is state that this op made worse.
    ruined: bool,
    /// It is no state that has a name, but it goes from step to step as state does.
    carried: bool,
    pub keep: Option<Reason>,
}

/// Whether values that begin in this output were asked for.
fn is_deliberate(
    op: &Op,
    output: &Output,
    kind: Kind,
    facts: &SiteFacts,
    role: Option<Role>,
    inputs_computed: bool,
) -> bool {
    let Some(stats) = output.stats else { return false };
    // Only the rank that sent it can tell.
    if op.collective.is_some() {
        return false;
    }
    if facts.is_observation {
        let is_mask = stats.peak() == 0.0;
        let is_literal = facts.names_inf || matches!(role, Some(Role::Parameter | Role::Buffer));
        let is_placeholder = stats.nan == output.tensor.layout.numel() && stats.nan == 1;
        return if kind.is_inf() { is_mask || is_literal } else { is_placeholder };
    }
    // The log of zeros and ones is the other usual way to make a mask, unless they are saturated probabilities.
    let is_indicator = |(_, input): (usize, &crate::format::Input)| {
        input.stats.is_some_and(|stats| stats.min == 0.0 && stats.max == 1.0 && stats.is_finite())
    };
    let is_log_mask = facts.flow.is(Special::Log)
        && !inputs_computed
        && stats.peak() == 0.0
        && inputs_of(op, output).all(is_indicator);
    (facts.flow.is_given(op, kind) && (kind.is_inf() || facts.flow.moves)) || (is_log_mask && kind == Kind::NegInf)
}

/// Calls `look` with a view in main memory, by way of a copy for a tensor on a device.
fn inspect<T>(host: &mut dyn Host, handle: Handle, layout: &Layout, look: impl FnOnce(View) -> T) -> Option<T> {
    if let Some(bytes) = host.bytes(handle) {
        return View::new(bytes, layout).ok().map(look);
    }
    let (span, mut copy) = (layout.span(), Vec::new());
    (span.end - span.start <= DEVICE_SEARCH_BYTES && host.copy(handle, span, &mut copy)).then_some(())?;
    View::new(&copy, &Layout { offset: 0, ..layout.clone() }).ok().map(look)
}

/// The one element of `layout` that broadcasts to `position`, as a layout of its own.
fn broadcast_element(layout: &Layout, position: &[u64], shape: &[u64]) -> Option<Layout> {
    let skipped = shape.len().checked_sub(layout.shape.len())?;
    let pairs = layout.shape.iter().zip(shape[skipped..].iter().zip(&position[skipped..]));
    let own = pairs.map(|(&size, (&full, &at))| if size == 1 { Some(0) } else { (size == full).then_some(at) });
    let offset = layout.element_at(&own.collect::<Option<Dims>>()?);
    Some(Layout { offset, ..Layout::contiguous(layout.dtype, &[]) })
}

/// Notes where `kind` first appears in an output, and what the inputs held there.
fn locate(call: &mut Call, index: usize, kind: Kind, host: &mut dyn Host) {
    let Call { op: Op { inputs, outputs, .. }, inputs: handles, outputs: output_handles, .. } = call;
    let output = &mut outputs[index];
    let layout = &output.tensor.layout;
    let most = kind.count(output.stats.as_ref()).min(POSITIONS_KEPT) as usize;
    let found =
        inspect(host, output_handles[index].0, layout, |view| view.find(most, |value| Kind::of(value) == Some(kind)));
    output.bad = found.unwrap_or_default();
    let Some(position) = output.bad.first().map(|&flat| layout.unravel(flat)) else { return };
    for (input, &handle) in inputs.iter_mut().zip(&*handles) {
        let intact = input.access == Access::Read && input.tensor.storage != output.tensor.storage;
        if intact && input.sample.is_none() && (input.lane.is_none() || input.lane == output.lane) {
            let element = broadcast_element(&input.tensor.layout, &position, &layout.shape);
            input.sample = element.and_then(|element| inspect(host, handle, &element, |view| view.get(0))?);
        }
    }
}

impl Ledger {
    /// The most alarming taint among the non-finite inputs of an output.
    fn inherited(&self, call: &Call, output: &Output, id: EventId) -> Option<Taint> {
        if call.op.collective.is_some() {
            return self.storages[call.outputs.first()?.0].sent;
        }
        let unmeasured = Taint::new(Class::Data, id, call.op.site);
        inputs_of(&call.op, output)
            .filter(|(_, input)| input.stats.is_some_and(|stats| !stats.is_finite()))
            .map(|(index, _)| self.storages[call.inputs[index]].taint.unwrap_or(unmeasured))
            .max_by_key(|taint| self.alarm(taint))
    }

    /// Orders taints. One that has been reported wins, so that what it poisons is not reported again.
    pub(super) fn alarm(&self, taint: &Taint) -> impl Ord + use<> {
        (taint.class, self.harms.is_reported(taint), std::cmp::Reverse(taint.origin), taint.generation)
    }

    /// Judges each non-finite output of an op that has run, and completes its record.
    pub(super) fn judge(&mut self, call: &mut Call, id: EventId, host: &mut dyn Host) -> Vec<Verdict> {
        let facts = *self.facts(call.op.site);
        let mut verdicts = Vec::new();
        for index in 0..call.outputs.len() {
            let (op, output) = (&call.op, &call.op.outputs[index]);
            if output.stats.is_none_or(|stats| stats.is_finite()) {
                continue;
            }
            let storage = &self.storages[call.outputs[index].0];
            let mut beginning = Kind::ALL.into_iter().filter(|&kind| facts.flow.begins(op, output, kind)).peekable();
            let began = beginning.peek().is_some();
            let inputs_computed = call.inputs.iter().any(|&input| self.storages[input].is_computed);
            let unasked =
                beginning.find(|&kind| !is_deliberate(op, output, kind, &facts, storage.role, inputs_computed));
            let taint = self.taint_of(call, output, unasked, &facts, id);
            let before =
                op.inputs.iter().find(|input| input.access == Access::Update && input.tensor.storage == storage.id);
            let before = before.and_then(|input| input.stats).unwrap_or_default();
            let worse = output.stats.is_some_and(|now| now.nan > before.nan || now.non_finite() > before.non_finite());
            // Loading a checkpoint may put a mask, or an impossible transition, into a buffer.
            let loads_mask =
                facts.flow.moves && taint.class == Class::Data && Kind::Nan.count(output.stats.as_ref()) == 0;
            let ruined = storage.is_state() && output.effect == Effect::Written && worse && !loads_mask;
            let outlives = output.effect == Effect::Written && !self.is_from_this_window(call.outputs[index].0);
            let spoils_old_values = outlives && worse && (taint.in_model || !facts.flow.moves);
            let carried = (spoils_old_values || taint.generation >= GENERATION_OF_STATE)
                && storage.role.is_none()
                && output.tensor.layout.numel() > 1
                && output.stats.as_ref().is_some_and(holds_garbage);

            call.op.outputs[index].deliberate = began && unasked.is_none();
            let on_host = call.op.outputs[index].tensor.device.is_none();
            if let Some(kind) = unasked.filter(|_| on_host || facts.times_began < DEVICE_SEARCHES) {
                locate(call, index, kind, host);
            }
            let mut verdict = Verdict { output: index, taint, began: unasked.is_some(), ruined, carried, keep: None };
            verdict.keep = self.note_sighting(&call.op, &verdict, outlives, id);
            verdicts.push(verdict);
        }
        verdicts
    }

    fn taint_of(&self, call: &Call, output: &Output, unasked: Option<Kind>, facts: &SiteFacts, id: EventId) -> Taint {
        let here = |class| Taint::new(if facts.harmless { Class::Excused } else { class }, id, call.op.site);
        let inherited = self.inherited(call, output, id);
        let has_nan = Kind::Nan.count(output.stats.as_ref()) > 0;
        let mut taint = match (inherited, unasked) {
            // An accidental Inf that turns into a NaN is still the cause.
            (Some(taint), Some(Kind::Nan)) if taint.class > Class::Deliberate => taint,
            (Some(taint), Some(_)) if self.harms.is_reported(&taint) => taint,
            (_, Some(_)) if facts.is_observation => here(Class::Data),
            (_, Some(_)) => here(Class::Computed),
            (Some(taint), None) if taint.class > Class::Deliberate => taint,
            // A placeholder stops being one when it is computed with.
            (Some(_), None) if has_nan && !facts.flow.moves => here(Class::Data),
            (Some(_), None) if facts.flow.is_loss => here(Class::Computed),
            (_, None) => Taint::new(Class::Deliberate, id, call.op.site),
        };
        let takes_state = || call.inputs.iter().any(|&input| self.storages[input].is_state());
        let is_layer = facts.site.module.is_some() && (output.tensor.layout.numel() > 1 || takes_state());
        taint.in_model |=
            is_layer || facts.flow.is_loss || (!facts.flow.moves && takes_state() && call.inputs.len() > 1);
        taint.in_graph |= call.op.node;
        if !facts.flow.moves && taint.window.replace(self.window.number).is_some_and(|last| last < self.window.number) {
            taint.generation = taint.generation.saturating_add(1);
        }
        let in_backward = facts.site.phase == Phase::Backward && !facts.site.recomputed;
        if in_backward || (facts.site.scaler && taint.origin == id) {
            taint.class =
                taint.class.min(if self.pass.scaled || facts.site.scaler { Class::Scaled } else { Class::Gradient });
        }
        taint
    }

    /// Keeps track of which sites have given what. Returns a reason to keep the window, if this is news.
    fn note_sighting(&mut self, op: &Op, verdict: &Verdict, outlives: bool, id: EventId) -> Option<Reason> {
        let window = self.window.number;
        let is_news = verdict.taint.class >= Class::Gradient && !self.harms.is_reported(&verdict.taint);
        let facts = self.facts(op.site);
        let after_a_pause = facts.last_began + 1 < window;
        if verdict.began {
            (facts.last_began, facts.times_began) = (window, facts.times_began.saturating_add(1));
        }
        if !is_news {
            return None;
        }
        let kinds = Kind::among(op.outputs[verdict.output].stats.as_ref()).fold(0, |bits, kind| bits | 1 << kind as u8);
        let seen = facts.kinds_seen;
        facts.kinds_seen |= kinds;
        if seen == 0 {
            self.summarise(Summary::Sighting(Sighting { op: id, site: op.site, began: verdict.began }));
        }
        if kinds & !seen != 0 {
            Some(Reason::FirstNonFinite)
        } else {
            ((verdict.began && after_a_pause) || outlives).then_some(Reason::NonFiniteAgain)
        }
    }

    pub(super) fn apply_verdicts(&mut self, call: &Call, verdicts: &[Verdict], id: EventId, host: &mut dyn Host) {
        for verdict in verdicts {
            let (handle, output) = (call.outputs[verdict.output].0, &call.op.outputs[verdict.output]);
            let taints = self.storages[handle].taint.into_iter().chain([verdict.taint]);
            self.storages[handle].taint = taints.max_by_key(|taint| self.alarm(taint));
            let value = || crate::format::Tensor { writer: Some(id), ..output.tensor.clone() };
            if verdict.ruined || verdict.carried {
                let kind = if verdict.ruined { HarmKind::State } else { HarmKind::Carried };
                self.harm(kind, id, call.op.site, handle, &value(), host);
            }
            if verdict.taint.class == Class::Gradient || (verdict.taint.class > Class::Gradient && call.op.node) {
                self.pass.first_bad.get_or_insert_with(|| (id, value()));
            }
        }
    }
}
