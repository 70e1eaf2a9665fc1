//! Asking PyTorch for the numbers of a random op again.

use super::host::TorchHost;
use gradtape_kernels::{Layout, View};
use gradtape_recorder::format::{Argument, Names, Op, Tensor};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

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

impl TorchHost<'_> {
    /// `None` unless what comes out has the recorded digest.
    pub(super) fn draw_again(&mut self, op: &Op, names: &Names, output: usize, state: &[u8]) -> Option<Vec<u8>> {
        let (py, def, drawn) = (self.py, names.site_op(op.site)?, op.outputs.get(output)?);
        if drawn.tensor.device.is_some() && (self.memory.has_lost_device || self.memory.probes.fault.is_some()) {
            return None;
        }
        let arguments = PyDict::new(py);
        for (name, argument) in op.arguments(def, names) {
            arguments.set_item(name, described(py, &argument, op, names).ok()?).ok()?;
        }
        let answer = self.ask("redraw", (&def.name, arguments, output, PyBytes::new(py, state)))?;
        let (bytes, layout) =
            (answer.cast::<PyBytes>().ok()?.as_bytes(), Layout { offset: 0, ..drawn.tensor.layout.clone() });
        let digest = View::new(bytes, &layout).ok()?.stats(&*self.memory.workers).digest;
        (digest == drawn.stats?.digest).then(|| bytes.to_vec())
    }
}
