//! The one way that every op takes: autocast, autograd, the recorder, and then its kernels.

mod args;
mod derivative;
mod op;
mod value;

pub(crate) use args::layout_of;
pub use op::Op;
pub(crate) use op::{Args, Derivative, Precision, ops};
pub(crate) use value::Results;
pub use value::{Number, Operand, Value};

use crate::context::{Context, unobserved};
use crate::device::Generator;
use crate::error::{ensure, error};
use crate::{DType, Device, Result, Tensor, launch};
use derivative::Pending;
use std::panic::Location;

/// Calls an op with its first arguments, and gives its results as the type that is asked for.
macro_rules! call {
    (on $device:expr, $op:expr $(, $value:expr)* $(,)?) => {
        $op.call(Some($device), vec![$(Into::<$crate::dispatch::Value>::into($value)),*])
            .and_then($crate::dispatch::Results::from_value)
    };
    ($op:expr $(, $value:expr)* $(,)?) => {
        $op.call(None, vec![$(Into::<$crate::dispatch::Value>::into($value)),*])
            .and_then($crate::dispatch::Results::from_value)
    };
}

/// [`call`] for an op that gives one tensor.
macro_rules! apply {
    ($($call:tt)*) => { std::convert::identity::<$crate::Result<$crate::Tensor>>($crate::dispatch::call!($($call)*)) };
}

pub(crate) use {apply, call};

impl Op {
    /// `device` is for ops that take no tensor.
    #[track_caller]
    pub(crate) fn call(&'static self, device: Option<&Device>, mut values: Vec<Value>) -> Result<Value> {
        let op = self.overload_for(&values);
        let omitted = &op.parameters[values.len()..];
        values.extend(omitted.iter().map(|parameter| parameter.default.clone().unwrap_or(Value::None)));
        let device = device.or_else(|| values.iter().flat_map(Value::tensors).next().map(Tensor::device));
        let device = device.ok_or_else(|| error!("{} needs at least one tensor", op.name()))?.clone();
        let generator = if op.is_random { device.next_draw() } else { Generator::default() };
        let (mut args, context) = (Args { op, values, device, generator }, Context::current());
        if context.lowering {
            return args.run();
        }
        if let Some(lower) = context.autocast {
            args.cast_inputs(lower)?;
        }
        let line = Location::caller();
        args.run_observed(&context).map_err(|error| error.at(context.lines(line).next()))
    }
}

impl Args {
    #[track_caller]
    fn cast_inputs(&mut self, lower: DType) -> Result<()> {
        let dtype = match self.op.precision {
            Precision::AsGiven => return Ok(()),
            Precision::Lower => lower,
            Precision::Full => DType::F32,
        };
        for value in self.values.iter_mut().flat_map(Value::items_mut) {
            if let Value::Tensor(tensor) = value {
                *tensor = tensor.autocast_to(dtype)?;
            }
        }
        Ok(())
    }

    #[track_caller]
    fn run_observed(self, context: &Context) -> Result<Value> {
        let device = self.device.clone();
        let refuse = |error: crate::Error| error.within(&self);
        if self.accesses().any(|(tensor, _)| !tensor.device().is(&device)) {
            return Err(device.blame(refuse(error!(
                "the tensors are on different devices; each one opened is its own, so share one"
            ))));
        }
        let pending = Pending::before(&self, context)?;
        let running = device.before_op(&self, context, pending.is_some());
        let result = unobserved(|| self.run());
        let fault = if running.is_some() && result.is_ok() { device.lock().take_fault() } else { Ok(()) };
        let result = fault.and(result).map_err(refuse);
        if result.is_ok() {
            self.accesses()
                .filter(|(_, access)| access.writes())
                .for_each(|(tensor, _)| tensor.storage().count_write());
        }
        let link = running.and_then(|running| device.after_op(running, &self, &result));
        let result = result?;
        if link.is_some() {
            device.recheck(&self, &result, || self.run());
        }
        if let (true, Some(base)) = (self.op.is_view && self.op.differentiable_results > 0, self.values[0].as_tensor())
        {
            result.tensors().for_each(|view| view.become_view_of(base, context.grad));
        }
        if let Some(pending) = pending {
            pending.attach(self, &result, link);
        }
        Ok(result)
    }

    /// Runs the op's definition, and puts its results where its kind promises: in `self`, or in memory of their own.
    fn run(&self) -> Result<Value> {
        let mut result = (self.op.forward)(self)?;
        if self.op.is_view {
            return Ok(result);
        }
        if let (true, Some(computed)) = (self.op.is_in_place, result.as_tensor()) {
            let target = self.output(computed.shape(), computed.dtype())?;
            if !computed.is(&target) {
                launch::copy(computed, &target)?;
            }
            return Ok(target.into());
        }
        ensure!(!self.op.is_in_place, "this op cannot work in place");
        for value in result.items_mut() {
            if let Value::Tensor(tensor) = value
                && !(tensor.is_sole_owner() && tensor.is_whole())
            {
                *tensor = launch::duplicate(tensor)?;
            }
        }
        Ok(result)
    }
}

impl Tensor {
    /// Autocast leaves `f64` and integers alone.
    #[track_caller]
    pub(crate) fn autocast_to(&self, dtype: DType) -> Result<Tensor> {
        let is_eligible = matches!(self.dtype(), DType::F16 | DType::BF16 | DType::F32);
        if is_eligible { self.to_dtype(dtype) } else { Ok(self.clone()) }
    }
}
