use super::chain::{Link, Source};
use crate::{Binary, Instruction, Unary};

/// What a step does to `f32` values, if a chain can do it too.
#[derive(Clone, Copy, PartialEq)]
pub enum Arithmetic {
    Add,
    Sub,
    Mul,
    Div,
    Sqrt,
    MulAdd,
    Copy,
}

impl Arithmetic {
    pub fn of(instruction: Instruction) -> Option<Arithmetic> {
        Some(match instruction {
            Instruction::Binary(Binary::Add, ..) => Arithmetic::Add,
            Instruction::Binary(Binary::Sub, ..) => Arithmetic::Sub,
            Instruction::Binary(Binary::Mul, ..) => Arithmetic::Mul,
            Instruction::Binary(Binary::Div, ..) => Arithmetic::Div,
            Instruction::Unary(Unary::Sqrt, _) => Arithmetic::Sqrt,
            Instruction::MulAdd(..) => Arithmetic::MulAdd,
            _ => return None,
        })
    }

    /// For a running value that is the operand at this position.
    pub fn link(self, position: usize, [a, b, c]: [Source; 3]) -> Option<Link> {
        let other = if position == 0 { b } else { a };
        Some(match (self, position) {
            (Arithmetic::Add, _) => Link::Add(other),
            (Arithmetic::Sub, 0) => Link::Sub(other),
            (Arithmetic::Sub, _) => Link::SubFrom(other),
            (Arithmetic::Mul, _) => Link::Mul(other),
            (Arithmetic::Div, 0) => Link::Div(other),
            (Arithmetic::Div, _) => Link::DivInto(other),
            (Arithmetic::Sqrt, _) => Link::Sqrt,
            (Arithmetic::MulAdd, 2) => Link::AddProduct(a, b),
            (Arithmetic::MulAdd, _) => Link::MulAdd(other, c),
            (Arithmetic::Copy, _) => return None,
        })
    }

    pub fn operands(self) -> usize {
        match self {
            Arithmetic::Sqrt | Arithmetic::Copy => 1,
            Arithmetic::MulAdd => 3,
            _ => 2,
        }
    }
}
