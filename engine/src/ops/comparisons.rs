//! Comparisons, logic, and the ops that choose between values.

use super::copies::check_single_value;
use super::methods::methods;
use super::pointwise::{Typing::*, pointwise};
use crate::dispatch::{Args, Derivative, Op, ops};
use crate::{Number, Operand, Result, Tensor};
use gradtape_kernels::{Class, Expr};

fn comparison(schema: &'static str, formula: for<'b> fn([Expr<'b>; 2], &Args) -> Expr<'b>) -> Op {
    pointwise(schema, Test, formula).constant().or_with_number("other", "Scalar")
}

fn truth(x: Expr<'_>) -> Expr<'_> {
    x.cast(Class::Bool)
}

fn is_inf(x: Expr<'_>) -> Expr<'_> {
    x.cast(x.class().max(Class::F32)).abs().eq(f64::INFINITY)
}

fn clamp<'b>([x, min, max]: [Expr<'b>; 3], args: &Args) -> Expr<'b> {
    let raised = if args.has("min") { x.max(min) } else { x };
    if args.has("max") { raised.min(max) } else { raised }
}

/// A value on a bound has no gradient.
fn within_bounds(d: &Derivative) -> Result<Tensor> {
    let above = d.has("min").then(|| d.input()?.gt(d.value("min"))).transpose()?;
    let below = d.has("max").then(|| d.input()?.lt(d.value("max"))).transpose()?;
    match (above, below) {
        (Some(above), Some(below)) => above.logical_and(below)?.choose(d.grad, 0),
        (Some(inside), None) | (None, Some(inside)) => inside.choose(d.grad, 0),
        (None, None) => Ok(d.grad.clone()),
    }
}

fn nan_to_num<'b>([x]: [Expr<'b>; 1], args: &Args) -> Expr<'b> {
    let largest = args.input().map_or(0.0, |input| input.dtype().largest());
    let [nan, high, low] =
        [("nan", 0.0), ("posinf", largest), ("neginf", -largest)].map(|(name, usual)| args.float_or(name, usual));
    match x.class().is_float() {
        true => x.unless(x.is_nan(), nan).unless(x.eq(f64::INFINITY), high).unless(x.eq(f64::NEG_INFINITY), low),
        false => x,
    }
}

ops! {
    EQ = comparison("eq.Tensor(self, other)", |[x, y], _| x.eq(y));
    NE = comparison("ne.Tensor(self, other)", |[x, y], _| x.ne(y));
    LT = comparison("lt.Tensor(self, other)", |[x, y], _| x.lt(y));
    LE = comparison("le.Tensor(self, other)", |[x, y], _| x.le(y));
    GT = comparison("gt.Tensor(self, other)", |[x, y], _| x.gt(y));
    GE = comparison("ge.Tensor(self, other)", |[x, y], _| x.ge(y));

    ISNAN = pointwise("isnan(self)", Test, |[x], _| x.is_nan()).constant();
    ISINF = pointwise("isinf(self)", Test, |[x], _| is_inf(x)).constant();
    ISFINITE = pointwise("isfinite(self)", Test, |[x], _| !(is_inf(x) | x.is_nan())).constant();

    LOGICAL_NOT = pointwise("logical_not(self)", Test, |[x], _| !truth(x)).constant();
    LOGICAL_AND = pointwise("logical_and(self, other)", Test, |[x, y], _| truth(x) & truth(y)).constant();
    LOGICAL_OR = pointwise("logical_or(self, other)", Test, |[x, y], _| truth(x) | truth(y)).constant();

    BITWISE_NOT = pointwise("bitwise_not(self)", Bits, |[x], _| !x);
    BITWISE_AND =
        pointwise("bitwise_and.Tensor(self, other)", Bits, |[x, y], _| x & y).or_with_number("other", "Scalar");
    BITWISE_OR = pointwise("bitwise_or.Tensor(self, other)", Bits, |[x, y], _| x | y).or_with_number("other", "Scalar");
    BITWISE_XOR =
        pointwise("bitwise_xor.Tensor(self, other)", Bits, |[x, y], _| x ^ y).or_with_number("other", "Scalar");

    WHERE = pointwise("where.self(condition, self, other)", Any, |[condition, x, y], _| y.unless(condition, x))
        .grad("self", "condition", |d| d.tensor("condition")?.choose(d.grad, 0))
        .grad("other", "condition", |d| d.tensor("condition")?.choose(0, d.grad));

    MASKED_FILL =
        pointwise("masked_fill.Tensor(self, mask, value)", First, |[x, mask, value], _| x.unless(mask, value))
            .checking(check_single_value)
            .grad("self", "mask", |d| d.grad.masked_fill(d.tensor("mask")?, 0))
            .grad("value", "mask", |d| d.tensor("mask")?.choose(d.grad, 0))
            .or_with_number("value", "Scalar");

    CLAMP = pointwise("clamp(self, min=None, max=None)", Any, clamp).grad("self", "self", within_bounds);
    CLAMP_MIN = pointwise("clamp_min(self, min)", Any, |[x, min], _| x.max(min)).grad("self", "self", within_bounds);
    CLAMP_MAX = pointwise("clamp_max(self, max)", Any, |[x, max], _| x.min(max)).grad("self", "self", within_bounds);

    NAN_TO_NUM =
        pointwise("nan_to_num(self, nan=None, posinf=None, neginf=None)", Any, nan_to_num)
            .grad("self", "self", |d| d.grad.mul(d.input()?.isfinite()?));
}

