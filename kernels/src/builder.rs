//! Writes programs with the notation of ordinary arithmetic.

use std::cell::RefCell;
use std::ops;

use crate::{Binary, Class, Instruction, Program, Slot, Unary};

/// Writes a [`Program`]. Operands of different classes are cast to the greater.
#[derive(Default)]
pub struct Builder {
    code: RefCell<Vec<(Instruction, Class)>>,
}

/// A value of the program that a [`Builder`] is writing.
#[derive(Clone, Copy)]
pub struct Expr<'b> {
    builder: &'b Builder,
    slot: Slot,
    class: Class,
}

impl Builder {
    fn push(&self, instruction: Instruction, class: Class) -> Expr<'_> {
        let mut code = self.code.borrow_mut();
        code.push((instruction, class));
        Expr { builder: self, slot: (code.len() - 1) as Slot, class }
    }

    /// `class` must be that of the input's dtype.
    pub fn input(&self, number: u8, class: Class) -> Expr<'_> {
        self.push(Instruction::Input(number), class)
    }

    /// A constant, converted to `class` as a cast would.
    pub fn float(&self, value: f64, class: Class) -> Expr<'_> {
        match class {
            Class::Bool => self.push(Instruction::Int((value != 0.0).into()), class),
            Class::I64 => self.push(Instruction::Int(value as i64), class),
            Class::F32 | Class::F64 => self.push(Instruction::Float(value), class),
        }
    }

    /// A constant, converted to `class` as a cast would.
    pub fn int(&self, value: i64, class: Class) -> Expr<'_> {
        match class {
            Class::I64 => self.push(Instruction::Int(value), class),
            Class::F32 => self.float(f64::from(value as f32), class),
            Class::Bool | Class::F64 => self.float(value as f64, class),
        }
    }

    /// See [`Instruction::Coordinate`].
    pub fn coordinate(&self, dim: u8) -> Expr<'_> {
        self.push(Instruction::Coordinate(dim), Class::I64)
    }

    /// See [`Instruction::Random`].
    pub fn random(&self, seed: u64, draw: u64, class: Class) -> Expr<'_> {
        self.push(Instruction::Random { seed, draw }, class)
    }

    /// Starts again from a program, and gives one of its results.
    pub(crate) fn resume(&self, program: &Program, result: usize) -> Expr<'_> {
        self.code.replace(program.code.clone());
        let slot = program.results[result];
        Expr { builder: self, slot, class: program.code[usize::from(slot)].1 }
    }

    /// Takes the program, and leaves the builder empty. It may hold instructions that no result needs.
    pub fn finish(&self, results: &[Expr]) -> Program {
        Program { code: self.code.take(), results: results.iter().map(|result| result.slot).collect() }
    }
}

/// The other operand of an [`Expr`]'s method: another, or a number that takes its class.
pub trait Term<'b> {
    /// As a value in the program of `other`.
    fn beside(self, other: Expr<'b>) -> Expr<'b>;
}

impl<'b> Term<'b> for Expr<'b> {
    fn beside(self, _: Expr<'b>) -> Expr<'b> {
        self
    }
}

impl<'b> Term<'b> for f64 {
    fn beside(self, other: Expr<'b>) -> Expr<'b> {
        other.builder.float(self, other.class)
    }
}

macro_rules! unary_methods {
    ($($method:ident $op:ident),*) => {$(
        #[doc = concat!("See [`Unary::", stringify!($op), "`].")]
        pub fn $method(self) -> Expr<'b> {
            self.unary(Unary::$op)
        }
    )*};
}

