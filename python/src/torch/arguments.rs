//! Walking an op's arguments and results.

use super::address;
use super::context::Context;
use super::schema::{Invocation, Schema};
use super::tensors::{Tensors, sparse_parts};
use gradtape_recorder::format::{Access, Arg, NameId};
use gradtape_recorder::record::{Call, Produced, Running};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt, PyList, PyString, PyTuple};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// The tensor arguments that an op writes, each with its place in its list. `None` once it has been met among the results.
pub(super) type Written<'py> = SmallVec<[Option<(Bound<'py, PyAny>, Option<u32>)>; 2]>;

fn number(value: &Bound<'_, PyAny>) -> Option<Arg> {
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
    is_per_tensor: bool,
    list_index: Option<u32>,
}

#[derive(Default)]
pub(super) struct Arguments {
    /// Dtypes, layouts and memory formats, each of which is one object for ever.
    constants: FxHashMap<usize, (Py<PyAny>, NameId)>,
}

/// The call that is being filled in.
struct Walk<'a, 'py> {
    call: &'a mut Call,
    tensors: &'a mut Tensors,
    written: Written<'py>,
}

impl Arguments {
    /// `access` is for each of the schema's parameters.
    pub fn add<'py>(
        &mut self,
        call: &mut Call,
        Invocation { args, kwargs, .. }: Invocation<'_, 'py>,
        (schema, access): (&Schema, &[Access]),
        tensors: &mut Tensors,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<Written<'py>> {
        let is_training =
            schema.training_flag.map_or(Ok(true), |at| args.get_item(at).map_or(Ok(false), |flag| flag.is_truthy()))?;
        let beta =
            kwargs.filter(|_| schema.has_beta).map(|kwargs| kwargs.get_item(intern!(cx.py, "beta"))).transpose()?;
        let drops_first =
            beta.flatten().is_some_and(|beta| matches!(number(&beta), Some(Arg::Int(0) | Arg::Float(0.0))));
        let use_of = |parameter: Option<usize>| {
            let access = match parameter.and_then(|at| access.get(at)).copied().unwrap_or_default() {
                Access::Update if !is_training => Access::Read,
                Access::Update if drops_first && parameter == Some(0) => Access::Overwrite,
                Access::Read if drops_first && parameter == Some(0) => Access::Ignore,
                access => access,
            };
            Use { access, is_per_tensor: schema.is_per_tensor, list_index: None }
        };
        let mut walk = Walk { call, tensors, written: Written::new() };
        for (parameter, value) in args.iter_borrowed().enumerate() {
            self.add_one(&value, use_of(Some(parameter)), &mut walk, cx)?;
        }
        for (key, value) in kwargs.into_iter().flatten() {
            let key = key.cast::<PyString>()?.to_str()?;
            let parameter = schema.keywords.iter().position(|(name, _)| name == key);
            let name = parameter.map_or_else(|| cx.recording.text(key), |at| schema.keywords[at].1);
            walk.call.op.args.push(Arg::Keyword(name));
            self.add_one(&value, use_of(parameter), &mut walk, cx)?;
        }
        Ok(walk.written)
    }

    fn add_one<'py>(
        &mut self,
        value: &Bound<'py, PyAny>,
        how: Use,
        walk: &mut Walk<'_, 'py>,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<()> {
        if let Ok(number) = value.cast_exact::<PyInt>()
            && let Ok(number) = number.extract()
        {
            walk.call.op.args.push(Arg::Int(number));
            return Ok(());
        }
        if cx.bridge.is_tensor(value) {
            if how.access.writes() {
                walk.written.push(Some((value.clone(), how.list_index)));
            }
            return add_tensor(value, how, walk, cx);
        }
        let (at, mut count) = (walk.call.op.args.len(), 0);
        walk.call.op.args.push(Arg::None);
        let is_list = for_each_item(value, |index, item| {
            count += 1;
            self.add_one(&item, Use { list_index: how.is_per_tensor.then_some(index as u32), ..how }, walk, cx)
        })?;
        walk.call.op.args[at] = if is_list { Arg::List(count) } else { self.plain(value, cx)? };
        Ok(())
    }

    fn plain(&mut self, value: &Bound<'_, PyAny>, cx: &mut Context) -> PyResult<Arg> {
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
            return Ok(Arg::Text(cx.recording.text(&text.to_string_lossy())));
        }
        let kind = value.get_type();
        if kind.is(&cx.bridge.generator_type) {
            return Ok(Arg::Generator);
        }
        let kind = kind.name()?;
        Ok(match kind.to_str()? {
            "device" => Arg::Device(cx.recording.text(value.str()?.to_str()?)),
            "dtype" | "layout" | "memory_format" | "qscheme" => {
                let name = cx.recording.text(value.str()?.to_str()?.trim_start_matches("torch."));
                self.constants.insert(address(value), (value.clone().unbind(), name));
                Arg::Constant(name)
            }
            other => Arg::Opaque(cx.recording.text(other)),
        })
    }
}

