//! Elementwise formulas of complex numbers.

use super::number::Complex;
use crate::dispatch::{Args, Op, Value, ops};
use crate::error::ensure;
use crate::launch::{self, Exprs};
use crate::ops::promotion::common;
use crate::tensor::class_of;
use crate::{DType, Result, Tensor, shape};

#[derive(Clone, Copy, PartialEq)]
enum Gives {
    Both,
    /// The formula's real part.
    Real,
    /// Likewise, as a `bool`.
    Flag,
}

type Formula<const N: usize> = for<'b> fn([Complex<'b>; N], &Args) -> Complex<'b>;

/// An op whose first `N` parameters are the operands of a formula. Real ones get an imaginary part of 0.
fn elementwise<const N: usize>(schema: &'static str, gives: Gives, formula: Formula<N>) -> Op {
    Op::new(schema, move |args| {
        let parts: Vec<[Value; 2]> = args.values[..N].iter().map(parts_of).collect();
        let is_operand = |part: &Value| part.as_tensor().is_some() || part.as_number().is_some();
        ensure!(parts.iter().flatten().all(is_operand), "the operands must be tensors or numbers");
        let voters = parts.iter().zip(&args.op.parameters).filter(|(_, parameter)| !parameter.is_keyword);
        let component = common(voters.map(|([re, _], _)| re)).complex().component();
        let inputs: Vec<&Tensor> = parts.iter().flatten().filter_map(Value::as_tensor).collect();
        let shape = shape::broadcast(inputs.iter().map(|input| input.shape()))?;
        let blank =
            || Tensor::unwritten(&shape, if gives == Gives::Flag { DType::Bool } else { component }, &args.device);
        let (re, im) = (blank()?, (gives == Gives::Both).then(blank).transpose()?);
        let (outputs, class): (Vec<_>, _) = (std::iter::once(&re).chain(&im).collect(), class_of(component));
        launch::map(&outputs, &inputs, &|builder, loaded| {
            let mut loaded = loaded.iter();
            let mut term = |part: &Value| match part.as_tensor().and_then(|_| loaded.next()) {
                Some(element) => element.cast(class),
                None => part.constant(builder, class),
            };
            let operands = std::array::from_fn(|at| Complex { re: term(&parts[at][0]), im: term(&parts[at][1]) });
            let result = formula(operands, args);
            Exprs::from_slice(&[result.re, result.im][..outputs.len()])
        })?;
        im.map_or(Ok(re.clone()), |im| launch::join(&re, &im))
    })
}

fn parts_of(value: &Value) -> [Value; 2] {
    match value {
        Value::Complex(re, im) => [Value::Float(*re), Value::Float(*im)],
        Value::Tensor(tensor) if tensor.dtype().is_complex() => tensor.parts().map(Value::Tensor),
        real => [real.clone(), Value::Float(0.0)],
    }
}

/// The exponents that have exact forms take them, as in PyTorch.
fn power<'b>([x, y]: [Complex<'b>; 2], args: &Args) -> Complex<'b> {
    let one = x.like(1.0);
    match args.value("exponent").as_number() {
        Some(0.0) => one,
        Some(1.0) => x,
        Some(2.0) => x * x,
        Some(3.0) => x * x * x,
        Some(0.5) => x.sqrt(),
        Some(-0.5) => one / x.sqrt(),
        Some(-1.0) => one / x,
        Some(-2.0) => one / (x * x),
        _ => (y * x.log()).exp().unless(x.is_zero() & y.re.gt(0.0), x.like(0.0)),
    }
}

fn from_reals(schema: &'static str, formula: Formula<2>) -> Op {
    elementwise(schema, Gives::Both, formula).checking(|args| -> Result<()> {
        let [first, second] = [0, 1].map(|at| args.float_tensor(args.op.parameters[at].name));
        ensure!(first?.dtype() == second?.dtype(), "both tensors must have one dtype");
        Ok(())
    })
}

/// These make a complex tensor from two real ones.
pub(super) fn of_reals() -> [Op; 2] {
    [
        from_reals("complex(real, imag)", |[re, im], _| Complex { re: re.re, im: im.re }),
        from_reals("polar(abs, angle)", |[radius, angle], _| Complex::polar(radius.re, angle.re)),
    ]
}

ops! {
    ADD = elementwise("add.Tensor(self, other, *, alpha=1)", Gives::Both, |[x, y, alpha], _| x + alpha * y);
    SUB = elementwise("sub.Tensor(self, other, *, alpha=1)", Gives::Both, |[x, y, alpha], _| x - alpha * y);
    RSUB = elementwise("rsub.Tensor(self, other, *, alpha=1)", Gives::Both, |[x, y, alpha], _| y - alpha * x);
    MUL = elementwise("mul.Tensor(self, other)", Gives::Both, |[x, y], _| x * y);
    DIV = elementwise("div.Tensor(self, other)", Gives::Both, |[x, y], _| x / y);
    RECIPROCAL = elementwise("reciprocal(self)", Gives::Both, |[x], _| x.like(1.0) / x);

    ADDCMUL = elementwise("addcmul(self, tensor1, tensor2, *, value=1)", Gives::Both, |[x, a, b, value], _| {
        x + value * a * b
    });

    ADDCDIV = elementwise("addcdiv(self, tensor1, tensor2, *, value=1)", Gives::Both, |[x, a, b, value], _| {
        x + value * a / b
    });

    CONJ = elementwise("conj_physical(self)", Gives::Both, |[x], _| x.conj());
    INNER_CONJ = elementwise("_conj_physical(self)", Gives::Both, |[x], _| x.conj());
    SGN = elementwise("sgn(self)", Gives::Both, |[x], _| x.sgn());
    EXP = elementwise("exp(self)", Gives::Both, |[x], _| x.exp());
    LOG = elementwise("log(self)", Gives::Both, |[x], _| x.log());
    SQRT = elementwise("sqrt(self)", Gives::Both, |[x], _| x.sqrt());
    POW = elementwise("pow.Tensor_Tensor(self, exponent)", Gives::Both, power);
    ABS = elementwise("abs(self)", Gives::Real, |[x], _| Complex::real(x.abs()));
    ANGLE = elementwise("angle(self)", Gives::Real, |[x], _| Complex::real(x.angle()));
    EQ = elementwise("eq.Tensor(self, other)", Gives::Flag, |[x, y], _| Complex::real(x.equals(y)));
    NE = elementwise("ne.Tensor(self, other)", Gives::Flag, |[x, y], _| Complex::real(!x.equals(y)));
    ISNAN = elementwise("isnan(self)", Gives::Flag, |[x], _| Complex::real(!x.equals(x)));
}
