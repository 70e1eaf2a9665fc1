//! Programs: what a kernel computes for each element.
//!
//! A program is straight-line code over four classes of value. Devices interpret it, so a formula is written once,
//! rounds once to a narrow dtype, and needs no compiler at run time.

use smallvec::SmallVec;

use crate::DType;

/// What a value is while a program computes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// True or false.
    Bool,
    /// Every integer dtype. Arithmetic wraps, and a store keeps the low bits.
    I64,
    /// `f32`, and also `f16` and `bf16`, which a store rounds to nearest even.
    F32,
    /// `f64`.
    F64,
}

impl Class {
    /// `None` for the dtypes that kernels do not compute with: complex, 8-bit floats, `u16`, `u32` and `u64`.
    pub fn of(dtype: DType) -> Option<Class> {
        match dtype {
            DType::Bool => Some(Class::Bool),
            DType::U8 | DType::I8 | DType::I16 | DType::I32 | DType::I64 => Some(Class::I64),
            DType::F16 | DType::BF16 | DType::F32 => Some(Class::F32),
            DType::F64 => Some(Class::F64),
            _ => None,
        }
    }

    /// The dtype that holds its values as they are.
    pub fn dtype(self) -> DType {
        match self {
            Class::Bool => DType::Bool,
            Class::I64 => DType::I64,
            Class::F32 => DType::F32,
            Class::F64 => DType::F64,
        }
    }

    /// Whether it is `F32` or `F64`.
    pub fn is_float(self) -> bool {
        self >= Class::F32
    }
}

/// A function of one value, which keeps its class. `Neg` and `Abs` take floats and `I64`, `Not` takes `I64` and
/// `Bool`, and the rest take floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Unary {
    Neg,
    Abs,
    Not,
    Sqrt,
    Floor,
    Ceil,
    Trunc,
    /// Halves go to the even neighbour.
    Round,
    Exp,
    Expm1,
    Log,
    Log1p,
    Tanh,
    Erf,
    Sin,
    Cos,
}

/// A function of two values of one class. `And`, `Or` and `Xor` take `I64` and `Bool`, `Atan2` takes floats, and the
/// rest take floats and `I64`. Comparisons give `Bool`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers round towards zero, `x / 0` is 0, and `MIN / -1` is `MIN`.
    Div,
    /// The exact remainder with the dividend's sign, as C's `fmod`. For integers `x % 0` is 0.
    Rem,
    /// As C's `pow`. An integer to a negative power is 0, unless it is 1 or -1.
    Pow,
    Atan2,
    /// A NaN wins, and -0 is below +0.
    Min,
    Max,
    And,
    Or,
    Xor,
    Eq,
    Lt,
    Le,
}

/// A value, by the place of the instruction that computes it.
pub type Slot = u16;

/// One step of a program. Its operands are earlier steps.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Instruction {
    /// The element of the kernel's input of this number.
    Input(u8),
    /// A constant of class `F32` or `F64`, rounded to it.
    Float(f64),
    /// A constant of class `I64` or `Bool`.
    Int(i64),
    /// The element's coordinate along a dimension, of class `I64`.
    Coordinate(u8),
    /// Philox4x32-10 with `seed` as its key and (block, `draw`) as its counter, low words first.
    ///
    /// For `F32`, the element at row-major index `i` takes word `i % 4` of block `i / 4`, and its top 24 bits make a
    /// number in [0, 1). For `I64` it takes pair `i % 2` of block `i / 2`, and for `F64` that pair's top 53 bits.
    Random {
        /// The generator's key.
        seed: u64,
        /// Differs for every use of the generator.
        draw: u64,
    },
    /// To this instruction's class. A float becomes an integer as by Rust's `as`, and anything but 0 is true.
    Cast(Slot),
    /// See [`Unary`].
    Unary(Unary, Slot),
    /// See [`Binary`].
    Binary(Binary, Slot, Slot),
    /// `a * b + c`, rounded once. Floats only.
    MulAdd(Slot, Slot, Slot),
    /// The second if the first is true, and otherwise the third.
    Select(Slot, Slot, Slot),
}

/// Instructions, each with the class of its value, and which of the values are results.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Program {
    pub(crate) code: Vec<(Instruction, Class)>,
    pub(crate) results: SmallVec<[Slot; 4]>,
}

impl Program {
    /// The instructions in order, each with the class of its value.
    pub fn code(&self) -> &[(Instruction, Class)] {
        &self.code
    }

    /// The values that go to a kernel's outputs.
    pub fn results(&self) -> &[Slot] {
        &self.results
    }
}

impl Instruction {
    /// The values that it uses.
    pub fn operands(self) -> impl Iterator<Item = Slot> {
        let (slots, count) = match self {
            Instruction::Cast(a) | Instruction::Unary(_, a) => ([a, 0, 0], 1),
            Instruction::Binary(_, a, b) => ([a, b, 0], 2),
            Instruction::MulAdd(a, b, c) | Instruction::Select(a, b, c) => ([a, b, c], 3),
            _ => ([0; 3], 0),
        };
        slots.into_iter().take(count)
    }
}
