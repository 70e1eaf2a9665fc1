//! Following, op by op, which bytes a replay would have, and so which it must be given.

use super::store::Need;
use super::{Reason, size};
use crate::format::{Access, Arg, Effect, EventId};
use crate::record::sites::SiteFacts;
use crate::record::taint::Verdict;
use crate::record::{Call, Handle, Host, Intervals, Ledger, Produced};
use gradtape_kernels::Class;
use smallvec::SmallVec;
use std::ops::Range;

/// A lookup in more than this is stored as its result, so that a data set is not stored for one batch of it.
const DATA_SET_BYTES: u64 = 16 << 20;

/// A storage's part in a replay.
#[derive(Default)]
pub struct Presence {
    /// The window that `known` and `held` belong to.
    window: u64,
    /// The bytes that a replay of that window would have by now.
    known: Intervals,
    /// The same for a replay that runs on from the latest keyframe.
    pub(super) running_on: Intervals,
    /// Its places among the window's pieces that are not copied yet.
    pub(super) held: SmallVec<[u32; 1]>,
    /// The last window in which it was made, or filled from outside.
    pub(super) made_in: u64,
    /// A custom op made it. Storing it lets a replay go on without that op, but is not essential.
    pub(super) optional: bool,
}

impl Presence {
    fn compute(&mut self, range: Range<u64>) {
        self.known.insert(range.clone());
        self.running_on.insert(range);
    }

    fn forget(&mut self) {
        self.known.clear();
        self.running_on.clear();
    }

    pub(super) fn run_on_from(&mut self, window: u64) {
        self.running_on = if self.window == window { self.known.clone() } else { Intervals::default() };
    }
}

/// Whether the engine could not run a call that its own framework can. A plain draw is kept anyway.
fn needs_substitute(call: &Call) -> bool {
    let (inputs, outputs) = (call.op.inputs.iter(), call.op.outputs.iter());
    let mut tensors = inputs.map(|input| &input.tensor).chain(outputs.clone().map(|output| &output.tensor));
    // As `rrelu` does, beside its result.
    let fills_with_noise = !call.generator.is_empty() && outputs.clone().any(|output| output.effect == Effect::Written);
    let is_lacking = call.is_beyond_engine || tensors.any(|tensor| Class::of(tensor.layout.dtype).is_none());
    (is_lacking || fills_with_noise) && !call.gives_a_draw()
}

impl Ledger {
    pub(super) fn presence(&mut self, handle: Handle) -> &mut Presence {
        let presence = &mut self.storages[handle].presence;
        if presence.window != self.window.number {
            presence.window = self.window.number;
            presence.known.clear();
            presence.held.clear();
        }
        presence
    }

    pub(in crate::record) fn is_from_this_window(&self, handle: Handle) -> bool {
        self.storages[handle].presence.made_in == self.window.number
    }

    pub(in crate::record) fn contents_came_from_outside(&mut self, handle: Handle) {
        let window = self.window.number;
        let presence = self.presence(handle);
        presence.forget();
        (presence.made_in, presence.optional) = (window, false);
    }

    /// Whether this op picks from a large tensor that a replay would not otherwise have.
    pub(in crate::record) fn picks_from_data_set(&mut self, call: &Call) -> bool {
        let (Some(source), Some(&handle)) = (call.op.inputs.first(), call.inputs.first()) else { return false };
        let span = source.tensor.layout.span();
        size(&span) > DATA_SET_BYTES && self.storages[handle].role.is_none() && {
            let flow = self.facts(call.op.site).flow;
            flow.selects && flow.moves && self.presence(handle).known.first_gap(span).is_some()
        }
    }

    pub(in crate::record) fn will_read(&mut self, handle: Handle, span: Range<u64>, host: &mut dyn Host) {
        self.feed_span(handle, span.clone(), host);
        while !self.window.broken
            && let Some(gap) = self.presence(handle).known.first_gap(span.clone())
        {
            self.presence(handle).known.insert(gap.clone());
            self.capture(handle, gap, self.next_event(), host);
        }
    }

