//! The arguments with which PyTorch draws a random op's numbers again.

use gradtape_recorder::format::{Argument, Names, Op, Tensor};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// Whatever is no plain value goes as a tuple that begins with its kind.
fn described<'py>(py: Python<'py>, argument: &Argument, op: &Op, names: &Names) -> PyResult<Bound<'py, PyAny>> {
    match *argument {
        Argument::Bool(flag) => flag.into_bound_py_any(py),
        Argument::Int(number) => number.into_bound_py_any(py),
        Argument::Float(number) => number.into_bound_py_any(py),
        Argument::Constant(name) => ("constant", name).into_bound_py_any(py),
        Argument::Device(name) => ("device", name).into_bound_py_any(py),
        Argument::List(ref items) => {
            let items = items.iter().map(|item| described(py, item, op, names));
            items.collect::<PyResult<Vec<_>>>()?.into_bound_py_any(py)
        }
        Argument::Tensor(input) => {
            let Tensor { layout, device, .. } = &op.inputs[input].tensor;
            let device = device.and_then(|device| names.text(device)).unwrap_or("cpu");
            ("tensor", layout.dtype.name(), &layout.shape[..], &layout.strides[..], device).into_bound_py_any(py)
        }
        _ => Ok(py.None().into_bound(py)),
    }
}

pub(super) fn arguments<'py>(py: Python<'py>, op: &Op, names: &Names) -> PyResult<Bound<'py, PyDict>> {
    let arguments = PyDict::new(py);
    for (name, argument) in names.site_op(op.site).into_iter().flat_map(|def| op.arguments(def, names)) {
        arguments.set_item(name, described(py, &argument, op, names)?)?;
    }
    Ok(arguments)
}
