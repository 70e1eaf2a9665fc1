//! What a front end talks to. Each call becomes an event, which goes on as soon as it has been measured.

use super::detect::Reason;
use super::event::{Event, Note};
use super::measure::{InFlight, Measure};
use super::pipeline::Pipeline;
use super::{Call, Closed, Handle, Host, OpNumber, Operand, Optimizing, Options, Route, Running};
use crate::format::chunk::LONGEST_LIST;
use crate::format::{self, Access, AllocatorEvent, EventId, Label, Name, NameId, Names, Raised, Role, Summary};
use crate::write::Writer;
use gradtape_kernels::Layout;
use gradtape_ops::{Special, Traits};

const MOST_MISMATCHES_KEPT: u64 = 4;

pub struct Recording {
    measure: Measure,
    in_flight: InFlight,
    pipeline: Pipeline,
    /// The user has asked for a wait after each op, which is slow but leaves nothing unseen.
    waits: bool,
    /// The update that is under way may go wrong.
    update_is_flagged: bool,
    last_clean_wait: Option<EventId>,
    ops_begun: u64,
    ops: u64,
    optimizers: u32,
    holders: u32,
    mismatches: u64,
}

/// Moving events along.
impl Recording {
    pub fn waits_for_each_op(&self) -> bool {
        self.waits
    }

    /// Whether every value must be read before it changes, as while a keyframe is being written.
    fn keeps_up(&self) -> bool {
        self.waits || self.update_is_flagged || self.pipeline.is_keeping()
    }

    fn pass_on(&mut self, host: &mut dyn Host) {
        while let Some((event, snapshot)) = self.measure.pop() {
            self.pipeline.take(event, &mut self.measure.moment(snapshot.as_deref(), host));
        }
    }

    fn collect(&mut self, host: &mut dyn Host) {
        if !self.measure.is_idle() {
            host.collect();
            self.pass_on(host);
            if self.keeps_up() || self.measure.is_full() {
                self.catch_up(host);
            }
        }
    }

    /// Waits for the devices, so that the trace has all that the program has done.
    pub fn catch_up(&mut self, host: &mut dyn Host) {
        if !self.measure.is_idle() {
            let is_clean = self.measure.wait(host);
            self.pass_on(host);
            self.last_clean_wait = if is_clean { self.last_finished(true) } else { self.last_clean_wait };
        }
    }

    fn send(&mut self, event: Event, host: &mut dyn Host) {
        self.measure.push(event, host);
        self.pass_on(host);
        self.collect(host);
    }

    fn note(&mut self, note: Note) {
        if let Some(note) = self.measure.push_note(note) {
            self.pipeline.note(note);
        }
    }
}

/// The trace as a whole.
impl Recording {
    pub fn new(writer: Writer, options: Options) -> Recording {
        let variable = |name| std::env::var(name).ok()?.trim().parse().ok();
        Recording {
            measure: Measure::new(options.budgets.undo, variable("GRADTAPE_TEST_DELAY")),
            in_flight: InFlight::default(),
            pipeline: Pipeline::new(writer, &options),
            waits: variable("CUDA_LAUNCH_BLOCKING") == Some(1),
            update_is_flagged: false,
            last_clean_wait: None,
            ops_begun: 0,
            ops: 0,
            optimizers: 0,
            holders: 0,
            mismatches: 0,
        }
    }

    /// The id of a name, which is written the first time only.
    pub fn intern(&mut self, name: Name) -> NameId {
        self.pipeline.journal_mut().intern(name)
    }

    pub fn text(&mut self, text: &str) -> NameId {
        self.intern(Name::Text(text.to_owned()))
    }

    pub fn names(&self) -> &Names {
        self.pipeline.journal().names()
    }

    /// The id of an op of the front end's. One that is only interned counts as a custom op.
    pub fn define_op(&mut self, def: format::OpDef, traits: &'static Traits) -> NameId {
        let id = self.intern(Name::Op(def));
        self.pipeline.journal_mut().sites().define_op(id, traits);
        id
    }

    /// Says that a stack's innermost line lists an infinity, so that one which arrives there is meant.
    pub fn spells_infinity(&mut self, stack: NameId) {
        self.pipeline.journal_mut().sites().spells_infinity(stack);
    }

