//! The rest of PyTorch's elementwise arithmetic, elementary functions and tests.

use crate::Result;
use crate::dispatch::{Args, Op, Value, ops};
use crate::error::error;
use crate::ops::arithmetic::{DIV, FLOOR_DIVIDE};
use crate::ops::functions::sign;
use crate::ops::pointwise::{Typing::*, pointwise};
use gradtape_kernels::{Class, Expr};
use std::f64::consts::{LN_2, LOG2_E, LOG10_E, PI};
use std::sync::LazyLock;

/// Past this, 1 is lost beside a square.
const LARGE: f64 = 1e9;

/// -0 is negative too.
fn is_negative(x: Expr<'_>) -> Expr<'_> {
    x.lt(0.0) | (x.eq(0.0) & (1.0 / x).lt(0.0))
}

pub(super) fn with_sign_of<'b>(magnitude: Expr<'b>, x: Expr<'b>) -> Expr<'b> {
    magnitude.unless(is_negative(x), -magnitude)
}

fn cosine_of_arcsine(x: Expr<'_>) -> Expr<'_> {
    ((1.0 - x) * (1.0 + x)).sqrt()
}

/// `exp(|x|) / 2`, which is finite a little longer than `exp(|x|)`.
fn half_exp(x: Expr<'_>) -> Expr<'_> {
    let root = (x.abs() * 0.5).exp();
    root * 0.5 * root
}

pub(super) fn logaddexp<'b>(x: Expr<'b>, y: Expr<'b>) -> Expr<'b> {
    (x.max(y) + (-(x - y).abs()).exp().log1p()).unless(x.eq(y) & x.abs().eq(f64::INFINITY), x)
}

/// `x * log`, which is 0 where `x` is, unless `y` is NaN.
fn times_log<'b>(x: Expr<'b>, y: Expr<'b>, log: Expr<'b>) -> Expr<'b> {
    (x * log).unless(x.eq(0.0), 0.0).unless(y.is_nan(), y)
}

pub(super) fn hypot<'b>(x: Expr<'b>, y: Expr<'b>) -> Expr<'b> {
    let (most, least) = (x.abs().max(y.abs()), x.abs().min(y.abs()));
    let (ratio, is_infinite) = (least / most, x.abs().eq(f64::INFINITY) | y.abs().eq(f64::INFINITY));
    (most * ratio.mul_add(ratio, 1.0).sqrt()).unless(most.eq(0.0), 0.0).unless(is_infinite, f64::INFINITY)
}

fn divide_and_round(args: &Args) -> Result<Value> {
    static TRUNCATING: LazyLock<Op> =
        LazyLock::new(|| pointwise("div.trunc(self, other)", Numbers, |[x, y], _| (x / y).trunc()));
    match args.text("rounding_mode") {
        "" => args.call_with(&DIV, []),
        "floor" => args.call_with(&FLOOR_DIVIDE, []),
        "trunc" => args.call_with(&TRUNCATING, []),
        other => Err(error!("there is no rounding_mode {other}")),
    }
}

fn logit<'b>([x]: [Expr<'b>; 1], args: &Args) -> Expr<'b> {
    let eps = args.float_or("eps", -1.0);
    let x = if eps < 0.0 { x } else { x.unless(x.gt(1.0 - x.like(eps)), 1.0 - x.like(eps)).unless(x.lt(eps), eps) };
    (x / (1.0 - x)).log()
}

fn logit_backward<'b>([grad, x]: [Expr<'b>; 2], args: &Args) -> Expr<'b> {
    let (eps, outside) = match args.float_or("eps", -1.0) {
        ..0.0 => (0.0, f64::NAN),
        eps => (eps, 0.0),
    };
    (grad / (x * (1.0 - x))).unless(x.lt(eps) | x.gt(1.0 - x.like(eps)), outside)
}

fn round_to_decimals<'b>([x]: [Expr<'b>; 1], args: &Args) -> Expr<'b> {
    let decimals = args.float_or("decimals", 0.0);
    let scale = x.like(10.0).pow(decimals.abs());
    if decimals < 0.0 { (x / scale).round() * scale } else { (x * scale).round() / scale }
}

fn shift_left<'b>([x, bits]: [Expr<'b>; 2], _: &Args) -> Expr<'b> {
    x * x.like(2.0).pow(bits)
}

fn shift_right<'b>([x, bits]: [Expr<'b>; 2], _: &Args) -> Expr<'b> {
    let divisor = x.like(2.0).pow(bits.unless(bits.lt(0.0), 62.0).min(62.0));
    (x / divisor).unless((x % divisor).lt(0.0), x / divisor - 1.0)
}

