//! The errors of the functions that are not exact, in units in the last place. `docs/internals/kernels.md` lists them.

use std::f64::consts::{FRAC_2_SQRT_PI, FRAC_PI_2, LN_2};

use gradtape_kernels::{Address, Binary, Builder, Class, Cpu, DType, Device, Layout, Operand, Segment, Simd, Unary};

use crate::double_double::{self as precise, Wide, wide};
use crate::formulas::{binary, unary};
use crate::samples::Dice;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Function {
    Of(Unary),
    OfTwo(Binary),
}

use Function::{Of, OfTwo};

/// The greatest errors allowed, in both precisions.
const BOUNDS: [(Function, f64); 10] = [
    (Of(Unary::Exp), 1.0),
    (Of(Unary::Expm1), 2.0),
    (Of(Unary::Log), 1.0),
    (Of(Unary::Log1p), 1.0),
    (Of(Unary::Tanh), 1.5),
    (Of(Unary::Erf), 1.1),
    (Of(Unary::Sin), 1.0),
    (Of(Unary::Cos), 1.0),
    (OfTwo(Binary::Pow), 1.5),
    (OfTwo(Binary::Atan2), 2.0),
];

/// Arguments that the dtype holds exactly.
type Point = [f64; 2];

/// The most points that are computed at a time.
const BATCH: u64 = 1 << 12;

fn device_with_room() -> Cpu {
    let mut device = Cpu::new(1, Simd::best());
    device.allocate(BATCH * 24).unwrap();
    device
}

fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let (mut total, mut term, mut n) = (x, x, 1.5);
    while term.abs() > total.abs() * 1e-17 {
        term *= x * x / n;
        (total, n) = (total + term, n + 1.0);
    }
    FRAC_2_SQRT_PI * (-x * x).exp() * total
}

impl Function {
    fn on_device(self, device: &mut Cpu, dtype: DType, points: &[Point]) -> Vec<f64> {
        let (builder, class) = (Builder::default(), Class::of(dtype).unwrap());
        let [x, y] = [0, 1].map(|number| builder.input(number, Class::F64).cast(class));
        let result = match self {
            Of(op) => unary(op, x),
            OfTwo(op) => binary(op, x, y),
        };
        let bytes = size_of_val(points) as u64;
        let [from, to] = [0, BATCH * 16].map(|offset| Address { segment: Segment(0), offset });
        let layout = Layout::contiguous(DType::F64, &[points.len() as u64]);
        let interleaved = |offset| Layout { strides: [2][..].into(), offset, ..layout.clone() };
        let inputs = [0, 1].map(|offset| Operand { address: from, layout: interleaved(offset) });
        let elements: Vec<[u8; 8]> = points.as_flattened().iter().map(|x| x.to_le_bytes()).collect();
        device.write(from, elements.as_flattened()).unwrap();
        device.map(&builder.finish(&[result]), &inputs, &[Operand { address: to, layout }]).unwrap();
        device.peek(to, bytes / 2).unwrap().as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes)).collect()
    }

    /// Far more precise than an `f32`, and right about special values.
    fn standard(self, [x, y]: Point) -> f64 {
        match self {
            Of(Unary::Exp) => x.exp(),
            Of(Unary::Expm1) => x.exp_m1(),
            Of(Unary::Log) => x.ln(),
            Of(Unary::Log1p) => x.ln_1p(),
            Of(Unary::Tanh) => x.tanh(),
            Of(Unary::Sin) => x.sin(),
            Of(Unary::Cos) => x.cos(),
            Of(_) => erf(x),
            OfTwo(Binary::Pow) => x.powf(y),
            OfTwo(_) => x.atan2(y),
        }
    }

    /// `None` where pairs of floats lack the range or the digits.
    fn precise(self, [x, y]: Point) -> Option<Wide> {
        let moderate = |x: f64| (1e-280..1e280).contains(&x.abs());
        if ![x, self.standard([x, y])].into_iter().all(moderate) || matches!(self, OfTwo(_)) && !moderate(y) {
            return None;
        }
        Some(match self {
            Of(Unary::Exp) => precise::exp(wide(x)),
            Of(Unary::Expm1) => precise::expm1(wide(x.max(-100.0))),
            Of(Unary::Log) => precise::log(x),
            Of(Unary::Log1p) => precise::log1p(x),
            Of(Unary::Tanh) => precise::tanh(x),
            Of(Unary::Sin | Unary::Cos) if x.abs() > 3e13 => return None,
            Of(Unary::Sin) => precise::sine(x, 0),
            Of(Unary::Cos) => precise::sine(x, 1),
            Of(_) => precise::erf(x),
            OfTwo(Binary::Pow) => precise::pow(x, y),
            OfTwo(_) => precise::atan2(x, y),
        })
    }

    fn error(self, dtype: DType, point: Point, found: f64) -> f64 {
        if dtype == DType::F32 {
            return ulps(dtype, found, wide(self.standard(point)));
        }
        // The standard library may itself be a unit out.
        let roughly = || ulps(dtype, found, wide(self.standard(point))) - 1.0;
        self.precise(point).map_or_else(roughly, |exact| ulps(dtype, found, exact))
    }

    /// The greatest error, and where it is.
    fn worst(self, device: &mut Cpu, dtype: DType, points: &[Point]) -> (f64, Point) {
        let errors = self.on_device(device, dtype, points).into_iter().zip(points);
        errors.map(|(found, &point)| (self.error(dtype, point, found), point)).fold((0.0, [0.0; 2]), worse)
    }
}