    /// Notes what an op that has just run means for the window, and returns a reason to keep that if the op is news.
    pub(in crate::record) fn account_for_replay(
        &mut self,
        call: &Call,
        facts: &SiteFacts,
        verdicts: &[Verdict],
        id: EventId,
        host: &mut dyn Host,
    ) -> Option<Reason> {
        let reasons = || verdicts.iter().filter_map(|verdict| verdict.keep);
        let reason = reasons().find(|&reason| reason == Reason::FirstNonFinite).or_else(|| reasons().next());
        let starts_over = self.window.broken && (reason.is_some() || call.op.error.is_some());
        // Another thread may have begun a new window while this op ran.
        if starts_over || call.window != self.window.number {
            self.capture_inputs_late(call, starts_over, id, host);
        }
        if !call.generator.is_empty() {
            self.feed_generator(id, &call.generator, host);
            if !self.window.broken {
                self.capture_bytes(Need::generator(id, &call.generator), &call.generator, host);
            }
        }
        let is_foreign = facts.flow.custom || call.op.args.iter().any(|arg| matches!(arg, Arg::Opaque(_)));
        let replays = !is_foreign && !call.picks_from_data_set;
        let window = self.window.number;
        for (output, &(handle, produced)) in call.op.outputs.iter().zip(&call.outputs) {
            let layout = &output.tensor.layout;
            let whole = 0..self.storages[handle].bytes;
            let presence = self.presence(handle);
            match output.effect {
                Effect::Alias => continue,
                Effect::Written if replays && layout.is_dense() => presence.compute(layout.span()),
                Effect::Written if replays => {}
                Effect::Written => presence.forget(),
                Effect::New | Effect::Unset => {
                    (presence.made_in, presence.optional) = (window, is_foreign);
                    if replays && produced != Produced::Unwritten {
                        presence.compute(whole);
                    }
                }
            }
        }
        self.capture_draw(call, id, host);
        if replays && !self.window.broken && needs_substitute(call) {
            let results =
                call.op.outputs.iter().zip(&call.outputs).filter(|(output, _)| output.effect != Effect::Alias);
            for (output, &(handle, _)) in results.filter(|(_, (_, produced))| *produced != Produced::Unwritten) {
                let (storage, range) = (Some(output.tensor.storage), output.tensor.layout.span());
                self.capture_if_at_hand(handle, Need { before: EventId(id.0 + 1), storage, range }, host);
            }
        }
        reason
    }

    fn capture_inputs_late(&mut self, call: &Call, starts_over: bool, id: EventId, host: &mut dyn Host) {
        let ruined_inputs =
            call.op.error.is_none() && call.op.inputs.iter().any(|input| input.access == Access::Update);
        if starts_over {
            if ruined_inputs && call.guard.is_none() {
                return;
            }
            self.cut();
            self.window.is_partial = true;
        }
        let mut guard = call.guard.as_deref();
        let inputs = call.op.inputs.iter().zip(&call.inputs).skip(call.picks_from_data_set.into());
        for (input, &handle) in inputs.filter(|(input, _)| input.access.reads()) {
            let span = input.tensor.layout.span();
            match &mut guard {
                Some(rest) if input.access == Access::Update => {
                    let own = rest.split_off(..size(&span) as usize).unwrap_or_default();
                    self.presence(handle).known.insert(span.clone());
                    // Straight to the trace, since a guard may be larger than the budget for copies.
                    self.keep(Reason::FirstNonFinite, host);
                    let range = span.start..span.start + own.len() as u64;
                    self.capture_bytes(Need { before: id, storage: Some(input.tensor.storage), range }, own, host);
                }
                _ => self.will_read(handle, span, host),
            }
        }
    }
}
