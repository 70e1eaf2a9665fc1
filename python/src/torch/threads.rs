//! The threads that statistics run on.

use super::dlpack::Exchange;
use crate::statistics::StatsTuple;
use gradtape_kernels::{Layout, Pool, Stats, View, Workers};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use std::ffi::{c_uint, c_void};
use std::sync::Arc;

type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// PyTorch's own OpenMP threads. They spin for a while after each op, so they start at once, have its output in
/// their caches, and would fight any other pool for the cores.
struct OpenMp {
    parallel: Parallel,
}

impl Workers for OpenMp {
    fn run(&self, mut job: &(dyn Fn() + Sync)) {
        unsafe extern "C" fn start(job: *mut c_void) {
            // SAFETY: `run` passes a pointer to its own `job`, and waits for every thread.
            unsafe { (*job.cast::<&(dyn Fn() + Sync)>())() }
        }
        // SAFETY: `GOMP_parallel` calls `start` with the pointer on each thread, and returns when all have finished.
        unsafe { (self.parallel)(start, (&raw mut job).cast(), 0, 0) }
    }

    fn worthwhile_bytes(&self) -> usize {
        128 << 10
    }
}

#[pyclass(frozen, module = "gradtape._native")]
pub struct Threads(pub(super) Arc<dyn Workers + Send>);

#[pymethods]
impl Threads {
    #[staticmethod]
    fn pool(threads: usize) -> Threads {
        Threads(Arc::new(Pool::new(threads)))
    }

    /// Takes the address of `GOMP_parallel`.
    #[staticmethod]
    fn openmp(parallel: std::num::NonZeroUsize) -> Threads {
        // SAFETY: the one caller looks it up by name in a library that stays loaded, and this is its signature.
        let parallel = unsafe { std::mem::transmute::<usize, Parallel>(parallel.get()) };
        Threads(Arc::new(OpenMp { parallel }))
    }
}

/// The statistics of a plain CPU tensor.
#[pyfunction]
pub fn measure(tensor: &Bound<'_, PyAny>, threads: &Threads) -> PyResult<StatsTuple> {
    let unfit = || PyTypeError::new_err("expected a dense tensor in main memory");
    let exchange = Exchange::new(&tensor.get_type().getattr(pyo3::intern!(tensor.py(), "__dlpack_c_exchange_api__"))?)?;
    let found = exchange.describe(tensor).filter(|found| found.on_cpu).ok_or_else(unfit)?;
    let layout = Layout { dtype: found.dtype, shape: found.shape, strides: found.strides, offset: 0 };
    let bytes = match layout.span().end as usize {
        0 => &[],
        _ if found.address == 0 => return Err(unfit()),
        // SAFETY: a tensor's elements lie within its storage, which the caller's reference keeps alive.
        size => unsafe { std::slice::from_raw_parts(found.address as *const u8, size) },
    };
    let Stats { nan, pos_inf, neg_inf, zeros, min, max, mean, rms, digest } =
        View::new(bytes, &layout).map_err(|_| unfit())?.stats(&*threads.0);
    Ok((nan, pos_inf, neg_inf, zeros, min, max, mean, rms, digest))
}
