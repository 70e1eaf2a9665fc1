//! Running out of memory: under a limit of ours, or in earnest.

use super::State;
use super::arguments::for_each_item;
use super::memory::extent;
use gradtape_kernels::Layout;
use gradtape_recorder::format::{
    AllocatorAction, AllocatorEvent, EventId, MemoryFault, NameId, Raised, Summary, Tensor,
};
use gradtape_recorder::record::OpNumber;
use pyo3::prelude::*;
use smallvec::SmallVec;

/// A search for the largest batch may fail many times, and looking for variables is slow.
const MOST_SEARCHES_AT_REFUSALS: u32 = 16;
const LEAST_NOTABLE_GROWTH: u64 = 256 << 10;

/// Mirrors `gradtape._memory.Refusal`.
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
    pub limit: Option<u64>,
    /// The latest refusal of an op, which may yet end the program.
    latest: Option<(EventId, Box<MemoryFault>)>,
    count: u32,
    steps: u64,
    /// What was alive when the program's variables were last looked at.
    searched_at_bytes: u64,
}

impl Shortages {
    pub fn under(limit: Option<u64>) -> Shortages {
        Shortages { limit, ..Shortages::default() }
    }

    /// Whether the latest refusal is this op's, and so is in the trace as caught.
    pub fn is_of(&self, op: Option<EventId>) -> bool {
        self.latest.as_ref().is_some_and(|(refused, _)| Some(*refused) == op)
    }
}

/// The new memory in an op's result.
#[derive(Default)]
struct Request {
    storages: SmallVec<[usize; 4]>,
    bytes: u64,
    largest: Option<(u64, Layout, bool)>,
}

impl State {
    fn add_to_request(&mut self, request: &mut Request, result: &Bound<'_, PyAny>) -> PyResult<()> {
        if !self.is_tensor(result) {
            return for_each_item(result, |_, item| self.add_to_request(request, &item)).map(drop);
        }
        let Some((found, storage)) = self.look_at(result)? else {
            let parts = self.sparse_parts(result)?.map(|(.., parts)| parts).unwrap_or_default();
            return parts.iter().try_for_each(|part| self.add_to_request(request, part));
        };
        let (_, bytes) = extent(&self.bridge, &storage)?;
        let fresh = bytes.saturating_sub(self.memory.known_bytes(&storage).unwrap_or(0));
        if fresh > 0 && (found.on_cpu || found.is_meta) && !request.storages.contains(&super::address(&storage)) {
            request.storages.push(super::address(&storage));
            request.bytes = request.bytes.saturating_add(fresh);
            if request.largest.as_ref().is_none_or(|(most, ..)| *most < fresh) {
                request.largest = Some((fresh, Layout::contiguous(found.dtype, &found.shape), found.is_meta));
            }
        }
        Ok(())
    }

    /// Takes back a result that would pass the limit, and puts PyTorch's own kind of error in its place.
    pub fn enforce_limit(
        &mut self,
        py: Python<'_>,
        site: NameId,
        result: &mut PyResult<Bound<'_, PyAny>>,
    ) -> PyResult<Option<MemoryFault>> {
        let Some(limit) = self.shortages.limit.filter(|_| !self.allocator.is_watched()) else { return Ok(None) };
        let mut request = Request::default();
        match result {
            Ok(result) => self.add_to_request(&mut request, result)?,
            Err(error) => {
                let refusal = self.refusal_in(py, &error.value(py).str()?.to_string_lossy())?;
                request.bytes = refusal.filter(|it| it.device.is_none()).map_or(0, |refusal| refusal.requested_bytes);
            }
        }
        let is_meta = request.largest.as_ref().is_some_and(|(.., is_meta)| *is_meta);
        let device = is_meta.then(|| self.recording.text("meta"));
        let live = self.recording.live_bytes(device);
        // Unrecorded, autograd may add two gradients in place. If their sum stays, the next op finds it.
        if request.bytes == 0 || live.saturating_add(request.bytes) <= limit || self.recording.joins_gradients(site) {
            return Ok(None);
        }
        *result = Err(PyErr::from_value(self.bridge.ask(py, "limit_error", (request.bytes, live, limit))?));
        Ok(Some(MemoryFault {
            device,
            requested_bytes: request.bytes,
            capacity_bytes: Some(limit),
            wanted: request.largest.map(|(_, layout, _)| Tensor::unplaced(layout)),
            ..MemoryFault::default()
        }))
    }

