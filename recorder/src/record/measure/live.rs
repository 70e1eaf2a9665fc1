//! The little that is known of storages as the program goes, which is enough to tell what a snapshot should have.

use super::inspect::{copy_later, measure_at_once};
use super::snapshot::{Copied, Measured, Snapshot};
use crate::format::{Access, NameId, Phase, Role};
use crate::record::capture::{DRAW_BYTES, SMALL_BYTES, STATE_FOR_A_PARAMETER};
use crate::record::event::{Event, Note};
use crate::record::handle::PerStorage;
use crate::record::{Call, Handle, Host, Operand, Produced, Route, Running, ViewOf, size};
use crate::semantics::{Kind, same_elements};
use gradtape_kernels::{Later, Layout, MOST_INSPECTED_INPUTS, Measurement};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use std::ops::{Index, Range};

const MOST_VIEWS_REMEMBERED: usize = 8;
/// More than this in main memory is a data set, which will still be there.
const LARGEST_BATCH_BYTES: u64 = 64 << 20;
/// Copied in one period, of ops' own generators and of results that the engine cannot compute.
const MOST_EXTRA_BYTES: u64 = 32 << 20;
/// The program would have to wait for a larger one.
const LARGEST_SUBSTITUTE_BYTES: u64 = 4 << 20;
/// No optimizer is given a larger number in a run that goes well.
const LARGEST_USUAL_SCALAR: f64 = 1e9;

#[derive(Default)]
pub struct LiveStorage {
    pub bytes: u64,
    pub on_device: bool,
    pub role: Option<Role>,
    pub is_new: bool,
    pub changed_at: u64,
    device: Option<NameId>,
    is_shared: bool,
    /// The period in which an op last wrote all of it. `None` if its contents came from outside.
    written_in: Option<u64>,
    /// The program has just filled it with its own data.
    is_batch: bool,
    /// Both are good until it changes.
    views: Vec<(Layout, Later<Measurement>)>,
    copy: Option<Copied>,
}

impl LiveStorage {
    fn state_bytes(&self) -> u64 {
        if self.role.is_some_and(Role::is_updated) { self.bytes } else { 0 }
    }

    fn as_overwritten(&self) -> Overwritten {
        match self.bytes {
            _ if self.state_bytes() > 0 => Overwritten::State,
            0..=SMALL_BYTES => Overwritten::Nothing,
            _ => Overwritten::LargeTensor,
        }
    }

    /// Other libraries write to main memory unseen.
    fn remembers(&self) -> bool {
        self.on_device && !self.is_shared
    }

    fn forget(&mut self) {
        self.views.clear();
        self.copy = None;
    }
}

/// What an op is about to overwrite. A wait for one serves for those before it.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Overwritten {
    #[default]
    Nothing,
    LargeTensor,
    State,
}

#[derive(Default)]
pub struct Live {
    storages: PerStorage<LiveStorage>,
    vacant: Vec<Handle>,
    bytes: Vec<(Option<NameId>, u64)>,
    state_bytes: u64,
    undo_bytes: u64,
    all_are_devices: bool,
    /// Counts changes to storages.
    clock: u64,
    /// Counts the places where a window may have begun.
    period: u64,
    has_run_backward: bool,
    has_grown_graph: bool,
    extra_bytes: u64,
    /// Since the latest model call or backward pass.
    waited_for: Overwritten,
    /// By the op that is about to run.
    to_be_written: Vec<Handle>,
    /// The kinds of non-finite value that each site is known to give.
    kinds: FxHashMap<NameId, [bool; 3]>,
}

impl Index<Handle> for Live {
    type Output = LiveStorage;

    fn index(&self, storage: Handle) -> &LiveStorage {
        &self.storages[storage]
    }
}

/// A replay takes a draw, and the results of an op that it cannot run, from the trace.
pub fn largest_copied_output(call: &Call) -> u64 {
    let gives_a_draw = !call.generator.is_empty() && !call.facts.flow.hides_mask;
    match call.facts.flow.custom {
        true => SMALL_BYTES * u64::from(!call.facts.opens),
        false if call.is_beyond_engine => LARGEST_SUBSTITUTE_BYTES,
        false => DRAW_BYTES * u64::from(gives_a_draw),
    }
}

