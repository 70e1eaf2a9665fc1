//! What each storage holds as of the latest measured event, and who wrote it.

use super::Moment;
use super::fingerprint::Fingerprint;
use crate::format::{Access, Arg, Effect, EventId, NameId, Role, Tensor};
use crate::record::handle::PerStorage;
use crate::record::{Call, Handle, Intervals, Operand, Produced, Route};
use crate::semantics::same_elements;
use gradtape_kernels::{Layout, Stats};
use gradtape_ops::Hazard;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;
use std::ops::{Index, Range};

/// Values that no op accounts for.
pub enum Unseen {
    Arrival(Layout),
    Write(Layout),
}

impl Unseen {
    /// Of these bytes, as seen through a view.
    fn write(seen: &Layout, span: Range<u64>) -> Unseen {
        if seen.span() == span && seen.is_dense() {
            return Unseen::Write(seen.clone());
        }
        let size = seen.dtype.size_bytes() as u64;
        let flat = Layout::contiguous(seen.dtype, &[(span.end - span.start) / size]);
        Unseen::Write(Layout { offset: span.start / size, ..flat })
    }
}

#[derive(Default)]
pub struct Storage {
    pub id: EventId,
    pub bytes: u64,
    pub device: Option<NameId>,
    /// Of each part that has one, in order. cuDNN's RNNs keep all their weights in one storage.
    labels: SmallVec<[(Range<u64>, NameId); 1]>,
    pub role: Option<Role>,
    /// `None` until an op makes it, or it is seen to arrive.
    pub writer: Option<EventId>,
    /// The latest statistics of any view, good until the next write.
    pub latest: Option<(Layout, Stats)>,
    /// Its last writer did arithmetic on floats, and did not just copy, cast or fill.
    pub is_computed: bool,
    may_be_non_finite: bool,
    /// Its infinities are a kernel's own marks, which account for nothing in the op that reads them.
    holds_marks: bool,
    /// Where its address was last taken, if no op has used it since.
    pub handed_out_at: Option<NameId>,
    /// While some of it has never been measured, the parts that have.
    measured_parts: Option<Intervals>,
    fingerprint: Fingerprint,
    is_live: bool,
}

impl Storage {
    pub fn is_covered_by(&self, layout: &Layout) -> bool {
        layout.span() == (0..self.bytes) && layout.is_dense()
    }

    /// Whether it is that storage, and nothing has been written to it from this event on.
    pub fn is_as_before(&self, id: EventId, event: EventId) -> bool {
        self.is_live && self.id == id && self.writer < Some(event)
    }

    /// Parameters and the like: long-lived, and the same from one update to the next.
    pub fn is_state(&self) -> bool {
        matches!(self.role, Some(Role::Parameter | Role::Buffer | Role::OptimizerState))
    }

    /// Whether the trace shows that this view is finite, unless it was written unseen.
    fn is_known_finite(&self, layout: &Layout) -> bool {
        !self.may_be_non_finite
            && self.measured_parts.as_ref().is_none_or(|parts| parts.first_gap(layout.span()).is_none())
    }

    /// The statistics of a view, without its digest, if they are at hand.
    fn known_stats(&self, layout: &Layout) -> Option<Stats> {
        let (_, stats) = self.latest.as_ref().filter(|(known, _)| same_elements(known, layout))?;
        Some(Stats { digest: 0, ..*stats })
    }

    /// Of its first part.
    pub fn label(&self) -> Option<NameId> {
        self.labels.first().map(|(_, label)| *label)
    }

    /// Of the part in which a view begins, or else of the one before or the first.
    pub fn label_of(&self, layout: &Layout) -> Option<NameId> {
        let start = layout.offset.wrapping_mul(layout.dtype.size_bytes() as u64);
        self.labels.get(self.labels.partition_point(|(part, _)| part.start <= start).saturating_sub(1)).map(|it| it.1)
    }

    fn name(&self, tensor: &mut Tensor) {
        (tensor.storage, tensor.writer) = (self.id, self.writer);
        (tensor.device, tensor.label) = (self.device, self.label_of(&tensor.layout));
    }
}

#[derive(Default)]
pub struct Storages {
    slots: PerStorage<Storage>,
    count: u64,
    last_finished: Option<EventId>,
}

impl Index<Handle> for Storages {
    type Output = Storage;

    fn index(&self, handle: Handle) -> &Storage {
        &self.slots[handle]
    }
}

