//! An op's arguments, from Python's values.

use super::ArrayView;
use gradtape_recorder::format::{Access, Arg};
use gradtape_recorder::record::{Call, Recording};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString, PyTuple};

/// Anything but a view, a number, text or a list of those is a dtype, which goes by its name.
pub(super) fn add(call: &mut Call, value: &Bound<'_, PyAny>, recording: &mut Recording) -> PyResult<()> {
    let token = if let Ok(view) = value.cast::<ArrayView>() {
        call.add_input(view.get().operand.clone(), Access::Read, None);
        Arg::Tensor
    } else if value.is_none() {
        Arg::None
    } else if let Ok(flag) = value.cast::<PyBool>() {
        Arg::Bool(flag.is_true())
    } else if value.is_instance_of::<PyInt>() {
        Arg::Int(value.extract()?)
    } else if let Ok(number) = value.cast::<PyFloat>() {
        Arg::Float(number.value())
    } else if let Ok(text) = value.cast::<PyString>() {
        Arg::Text(recording.text(&text.to_cow()?))
    } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        call.op.args.push(Arg::List(value.len()? as u32));
        return value.try_iter()?.try_for_each(|item| add(call, &item?, recording));
    } else {
        Arg::Constant(recording.text(&value.getattr(intern!(value.py(), "name"))?.extract::<String>()?))
    };
    call.op.args.push(token);
    Ok(())
}