/// Following the program.
impl Live {
    pub fn new(undo_bytes: u64, all_are_devices: bool) -> Live {
        Live { undo_bytes, all_are_devices, ..Live::default() }
    }

    pub fn free_handle(&mut self) -> Handle {
        self.vacant.pop().unwrap_or_else(|| self.storages.unused())
    }

    pub fn bytes(&self, is_wanted: impl Fn(Option<NameId>) -> bool) -> u64 {
        self.bytes.iter().filter(|(device, _)| is_wanted(*device)).fold(0, |sum, (_, it)| sum.saturating_add(*it))
    }

    fn set(&mut self, handle: Handle, bytes: u64, role: Option<Role>) {
        let storage = &mut self.storages[handle];
        match self.bytes.iter_mut().find(|(device, _)| *device == storage.device) {
            Some((_, sum)) => *sum = sum.saturating_sub(storage.bytes).saturating_add(bytes),
            None => self.bytes.push((storage.device, bytes)),
        }
        self.state_bytes -= storage.state_bytes();
        (storage.bytes, storage.role) = (bytes, role);
        self.state_bytes += storage.state_bytes();
    }

    fn changes(&mut self, handle: Handle, written_in: Option<u64>) {
        self.clock += 1;
        let storage = &mut self.storages[handle];
        (storage.changed_at, storage.written_in, storage.is_batch) = (self.clock, written_in, false);
        storage.forget();
    }

    fn new_period(&mut self) {
        (self.period, self.has_run_backward, self.waited_for) = (self.period + 1, false, Overwritten::Nothing);
        self.extra_bytes = 0;
    }

    pub fn note(&mut self, note: &Note) {
        match *note {
            Note::Allocated { storage, bytes, device } => {
                let (on_device, changed_at) = (device.is_some() || self.all_are_devices, self.clock);
                let new = LiveStorage { device, on_device, changed_at, is_new: true, ..LiveStorage::default() };
                self.storages.set(storage, new);
                self.set(storage, bytes, None);
            }
            Note::Resized { storage, bytes } => {
                self.changes(storage, None);
                self.set(storage, bytes, self[storage].role);
            }
            Note::Freed(storage) => {
                self.changes(storage, None);
                self.set(storage, 0, None);
            }
            Note::Shared(storage) => self.storages[storage].is_shared = true,
            Note::Labelled { ref view, role, .. } => self.set(view.storage, self[view.storage].bytes, Some(role)),
            _ => {}
        }
    }

    /// Call as a note goes on to the next stage.
    pub fn is_through(&mut self, note: &Note) {
        if let Note::Freed(storage) = note {
            self.vacant.push(*storage);
        }
    }

    /// Call before an event's snapshot is taken.
    pub fn before(&mut self, event: &mut Event) {
        match event {
            Event::OpEnds(running) => {
                for (output, (storage, produced)) in running.outputs.iter().zip(&mut running.storages) {
                    let (it, layout) = (&self[*storage], &output.tensor.layout);
                    if *produced == Produced::Written || (*produced != Produced::View && it.is_new) {
                        let is_whole = it.is_new || layout.numel() * layout.dtype.size_bytes() as u64 == it.bytes;
                        self.changes(*storage, if is_whole { Some(self.period) } else { it.written_in });
                    } else if *produced == Produced::Result {
                        *produced = Produced::View;
                    }
                }
                running.storages.iter().for_each(|&(storage, _)| self.storages[storage].is_new = false);
            }
            Event::Arrival { view, .. } => {
                let storage = &mut self.storages[view.storage];
                (storage.is_batch, storage.is_new) = (true, false);
            }
            Event::Received { delivery, .. } => self.changes(delivery.view.storage, None),
            &mut Event::NewState { ref view, role, .. } => self.set(view.storage, self[view.storage].bytes, Some(role)),
            Event::ModelCalled { .. } | Event::OptimizerStepped { .. } => self.new_period(),
            Event::BackwardEnds { .. } => (self.has_run_backward, self.waited_for) = (true, Overwritten::Nothing),
            _ => {}
        }
    }