impl Storages {
    pub fn live(&self) -> impl Iterator<Item = (Handle, &Storage)> {
        self.slots.iter().filter(|(_, storage)| storage.is_live)
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn bytes(&self, is_wanted: impl Fn(&Storage) -> bool) -> u64 {
        self.live().filter(|(_, it)| is_wanted(it)).fold(0, |sum, (_, it)| sum.saturating_add(it.bytes))
    }

    /// The last op of which a device gave statistics.
    pub fn last_finished(&self) -> Option<EventId> {
        self.last_finished
    }

    pub fn tensor(&self, view: Operand) -> Tensor {
        let (storage, mut tensor) = (view.storage, view.unplaced());
        self[storage].name(&mut tensor);
        tensor
    }

    /// The statistics of a view, without its digest. Measures only if no known figures serve.
    pub fn stats(&self, handle: Handle, layout: &Layout, memory: &mut Moment) -> Option<Stats> {
        self[handle].known_stats(layout).or_else(|| Some(Stats { digest: 0, ..memory.measure(handle, layout)? }))
    }

    /// The same, if it holds a non-finite value. Free for a storage that is known to be finite.
    pub fn non_finite_stats(&self, handle: Handle, layout: &Layout, memory: &mut Moment) -> Option<Stats> {
        let may_have = layout.dtype.is_float() && !self[handle].is_known_finite(layout);
        may_have.then(|| self.stats(handle, layout, memory))?.filter(|stats| !stats.is_finite())
    }

    fn remember_stats(&mut self, handle: Handle, layout: &Layout, memory: &mut Moment) -> Option<Stats> {
        if self[handle].known_stats(layout).is_none() {
            // A digest is of the view that was measured, which may have these elements in another order.
            let measured = memory.measured((handle, layout)).map_or(layout, |(measured, _)| measured);
            self.slots[handle].latest = Some((measured.clone(), memory.measure(handle, layout)?));
        }
        self[handle].known_stats(layout)
    }

    pub fn add(&mut self, handle: Handle, id: EventId, bytes: u64, device: Option<NameId>) {
        self.slots.set(handle, Storage { id, bytes, device, is_live: true, ..Storage::default() });
        self.count += 1;
    }

    pub fn free(&mut self, handle: Handle) {
        self.slots[handle].is_live = false;
        self.count -= 1;
    }

    pub fn resize(&mut self, handle: Handle, bytes: u64) {
        let storage = &mut self.slots[handle];
        let kept = std::mem::replace(&mut storage.bytes, bytes).min(bytes);
        if storage.measured_parts.is_none() {
            storage.measured_parts.insert(Intervals::default()).insert(0..kept);
        }
        (storage.latest, storage.fingerprint) = (None, Fingerprint::default());
    }

    pub fn label(&mut self, view: &Operand, role: Role, label: NameId) {
        let (storage, span) = (&mut self.slots[view.storage], view.layout.span());
        let is_apart =
            |part: &Range<u64>| part.start != span.start && (part.end <= span.start || span.end <= part.start);
        storage.labels.retain(|(part, _)| storage.role == Some(role) && is_apart(part));
        storage.labels.insert(storage.labels.partition_point(|(part, _)| part.start < span.start), (span, label));
        storage.role = Some(role);
    }

    pub fn share(&mut self, handle: Handle) {
        self.slots[handle].fingerprint.share();
    }

    pub fn set_in_flight(&mut self, handle: Handle, in_flight: bool) {
        self.slots[handle].fingerprint.set_in_flight(in_flight);
    }

    pub fn hand_out(&mut self, view: &Operand, route: Route, place: Option<NameId>, memory: &mut Moment) {
        self.slots[view.storage].handed_out_at = place;
        if matches!(route, Route::NumPy | Route::Pointer) {
            let bytes = memory.bytes(view.storage);
            self.slots[view.storage].fingerprint.hand_out(bytes, &view.layout, route == Route::NumPy);
        }
    }

    pub fn forget_contents(&mut self, handle: Handle) {
        self.slots[handle].measured_parts = Some(Intervals::default());
    }

    /// Call before a view is used.
    pub fn check(&mut self, handle: Handle, layout: &Layout, reads: bool, memory: &mut Moment) -> Option<Unseen> {
        let storage = &mut self.slots[handle];
        if storage.writer.is_none() {
            return Some(Unseen::Arrival(layout.clone()));
        }
        if !reads {
            return None;
        }
        // Fresh memory may already hold just what a foreign kernel then writes, left from its previous call.
        let is_blank =
            storage.fingerprint.take_handed_out() && storage.measured_parts.as_ref().is_some_and(Intervals::is_empty);
        let changed = storage.fingerprint.check(memory.bytes(handle), layout).or_else(|| {
            // Where memory is out of reach, a view that others may write is measured at each use.
            let ((measured, now), (known, before)) = memory.measured((handle, layout)).zip(storage.latest.as_ref())?;
            (measured == known && now?.digest != before.digest).then(|| layout.span())
        });
        is_blank.then_some(0..storage.bytes).or(changed).map(|span| Unseen::write(layout, span))
    }

    pub fn op_begins(&mut self, call: &mut Call, memory: &mut Moment) {
        let is_collective = call.op.collective.is_some();
        for (input, &handle) in call.op.inputs.iter_mut().zip(&call.input_storages) {
            self[handle].name(&mut input.tensor);
            self.slots[handle].handed_out_at.take_if(|_| input.access.reads());
            let layout = &input.tensor.layout;
            // Afterwards it is too late to see what an op was given, and only that tells a log of -1 from a bug.
            if input.access == Access::Update && call.facts.flow.hazard.is_some_and(Hazard::is_singularity) {
                self.remember_stats(handle, layout, memory);
            }
            // Only what went into a collective tells which rank put a bad value in.
            if input.access == Access::Update || (is_collective && input.access.reads()) {
                input.stats = self.non_finite_stats(handle, layout, memory);
            }
        }
    }

    /// Returns whether the op is worth the statistics of its inputs.
    pub fn measure_outputs(&self, call: &mut Call, memory: &mut Moment) -> bool {
        let mut is_eventful =
            call.op.error.is_some() || matches!(call.op.result, Some(Arg::Float(it)) if !it.is_finite());
        for (output, &(handle, produced)) in call.op.outputs.iter_mut().zip(&call.output_storages) {
            self[handle].name(&mut output.tensor);
            let is_new = output.tensor.writer.is_none();
            output.effect = match produced {
                Produced::Result | Produced::Written if is_new => Effect::New,
                Produced::Unwritten | Produced::Scratch if is_new || call.facts.is_observation => Effect::Unset,
                Produced::Written => Effect::Written,
                _ => Effect::Alias,
            };
            if matches!(output.effect, Effect::New | Effect::Written) {
                output.stats = memory.measure(handle, &output.tensor.layout);
                is_eventful |= output.stats.is_none_or(|stats| !stats.is_finite());
            }
        }
        is_eventful
    }

    /// Gives exact statistics to the inputs that the op left intact, and last known ones to those that it updated.
    /// Returns the places of those that hold more than the trace says, with the write if it is the storage's first.
    pub fn measure_inputs(&mut self, call: &mut Call, memory: &mut Moment) -> Vec<(usize, Option<Unseen>)> {
        let written = FxHashSet::from_iter(call.writes().map(|(_, handle)| handle));
        let (mut found, mut spoilt) = (Vec::new(), FxHashSet::default());
        for (at, (input, &handle)) in call.op.inputs.iter_mut().zip(&call.input_storages).enumerate() {
            if !input.access.reads() || input.stats.is_some() || self[handle].holds_marks {
                continue;
            }
            let (layout, storage) = (&input.tensor.layout, &mut self.slots[handle]);
            let (known, thought_finite, bytes) =
                (storage.known_stats(layout), storage.is_known_finite(layout), storage.bytes);
            if written.contains(&handle) {
                input.stats = known;
                continue;
            }
            // Old figures for a sound storage could hide a write that the samples missed.
            storage.latest.take_if(|_| thought_finite);
            input.stats = self.remember_stats(handle, layout, memory).or(known);
            if thought_finite && input.is_non_finite() {
                let span = if memory.is_unchanged(handle) { 0..bytes } else { layout.span() };
                found.push((at, spoilt.insert(handle).then(|| Unseen::write(layout, span))));
            }
        }
        found
    }

    /// Call once the other stages have seen what the op's storages held before it.
    pub fn op_ends(&mut self, call: &Call, id: EventId, memory: &mut Moment) {
        let is_computed = !call.facts.flow.moves && call.reads().any(|(input, _)| input.tensor.layout.dtype.is_float());
        let marked = call.facts.flow.marks.and_then(|at| call.output_storages.get(at)).map(|(handle, _)| *handle);
        for (output, handle, produced) in call.results() {
            let (layout, storage) = (&output.tensor.layout, &mut self.slots[handle]);
            (storage.holds_marks, storage.handed_out_at) = (marked == Some(handle), None);
            (storage.writer, storage.is_computed) = (Some(id), is_computed);
            storage.latest = output.stats.map(|stats| (layout.clone(), stats));
            if output.stats.is_none() {
                storage.measured_parts =
                    (produced != Produced::Scratch || layout.dtype.is_float()).then(Default::default);
            } else if storage.is_covered_by(layout) {
                (storage.measured_parts, storage.may_be_non_finite) = (None, false);
            } else if let Some(parts) = storage.measured_parts.as_mut().filter(|_| layout.is_dense()) {
                parts.insert(layout.span());
            }
            storage.may_be_non_finite |= output.is_non_finite();
            storage.fingerprint.written(memory.bytes(handle), layout);
            if storage.device.is_some() && output.stats.is_some() {
                self.last_finished = Some(id);
            }
        }
    }
}
