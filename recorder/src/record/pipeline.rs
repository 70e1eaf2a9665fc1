//! Taking each measured event through the stages, in order.

use super::capture::{Capture, Context};
use super::detect::{Detect, Flag, Reason};
use super::event::{Event, Note};
use super::journal::Journal;
use super::learning::{Learning, Optimizing};
use super::measure::{Moment, Storages, Unseen};
use super::memory::Accounts;
use super::steps::{Boundary, Steps};
use super::{Call, Closed, Handle, Host, OpNumber, Operand, Options, Produced, Route, size};
use crate::format::{self, Access, AllocatorEvent, Arg, EventId, NameId, OpDef, Role, RunAgain, Summary};
use crate::write::{Priority, Writer};
use gradtape_kernels::Layout;
use std::collections::VecDeque;

/// Backward ops of an older graph keep their forward op's line, and lose its id.
const MOST_OPS_REMEMBERED: usize = 1 << 20;
/// Measuring more than this would read all of a memory-mapped data set.
const LARGEST_OBSERVED_BYTES: u64 = 256 << 20;

/// The ids of the latest ops.
#[derive(Default)]
struct OpIds {
    first: u64,
    ids: VecDeque<EventId>,
}

impl OpIds {
    fn get(&self, op: Option<OpNumber>) -> Option<EventId> {
        self.ids.get(op?.0.checked_sub(self.first)? as usize).copied()
    }

    fn push(&mut self, id: EventId) {
        if self.ids.len() == MOST_OPS_REMEMBERED {
            self.ids.pop_front();
            self.first += 1;
        }
        self.ids.push_back(id);
    }
}

#[expect(clippy::vec_box, reason = "a call is large, and moves several times for each op")]
pub(super) struct Pipeline {
    storages: Storages,
    steps: Steps,
    detect: Detect,
    learning: Learning,
    capture: Capture,
    accounts: Accounts,
    journal: Journal,
    op_ids: OpIds,
    /// The call of a region that is being run again.
    again: RunAgain,
    running: Vec<Box<Call>>,
    spare_calls: Vec<Box<Call>>,
}

