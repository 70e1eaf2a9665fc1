//! A complex number in a program.

use crate::ops::replayed::math::{hypot, with_sign_of};
use gradtape_kernels::Expr;
use std::ops::{Add, Div, Mul, Sub};

#[derive(Clone, Copy)]
pub struct Complex<'b> {
    pub re: Expr<'b>,
    pub im: Expr<'b>,
}

impl<'b> Complex<'b> {
    pub fn real(re: Expr<'b>) -> Self {
        Complex { re, im: re.like(0.0) }
    }

    pub fn polar(radius: Expr<'b>, angle: Expr<'b>) -> Self {
        Complex { re: radius * angle.cos(), im: radius * angle.sin() }
    }

    /// A constant of this number's class.
    pub fn like(self, value: f64) -> Self {
        Complex::real(self.re.like(value))
    }

    pub fn unless(self, condition: Expr<'b>, replacement: Self) -> Self {
        Complex { re: self.re.unless(condition, replacement.re), im: self.im.unless(condition, replacement.im) }
    }

    pub fn equals(self, other: Self) -> Expr<'b> {
        self.re.eq(other.re) & self.im.eq(other.im)
    }

    pub fn is_zero(self) -> Expr<'b> {
        self.equals(self.like(0.0))
    }

    pub fn conj(self) -> Self {
        Complex { im: -self.im, ..self }
    }

    pub fn abs(self) -> Expr<'b> {
        hypot(self.re, self.im)
    }

    pub fn angle(self) -> Expr<'b> {
        self.im.atan2(self.re)
    }

    pub fn sgn(self) -> Self {
        let size = self.abs();
        Complex { re: self.re / size, im: self.im / size }.unless(self.is_zero(), self.like(0.0))
    }

    pub fn exp(self) -> Self {
        let radius = self.re.exp();
        Complex::polar(radius, self.im).unless(self.im.eq(0.0), Complex { re: radius, ..self })
    }

    pub fn log(self) -> Self {
        Complex { re: self.abs().log(), im: self.angle() }
    }

    /// The lesser part comes from a quotient, where a difference would cancel.
    pub fn sqrt(self) -> Self {
        let greater = (self.re.abs() * 0.5 + self.abs() * 0.5).sqrt();
        let lesser = (self.im.abs() / (greater * 2.0)).unless(greater.eq(0.0), 0.0);
        let is_left = self.re.lt(0.0);
        Complex { re: greater.unless(is_left, lesser), im: with_sign_of(lesser.unless(is_left, greater), self.im) }
    }
}

impl Add for Complex<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Complex { re: self.re + other.re, im: self.im + other.im }
    }
}

impl Sub for Complex<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Complex { re: self.re - other.re, im: self.im - other.im }
    }
}

impl Mul for Complex<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Complex { re: self.re * other.re - self.im * other.im, im: self.re * other.im + self.im * other.re }
    }
}

impl Div for Complex<'_> {
    type Output = Self;

    /// By Smith's method, which squares nothing and so seldom overflows.
    fn div(self, other: Self) -> Self {
        let is_steep = other.re.abs().lt(other.im.abs());
        let turned = |z: Self| z.unless(is_steep, Complex { re: z.im, im: -z.re });
        let (above, below) = (turned(self), turned(other));
        let slope = below.im / below.re;
        let size = below.re + below.im * slope;
        let quotient = Complex { re: (above.re + above.im * slope) / size, im: (above.im - above.re * slope) / size };
        quotient.unless(other.is_zero(), Complex { re: self.re / 0.0, im: self.im / 0.0 })
    }
}
