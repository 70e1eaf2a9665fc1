//! Elementwise arithmetic on two or three operands.

use super::methods::methods;
use super::pointwise::{Typing::*, pointwise};
use crate::dispatch::{Args, Derivative, Precision, Value, apply, ops};
use crate::{Number, Operand, Result, Tensor};
use gradtape_kernels::Expr;

/// Spares an op where the factor is 1.
pub(super) fn scaled(tensor: &Tensor, factor: f64) -> Result<Tensor> {
    if factor == 1.0 { Ok(tensor.clone()) } else { tensor.mul(factor) }
}

/// Whether a remainder has another sign than the divisor, so that rounding down differs from truncating.
fn is_off<'b>(remainder: Expr<'b>, divisor: Expr<'b>) -> Expr<'b> {
    remainder.ne(0.0) & (remainder.lt(0.0) ^ divisor.lt(0.0))
}

fn floor_divide<'b>([x, y]: [Expr<'b>; 2], _: &Args) -> Expr<'b> {
    let remainder = x % y;
    let exact = (x - remainder) / y;
    exact.unless(is_off(remainder, y), exact - 1.0).round().unless(y.eq(0.0), x / y)
}

/// The exponents that have exact forms take them, as in PyTorch.
fn power<'b>([x, y]: [Expr<'b>; 2], args: &Args) -> Expr<'b> {
    match args.value("exponent").as_number().filter(|_| x.class().is_float()) {
        Some(2.0) => x * x,
        Some(3.0) => x * x * x,
        Some(0.5) => x.sqrt(),
        Some(-0.5) => 1.0 / x.sqrt(),
        Some(-1.0) => 1.0 / x,
        Some(-2.0) => 1.0 / (x * x),
        _ => x.pow(y),
    }
}

fn power_by_base(d: &Derivative) -> Result<Tensor> {
    let Value::Tensor(exponent) = d.value("exponent") else {
        let exponent = d.float("exponent")?;
        return if exponent == 0.0 {
            d.grad.zeros_like()
        } else {
            d.grad.mul(d.input()?.pow(exponent - 1.0)?.mul(exponent)?)
        };
    };
    d.grad.mul(exponent.mul(d.input()?.pow(exponent.sub(1)?)?)?)?.masked_fill(&exponent.eq(0)?, 0)
}

fn power_by_exponent(d: &Derivative) -> Result<Tensor> {
    let (result, exponent) = (d.result(0)?, d.tensor("exponent")?);
    let base = match d.value("self") {
        Value::Tensor(base) => base.to_dtype(result.dtype())?,
        _ => Tensor::full(&[], d.float("self")?, result.dtype(), &d.device)?,
    };
    let is_flat = base.eq(0)?.logical_and(exponent.ge(0)?)?;
    d.grad.mul(result.mul(base.log()?)?.masked_fill(&is_flat, 0)?)
}

/// Each end is reached exactly.
pub(super) fn lerp<'b>(start: Expr<'b>, end: Expr<'b>, weight: Expr<'b>) -> Expr<'b> {
    let is_near_start = weight.abs().lt(0.5);
    (weight - 1.0).unless(is_near_start, weight).mul_add(end - start, end.unless(is_near_start, start))
}

/// The gradient of an operand of `maximum` or `minimum`. A tie shares it.
fn unless_beaten(d: &Derivative, is_beaten: Tensor) -> Result<Tensor> {
    let is_tie = d.input()?.eq(d.value("other"))?;
    is_tie.choose(d.grad.div(2)?, d.grad)?.masked_fill(&is_beaten, 0)
}

fn inverse_squared_radius(d: &Derivative) -> Result<Tensor> {
    let (y, x) = (d.input()?, d.tensor("other")?);
    let squared = y.mul(y)?.add(x.mul(x)?)?;
    squared.reciprocal()?.masked_fill(&squared.eq(0)?, 0)
}