fn add_tensor<'py>(
    tensor: &Bound<'py, PyAny>,
    how: Use,
    walk: &mut Walk<'_, 'py>,
    cx: &mut Context<'_, 'py>,
) -> PyResult<()> {
    let args = &mut walk.call.op.args;
    if let Some(operand) = walk.tensors.operand(tensor, cx)? {
        args.push(Arg::Tensor);
        walk.call.add_input(operand, how.access, how.list_index);
    } else if let Some((layout, shape, coalesced, parts)) = sparse_parts(tensor, cx)? {
        args.extend([Arg::Sparse(cx.recording.text(&layout)), Arg::List(shape.len() as u32)]);
        args.extend(shape.into_iter().map(Arg::Int));
        args.extend([Arg::Bool(coalesced), Arg::List(parts.len() as u32)]);
        // Replay has to build the tensor even to ask its shape, and that takes valid indices.
        let access = if how.access.writes() { Access::Update } else { Access::Read };
        parts.iter().try_for_each(|part| add_tensor(part, Use { access, ..how }, walk, cx))?;
    } else {
        args.push(Arg::Opaque(cx.recording.text("unreadable tensor")));
    }
    Ok(())
}

struct Results<'a, 'py> {
    running: &'a mut Running,
    schema: &'a Schema,
    tensors: &'a mut Tensors,
    written: Written<'py>,
}

pub(super) fn add_results<'py>(
    running: &mut Running,
    schema: &Schema,
    result: &Bound<'py, PyAny>,
    written: Written<'py>,
    tensors: &mut Tensors,
    cx: &mut Context<'_, 'py>,
) -> PyResult<()> {
    let mut results = Results { running, schema, tensors, written };
    let produces = |index: usize| schema.produces.get(index).copied().unwrap_or(Produced::Result);
    if schema.produces.len() > 1 {
        for_each_item(result, |index, item| results.add(&item, produces(index), None, cx))?;
    } else {
        results.add(result, produces(0), None, cx)?;
    }
    let mut unreturned = std::mem::take(&mut results.written).into_iter().flatten();
    unreturned.try_for_each(|(tensor, list_index)| results.add(&tensor, Produced::Written, list_index, cx))
}

impl<'py> Results<'_, 'py> {
    fn add(
        &mut self,
        result: &Bound<'py, PyAny>,
        produced: Produced,
        list_index: Option<u32>,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<()> {
        if cx.bridge.is_tensor(result) {
            let argument = self.written.iter_mut().find_map(|slot| slot.take_if(|(tensor, _)| tensor.is(result)));
            let (produced, list_index) =
                argument.map_or((produced, list_index), |(_, list_index)| (Produced::Written, list_index));
            match self.tensors.operand(result, cx)? {
                Some(operand) => self.running.add_output(operand, produced, list_index),
                // A collective's own thread may be replacing a sparse tensor's parts.
                None if self.schema.collective => {}
                None => self
                    .tensors
                    .operands(result, cx)?
                    .into_iter()
                    .for_each(|it| self.running.add_output(it, produced, list_index)),
            }
        } else if let Some(number) = number(result) {
            self.running.result = Some(number);
        } else {
            for_each_item(result, |index, item| {
                self.add(&item, produced, self.schema.is_per_tensor.then_some(index as u32), cx)
            })?;
        }
        Ok(())
    }
}