methods! {
    /// `self == other`, element by element.
    fn eq(other: impl Operand) = EQ;
    /// `self != other`, which holds for a NaN.
    fn ne(other: impl Operand) = NE;
    /// `self < other`.
    fn lt(other: impl Operand) = LT;
    /// `self <= other`.
    fn le(other: impl Operand) = LE;
    /// `self > other`.
    fn gt(other: impl Operand) = GT;
    /// `self >= other`.
    fn ge(other: impl Operand) = GE;
    /// Where it is NaN.
    fn isnan() = ISNAN;
    /// Where it is an infinity of either sign.
    fn isinf() = ISINF;
    /// Where it is neither NaN nor an infinity.
    fn isfinite() = ISFINITE;
    /// Where it is zero or false.
    fn logical_not() = LOGICAL_NOT;
    /// Where both are other than zero.
    fn logical_and(other: impl Operand) = LOGICAL_AND;
    /// Where either is other than zero.
    fn logical_or(other: impl Operand) = LOGICAL_OR;
    /// `!self`, for integers and `bool`.
    fn bitwise_not() = BITWISE_NOT;
    /// `self & other`.
    fn bitwise_and(other: impl Operand) = BITWISE_AND;
    /// `self | other`.
    fn bitwise_or(other: impl Operand) = BITWISE_OR;
    /// `self ^ other`.
    fn bitwise_xor(other: impl Operand) = BITWISE_XOR;
    /// PyTorch's `where`, with this tensor as the condition.
    #[doc(alias = "where")]
    fn choose(if_true: impl Operand, if_false: impl Operand) = WHERE;
    /// `value` where `mask` is true, and `self` elsewhere.
    fn masked_fill(mask: &Tensor, value: impl Operand) = MASKED_FILL;
    /// Writes `value` where `mask` is true.
    fn masked_fill_(mask: &Tensor, value: impl Operand) -> () = MASKED_FILL.in_place();
    /// Limits the values to a range. A NaN stays.
    fn clamp(min: impl Number, max: impl Number) = CLAMP;
    /// Limits the values to a range, in place.
    fn clamp_(min: impl Number, max: impl Number) -> () = CLAMP.in_place();
    /// Raises the values below `min` to it.
    fn clamp_min(min: impl Number) = CLAMP_MIN;
    /// Lowers the values above `max` to it.
    fn clamp_max(max: impl Number) = CLAMP_MAX;
    /// Replaces NaN with 0, and infinities with the dtype's largest values.
    fn nan_to_num() = NAN_TO_NUM;
}