ops! {
    ADD = pointwise("add.Tensor(self, other, *, alpha=1)", Any, |[x, y, alpha], _| y.mul_add(alpha, x))
        .passes_grad("self")
        .grad("other", "", |d| scaled(d.grad, d.float("alpha")?))
        .or_with_number("other", "Scalar");

    SUB = pointwise("sub.Tensor(self, other, *, alpha=1)", Numbers, |[x, y, alpha], _| y.mul_add(-alpha, x))
        .passes_grad("self")
        .grad("other", "", |d| scaled(&d.grad.neg()?, d.float("alpha")?))
        .or_with_number("other", "Scalar");

    RSUB = pointwise("rsub.Tensor(self, other, *, alpha=1)", Numbers, |[x, y, alpha], _| x.mul_add(-alpha, y))
        .grad("self", "", |d| scaled(&d.grad.neg()?, d.float("alpha")?))
        .passes_grad("other")
        .or_with_number("other", "Scalar");

    MUL = pointwise("mul.Tensor(self, other)", Any, |[x, y], _| x * y)
        .grad("self", "other", |d| d.grad.mul(d.value("other")))
        .grad("other", "self", |d| d.grad.mul(d.value("self")))
        .or_with_number("other", "Scalar");

    DIV = pointwise("div.Tensor(self, other)", ToFloat, |[x, y], _| x / y)
        .grad("self", "other", |d| d.grad.div(d.value("other")))
        .grad("other", "self other", |d| d.grad.neg()?.mul(d.input()?.div(d.value("other"))?.div(d.value("other"))?))
        .or_with_number("other", "Scalar");

    FLOOR_DIVIDE = pointwise("floor_divide(self, other)", Numbers, floor_divide).constant();

    REMAINDER = pointwise("remainder.Tensor(self, other)", Numbers, |[x, y], _| {
        let truncated = x % y;
        truncated.unless(is_off(truncated, y), truncated + y)
    })
    .passes_grad("self")
    .grad("other", "self other", |d| d.grad.neg()?.mul(d.input()?.floor_divide(d.value("other"))?))
    .or_with_number("other", "Scalar");

    POW = pointwise("pow.Tensor_Tensor(self, exponent)", Any, power)
        .grad("self", "self exponent", power_by_base)
        .grad("exponent", "self exponent result", power_by_exponent)
        .precision(Precision::Full)
        .or_with_number("exponent", "Tensor_Scalar");

    POW_OF_NUMBER = pointwise("pow.Scalar(self, exponent)", Any, power)
        .grad("exponent", "exponent result", power_by_exponent)
        .precision(Precision::Full);

    ATAN2 = pointwise("atan2(self, other)", ToFloat, |[y, x], _| y.atan2(x))
        .grad("self", "self other", |d| d.grad.mul(d.value("other"))?.mul(inverse_squared_radius(d)?))
        .grad("other", "self other", |d| d.grad.mul(d.input()?.neg()?)?.mul(inverse_squared_radius(d)?));

    MAXIMUM = pointwise("maximum(self, other)", Any, |[x, y], _| x.max(y))
        .grad("self", "self other", |d| unless_beaten(d, d.input()?.lt(d.value("other"))?))
        .grad("other", "self other", |d| unless_beaten(d, d.input()?.gt(d.value("other"))?));

    MINIMUM = pointwise("minimum(self, other)", Any, |[x, y], _| x.min(y))
        .grad("self", "self other", |d| unless_beaten(d, d.input()?.gt(d.value("other"))?))
        .grad("other", "self other", |d| unless_beaten(d, d.input()?.lt(d.value("other"))?));

    LERP = pointwise("lerp.Tensor(self, end, weight)", Floats, |[start, end, weight], _| lerp(start, end, weight))
        .grad("self", "weight", |d| match d.value("weight") {
            Value::Tensor(weight) => d.grad.mul(weight.rsub(1)?),
            _ => d.grad.mul(1.0 - d.float("weight")?),
        })
        .grad("end", "weight", |d| d.grad.mul(d.value("weight")))
        .grad("weight", "self end", |d| d.grad.mul(d.tensor("end")?.sub(d.input()?)?))
        .or_with_number("weight", "Scalar");

    ADDCMUL =
        pointwise("addcmul(self, tensor1, tensor2, *, value=1)", Numbers, |[x, a, b, value], _| x + value * a * b)
            .passes_grad("self")
            .grad("tensor1", "tensor2", |d| d.grad.mul(scaled(d.tensor("tensor2")?, d.float("value")?)?))
            .grad("tensor2", "tensor1", |d| d.grad.mul(scaled(d.tensor("tensor1")?, d.float("value")?)?));

    ADDCDIV =
        pointwise("addcdiv(self, tensor1, tensor2, *, value=1)", ToFloat, |[x, a, b, value], _| x + value * a / b)
            .passes_grad("self")
            .grad("tensor1", "tensor2", |d| d.grad.mul(scaled(&d.tensor("tensor2")?.reciprocal()?, d.float("value")?)?))
            .grad("tensor2", "tensor1 tensor2", |d| {
                let (a, b) = (d.tensor("tensor1")?, d.tensor("tensor2")?);
                d.grad.neg()?.mul(scaled(a, d.float("value")?)?.div(b.mul(b)?)?)
            });
}