    /// Whether a site may be autograd adding up two gradients of one tensor.
    pub fn joins_gradients(&mut self, site: NameId) -> bool {
        self.pipeline.journal_mut().facts(site).joins_gradients
    }

    /// Adds a record that names no event, such as the environment or a note, or one made after a `catch_up`.
    pub fn summarise(&mut self, record: Summary) {
        self.pipeline.journal_mut().summarise(record);
    }

    /// A reader refuses a chunk that is too large, so the text is cut at 1 MiB.
    pub fn mark(&mut self, mut text: String) {
        text.truncate(text.floor_char_boundary(1 << 20));
        self.note(Note::Mark(text));
    }

    /// This and the next two are as of the last [`Recording::catch_up`], or later.
    pub fn next_event(&self) -> EventId {
        self.pipeline.journal().next_event()
    }

    pub fn event_of(&self, op: OpNumber) -> Option<EventId> {
        self.pipeline.event_of(op)
    }

    /// The last op that is known to be innocent of a device's fault. Only a sticky one stops the ops that follow it.
    pub fn last_finished(&self, is_sticky: bool) -> Option<EventId> {
        if is_sticky { self.pipeline.last_finished() } else { self.last_clean_wait }
    }

    /// Keeps what led up to an error that the program may yet catch.
    pub fn keep_for_error(&mut self, host: &mut dyn Host) {
        self.catch_up(host);
        self.pipeline.keep(Reason::Error, host);
    }

    /// Records an error, and keeps what led up to it.
    pub fn raised(&mut self, raised: Raised, host: &mut dyn Host) {
        self.catch_up(host);
        self.summarise(Summary::Error(Raised { before: self.next_event(), ..raised }));
        self.keep_for_error(host);
    }

    /// Records that the latest op to give `digest` gave another when it ran again, and keeps the first few such steps.
    pub fn mismatch(&mut self, digest: u64, outvoted: bool, host: &mut dyn Host) {
        self.catch_up(host);
        self.mismatches += 1;
        self.summarise(Summary::Mismatch { before: self.next_event(), digest, outvoted });
        if self.mismatches <= MOST_MISMATCHES_KEPT {
            self.pipeline.keep(Reason::Harm, host);
        }
    }

    /// Keeps the step that is under way, or the next if it is too late for that.
    pub fn keep(&mut self, host: &mut dyn Host) {
        self.catch_up(host);
        self.pipeline.keep(Reason::Asked, host);
    }

    /// What the user should be told, since this was last asked.
    pub fn take_notices(&mut self) -> Vec<String> {
        self.pipeline.take_notices()
    }

    /// Whether the run has been harmed since this was last asked.
    pub fn take_harm(&mut self) -> bool {
        self.pipeline.take_harm()
    }

    /// Why nothing more is being written.
    pub fn failure(&mut self) -> Option<&str> {
        self.pipeline.journal_mut().writer().failure()
    }

    pub fn flush(&mut self) {
        self.pipeline.journal_mut().writer().flush();
    }

    /// Ends the recording. `gave_up` says why, if the program goes on without it.
    pub fn close(mut self, gave_up: Option<String>, host: &mut dyn Host) -> Closed {
        self.catch_up(host);
        self.pipeline.close(gave_up, host)
    }
}

/// Storages.
impl Recording {
    /// `device` is `None` for the CPU.
    pub fn new_storage(&mut self, bytes: u64, device: Option<NameId>) -> Handle {
        let storage = self.measure.free_handle();
        self.note(Note::Allocated { storage, bytes, device });
        storage
    }

    pub fn free_storage(&mut self, storage: Handle) {
        self.in_flight.forget(storage);
        self.note(Note::Freed(storage));
    }

    /// Call at each use, since a storage can be resized with no op.
    pub fn storage_size_is(&mut self, storage: Handle, bytes: u64) {
        if self.measure.bytes(storage) != bytes {
            self.in_flight.forget(storage);
            self.note(Note::Resized { storage, bytes });
        }
    }

    /// Call before a resize, if possible. Sharded training empties a storage, and later fills it at the same size.
    pub fn storage_will_have(&mut self, storage: Handle, bytes: u64, host: &mut dyn Host) {
        if bytes < self.measure.bytes(storage) {
            self.send(Event::WillShrink(storage), host);
        }
        self.storage_size_is(storage, bytes);
    }

