//! The gamma, error and Bessel functions. Their series cancel too much for `f32`, so they are summed in `f64`.

use super::on_host::BERNOULLI;
use crate::dispatch::{Args, Op, ops};
use crate::error::ensure;
use crate::ops::pointwise::{Typing::*, pointwise};
use crate::{DType, Result, Tensor, launch};
use gradtape_kernels::{Class, Expr};
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, SQRT_2, TAU};

/// How far an argument is moved up, so that those series are exact to the last bit.
const SHIFT: u8 = 12;
const LOG_ROOT_TAU: f64 = 0.918_938_533_204_672_7;

fn double(x: Expr<'_>) -> Expr<'_> {
    x.cast(Class::F64)
}

/// The sum of `B(2k) * weight(2k) / x^(2k)`.
fn bernoulli_series(x: Expr<'_>, weight: fn(f64) -> f64) -> Expr<'_> {
    let (inverse_square, terms) = (1.0 / (x * x), BERNOULLI.iter().enumerate().rev());
    terms.fold(x.like(0.0), |sum, (at, number)| (sum + number * weight(2.0 * at as f64 + 2.0)) * inverse_square)
}

fn sum_over_shift<'b>(x: Expr<'b>, term: fn(Expr<'b>) -> Expr<'b>) -> Expr<'b> {
    (0..SHIFT).fold(x.like(0.0), |sum, step| sum + term(x + f64::from(step)))
}

/// `x` or `1 - x`, whichever is at least a half, and the angle of the reflection formulas.
fn reflected(x: Expr<'_>) -> [Expr<'_>; 2] {
    [x.unless(x.lt(0.5), 1.0 - x), (x - x.round()) * PI]
}

fn lgamma(x: Expr<'_>) -> Expr<'_> {
    let [right, angle] = reflected(x);
    let far = right + f64::from(SHIFT);
    let stirling =
        (far - 0.5) * far.log() - far + LOG_ROOT_TAU + bernoulli_series(far, |k| 1.0 / (k * (k - 1.0))) * far;
    let value = (stirling - sum_over_shift(right, Expr::log)).unless(right.eq(1.0) | right.eq(2.0), 0.0);
    value.unless(x.lt(0.5), (PI / angle.sin().abs()).log() - value).unless(x.abs().eq(f64::INFINITY), f64::INFINITY)
}

fn digamma(x: Expr<'_>) -> Expr<'_> {
    let [right, angle] = reflected(x);
    let far = right + f64::from(SHIFT);
    let value = far.log() - 0.5 / far - bernoulli_series(far, |k| 1.0 / k) - sum_over_shift(right, |x| 1.0 / x);
    let value = value.unless(x.lt(0.5), value - angle.cos() / angle.sin() * PI);
    value.unless(x.lt(0.0) & angle.eq(0.0), f64::NAN).unless(x.eq(0.0), -1.0 / x)
}

fn trigamma(x: Expr<'_>) -> Expr<'_> {
    let [right, angle] = reflected(x);
    let far = right + f64::from(SHIFT);
    let value = (1.0 + 0.5 / far + bernoulli_series(far, |_| 1.0)) / far + sum_over_shift(right, |x| 1.0 / (x * x));
    value.unless(x.lt(0.5), PI * PI / (angle.sin() * angle.sin()) - value)
}

/// `exp(x^2) * erfc(x)`, by its continued fraction where `1 - erf(x)` would cancel.
fn erfcx(x: Expr<'_>) -> Expr<'_> {
    let fraction = (1..=64).rev().fold(x, |tail, level| x + f64::from(level) * 0.5 / tail);
    ((x * x).exp() * (1.0 - x.erf())).unless(x.ge(2.0), 0.5 * FRAC_2_SQRT_PI / fraction)
}

fn erfc(x: Expr<'_>) -> Expr<'_> {
    (1.0 - x.erf()).unless(x.ge(2.0), (-x * x).exp() * erfcx(x))
}

/// The `x >= 0` whose `erfc` has this logarithm, by Newton's method from Winitzki's estimate.
fn inverse_erfc(log: Expr<'_>) -> Expr<'_> {
    let log_product = log + (2.0 - log.exp()).log();
    let middle = log_product * 0.5 + 2.0 / (PI * 0.147);
    let estimate = ((middle * middle - log_product / 0.147).sqrt() - middle).max(0.0).sqrt();
    let root = (0..4).fold(estimate, |x, _| {
        let scaled = erfcx(x);
        x + (scaled.log() - x * x - log) * scaled / FRAC_2_SQRT_PI
    });
    root.unless(log.eq(f64::NEG_INFINITY), f64::INFINITY).unless(log.eq(0.0), 0.0)
}

/// `exp(-|x|)` times the modified Bessel function of order 0 or 1.
fn scaled_bessel(x: Expr<'_>, order: f64) -> Expr<'_> {
    let (size, quarter_square) = (x.abs(), x * x * 0.25);
    let terms = |count: u8| (1..=count).rev().map(f64::from);
    let near = terms(48).fold(x.like(1.0), |tail, k| tail * quarter_square / (k * (k + order)) + 1.0);
    let far = terms(24).fold(x.like(1.0), |tail, k| {
        tail / size * (((2.0 * k - 1.0) * (2.0 * k - 1.0) - 4.0 * order) / (8.0 * k)) + 1.0
    });
    let near = (-size).exp() * if order == 0.0 { near } else { near * size * 0.5 };
    let value = near.unless(size.gt(20.0), far / (size * TAU).sqrt());
    if order == 0.0 { value } else { value.unless(x.lt(0.0), -value) }
}

fn bessel(x: Expr<'_>, order: f64) -> Expr<'_> {
    scaled_bessel(x, order) * x.abs().exp()
}

fn polygamma(args: &Args) -> Result<Tensor> {
    let (input, order) = (args.input()?, args.int("n")?);
    ensure!(order >= 0, "n must not be negative");
    if order > 1 {
        return args.call_with(&super::on_host::POLYGAMMA, [])?.into_tensor();
    }
    let dtype = if input.dtype().is_float() { input.dtype() } else { DType::F32 };
    launch::compute([input], dtype, |[x]| if order == 0 { digamma(double(x)) } else { trigamma(double(x)) })
}

ops! {
    LGAMMA = pointwise("lgamma(self)", ToFloat, |[x], _| lgamma(double(x)));
    DIGAMMA = pointwise("digamma(self)", ToFloat, |[x], _| digamma(double(x)));
    POLYGAMMA = Op::new("polygamma(n, self)", polygamma);
    POLYGAMMA_IN_PLACE = Op::new("polygamma_(self, n)", polygamma).updating();
    ERFC = pointwise("erfc(self)", ToFloat, |[x], _| erfc(double(x)));
    ERFCX = pointwise("special_erfcx(self)", ToFloat, |[x], _| erfcx(double(x)));

    ERFINV = pointwise("erfinv(self)", ToFloat, |[y], _| {
        let root = inverse_erfc((-double(y).abs()).log1p());
        root.unless(y.lt(0.0), -root).unless(y.abs().lt(1e-6), double(y) / FRAC_2_SQRT_PI)
    });

    NDTRI = pointwise("special_ndtri(self)", ToFloat, |[chance], _| {
        let root = inverse_erfc((double(chance).min(1.0 - double(chance)) * 2.0).log()) * SQRT_2;
        root.unless(chance.lt(0.5), -root)
    });

    LOG_NDTR = pointwise("special_log_ndtr(self)", ToFloat, |[x], _| {
        let t = double(x) * FRAC_1_SQRT_2;
        (erfc(t) * -0.5).log1p().unless(x.lt(-1.0), (erfcx(-t) * 0.5).log() - t * t)
    });

    I0 = pointwise("i0(self)", ToFloat, |[x], _| bessel(double(x), 0.0));
    I1 = pointwise("special_i1(self)", ToFloat, |[x], _| bessel(double(x), 1.0));
    MODIFIED_I0 = pointwise("special_modified_bessel_i0(self)", ToFloat, |[x], _| bessel(double(x), 0.0));
    MODIFIED_I1 = pointwise("special_modified_bessel_i1(self)", ToFloat, |[x], _| bessel(double(x), 1.0));
    I0E = pointwise("special_i0e(self)", ToFloat, |[x], _| scaled_bessel(double(x), 0.0));
    I1E = pointwise("special_i1e(self)", ToFloat, |[x], _| scaled_bessel(double(x), 1.0));
}
