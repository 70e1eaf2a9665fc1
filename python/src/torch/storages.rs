//! PyTorch's storages. Only weak references are kept, since holding one would change what the program frees.

use super::address;
use super::bridge::Bridge;
use gradtape_kernels::Workers;
use gradtape_recorder::format::NameId;
use gradtape_recorder::record::{Handle, Recording};
use pyo3::prelude::*;
use pyo3::types::{PyWeakrefMethods, PyWeakrefReference};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

/// The callback of every storage's weak reference. It can fire at any moment, so it only makes a note.
#[pyclass(frozen)]
#[derive(Default)]
struct Freed {
    references: Mutex<Vec<usize>>,
    /// Spares each tensor the lock. Python's own lock orders it.
    has_any: AtomicBool,
}

#[pymethods]
impl Freed {
    fn __call__(&self, reference: &Bound<'_, PyAny>) {
        self.references.lock().unwrap_or_else(PoisonError::into_inner).push(address(reference));
        self.has_any.store(true, Ordering::Relaxed);
    }
}

/// Any but main memory.
#[derive(Clone, Copy)]
pub(super) struct Device {
    pub name: NameId,
    /// Its place among NVIDIA's devices that have been met, if it is one.
    pub cuda: Option<usize>,
    /// Its allocator's blocks are recorded.
    pub has_blocks: bool,
}

struct Slot {
    reference: Py<PyWeakrefReference>,
    object: usize,
    device: Option<Device>,
    /// The address that the recording was last told.
    block: u64,
    /// Good only in the generation that it is from, since `resize_` and `share_memory_` move a storage.
    addresses: Range<u64>,
    generation: u64,
}

pub(super) struct Storages {
    workers: Arc<dyn Workers + Send>,
    freed: Py<Freed>,
    by_object: FxHashMap<usize, Handle>,
    by_reference: FxHashMap<usize, Handle>,
    slots: Vec<Option<Slot>>,
    /// Counts the times that a thread has let go of the recording.
    generation: u64,
    /// Keeps alive every storage whose addresses are of this generation.
    pinned: Vec<Py<PyAny>>,
}

pub(super) fn addresses_of(storage: &Bound<'_, PyAny>, bridge: &Bridge) -> PyResult<Range<u64>> {
    let start: u64 = bridge.storage_data_ptr.of(storage)?.extract()?;
    Ok(start..start.saturating_add(bridge.storage_nbytes.of(storage)?.extract()?))
}

impl Storages {
    pub fn new(py: Python<'_>, workers: Arc<dyn Workers + Send>) -> PyResult<Storages> {
        let (by_object, by_reference, slots, pinned) = Default::default();
        Ok(Storages {
            workers,
            freed: Py::new(py, Freed::default())?,
            by_object,
            by_reference,
            slots,
            generation: 1,
            pinned,
        })
    }

    /// The threads that measure main memory.
    pub fn workers(&self) -> &dyn Workers {
        &*self.workers
    }

    /// Call before the program runs on.
    pub fn unpin(&mut self, py: Python<'_>) {
        self.generation += 1;
        self.pinned.drain(..).for_each(|storage| storage.drop_ref(py));
    }

    pub fn record_frees(&mut self, py: Python<'_>, recording: &mut Recording) {
        let Freed { references, has_any } = self.freed.get();
        if !has_any.load(Ordering::Relaxed) {
            return;
        }
        has_any.store(false, Ordering::Relaxed);
        for reference in references.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            if let Some(handle) = self.by_reference.remove(&reference)
                && let Some(slot) = self.slots[handle.index()].take()
            {
                self.by_object.remove(&slot.object);
                slot.reference.drop_ref(py);
                recording.free_storage(handle);
            }
        }
    }

    fn slot(&self, handle: Handle) -> Option<&Slot> {
        self.slots.get(handle.index())?.as_ref()
    }

    /// `None` unless the recording has met this storage.
    pub fn handle(&mut self, storage: &Bound<'_, PyAny>, recording: &mut Recording) -> Option<Handle> {
        // A new storage may have the address of one that has only just been freed.
        self.record_frees(storage.py(), recording);
        self.by_object.get(&address(storage)).copied()
    }

    /// At its last use.
    pub fn bytes(&self, handle: Handle) -> u64 {
        self.slot(handle).map_or(0, |slot| slot.addresses.end - slot.addresses.start)
    }

    pub fn device(&self, handle: Handle) -> Option<Device> {
        self.slot(handle)?.device
    }

    pub fn object<'py>(&self, py: Python<'py>, handle: Handle) -> Option<Bound<'py, PyAny>> {
        self.slot(handle)?.reference.bind(py).upgrade()
    }

    pub fn add(
        &mut self,
        storage: &Bound<'_, PyAny>,
        bytes: u64,
        device: Option<Device>,
        recording: &mut Recording,
    ) -> PyResult<Handle> {
        let (object, reference) = (address(storage), PyWeakrefReference::new_with(storage, &self.freed)?);
        let handle = recording.new_storage(bytes, device.map(|device| device.name));
        self.by_object.insert(object, handle);
        self.by_reference.insert(address(&reference), handle);
        self.slots.resize_with(self.slots.len().max(handle.index() + 1), || None);
        let reference = reference.unbind();
        self.slots[handle.index()] = Some(Slot { reference, object, device, block: 0, addresses: 0..0, generation: 0 });
        Ok(handle)
    }

    /// Call at each use.
    pub fn pin(&mut self, handle: Handle, storage: Bound<'_, PyAny>, addresses: Range<u64>, recording: &mut Recording) {
        recording.storage_size_is(handle, addresses.end - addresses.start);
        if let Some(slot) = &mut self.slots[handle.index()] {
            if slot.device.is_some_and(|device| device.has_blocks) && slot.block != addresses.start {
                slot.block = addresses.start;
                recording.storage_is_at(handle, addresses.start);
            }
            (slot.addresses, slot.generation) = (addresses, self.generation);
        }
        self.pinned.push(storage.unbind());
    }

    /// Where a storage is now. It stays there until [`Storages::unpin`].
    pub fn addresses(&mut self, handle: Handle, py: Python<'_>, bridge: &Bridge) -> Option<Range<u64>> {
        let slot = self.slots.get_mut(handle.index())?.as_mut()?;
        if slot.generation != self.generation {
            let storage = slot.reference.bind(py).upgrade()?;
            (slot.addresses, slot.generation) = (addresses_of(&storage, bridge).ok()?, self.generation);
            self.pinned.push(storage.unbind());
        }
        Some(slot.addresses.clone())
    }
}
