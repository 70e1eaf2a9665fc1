//! Element types, and the number that each bit pattern stands for.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements. All are stored little-endian.
///
/// The engine computes with `Bool`, `U8`, the signed integers and the real floats. The others occur only in the
/// traces of other frameworks.
// The engine exports this type, so whatever is not hidden here is part of its stable API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// One byte: 0 is false, anything else is true.
    Bool,
    /// An unsigned 8-bit integer.
    U8,
    /// A signed 8-bit integer.
    I8,
    /// An unsigned 16-bit integer.
    U16,
    /// A signed 16-bit integer.
    I16,
    /// An unsigned 32-bit integer.
    U32,
    /// A signed 32-bit integer.
    I32,
    /// An unsigned 64-bit integer.
    U64,
    /// A signed 64-bit integer.
    I64,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// 4 exponent and 3 mantissa bits, with no infinities.
    F8E4M3Fn,
    /// 4 exponent and 3 mantissa bits, with no infinities and a NaN in place of -0.
    F8E4M3Fnuz,
    /// The upper half of an `f16`.
    F8E5M2,
    /// 5 exponent and 2 mantissa bits, with no infinities and a NaN in place of -0.
    F8E5M2Fnuz,
    /// A power of two, or NaN.
    F8E8M0Fnu,
    /// A pair of `f16`, the real part first.
    C32,
    /// A pair of `f32`, the real part first.
    C64,
    /// A pair of `f64`, the real part first.
    C128,
}

impl DType {
    /// Every type, in the order of declaration.
    #[doc(hidden)]
    pub const ALL: [DType; 21] = {
        use DType::*;
        [
            Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz,
            F8E8M0Fnu, C32, C64, C128,
        ]
    };

    /// The size of one element.
    #[inline]
    pub const fn size_bytes(self) -> usize {
        use DType::*;
        match self {
            Bool | U8 | I8 | F8E4M3Fn | F8E4M3Fnuz | F8E5M2 | F8E5M2Fnuz | F8E8M0Fnu => 1,
            U16 | I16 | F16 | BF16 => 2,
            U32 | I32 | F32 | C32 => 4,
            U64 | I64 | F64 | C64 => 8,
            C128 => 16,
        }
    }