    /// What an error's message says of a refusal, if it is one.
    pub fn refusal_in(&mut self, py: Python<'_>, message: &str) -> PyResult<Option<MemoryFault>> {
        if !message.contains("to allocate") {
            return Ok(None);
        }
        let refusal: Option<Refusal> = self.bridge.ask(py, "refusal_in", (message,))?.extract()?;
        Ok(refusal.map(|refusal| MemoryFault {
            device: refusal.device.map(|name| self.recording.text(&name)),
            requested_bytes: refusal.requested,
            capacity_bytes: refusal.capacity,
            free_bytes: refusal.free,
            outside_bytes: refusal.outside,
            wanted: None,
        }))
    }

    /// Writes the refusal among the events, and gives the fault with the allocator's own figures.
    fn refuse(&mut self, py: Python<'_>, op: Option<OpNumber>, mut fault: MemoryFault) -> PyResult<Box<MemoryFault>> {
        if !self.drain_allocator(py, Some((op, &mut fault)))? {
            let refused = AllocatorEvent::new(AllocatorAction::Refused, fault.device, 0, fault.requested_bytes);
            let (requested_bytes, capacity_bytes) = (Some(fault.requested_bytes), fault.capacity_bytes);
            self.recording.allocator_event(AllocatorEvent { requested_bytes, capacity_bytes, ..refused }, op, None);
        }
        self.shortages.count = self.shortages.count.saturating_add(1);
        if self.shortages.count <= MOST_SEARCHES_AT_REFUSALS {
            self.look_for_variables(py)?;
        }
        self.recording.catch_up(&mut self.memory.host(py, &self.bridge));
        Ok(Box::new(fault))
    }

    /// An op has been refused memory. That counts as caught until it is seen to end the program.
    pub fn op_ran_out(&mut self, py: Python<'_>, op: OpNumber, message: String, fault: MemoryFault) -> PyResult<()> {
        let fault = self.refuse(py, Some(op), fault)?;
        let (before, op, class) = (self.recording.next_event(), self.recording.event_of(op), "OutOfMemoryError".into());
        self.shortages.latest = op.map(|op| (op, fault.clone()));
        let raised = Raised { before, class, message, op, caught: true, memory: Some(fault), ..Raised::default() };
        self.recording.summarise(Summary::Error(raised));
        self.recording.flush();
        Ok(())
    }

    /// The refusal behind an error that ends the program, if there is one.
    pub fn fatal_fault(&mut self, py: Python<'_>, raised: &Raised) -> PyResult<Option<Box<MemoryFault>>> {
        match self.shortages.latest.take().filter(|(op, _)| raised.op == Some(*op)) {
            Some((_, fault)) => Ok(Some(fault)),
            None => self.refusal_in(py, &raised.message)?.map(|fault| self.refuse(py, None, fault)).transpose(),
        }
    }

    fn look_for_variables(&mut self, py: Python<'_>) -> PyResult<()> {
        self.shortages.searched_at_bytes = self.recording.all_live_bytes();
        let variables: Vec<(String, u64, Vec<Bound<'_, PyAny>>)> = self.bridge.ask(py, "variables", ())?.extract()?;
        for (name, count, tensors) in variables {
            let mut sample = Vec::new();
            for tensor in &tensors {
                // Meeting a new storage here would change what is counted.
                if self.look_at(tensor)?.is_some_and(|(_, storage)| self.memory.known_bytes(&storage).is_some()) {
                    sample.extend(self.operand(tensor)?);
                }
            }
            if !sample.is_empty() {
                self.recording.variable(name, count, sample);
            }
        }
        Ok(())
    }

    /// The variables must be known before the run ends or is killed, and only if its memory grows.
    pub fn look_for_variables_if_grown(&mut self, py: Python<'_>) -> PyResult<()> {
        let known = self.shortages.searched_at_bytes;
        if self.recording.all_live_bytes() > known.saturating_add(LEAST_NOTABLE_GROWTH.max(known / 100)) {
            self.look_for_variables(py)?;
        }
        Ok(())
    }

    /// Looks at steps 4, 8, 16 and so on. The first two make the optimizer's state.
    pub fn watch_growth(&mut self, py: Python<'_>) -> PyResult<()> {
        self.shortages.steps += 1;
        match self.shortages.steps {
            ..=2 => self.shortages.searched_at_bytes = self.recording.all_live_bytes(),
            steps if steps.is_power_of_two() => self.look_for_variables_if_grown(py)?,
            _ => {}
        }
        Ok(())
    }
}
