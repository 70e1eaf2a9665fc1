//! Random numbers. Each element's depends only on the seed, the number of the draw, and its row-major position.

use super::factories::{blank, like};
use super::methods::methods;
use crate::dispatch::{Args, Op, apply, call, ops};
use crate::error::ensure;
use crate::launch::{self, Exprs};
use crate::{DType, Device, Result, Tensor, bf16, f16};
use gradtape_kernels::{Builder, Class, Expr};
use std::f64::consts::TAU;

/// `number` is 0 or 1, since an op has two draws.
fn draw<'b>(builder: &'b Builder, args: &Args, number: u64, class: Class) -> Expr<'b> {
    builder.random(args.generator.seed, args.generator.draw.wrapping_add(number), class)
}

fn write(target: Tensor, formula: impl for<'b> Fn(&'b Builder) -> Expr<'b>) -> Result<Tensor> {
    launch::map(&[&target], &[], &|builder, _| Exprs::from_slice(&[formula(builder)])).map(|()| target)
}

fn float_target(args: &Args) -> Result<Tensor> {
    let target = if args.op.is_in_place { args.input()?.clone() } else { blank(args, DType::F32)? };
    ensure!(target.dtype().is_float(), "it is not defined for {}", target.dtype());
    Ok(target)
}

fn uniform(args: &Args) -> Result<Tensor> {
    let (target, from, to) = (float_target(args)?, args.float_or("from", 0.0), args.float_or("to", 1.0));
    ensure!((0.0..=target.dtype().largest()).contains(&(to - from)), "no numbers can be drawn from {from} up to {to}");
    let epsilon = match target.dtype() {
        DType::F16 => f16::EPSILON.into(),
        DType::BF16 => bf16::EPSILON.into(),
        DType::F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    };
    // This rounds to the last value below `to`. Anything greater could round to `to` itself.
    let (highest, class) = ((to - 0.7 * epsilon * to.abs()).max(from), target.class());
    write(target, |builder| draw(builder, args, 0, class).mul_add(to - from, from).min(highest))
}

/// By the Box-Muller transform.
fn normal(args: &Args) -> Result<Tensor> {
    let (target, mean, deviation) = (float_target(args)?, args.float_or("mean", 0.0), args.float_or("std", 1.0));
    ensure!(deviation >= 0.0, "std must not be negative");
    let class = target.class();
    write(target, |builder| {
        let radius = ((1.0 - draw(builder, args, 0, class)).log() * -2.0).sqrt();
        (radius * (draw(builder, args, 1, class) * TAU).cos()).mul_add(deviation, mean)
    })
}

fn probability(args: &Args) -> Result<f64> {
    let chance = args.float("p")?;
    ensure!((0.0..=1.0).contains(&chance), "a probability must lie between 0 and 1, and this is {chance}");
    Ok(chance)
}

fn integers(args: &Args) -> Result<Tensor> {
    let (low, high) = (args.int("low")?, args.int("high")?);
    let count = high.checked_sub(low).unwrap_or(0);
    ensure!(count > 0, "no integers can be drawn from {low} up to {high}");
    let target = blank(args, DType::I64)?;
    let (dtype, (least, most)) = (target.dtype(), (low as f64, (high - 1) as f64));
    let lowest = if dtype == DType::U8 { 0.0 } else { -dtype.largest() - 1.0 };
    ensure!(lowest <= least && most <= dtype.largest(), "{dtype} cannot hold the integers from {low} up to {high}");
    write(target, |builder| {
        let [positive, count, low] = [i64::MAX, count, low].map(|number| builder.int(number, Class::I64));
        (draw(builder, args, 0, Class::I64) & positive) % count + low
    })
}

fn dropout_scale(args: &Args) -> Result<f64> {
    Ok(match probability(args)? {
        _ if args.has("train") && !args.flag("train") => 1.0,
        1.0 => 0.0,
        chance => 1.0 / (1.0 - chance),
    })
}

fn dropout(args: &Args) -> Result<[Tensor; 2]> {
    let (input, scale) = (args.float_tensor("input")?, dropout_scale(args)?);
    let chance = if scale == 1.0 { 0.0 } else { probability(args)? };
    let (output, mask) = (args.output(input.shape(), input.dtype())?, args.output(input.shape(), DType::Bool)?);
    launch::store([&output, &mask], [input], |[x]| {
        let is_kept = draw(x.builder(), args, 0, Class::F32).ge(chance);
        [x * x.like(0.0).unless(is_kept, scale), is_kept]
    })?;
    Ok([output, mask])
}