/// What the recording asks between events.
impl Pipeline {
    pub fn new(writer: Writer, options: &Options) -> Pipeline {
        let journal = Journal::new(writer, options);
        Pipeline {
            storages: Storages::default(),
            steps: Steps::default(),
            detect: Detect::default(),
            learning: Learning::default(),
            capture: Capture::new(options, journal.space()),
            accounts: Accounts::new(options.joins_out_of_place),
            journal,
            op_ids: OpIds::default(),
            again: RunAgain::default(),
            running: Vec::new(),
            spare_calls: Vec::new(),
        }
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    pub fn journal_mut(&mut self) -> &mut Journal {
        &mut self.journal
    }

    pub fn new_call(&mut self, site: NameId) -> Box<Call> {
        let mut call = self.spare_calls.pop().unwrap_or_default();
        call.reset(self.journal.facts(site));
        call
    }

    pub fn event_of(&self, op: OpNumber) -> Option<EventId> {
        self.op_ids.get(Some(op))
    }

    pub fn last_finished(&self) -> Option<EventId> {
        self.storages.last_finished()
    }

    pub fn is_keeping(&self) -> bool {
        self.capture.is_keeping()
    }

    pub fn is_followed(&self, storage: Handle) -> bool {
        self.detect.is_followed(storage)
    }

    /// For the op that begins an update, or one that is out of the ordinary in it.
    pub fn update_may_go_wrong(&mut self, call: &Call) -> bool {
        self.capture.cannot_undo_update(&self.storages) && self.detect.update_may_go_wrong(call, &self.storages)
    }

    /// The same for the op that began last.
    pub fn running_update_may_go_wrong(&mut self) -> bool {
        let Some(call) = self.running.pop() else { return false };
        let answer = self.update_may_go_wrong(&call);
        self.running.push(call);
        answer
    }

    pub fn wants_regions(&mut self) -> bool {
        self.detect.suspect_calls().take_news() | self.learning.take_wish_for_regions() || self.is_keeping()
    }

    pub fn is_first_pass(&self) -> bool {
        self.capture.keeps_any_pass()
    }

    pub fn is_suspect(&mut self, call: OpNumber) -> bool {
        self.event_of(call).is_some_and(|call| self.detect.suspect_calls().contains(call))
    }

    pub fn take_notices(&mut self) -> Vec<String> {
        self.capture.take_notices()
    }

    pub fn take_harm(&mut self) -> bool {
        self.detect.take_harm()
    }

    pub fn keep(&mut self, reason: Reason, host: &mut dyn Host) {
        let cx = &mut Context::new(&self.storages, Moment::now(host), &mut self.journal);
        match reason {
            Reason::Asked => self.capture.ask(self.steps.has_run_backward(), cx),
            _ => self.capture.keep(reason, None, cx),
        }
    }

    pub fn close(mut self, gave_up: Option<String>, host: &mut dyn Host) -> Closed {
        let memory = &mut Moment::now(host);
        self.steps.run_ends(gave_up.is_none(), self.journal.next_event());
        self.pass_on(None, memory);
        self.learning.run_ends(memory, &mut self.journal);
        if self.detect.may_have_stalled() {
            self.journal.writer().hold_all_wanted();
            self.journal.hold_from(self.journal.next_event(), Priority::Failure);
        }
        // Only what is on the disk has made room for itself.
        self.journal.writer().flush();
        let cx = &mut Context::new(&self.storages, memory.again(), &mut self.journal);
        self.capture.run_ends(gave_up.is_none(), cx);
        Closed { notices: self.capture.take_notices(), failure: self.journal.close(gave_up).err() }
    }
}

impl Pipeline {
    pub fn take(&mut self, event: Event, memory: &mut Moment) {
        let now = self.journal.next_event();
        match event {
            Event::OpBegins(mut call) => {
                self.op_begins(&mut call, memory);
                self.running.push(call);
            }
            Event::OpEnds(running) => {
                let Some(at) = self.running.iter().rposition(|call| call.ticket == running.ticket) else { return };
                let mut call = self.running.swap_remove(at);
                call.end(running);
                call.op.forward = self.op_ids.get(call.forward);
                let (facts, id) = (call.facts, self.op_ends(call, memory));
                self.op_ids.push(id);
                self.accounts.note_peak(&facts);
            }
            Event::Arrival { place, view } => {
                let id = self.observe(place, 0, view.storage, Unseen::Arrival(view.layout), memory);
                self.op_ids.push(id);
            }
            Event::Received { delivery, is_last } => {
                let storage = delivery.view.storage;
                self.storages.set_in_flight(storage, !is_last);
                let mut call = self.observation(delivery.site, OpDef::RECEIVED, delivery.view, Produced::Written);
                call.op.collective = Some(delivery.collective);
                self.op_ends(call, memory);
                if is_last {
                    self.detect.all_received(storage);
                }
            }
            Event::HandedOut { place, view, route } => self.storages.hand_out(&view, route, place, memory),
            Event::Read { place, view, route } => self.read(place, view, route, memory),
            Event::WillShrink(storage) => self.capture.will_shrink(storage, &self.storages, memory),
            Event::NewState { view, role, label } => {
                self.label(&view, role, label);
                self.detect.new_state(view, &self.storages, memory);
            }
            Event::ModelCalled { model, root } => {
                self.steps.model_called(model, now);
                self.learning.model_called(root);
            }
            Event::BackwardBegins { place, roots } => self.backward_begins(place, roots, memory),
            Event::Gradient { parameter, view } => self.gradient(parameter.as_deref(), view, memory),
            Event::BackwardEnds { retained_graph, created_graph } => {
                self.steps.backward_ends(retained_graph, created_graph, now);
            }
            Event::UpdateChecked { is_skipped, bad } => {
                let bad = bad.map(|view| self.storages.tensor(view)).and_then(|bad| Some((bad.writer?, bad)));
                self.steps.update_is_checked(is_skipped, bad);
            }
            Event::OptimizerStepped { optimizer, skipped } => {
                let flag = skipped.and_then(|flag| self.storages.stats(flag.storage, &flag.layout, memory));
                if flag.is_none_or(|flag| flag.zeros > 0) {
                    self.steps.optimizer_stepped(optimizer, now);
                }
            }
            Event::Note(note) => self.note(note),
        }
        self.pass_on(None, memory);
    }