    /// The short name that traces and messages use, such as `bf16`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "u8",
            Self::I8 => "i8",
            Self::U16 => "u16",
            Self::I16 => "i16",
            Self::U32 => "u32",
            Self::I32 => "i32",
            Self::U64 => "u64",
            Self::I64 => "i64",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F8E4M3Fn => "f8e4m3fn",
            Self::F8E4M3Fnuz => "f8e4m3fnuz",
            Self::F8E5M2 => "f8e5m2",
            Self::F8E5M2Fnuz => "f8e5m2fnuz",
            Self::F8E8M0Fnu => "f8e8m0fnu",
            Self::C32 => "c32",
            Self::C64 => "c64",
            Self::C128 => "c128",
        }
    }

    /// The inverse of [`name`](Self::name).
    #[doc(hidden)]
    pub fn from_name(name: &str) -> Option<DType> {
        Self::ALL.into_iter().find(|dtype| dtype.name() == name)
    }

    /// Whether an element is a pair of real and imaginary components.
    #[inline]
    #[doc(hidden)]
    pub const fn is_complex(self) -> bool {
        matches!(self, Self::C32 | Self::C64 | Self::C128)
    }

    /// Whether it is one of the 8-bit floats.
    #[inline]
    #[doc(hidden)]
    pub const fn is_float8(self) -> bool {
        self.is_float() && self.size_bytes() == 1
    }

    /// Whether the type can hold a NaN. Complex types can.
    #[inline]
    pub const fn is_float(self) -> bool {
        use DType::*;
        !matches!(self, Bool | U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64)
    }

    /// The largest finite value, of a component if the type is complex.
    pub fn largest(self) -> f64 {
        match self {
            Self::Bool => 1.0,
            Self::U8 => u8::MAX.into(),
            Self::I8 => i8::MAX.into(),
            Self::U16 => u16::MAX.into(),
            Self::I16 => i16::MAX.into(),
            Self::U32 => u32::MAX.into(),
            Self::I32 => i32::MAX.into(),
            Self::U64 => u64::MAX as f64,
            Self::I64 => i64::MAX as f64,
            Self::F16 | Self::C32 => f16::MAX.into(),
            Self::BF16 => bf16::MAX.into(),
            Self::F32 | Self::C64 => f32::MAX.into(),
            Self::F64 | Self::C128 => f64::MAX,
            Self::F8E4M3Fn => 448.0,
            Self::F8E4M3Fnuz => 240.0,
            Self::F8E5M2 | Self::F8E5M2Fnuz => 57344.0,
            Self::F8E8M0Fnu => power_of_two(127),
        }
    }

    /// The smallest positive value that has full precision: 1 for integers.
    #[doc(hidden)]
    pub fn smallest_normal(self) -> f64 {
        use DType::*;
        power_of_two(match self {
            Bool | U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64 => 0,
            F8E4M3Fn => -6,
            F8E4M3Fnuz => -7,
            F16 | C32 | F8E5M2 => -14,
            F8E5M2Fnuz => -15,
            BF16 | F32 | C64 => -126,
            F8E8M0Fnu => -127,
            F64 | C128 => -1022,
        })
    }

    /// The type of the real and imaginary parts. A real type is its own component.
    #[inline]
    #[doc(hidden)]
    pub const fn component(self) -> DType {
        match self {
            Self::C32 => Self::F16,
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            real => real,
        }
    }

    /// The narrowest complex type that holds a float's values. That of an integer is `C64`.
    #[doc(hidden)]
    pub const fn complex(self) -> DType {
        match self.component() {
            Self::F16 => Self::C32,
            Self::F64 => Self::C128,
            _ => Self::C64,
        }
    }

    /// The value of one component, given its zero-extended bits.
    #[inline]
    pub(crate) const fn decode(self, bits: u64) -> f64 {
        let byte = bits as u8;
        match self {
            Self::Bool => (byte != 0) as u8 as f64,
            Self::U8 | Self::U16 | Self::U32 | Self::U64 => bits as f64,
            Self::I8 => bits as i8 as f64,
            Self::I16 => bits as i16 as f64,
            Self::I32 => bits as i32 as f64,
            Self::I64 => bits as i64 as f64,
            Self::F16 | Self::C32 => f16::from_bits(bits as u16).to_f64_const(),
            Self::BF16 => bf16::from_bits(bits as u16).to_f64_const(),
            Self::F32 | Self::C64 => f32::from_bits(bits as u32) as f64,
            Self::F64 | Self::C128 => f64::from_bits(bits),
            Self::F8E5M2 => f16::from_bits((byte as u16) << 8).to_f64_const(),
            Self::F8E4M3Fn if byte & 0x7f == 0x7f => f64::NAN,
            Self::F8E4M3Fnuz | Self::F8E5M2Fnuz if byte == 0x80 => f64::NAN,
            Self::F8E8M0Fnu if byte == 0xff => f64::NAN,
            Self::F8E4M3Fn => finite_fp8(byte, 3, 7),
            Self::F8E4M3Fnuz => finite_fp8(byte, 3, 8),
            Self::F8E5M2Fnuz => finite_fp8(byte, 2, 16),
            Self::F8E8M0Fnu => power_of_two(byte as i32 - 127),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Exact for exponents from -1022 to 1023.
#[inline]
pub(crate) const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

const fn finite_fp8(byte: u8, mantissa_bits: i32, bias: i32) -> f64 {
    let exponent = (byte & 0x7f) as i32 >> mantissa_bits;
    let mantissa = byte as i32 & ((1 << mantissa_bits) - 1);
    let significand = if exponent == 0 { mantissa * 2 } else { mantissa + (1 << mantissa_bits) };
    let magnitude = significand as f64 * power_of_two(exponent - bias - mantissa_bits);
    if byte & 0x80 == 0 { magnitude } else { -magnitude }
}