fn worse(a: (f64, Point), b: (f64, Point)) -> (f64, Point) {
    if b.0 > a.0 || b.0.is_nan() { b } else { a }
}

fn rounded(dtype: DType, x: f64) -> f64 {
    if dtype == DType::F32 { (x as f32).into() } else { x }
}

/// Infinite for a wrong sign, a wrong NaN, or a missed exact zero or infinity.
fn ulps(dtype: DType, found: f64, exact: Wide) -> f64 {
    if exact.0.is_nan() || found.is_nan() {
        return if exact.0.is_nan() == found.is_nan() { 0.0 } else { f64::INFINITY };
    }
    if exact.0 == 0.0 || exact.0.is_infinite() || found.is_sign_negative() != exact.0.is_sign_negative() {
        return if found.to_bits() == exact.0.to_bits() { 0.0 } else { f64::INFINITY };
    }
    let (epsilon, beyond) = match dtype {
        DType::F32 => (f32::EPSILON.into(), f64::from_bits((1023 + 128) << 52)),
        _ => (f64::EPSILON, f64::MAX),
    };
    let (found, high) = (found.clamp(-beyond, beyond), exact.0.clamp(-beyond, beyond));
    let binade = f64::from_bits(high.to_bits() & f64::INFINITY.to_bits()).max(dtype.smallest_normal());
    (found - high - exact.1).abs() / (binade * epsilon)
}

/// From the whole range, from where the function bends, and from next to the points at which its method changes.
fn sample(dice: &mut Dice, function: Function, dtype: DType) -> Point {
    let (digits, log_of_largest) = (if dtype == DType::F32 { 24 } else { 53 }, dtype.largest().ln());
    let tiny = |dice: &mut Dice| dice.signed_unit() / (1u64 << dice.below(digits)) as f64;
    let number = |dice: &mut Dice| match dice.below(8) {
        0 if dtype == DType::F32 => f32::from_bits(dice.bits() as u32).into(),
        0 => f64::from_bits(dice.bits()),
        1 => dice.signed_unit() * 1.1 * log_of_largest,
        2 => tiny(dice) * (1u64 << dice.below(46)) as f64,
        3 => dice.pick(&[-1.0, 0.0, 1.0, 0.625, LN_2 / 2.0, 0.5f64.sqrt(), 2f64.sqrt()]) + tiny(dice),
        4 => (dice.bits() >> (20 + dice.below(44))) as f64 * FRAC_PI_2,
        _ => dice.signed_unit() * dice.pick(&[1.0, 2.0, 6.0]),
    };
    let [x, y] = [(); 2].map(|()| rounded(dtype, number(dice)));
    // The standard library treats signalling NaNs specially, and kernels must not.
    let [x, y] = [x, y].map(|x| if x.is_nan() { f64::NAN } else { x });
    match function {
        // Results near overflow and underflow magnify the error of the logarithm most.
        OfTwo(Binary::Pow) if dice.one_in(2) => {
            [x.abs(), rounded(dtype, dice.signed_unit() * 1.1 * log_of_largest / x.abs().ln())]
        }
        OfTwo(Binary::Pow) if dice.one_in(2) => [x, y.round()],
        _ => [x, y],
    }
}