    /// Says that something outside the framework owns this storage's memory, and may write to it at any time.
    pub fn storage_is_shared(&mut self, storage: Handle) {
        self.note(Note::Shared(storage));
    }

    /// The role that the front end has given it.
    pub fn role(&self, storage: Handle) -> Option<Role> {
        self.measure.role(storage)
    }

    /// The name may be empty.
    pub fn label(&mut self, view: Operand, role: Role, name: &str) {
        let label = self.intern(Name::Label(Label { role, name: name.to_owned() }));
        self.note(Note::Labelled { view, role, label });
    }

    /// Labels a tensor that has taken the place of some state, and checks that it is not ruined from the start.
    pub fn new_state(&mut self, view: Operand, role: Role, name: &str, host: &mut dyn Host) {
        let label = self.intern(Name::Label(Label { role, name: name.to_owned() }));
        self.send(Event::NewState { view, role, label }, host);
    }

    /// The step's own `op` and `storage` are filled in from these. The storage must be live.
    pub fn allocator_event(&mut self, step: AllocatorEvent, op: Option<OpNumber>, storage: Option<Handle>) {
        self.note(Note::Allocator { step, op, storage });
    }

    /// Says where a storage is, for [`Recording::allocator_batch`]. Call again if it moves.
    pub fn storage_is_at(&mut self, storage: Handle, address: u64) {
        self.note(Note::Moved { storage, address });
    }

    /// An allocator's steps since the last batch, each with its op. Their storages are found by address.
    pub fn allocator_batch(&mut self, steps: Vec<(AllocatorEvent, Option<OpNumber>)>) {
        self.note(Note::AllocatorBatch(steps));
    }

    /// In the storages of the devices that are wanted.
    pub fn live_bytes(&self, is_wanted: impl Fn(Option<NameId>) -> bool) -> u64 {
        self.measure.live_bytes(is_wanted)
    }

    /// The program has this many tensors under a name, `sample` among them.
    pub fn variable(&mut self, name: String, tensors: u64, sample: Vec<Operand>) {
        self.note(Note::Variable { name, tensors, sample });
    }
}

/// Ops, and values on their way in and out.
impl Recording {
    fn next_op(&mut self) -> OpNumber {
        self.ops += 1;
        OpNumber(self.ops - 1)
    }

    /// How many ops have ended.
    pub fn op_count(&self) -> u64 {
        self.ops
    }

    /// The op that ended next after an [`op_count`](Recording::op_count), if one has.
    pub fn op_after(&self, count: u64) -> Option<OpNumber> {
        (count < self.ops).then_some(OpNumber(count))
    }

    pub fn new_call(&mut self, site: NameId) -> Box<Call> {
        self.pipeline.new_call(site)
    }

    /// Call with the inputs added, just before the op runs.
    pub fn op_begins(&mut self, mut call: Box<Call>, host: &mut dyn Host) -> Running {
        self.collect(host);
        (call.ticket, self.ops_begun) = (self.ops_begun, self.ops_begun + 1);
        let mut running = call.start();
        if !self.in_flight.is_empty() {
            running.is_delivery = self.in_flight.absorb_delivery(&mut call);
            for (input, storage) in call.inputs().filter(|(input, _)| input.access != Access::Ignore) {
                self.will_use(storage, &input.tensor.layout, host);
            }
        }
        running.has_waited =
            call.facts.flow.is(Special::Item) && call.inputs().any(|(_, storage)| self.measure.is_on_device(storage));
        if self.measure.must_wait_for(&call, host) {
            self.catch_up(host);
            self.update_is_flagged |= self.pipeline.update_may_go_wrong(&call);
        }
        self.measure.push_op(call, &mut running, self.keeps_up(), host);
        self.pass_on(host);
        if self.keeps_up() {
            self.catch_up(host);
        }
        self.measure.op_runs();
        running
    }

