//! Functions to about 100 bits, from Taylor series and Newton steps. They share no method with the kernels.

use std::f64::consts::{FRAC_2_SQRT_PI, FRAC_PI_2, LN_2};
use std::ops::{Add, Div, Mul, Neg, Sub};

/// The sum of two floats, of which the second is below the first's last place.
#[derive(Clone, Copy, Debug)]
pub struct Wide(pub f64, pub f64);

const ONE: Wide = Wide(1.0, 0.0);

pub fn wide(x: f64) -> Wide {
    Wide(x, 0.0)
}

fn sum(a: f64, b: f64) -> Wide {
    let (rounded, from_b) = (a + b, a + b - a);
    Wide(rounded, (a - (rounded - from_b)) + (b - from_b))
}

impl Add for Wide {
    type Output = Wide;

    fn add(self, other: Wide) -> Wide {
        let (high, low) = (sum(self.0, other.0), sum(self.1, other.1));
        let first = sum(high.0, high.1 + low.0);
        sum(first.0, first.1 + low.1)
    }
}

impl Neg for Wide {
    type Output = Wide;

    fn neg(self) -> Wide {
        Wide(-self.0, -self.1)
    }
}

impl Sub for Wide {
    type Output = Wide;

    fn sub(self, other: Wide) -> Wide {
        self + -other
    }
}

impl Mul for Wide {
    type Output = Wide;

    fn mul(self, other: Wide) -> Wide {
        let rounded = self.0 * other.0;
        sum(rounded, self.0.mul_add(other.0, -rounded) + (self.0 * other.1 + self.1 * other.0))
    }
}

impl Div for Wide {
    type Output = Wide;

    fn div(self, other: Wide) -> Wide {
        let first = self.0 / other.0;
        sum(first, (self - other * wide(first)).0 / other.0)
    }
}

/// Term `n` is the one before it times `ratio(n)`.
fn series(first: Wide, ratio: impl Fn(f64) -> Wide) -> Wide {
    let (mut total, mut term, mut n) = (first, first, 1.0);
    while term.0.abs() > total.0.abs() * 1e-30 {
        term = term * ratio(n);
        (total, n) = (total + term, n + 1.0);
    }
    total
}

pub fn expm1(x: Wide) -> Wide {
    if x.0.abs() < 0.5 { series(x, |n| x / wide(n + 1.0)) } else { exp(x) - ONE }
}

pub fn exp(x: Wide) -> Wide {
    let octaves = (x.0 / LN_2).round();
    (expm1(x - wide(octaves) * Wide(LN_2, 2.3190468138462996e-17)) + ONE) * wide(2f64.powi(octaves as i32))
}

pub fn log(x: f64) -> Wide {
    if (0.5..2.0).contains(&x) { log1p(x - 1.0) } else { wide(x.ln()) + (wide(x) / exp(wide(x.ln())) - ONE) }
}

pub fn log1p(x: f64) -> Wide {
    let guess = wide(x.ln_1p());
    guess + if x < -0.5 { (ONE + wide(x)) / exp(guess) - ONE } else { (wide(x) - expm1(guess)) / exp(guess) }
}

pub fn tanh(x: f64) -> Wide {
    let grown = expm1(wide(2.0 * x.clamp(-50.0, 50.0)));
    grown / (grown + wide(2.0))
}

pub fn erf(x: f64) -> Wide {
    let x = wide(x.clamp(-7.0, 7.0));
    Wide(FRAC_2_SQRT_PI, 1.533545961316588e-17) * exp(-(x * x)) * series(x, |n| x * x / wide(n + 0.5))
}

/// The sine of `x` plus some quarter turns, for `x` below 2^45.
pub fn sine(x: f64, quarter_turns: i64) -> Wide {
    let quarters = (x / FRAC_PI_2).round();
    let parts = [FRAC_PI_2, 6.123233995736766e-17, -1.4973849048591698e-33];
    let r = parts.into_iter().fold(wide(x), |rest, part| rest - wide(quarters) * wide(part));
    let quadrant = quarters as i64 + quarter_turns;
    let (first, shift) = if quadrant & 1 == 0 { (r, 1.0) } else { (ONE, -1.0) };
    let value = series(first, |n| -(r * r) / wide(2.0 * n * (2.0 * n + shift)));
    if quadrant & 2 == 0 { value } else { -value }
}

pub fn pow(x: f64, y: f64) -> Wide {
    exp(log(x.abs()) * wide(y)) * wide(x.signum().powf(y))
}

pub fn atan2(y: f64, x: f64) -> Wide {
    let guess = y.atan2(x);
    let (sin, cos) = (sine(guess, 0), sine(guess, 1));
    wide(guess) + (wide(y) * cos - wide(x) * sin) / (wide(x) * cos + wide(y) * sin)
}