macro_rules! binary_methods {
    ($($method:ident $op:ident),*) => {$(
        #[doc = concat!("See [`Binary::", stringify!($op), "`].")]
        pub fn $method(self, other: impl Term<'b>) -> Expr<'b> {
            self.binary(Binary::$op, other.beside(self))
        }
    )*};
}

impl<'b> Expr<'b> {
    unary_methods!(
        abs Abs, sqrt Sqrt, floor Floor, ceil Ceil, trunc Trunc, round Round, exp Exp, expm1 Expm1, log Log,
        log1p Log1p, tanh Tanh, erf Erf, sin Sin, cos Cos
    );
    binary_methods!(pow Pow, atan2 Atan2, min Min, max Max, eq Eq, lt Lt, le Le);

    /// The class of the value.
    pub fn class(self) -> Class {
        self.class
    }

    /// The builder that it came from.
    pub fn builder(self) -> &'b Builder {
        self.builder
    }

    /// A constant of this value's class.
    pub fn like(self, value: f64) -> Expr<'b> {
        value.beside(self)
    }

    /// See [`Instruction::Cast`].
    pub fn cast(self, class: Class) -> Expr<'b> {
        if class == self.class { self } else { self.builder.push(Instruction::Cast(self.slot), class) }
    }

    fn unary(self, op: Unary) -> Expr<'b> {
        let least = match op {
            Unary::Not => Class::Bool,
            Unary::Neg | Unary::Abs => Class::I64,
            Unary::Floor | Unary::Ceil | Unary::Trunc | Unary::Round if !self.class.is_float() => return self,
            _ => Class::F32,
        };
        let operand = self.cast(self.class.max(least));
        self.builder.push(Instruction::Unary(op, operand.slot), operand.class)
    }

    fn binary(self, op: Binary, other: Expr<'b>) -> Expr<'b> {
        let least = match op {
            Binary::And | Binary::Or | Binary::Xor => Class::Bool,
            Binary::Atan2 => Class::F32,
            _ => Class::I64,
        };
        let class = self.class.max(other.class).max(least);
        let compares = matches!(op, Binary::Eq | Binary::Lt | Binary::Le);
        let instruction = Instruction::Binary(op, self.cast(class).slot, other.cast(class).slot);
        self.builder.push(instruction, if compares { Class::Bool } else { class })
    }

    /// True for a NaN too.
    pub fn ne(self, other: impl Term<'b>) -> Expr<'b> {
        !self.eq(other)
    }

    /// False for a NaN.
    pub fn gt(self, other: impl Term<'b>) -> Expr<'b> {
        other.beside(self).lt(self)
    }

    /// False for a NaN.
    pub fn ge(self, other: impl Term<'b>) -> Expr<'b> {
        other.beside(self).le(self)
    }

    /// Of class `Bool`.
    pub fn is_nan(self) -> Expr<'b> {
        self.ne(self)
    }

    /// `self * factor + addend`, rounded once.
    pub fn mul_add(self, factor: impl Term<'b>, addend: impl Term<'b>) -> Expr<'b> {
        let operands = [self, factor.beside(self), addend.beside(self)];
        let class = self.class.max(operands[1].class).max(operands[2].class);
        let [a, b, c] = operands.map(|operand| operand.cast(class));
        if class.is_float() { self.builder.push(Instruction::MulAdd(a.slot, b.slot, c.slot), class) } else { a * b + c }
    }

    /// `replacement` where `condition` holds, and this value elsewhere.
    pub fn unless(self, condition: Expr<'b>, replacement: impl Term<'b>) -> Expr<'b> {
        let replacement = replacement.beside(self);
        let class = self.class.max(replacement.class);
        let slots = (condition.cast(Class::Bool).slot, replacement.cast(class).slot, self.cast(class).slot);
        self.builder.push(Instruction::Select(slots.0, slots.1, slots.2), class)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'b, T: Term<'b>> ops::$trait<T> for Expr<'b> {
            type Output = Expr<'b>;

            fn $method(self, other: T) -> Expr<'b> {
                self.binary(Binary::$op, other.beside(self))
            }
        }

        impl<'b> ops::$trait<Expr<'b>> for f64 {
            type Output = Expr<'b>;

            fn $method(self, other: Expr<'b>) -> Expr<'b> {
                self.beside(other).binary(Binary::$op, other)
            }
        }
    )*};
}

operators!(
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem,
    BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor
);

impl<'b> ops::Neg for Expr<'b> {
    type Output = Expr<'b>;

    fn neg(self) -> Expr<'b> {
        self.unary(Unary::Neg)
    }
}

impl<'b> ops::Not for Expr<'b> {
    type Output = Expr<'b>;

    fn not(self) -> Expr<'b> {
        self.unary(Unary::Not)
    }
}
