//! What a front end talks to. Each call reaches the ledger at once, or in its turn once a device has answered.

use super::backlog::{Backlog, Glimpse, Past, Present};
use super::collectives::InFlight;
use super::keyframes::Reason;
use super::{Call, Closed, Handle, Host, Ledger, OpNumber, Operand, Options, Route};
use crate::format::*;
use crate::write::Writer;
use gradtape_kernels::Layout;
use std::collections::VecDeque;

/// Backward ops of an older graph keep their forward op's line, and lose its id.
const MOST_OPS_REMEMBERED: usize = 1 << 20;
const MOST_MISMATCHES_KEPT: u64 = 4;

/// The ids of the latest ops that the ledger has heard of.
#[derive(Default)]
pub(super) struct OpIds {
    first: u64,
    ids: VecDeque<EventId>,
}

impl OpIds {
    fn get(&self, op: OpNumber) -> Option<EventId> {
        self.ids.get(op.0.checked_sub(self.first)? as usize).copied()
    }

    fn push(&mut self, id: EventId) {
        if self.ids.len() == MOST_OPS_REMEMBERED {
            self.ids.pop_front();
            self.first += 1;
        }
        self.ids.push_back(id);
    }
}

impl Ledger {
    fn finish(&mut self, call: &mut Call, host: &mut dyn Host) {
        call.op.forward = call.forward.and_then(|op| self.op_ids.get(op));
        self.name_outputs(call);
        let id = self.after(call, host);
        self.op_ids.push(id);
        self.note_peak(call.op.site);
    }
}

pub struct Recording {
    ledger: Ledger,
    backlog: Backlog,
    present: Present,
    in_flight: InFlight,
    /// The user has asked for a wait after each op, which is slow but leaves nothing unseen.
    waits: bool,
    last_clean_wait: Option<EventId>,
    ops: u64,
    optimizers: u32,
    mismatches: u64,
}

/// Keeping the ledger's order.
impl Recording {
    pub fn waits_for_each_op(&self) -> bool {
        self.waits
    }

    /// While a keyframe is being written, every value must be read before it changes.
    fn is_in_step(&self) -> bool {
        self.waits || self.ledger.window.is_kept()
    }

    fn collect(&mut self, host: &mut dyn Host) {
        if !self.backlog.is_empty() {
            host.collect();
            self.backlog.apply(false, &mut self.ledger, &self.present, host);
            if self.is_in_step() || self.backlog.is_full() {
                self.catch_up(host);
            }
        }
    }

    /// Waits for the devices, so that the trace has all that the program has done.
    pub fn catch_up(&mut self, host: &mut dyn Host) {
        if !self.backlog.is_empty() {
            let is_clean = host.wait();
            self.backlog.apply(true, &mut self.ledger, &self.present, host);
            self.last_clean_wait = if is_clean { self.ledger.last_finished } else { self.last_clean_wait };
        }
    }

    /// Whether the ledger cannot look at these storages now without a wait.
    fn is_behind(&self, mut storages: impl Iterator<Item = Handle>, host: &mut dyn Host) -> bool {
        !self.backlog.is_empty() || storages.any(|handle| self.present[handle].on_device && host.queues(handle))
    }

    fn defer(
        &mut self,
        glimpse: Glimpse,
        host: &mut dyn Host,
        action: impl FnOnce(&mut Ledger, &mut Past) + Send + 'static,
    ) {
        self.backlog.push(glimpse, Box::new(action));
        self.collect(host);
    }

    fn in_turn(&mut self, action: impl FnOnce(&mut Ledger) + Send + 'static) {
        match self.backlog.is_empty() {
            true => action(&mut self.ledger),
            false => self.backlog.push(Glimpse::default(), Box::new(|ledger, _| action(ledger))),
        }
    }

