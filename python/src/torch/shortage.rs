//! Running out of memory: under a limit of ours, or in earnest.

use super::address;
use super::arguments::for_each_item;
use super::context::Context;
use super::storages::addresses_of;
use super::tensors::{Tensors, sparse_parts};
use gradtape_kernels::Layout;
use gradtape_recorder::format::{AllocatorAction, AllocatorEvent, MemoryFault, NameId, Tensor};
use gradtape_recorder::record::OpNumber;
use pyo3::prelude::*;
use smallvec::SmallVec;

/// A search for the largest batch may fail many times, and looking for variables is slow.
const MOST_SEARCHES_AT_REFUSALS: u32 = 16;
const LEAST_NOTABLE_GROWTH: u64 = 256 << 10;

/// Mirrors `gradtape._torch._memory.Refusal`.
#[derive(FromPyObject)]
struct Refusal {
    device: Option<String>,
    requested: u64,
    capacity: Option<u64>,
    free: Option<u64>,
    outside: Option<u64>,
}

#[derive(Default)]
pub(super) struct Shortages {
    /// Of live storages, on each device that has no allocator of its own to keep it.
    limit: Option<u64>,
    count: u32,
    steps: u64,
    /// What was alive when the program's variables were last looked at.
    searched_at_bytes: u64,
}

/// The new memory in an op's result.
#[derive(Default)]
struct Request {
    storages: SmallVec<[usize; 4]>,
    bytes: u64,
    largest: Option<(u64, Layout, bool)>,
}

impl Request {
    fn add<'py>(
        &mut self,
        result: &Bound<'py, PyAny>,
        tensors: &mut Tensors,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<()> {
        if !cx.bridge.is_tensor(result) {
            return for_each_item(result, |_, item| self.add(&item, tensors, cx)).map(drop);
        }
        let Some((found, storage)) = tensors.look_at(result, cx)? else {
            let parts = sparse_parts(result, cx)?.map(|(.., parts)| parts).unwrap_or_default();
            return parts.iter().try_for_each(|part| self.add(part, tensors, cx));
        };
        let addresses = addresses_of(&storage, cx.bridge)?;
        let known = cx.storages.handle(&storage, cx.recording).map_or(0, |handle| cx.storages.bytes(handle));
        let fresh = (addresses.end - addresses.start).saturating_sub(known);
        if fresh > 0 && (found.on_cpu || found.is_meta) && !self.storages.contains(&address(&storage)) {
            self.storages.push(address(&storage));
            self.bytes = self.bytes.saturating_add(fresh);
            if self.largest.as_ref().is_none_or(|(most, ..)| *most < fresh) {
                self.largest = Some((fresh, Layout::contiguous(found.dtype, &found.shape), found.is_meta));
            }
        }
        Ok(())
    }
}

/// What an error's message says of a refusal, if it is one.
pub(super) fn refusal_in(message: &str, cx: &mut Context) -> PyResult<Option<MemoryFault>> {
    if !message.contains("to allocate") && !message.contains("out of memory") {
        return Ok(None);
    }
    let refusal: Option<Refusal> = cx.ask("refusal_in", (message,))?.extract()?;
    Ok(refusal.map(|refusal| MemoryFault {
        device: refusal.device.map(|name| cx.recording.text(&name)),
        requested_bytes: refusal.requested,
        capacity_bytes: refusal.capacity,
        free_bytes: refusal.free,
        outside_bytes: refusal.outside,
        wanted: None,
    }))
}

impl Shortages {
    pub fn under(limit: Option<u64>) -> Shortages {
        Shortages { limit, ..Shortages::default() }
    }

