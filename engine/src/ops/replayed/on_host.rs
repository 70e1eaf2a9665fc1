//! Rare elementwise functions that loop or take a float apart, which a device's programs cannot. They run on the host
//! in `f64`, with `libm`'s functions and not the platform's, so they too give the same bits everywhere.

use crate::dispatch::{Args, Op, Value, ops};
use crate::error::ensure;
use crate::ops::promotion::common;
use crate::shape::{self, Shape};
use crate::{DType, Element, Result, Tensor, bf16, f16};
use libm::{cos, cosh, exp, lgamma, log, pow, sin, sinh, sqrt};
use std::f64::consts::{FRAC_PI_4, PI};
use std::sync::LazyLock;

/// B2, B4 and so on, for Stirling's series and its derivatives.
pub(super) const BERNOULLI: [f64; 7] = [1. / 6., -1. / 30., 1. / 42., -1. / 30., 5. / 66., -691. / 2730., 7. / 6.];
/// No series or recurrence runs longer. A polynomial of a higher degree gives NaN.
const MOST_TERMS: u32 = 20_000;

/// The first `N` arguments, broadcast and side by side.
fn operands<T: Element, const N: usize>(args: &Args, from_number: fn(f64) -> T) -> Result<(Shape, Vec<[T; N]>)> {
    let shape = shape::broadcast(args.values[..N].iter().filter_map(Value::as_tensor).map(Tensor::shape))?;
    let column = |at: usize| match &args.values[at] {
        Value::Tensor(tensor) => tensor.expand(&shape)?.to_vec(),
        _ => Ok(vec![from_number(args.float(args.op.parameters[at].name)?)]),
    };
    let columns = (0..N).map(column).collect::<Result<Vec<Vec<T>>>>()?;
    let row = |at: i64| std::array::from_fn(|side| columns[side][at as usize % columns[side].len()]);
    let rows = (0..shape.iter().product()).map(row).collect();
    Ok((shape, rows))
}

pub(super) fn stored(args: &Args, values: impl Iterator<Item = f64>, shape: &[i64], dtype: DType) -> Result<Tensor> {
    // Some GPUs have no f64.
    match dtype {
        DType::F64 => Tensor::from_slice(&values.collect::<Vec<_>>(), shape, &args.device),
        _ => Tensor::from_slice(&values.map(|x| x as f32).collect::<Vec<_>>(), shape, &args.device)?.to_dtype(dtype),
    }
}

/// `function` is also given the result's dtype.
fn mapped<const N: usize>(args: &Args, function: impl Fn([f64; N], DType) -> f64) -> Result<Tensor> {
    let dtype = Some(common(args.values[..N].iter())).filter(|dtype| dtype.is_float()).unwrap_or(DType::F32);
    let (shape, rows) = operands(args, |number| number)?;
    stored(args, rows.into_iter().map(|row| function(row, dtype)), &shape, dtype)
}

fn of_floats<const N: usize>(schema: &'static str, function: fn([f64; N]) -> f64) -> Op {
    Op::new(schema, move |args| mapped(args, |row, _| function(row)))
}

fn of_integers(schema: &'static str, function: fn(i64, i64) -> i64) -> Op {
    Op::new(schema, move |args| {
        let (dtype, (shape, rows)) = (common(args.values.iter()), operands(args, |number| number as i64)?);
        ensure!(!dtype.is_float() && dtype != DType::Bool, "it is not defined for these dtypes");
        let results: Vec<i64> = rows.into_iter().map(|[a, b]| function(a, b)).collect();
        Tensor::from_slice(&results, &shape, &args.device)?.to_dtype(dtype)
    })
}

fn gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a.wrapping_abs() } else { gcd(b, a.wrapping_rem(b)) }
}