    /// Call after it is taken.
    pub fn after(&mut self, event: &Event) {
        // Foreign code is about to write to it, for all that we know.
        if let Event::HandedOut { view, route, .. } | Event::Read { view, route, .. } = event
            && matches!(route, Route::Pointer | Route::NumPy)
        {
            let storage = &mut self.storages[view.storage];
            storage.forget();
            (storage.written_in, storage.is_shared) = (None, storage.is_shared || *route == Route::NumPy);
        }
    }

    /// Whether an op is about to overwrite what a keyframe may need.
    ///
    /// That is once a step, at the first update of a parameter, and at any update by a number that is out of bounds.
    pub fn loses_old_values(&mut self, call: &Call) -> bool {
        // The first graph begins a window too, whether or not a model was called.
        if call.grows_graph && (!std::mem::replace(&mut self.has_grown_graph, true) || self.has_run_backward) {
            self.new_period();
        }
        let old = call.writes().map(|(_, storage)| &self[storage]).filter(|it| it.written_in != Some(self.period));
        let most = old.map(LiveStorage::as_overwritten).max().unwrap_or_default();
        let is_first = most > self.waited_for;
        self.waited_for = self.waited_for.max(most);
        is_first || (call.facts.site.phase == Phase::Optimizer && !call.scalars().all(|it| it < LARGEST_USUAL_SCALAR))
    }

    pub fn op_begins(&mut self, call: &Call) {
        call.input_storages.iter().for_each(|&storage| self.storages[storage].is_new = false);
        self.to_be_written.extend(call.writes().map(|(_, storage)| storage));
    }

    /// From here on, an earlier event must not read what the op writes.
    pub fn op_runs(&mut self) {
        while let Some(storage) = self.to_be_written.pop() {
            self.changes(storage, self[storage].written_in);
        }
    }

    pub fn site_gave(&mut self, site: NameId, snapshot: &Snapshot) {
        for kind in snapshot.kinds() {
            self.kinds.entry(site).or_default()[kind as usize] = true;
        }
    }
}

/// Taking snapshots.
impl Live {
    pub fn empty_snapshot(&self) -> Snapshot {
        Snapshot::new(self.clock, Vec::new(), Vec::new())
    }

    fn request(&mut self, view: ViewOf, inputs: &[ViewOf], suspect: [bool; 3], host: &mut dyn Host) -> Measured {
        let queued = host.measure_later(view, inputs, suspect);
        let later = queued.unwrap_or_else(|| Later::settled(measure_at_once(view, inputs, suspect, host)));
        let storage = &mut self.storages[view.0];
        if storage.remembers() {
            storage.views.truncate(MOST_VIEWS_REMEMBERED - 1);
            storage.views.push((view.1.clone(), later.clone()));
        }
        Measured::new(view, later)
    }

    fn measure(&mut self, view: ViewOf, host: &mut dyn Host) -> Measured {
        match self[view.0].views.iter().find(|(known, _)| same_elements(known, view.1)) {
            Some((known, later)) => Measured::new((view.0, known), later.clone()),
            None => self.request(view, &[], [false; 3], host),
        }
    }

    fn copy(&mut self, handle: Handle, span: Range<u64>, host: &mut dyn Host) -> Copied {
        let storage = &mut self.storages[handle];
        let range = if storage.bytes <= SMALL_BYTES { 0..storage.bytes } else { span };
        let copy = storage.copy.clone().unwrap_or_else(|| {
            let bytes = copy_later(host, handle, range.clone());
            Copied { storage: handle, range, bytes, unchanged_since: storage.changed_at }
        });
        storage.copy = (storage.remembers() && storage.bytes <= SMALL_BYTES).then(|| copy.clone());
        copy
    }

    fn is_data_set(&self, (storage, layout): ViewOf) -> bool {
        !self[storage].on_device && size(&layout.span()) > LARGEST_BATCH_BYTES
    }

