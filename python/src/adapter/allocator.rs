//! The steps of PyTorch's caching allocator for CUDA, which it keeps in a ring until they are asked for.

use super::State;
use gradtape_recorder::format::{AllocatorAction, AllocatorEvent, MemoryFault};
use gradtape_recorder::record::OpNumber;
use pyo3::prelude::*;

/// Asking costs a walk over all blocks, so it is done seldom. The ring has room for many steps to an op.
const OPS_BETWEEN_DRAINS: u32 = 8192;

/// Mirrors `gradtape._allocator.Step`.
#[derive(FromPyObject)]
struct Step(String, String, u64, u64, Option<u64>, u64, Option<u64>, Option<u64>);

#[derive(Default)]
pub(super) struct Allocator {
    /// Marks the steps that this thread causes from now on. Set once a device with such an allocator has been met.
    tag: Option<Py<PyAny>>,
    ops_to_drain: u32,
}

impl Allocator {
    pub fn is_watched(&self) -> bool {
        self.tag.is_some()
    }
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

impl State {
    /// Returns whether the device's allocator is watched.
    pub fn watch_allocator(&mut self, device: &Bound<'_, PyAny>) -> PyResult<bool> {
        let tag = self.bridge.ask(device.py(), "watch_allocator", (device,))?;
        let is_watched = !tag.is_none();
        if is_watched {
            self.allocator = Allocator { tag: Some(tag.unbind()), ops_to_drain: 0 };
        }
        Ok(is_watched)
    }

    /// Call just before an op runs.
    pub fn tag_allocations(&mut self, py: Python<'_>) -> PyResult<()> {
        let Some(tag) = &self.allocator.tag else { return Ok(()) };
        tag.bind(py).call1((self.recording.op_count().to_string(),))?;
        match self.allocator.ops_to_drain.checked_sub(1) {
            Some(left) => self.allocator.ops_to_drain = left,
            None => _ = self.drain_allocator(py, None)?,
        }
        Ok(())
    }

    /// Records the steps so far. Returns whether one of them is the given refusal, which then gets its exact figures.
    pub fn drain_allocator(
        &mut self,
        py: Python<'_>,
        refusal: Option<(Option<OpNumber>, &mut MemoryFault)>,
    ) -> PyResult<bool> {
        if !self.allocator.is_watched() || self.memory.has_lost_device {
            return Ok(false);
        }
        self.allocator.ops_to_drain = OPS_BETWEEN_DRAINS;
        let tried = refusal.as_ref().and_then(|(_, fault)| {
            Some((self.recording.names().text(fault.device?)?, fault.requested_bytes, fault.free_bytes?))
        });
        let told: Vec<Step> = self.bridge.ask(py, "drain_allocator", (tried,))?.extract()?;
        let mut steps = Vec::with_capacity(told.len());
        for Step(action, device, address, bytes, requested_bytes, stream, tag, capacity_bytes) in told {
            let step = AllocatorEvent::new(action_named(&action), Some(self.recording.text(&device)), address, bytes);
            let op = tag.and_then(|count| self.recording.op_after(count));
            steps.push((AllocatorEvent { requested_bytes, capacity_bytes, stream, ..step }, op));
        }
        let found = refusal.and_then(|(op, fault)| {
            let is_it = |step: &AllocatorEvent| step.device == fault.device && step.capacity_bytes.is_some();
            let (step, its_op) = steps.iter_mut().rfind(|(step, _)| is_it(step))?;
            (*its_op, fault.requested_bytes) = (op, step.requested_bytes?);
            Some(())
        });
        self.recording.allocator_batch(steps);
        Ok(found.is_some())
    }
}
