//! Reading the arguments of a call by name. They may come from a trace, so each is checked as it is read.

use super::op::{Args, Op, Parameter};
use super::value::Value;
use crate::error::{ensure, error};
use crate::shape::{self, Shape};
use crate::{DType, Error, Result, Tensor};
use gradtape_kernels::Layout;
use gradtape_recorder::format::Access;
use std::fmt;

impl Args {
    /// `Value::None` if the op has no such parameter, so that overloads can share their code.
    pub fn value(&self, name: &str) -> &Value {
        self.op.position(name).map_or(&Value::None, |at| &self.values[at])
    }

    pub fn has(&self, name: &str) -> bool {
        !matches!(self.value(name), Value::None)
    }

    fn expected(&self, name: &str, what: &str) -> Error {
        error!("{name} must be {what}")
    }

    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.value(name).as_tensor().ok_or_else(|| self.expected(name, "a tensor"))
    }

    /// The tensor `self`.
    pub fn input(&self) -> Result<&Tensor> {
        self.tensor("self")
    }

    pub fn float_tensor(&self, name: &str) -> Result<&Tensor> {
        let tensor = self.tensor(name)?;
        ensure!(tensor.dtype().is_float(), "{name} must have a float dtype");
        Ok(tensor)
    }

    pub fn optional(&self, name: &str) -> Result<Option<&Tensor>> {
        self.has(name).then(|| self.tensor(name)).transpose()
    }

    pub fn tensors(&self, name: &str) -> Result<Vec<&Tensor>> {
        let items = self.value(name).items().iter();
        items.map(|item| item.as_tensor().ok_or_else(|| self.expected(name, "a list of tensors"))).collect()
    }

    /// Of a tensor, whether or not a derivative has its values.
    pub fn layout(&self, name: &str) -> Result<&Layout> {
        layout_of(self.value(name)).ok_or_else(|| self.expected(name, "a tensor"))
    }

    pub fn shape(&self, name: &str) -> Result<&[i64]> {
        Ok(shape::signed(&self.layout(name)?.shape))
    }

    pub fn int(&self, name: &str) -> Result<i64> {
        if let Value::Int(number) = *self.value(name) { Ok(number) } else { Err(self.expected(name, "an integer")) }
    }

    pub fn int_or(&self, name: &str, default: i64) -> Result<i64> {
        if self.has(name) { self.int(name) } else { Ok(default) }
    }

    /// None is an empty list, and an integer a list of one.
    pub fn ints(&self, name: &str) -> Result<Shape> {
        let items = self.value(name).items().iter().filter(|_| self.has(name));
        items
            .map(|item| if let Value::Int(int) = *item { Ok(int) } else { Err(self.expected(name, "integers")) })
            .collect()
    }

    /// The `dim` argument, counted from the front of the named tensor.
    pub fn dim_of(&self, tensor: &str) -> Result<usize> {
        shape::wrap_dim(self.int("dim")?, self.shape(tensor)?.len())
    }

    /// Some overloads take a number as a tensor of one element.
    pub fn float(&self, name: &str) -> Result<f64> {
        match self.value(name) {
            Value::Tensor(tensor) if tensor.numel() == 1 => Ok(tensor.to_vec()?[0]),
            value => value.as_number().ok_or_else(|| self.expected(name, "a number")),
        }
    }

    pub fn float_or(&self, name: &str, default: f64) -> f64 {
        self.value(name).as_number().unwrap_or(default)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.value(name).as_number().is_some_and(|number| number != 0.0)
    }

    pub fn text(&self, name: &str) -> &str {
        if let Value::Text(text) = self.value(name) { text } else { "" }
    }

    pub fn dtype_or(&self, default: DType) -> DType {
        if let Value::DType(dtype) = *self.value("dtype") { dtype } else { default }
    }

    /// Calls an op with the arguments that it shares with this one by name, and some of its own.
    pub fn call_with<const N: usize>(&self, op: &'static Op, given: [(&str, Value); N]) -> Result<Value> {
        let value_of = |parameter: &Parameter| {
            let own = given.iter().find(|(name, _)| *name == parameter.name).map(|(_, value)| value);
            let shared = self.op.position(parameter.name).map(|at| &self.values[at]);
            own.or(shared).or(parameter.default.as_ref()).cloned().unwrap_or(Value::None)
        };
        op.call(Some(&self.device), op.parameters.iter().map(value_of).collect())
    }

    /// Every tensor, in order, with what the op does to it.
    pub fn accesses(&self) -> impl Iterator<Item = (&Tensor, Access)> + Clone {
        let parameters = self.values.iter().enumerate();
        parameters.flat_map(move |(at, value)| value.tensors().map(move |tensor| (tensor, self.op.access(at, self))))
    }

    /// Where a result goes: into `self` for an in-place op, and otherwise into a new tensor.
    pub fn output(&self, shape: &[i64], dtype: DType) -> Result<Tensor> {
        if !self.op.is_in_place {
            return Tensor::unwritten(shape, dtype, &self.device);
        }
        let target = self.values[0].as_tensor().ok_or_else(|| self.expected("the first argument", "a tensor"))?;
        ensure!(target.shape() == shape, "a result of shape {shape:?} cannot be written in place");
        let kind = |dtype: DType| (dtype.is_float(), dtype != DType::Bool);
        ensure!(kind(dtype) <= kind(target.dtype()), "a result of dtype {dtype} cannot be written in place");
        Ok(target.clone())
    }

    /// `self` for an in-place op, and otherwise a copy of it, for ops that change only a part.
    pub fn self_to_update(&self) -> Result<Tensor> {
        if self.op.is_in_place { self.tensor("self").cloned() } else { self.tensor("self")?.copy() }
    }
}

pub fn layout_of(value: &Value) -> Option<&Layout> {
    match value {
        Value::Tensor(tensor) => Some(tensor.layout()),
        Value::Unsaved(layout) => Some(layout),
        _ => None,
    }
}

/// As in `aten.mm.default on f32[2, 3], f32[4, 5]`.
impl fmt::Display for Args {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_SHOWN: usize = 8;
        f.write_str(self.op.name())?;
        for (index, (tensor, _)) in self.accesses().enumerate().take(MOST_SHOWN + 1) {
            match index {
                0 => write!(f, " on {tensor:?}")?,
                MOST_SHOWN => f.write_str(", ...")?,
                _ => write!(f, ", {tensor:?}")?,
            }
        }
        Ok(())
    }
}
