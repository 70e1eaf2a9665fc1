//! Arrays as storages, and their memory as the recording reads it.

use crate::statistics::{StatsTuple, from_tuple};
use gradtape_kernels::{DType, Layout, Pool, Stats, View};
use gradtape_recorder::record::{Handle, Host, Operand};
use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

type Freed = Arc<Mutex<Vec<Handle>>>;

/// The storage is freed when Python lets go of this.
#[pyclass(frozen, module = "gradtape._native")]
pub struct ArrayStorage {
    handle: Handle,
    freed: Freed,
}

impl Drop for ArrayStorage {
    fn drop(&mut self) {
        self.freed.lock().unwrap_or_else(PoisonError::into_inner).push(self.handle);
    }
}

#[pyclass(frozen, module = "gradtape._native")]
pub struct ArrayView {
    pub(super) operand: Operand,
    _storage: Py<ArrayStorage>,
}

#[pymethods]
impl ArrayView {
    /// With no strides it is contiguous. They and the offset count elements.
    #[new]
    #[pyo3(signature = (storage, dtype, shape, strides=None, offset=0))]
    fn new(
        storage: Py<ArrayStorage>,
        dtype: &str,
        shape: Vec<u64>,
        strides: Option<Vec<u64>>,
        offset: u64,
    ) -> PyResult<ArrayView> {
        let dtype = DType::from_name(dtype).ok_or_else(|| PyValueError::new_err(format!("no dtype is {dtype}")))?;
        let plain = Layout { offset, ..Layout::contiguous(dtype, &shape) };
        let layout = strides.map_or(plain.clone(), |strides| Layout { strides: strides.into(), ..plain });
        layout.check().map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok(ArrayView { operand: Operand::plain(storage.get().handle, layout), _storage: storage })
    }
}

struct Contents {
    /// A `gradtape._arrays._memory.Memory`.
    memory: Py<PyAny>,
    bytes: u64,
    /// Asked anew in each call from Python, since the program may have deleted the array in between.
    address: (u64, Option<usize>),
    measured: Option<(Layout, Stats)>,
}

pub(super) struct Storages {
    contents: Vec<Option<Contents>>,
    freed: Freed,
    calls: u64,
    workers: Pool,
}

impl Storages {
    pub fn new() -> Storages {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        Storages { contents: Vec::new(), freed: Freed::default(), calls: 0, workers: Pool::new(threads) }
    }

    /// Gives the storages that have been freed since the call before.
    pub fn begin_call(&mut self) -> Vec<Handle> {
        self.calls += 1;
        let freed = std::mem::take(&mut *self.freed.lock().unwrap_or_else(PoisonError::into_inner));
        freed.iter().for_each(|handle| self.contents[handle.index()] = None);
        freed
    }
}

pub(super) struct ArrayHost<'a> {
    py: Python<'a>,
    storages: &'a mut Storages,
    /// The first that Python raised, which may be the user's interrupt.
    pub error: Option<PyErr>,
}

impl<'a> ArrayHost<'a> {
    pub fn new(py: Python<'a>, storages: &'a mut Storages) -> Self {
        ArrayHost { py, storages, error: None }
    }

    pub fn add(&mut self, handle: Handle, memory: Py<PyAny>, bytes: u64) -> ArrayStorage {
        let Storages { contents, freed, .. } = self.storages;
        contents.resize_with(contents.len().max(handle.index() + 1), || None);
        contents[handle.index()] = Some(Contents { memory, bytes, address: (0, None), measured: None });
        ArrayStorage { handle, freed: Arc::clone(freed) }
    }

    /// From now on `target` holds what `source` does, with no copy.
    pub fn share(&mut self, target: Handle, source: Handle) {
        let Storages { contents, .. } = self.storages;
        let shared =
            |it: &Contents| Contents { memory: it.memory.clone_ref(self.py), measured: it.measured.clone(), ..*it };
        contents[target.index()] = contents[source.index()].as_ref().map(shared);
    }

    fn contents(&mut self, storage: Handle) -> Option<&mut Contents> {
        self.storages.contents.get_mut(storage.index())?.as_mut()
    }

    fn ask(&mut self, storage: Handle, method: &Bound<'a, pyo3::types::PyString>) -> Option<Bound<'a, PyAny>> {
        let py = self.py;
        let answer = self.contents(storage)?.memory.bind(py).call_method0(method);
        answer.map_err(|error| self.error.get_or_insert(error)).ok().filter(|answer| !answer.is_none())
    }

    fn main_memory(&mut self, storage: Handle) -> Option<&'a [u8]> {
        let now = self.storages.calls;
        if self.contents(storage)?.address.0 != now {
            let address = self.ask(storage, intern!(self.py, "address")).and_then(|it| it.extract().ok());
            self.contents(storage)?.address = (now, address);
        }
        let &mut Contents { address: (_, address), bytes, .. } = self.contents(storage)?;
        Some(match address? {
            0 => &[],
            // SAFETY: a memory gives an address only where it has all the storage's bytes. The array behind it is alive
            // and cannot change, and the Python half lets no call that could delete it begin meanwhile.
            address => unsafe { std::slice::from_raw_parts(address as *const u8, bytes as usize) },
        })
    }

    fn fetch(&mut self, storage: Handle) -> Option<Bound<'a, PyBytes>> {
        self.ask(storage, intern!(self.py, "fetch"))?.cast_into().ok()
    }

    fn measure_anew(&mut self, storage: Handle, layout: &Layout) -> Option<Stats> {
        if let Some(bytes) = self.main_memory(storage) {
            return Some(View::new(bytes, layout).ok()?.stats(&self.storages.workers));
        }
        if *layout == Layout::contiguous(layout.dtype, &layout.shape)
            && layout.span().end == self.contents(storage)?.bytes
            && let Some(stats) = self.ask(storage, intern!(self.py, "statistics"))
        {
            return stats.extract::<StatsTuple>().ok().map(from_tuple);
        }
        Some(View::new(self.fetch(storage)?.as_bytes(), layout).ok()?.stats(&self.storages.workers))
    }
}

impl Host for ArrayHost<'_> {
    fn bytes(&mut self, storage: Handle) -> Option<&[u8]> {
        self.main_memory(storage)
    }

    fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats> {
        if let Some((_, stats)) = self.contents(storage)?.measured.as_ref().filter(|(known, _)| known == layout) {
            return Some(*stats);
        }
        let stats = self.measure_anew(storage, layout)?;
        self.contents(storage)?.measured = Some((layout.clone(), stats));
        Some(stats)
    }

    fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        let range = range.start as usize..range.end as usize;
        let append = |bytes: &[u8]| bytes.get(range).map(|bytes| into.extend_from_slice(bytes)).is_some();
        match self.main_memory(storage) {
            Some(bytes) => append(bytes),
            None => self.fetch(storage).is_some_and(|fetched| append(fetched.as_bytes())),
        }
    }
}
