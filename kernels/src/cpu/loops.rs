//! The vector loop of each instruction.

use super::routine::{Routine, compiled};
use super::tensor::Pointer;
use crate::math::{self, Real};
use crate::{Binary, Class, Simd, Unary};

/// The output has `count` aligned elements and overlaps no operand. An operand has as many, or one if the loop takes
/// it as a scalar.
pub struct Buffers {
    pub output: Pointer,
    pub operands: [Pointer; 3],
    pub count: usize,
}

pub type Loop = unsafe fn(&Buffers);

/// A bit for each operand that is one value for the whole loop, the first operand's lowest.
pub type Scalars = u8;

/// The loop that computes an expression of up to three operands, of which a constant mask marks the scalars.
macro_rules! elementwise {
    ($level:expr, $scalars:literal, |$($name:ident: $type:ty),*| -> $result:ty { $body:expr }) => {{
        struct Elementwise;
        impl $crate::cpu::routine::Routine for Elementwise {
            type Arguments = $crate::cpu::loops::Buffers;

            #[inline(always)]
            unsafe fn run(_: Simd, buffers: &Self::Arguments) {
                #[inline(always)]
                fn compute($($name: $type),*) -> $result {
                    $body
                }
                let (output, count) = (buffers.output.cast::<$result>(), buffers.count);
                let mut operands = buffers.operands.iter().enumerate();
                // SAFETY: the rules of `Buffers`.
                unsafe {
                    $(let $name = operands.next().map(|(number, operand)| {
                        let operand = operand.cast::<$type>();
                        (operand, ($scalars >> number & 1 == 1).then(|| operand.read()))
                    }).unwrap_unchecked();)*
                    for at in 0..count {
                        output.add(at).write(compute($($name.1.unwrap_or_else(|| $name.0.add(at).read())),*));
                    }
                }
            }
        }
        $crate::cpu::routine::compiled::<Elementwise>($level)
    }};
    ($level:expr, $($function:tt)*) => {
        elementwise!($level, 0, $($function)*)
    };
}
pub(super) use elementwise;

/// Picks among the versions of a loop for the listed masks, or returns `None`.
macro_rules! versions {
    ($level:expr, $scalars:expr, [$($mask:literal)*], $function:tt) => {
        match $scalars {
            $($mask => versions!(@one $level, $mask, $function),)*
            _ => return None,
        }
    };
    (@one $level:expr, $mask:literal, ($($function:tt)*)) => {
        elementwise!($level, $mask, $($function)*)
    };
}

/// `None` if the class has no such function.
pub fn unary(level: Simd, op: Unary, class: Class) -> Option<Loop> {
    macro_rules! float {
        ($t:ty) => {
            match op {
                Unary::Not => return None,
                Unary::Neg => elementwise!(level, |x: $t| -> $t { -x }),
                Unary::Abs => elementwise!(level, |x: $t| -> $t { x.abs() }),
                Unary::Sqrt => elementwise!(level, |x: $t| -> $t { x.sqrt() }),
                Unary::Floor => elementwise!(level, |x: $t| -> $t { x.floor() }),
                Unary::Ceil => elementwise!(level, |x: $t| -> $t { x.ceil() }),
                Unary::Trunc => elementwise!(level, |x: $t| -> $t { x.trunc() }),
                Unary::Round => elementwise!(level, |x: $t| -> $t { x.round_ties_even() }),
                Unary::Exp => elementwise!(level, |x: $t| -> $t { math::exp(x) }),
                Unary::Expm1 => elementwise!(level, |x: $t| -> $t { math::expm1(x) }),
                Unary::Log => elementwise!(level, |x: $t| -> $t { math::log(x) }),
                Unary::Log1p => elementwise!(level, |x: $t| -> $t { math::log1p(x) }),
                Unary::Tanh => elementwise!(level, |x: $t| -> $t { math::tanh(x) }),
                Unary::Erf => elementwise!(level, |x: $t| -> $t { math::erf(x) }),
                Unary::Sin => compiled::<Sine<$t, false>>(level),
                Unary::Cos => compiled::<Sine<$t, true>>(level),
            }
        };
    }
    Some(match (class, op) {
        (Class::F32, _) => float!(f32),
        (Class::F64, _) => float!(f64),
        (Class::I64, Unary::Neg) => elementwise!(level, |x: i64| -> i64 { x.wrapping_neg() }),
        (Class::I64, Unary::Abs) => elementwise!(level, |x: i64| -> i64 { x.wrapping_abs() }),
        (Class::I64, Unary::Not) => elementwise!(level, |x: i64| -> i64 { !x }),
        (Class::Bool, Unary::Not) => elementwise!(level, |x: u8| -> u8 { x ^ 1 }),
        _ => return None,
    })
}

