//! Softmax and its logarithm.

use super::methods::methods;
use super::promotion::wide;
use crate::dispatch::{Args, Derivative, Op, Precision::Full, Value, apply, ops};
use crate::error::ensure;
use crate::{DType, Result, Tensor, launch, shape};
use gradtape_kernels::{Expr, Fold};

/// From an element less its row's greatest, that greatest, and the row's sum of exponentials.
type Finish = for<'b> fn(Expr<'b>, Expr<'b>, Expr<'b>) -> Expr<'b>;

fn normalise(args: &Args, per_row: fn(Expr) -> Expr, finish: Finish) -> Result<Tensor> {
    let input = args.input()?.to_dtype(args.dtype_or(args.input()?.dtype()))?;
    ensure!(input.dtype().is_float(), "self must have a float dtype");
    let (mask, sums) = (shape::dim_mask(&[args.int("dim")?], input.rank())?, wide(input.dtype()));
    let [most] = launch::fold([&input], &mask, [(Fold::Max, sums)], |x| x)?;
    let sum = launch::total([&input, &most], &mask, sums, |[x, most]| (x - most).exp())?;
    launch::store([&sum], [&sum], |[sum]| [per_row(sum)])?;
    let dtype = if args.flag("half_to_float") { DType::F32 } else { input.dtype() };
    launch::compute([&input, &most, &sum], dtype, |[x, most, sum]| finish(x - most, most, sum))
}

fn backward_by(op: &'static Op, d: &Derivative) -> Result<Tensor> {
    apply!(op, d.grad, d.result(0)?, d.int("dim")?, d.result(0)?.dtype())
}

/// `summed` gives what is added up along each row, from a gradient and an output.
fn backward_data(args: &Args, summed: for<'b> fn([Expr<'b>; 2]) -> Expr<'b>, finish: Finish) -> Result<Tensor> {
    let (grad, output) = (args.float_tensor("grad_output")?, args.float_tensor("output")?);
    ensure!(grad.shape() == output.shape(), "the shapes must be the same");
    let mask = shape::dim_mask(&[args.int("dim")?], grad.rank())?;
    let sum = launch::total([grad, output], &mask, wide(grad.dtype()), summed)?;
    let dtype = if let Value::DType(dtype) = *args.value("input_dtype") { dtype } else { grad.dtype() };
    launch::compute([grad, output, &sum], dtype, |[grad, output, sum]| finish(grad, output, sum))
}

fn row_sums(d: &Derivative, tensor: &Tensor) -> Result<Tensor> {
    tensor.sum_dims(&[d.int("dim")?], true)
}

ops! {
    SOFTMAX = Op::new("_softmax(self, dim, half_to_float)", |args| {
        normalise(args, |sum| 1.0 / sum, |x, _, scale| x.exp() * scale)
    })
    .grad("self", "result", |d| backward_by(&SOFTMAX_BACKWARD, d))
    .precision(Full);

    SAFE_SOFTMAX = Op::new("_safe_softmax(self, dim, dtype=None)", |args| {
        normalise(args, |sum| 1.0 / sum, |x, most, scale| (x.exp() * scale).unless(most.eq(f64::NEG_INFINITY), 0.0))
    })
    .grad("self", "result", |d| backward_by(&SOFTMAX_BACKWARD, d))
    .precision(Full);

    LOG_SOFTMAX =
        Op::new("_log_softmax(self, dim, half_to_float)", |args| normalise(args, |sum| sum.log(), |x, _, log| x - log))
            .grad("self", "result", |d| backward_by(&LOG_SOFTMAX_BACKWARD, d))
            .precision(Full);

    SOFTMAX_BACKWARD = Op::new("_softmax_backward_data(grad_output, output, dim, input_dtype)", |args| {
        backward_data(args, |[grad, y]| grad * y, |grad, y, sum| y * (grad - sum))
    })
    .symmetric_in("grad_output", "output")
    .grad("output", "grad_output output", |d| {
        let (first, y) = (d.tensor("grad_output")?, d.tensor("output")?);
        d.grad.mul(first.sub(row_sums(d, &y.mul(first)?)?)?)?.sub(first.mul(row_sums(d, &y.mul(d.grad)?)?)?)
    });

    LOG_SOFTMAX_BACKWARD = Op::new("_log_softmax_backward_data(grad_output, output, dim, input_dtype)", |args| {
        backward_data(args, |[grad, _]| grad, |grad, y, sum| grad - y.exp() * sum)
    })
    .grad("grad_output", "output", |d| d.grad.sub(row_sums(d, &d.grad.mul(d.tensor("output")?.exp()?)?)?))
    .grad("output", "grad_output output", |d| {
        row_sums(d, d.tensor("grad_output")?)?.neg()?.mul(d.tensor("output")?.exp()?)?.mul(d.grad)
    });
}

methods! {
    /// Exponentials that add up to 1 along a dimension. A row that is all `-inf` gives NaN.
    fn softmax(dim: i64) = SOFTMAX, false;
    /// [`softmax`](Tensor::softmax), but a row that is all `-inf` gives zeros, as a fully masked one should.
    fn safe_softmax(dim: i64) = SAFE_SOFTMAX;
    /// The logarithm of [`softmax`](Tensor::softmax), without its underflow.
    fn log_softmax(dim: i64) = LOG_SOFTMAX, false;
}
