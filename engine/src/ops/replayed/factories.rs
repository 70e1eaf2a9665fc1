//! More ways to make a tensor, and assertions.

use crate::dispatch::{Args, Op, ops};
use crate::error::ensure;
use crate::ops::factories::{filled, identity, like, range};
use crate::ops::promotion::wide;
use crate::tensor::class_of;
use crate::{DType, Result, Tensor, launch};
use gradtape_kernels::Class;

/// Of `size`, or else the shape of `self`. Memory that PyTorch leaves unwritten is zeros.
fn constant(schema: &'static str, value: i64) -> Op {
    let op = Op::new(schema, move |args| {
        let model = args.optional("self")?;
        let shape = if args.op.position("size").is_some() {
            args.ints("size")?
        } else {
            model.map_or(&[][..], Tensor::shape).into()
        };
        let given = ["fill_value", "value", "s"].into_iter().find(|name| args.op.position(name).is_some());
        let value = given.map_or(value.into(), |name| args.value(name).clone());
        filled(&shape, &value, args.dtype_or(model.map_or(DType::F32, Tensor::dtype)), &args.device)
    });
    if op.position("self").is_some() { like(op) } else { op }
}

fn evenly_spaced(args: &Args) -> Result<Tensor> {
    let (start, end, steps) = (args.float("start")?, args.float("end")?, args.int("steps")?);
    let (dtype, stride) = (args.dtype_or(DType::F32), (end - start) / (steps.max(2) - 1) as f64);
    let class = if dtype.is_float() { class_of(wide(dtype)) } else { Class::F64 };
    launch::generate(&[steps], dtype, &args.device, |builder| {
        let at = builder.coordinate(0).cast(class);
        // Each end is reached exactly.
        let from_end = (at - (steps as f64 - 1.0)).mul_add(stride, end);
        let value = at.mul_add(stride, start).unless(at.ge((steps / 2).max(1) as f64), from_end);
        if args.has("base") { value.like(args.float_or("base", 10.0)).pow(value) } else { value }
    })
}

fn assertion(args: &Args) -> Result<()> {
    ensure!(args.input()?.item()? != 0.0, "assertion failed: {}", args.text("assert_msg"));
    Ok(())
}

fn check_all(condition: Tensor, complaint: &str) -> Result<()> {
    ensure!(condition.all()?.item()? != 0.0, "{complaint}");
    Ok(())
}

/// Each class waits an exponential time at its own rate, and the first to arrive are drawn.
fn multinomial(args: &Args) -> Result<Tensor> {
    let (weights, count) = (args.wide("self")?, args.int("num_samples")?);
    ensure!(matches!(weights.rank(), 1 | 2) && count > 0, "it draws at least one sample, from a vector or a matrix");
    check_all(weights.isfinite()?.logical_and(weights.ge(0)?)?, "a probability is infinite, NaN or negative")?;
    check_all(weights.sum_dims(&[-1], false)?.gt(0)?, "the probabilities of a row are all 0")?;
    let speeds = |weights: &Tensor| weights.div(weights.rand_like()?.log()?.neg()?);
    if !args.flag("replacement") {
        return Ok(speeds(&weights)?.topk(count, -1)?[1].clone());
    }
    let rows = weights.unsqueeze(-2)?;
    speeds(&rows.expand(&crate::shape::with_size(rows.shape(), rows.rank() - 2, count))?)?.argmax(-1, false)
}

fn bernoulli(args: &Args) -> Result<Tensor> {
    let chances = args.float_tensor("self")?;
    check_all(chances.ge(0)?.logical_and(chances.le(1)?)?, "a probability must lie between 0 and 1")?;
    args.like("self", chances.rand_like()?.lt(chances)?)
}

fn normal(args: &Args) -> Result<Tensor> {
    let (mean, deviation) = (args.value("mean"), args.float_tensor("std")?);
    check_all(deviation.ge(0)?, "std must not be negative or NaN")?;
    deviation.add(mean)?.randn_like()?.mul(deviation)?.add(mean)
}

ops! {
    EMPTY = constant("empty.memory_format(size, *, dtype=None)", 0);
    EMPTY_LIKE = constant("empty_like(self, *, dtype=None)", 0);
    NEW_EMPTY = constant("new_empty(self, size, *, dtype=None)", 0);
    NEW_ZEROS = constant("new_zeros(self, size, *, dtype=None)", 0);
    NEW_ONES = constant("new_ones(self, size, *, dtype=None)", 1);
    NEW_FULL = constant("new_full(self, size, fill_value, *, dtype=None)", 0);
    FILL = constant("fill.Scalar(self, value)", 0);
    SCALAR_TENSOR = constant("scalar_tensor(s, *, dtype=None)", 0);
    ARANGE = Op::new("arange(end, *, dtype=None)", range);
    LINSPACE = Op::new("linspace(start, end, steps, *, dtype=None)", evenly_spaced);
    LOGSPACE = Op::new("logspace(start, end, steps, base=10.0, *, dtype=None)", evenly_spaced);
    EYE = Op::new("eye.m(n, m, *, dtype=None)", |args| identity(args, [args.int("n")?, args.int("m")?]));

    ASSERT = Op::new("_assert_async(self)", assertion);
    ASSERT_WITH_MESSAGE = Op::new("_assert_async.msg(self, assert_msg)", assertion);

    // A replay takes what these drew from the trace. They run where they refused their arguments, as they do a NaN.
    MULTINOMIAL = Op::new("multinomial(self, num_samples, replacement=False)", multinomial);
    BERNOULLI = Op::new("bernoulli(self)", bernoulli);
    NORMAL = Op::new("normal.Tensor_Tensor(mean, std)", normal);
}