    pub fn snapshot_of(&mut self, views: &[Operand], host: &mut dyn Host) -> Snapshot {
        let views = views.iter().map(|view| (view.storage, &view.layout));
        let views: Vec<ViewOf> = views.filter(|&view| !self.is_data_set(view)).collect();
        let measured = views.into_iter().map(|view| self.measure(view, host)).collect();
        Snapshot::new(self.clock, measured, Vec::new())
    }

    /// Most inputs were measured as outputs, and cost nothing here.
    pub fn snapshot_of_inputs(&mut self, call: &Call, is_awaited: bool, host: &mut dyn Host) -> Snapshot {
        let (mut views, mut copies) = (Vec::new(), Vec::new());
        for (input, handle) in call.inputs() {
            let (storage, layout, access) = (&self[handle], &input.tensor.layout, input.access);
            if self.is_data_set((handle, layout)) {
                continue;
            }
            let is_unknown = storage.written_in.is_none() && storage.views.is_empty();
            let is_old = storage.written_in != Some(self.period) || storage.is_shared;
            let is_worth_copying = match storage.state_bytes() {
                0 => !storage.on_device || storage.is_batch || size(&layout.span()) <= SMALL_BYTES,
                _ => access.writes() && self.state_bytes <= self.undo_bytes * STATE_FOR_A_PARAMETER,
            };
            if !is_awaited && is_old && is_worth_copying && access != Access::Ignore {
                copies.push(self.copy(handle, layout.span(), host));
            }
            if access.reads() || is_unknown {
                let intact = (access == Access::Read).then(|| (input.list_index, layout.clone()));
                views.push(Measured { intact, ..self.measure((handle, layout), host) });
            }
        }
        if let Some((handle, span)) = call.generator_bytes().filter(|_| !is_awaited) {
            self.extra_bytes += size(&span);
            self.storages[handle].copy = None;
            copies.extend((self.extra_bytes <= MOST_EXTRA_BYTES).then(|| self.copy(handle, span, host)));
        }
        Snapshot::new(self.clock, views, copies).awaited(is_awaited)
    }

    pub fn snapshot_of_outputs(&mut self, running: &Running, host: &mut dyn Host) -> Snapshot {
        let (mut views, mut copies) = (Vec::new(), Vec::new());
        let intact = running.inputs.as_deref().map(Snapshot::intact_by_list_index).unwrap_or_default();
        let known = self.kinds.get(&running.site).copied().unwrap_or_default();
        let suspect = Kind::ALL.map(|kind| !known[kind as usize]);
        for (output, &(handle, produced)) in running.outputs.iter().zip(&running.storages) {
            let layout = &output.tensor.layout;
            if matches!(produced, Produced::View | Produced::Unwritten) {
                continue;
            }
            let bytes = size(&layout.span());
            if bytes <= running.copied_bytes && (bytes <= SMALL_BYTES || self.extra_bytes + bytes <= MOST_EXTRA_BYTES) {
                self.extra_bytes += if bytes > SMALL_BYTES { bytes } else { 0 };
                copies.push(self.copy(handle, layout.span(), host));
            }
            if produced != Produced::Scratch {
                let at_index = |list_index| {
                    let first = intact.partition_point(|(other, _)| *other < list_index);
                    intact[first..].iter().take_while(move |(other, _)| *other == list_index)
                };
                let inputs = output
                    .list_index
                    .into_iter()
                    .flat_map(|list_index| at_index(Some(list_index)))
                    .chain(at_index(None));
                let inputs = inputs.map(|(_, view)| *view).filter(|view| view.0 != handle && layout.dtype.is_float());
                let inputs: SmallVec<[_; 4]> = inputs.take(MOST_INSPECTED_INPUTS).collect();
                // An earlier output may be these elements in another order, with another digest.
                self.storages[handle].views.clear();
                let inspected = inputs.iter().map(|&(storage, layout)| (storage, layout.clone())).collect();
                views.push(Measured { inspected, ..self.request((handle, layout), &inputs, suspect, host) });
            }
        }
        Snapshot::new(self.clock, views, copies)
    }
}
