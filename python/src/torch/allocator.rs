//! The steps of PyTorch's caching allocator for CUDA, which it keeps in a ring until they are asked for.

use super::bridge::Bridge;
use gradtape_recorder::format::{AllocatorAction, AllocatorEvent, MemoryFault};
use gradtape_recorder::record::{OpNumber, Recording};
use pyo3::prelude::*;

/// Asking costs a walk over all blocks, so it is done seldom. The ring has room for many steps to an op.
const OPS_BETWEEN_DRAINS: u32 = 8192;

/// Mirrors `gradtape._torch._allocator.Step`.
#[derive(FromPyObject)]
struct Step(String, String, u64, u64, Option<u64>, u64, Option<u64>, Option<u64>);

#[derive(Default)]
pub(super) struct Allocator {
    /// Marks the steps that this thread causes from now on. Set once a device with such an allocator has been met.
    tag: Option<Py<PyAny>>,
    ops_to_drain: u32,
    is_lost: bool,
    /// A device's own allocator keeps any limit.
    keeps_limit: bool,
}

fn action_named(name: &str) -> AllocatorAction {
    match name {
        "alloc" => AllocatorAction::BlockAlloc,
        "free_requested" => AllocatorAction::BlockFreeRequested,
        "free_completed" => AllocatorAction::BlockFree,
        "segment_alloc" => AllocatorAction::SegmentAlloc,
        "segment_free" => AllocatorAction::SegmentFree,
        "segment_map" => AllocatorAction::SegmentMap,
        "segment_unmap" => AllocatorAction::SegmentUnmap,
        "oom" => AllocatorAction::Refused,
        _ => AllocatorAction::Other,
    }
}

impl Allocator {
    pub fn keeps_limit(&self) -> bool {
        self.keeps_limit
    }

    /// Its device has had a sticky error.
    pub fn give_up(&mut self) {
        self.is_lost = true;
    }

    /// Returns whether the device has such an allocator.
    pub fn watch(&mut self, device: &Bound<'_, PyAny>, bridge: &Bridge) -> PyResult<bool> {
        let tag = bridge.ask(device.py(), "watch_allocator", (device,))?;
        let is_watched = !tag.is_none();
        self.keeps_limit |= is_watched | bridge.ask(device.py(), "limit_memory", (device,))?.is_truthy()?;
        if is_watched {
            (self.tag, self.ops_to_drain) = (Some(tag.unbind()), 0);
        }
        Ok(is_watched)
    }

    /// Call just before an op runs.
    pub fn tag(&mut self, py: Python<'_>, bridge: &Bridge, recording: &mut Recording) -> PyResult<()> {
        let Some(tag) = &self.tag else { return Ok(()) };
        tag.bind(py).call1((recording.op_count().to_string(),))?;
        match self.ops_to_drain.checked_sub(1) {
            Some(left) => self.ops_to_drain = left,
            None => _ = self.drain(None, py, bridge, recording)?,
        }
        Ok(())
    }

    /// Records the steps so far. Returns whether one of them is the given refusal, which then gets its exact figures.
    pub fn drain(
        &mut self,
        refusal: Option<(Option<OpNumber>, &mut MemoryFault)>,
        py: Python<'_>,
        bridge: &Bridge,
        recording: &mut Recording,
    ) -> PyResult<bool> {
        if self.tag.is_none() || self.is_lost {
            return Ok(false);
        }
        self.ops_to_drain = OPS_BETWEEN_DRAINS;
        let tried = refusal.as_ref().and_then(|(_, fault)| {
            Some((recording.names().text(fault.device?)?, fault.requested_bytes, fault.free_bytes?))
        });
        let told: Vec<Step> = bridge.ask(py, "drain_allocator", (tried,))?.extract()?;
        let mut steps = Vec::with_capacity(told.len());
        for Step(action, device, address, bytes, requested_bytes, stream, tag, capacity_bytes) in told {
            let step = AllocatorEvent::new(action_named(&action), Some(recording.text(&device)), address, bytes);
            let op = tag.and_then(|count| recording.op_after(count));
            steps.push((AllocatorEvent { requested_bytes, capacity_bytes, stream, ..step }, op));
        }
        let found = refusal.and_then(|(op, fault)| {
            let is_it = |step: &AllocatorEvent| step.device == fault.device && step.capacity_bytes.is_some();
            let (step, its_op) = steps.iter_mut().rfind(|(step, _)| is_it(step))?;
            (*its_op, fault.requested_bytes) = (op, step.requested_bytes?);
            Some(())
        });
        recording.allocator_batch(steps);
        Ok(found.is_some())
    }
}
