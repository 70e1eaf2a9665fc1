//! Random programs, each value beside what it should be for every element.

use gradtape_kernels::{Binary, Builder, Class, Cpu, DType, Device, Expr, Layout, Operand, Simd, Unary};

use crate::arena::Arena;
use crate::generator::uniform;
use crate::samples::Dice;
use crate::value::Value;

pub const CLASSES: [Class; 4] = [Class::Bool, Class::I64, Class::F32, Class::F64];
pub const UNARY: [Unary; 16] = {
    use Unary::*;
    [Neg, Abs, Not, Sqrt, Floor, Ceil, Trunc, Round, Exp, Expm1, Log, Log1p, Tanh, Erf, Sin, Cos]
};
pub const BINARY: [Binary; 15] = {
    use Binary::*;
    [Add, Sub, Mul, Div, Rem, Pow, Atan2, Min, Max, And, Or, Xor, Eq, Lt, Le]
};

pub fn unary(op: Unary, x: Expr) -> Expr {
    match op {
        Unary::Neg => -x,
        Unary::Abs => x.abs(),
        Unary::Not => !x,
        Unary::Sqrt => x.sqrt(),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Trunc => x.trunc(),
        Unary::Round => x.round(),
        Unary::Exp => x.exp(),
        Unary::Expm1 => x.expm1(),
        Unary::Log => x.log(),
        Unary::Log1p => x.log1p(),
        Unary::Tanh => x.tanh(),
        Unary::Erf => x.erf(),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
    }
}

pub fn binary<'b>(op: Binary, a: Expr<'b>, b: Expr<'b>) -> Expr<'b> {
    match op {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a * b,
        Binary::Div => a / b,
        Binary::Rem => a % b,
        Binary::Pow => a.pow(b),
        Binary::Atan2 => a.atan2(b),
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::Eq => a.eq(b),
        Binary::Lt => a.lt(b),
        Binary::Le => a.le(b),
    }
}

/// A function that is not exact, as the plainest kernel computes it. The accuracy tests vouch for that.
fn approximated(arguments: &[&[Value]], function: impl for<'b> Fn(&[Expr<'b>]) -> Expr<'b>) -> Vec<Value> {
    let (mut arena, builder, class) = (Arena::default(), Builder::default(), arguments[0][0].class());
    let dtype = if class == Class::F32 { DType::F32 } else { DType::F64 };
    let inputs: Vec<Operand> = arguments.iter().map(|values| arena.holding(dtype, values)).collect();
    let outputs = [arena.holding(dtype, arguments[0])];
    let program = builder.finish(&[function(&[builder.input(0, class), builder.input(1, class)])]);
    let (outcome, found) = arena.run(&mut Cpu::new(1, Simd::best()), |device| device.map(&program, &inputs, &outputs));
    outcome.unwrap();
    found.values(&outputs[0])
}

#[derive(Clone)]
pub struct Formula<'b> {
    pub expr: Expr<'b>,
    /// In row-major order.
    pub values: Vec<Value>,
}

impl<'b> Formula<'b> {
    pub fn input(builder: &'b Builder, arena: &Arena, inputs: &[Operand], number: usize) -> Formula<'b> {
        let class = Class::of(inputs[number].layout.dtype).unwrap();
        Formula { expr: builder.input(number as u8, class), values: arena.values(&inputs[number]) }
    }

    pub fn cast(&self, class: Class) -> Formula<'b> {
        Formula { expr: self.expr.cast(class), values: self.values.iter().map(|value| value.cast(class)).collect() }
    }

