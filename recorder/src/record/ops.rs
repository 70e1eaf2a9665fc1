//! The hot path: what happens before and after each op.

use super::sites::SiteFacts;
use super::{Call, Host, Ledger, Produced};
use crate::format::{Access, Arg, Effect, Event, EventId};
use rustc_hash::FxHashSet;

impl Ledger {
    /// Call with the inputs added, just before the op runs.
    pub fn before(&mut self, call: &mut Call, host: &mut dyn Host) {
        self.begin_segment_if_due();
        self.name_inputs(call);
        if call.grows_graph {
            self.graph_grows(call, host);
        }
        if self.harms.awaits_update() && self.updates_state(call) {
            self.update_is_applied(host);
        }
        let mut updates = false;
        call.picks_from_data_set = self.picks_from_data_set(call);
        for (index, (input, &handle)) in call.op.inputs.iter_mut().zip(&call.inputs).enumerate() {
            let layout = &input.tensor.layout;
            self.catch_up(call.op.site, handle, layout, input.access.reads(), host);
            input.tensor.writer = self.storages[handle].writer;
            if input.access.reads() && !(index == 0 && call.picks_from_data_set) {
                self.will_read(handle, layout.span(), host);
            }
            if input.access.writes() {
                self.will_write(handle, layout.span(), host);
            }
            if call.op.collective.is_some() {
                // Only this tells which rank put a bad value in.
                input.stats = input.access.reads().then(|| self.non_finite_stats(handle, layout, host)).flatten();
            } else if input.access == Access::Update {
                // Afterwards it is too late to see what an op was given, and only that tells a log of -1 from a bug.
                if self.facts(call.op.site).flow.hazard.is_some_and(gradtape_ops::Hazard::is_singularity) {
                    self.stats_of(handle, layout, host);
                }
                input.stats = self.non_finite_stats(handle, layout, host);
                updates = true;
            }
        }
        call.window = self.window.number;
        if updates {
            self.guard(call, host);
        }
    }

    /// Call with the outputs named, or with `call.op.error` set.
    pub fn after(&mut self, call: &mut Call, host: &mut dyn Host) -> EventId {
        let facts = *self.facts(call.op.site);
        let mut non_finite = matches!(call.op.result, Some(Arg::Float(value)) if !value.is_finite());
        let (mut has_finished, mut is_lost) = (false, false);
        for (output, &(handle, _)) in call.op.outputs.iter_mut().zip(&call.outputs) {
            let layout = &output.tensor.layout;
            if matches!(output.effect, Effect::New | Effect::Written) {
                output.stats = host.measure(handle, layout);
                non_finite |= output.stats.is_some_and(|stats| !stats.is_finite());
                has_finished |= output.tensor.device.is_some() && output.stats.is_some();
                is_lost |= output.stats.is_none();
            } else if output.effect == Effect::Alias && self.storages[handle].writer.is_none() {
                self.catch_up(call.op.site, handle, layout, false, host);
                output.tensor.writer = self.storages[handle].writer;
            }
        }
        if non_finite || is_lost || call.op.error.is_some() {
            self.measure_inputs(call, host);
        }

        if call.op.collective.is_some() {
            self.note_what_was_sent(call);
        }

        let id = self.next_event();
        self.last_finished = if has_finished { Some(id) } else { self.last_finished };
        let verdicts = if non_finite { self.judge(call, id, host) } else { Vec::new() };
        self.look_for_near_misses(call, &facts, id);
        let mut news = None;
        if !facts.is_observation {
            self.ops += 1;
            news = self.account_for_replay(call, &facts, &verdicts, id, host);
        }
        self.register(call, id);
        self.apply_writes(call, &facts, id, host);
        let mut event = Event::Op(std::mem::take(&mut call.op));
        self.emit(&mut event);
        if let Event::Op(op) = event {
            call.op = op;
        }

        // The op is in the trace before its keyframe is, in case the job is killed meanwhile.
        if let Some(reason) = news {
            self.keep_for(reason, Some((call, id)), host);
        }
        self.apply_verdicts(call, &verdicts, id, host);
        self.look_at_use(call, &facts, id, host);
        self.advance_pass(call, &facts, id, host);
        id
    }

    /// Gives exact statistics to the inputs that the op left intact, and last known ones to those that it updated.
    fn measure_inputs(&mut self, call: &mut Call, host: &mut dyn Host) {
        let written = call.inputs.iter().zip(&call.op.inputs).filter(|(_, input)| input.access.writes());
        let written = FxHashSet::from_iter(written.map(|(handle, _)| handle.index()));
        for index in 0..call.inputs.len() {
            let handle = call.inputs[index];
            let overwritten = written.contains(&handle.index());
            let input = &mut call.op.inputs[index];
            let layout = &input.tensor.layout;
            let storage = &mut self.storages[handle];
            if !input.access.reads() || input.stats.is_some() {
                continue;
            }
            if overwritten {
                input.stats = storage.known_stats(layout);
                continue;
            }
            // Old figures for a sound storage could hide a write that the samples missed.
            let thought_finite = storage.is_known_finite(layout);
            let known = storage.known_stats(layout);
            if thought_finite {
                storage.latest = None;
            }
            input.stats = self.stats_of(handle, layout, host).or(known);
            if thought_finite && input.stats.is_some_and(|stats| !stats.is_finite()) {
                self.observe_unseen_write(call.op.site, handle, layout, 0..self.storages[handle].bytes, host);
                self.will_read(handle, layout.span(), host);
                input.tensor.writer = self.storages[handle].writer;
            }
        }
    }

    fn apply_writes(&mut self, call: &Call, facts: &SiteFacts, id: EventId, host: &mut dyn Host) {
        let is_computed = !facts.flow.moves
            && call.op.inputs.iter().any(|input| input.access.reads() && input.tensor.layout.dtype.is_float());
        for (output, &(handle, produced)) in call.op.outputs.iter().zip(&call.outputs) {
            if output.effect == Effect::Alias {
                continue;
            }
            let layout = &output.tensor.layout;
            let storage = &mut self.storages[handle];
            (storage.writer, storage.is_computed) = (Some(id), is_computed);
            storage.latest = output.stats.map(|stats| (layout.clone(), stats));
            if output.stats.is_none() {
                storage.measured_parts =
                    (produced != Produced::Scratch || layout.dtype.is_float()).then(Default::default);
            } else if storage.is_covered_by(layout) {
                (storage.measured_parts, storage.taint) = (None, None);
            } else if let Some(parts) = storage.measured_parts.as_mut().filter(|_| layout.is_dense()) {
                parts.insert(layout.span());
            }
            storage.fingerprint.written(host.bytes(handle), layout);
        }
    }
}
