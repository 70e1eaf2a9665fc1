//! A tensor's shape, strides and address in one native call, through the DLPack exchange API (version 1).

use gradtape_kernels::{DType, Dims};
use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;
use std::ffi::{c_int, c_void};

const DEVICE_CPU: i32 = 1;

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    dimensions: i32,
    type_code: u8,
    bits: u8,
    lanes: u16,
    shape: *const u64,
    strides: *const u64,
    byte_offset: u64,
}

type Describe = unsafe extern "C" fn(*mut ffi::PyObject, *mut DlTensor) -> c_int;

#[repr(C)]
struct ExchangeApi {
    major_version: u32,
    minor_version: u32,
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

pub(super) struct Described {
    /// Of the first element.
    pub address: u64,
    pub on_cpu: bool,
    /// It has a size and no memory.
    pub is_meta: bool,
    pub dtype: DType,
    pub shape: Dims,
    pub strides: Dims,
}

fn dtype(code: u8, bits: u8) -> Option<DType> {
    use DType::*;
    let choices: &[DType] = match code {
        0 => &[I8, I16, I32, I64],
        1 => &[U8, U16, U32, U64],
        2 => &[F32, F16, F64],
        4 => &[BF16],
        5 => &[C32, C64, C128],
        6 => &[Bool],
        10 => &[F8E4M3Fn],
        11 => &[F8E4M3Fnuz],
        12 => &[F8E5M2],
        13 => &[F8E5M2Fnuz],
        14 => &[F8E8M0Fnu],
        _ => &[],
    };
    choices.iter().copied().find(|dtype| dtype.size_bytes() * 8 == usize::from(bits))
}

pub(super) struct Exchange(Describe);

impl Exchange {
    pub fn new(capsule: &Bound<'_, PyAny>) -> PyResult<Exchange> {
        // SAFETY: the call checks the object's type and the capsule's name. A capsule of that name points at a static
        // table, whose version comes first in every release and whose layout within major version 1 is as above.
        let api = unsafe {
            ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr()).cast::<ExchangeApi>().as_ref()
        };
        let api = api.ok_or_else(|| PyErr::fetch(capsule.py()))?;
        let describe = if api.major_version == 1 { api.describe } else { None };
        describe.map(Exchange).ok_or_else(|| PyRuntimeError::new_err("this PyTorch has an unknown DLPack version"))
    }

    /// `None` for a tensor that is not plain strided memory of a known dtype. The object must be a `torch.Tensor`.
    pub fn describe(&self, tensor: &Bound<'_, PyAny>) -> Option<Described> {
        let mut out = std::mem::MaybeUninit::<DlTensor>::zeroed();
        // SAFETY: the thread is attached to Python and holds the tensor, as the API requires. All zeros is a valid
        // `DlTensor`.
        let (status, out) = unsafe { (self.0(tensor.as_ptr(), out.as_mut_ptr()), out.assume_init()) };
        if status != 0 {
            drop(PyErr::take(tensor.py()));
            return None;
        }
        let dimensions = usize::try_from(out.dimensions).ok()?;
        let read = |sizes: *const u64| match dimensions {
            0 => Some(Dims::new()),
            // SAFETY: the array has an entry for each dimension, and lives until the tensor's shape is next changed.
            _ => (!sizes.is_null()).then(|| Dims::from_slice(unsafe { std::slice::from_raw_parts(sizes, dimensions) })),
        };
        Some(Described {
            address: (out.data as u64).wrapping_add(out.byte_offset),
            on_cpu: out.device_type == DEVICE_CPU,
            is_meta: false,
            dtype: dtype(out.type_code, out.bits).filter(|_| out.lanes == 1)?,
            shape: read(out.shape)?,
            strides: read(out.strides)?,
        })
    }
}