    /// Casts first if the class has no such function.
    pub fn unary(&self, op: Unary) -> Formula<'b> {
        let x = self.cast(match op {
            Unary::Not => self.expr.class().min(Class::I64),
            Unary::Neg | Unary::Abs => self.expr.class().max(Class::I64),
            _ => self.expr.class().max(Class::F32),
        });
        let exact: Option<Vec<Value>> = x.values.iter().map(|value| value.unary(op)).collect();
        Formula {
            expr: unary(op, x.expr),
            values: exact.unwrap_or_else(|| approximated(&[&x.values], |x| unary(op, x[0]))),
        }
    }

    pub fn binary(&self, op: Binary, other: &Formula<'b>) -> Formula<'b> {
        let greater = self.expr.class().max(other.expr.class());
        let class = match op {
            Binary::And | Binary::Or | Binary::Xor => greater.min(Class::I64),
            Binary::Atan2 => greater.max(Class::F32),
            _ => greater.max(Class::I64),
        };
        let (a, b) = (self.cast(class), other.cast(class));
        let exact: Option<Vec<Value>> = a.values.iter().zip(&b.values).map(|(a, &b)| a.binary(op, b)).collect();
        let values = exact.unwrap_or_else(|| approximated(&[&a.values, &b.values], |x| binary(op, x[0], x[1])));
        Formula { expr: binary(op, a.expr, b.expr), values }
    }

    fn mul_add(&self, factor: &Formula<'b>, addend: &Formula<'b>) -> Formula<'b> {
        let class = self.expr.class().max(Class::F32);
        let [a, b, c] = [self, factor, addend].map(|operand| operand.cast(class));
        let values = (0..a.values.len()).map(|at| a.values[at].mul_add(b.values[at], c.values[at])).collect();
        Formula { expr: a.expr.mul_add(b.expr, c.expr), values }
    }

    fn unless(&self, condition: &Formula<'b>, replacement: &Formula<'b>) -> Formula<'b> {
        let (condition, replacement) = (condition.cast(Class::Bool), replacement.cast(self.expr.class()));
        let chosen = |at| if condition.values[at] == Value::Bool(true) { &replacement } else { self }.values[at];
        let values = (0..self.values.len()).map(chosen).collect();
        Formula { expr: self.expr.unless(condition.expr, replacement.expr), values }
    }
}

fn leaf<'b>(dice: &mut Dice, builder: &'b Builder, shape: &[u64]) -> Formula<'b> {
    let layout = Layout::contiguous(DType::I64, shape);
    let (class, indices) = (dice.pick(&CLASSES), 0..layout.numel());
    match dice.below(4) {
        0 if !shape.is_empty() => {
            let dim = dice.below(shape.len() as u64) as usize;
            let values = indices.map(|index| Value::I64((index / layout.strides[dim] % shape[dim]) as i64)).collect();
            Formula { expr: builder.coordinate(dim as u8), values }
        }
        1 if class != Class::Bool => {
            let (seed, draw) = (dice.bits(), dice.bits());
            let values = indices.map(|index| uniform(seed, draw, index, class)).collect();
            Formula { expr: builder.random(seed, draw, class), values }
        }
        _ => {
            let number = dice.pick(&[0.0, -0.0, 0.1, 1.0, -2.5, 3.0, 1e-42, f64::INFINITY]);
            Formula {
                expr: builder.float(number, class),
                values: vec![Value::F64(number).cast(class); indices.count()],
            }
        }
    }
}

/// Some results of a random program. They may repeat, or be inputs or constants.
pub fn results<'b>(
    dice: &mut Dice,
    builder: &'b Builder,
    (arena, inputs): (&Arena, &[Operand]),
    shape: &[u64],
    count: u64,
) -> Vec<Formula<'b>> {
    let mut known: Vec<_> = (0..inputs.len()).map(|number| Formula::input(builder, arena, inputs, number)).collect();
    while known.is_empty() || dice.one_in(2) {
        known.push(leaf(dice, builder, shape));
    }
    let choose = |dice: &mut Dice, count: usize| {
        let reach = if dice.one_in(2) { count } else { count.min(2) };
        count - 1 - dice.below(reach as u64) as usize
    };
    // Kernels treat long stretches of `f32` arithmetic specially.
    let only_arithmetic = dice.one_in(3);
    if only_arithmetic {
        known = known.iter().map(|formula| formula.cast(Class::F32)).collect();
    }
    for _ in 0..if only_arithmetic { 2 + dice.below(10) } else { dice.pick(&[0, 1, 1, 2, 4, 12]) } {
        let [a, b, c] = [(); 3].map(|()| &known[choose(dice, known.len())]);
        known.push(match if only_arithmetic { dice.pick(&[1, 1, 7, 7, 8, 8, 9, 9, 9, 10]) } else { dice.below(10) } {
            0 => a.cast(dice.pick(&CLASSES)),
            1 => a.mul_add(b, c),
            2 => a.unless(b, c),
            3..5 => a.unary(dice.pick(&UNARY)),
            5..7 => a.binary(dice.pick(&BINARY), b),
            7..10 => a.binary(dice.pick(&BINARY[..4]), b),
            _ => a.unary(Unary::Abs).unary(Unary::Sqrt),
        });
    }
    (0..count).map(|_| known[choose(dice, known.len())].clone()).collect()
}
