//! Walking an op's arguments and results.

use super::schema::Schema;
use super::{State, address};
use gradtape_recorder::format::{Access, Arg, NameId};
use gradtape_recorder::record::{Call, Operand, Produced};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Dtypes, layouts and memory formats, each of which is one object for ever.
pub(super) type Constants = FxHashMap<usize, (Py<PyAny>, NameId)>;

/// The tensor arguments that an op writes, each with its lane. `None` once it has been met among the results.
pub(super) type Written<'py> = SmallVec<[Option<(Bound<'py, PyAny>, Option<u32>)>; 2]>;

pub(super) type SparseParts<'py> = (String, Vec<i64>, bool, Vec<Bound<'py, PyAny>>);

pub(super) fn number(value: &Bound<'_, PyAny>) -> Option<Arg> {
    if let Ok(flag) = value.cast_exact::<PyBool>() {
        Some(Arg::Bool(flag.is_true()))
    } else if value.is_instance_of::<PyInt>() {
        value.extract().map(Arg::Int).or_else(|_| value.extract().map(Arg::Float)).ok()
    } else if let Ok(float) = value.cast::<PyFloat>() {
        Some(Arg::Float(float.value()))
    } else {
        value.cast::<PyComplex>().ok().map(|complex| Arg::Complex(complex.real(), complex.imag()))
    }
}

/// Visits the items of a list or tuple, with their number. Returns false for any other object.
pub(super) fn for_each_item<'py>(
    value: &Bound<'py, PyAny>,
    mut visit: impl FnMut(usize, Bound<'py, PyAny>) -> PyResult<()>,
) -> PyResult<bool> {
    if let Ok(list) = value.cast::<PyList>() {
        list.iter().enumerate().try_for_each(|(index, item)| visit(index, item))?;
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        tuple.iter().enumerate().try_for_each(|(index, item)| visit(index, item))?;
    } else {
        return Ok(false);
    }
    Ok(true)
}

/// How one parameter is used in this call.
#[derive(Clone, Copy)]
struct Use {
    access: Access,
    lanes: bool,
    lane: Option<u32>,
}

impl State {
    pub fn is_tensor(&self, value: &Bound<'_, PyAny>) -> bool {
        // SAFETY: both pointers are to live type objects. Unlike `isinstance`, this runs no Python code.
        unsafe { pyo3::ffi::PyType_IsSubtype(value.get_type_ptr(), self.bridge.tensor_type.as_ptr().cast()) != 0 }
    }