    pub fn enforce_limit<'py>(
        &self,
        site: NameId,
        result: &mut PyResult<Bound<'py, PyAny>>,
        tensors: &mut Tensors,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<Option<MemoryFault>> {
        let Some(limit) = self.limit.filter(|_| !cx.devices.allocator().keeps_limit()) else { return Ok(None) };
        let mut request = Request::default();
        match result {
            Ok(result) => request.add(result, tensors, cx)?,
            Err(error) => {
                let refusal = refusal_in(&error.value(cx.py).str()?.to_string_lossy(), cx)?;
                request.bytes = refusal.filter(|it| it.device.is_none()).map_or(0, |refusal| refusal.requested_bytes);
            }
        }
        let is_meta = request.largest.as_ref().is_some_and(|(.., is_meta)| *is_meta);
        let device = is_meta.then(|| cx.recording.text("meta"));
        let live = cx.recording.live_bytes(|other| other == device);
        // Unrecorded, autograd may add two gradients in place. If their sum stays, the next op finds it.
        if request.bytes == 0 || live.saturating_add(request.bytes) <= limit || cx.recording.joins_gradients(site) {
            return Ok(None);
        }
        *result = Err(PyErr::from_value(cx.ask("limit_error", (request.bytes, live, limit))?));
        Ok(Some(MemoryFault {
            device,
            requested_bytes: request.bytes,
            capacity_bytes: Some(limit),
            wanted: request.largest.map(|(_, layout, _)| Tensor::unplaced(layout)),
            ..MemoryFault::default()
        }))
    }

    /// Writes the refusal among the events, and gives the fault with the allocator's own figures.
    pub fn refuse(
        &mut self,
        op: Option<OpNumber>,
        mut fault: MemoryFault,
        tensors: &mut Tensors,
        cx: &mut Context,
    ) -> PyResult<Box<MemoryFault>> {
        if !cx.devices.allocator().drain(Some((op, &mut fault)), cx.py, cx.bridge, cx.recording)? {
            let refused = AllocatorEvent::new(AllocatorAction::Refused, fault.device, 0, fault.requested_bytes);
            let (requested_bytes, capacity_bytes) = (Some(fault.requested_bytes), fault.capacity_bytes);
            cx.recording.allocator_event(AllocatorEvent { requested_bytes, capacity_bytes, ..refused }, op, None);
        }
        self.count = self.count.saturating_add(1);
        if self.count <= MOST_SEARCHES_AT_REFUSALS {
            self.look_for_variables(tensors, cx)?;
        }
        cx.catch_up();
        Ok(Box::new(fault))
    }

    fn look_for_variables(&mut self, tensors: &mut Tensors, cx: &mut Context) -> PyResult<()> {
        self.searched_at_bytes = cx.recording.live_bytes(|_| true);
        let variables: Vec<(String, u64, Vec<Bound<'_, PyAny>>)> = cx.ask("variables", ())?.extract()?;
        for (name, count, some) in variables {
            let mut sample = Vec::new();
            for tensor in &some {
                // Meeting a new storage here would change what is counted.
                if tensors.look_at(tensor, cx)?.is_some_and(|(_, it)| cx.storages.handle(&it, cx.recording).is_some()) {
                    sample.extend(tensors.operand(tensor, cx)?);
                }
            }
            if !sample.is_empty() {
                cx.recording.variable(name, count, sample);
            }
        }
        Ok(())
    }

    /// The variables must be known before the run ends or is killed, and only if its memory grows.
    pub fn look_for_variables_if_grown(&mut self, tensors: &mut Tensors, cx: &mut Context) -> PyResult<()> {
        let known = self.searched_at_bytes;
        if cx.recording.live_bytes(|_| true) > known.saturating_add(LEAST_NOTABLE_GROWTH.max(known / 100)) {
            self.look_for_variables(tensors, cx)?;
        }
        Ok(())
    }

    /// Looks at steps 4, 8, 16 and so on. The first two make the optimizer's state.
    pub fn watch_growth(&mut self, tensors: &mut Tensors, cx: &mut Context) -> PyResult<()> {
        self.steps += 1;
        match self.steps {
            ..=2 => self.searched_at_bytes = cx.recording.live_bytes(|_| true),
            steps if steps.is_power_of_two() => self.look_for_variables_if_grown(tensors, cx)?,
            _ => {}
        }
        Ok(())
    }
}
