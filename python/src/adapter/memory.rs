//! PyTorch's storages. Only weak references are kept, since holding one would change what the program frees.

use super::bridge::Bridge;
use super::dlpack::Described;
use super::host::TorchHost;
use super::probes::Probes;
use super::{State, address};
use gradtape_kernels::{DType, Layout, Workers};
use gradtape_recorder::format::{NameId, Role};
use gradtape_recorder::record::{Handle, Operand, Recording};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyType, PyWeakrefMethods, PyWeakrefReference};
use rustc_hash::FxHashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

/// The callback of every storage's weak reference. It can fire at any moment, so it only leaves word.
#[pyclass(frozen)]
#[derive(Default)]
struct Obituaries {
    references: Mutex<Vec<usize>>,
    /// Spares each tensor the lock. Python's own lock orders it.
    has_news: AtomicBool,
}

#[pymethods]
impl Obituaries {
    fn __call__(&self, reference: &Bound<'_, PyAny>) {
        self.references.lock().unwrap_or_else(PoisonError::into_inner).push(address(reference));
        self.has_news.store(true, Ordering::Relaxed);
    }
}

pub(super) struct Slot {
    pub reference: Py<PyWeakrefReference>,
    object: usize,
    /// `None` for main memory.
    pub device: Option<NameId>,
    /// The number of its device, if that is one of NVIDIA's.
    pub cuda: Option<usize>,
    /// The address that the recording was last told, if its device's blocks are recorded.
    block: Option<u64>,
    /// Good only while `turn` is current, since `resize_` and `share_memory_` move a storage.
    pub data: u64,
    pub bytes: u64,
    pub turn: u64,
}

#[derive(Clone, Copy, Default)]
struct DeviceFacts {
    cuda: Option<usize>,
    /// Its allocator's blocks are recorded.
    has_blocks: bool,
}

pub(super) struct Memory {
    /// The first that the bridge raised during this turn, while reading memory.
    pub error: Option<PyErr>,
    /// A sticky error has come, so nothing on a device can be read any more.
    pub has_lost_device: bool,
    pub probes: Probes,
    pub workers: Arc<dyn Workers + Send>,
    obituaries: Py<Obituaries>,
    by_object: FxHashMap<usize, Handle>,
    by_reference: FxHashMap<usize, Handle>,
    pub slots: Vec<Option<Slot>>,
    /// Counts the times that a thread has taken the state.
    pub turn: u64,
    /// Keeps alive, until the turn ends, every storage whose address is current.
    pub pinned: Vec<Py<PyAny>>,
    /// Lazily negated views come only from complex tensors, so until one is seen nothing is asked about them.
    saw_complex: bool,
    devices: FxHashMap<NameId, DeviceFacts>,
    /// Tensor subclasses, and whether their own memory holds their values.
    plain_types: FxHashMap<usize, (Py<PyWeakrefReference>, bool)>,
}

pub(super) fn extent(bridge: &Bridge, storage: &Bound<'_, PyAny>) -> PyResult<(u64, u64)> {
    Ok((bridge.storage_data_ptr.of(storage)?.extract()?, bridge.storage_nbytes.of(storage)?.extract()?))
}

impl Memory {
    pub fn new(py: Python<'_>, workers: Arc<dyn Workers + Send>) -> PyResult<Memory> {
        Ok(Memory {
            error: None,
            has_lost_device: false,
            probes: Probes::default(),
            workers,
            obituaries: Py::new(py, Obituaries::default())?,
            by_object: FxHashMap::default(),
            by_reference: FxHashMap::default(),
            slots: Vec::new(),
            turn: 1,
            pinned: Vec::new(),
            saw_complex: false,
            devices: FxHashMap::default(),
            plain_types: FxHashMap::default(),
        })
    }

    pub fn end_turn(&mut self) {
        self.turn += 1;
        self.pinned.clear();
    }

    pub fn bury_the_dead(&mut self, recording: &mut Recording) {
        let Obituaries { references, has_news } = self.obituaries.get();
        if !has_news.load(Ordering::Relaxed) {
            return;
        }
        has_news.store(false, Ordering::Relaxed);
        for reference in references.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            if let Some(handle) = self.by_reference.remove(&reference)
                && let Some(slot) = self.slots[handle.index()].take()
            {
                self.by_object.remove(&slot.object);
                recording.free_storage(handle);
            }
        }
    }

    /// `None` unless the recording has met this storage.
    pub fn known_handle(&self, storage: &Bound<'_, PyAny>) -> Option<Handle> {
        let handle = *self.by_object.get(&address(storage))?;
        // A new storage may have the address of one that has only just died.
        self.slots[handle.index()].as_ref()?.reference.bind(storage.py()).upgrade().map(|_| handle)
    }

    /// The size at its last use of a storage that the recording has met.
    pub fn known_bytes(&self, storage: &Bound<'_, PyAny>) -> Option<u64> {
        Some(self.slots[self.known_handle(storage)?.index()].as_ref()?.bytes)
    }

    pub fn device_of(&self, storage: Handle) -> Option<NameId> {
        self.slots.get(storage.index())?.as_ref()?.device
    }

    pub fn host<'a>(&'a mut self, py: Python<'a>, bridge: &'a Bridge) -> TorchHost<'a> {
        TorchHost { py, bridge, memory: self }
    }
}