ops! {
    RAND = Op::new("rand(size, *, dtype=None)", uniform).random();
    RANDN = Op::new("randn(size, *, dtype=None)", normal).random();
    RAND_LIKE = like(Op::new("rand_like(self, *, dtype=None)", uniform)).random();
    RANDN_LIKE = like(Op::new("randn_like(self, *, dtype=None)", normal)).random();
    RANDINT = Op::new("randint.low(low, high, size, *, dtype=None)", integers).random();
    UNIFORM = Op::new("uniform_(self, from=0.0, to=1.0)", uniform).overwriting().random();
    NORMAL = Op::new("normal_(self, mean=0.0, std=1.0)", normal).overwriting().random();

    BERNOULLI = Op::new("bernoulli_.float(self, p=0.5)", |args| {
        let chance = probability(args)?;
        write(args.input()?.clone(), |builder| draw(builder, args, 0, Class::F32).lt(chance))
    })
    .overwriting()
    .random();

    RANDPERM = Op::new("randperm(n, *, dtype=None)", |args| {
        let keys = launch::generate(&[args.int("n")?], DType::I64, &args.device, |builder| {
            draw(builder, args, 0, Class::I64)
        })?;
        launch::sorting_positions(&keys, 0, false)?.to_dtype(args.dtype_or(DType::I64))
    })
    .random();

    DROPOUT = Op::new("native_dropout(input, p, train)", dropout)
        .grad("input", "result1", |d| apply!(DROPOUT_BACKWARD, d.grad, d.result(1)?, dropout_scale(d)?))
        .differentiable_results(1)
        .pointwise()
        .random();

    DROPOUT_BACKWARD = Op::new("native_dropout_backward(grad_output, mask, scale)", |args| {
        let (grad, scale) = (args.float_tensor("grad_output")?, args.float("scale")?);
        launch::compute([grad, args.tensor("mask")?], grad.dtype(), |[grad, mask]| {
            grad * grad.like(0.0).unless(mask, scale)
        })
    })
    .symmetric_in("grad_output", "mask")
    .pointwise();
}

methods! {
    /// Uniform numbers in [0, 1), of the same shape and dtype.
    fn rand_like() = RAND_LIKE;
    /// Standard normal numbers of the same shape and dtype.
    fn randn_like() = RANDN_LIKE;
    /// Overwrites it with uniform numbers.
    fn uniform_(from: f64, to: f64) -> () = UNIFORM;
    /// Overwrites it with normal numbers.
    fn normal_(mean: f64, std: f64) -> () = NORMAL;
    /// Overwrites each element with 1 by this chance, and otherwise with 0.
    fn bernoulli_(chance: f64) -> () = BERNOULLI;
}

impl Tensor {
    /// Uniform numbers in [0, 1).
    #[track_caller]
    pub fn rand(shape: &[i64], dtype: DType, device: &Device) -> Result<Tensor> {
        apply!(on device, RAND, shape, dtype)
    }

    /// Standard normal numbers.
    #[track_caller]
    pub fn randn(shape: &[i64], dtype: DType, device: &Device) -> Result<Tensor> {
        apply!(on device, RANDN, shape, dtype)
    }

    /// Uniform `i64` from `low` up to `high`, which is left out.
    #[track_caller]
    pub fn randint(low: i64, high: i64, shape: &[i64], device: &Device) -> Result<Tensor> {
        apply!(on device, RANDINT, low, high, shape)
    }

    /// The numbers below `count`, shuffled.
    #[track_caller]
    pub fn randperm(count: i64, device: &Device) -> Result<Tensor> {
        apply!(on device, RANDPERM, count)
    }

    /// Zeroes each element by this chance, and scales the others up to keep the mean. Unlike
    /// [`nn::Dropout`](crate::nn::Dropout), it does so outside training too.
    #[track_caller]
    pub fn dropout(&self, chance: f64) -> Result<Tensor> {
        if chance == 0.0 {
            return Ok(self.clone());
        }
        let [output, _mask] = call!(DROPOUT, self, chance, true)?;
        Ok(output)
    }
}