    /// Call with the outputs added, or with the error set.
    pub fn op_ends(&mut self, mut running: Running, host: &mut dyn Host) -> OpNumber {
        if running.collective.is_some() {
            let traits = self.pipeline.journal_mut().facts(running.site).flow;
            for storage in self.in_flight.add(&mut running, &traits, |storage| self.measure.is_new(storage)) {
                self.note(Note::InFlight(storage));
            }
        }
        let (has_failed, has_waited) = (running.error.is_some(), running.has_waited);
        self.send(Event::OpEnds(running), host);
        if has_waited {
            self.catch_up(host);
        }
        // The program is about to let go of what led here.
        if has_failed {
            let clean = self.last_clean_wait;
            self.catch_up(host);
            // The op itself may have taken the device's error.
            self.last_clean_wait = clean;
        }
        self.next_op()
    }

    /// Records a new tensor that no op made. Otherwise it is noticed at its first use, and has that line.
    pub fn arrival(&mut self, place: NameId, view: Operand, host: &mut dyn Host) -> OpNumber {
        self.send(Event::Arrival { place, view }, host);
        self.next_op()
    }

    /// Notes that a storage's values are leaving. Returns whether [`Recording::exit`] could have anything to record.
    /// A write by whoever took its address is put at `place`.
    pub fn hand_out(&mut self, view: &Operand, route: Route, place: Option<NameId>, host: &mut dyn Host) -> bool {
        self.send(Event::HandedOut { place, view: view.clone(), route }, host);
        !self.measure.is_idle() || self.pipeline.is_followed(view.storage)
    }

    /// Records non-finite values leaving at `place`, so that their return can be linked to them.
    pub fn exit(&mut self, place: NameId, view: Operand, route: Route, host: &mut dyn Host) {
        // The program is about to wait for these values, and may then let go of its model.
        let waits = route != Route::Pointer && self.measure.is_on_device(view.storage);
        self.send(Event::Read { place, view, route }, host);
        if waits {
            self.catch_up(host);
        }
    }

    /// What to put in the op of a group's next collective.
    pub fn next_collective(&mut self, group: NameId) -> format::Collective {
        self.in_flight.next_in(group)
    }

    /// The program is about to use a view, so it has waited for any collective that fills it.
    pub fn will_use(&mut self, storage: Handle, layout: &Layout, host: &mut dyn Host) {
        while let Some(delivery) = self.in_flight.take(storage, &layout.span()) {
            self.send(Event::Received { delivery, is_last: !self.in_flight.holds(storage) }, host);
        }
    }
}

/// Regions. A call of compiled code is an op whose definition has a graph. The front end holds on to its inputs, and when
/// it is wanted runs that graph as ops whose sites say `again`.
impl Recording {
    /// Whether the calls so far should be run again now, before their inputs change.
    #[inline]
    pub fn wants_regions(&mut self) -> bool {
        self.pipeline.wants_regions()
    }

    /// Whether a keyframe is being written.
    pub fn is_keeping(&self) -> bool {
        self.pipeline.is_keeping()
    }

    /// With no backward, that pass is kept only as the next begins, which is too late to run its calls again.
    pub fn is_first_pass(&self) -> bool {
        self.pipeline.is_first_pass()
    }

    /// Whether a call gave a non-finite value that may matter, as of the last [`Recording::catch_up`] or later.
    pub fn is_suspect(&mut self, call: OpNumber) -> bool {
        self.pipeline.is_suspect(call)
    }

    /// Whether the op that has just begun is worth a copy of all that it is about to overwrite.
    pub fn may_ruin_state(&mut self) -> bool {
        self.keeps_up() || (self.measure.is_idle() && self.pipeline.running_update_may_go_wrong())
    }

    pub fn runs_again(&mut self) {
        self.note(Note::RunsAgain);
    }

    /// `results` are in the order of the call's outputs.
    pub fn ran_again(&mut self, call: OpNumber, results: Vec<Option<Operand>>, repeat: Option<format::Repeat>) {
        self.note(Note::RanAgain { call, results, repeat });
    }
}

/// The boundaries of a step.
impl Recording {
    /// The program calls a module directly. `model` is any number that tells live modules apart, and `root` is that of
    /// the module from which its paths begin.
    pub fn model_called(&mut self, model: usize, root: usize, host: &mut dyn Host) {
        self.update_is_flagged = false;
        self.send(Event::ModelCalled { model, root }, host);
    }