    pub fn note(&mut self, note: Note) {
        let (before, journal) = (self.journal.next_event(), &mut self.journal);
        match note {
            Note::Allocated { storage, bytes, device } => {
                self.storages.add(storage, before, bytes, device);
                self.steps.add(storage);
                self.detect.add(storage);
                self.learning.add(storage);
                self.capture.add(storage);
                self.accounts.add(storage, bytes, device);
                journal.emit(&mut format::Event::Storage { bytes, device });
            }
            Note::Resized { storage, bytes } => {
                self.accounts.resize(&self.storages[storage], bytes);
                self.storages.resize(storage, bytes);
                self.capture.loses(storage);
                journal.emit(&mut format::Event::Resize { storage: self.storages[storage].id, bytes });
            }
            Note::Freed(storage) => {
                if self.steps.drops_gradient(storage, &self.storages) {
                    self.detect.boundary(&Boundary::GradientsDropped, before);
                }
                self.learning.free(storage);
                self.capture.loses(storage);
                self.accounts.resize(&self.storages[storage], 0);
                journal.emit(&mut format::Event::Free { storage: self.storages[storage].id });
                self.storages.free(storage);
            }
            Note::Moved { storage, address } => self.accounts.is_at(&self.storages[storage], address),
            Note::Shared(storage) => self.storages.share(storage),
            Note::InFlight(storage) => self.storages.set_in_flight(storage, true),
            Note::Labelled { view, role, label } => self.label(&view, role, label),
            Note::Allocator { step, op, storage } => {
                let (op, storage) = (self.op_ids.get(op), storage.map(|storage| self.storages[storage].id));
                self.accounts.allocator_step(AllocatorEvent { op, storage, ..step }, journal);
            }
            Note::AllocatorBatch(steps) => {
                let steps = steps.into_iter().map(|(step, op)| AllocatorEvent { op: self.op_ids.get(op), ..step });
                self.accounts.allocator_batch(steps.collect(), journal);
            }
            Note::Variable { name, tensors, sample } => {
                let sample = sample.into_iter().map(|view| self.storages.tensor(view)).collect();
                journal.summarise(Summary::Variable(format::Variable { before, name, tensors, sample }));
            }
            Note::Loss { loss, scale } => self.steps.loss_is(loss, scale),
            Note::GradientNorm(norm) => self.steps.gradient_norm_is(norm),
            Note::RunsAgain => self.again = RunAgain { first_event: before, ..RunAgain::default() },
            Note::RanAgain { call, results, repeat } => {
                let Some(call) = self.op_ids.get(Some(call)) else { return };
                let results = results.into_iter().map(|view| Some(self.storages.tensor(view?))).collect();
                self.steps.ran_again(before);
                if self.detect.suspect_calls().contains(call) {
                    journal.writer().hold(call.0..before.0, Priority::Wanted);
                }
                let run = RunAgain { call, end_event: before, results, repeat, ..std::mem::take(&mut self.again) };
                journal.summarise(Summary::RunAgain(run));
            }
            Note::NewOptimizer(optimizer) => {
                self.detect.new_trial();
                journal.summarise(Summary::Optimizer(optimizer));
            }
            Note::Optimizing(what) => {
                if let Optimizing::Holds(_, held) = &what {
                    self.steps.optimizer_holds(held.iter().map(|(view, _)| self.storages[view.storage].id));
                }
                self.learning.optimizing(what, before, &self.storages);
            }
            Note::Samples { storages, indices } => {
                let storages = storages.into_iter().map(|storage| self.storages[storage].id).collect();
                journal.emit(&mut format::Event::Samples(format::Samples { storages, indices }));
            }
            Note::Mark(text) => journal.summarise(Summary::Mark { before, text }),
        }
    }

    fn label(&mut self, view: &Operand, role: Role, label: NameId) {
        self.storages.label(view, role, label);
        if role == Role::Parameter {
            self.learning.is_parameter(view, self.steps.is_in_backward(), &self.storages);
        }
    }