fn frexp(args: &Args) -> Result<[Tensor; 2]> {
    let (dtype, (shape, rows)) = (args.float_tensor("self")?.dtype(), operands(args, |number| number)?);
    let (mantissas, exponents): (Vec<f64>, Vec<i32>) = rows.into_iter().map(|[x]| libm::frexp(x)).unzip();
    Ok([stored(args, mantissas.into_iter(), &shape, dtype)?, Tensor::from_slice(&exponents, &shape, &args.device)?])
}

fn next_after([from, to]: [f64; 2], dtype: DType) -> f64 {
    let moves = from.partial_cmp(&to).is_some_and(|order| order.is_ne());
    let next_of_16_bits = |bits: u16| match from {
        0.0 => 1 | u16::from(to < 0.0) << 15,
        _ if (from < to) == (from > 0.0) => bits + 1,
        _ => bits - 1,
    };
    match dtype {
        DType::F32 => libm::nextafterf(from as f32, to as f32).into(),
        DType::F16 if moves => f16::from_bits(next_of_16_bits(f16::from_f64(from).to_bits())).into(),
        DType::BF16 if moves => bf16::from_bits(next_of_16_bits(bf16::from_f64(from).to_bits())).into(),
        _ => libm::nextafter(from, to),
    }
}

/// The regularised lower and upper incomplete gamma functions. The lesser comes from a series or a continued fraction.
fn incomplete_gamma(a: f64, x: f64) -> [f64; 2] {
    if !(a >= 0.0 && x >= 0.0) || (a == x && (a == 0.0 || a.is_infinite())) {
        return [f64::NAN; 2];
    } else if a == 0.0 || x.is_infinite() {
        return [1.0, 0.0];
    } else if x == 0.0 || a.is_infinite() {
        return [0.0, 1.0];
    }
    let (front, levels) = (exp(a * log(x) - x - lgamma(a)), (120 + 12 * sqrt(a).min(1e6) as u32).min(MOST_TERMS));
    let from_the_tail = (1..=levels).rev().map(f64::from);
    if x < a + 1.0 {
        let lower = front / a * from_the_tail.fold(1.0, |tail, k| 1.0 + tail * x / (a + k));
        return [lower, 1.0 - lower];
    }
    let upper = front / (x + 1.0 - a + from_the_tail.fold(0.0, |tail, k| k * (a - k) / (x + 2.0 * k + 1.0 - a + tail)));
    [1.0 - upper, upper]
}

/// Hurwitz's zeta function: the first terms as they are, and the rest by the formula of Euler and Maclaurin.
fn zeta(power: f64, start: f64) -> f64 {
    if power < 1.0 {
        return f64::NAN;
    } else if power == 1.0 || (start <= 0.0 && start == start.floor()) {
        return f64::INFINITY;
    }
    let count = ((20.0 - start).max(20.0) as u32).min(MOST_TERMS);
    let (head, far) = ((0..count).map(|k| pow(start + f64::from(k), -power)).sum::<f64>(), start + f64::from(count));
    if power.is_infinite() && head != 0.0 {
        return head;
    }
    let (mut factor, mut tail) = (power / (2.0 * far), far / (power - 1.0) + 0.5);
    for (k, number) in (1..).map(|k| f64::from(2 * k)).zip(BERNOULLI) {
        tail += number * factor;
        factor *= (power + k - 1.0) * (power + k) / ((k + 1.0) * (k + 2.0) * far * far);
    }
    head + tail * pow(far, -power)
}

/// Of order 2 and up.
pub(super) static POLYGAMMA: LazyLock<Op> = LazyLock::new(|| {
    of_floats("polygamma(n, self)", |[n, x]| pow(-1.0, n + 1.0) * libm::tgamma(n + 1.0) * zeta(n + 1.0, x))
});

fn multivariate_lgamma([x, dimension]: [f64; 2]) -> f64 {
    let terms = (0..dimension as u32).map(|k| lgamma(x - f64::from(k) / 2.0));
    terms.sum::<f64>() + dimension * (dimension - 1.0) / 4.0 * log(PI)
}

