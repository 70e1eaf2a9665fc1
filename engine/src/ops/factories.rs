//! Ops that make a tensor from nothing but a shape.

use super::methods::methods;
use super::promotion::{check_fits, common, wide};
use crate::dispatch::{Args, Op, Value, apply, ops};
use crate::error::ensure;
use crate::launch::{self, Exprs};
use crate::tensor::class_of;
use crate::{DType, Device, Number, Result, Tensor};
use gradtape_kernels::Class;
use gradtape_recorder::format::Access;

pub(super) fn fill(target: &Tensor, value: &Value) -> Result<()> {
    ensure!(value.as_number().is_some(), "the value must be a number");
    check_fits(value, target.dtype())?;
    launch::map(&[target], &[], &|builder, _| Exprs::from_slice(&[value.constant(builder, target.class())]))
}

pub(super) fn filled(shape: &[i64], value: &Value, dtype: DType, device: &Device) -> Result<Tensor> {
    let tensor = Tensor::unwritten(shape, dtype, device)?;
    fill(&tensor, value).map(|()| tensor)
}

/// A tensor for a factory to write: of the given `size`, or like `self`.
pub(super) fn blank(args: &Args, usual: DType) -> Result<Tensor> {
    match args.optional("self")? {
        Some(model) => Tensor::unwritten(model.shape(), args.dtype_or(model.dtype()), &args.device),
        None => Tensor::unwritten(&args.ints("size")?, args.dtype_or(usual), &args.device),
    }
}

/// Of `self`, only the shape and dtype count.
pub(super) fn like(op: Op) -> Op {
    op.with_access("self", Access::Ignore).constant()
}

fn constant(schema: &'static str, value: Option<f64>) -> Op {
    Op::new(schema, move |args| {
        let value = value.map_or_else(|| args.value("fill_value").clone(), Value::Float);
        let tensor = blank(args, common(std::iter::once(&value)))?;
        fill(&tensor, &value).map(|()| tensor)
    })
}

pub(super) fn range(args: &Args) -> Result<Tensor> {
    let (start, end, step) = (args.float_or("start", 0.0), args.float("end")?, args.float_or("step", 1.0));
    // Floats skip whole numbers beyond 2^53.
    let span = match (args.int_or("start", 0), args.int("end")) {
        (Ok(start), Ok(end)) => (i128::from(end) - i128::from(start)) as f64,
        _ => end - start,
    };
    let length = (span / step).ceil();
    ensure!(length.is_finite() && span / step >= 0.0, "steps of {step} do not lead from {start} to {end}");
    let bounds =
        [args.value("start"), args.value("end"), if args.has("step") { args.value("step") } else { &Value::Int(1) }];
    let dtype = args.dtype_or(common(bounds.into_iter()));
    ensure!(dtype != DType::Bool, "it is not defined for bool");
    let class = class_of(wide(dtype));
    launch::generate(&[length as i64], dtype, &args.device, |builder| {
        builder
            .coordinate(0)
            .cast(class)
            .mul_add(bounds[2].constant(builder, class), bounds[0].constant(builder, class))
    })
}

pub(super) fn identity(args: &Args, shape: [i64; 2]) -> Result<Tensor> {
    launch::generate(&shape, args.dtype_or(DType::F32), &args.device, |builder| {
        builder.coordinate(0).eq(builder.coordinate(1)).cast(Class::I64)
    })
}

ops! {
    ZEROS = constant("zeros(size, *, dtype=None)", Some(0.0));
    ONES = constant("ones(size, *, dtype=None)", Some(1.0));
    FULL = constant("full(size, fill_value, *, dtype=None)", None);
    ZEROS_LIKE = like(constant("zeros_like(self, *, dtype=None)", Some(0.0)));
    ONES_LIKE = like(constant("ones_like(self, *, dtype=None)", Some(1.0)));
    FULL_LIKE = like(constant("full_like(self, fill_value, *, dtype=None)", None));
    ARANGE = Op::new("arange.start_step(start, end, step=1, *, dtype=None)", range);
    EYE = Op::new("eye(n, *, dtype=None)", |args| identity(args, [args.int("n")?; 2]));
}

methods! {
    /// Zeros of the same shape and dtype.
    fn zeros_like() = ZEROS_LIKE;
    /// Ones of the same shape and dtype.
    fn ones_like() = ONES_LIKE;
    /// One value, in the same shape and dtype.
    fn full_like(value: impl Number) = FULL_LIKE;
}

impl Tensor {
    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: &[i64], dtype: DType, device: &Device) -> Result<Tensor> {
        apply!(on device, ZEROS, shape, dtype)
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(shape: &[i64], dtype: DType, device: &Device) -> Result<Tensor> {
        apply!(on device, ONES, shape, dtype)
    }

    /// A tensor of one value.
    #[track_caller]
    pub fn full(shape: &[i64], value: impl Number, dtype: DType, device: &Device) -> Result<Tensor> {
        apply!(on device, FULL, shape, value, dtype)
    }

    /// The whole numbers from `start` up to `end`, which is left out.
    #[track_caller]
    pub fn arange(start: i64, end: i64, dtype: DType, device: &Device) -> Result<Tensor> {
        apply!(on device, ARANGE, start, end, 1, dtype)
    }

    /// The identity matrix.
    #[track_caller]
    pub fn eye(size: i64, dtype: DType, device: &Device) -> Result<Tensor> {
        apply!(on device, EYE, size, dtype)
    }
}
