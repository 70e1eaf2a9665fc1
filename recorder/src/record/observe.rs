//! What happens to tensors outside ops: they arrive, change unseen, and leave.
//!
//! Digesting every input of every op would double the cost of recording. So a storage is checked against a few
//! samples at each read, in full where others are known to hold its address, and in full whenever an op goes
//! non-finite on inputs that were thought sound.

use super::taint::Class;
use super::{Call, Handle, Host, Ledger, Operand, Produced};
use crate::format::{Access, Arg, Effect, EventId, HarmKind, NameId, OpDef};
use crate::semantics::holds_garbage;
use gradtape_kernels::Layout;
use xxhash_rust::xxh3::xxh3_64;

const SAMPLES: usize = 16;
const SAMPLE_BYTES: usize = 64;
const ALWAYS_WHOLE_BYTES: usize = 2 << 10;
const SHARED_WHOLE_BYTES: usize = 1 << 20;
const HANDED_OUT_WHOLE_BYTES: usize = 64 << 20;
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

#[derive(Default)]
pub(super) struct Fingerprint {
    /// `None` where the memory cannot be read cheaply.
    hash: Option<u64>,
    shared: bool,
    /// Since the last read.
    handed_out: bool,
    /// A collective may be writing to it.
    in_flight: bool,
}

impl Fingerprint {
    fn of(&self, bytes: &[u8]) -> u64 {
        let whole = match (self.handed_out, self.shared) {
            (true, _) => HANDED_OUT_WHOLE_BYTES,
            (_, true) => SHARED_WHOLE_BYTES,
            _ => ALWAYS_WHOLE_BYTES,
        };
        if bytes.len() <= whole {
            return xxh3_64(bytes);
        }
        let mut samples = [[0; SAMPLE_BYTES]; SAMPLES];
        for (index, sample) in samples.iter_mut().enumerate() {
            sample.copy_from_slice(&bytes[(bytes.len() - SAMPLE_BYTES) * index / (SAMPLES - 1)..][..SAMPLE_BYTES]);
        }
        xxh3_64(samples.as_flattened())
    }
}

impl Ledger {
    /// Says that something outside the framework owns this storage's memory, and may write to it at any time.
    pub fn storage_is_shared(&mut self, handle: Handle) {
        let fingerprint = &mut self.storages[handle].fingerprint;
        (fingerprint.shared, fingerprint.hash) = (true, None);
    }

    pub(super) fn set_in_flight(&mut self, handle: Handle, in_flight: bool) {
        let fingerprint = &mut self.storages[handle].fingerprint;
        (fingerprint.in_flight, fingerprint.hash) = (in_flight, None);
    }

    pub(super) fn take_fingerprint(&mut self, handle: Handle, host: &mut dyn Host) {
        let fingerprint = &mut self.storages[handle].fingerprint;
        fingerprint.hash = host.bytes(handle).filter(|_| !fingerprint.in_flight).map(|bytes| fingerprint.of(bytes));
    }

    fn changed_unseen(&self, handle: Handle, host: &mut dyn Host) -> bool {
        let fingerprint = &self.storages[handle].fingerprint;
        fingerprint.hash.is_some_and(|hash| host.bytes(handle).is_some_and(|bytes| fingerprint.of(bytes) != hash))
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
        let storage = &self.storages[handle];
        if storage.writer.is_none() {
            self.observe(place, OpDef::ARRIVAL, handle, layout.clone(), host);
            return;
        }
        if !reads {
            return;
        }
        let handed_out = storage.fingerprint.handed_out;
        // Fresh memory may already hold just what a foreign kernel then writes, left from its previous call.
        let handed_out_blank = handed_out && storage.measured_parts.as_ref().is_some_and(|parts| parts.is_empty());
        if handed_out_blank || self.changed_unseen(handle, host) {
            self.observe_unseen_write(place, handle, layout, host);
        }
        if handed_out {
            self.storages[handle].fingerprint.handed_out = false;
            self.take_fingerprint(handle, host);
        }
    }

    pub(super) fn observe_unseen_write(&mut self, place: NameId, handle: Handle, seen: &Layout, host: &mut dyn Host) {
        let storage = &self.storages[handle];
        let whole = Layout::contiguous(seen.dtype, &[storage.bytes / seen.dtype.size_bytes() as u64]);
        let layout = if storage.is_covered_by(seen) { seen.clone() } else { whole };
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
    pub fn hand_out(&mut self, handle: Handle, route: Route, host: &mut dyn Host) -> bool {
        // A change that is already there must still show at the next read.
        if matches!(route, Route::NumPy | Route::Pointer)
            && !self.storages[handle].fingerprint.handed_out
            && !self.changed_unseen(handle, host)
        {
            let fingerprint = &mut self.storages[handle].fingerprint;
            fingerprint.handed_out = true;
            fingerprint.shared |= route == Route::NumPy;
            self.take_fingerprint(handle, host);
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