    /// For an action that looks at these tensors.
    fn in_turn_with<T: AsRef<[Operand]> + Send + 'static>(
        &mut self,
        operands: T,
        host: &mut dyn Host,
        action: impl FnOnce(&mut Ledger, T, &mut dyn Host) + Send + 'static,
    ) {
        if self.is_behind(operands.as_ref().iter().map(|operand| operand.storage), host) {
            let glimpse = self.present.look_at(operands.as_ref(), host);
            self.defer(glimpse, host, |ledger, past| action(ledger, operands, past));
        } else {
            action(&mut self.ledger, operands, host);
        }
    }
}

/// The trace as a whole.
impl Recording {
    pub fn new(writer: Writer, options: Options) -> Recording {
        let (ledger, backlog, present) = (Ledger::new(writer, options), Backlog::default(), Present::default());
        let waits = std::env::var("CUDA_LAUNCH_BLOCKING").is_ok_and(|value| value.trim() == "1");
        let (in_flight, last_clean_wait) = Default::default();
        Recording { ledger, backlog, present, in_flight, waits, last_clean_wait, ops: 0, optimizers: 0, mismatches: 0 }
    }

    /// The id of a name, which is written the first time only.
    pub fn intern(&mut self, name: Name) -> NameId {
        self.ledger.intern(name)
    }

    /// The id of an op of the front end's. One that is only interned counts as a custom op.
    pub fn define_op(&mut self, def: OpDef, traits: &'static gradtape_ops::Traits) -> NameId {
        let id = self.ledger.intern(Name::Op(def));
        self.ledger.traits.insert(id, traits);
        id
    }

    /// Whether a site may be autograd adding up two gradients of one tensor.
    pub fn joins_gradients(&mut self, site: NameId) -> bool {
        self.ledger.facts(site).joins_gradients
    }

    pub fn text(&mut self, text: &str) -> NameId {
        self.ledger.text(text)
    }

    pub fn names(&self) -> &Names {
        &self.ledger.names
    }

    /// Adds a record that names no event, such as the environment or a note, or one made after a `catch_up`.
    pub fn summarise(&mut self, record: Summary) {
        self.ledger.summarise(record);
    }

    pub fn mark(&mut self, text: String) {
        self.in_turn(|ledger| ledger.summarise(Summary::Mark { before: ledger.next_event(), text }));
    }

    /// This and the next two are as of the last [`Recording::catch_up`], or later.
    pub fn next_event(&self) -> EventId {
        self.ledger.next_event()
    }

    pub fn event_of(&self, op: OpNumber) -> Option<EventId> {
        self.ledger.op_ids.get(op)
    }

    /// The last op that is known to be innocent of a device's fault. Only a sticky one stops the ops that follow it.
    pub fn last_finished(&self, is_sticky: bool) -> Option<EventId> {
        if is_sticky { self.ledger.last_finished } else { self.last_clean_wait }
    }

    /// Keeps what led up to an error that the program may yet catch.
    pub fn keep_for_error(&mut self, host: &mut dyn Host) {
        self.catch_up(host);
        self.ledger.keep(Reason::Error, host);
    }

    /// Records an error, and keeps what led up to it.
    pub fn raised(&mut self, raised: Raised, host: &mut dyn Host) {
        self.catch_up(host);
        self.summarise(Summary::Error(Raised { before: self.next_event(), ..raised }));
        self.ledger.keep(Reason::Error, host);
    }

    /// Records that the latest op to give `digest` gave another when it ran again, and keeps the first few such steps.
    pub fn mismatch(&mut self, digest: u64, outvoted: bool, host: &mut dyn Host) {
        self.catch_up(host);
        self.mismatches += 1;
        self.summarise(Summary::Mismatch { before: self.next_event(), digest, outvoted });
        if self.mismatches <= MOST_MISMATCHES_KEPT {
            self.ledger.keep(Reason::Harm, host);
        }
    }

    /// Keeps the step that is under way, or the next if it is too late for that.
    pub fn keep(&mut self, host: &mut dyn Host) {
        self.catch_up(host);
        self.ledger.ask_to_keep(host);
    }