/// `exp(x)` times the modified Bessel function of the second kind. On its integral, the trapezoid rule is exact to the
/// last bit.
fn scaled_bessel_k(order: f64, x: f64) -> f64 {
    if !(x > 0.0 && x.is_finite()) {
        return 1.0 / sqrt(x + 0.0);
    }
    let step = 0.2 / sqrt(x.max(1.0));
    let decay = |t: f64| exp(-2.0 * sinh(t / 2.0) * (sinh(t / 2.0) * x));
    let places = (1..MOST_TERMS).map(|k| f64::from(k) * step).take_while(|&t| decay(t) > 1e-20);
    step * (0.5 + places.map(|t| decay(t) * cosh(order * t)).sum::<f64>())
}

/// PyTorch finds no phase at infinity.
fn oscillating(function: fn(f64) -> f64, x: f64) -> f64 {
    if x.is_infinite() { f64::NAN } else { function(x) }
}

fn airy(x: f64) -> f64 {
    let phase = 2.0 / 3.0 * x.abs() * sqrt(x.abs());
    if !x.is_finite() {
        return f64::NAN;
    } else if x >= 1.0 {
        return sqrt(x / 3.0) / PI * scaled_bessel_k(1.0 / 3.0, phase) * exp(-phase);
    } else if x <= -32.0 {
        let (mut term, mut sum) = (1.0, 0.0);
        for k in (0..8).map(f64::from) {
            sum += term * cos(phase - FRAC_PI_4 - k * PI / 2.0);
            term *= (6.0 * k + 1.0) * (6.0 * k + 5.0) / (72.0 * (k + 1.0) * phase);
        }
        return sum / sqrt(PI * sqrt(-x));
    }
    // Taylor series of y'' = x y, step by step from 0.
    let (steps, mut value, mut slope) = (32, 0.355_028_053_887_817_2, -0.258_819_403_792_806_8);
    let stride = x / f64::from(steps);
    for from in (0..steps).map(|step| f64::from(step) * stride) {
        let (mut window, mut power) = ([0.0, value, slope], stride);
        value += slope * stride;
        for k in (2..40).map(f64::from) {
            window = [window[1], window[2], (from * window[1] + window[0]) / (k * (k - 1.0))];
            slope += k * window[2] * power;
            power *= stride;
            value += window[2] * power;
        }
    }
    value
}

/// A polynomial of degree `n` at `x`. `first` gives degree 1, and `next` takes `x`, `k`, and degrees `k` and `k - 1`.
fn orthogonal(schema: &'static str, first: fn(f64) -> f64, next: fn([f64; 4]) -> f64) -> Op {
    let evaluate = move |[x, degree]: [f64; 2], dtype| {
        // It overflows where PyTorch's does.
        let kept =
            |value: f64| if dtype == DType::F64 || (value as f32).is_finite() { value } else { value * f64::INFINITY };
        match degree.trunc() {
            0.0 => 1.0,
            degree if degree < 0.0 || !degree.is_finite() => 0.0,
            degree if degree > f64::from(MOST_TERMS) => f64::NAN,
            degree => (1..degree as u32).fold([first(x), 1.0], |[p, q], k| [kept(next([x, k.into(), p, q])), p])[0],
        }
    };
    Op::new(schema, move |args| mapped(args, evaluate))
}

fn chebyshev([x, _, p, q]: [f64; 4]) -> f64 {
    2.0 * x * p - q
}

fn shifted([x, k, p, q]: [f64; 4]) -> f64 {
    chebyshev([2.0 * x - 1.0, k, p, q])
}