    /// Backward is about to start from these tensors, at `place`.
    pub fn backward_begins(&mut self, place: NameId, roots: Vec<Operand>, host: &mut dyn Host) {
        self.update_is_flagged = false;
        roots.iter().for_each(|root| self.will_use(root.storage, &root.layout, host));
        self.send(Event::BackwardBegins { place, roots }, host);
    }

    /// For compiled code that gives no loss of its own, or a scaled one. Call after [`Recording::backward_begins`].
    pub fn loss_is(&mut self, loss: Option<f64>, scale: Option<f64>) {
        self.note(Note::Loss { loss, scale });
    }

    /// For a pass that delivers no gradient, since compiled code keeps them to itself. It includes the loss's scale.
    pub fn gradient_norm_is(&mut self, norm: f64) {
        self.note(Note::GradientNorm(norm));
    }

    /// Backward has delivered a gradient: into `parameter`, or else to the program.
    pub fn gradient(&mut self, parameter: Option<Operand>, view: Operand, host: &mut dyn Host) {
        if let Some(unnamed) = parameter.as_ref().filter(|parameter| self.role(parameter.storage).is_none()) {
            self.label(unnamed.clone(), Role::Parameter, "");
        }
        self.send(Event::Gradient { parameter: parameter.map(Box::new), view }, host);
    }

    pub fn backward_ends(&mut self, retained_graph: bool, created_graph: bool, host: &mut dyn Host) {
        self.send(Event::BackwardEnds { retained_graph, created_graph }, host);
    }

    /// Returns the id to pass to [`Recording::optimizer_stepped`].
    pub fn new_optimizer(&mut self, name: &str, earlier_steps: u64) -> u32 {
        let id = self.optimizers;
        self.optimizers += 1;
        self.note(Note::NewOptimizer(format::Optimizer { id, name: name.to_owned(), earlier_steps }));
        id
    }

    /// Says that the program has made an optimizer at a site, or has one. Returns its number for [`Optimizing`].
    pub fn optimizer_made(&mut self, site: Option<NameId>) -> u32 {
        self.holders += 1;
        self.optimizing(Optimizing::Made(site));
        self.holders - 1
    }

    /// Tell of a step just before [`Recording::optimizer_stepped`].
    pub fn optimizing(&mut self, what: Optimizing) {
        self.note(Note::Optimizing(what));
    }

    /// A data loader has given a batch. One with more rows than a record can list is left out.
    pub fn samples(&mut self, storages: Vec<Handle>, indices: Vec<u64>) {
        if indices.len() as u64 <= LONGEST_LIST {
            self.note(Note::Samples { storages, indices });
        }
    }

    /// Compiled code has checked its own gradients, and may have left the update out for this `bad` value. Tell of it
    /// before the state is written.
    pub fn update_is_checked(&mut self, is_skipped: bool, bad: Option<Operand>, host: &mut dyn Host) {
        self.send(Event::UpdateChecked { is_skipped, bad }, host);
    }

    /// The step does not count if `skipped` holds anything but 0. Reading that here would take a wait.
    pub fn optimizer_stepped(&mut self, optimizer: u32, skipped: Option<Operand>, host: &mut dyn Host) {
        self.send(Event::OptimizerStepped { optimizer, skipped }, host);
        self.update_is_flagged = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::read::Trace;
    use crate::record::testing::Memory;
    use crate::write::{Launch, RankFolder};

    #[test]
    fn a_batch_too_large_to_list_leaves_the_other_events_readable() {
        let folder = tempfile::tempdir().unwrap();
        let writer = Writer::create(&RankFolder::claim(folder.path(), &Launch::default()).unwrap()).unwrap();
        let mut recording = Recording::new(writer, Options::default());
        let batch = recording.new_storage(4, None);
        for rows in [LONGEST_LIST, LONGEST_LIST + 1] {
            recording.samples(vec![batch], vec![0; rows as usize]);
        }
        recording.close(None, &mut Memory::default());
        let rank = Trace::open(folder.path()).unwrap().ranks(0).pop().unwrap();
        assert_eq!(rank.events(EventId(0)..rank.end_event()).count(), 2);
        assert_eq!(rank.gaps(), []);
    }
}