    pub fn sparse_parts<'py>(&self, tensor: &Bound<'py, PyAny>) -> PyResult<Option<SparseParts<'py>>> {
        self.bridge.ask(tensor.py(), "sparse_parts", (tensor,))?.extract()
    }

    /// The strided tensors that hold a tensor's contents: itself, a sparse one's parts with the values last, or none.
    pub fn operands(&mut self, tensor: &Bound<'_, PyAny>) -> PyResult<SmallVec<[Operand; 1]>> {
        if let Some(operand) = self.operand(tensor)? {
            return Ok(SmallVec::from_buf([operand]));
        }
        let parts = self.sparse_parts(tensor)?.map(|(.., parts)| parts).unwrap_or_default();
        parts.iter().filter_map(|part| self.operand(part).transpose()).collect()
    }

    pub fn add_arguments<'py>(
        &mut self,
        call: &mut Call,
        schema: &Schema,
        access: &[Access],
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Written<'py>> {
        let is_training =
            schema.training_flag.map_or(Ok(true), |at| args.get_item(at).map_or(Ok(false), |flag| flag.is_truthy()))?;
        let beta =
            kwargs.filter(|_| schema.has_beta).map(|kwargs| kwargs.get_item(intern!(args.py(), "beta"))).transpose()?;
        let drops_first =
            beta.flatten().is_some_and(|beta| matches!(number(&beta), Some(Arg::Int(0) | Arg::Float(0.0))));
        let use_of = |parameter: Option<usize>| {
            let access = match parameter.and_then(|at| access.get(at)).copied().unwrap_or_default() {
                Access::Update if !is_training => Access::Read,
                Access::Update if drops_first && parameter == Some(0) => Access::Overwrite,
                Access::Read if drops_first && parameter == Some(0) => Access::Ignore,
                access => access,
            };
            Use { access, lanes: schema.lanes, lane: None }
        };
        let mut written = Written::new();
        for (parameter, value) in args.iter().enumerate() {
            self.add_argument(call, &value, use_of(Some(parameter)), &mut written)?;
        }
        for (key, value) in kwargs.into_iter().flatten() {
            let key = key.cast::<PyString>()?.to_str()?;
            let parameter = schema.keywords.iter().position(|(name, _)| name == key);
            call.op
                .args
                .push(Arg::Keyword(parameter.map_or_else(|| self.recording.text(key), |at| schema.keywords[at].1)));
            self.add_argument(call, &value, use_of(parameter), &mut written)?;
        }
        Ok(written)
    }

    fn add_argument<'py>(
        &mut self,
        call: &mut Call,
        value: &Bound<'py, PyAny>,
        how: Use,
        written: &mut Written<'py>,
    ) -> PyResult<()> {
        if self.is_tensor(value) {
            if how.access.writes() {
                written.push(Some((value.clone(), how.lane)));
            }
            return self.add_tensor(call, value, how);
        }
        let at = call.op.args.len();
        call.op.args.push(Arg::None);
        let mut count = 0;
        let is_list = for_each_item(value, |index, item| {
            count += 1;
            self.add_argument(call, &item, Use { lane: how.lanes.then_some(index as u32), ..how }, written)
        })?;
        call.op.args[at] = if is_list { Arg::List(count) } else { self.plain_argument(value)? };
        Ok(())
    }

    fn add_tensor(&mut self, call: &mut Call, tensor: &Bound<'_, PyAny>, how: Use) -> PyResult<()> {
        if let Some(operand) = self.operand(tensor)? {
            call.op.args.push(Arg::Tensor);
            call.add_input(operand, how.access, how.lane);
        } else if let Some((layout, shape, coalesced, parts)) = self.sparse_parts(tensor)? {
            call.op.args.extend([Arg::Sparse(self.recording.text(&layout)), Arg::List(shape.len() as u32)]);
            call.op.args.extend(shape.into_iter().map(Arg::Int));
            call.op.args.extend([Arg::Bool(coalesced), Arg::List(parts.len() as u32)]);
            // Replay has to build the tensor even to ask its shape, and that takes valid indices.
            let access = if how.access.writes() { Access::Update } else { Access::Read };
            parts.iter().try_for_each(|part| self.add_tensor(call, part, Use { access, ..how }))?;
        } else {
            call.op.args.push(Arg::Opaque(self.recording.text("unreadable tensor")));
        }
        Ok(())
    }

    fn plain_argument(&mut self, value: &Bound<'_, PyAny>) -> PyResult<Arg> {
        if value.is_none() {
            return Ok(Arg::None);
        }
        if let Some(number) = number(value) {
            return Ok(number);
        }
        if let Some((_, name)) = self.constants.get(&address(value)) {
            return Ok(Arg::Constant(*name));
        }
        if let Ok(text) = value.cast::<PyString>() {
            return Ok(Arg::Text(self.recording.text(&text.to_string_lossy())));
        }
        let kind = value.get_type();
        if kind.is(&self.bridge.generator_type) {
            return Ok(Arg::Generator);
        }
        let kind = kind.name()?;
        Ok(match kind.to_str()? {
            "device" => Arg::Device(self.recording.text(value.str()?.to_str()?)),
            "dtype" | "layout" | "memory_format" | "qscheme" => {
                let name = self.recording.text(value.str()?.to_str()?.trim_start_matches("torch."));
                self.constants.insert(address(value), (value.clone().unbind(), name));
                Arg::Constant(name)
            }
            other => Arg::Opaque(self.recording.text(other)),
        })
    }

    pub fn add_results(
        &mut self,
        call: &mut Call,
        schema: &Schema,
        result: &Bound<'_, PyAny>,
        mut written: Written<'_>,
    ) -> PyResult<()> {
        let produces = |index: usize| schema.produces.get(index).copied().unwrap_or(Produced::Result);
        if schema.produces.len() > 1 {
            for_each_item(result, |index, item| {
                self.add_result(call, &item, produces(index), None, schema.lanes, &mut written)
            })?;
        } else {
            self.add_result(call, result, produces(0), None, schema.lanes, &mut written)?;
        }
        for (tensor, lane) in written.into_iter().flatten() {
            self.add_result(call, &tensor, Produced::Written, lane, false, &mut Written::new())?;
        }
        Ok(())
    }

    fn add_result(
        &mut self,
        call: &mut Call,
        result: &Bound<'_, PyAny>,
        produced: Produced,
        lane: Option<u32>,
        lanes: bool,
        written: &mut Written<'_>,
    ) -> PyResult<()> {
        if self.is_tensor(result) {
            let argument = written.iter_mut().find_map(|slot| slot.take_if(|(tensor, _)| tensor.is(result)));
            let (produced, lane) = argument.map_or((produced, lane), |(_, lane)| (Produced::Written, lane));
            // A collective's own thread may be replacing a sparse tensor's parts.
            let operands = match call.op.collective {
                Some(_) => self.operand(result)?.into_iter().collect(),
                None => self.operands(result)?,
            };
            for operand in operands {
                call.add_output(operand, produced, lane);
            }
        } else if let Some(number) = number(result) {
            call.op.result = Some(number);
        } else {
            for_each_item(result, |index, item| {
                self.add_result(call, &item, produced, lanes.then_some(index as u32), false, written)
            })?;
        }
        Ok(())
    }
}
