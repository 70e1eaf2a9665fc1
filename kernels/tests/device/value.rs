//! One value, and the arithmetic that the contract gives it.

use gradtape_kernels::{Binary, Class, DType, Fold, Unary};
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Value {
    Bool(bool),
    I64(i64),
    F32(f32),
    F64(f64),
}

use Value::*;

impl Value {
    /// Only the dtype's low bits count.
    pub fn from_bits(dtype: DType, bits: u64) -> Value {
        match dtype {
            DType::Bool => Bool(bits as u8 != 0),
            DType::U8 => I64((bits as u8).into()),
            DType::I8 => I64((bits as i8).into()),
            DType::I16 => I64((bits as i16).into()),
            DType::I32 => I64((bits as i32).into()),
            DType::I64 => I64(bits as i64),
            DType::F16 => F32(f16::from_bits(bits as u16).to_f32()),
            DType::BF16 => F32(bf16::from_bits(bits as u16).to_f32()),
            DType::F32 => F32(f32::from_bits(bits as u32)),
            DType::F64 => F64(f64::from_bits(bits)),
            _ => panic!("{dtype} has no class"),
        }
    }

    pub fn to_bits(self, dtype: DType) -> u64 {
        match (self.cast(Class::of(dtype).unwrap()), dtype) {
            (Bool(x), _) => x.into(),
            (I64(x), _) => x as u64,
            (F32(x), DType::F16) => f16::from_f32(x).to_bits().into(),
            (F32(x), DType::BF16) => bf16::from_f32(x).to_bits().into(),
            (F32(x), _) => x.to_bits().into(),
            (F64(x), _) => x.to_bits(),
        }
    }

    pub fn class(self) -> Class {
        match self {
            Bool(_) => Class::Bool,
            I64(_) => Class::I64,
            F32(_) => Class::F32,
            F64(_) => Class::F64,
        }
    }

    pub fn cast(self, class: Class) -> Value {
        match (self, class) {
            (Bool(x), _) => I64(x.into()).cast(class),
            (F32(x), _) => F64(x.into()).cast(class),
            (I64(x), Class::Bool) => Bool(x != 0),
            (I64(x), Class::F32) => F32(x as f32),
            (I64(x), Class::F64) => F64(x as f64),
            (F64(x), Class::Bool) => Bool(x != 0.0),
            (F64(x), Class::I64) => I64(x as i64),
            (F64(x), Class::F32) => F32(x as f32),
            _ => self,
        }
    }

    pub fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// `None` for the functions that are not exact.
    pub fn unary(self, op: Unary) -> Option<Value> {
        Some(match (self, op) {
            (Bool(x), Unary::Not) => Bool(!x),
            (I64(x), Unary::Not) => I64(!x),
            (I64(x), Unary::Neg) => I64(x.wrapping_neg()),
            (I64(x), Unary::Abs) => I64(x.wrapping_abs()),
            // An `f64` has enough digits that rounding twice changes nothing.
            (F32(x), _) => F64(x.into()).unary(op)?.cast(Class::F32),
            (F64(x), Unary::Neg) => F64(-x),
            (F64(x), Unary::Abs) => F64(x.abs()),
            (F64(x), Unary::Sqrt) => F64(x.sqrt()),
            (F64(x), Unary::Floor) => F64(x.floor()),
            (F64(x), Unary::Ceil) => F64(x.ceil()),
            (F64(x), Unary::Trunc) => F64(x.trunc()),
            (F64(x), Unary::Round) => F64(x.round_ties_even()),
            _ => return None,
        })
    }

    /// `None` for the functions that are not exact.
    pub fn binary(self, op: Binary, other: Value) -> Option<Value> {
        Some(match (self, other, op) {
            (_, _, Binary::Eq) => Bool(self == other),
            (_, _, Binary::Lt) => Bool(self < other),
            (_, _, Binary::Le) => Bool(self <= other),
            (Bool(a), Bool(b), _) => I64(a.into()).binary(op, I64(b.into()))?.cast(Class::Bool),
            (F32(a), F32(b), _) => F64(a.into()).binary(op, F64(b.into()))?.cast(Class::F32),
            (I64(a), I64(b), _) => I64(match op {
                Binary::Add => a.wrapping_add(b),
                Binary::Sub => a.wrapping_sub(b),
                Binary::Mul => a.wrapping_mul(b),
                Binary::Div => i128::from(a).checked_div(b.into()).unwrap_or(0) as i64,
                Binary::Rem => i128::from(a).checked_rem(b.into()).unwrap_or(0) as i64,
                Binary::Pow if b < 0 => i64::from(a == 1 || a == -1) * if b % 2 == 0 { 1 } else { a },
                Binary::Pow => {
                    let high = a.wrapping_pow((b >> 32) as u32).wrapping_pow(1 << 16).wrapping_pow(1 << 16);
                    high.wrapping_mul(a.wrapping_pow(b as u32))
                }
                Binary::Min => a.min(b),
                Binary::Max => a.max(b),
                Binary::And => a & b,
                Binary::Or => a | b,
                Binary::Xor => a ^ b,
                _ => return None,
            }),
            (F64(a), F64(b), _) => F64(match op {
                Binary::Add => a + b,
                Binary::Sub => a - b,
                Binary::Mul => a * b,
                Binary::Div => a / b,
                Binary::Rem => a % b,
                Binary::Min | Binary::Max if a.is_nan() || b.is_nan() => f64::NAN,
                Binary::Min => std::cmp::min_by(a, b, f64::total_cmp),
                Binary::Max => std::cmp::max_by(a, b, f64::total_cmp),
                _ => return None,
            }),
            _ => panic!("{self:?} and {other:?} differ in class"),
        })
    }

    pub fn mul_add(self, factor: Value, addend: Value) -> Value {
        match (self, factor, addend) {
            (F32(a), F32(b), F32(c)) => F32(a.mul_add(b, c)),
            (F64(a), F64(b), F64(c)) => F64(a.mul_add(b, c)),
            _ => panic!("{self:?}, {factor:?} and {addend:?} are not floats of one class"),
        }
    }

    pub fn identity(fold: Fold, class: Class) -> Value {
        let identity = match fold {
            Fold::Sum => 0.0,
            Fold::Product => 1.0,
            Fold::Min | Fold::ArgMin => f64::INFINITY,
            Fold::Max | Fold::ArgMax => f64::NEG_INFINITY,
        };
        F64(identity).cast(class)
    }

    pub fn fold(self, fold: Fold, other: Value) -> Value {
        let op = match fold {
            Fold::Sum => Binary::Add,
            Fold::Product => Binary::Mul,
            Fold::Min | Fold::ArgMin => Binary::Min,
            Fold::Max | Fold::ArgMax => Binary::Max,
        };
        self.binary(op, other).unwrap()
    }
}
