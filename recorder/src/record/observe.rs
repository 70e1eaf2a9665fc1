//! What happens to tensors outside ops: they arrive, change unseen, and leave.

use super::taint::Class;
use super::{Call, Handle, Host, Ledger, Operand, Produced};
use crate::format::{Access, Arg, Effect, EventId, HarmKind, NameId, OpDef};
use crate::semantics::holds_garbage;
use gradtape_kernels::Layout;
use std::ops::Range;

/// Measuring more than this would read all of a memory-mapped data set.
const LARGEST_OBSERVED_BYTES: u64 = 256 << 20;

/// A way for values to leave the framework that is no op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Another library now shares the memory.
    NumPy,
    List,
    Print,
    /// Its address was taken, probably for one call of a foreign kernel.
    Pointer,
    /// They are being written to a file.
    Save,
}

impl Route {
    pub const ALL: [Route; 5] = [Route::NumPy, Route::List, Route::Print, Route::Pointer, Route::Save];

    pub fn name(self) -> &'static str {
        match self {
            Route::NumPy => "numpy",
            Route::List => "tolist",
            Route::Print => "print",
            Route::Pointer => "data_ptr",
            Route::Save => "save",
        }
    }
}

impl Ledger {
    /// Says that something outside the framework owns this storage's memory, and may write to it at any time.
    pub fn storage_is_shared(&mut self, handle: Handle) {
        self.storages[handle].fingerprint.share();
    }

    pub(super) fn set_in_flight(&mut self, handle: Handle, in_flight: bool) {
        self.storages[handle].fingerprint.set_in_flight(in_flight);
    }

    /// Makes the trace account for what a view holds, before an op at `place` uses it.
    pub(super) fn catch_up(
        &mut self,
        place: NameId,
        handle: Handle,
        layout: &Layout,
        reads: bool,
        host: &mut dyn Host,
    ) {
        let storage = &mut self.storages[handle];
        if storage.writer.is_none() {
            self.observe(place, OpDef::ARRIVAL, handle, layout.clone(), host);
            return;
        }
        if !reads {
            return;
        }
        // Fresh memory may already hold just what a foreign kernel then writes, left from its previous call.
        let is_blank =
            storage.fingerprint.take_handed_out() && storage.measured_parts.as_ref().is_some_and(|it| it.is_empty());
        let changed = storage.fingerprint.check(host.bytes(handle), layout);
        if let Some(span) = is_blank.then_some(0..storage.bytes).or(changed) {
            self.observe_unseen_write(place, handle, layout, span, host);
        }
    }

    /// `span` is the bytes that may have been written.
    pub(super) fn observe_unseen_write(
        &mut self,
        place: NameId,
        handle: Handle,
        seen: &Layout,
        span: Range<u64>,
        host: &mut dyn Host,
    ) {
        let size = seen.dtype.size_bytes() as u64;
        let flat =
            Layout { offset: span.start / size, ..Layout::contiguous(seen.dtype, &[(span.end - span.start) / size]) };
        let layout = if seen.span() == span && seen.is_dense() { seen.clone() } else { flat };
        self.lose_held(handle);
        self.observe(place, OpDef::OPAQUE, handle, layout, host);
    }

    fn observe(&mut self, place: NameId, name: &str, handle: Handle, layout: Layout, host: &mut dyn Host) -> EventId {
        let span = layout.span();
        let produced =
            if span.end - span.start > LARGEST_OBSERVED_BYTES { Produced::Unwritten } else { Produced::Written };
        let mut call = Call::default();
        call.begin(self.observation_site(place, name));
        call.add_output(Operand::plain(handle, layout), produced, None);
        self.name_outputs(&mut call);
        if produced == Produced::Unwritten {
            call.op.outputs[0].effect = Effect::Unset;
        }
        self.storages[handle].measured_parts = Some(Default::default());
        let id = self.after(&mut call, host);
        self.contents_came_from_outside(handle);
        id
    }

    /// Records a new tensor that no op made. Otherwise it is noticed at its first use, and has that line.
    pub fn arrival(&mut self, place: NameId, operand: Operand, host: &mut dyn Host) -> EventId {
        self.observe(place, OpDef::ARRIVAL, operand.storage, operand.layout, host)
    }

    /// Notes that a storage's values are leaving. Returns whether [`Ledger::exit`] could have anything to record.
    pub fn hand_out(&mut self, view: &Operand, route: Route, host: &mut dyn Host) -> bool {
        let handle = view.storage;
        if matches!(route, Route::NumPy | Route::Pointer) {
            self.storages[handle].fingerprint.hand_out(host.bytes(handle), &view.layout, route == Route::NumPy);
        }
        self.is_worth_following(handle)
    }

    fn is_worth_following(&self, handle: Handle) -> bool {
        self.storages[handle].taint.is_some_and(|taint| taint.class > Class::Deliberate)
    }

    /// Records non-finite values leaving at `place`, so that their return can be linked to them.
    pub fn exit(&mut self, place: NameId, operand: Operand, route: Route, host: &mut dyn Host) {
        let handle = operand.storage;
        if !self.is_worth_following(handle) {
            return;
        }
        let (Some(stats), Some(taint)) =
            (self.non_finite_stats(handle, &operand.layout, host), self.storages[handle].taint)
        else {
            return;
        };
        // A 0/0 among metrics is routine, as is -Inf among logits. One bad number, or a model's NaN, is not.
        let kind = match route {
            Route::Pointer => None,
            Route::Save => holds_garbage(&stats).then_some(HarmKind::Saved),
            _ => (operand.layout.numel() == 1 || (taint.in_model && holds_garbage(&stats))).then_some(HarmKind::Result),
        };
        let mut call = Call::default();
        call.begin(self.observation_site(place, OpDef::EXIT));
        call.op.args.extend([Arg::Text(self.text(route.name())), Arg::Tensor]);
        call.add_input(operand, Access::Read, None);
        self.name_inputs(&mut call);
        call.op.inputs[0].stats = Some(stats);
        let id = self.after(&mut call, host);
        let value = &call.op.inputs[0].tensor;
        if kind.is_some_and(|kind| self.harm(kind, id, call.op.site, handle, value, host) && kind == HarmKind::Result) {
            self.program_looked(id, taint, value);
        }
    }
}