methods! {
    /// `self + other`.
    fn add(other: impl Operand) = ADD;
    /// `self += other`.
    fn add_(other: impl Operand) -> () = ADD.in_place();
    /// `self += alpha * other`: PyTorch's `add_` with an `alpha`.
    fn add_scaled_(other: &Tensor, alpha: impl Number) -> () = ADD.in_place();
    /// `self - other`.
    fn sub(other: impl Operand) = SUB;
    /// `self -= other`.
    fn sub_(other: impl Operand) -> () = SUB.in_place();
    /// `other - self`.
    fn rsub(other: impl Operand) = RSUB;
    /// `self * other`.
    fn mul(other: impl Operand) = MUL;
    /// `self *= other`.
    fn mul_(other: impl Operand) -> () = MUL.in_place();
    /// `self / other`, which is a float even for integers.
    fn div(other: impl Operand) = DIV;
    /// `self /= other`.
    fn div_(other: impl Operand) -> () = DIV.in_place();
    /// The quotient rounded down. An integer divided by 0 gives 0.
    fn floor_divide(other: impl Operand) = FLOOR_DIVIDE;
    /// What [`floor_divide`](Tensor::floor_divide) leaves, which has the divisor's sign.
    fn remainder(other: impl Operand) = REMAINDER;
    /// `self` to a power.
    fn pow(exponent: impl Operand) = POW;
    /// The angle of the point (`x`, `self`).
    fn atan2(x: &Tensor) = ATAN2;
    /// The greater of each pair, or NaN if either is.
    fn maximum(other: &Tensor) = MAXIMUM;
    /// The lesser of each pair, or NaN if either is.
    fn minimum(other: &Tensor) = MINIMUM;
    /// `self + weight * (end - self)`.
    fn lerp(end: &Tensor, weight: impl Operand) = LERP;
    /// `self += weight * (end - self)`.
    fn lerp_(end: &Tensor, weight: impl Operand) -> () = LERP.in_place();
    /// `self + value * a * b`.
    fn addcmul(a: &Tensor, b: &Tensor, value: impl Number) = ADDCMUL;
    /// `self += value * a * b`.
    fn addcmul_(a: &Tensor, b: &Tensor, value: impl Number) -> () = ADDCMUL.in_place();
    /// `self + value * a / b`.
    fn addcdiv(a: &Tensor, b: &Tensor, value: impl Number) = ADDCDIV;
    /// `self += value * a / b`.
    fn addcdiv_(a: &Tensor, b: &Tensor, value: impl Number) -> () = ADDCDIV.in_place();
}

impl Tensor {
    /// A number to the power of each element: `torch.pow(base, self)`.
    #[track_caller]
    pub fn power_of(&self, base: impl Number) -> Result<Tensor> {
        apply!(POW_OF_NUMBER, base, self)
    }
}
