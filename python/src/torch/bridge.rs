//! The Python half of the front end, and the parts of PyTorch that the hot path calls.

use super::accessor::Accessor;
use super::address;
use super::dlpack::Exchange;
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::PyType;

pub(super) struct Bridge {
    python: Py<PyAny>,
    set_eval_frame: Py<PyAny>,
    pub exchange: Exchange,
    pub tensor_type: Py<PyType>,
    pub parameter_type: Py<PyType>,
    pub generator_type: Py<PyType>,
    pub untyped_storage: Accessor,
    pub storage_data_ptr: Accessor,
    pub storage_nbytes: Accessor,
    pub storage_resizable: Accessor,
    pub frame_caller: Accessor,
    pub frame_instruction: Accessor,
    pub is_grad_enabled: Py<PyAny>,
    pub is_inference_mode: Py<PyAny>,
    pub current_node: Py<PyAny>,
    pub sequence_number: Py<PyAny>,
    /// `aten.add.Tensor` and `aten.add_.Tensor`.
    pub add: Py<PyAny>,
    pub add_in_place: Py<PyAny>,
    pub current_stream: Py<PyAny>,
    /// The code of the frames that hold a module call, and a backward pass. The bridge keeps both alive.
    pub module_call_code: usize,
    pub backward_code: usize,
    /// False sends even CPU tensors by the route for other devices.
    pub reads_main_memory: bool,
}

/// Unlike `isinstance`, this runs no Python code.
fn is_of_type(value: &Bound<'_, PyAny>, kind: &Py<PyType>) -> bool {
    // SAFETY: both pointers are to live objects, and the second is a type.
    unsafe { pyo3::ffi::PyObject_TypeCheck(value.as_ptr(), kind.as_ptr().cast()) != 0 }
}

impl Bridge {
    pub fn new(python: &Bound<'_, PyAny>) -> PyResult<Bridge> {
        let torch = python.py().import("torch")?;
        let find = |path: &str| path.split('.').try_fold(torch.clone().into_any(), |object, name| object.getattr(name));
        let find_type = |path| PyResult::Ok(find(path)?.cast_into::<PyType>()?.unbind());
        let method = |owner, name| Accessor::method(find(owner)?.cast()?, name);
        let frame_type = python.py().import("types")?.getattr("FrameType")?.cast_into()?;
        Ok(Bridge {
            python: python.clone().unbind(),
            set_eval_frame: find("_C._dynamo.eval_frame.set_eval_frame")?.unbind(),
            exchange: Exchange::new(&find("Tensor.__dlpack_c_exchange_api__")?)?,
            tensor_type: find_type("Tensor")?,
            parameter_type: find_type("nn.Parameter")?,
            generator_type: find_type("Generator")?,
            untyped_storage: method("_C.TensorBase", "untyped_storage")?,
            storage_data_ptr: method("_C.StorageBase", "data_ptr")?,
            storage_nbytes: method("_C.StorageBase", "nbytes")?,
            storage_resizable: method("_C.StorageBase", "resizable")?,
            frame_caller: Accessor::attribute(&frame_type, "f_back")?,
            frame_instruction: Accessor::attribute(&frame_type, "f_lasti")?,
            is_grad_enabled: find("_C.is_grad_enabled")?.unbind(),
            is_inference_mode: find("_C.is_inference_mode_enabled")?.unbind(),
            current_node: find("_C._current_autograd_node")?.unbind(),
            sequence_number: find("_C._autograd._get_sequence_nr")?.unbind(),
            add: find("ops.aten.add.Tensor")?.unbind(),
            add_in_place: find("ops.aten.add_.Tensor")?.unbind(),
            current_stream: python.getattr("current_stream")?.unbind(),
            module_call_code: address(&python.getattr("module_call_code")?),
            backward_code: address(&python.getattr("backward_code")?),
            reads_main_memory: python.getattr("reads_main_memory")?.extract()?,
        })
    }

    pub fn is_tensor(&self, value: &Bound<'_, PyAny>) -> bool {
        is_of_type(value, &self.tensor_type)
    }

    pub fn is_parameter(&self, tensor: &Bound<'_, PyAny>) -> bool {
        tensor.get_type_ptr().cast() != self.tensor_type.as_ptr() && is_of_type(tensor, &self.parameter_type)
    }

    /// Calls a method of the Python half, out of sight of `torch.compile`, which would try to compile it.
    pub fn ask<'py>(&self, py: Python<'py>, method: &str, args: impl PyCallArgs<'py>) -> PyResult<Bound<'py, PyAny>> {
        let set_eval_frame = self.set_eval_frame.bind(py);
        let compiler = set_eval_frame.call1((py.None(),))?;
        let answer = self.python.bind(py).call_method1(method, args);
        set_eval_frame.call1((compiler,))?;
        answer
    }
}
