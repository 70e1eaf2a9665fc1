//! An op's arguments: flat on the wire and on the hot path, a tree for those who read them.

use super::{Arg, Names, Op, OpDef};
use std::slice::Iter;

#[derive(Clone, Debug, PartialEq)]
pub enum Argument<'a> {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Complex(f64, f64),
    Text(&'a str),
    Constant(&'a str),
    Device(&'a str),
    Generator,
    /// An index into the op's inputs.
    Tensor(usize),
    List(Vec<Argument<'a>>),
    Sparse(&'a str, Vec<Argument<'a>>),
    Opaque(&'a str),
}

impl Argument<'_> {
    pub fn as_number(&self) -> Option<f64> {
        match *self {
            Argument::Int(value) => Some(value as f64),
            Argument::Float(value) => Some(value),
            _ => None,
        }
    }

    pub fn as_input(&self) -> Option<usize> {
        match *self {
            Argument::Tensor(input) => Some(input),
            _ => None,
        }
    }
}

const DEEPEST_LIST: usize = 8;
const DAMAGED: Argument<'static> = Argument::Opaque("damaged");

struct Parser<'a> {
    tokens: Iter<'a, Arg>,
    names: &'a Names,
    inputs: std::ops::Range<usize>,
}

impl<'a> Parser<'a> {
    fn values(&mut self, count: u32, depth: usize) -> Option<Vec<Argument<'a>>> {
        (0..count).map(|_| self.value(depth + 1)).collect()
    }

    fn value(&mut self, depth: usize) -> Option<Argument<'a>> {
        if depth > DEEPEST_LIST {
            return None;
        }
        Some(match *self.tokens.next()? {
            Arg::None => Argument::None,
            Arg::Bool(value) => Argument::Bool(value),
            Arg::Int(value) => Argument::Int(value),
            Arg::Float(value) => Argument::Float(value),
            Arg::Complex(real, imaginary) => Argument::Complex(real, imaginary),
            Arg::Text(id) => Argument::Text(self.names.text(id)?),
            Arg::Constant(id) => Argument::Constant(self.names.text(id)?),
            Arg::Device(id) => Argument::Device(self.names.text(id)?),
            Arg::Opaque(id) => Argument::Opaque(self.names.text(id)?),
            Arg::Generator => Argument::Generator,
            Arg::Tensor => Argument::Tensor(self.inputs.next()?),
            Arg::List(count) => Argument::List(self.values(count, depth)?),
            Arg::Sparse(layout) => Argument::Sparse(self.names.text(layout)?, self.values(3, depth)?),
            Arg::Keyword(_) => return None,
        })
    }
}

impl Op {
    /// The arguments that were passed, each with its parameter's name. Defaults are left out.
    pub fn arguments<'a>(&'a self, def: &'a OpDef, names: &'a Names) -> Vec<(&'a str, Argument<'a>)> {
        let mut parser = Parser { tokens: self.args.iter(), names, inputs: 0..self.inputs.len() };
        let mut arguments = Vec::new();
        while let Some(token) = parser.tokens.as_slice().first() {
            let name = if let Arg::Keyword(name) = token {
                parser.tokens.next();
                names.text(*name)
            } else {
                def.parameters.get(arguments.len()).map(String::as_str)
            };
            arguments.push((name.unwrap_or(""), parser.value(0).unwrap_or(DAMAGED)));
        }
        arguments
    }
}