/// `None` if the operands' class has no such function, or no version of it for these scalars.
pub fn binary(level: Simd, op: Binary, class: Class, scalars: Scalars) -> Option<Loop> {
    macro_rules! of {
        ($masks:tt, $t:ty => $result:ty, |$a:ident, $b:ident| $body:expr) => {
            versions!(level, scalars, $masks, (|$a: $t, $b: $t| -> $result { $body }))
        };
    }
    macro_rules! float {
        ($t:ty, $masks:tt) => {
            match op {
                Binary::Add => of!($masks, $t => $t, |a, b| a + b),
                Binary::Sub => of!($masks, $t => $t, |a, b| a - b),
                Binary::Mul => of!($masks, $t => $t, |a, b| a * b),
                Binary::Div => of!($masks, $t => $t, |a, b| a / b),
                Binary::Rem => of!([0], $t => $t, |a, b| math::fmod(a, b)),
                Binary::Pow => of!([0], $t => $t, |a, b| math::pow(a, b)),
                Binary::Atan2 => of!([0], $t => $t, |a, b| math::atan2(a, b)),
                Binary::Min => of!([0], $t => $t, |a, b| math::min(a, b)),
                Binary::Max => of!([0], $t => $t, |a, b| math::max(a, b)),
                Binary::Eq => of!([0], $t => u8, |a, b| (a == b).into()),
                Binary::Lt => of!([0], $t => u8, |a, b| (a < b).into()),
                Binary::Le => of!([0], $t => u8, |a, b| (a <= b).into()),
                Binary::And | Binary::Or | Binary::Xor => return None,
            }
        };
    }
    Some(match class {
        Class::F32 => float!(f32, [0 1 2]),
        Class::F64 => float!(f64, [0]),
        Class::I64 => match op {
            Binary::Add => of!([0], i64 => i64, |a, b| a.wrapping_add(b)),
            Binary::Sub => of!([0], i64 => i64, |a, b| a.wrapping_sub(b)),
            Binary::Mul => of!([0], i64 => i64, |a, b| a.wrapping_mul(b)),
            Binary::Div => of!([0], i64 => i64, |a, b| if b == 0 { 0 } else { a.wrapping_div(b) }),
            Binary::Rem => of!([0], i64 => i64, |a, b| if b == 0 { 0 } else { a.wrapping_rem(b) }),
            Binary::Pow => of!([0], i64 => i64, |a, b| math::integer_pow(a, b)),
            Binary::Min => of!([0], i64 => i64, |a, b| a.min(b)),
            Binary::Max => of!([0], i64 => i64, |a, b| a.max(b)),
            Binary::And => of!([0], i64 => i64, |a, b| a & b),
            Binary::Or => of!([0], i64 => i64, |a, b| a | b),
            Binary::Xor => of!([0], i64 => i64, |a, b| a ^ b),
            Binary::Eq => of!([0], i64 => u8, |a, b| (a == b).into()),
            Binary::Lt => of!([0], i64 => u8, |a, b| (a < b).into()),
            Binary::Le => of!([0], i64 => u8, |a, b| (a <= b).into()),
            Binary::Atan2 => return None,
        },
        Class::Bool => match op {
            Binary::And => of!([0], u8 => u8, |a, b| a & b),
            Binary::Or => of!([0], u8 => u8, |a, b| a | b),
            Binary::Xor => of!([0], u8 => u8, |a, b| a ^ b),
            _ => return None,
        },
    })
}

/// `None` as for [`binary`].
pub fn mul_add(level: Simd, class: Class, scalars: Scalars) -> Option<Loop> {
    Some(match class {
        Class::F32 => versions!(level, scalars, [0 1 2 4 5 6], (|a: f32, b: f32, c: f32| -> f32 { a.mul_add(b, c) })),
        Class::F64 => versions!(level, scalars, [0], (|a: f64, b: f64, c: f64| -> f64 { a.mul_add(b, c) })),
        Class::I64 | Class::Bool => return None,
    })
}

/// `None` if there is no version for these scalars.
pub fn select(level: Simd, class: Class, scalars: Scalars) -> Option<Loop> {
    // With a mask, since the compiler would turn a choice into one between addresses, which does not vectorise.
    macro_rules! of {
        ($masks:tt, $t:ty) => {
            versions!(
                level,
                scalars,
                $masks,
                (|condition: u8, a: $t, b: $t| -> $t { b ^ ((a ^ b) & <$t>::from(condition).wrapping_neg()) })
            )
        };
    }
    Some(match class {
        Class::Bool => of!([0], u8),
        Class::F32 => of!([0 2 4], u32),
        Class::I64 | Class::F64 => of!([0], u64),
    })
}

/// A vector loop for ordinary angles, and a second look for the rare huge ones.
struct Sine<T, const COSINE: bool>(T);

impl<T: Real, const COSINE: bool> Routine for Sine<T, COSINE> {
    type Arguments = Buffers;

    #[inline(always)]
    unsafe fn run(_: Simd, buffers: &Buffers) {
        let (output, angles, count) = (buffers.output.cast::<T>(), buffers.operands[0].cast::<T>(), buffers.count);
        let mut any_huge = false;
        // SAFETY: the rules of `Buffers`.
        unsafe {
            for at in 0..count {
                any_huge |= math::is_huge_angle(*angles.add(at));
                output.add(at).write(math::sine_of_moderate::<T, COSINE>(*angles.add(at)));
            }
            if any_huge {
                for at in (0..count).filter(|&at| math::is_huge_angle(*angles.add(at))) {
                    output.add(at).write(math::sine_of_huge::<T, COSINE>(*angles.add(at)));
                }
            }
        }
    }
}