    /// What the user should be told, since this was last asked.
    pub fn take_notices(&mut self) -> Vec<String> {
        std::mem::take(&mut self.ledger.notices.waiting)
    }

    /// Whether the run has been harmed since this was last asked.
    pub fn take_harm(&mut self) -> bool {
        std::mem::take(&mut self.ledger.harms.fresh)
    }

    /// Why nothing more is being written.
    pub fn failure(&self) -> Option<&str> {
        self.ledger.writer.failure()
    }

    pub fn flush(&self) {
        self.ledger.writer.flush();
    }

    /// Ends the recording. `gave_up` says why, if the program goes on without it.
    pub fn close(mut self, gave_up: Option<String>, host: &mut dyn Host) -> Closed {
        self.catch_up(host);
        self.ledger.close(gave_up, host)
    }
}

/// Storages.
impl Recording {
    /// `device` is `None` for the CPU.
    pub fn new_storage(&mut self, bytes: u64, device: Option<NameId>) -> Handle {
        let handle = self.present.add(self.ledger.storages.vacant.pop(), bytes, device.is_some());
        self.in_turn(move |ledger| ledger.new_storage(handle, bytes, device));
        handle
    }

    pub fn free_storage(&mut self, handle: Handle) {
        self.in_flight.forget(handle);
        self.present.changes(handle, false);
        self.present.set(handle, 0, None);
        self.in_turn(move |ledger| ledger.free_storage(handle));
    }

    /// Call at each use, since a storage can be resized with no op.
    pub fn storage_size_is(&mut self, handle: Handle, bytes: u64) {
        if self.present[handle].bytes != bytes {
            self.in_flight.forget(handle);
            self.present.changes(handle, false);
            self.present.set(handle, bytes, self.role(handle));
            self.in_turn(move |ledger| ledger.resize_storage(handle, bytes));
        }
    }

    /// Call before a resize, if possible. FSDP empties a storage and later fills it again, at the same size.
    pub fn storage_will_have(&mut self, handle: Handle, bytes: u64, host: &mut dyn Host) {
        if bytes < self.present[handle].bytes {
            self.in_turn_with([], host, move |ledger, _, host| ledger.will_write(handle, 0..u64::MAX, host));
        }
        self.storage_size_is(handle, bytes);
    }

    /// Says that something outside the framework owns this storage's memory, and may write to it at any time.
    pub fn storage_is_shared(&mut self, handle: Handle) {
        self.in_turn(move |ledger| ledger.storage_is_shared(handle));
    }

    /// The role that the front end has given it.
    pub fn role(&self, handle: Handle) -> Option<Role> {
        self.present[handle].role
    }

    fn new_label(&mut self, handle: Handle, role: Role, name: &str) -> NameId {
        self.present.set(handle, self.present[handle].bytes, Some(role));
        self.intern(Name::Label(Label { role, name: name.to_owned() }))
    }

    /// The name may be empty.
    pub fn label(&mut self, handle: Handle, role: Role, name: &str) {
        let label = self.new_label(handle, role, name);
        self.in_turn(move |ledger| ledger.label(handle, role, label));
    }

    /// Labels a tensor that has taken the place of some state, and checks that it is not ruined from the start.
    pub fn new_state(&mut self, operand: Operand, role: Role, name: &str, host: &mut dyn Host) {
        let label = self.new_label(operand.storage, role, name);
        self.in_turn_with([operand], host, move |ledger, [operand], host| ledger.new_state(operand, role, label, host));
    }

    /// The event's own `op` and `storage` are filled in from these. The storage must be live.
    pub fn allocator_event(&mut self, event: AllocatorEvent, op: Option<OpNumber>, storage: Option<Handle>) {
        self.in_turn(move |ledger| {
            let op = op.and_then(|op| ledger.op_ids.get(op));
            let storage = storage.map(|handle| ledger.storages[handle].id);
            ledger.emit_step(AllocatorEvent { op, storage, ..event });
        });
    }