ops! {
    TAN = pointwise("tan(self)", ToFloat, |[x], _| x.sin() / x.cos());
    ASIN = pointwise("asin(self)", ToFloat, |[x], _| x.atan2(cosine_of_arcsine(x)));
    ACOS = pointwise("acos(self)", ToFloat, |[x], _| cosine_of_arcsine(x).atan2(x));
    ATAN = pointwise("atan(self)", ToFloat, |[x], _| x.atan2(1.0));
    SINC = pointwise("sinc(self)", ToFloat, |[x], _| ((x * PI).sin() / (x * PI)).unless(x.eq(0.0), 1.0));

    SINH = pointwise("sinh(self)", ToFloat, |[x], _| {
        ((x.expm1() - (-x).expm1()) * 0.5).unless(x.abs().gt(40.0), with_sign_of(half_exp(x), x))
    });

    COSH = pointwise("cosh(self)", ToFloat, |[x], _| half_exp(x) + 0.25 / half_exp(x));

    ASINH = pointwise("asinh(self)", ToFloat, |[x], _| {
        let (size, square) = (x.abs(), x * x);
        let near = (size + square / ((square + 1.0).sqrt() + 1.0)).log1p();
        with_sign_of(near.unless(size.gt(LARGE), size.log() + LN_2), x)
    });

    ACOSH = pointwise("acosh(self)", ToFloat, |[x], _| {
        let near = (x - 1.0 + ((x - 1.0) * (x + 1.0)).sqrt()).log1p();
        near.unless(x.gt(LARGE), x.log() + LN_2).unless(x.lt(1.0), f64::NAN)
    });

    ATANH = pointwise("atanh(self)", ToFloat, |[x], _| (x.log1p() - (-x).log1p()) * 0.5);
    EXP2 = pointwise("exp2(self)", ToFloat, |[x], _| x.like(2.0).pow(x));
    LOG10 = pointwise("log10(self)", ToFloat, |[x], _| x.log() * LOG10_E);
    LDEXP = pointwise("ldexp.Tensor(self, other)", ToFloat, |[x, y], _| x * x.like(2.0).pow(y));
    DEG2RAD = pointwise("deg2rad(self)", ToFloat, |[x], _| x * (PI / 180.0));
    RAD2DEG = pointwise("rad2deg(self)", ToFloat, |[x], _| x * (180.0 / PI));
    ANGLE = pointwise("angle(self)", ToFloat, |[x], _| x.like(0.0).unless(x.lt(0.0), PI).unless(x.is_nan(), x));
    FRAC = pointwise("frac(self)", Floats, |[x], _| x - x.trunc());
    SGN = pointwise("sgn(self)", Any, |[x], _| sign(x));
    ROUND_DECIMALS = pointwise("round.decimals(self, *, decimals)", Floats, round_to_decimals);
    LOGIT = pointwise("logit(self, eps=None)", ToFloat, logit);
    LOGIT_BACKWARD = pointwise("logit_backward(grad_output, self, eps=None)", Floats, logit_backward);

    DIV_MODE = Op::new("div.Tensor_mode(self, other, *, rounding_mode)", divide_and_round);
    FMOD = pointwise("fmod.Tensor(self, other)", Numbers, |[x, y], _| x % y);
    HYPOT = pointwise("hypot(self, other)", ToFloat, |[x, y], _| hypot(x, y));
    COPYSIGN = pointwise("copysign.Tensor(self, other)", ToFloat, |[x, y], _| with_sign_of(x.abs(), y));
    FMAX = pointwise("fmax(self, other)", Any, |[x, y], _| x.max(y).unless(x.is_nan(), y).unless(y.is_nan(), x));
    FMIN = pointwise("fmin(self, other)", Any, |[x, y], _| x.min(y).unless(x.is_nan(), y).unless(y.is_nan(), x));
    HEAVISIDE = pointwise("heaviside(self, values)", Any, |[x, y], _| x.gt(0.0).cast(x.class()).unless(x.eq(0.0), y));
    LOGADDEXP = pointwise("logaddexp(self, other)", ToFloat, |[x, y], _| logaddexp(x, y));
    LOGADDEXP2 = pointwise("logaddexp2(self, other)", ToFloat, |[x, y], _| logaddexp(x * LN_2, y * LN_2) * LOG2_E);
    XLOGY = pointwise("xlogy.Tensor(self, other)", ToFloat, |[x, y], _| times_log(x, y, y.log()));
    XLOG1PY = pointwise("special_xlog1py(self, other)", ToFloat, |[x, y], _| times_log(x, y, y.log1p()));

    ENTR = pointwise("special_entr(self)", ToFloat, |[x], _| {
        (-times_log(x, x, x.log())).unless(x.lt(0.0), f64::NEG_INFINITY)
    });

    SIGNBIT = pointwise("signbit(self)", Test, |[x], _| is_negative(x));
    ISPOSINF = pointwise("isposinf(self)", Test, |[x], _| x.cast(x.class().max(Class::F32)).eq(f64::INFINITY));
    ISNEGINF = pointwise("isneginf(self)", Test, |[x], _| x.cast(x.class().max(Class::F32)).eq(f64::NEG_INFINITY));
    LOGICAL_XOR = pointwise("logical_xor(self, other)", Test, |[x, y], _| x.cast(Class::Bool) ^ y.cast(Class::Bool));
    SHIFT_LEFT = pointwise("bitwise_left_shift.Tensor(self, other)", Bits, shift_left);
    SHIFT_RIGHT = pointwise("bitwise_right_shift.Tensor(self, other)", Bits, shift_right);
    SHIFT_LEFT_OPERATOR = pointwise("__lshift__.Tensor(self, other)", Bits, shift_left);
    SHIFT_RIGHT_OPERATOR = pointwise("__rshift__.Tensor(self, other)", Bits, shift_right);
    SHIFT_LEFT_IN_PLACE = pointwise("__ilshift__.Tensor(self, other)", Bits, shift_left).updating();
    SHIFT_RIGHT_IN_PLACE = pointwise("__irshift__.Tensor(self, other)", Bits, shift_right).updating();
}
