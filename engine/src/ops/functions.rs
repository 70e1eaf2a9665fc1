//! Elementwise functions of one tensor.

use super::methods::methods;
use super::pointwise::{Typing::*, pointwise};
use crate::dispatch::{Precision::Full, ops};
use gradtape_kernels::Expr;
use std::f64::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

/// 0 for a NaN.
pub(super) fn sign(x: Expr<'_>) -> Expr<'_> {
    x.like(0.0).unless(x.gt(0.0), 1.0).unless(x.lt(0.0), -1.0)
}

ops! {
    NEG = pointwise("neg(self)", Numbers, |[x], _| -x).grad("self", "", |d| d.grad.neg());

    ABS = pointwise("abs(self)", Numbers, |[x], _| x.abs()).grad("self", "self", |d| d.grad.mul(d.input()?.sign()?));

    SIGN = pointwise("sign(self)", Any, |[x], _| sign(x)).flat_in("self");
    FLOOR = pointwise("floor(self)", Numbers, |[x], _| x.floor()).flat_in("self");
    CEIL = pointwise("ceil(self)", Numbers, |[x], _| x.ceil()).flat_in("self");
    TRUNC = pointwise("trunc(self)", Numbers, |[x], _| x.trunc()).flat_in("self");
    ROUND = pointwise("round(self)", Numbers, |[x], _| x.round()).flat_in("self");

    RECIPROCAL = pointwise("reciprocal(self)", ToFloat, |[x], _| 1.0 / x)
        .grad("self", "result", |d| d.grad.neg()?.mul(d.result(0)?.mul(d.result(0)?)?))
        .precision(Full);

    SQRT = pointwise("sqrt(self)", ToFloat, |[x], _| x.sqrt())
        .grad("self", "result", |d| d.grad.div(d.result(0)?.mul(2)?));

    RSQRT = pointwise("rsqrt(self)", ToFloat, |[x], _| 1.0 / x.sqrt())
        .grad("self", "result", |d| d.grad.mul(-0.5)?.mul(d.result(0)?.pow(3)?))
        .precision(Full);

    EXP = pointwise("exp(self)", ToFloat, |[x], _| x.exp())
        .grad("self", "result", |d| d.grad.mul(d.result(0)?))
        .precision(Full);

    EXPM1 = pointwise("expm1(self)", ToFloat, |[x], _| x.expm1())
        .grad("self", "result", |d| d.grad.mul(d.result(0)?.add(1)?))
        .precision(Full);

    LOG = pointwise("log(self)", ToFloat, |[x], _| x.log())
        .grad("self", "self", |d| d.grad.div(d.input()?))
        .precision(Full);

    LOG2 = pointwise("log2(self)", ToFloat, |[x], _| x.log() * LOG2_E)
        .grad("self", "self", |d| d.grad.div(d.input()?.mul(LN_2)?))
        .precision(Full);

    LOG1P = pointwise("log1p(self)", ToFloat, |[x], _| x.log1p())
        .grad("self", "self", |d| d.grad.div(d.input()?.add(1)?))
        .precision(Full);

    SIN = pointwise("sin(self)", ToFloat, |[x], _| x.sin()).grad("self", "self", |d| d.grad.mul(d.input()?.cos()?));

    COS = pointwise("cos(self)", ToFloat, |[x], _| x.cos())
        .grad("self", "self", |d| d.grad.mul(d.input()?.sin()?.neg()?));

    ERF = pointwise("erf(self)", ToFloat, |[x], _| x.erf())
        .grad("self", "self", |d| d.input()?.pow(2)?.neg()?.exp()?.mul(FRAC_2_SQRT_PI)?.mul(d.grad));
}

methods! {
    /// `-self`.
    fn neg() = NEG;
    /// The absolute value.
    fn abs() = ABS;
    /// -1, 0 or 1.
    fn sign() = SIGN;
    /// Rounds down.
    fn floor() = FLOOR;
    /// Rounds up.
    fn ceil() = CEIL;
    /// Rounds towards zero.
    fn trunc() = TRUNC;
    /// Rounds to the nearest whole number, and halves to the even one.
    fn round() = ROUND;
    /// `1 / self`.
    fn reciprocal() = RECIPROCAL;
    /// The square root.
    fn sqrt() = SQRT;
    /// `1 / sqrt(self)`.
    fn rsqrt() = RSQRT;
    /// `e` to each power.
    fn exp() = EXP;
    /// `exp(self) - 1`, accurate near 0.
    fn expm1() = EXPM1;
    /// The natural logarithm.
    fn log() = LOG;
    /// The logarithm to base 2.
    fn log2() = LOG2;
    /// `log(1 + self)`, accurate near 0.
    fn log1p() = LOG1P;
    /// The sine.
    fn sin() = SIN;
    /// The cosine.
    fn cos() = COS;
    /// The error function.
    fn erf() = ERF;
}