impl State {
    /// A tensor's layout and its storage, without meeting that. `None` as for [`State::operand`].
    pub fn look_at<'py>(&mut self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<(Described, Bound<'py, PyAny>)>> {
        let kind = tensor.get_type();
        if !kind.is(&self.bridge.tensor_type) && !kind.is(&self.bridge.parameter_type) && !self.is_plain(&kind)? {
            return Ok(None);
        }
        let found = match self.bridge.exchange.describe(tensor) {
            None if self.shortages.limit.is_some() => self.describe_meta(tensor)?,
            found => found,
        };
        Ok(found.and_then(|found| Some((found, self.bridge.untyped_storage.of(tensor).ok()?))))
    }

    /// Under a limit, a run on the meta device tells what would fit with no memory at all.
    fn describe_meta(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Described>> {
        let told: Option<(String, Vec<u64>, Vec<u64>, u64)> =
            self.bridge.ask(tensor.py(), "describe_meta", (tensor,))?.extract()?;
        Ok(told.and_then(|(dtype, shape, strides, address)| {
            let (dtype, shape, strides) = (DType::from_name(&dtype)?, shape.into(), strides.into());
            Some(Described { address, on_cpu: false, is_meta: true, dtype, shape, strides })
        }))
    }

    /// `None` for a tensor whose values are not in strided memory of its own: sparse, meta, quantized, a wrapper.
    pub fn operand(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<Option<Operand>> {
        let (py, kind) = (tensor.py(), tensor.get_type());
        let Some((found, storage)) = self.look_at(tensor)? else { return Ok(None) };
        let is_parameter = kind.is(&self.bridge.parameter_type)
            || (!kind.is(&self.bridge.tensor_type) && kind.is_subclass(self.bridge.parameter_type.bind(py))?);
        let Ok((data, bytes)) = extent(&self.bridge, &storage) else { return Ok(None) };
        let size = found.dtype.size_bytes() as u64;
        let mut layout = Layout { dtype: found.dtype, shape: found.shape, strides: found.strides, offset: 0 };
        if layout.numel() > 0 {
            layout.offset = found.address.wrapping_sub(data) / size;
        }
        if layout.check().is_err() || (data == 0 && bytes > 0 && !found.is_meta) {
            return Ok(None);
        }
        let handle = self.handle(storage, found.on_cpu, data, bytes)?;
        self.memory.saw_complex |= layout.dtype.is_complex();
        let ask = |method| PyResult::Ok(self.memory.saw_complex && tensor.call_method0(method)?.is_truthy()?);
        let (conjugated, negated) = (ask(intern!(py, "is_conj"))?, ask(intern!(py, "is_neg"))?);
        let operand = Operand { storage: handle, layout, conjugated, negated };
        if is_parameter && self.recording.role(handle) != Some(Role::Parameter) {
            self.name_parameter(tensor, operand.clone())?;
        }
        Ok(Some(operand))
    }

    fn is_plain(&mut self, kind: &Bound<'_, PyType>) -> PyResult<bool> {
        let known = self.memory.plain_types.get(&address(kind));
        if let Some(&(_, is_plain)) = known.filter(|(reference, _)| reference.bind(kind.py()).upgrade().is_some()) {
            return Ok(is_plain);
        }
        let is_plain = self.bridge.ask(kind.py(), "is_plain", (kind,))?.extract()?;
        self.memory.plain_types.insert(address(kind), (PyWeakrefReference::new(kind)?.unbind(), is_plain));
        Ok(is_plain)
    }

    fn device(&mut self, storage: &Bound<'_, PyAny>) -> PyResult<NameId> {
        let device = storage.getattr(intern!(storage.py(), "device"))?;
        let name = self.recording.text(device.str()?.to_str()?);
        if !self.memory.devices.contains_key(&name) {
            let cuda = self.bridge.ask(storage.py(), "cuda_number", (&device,))?.extract()?;
            let has_blocks = self.watch_allocator(&device)?;
            self.memory.devices.insert(name, DeviceFacts { cuda, has_blocks });
        }
        Ok(name)
    }

    fn handle(&mut self, storage: Bound<'_, PyAny>, on_cpu: bool, data: u64, bytes: u64) -> PyResult<Handle> {
        // A new storage may have the address of one that has only just died.
        self.memory.bury_the_dead(&mut self.recording);
        let object = address(&storage);
        let is_new_on_device =
            !(on_cpu && self.bridge.reads_main_memory || self.memory.by_object.contains_key(&object));
        let device = is_new_on_device.then(|| self.device(&storage)).transpose()?;
        let State { memory, recording, bridge, .. } = self;
        let handle = match memory.by_object.get(&object) {
            Some(&handle) => handle,
            None => {
                let DeviceFacts { cuda, has_blocks } = device.map(|name| memory.devices[&name]).unwrap_or_default();
                let block = has_blocks.then_some(0);
                let reference = PyWeakrefReference::new_with(&storage, &memory.obituaries)?;
                let handle = recording.new_storage(bytes, device);
                if !bridge.storage_resizable.of(&storage)?.is_truthy()? {
                    recording.storage_is_shared(handle);
                }
                memory.by_object.insert(object, handle);
                memory.by_reference.insert(address(&reference), handle);
                memory.slots.resize_with(memory.slots.len().max(handle.index() + 1), || None);
                memory.slots[handle.index()] =
                    Some(Slot { reference: reference.unbind(), object, device, cuda, block, data, bytes, turn: 0 });
                handle
            }
        };
        recording.storage_size_is(handle, bytes);
        if let Some(slot) = &mut memory.slots[handle.index()] {
            (slot.data, slot.bytes, slot.turn) = (data, bytes, memory.turn);
            if let Some(block) = slot.block.as_mut().filter(|block| **block != data) {
                *block = data;
                recording.storage_is_at(handle, data);
            }
        }
        memory.pinned.push(storage.unbind());
        Ok(handle)
    }
}