fn check(function: Function, dtype: DType, bound: f64, batches: impl Iterator<Item = Vec<Point>>) {
    let mut device = device_with_room();
    let (error, point) = batches.map(|points| function.worst(&mut device, dtype, &points)).reduce(worse).unwrap();
    println!("{function:?} {dtype}: {error:.3} at {point:?}");
    assert!(error <= bound, "{function:?} of {dtype} {point:?} is {error} units out");
}

fn for_each_bound(visit: impl Fn(Function, DType, f64)) {
    for (function, bound) in BOUNDS {
        visit(function, DType::F32, bound);
        visit(function, DType::F64, bound);
    }
}

fn check_samples(batches: u64) {
    for_each_bound(|function, dtype, bound| {
        let batch = |mut dice| (0..BATCH).map(|_| sample(&mut dice, function, dtype)).collect();
        check(function, dtype, bound, (0..batches).map(Dice).map(batch));
    });
}

#[test]
fn a_sample_is_within_the_bounds() {
    check_samples(5);
}

#[test]
#[ignore = "takes minutes, even with --release"]
fn a_large_sample_is_within_the_bounds() {
    check_samples(2500);
}

/// Every value from 2^-12 to 2^20 in size, and one in 61 of the others.
#[test]
#[ignore = "takes minutes, even with --release"]
fn a_sweep_of_f32_is_within_the_bounds() {
    for (function, bound) in BOUNDS.into_iter().filter(|(function, _)| matches!(function, Of(_))) {
        let batch = |first: u64| {
            let is_moderate = (1.0 / 4096.0..1_048_576.0).contains(&f32::from_bits(first as u32).abs());
            let all_bits = (first..first + BATCH).step_by(if is_moderate { 1 } else { 61 });
            all_bits.map(|bits| [f32::from_bits(bits as u32).into(), 0.0]).collect()
        };
        check(function, DType::F32, bound, (0..1 << 32).step_by(BATCH as usize).map(batch));
    }
}

#[test]
fn special_values_are_those_of_c() {
    for_each_bound(|function, dtype, bound| {
        let least = if dtype == DType::F32 { f32::from_bits(1).into() } else { f64::from_bits(1) };
        let ends = [least, dtype.smallest_normal(), dtype.largest(), f64::INFINITY, f64::NAN];
        let sizes = [0.0, 0.5, 1.0, 2.0, 3.0, 16_777_215.0].into_iter().chain(ends);
        let values: Vec<f64> = sizes.flat_map(|size| [size, -size]).collect();
        let points: Vec<Point> = values.iter().flat_map(|&x| values.iter().map(move |&y| [x, y])).collect();
        for (&point, found) in points.iter().zip(function.on_device(&mut device_with_room(), dtype, &points)) {
            let expected = function.standard(point);
            if [0.0, 1.0, f64::INFINITY].contains(&expected.abs()) {
                assert_eq!(found.to_bits(), expected.to_bits(), "{function:?} of {dtype} {point:?} is {found}");
            }
        }
        check(function, dtype, bound, [points].into_iter());
    });
}