    /// Hands what `steps` and `detect` have found to the stages after them. `op` has just ended.
    #[inline]
    fn pass_on(&mut self, op: Option<(&Call, EventId)>, memory: &mut Moment) {
        if self.detect.has_flags() {
            self.act_on_flags(op, memory);
        }
        while let Some(boundary) = self.steps.next_boundary() {
            self.detect.boundary(&boundary, self.journal.next_event());
            self.act_on_flags(None, memory);
            self.learning.boundary(&boundary, memory, &mut self.journal);
            self.capture.boundary(&boundary, &mut Context::new(&self.storages, memory.again(), &mut self.journal));
            if let Boundary::PassEnded(pass) = boundary {
                let (seconds, memory) = (self.journal.elapsed().as_secs_f64(), self.accounts.end_pass());
                let learning_rate = self.learning.take_learning_rate().filter(|_| pass.record.update.is_some());
                self.journal.summarise(Summary::Pass(format::Pass { seconds, memory, learning_rate, ..pass.record }));
            }
        }
    }

    fn act_on_flags(&mut self, op: Option<(&Call, EventId)>, memory: &mut Moment) {
        for flag in self.detect.take_flags() {
            let journal = &mut self.journal;
            match flag {
                Flag::Found(record) => journal.summarise(record),
                Flag::Keep(reason) => {
                    self.capture.keep(reason, op, &mut Context::new(&self.storages, memory.again(), journal));
                }
                Flag::Harmed => journal.writer().flush(),
                Flag::StallEnded => journal.hold_from(journal.next_event(), Priority::Failure),
                Flag::Stalling => self.capture.cut(journal),
            }
        }
    }

    fn op_begins(&mut self, call: &mut Call, memory: &mut Moment) {
        if self.accounts.segment_is_due(&self.storages, &mut self.journal) {
            self.capture.segment_ends(&mut self.journal);
            self.accounts.begin_segment(&self.storages, &mut self.journal);
        }
        if call.grows_graph {
            self.steps.graph_grows(call, &self.storages, self.detect.doubts_batch(), self.journal.next_event());
            self.pass_on(None, memory);
        }
        self.detect.op_begins(call, &self.storages);
        self.pass_on(None, memory);
        for (input, storage) in call.inputs() {
            self.account_for(call.op.site, call.op.thread, storage, &input.tensor.layout, input.access.reads(), memory);
        }
        self.storages.op_begins(call, memory);
        let cx = &mut Context::new(&self.storages, memory.again(), &mut self.journal);
        self.capture.op_begins(call, |call| self.detect.may_ruin_inputs(call, &self.storages), cx);
    }

    fn op_ends(&mut self, mut call: Box<Call>, memory: &mut Moment) -> EventId {
        let is_eventful = self.storages.measure_outputs(&mut call, memory);
        for at in 0..call.output_storages.len() {
            let (output, (storage, _)) = (&mut call.op.outputs[at], call.output_storages[at]);
            if output.effect == format::Effect::Alias && output.tensor.writer.is_none() {
                self.account_for(call.op.site, call.op.thread, storage, &output.tensor.layout, false, memory);
                output.tensor.writer = self.storages[storage].writer;
            }
        }
        if is_eventful {
            self.measure_inputs(&mut call, memory);
        }
        let (id, pass) = (self.journal.next_event(), self.steps.state());
        if call.facts.site.again {
            self.again.unmeasured |= call.op.outputs.iter().any(format::Output::is_unmeasured);
        } else {
            self.steps.op_ends(&call, id, &self.storages, memory);
        }
        let is_news = self.detect.op_ends(&mut call, id, pass, &self.storages, memory);
        self.capture.op_ends(&call, id, is_news, &mut Context::new(&self.storages, memory.again(), &mut self.journal));
        self.learning.op_ends(&call, id, &self.storages, &self.journal);
        self.accounts.op_ends(&call, id);
        self.storages.op_ends(&call, id, memory);
        // The op is in the trace before its keyframe is, in case the job is killed meanwhile.
        self.journal.emit_op(&mut call.op);
        self.pass_on(Some((&call, id)), memory);
        self.spare_calls.push(call);
        id
    }

    fn measure_inputs(&mut self, call: &mut Call, memory: &mut Moment) {
        for (at, unseen) in self.storages.measure_inputs(call, memory) {
            let (storage, tensor) = (call.input_storages[at], &mut call.op.inputs[at].tensor);
            if let Some(unseen) = unseen {
                self.observe(call.op.site, call.op.thread, storage, unseen, memory);
            }
            let cx = &mut Context::new(&self.storages, memory.again(), &mut self.journal);
            self.capture.will_read(storage, tensor.layout.span(), cx);
            tensor.writer = self.storages[storage].writer;
        }
    }