ops! {
    GCD = of_integers("gcd(self, other)", gcd);
    LCM = of_integers("lcm(self, other)", |a, b| a.checked_div(gcd(a, b)).unwrap_or(0).wrapping_mul(b).wrapping_abs());
    FREXP = Op::new("frexp.Tensor(self)", frexp);
    NEXTAFTER = Op::new("nextafter(self, other)", |args| mapped(args, next_after));

    IGAMMA = of_floats("igamma(self, other)", |[a, x]| incomplete_gamma(a, x)[0]);
    IGAMMAC = of_floats("igammac(self, other)", |[a, x]| incomplete_gamma(a, x)[1]);
    ZETA = of_floats("special_zeta(self, other)", |[power, start]| zeta(power, start));

    MVLGAMMA = of_floats("mvlgamma(self, p)", multivariate_lgamma).checking(|args| {
        ensure!((1..=MOST_TERMS.into()).contains(&args.int("p")?), "p must lie between 1 and {MOST_TERMS}");
        Ok(())
    });

    AIRY = of_floats("special_airy_ai(x)", |[x]| airy(x));
    J0 = of_floats("special_bessel_j0(self)", |[x]| oscillating(libm::j0, x));
    J1 = of_floats("special_bessel_j1(self)", |[x]| oscillating(libm::j1, x));
    Y0 = of_floats("special_bessel_y0(self)", |[x]| oscillating(libm::y0, x));
    Y1 = of_floats("special_bessel_y1(self)", |[x]| oscillating(libm::y1, x));
    K0 = of_floats("special_modified_bessel_k0(self)", |[x]| scaled_bessel_k(0.0, x) * exp(-x));
    K1 = of_floats("special_modified_bessel_k1(self)", |[x]| scaled_bessel_k(1.0, x) * exp(-x));
    SCALED_K0 = of_floats("special_scaled_modified_bessel_k0(x)", |[x]| scaled_bessel_k(0.0, x));
    SCALED_K1 = of_floats("special_scaled_modified_bessel_k1(x)", |[x]| scaled_bessel_k(1.0, x));

    SPHERICAL_J0 = of_floats("special_spherical_bessel_j0(x)", |[x]| match x.abs() {
        0.0 => 1.0,
        f64::INFINITY => 0.0,
        _ => sin(x) / x,
    });

    CHEBYSHEV_T = orthogonal("special_chebyshev_polynomial_t(x, n)", |x| x, chebyshev);
    CHEBYSHEV_U = orthogonal("special_chebyshev_polynomial_u(x, n)", |x| 2.0 * x, chebyshev);
    CHEBYSHEV_V = orthogonal("special_chebyshev_polynomial_v(x, n)", |x| 2.0 * x - 1.0, chebyshev);
    CHEBYSHEV_W = orthogonal("special_chebyshev_polynomial_w(x, n)", |x| 2.0 * x + 1.0, chebyshev);
    SHIFTED_T = orthogonal("special_shifted_chebyshev_polynomial_t(x, n)", |x| 2.0 * x - 1.0, shifted);
    SHIFTED_U = orthogonal("special_shifted_chebyshev_polynomial_u(x, n)", |x| 4.0 * x - 2.0, shifted);
    SHIFTED_V = orthogonal("special_shifted_chebyshev_polynomial_v(x, n)", |x| 4.0 * x - 3.0, shifted);
    SHIFTED_W = orthogonal("special_shifted_chebyshev_polynomial_w(x, n)", |x| 4.0 * x - 1.0, shifted);
    HERMITE_H = orthogonal("special_hermite_polynomial_h(x, n)", |x| 2.0 * x, |[x, k, p, q]| 2.0 * (x * p - k * q));
    HERMITE_HE = orthogonal("special_hermite_polynomial_he(x, n)", |x| x, |[x, k, p, q]| x * p - k * q);

    LAGUERRE = orthogonal("special_laguerre_polynomial_l(x, n)", |x| 1.0 - x, |[x, k, p, q]| {
        ((2.0 * k + 1.0 - x) * p - k * q) / (k + 1.0)
    });

    LEGENDRE = orthogonal("special_legendre_polynomial_p(x, n)", |x| x, |[x, k, p, q]| {
        ((2.0 * k + 1.0) * x * p - k * q) / (k + 1.0)
    });
}