    /// Says where a storage is, for [`Recording::allocator_batch`]. Call again if it moves.
    pub fn storage_is_at(&mut self, handle: Handle, address: u64) {
        self.in_turn(move |ledger| ledger.storage_is_at(handle, address));
    }

    /// An allocator's steps since the last batch, each with its op. Their storages are found by address.
    pub fn allocator_batch(&mut self, steps: Vec<(AllocatorEvent, Option<OpNumber>)>) {
        self.in_turn(move |ledger| {
            let with_op =
                |(step, op): (_, Option<_>)| AllocatorEvent { op: op.and_then(|op| ledger.op_ids.get(op)), ..step };
            ledger.allocator_batch(steps.into_iter().map(with_op).collect());
        });
    }

    /// In one device's storages. It lags behind the program only while another device does.
    pub fn live_bytes(&self, device: Option<NameId>) -> u64 {
        self.ledger.gauges.live_bytes(|other| other == device)
    }

    pub fn all_live_bytes(&self) -> u64 {
        self.ledger.gauges.live_bytes(|_| true)
    }

    /// The program has this many tensors under a name, `sample` among them.
    pub fn variable(&mut self, name: String, tensors: u64, sample: Vec<Operand>) {
        self.in_turn(move |ledger| {
            let sample = sample.into_iter().map(|operand| ledger.tensor(operand)).collect();
            ledger.summarise(Summary::Variable(Variable { before: ledger.next_event(), name, tensors, sample }));
        });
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

    /// Call with the inputs added, just before the op runs.
    pub fn before(&mut self, call: &mut Call, host: &mut dyn Host) {
        self.collect(host);
        if !self.in_flight.is_empty() {
            self.in_flight.absorb_delivery(call, &self.ledger.facts(call.op.site).flow);
            for (input, &handle) in call.op.inputs.iter().zip(&call.inputs) {
                if input.access != Access::Ignore {
                    self.will_use(handle, &input.tensor.layout, host);
                }
            }
        }
        if self.present.must_wait_for(call) {
            self.catch_up(host);
        }
        if !self.is_in_step() && self.is_behind(call.inputs.iter().copied(), host) {
            call.glimpse = Some(self.present.look_at_inputs(call, &self.ledger.window.budgets, host));
        } else {
            self.ledger.before(call, host);
        }
        // From here on, an earlier entry must not read these.
        for (_, &handle) in call.op.inputs.iter().zip(&call.inputs).filter(|(input, _)| input.access.writes()) {
            self.present.changes(handle, true);
        }
    }

    /// Call with the outputs added, or with `call.op.error` set. Afterwards the call is good only for reuse.
    pub fn after(&mut self, call: &mut Call, host: &mut dyn Host) -> OpNumber {
        if let Some(collective) = call.op.collective {
            for handle in self.in_flight.add(call, collective, &self.ledger.facts(call.op.site).flow) {
                self.in_turn(move |ledger| ledger.set_in_flight(handle, true));
            }
        }
        self.present.has_run(call);
        if call.glimpse.is_none() && !self.is_behind(call.output_storages(), host) {
            self.ledger.finish(call, host);
            return self.next_op();
        }
        let (mut glimpse, mut call) = (self.present.look_at_outputs(call, host), std::mem::take(call));
        let has_failed = call.op.error.is_some();
        glimpse.earlier = call.glimpse.take().map(Box::new);
        self.defer(glimpse, host, move |ledger, past| {
            if let Some(mut earlier) = past.earlier() {
                ledger.before(&mut call, &mut earlier);
            }
            ledger.finish(&mut call, past);
        });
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
    pub fn arrival(&mut self, place: NameId, operand: Operand, host: &mut dyn Host) -> OpNumber {
        self.present.is_batch(operand.storage);
        self.in_turn_with([operand], host, move |ledger, [operand], host| {
            let id = ledger.arrival(place, operand, host);
            ledger.op_ids.push(id);
        });
        self.next_op()
    }

    /// Notes that a storage's values are leaving. Returns whether [`Recording::exit`] could have anything to record.
    pub fn hand_out(&mut self, view: &Operand, route: Route, host: &mut dyn Host) -> bool {
        let handle = view.storage;
        self.collect(host);
        if route == Route::Pointer {
            // A foreign kernel is about to write to it, for all that we know.
            self.present.forget(handle);
        }
        if self.backlog.is_empty() {
            return self.ledger.hand_out(view, route, host);
        }
        let view = view.clone();
        self.defer(self.present.moment(), host, move |ledger, past| _ = ledger.hand_out(&view, route, past));
        true
    }

    /// Records non-finite values leaving at `place`, so that their return can be linked to them.
    pub fn exit(&mut self, place: NameId, operand: Operand, route: Route, host: &mut dyn Host) {
        let handle = operand.storage;
        self.in_turn_with([operand], host, move |ledger, [operand], host| ledger.exit(place, operand, route, host));
        self.present.forget(handle);
    }
}

/// Collectives.
impl Recording {
    /// What to put in the op of a group's next collective.
    pub fn next_collective(&mut self, group: NameId) -> Collective {
        self.in_flight.next_in(group)
    }

    /// The program is about to use a view, so it has waited for any collective that fills it.
    pub fn will_use(&mut self, handle: Handle, layout: &Layout, host: &mut dyn Host) {
        while let Some(expected) = self.in_flight.take(handle, &layout.span()) {
            let is_last = !self.in_flight.holds(handle);
            self.present.changes(handle, false);
            let operands = [expected.operand.clone()];
            self.in_turn_with(operands, host, move |ledger, _, host| ledger.received(expected, is_last, host));
        }
    }
}

/// The course of training.
impl Recording {
    /// The program calls a module directly. `model` is any number that tells live modules apart.
    pub fn model_called(&mut self, model: usize, host: &mut dyn Host) {
        self.present.new_stretch();
        self.in_turn_with([], host, move |ledger, _, host| ledger.model_called(model, host));
    }

    /// Backward is about to start from these tensors, at `place`.
    pub fn backward_begins(&mut self, place: NameId, roots: Vec<Operand>, host: &mut dyn Host) {
        roots.iter().for_each(|root| self.will_use(root.storage, &root.layout, host));
        self.in_turn_with(roots, host, move |ledger, roots, host| ledger.backward_begins(place, roots, host));
    }

    /// Backward has delivered a gradient: into `parameter`, or else to the program.
    pub fn gradient(&mut self, parameter: Option<Handle>, gradient: Operand, host: &mut dyn Host) {
        self.in_turn_with([gradient], host, move |ledger, [gradient], host| ledger.gradient(parameter, gradient, host));
    }

    pub fn backward_ends(&mut self, retained_graph: bool, created_graph: bool, host: &mut dyn Host) {
        self.present.backward_ends();
        self.in_turn_with([], host, move |ledger, _, host| ledger.backward_ends(retained_graph, created_graph, host));
    }

    /// Returns the id to pass to [`Recording::optimizer_stepped`].
    pub fn new_optimizer(&mut self, name: &str, earlier_steps: u64) -> u32 {
        let optimizer = Optimizer { id: self.optimizers, name: name.to_owned(), earlier_steps };
        self.in_turn(|ledger| ledger.new_optimizer(optimizer));
        self.optimizers += 1;
        self.optimizers - 1
    }

    pub fn optimizer_stepped(&mut self, optimizer: u32, host: &mut dyn Host) {
        self.present.new_stretch();
        self.in_turn_with([], host, move |ledger, _, host| ledger.optimizer_stepped(optimizer, host));
    }
}