    /// Makes the trace account for what a view holds, before an op at `place` uses it.
    #[inline]
    fn account_for(
        &mut self,
        place: NameId,
        thread: u32,
        storage: Handle,
        layout: &Layout,
        reads: bool,
        memory: &mut Moment,
    ) {
        if let Some(unseen) = self.storages.check(storage, layout, reads, memory) {
            self.observe(place, thread, storage, unseen, memory);
        }
    }

    /// One of the recorder's own ops, with its one output.
    fn observation(&mut self, place: NameId, name: &str, view: Operand, produced: Produced) -> Box<Call> {
        let site = self.journal.observation_site(place, name);
        let mut call = self.new_call(site);
        let mut running = call.start();
        running.add_output(view, produced, None);
        call.end(running);
        call
    }

    fn observe(&mut self, place: NameId, thread: u32, storage: Handle, unseen: Unseen, memory: &mut Moment) -> EventId {
        let (name, place, layout) = match unseen {
            Unseen::Arrival(layout) => (OpDef::ARRIVAL, place, layout),
            Unseen::Write(layout) => (OpDef::OPAQUE, self.storages[storage].handed_out_at.unwrap_or(place), layout),
        };
        let is_too_large = size(&layout.span()) > LARGEST_OBSERVED_BYTES;
        let produced = if is_too_large { Produced::Unwritten } else { Produced::Written };
        self.storages.forget_contents(storage);
        self.capture.loses(storage);
        let mut call = self.observation(place, name, Operand::plain(storage, layout), produced);
        call.op.thread = thread;
        self.op_ends(call, memory)
    }

    fn read(&mut self, place: NameId, view: Operand, route: Route, memory: &mut Moment) {
        let storage = view.storage;
        let stats = self.is_followed(storage).then(|| self.storages.non_finite_stats(storage, &view.layout, memory));
        let Some(stats) = stats.flatten() else { return };
        let (site, value) = (self.journal.observation_site(place, OpDef::EXIT), self.storages.tensor(view.clone()));
        let mut call = self.new_call(site);
        call.op.args.extend([Arg::Text(self.journal.intern(format::Name::Text(route.name().into()))), Arg::Tensor]);
        call.add_input(view, Access::Read, None);
        (call.op.inputs[0].tensor, call.op.inputs[0].stats) = (value.clone(), Some(stats));
        let (facts, id) = (call.facts, self.op_ends(call, memory));
        self.detect.read(route, &stats, (id, &facts), (storage, value), self.steps.state(), &self.storages);
    }

    fn backward_begins(&mut self, place: NameId, roots: Vec<Operand>, memory: &mut Moment) {
        if !self.steps.backward_begins(place) {
            return;
        }
        self.learning.backward_begins();
        let (facts, mut losses) = (self.journal.facts(place), Vec::new());
        for root in roots.into_iter().filter(|root| root.layout.numel() == 1) {
            self.account_for(place, 0, root.storage, &root.layout, true, memory);
            if let Some(stats) = self.storages.stats(root.storage, &root.layout, memory) {
                self.detect.loss(root, &stats, &facts, &self.storages);
                losses.push(stats);
            }
        }
        self.steps.losses(&losses);
    }

    fn gradient(&mut self, parameter: Option<&Operand>, view: Operand, memory: &mut Moment) {
        let Some(stats) = self.storages.stats(view.storage, &view.layout, memory) else { return };
        if let Some(parameter) = parameter {
            self.learning.gradient(parameter, &view, &stats, &self.storages);
            let place = (self.storages[parameter.storage].id, parameter.layout.offset);
            self.steps.gradient(place, self.learning.is_bare(parameter), &view, stats);
            if !self.storages[view.storage].is_state() {
                let label = self.journal.gradient_label(self.storages[parameter.storage].label_of(&parameter.layout));
                self.storages.label(&view, Role::Gradient, label);
            }
        }
        self.detect.gradient(view, &stats, &self.storages);
    }
}
