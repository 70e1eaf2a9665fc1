//! Activation functions, each with the op that gives its gradient in one pass.

use super::methods::methods;
use super::pointwise::{Typing::*, pointwise};
use crate::dispatch::{Args, Derivative, Op, Precision, Value, apply, ops};
use crate::error::ensure;
use crate::{Result, Tensor};
use gradtape_kernels::Expr;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

/// The square root of 2 / pi.
const GELU_SCALE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const GELU_CUBIC: f64 = 0.044715;

/// Which form of GELU to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gelu {
    /// With the error function.
    Exact,
    /// With `tanh`, as in GPT-2.
    Tanh,
}

impl From<Gelu> for Value {
    fn from(form: Gelu) -> Value {
        if form == Gelu::Tanh { "tanh" } else { "none" }.into()
    }
}

pub(super) fn sigmoid(x: Expr<'_>) -> Expr<'_> {
    1.0 / ((-x).exp() + 1.0)
}

fn uses_tanh(args: &Args) -> bool {
    args.text("approximate") == "tanh"
}

fn checking_form(op: Op) -> Op {
    op.checking(|args| {
        ensure!(matches!(args.text("approximate"), "none" | "tanh"), "approximate must be none or tanh");
        Ok(())
    })
}

/// Twice the normal distribution function, less 1, or its approximation.
fn gelu_gate<'b>(x: Expr<'b>, args: &Args) -> Expr<'b> {
    match uses_tanh(args) {
        true => (x * (x * x).mul_add(GELU_SCALE * GELU_CUBIC, GELU_SCALE)).tanh(),
        false => (x * FRAC_1_SQRT_2).erf(),
    }
}

fn gelu_backward<'b>([grad, x]: [Expr<'b>; 2], args: &Args) -> Expr<'b> {
    let (gate, square) = (gelu_gate(x, args), x * x);
    let density = match uses_tanh(args) {
        true => (-gate).mul_add(gate, 1.0) * square.mul_add(1.5 * GELU_SCALE * GELU_CUBIC, 0.5 * GELU_SCALE),
        false => (square * -0.5).exp() * (0.5 * GELU_SCALE),
    };
    grad * x.mul_add(density, gate.mul_add(0.5, 0.5))
}

fn gelu_curvature(d: &Derivative) -> Result<Tensor> {
    let x = d.input()?.widened()?;
    let square = x.mul(&x)?;
    if !uses_tanh(d) {
        return square.mul(-0.5)?.exp()?.mul(0.5 * GELU_SCALE)?.mul(square.rsub(2)?);
    }
    let gate = square.mul(GELU_CUBIC)?.add(1)?.mul(&x)?.mul(GELU_SCALE)?.tanh()?;
    let slope = square.mul(3.0 * GELU_CUBIC)?.add(1)?.mul(GELU_SCALE)?;
    let bend = slope.add(square.mul(3.0 * GELU_SCALE * GELU_CUBIC)?)?.sub(x.mul(&gate)?.mul(slope.pow(2)?)?)?;
    gate.pow(2)?.rsub(1)?.mul(bend)
}

/// The gradient of a backward op's input, from the activation's second derivative there.
fn second_order(d: &Derivative, curvature: Tensor) -> Result<Tensor> {
    d.grad.mul(d.tensor("grad_output")?)?.mul(curvature)
}

fn backward_by(op: &'static Op, d: &Derivative) -> Result<Value> {
    d.call_with(op, [("grad_output", d.grad.into())])
}

fn elu_backward<'b>([grad, alpha, scale, input_scale, _, x]: [Expr<'b>; 6], args: &Args) -> Expr<'b> {
    let negative = if args.flag("is_result") { x + alpha * scale } else { alpha * scale * (x * input_scale).exp() };
    (grad * scale).unless(x.le(0.0), grad * input_scale * negative)
}

ops! {
    RELU = pointwise("relu(self)", Numbers, |[x], _| x.max(0.0))
        .grad("self", "result", |d| apply!(THRESHOLD_BACKWARD, d.grad, d.result(0)?, 0));

    THRESHOLD_BACKWARD =
        pointwise("threshold_backward(grad_output, self, threshold)", Numbers, |[grad, x, threshold], _| {
            grad.unless(x.le(threshold), 0.0)
        })
        .symmetric_in("grad_output", "self")
        .flat_in("self");

    LEAKY_RELU =
        pointwise("leaky_relu(self, negative_slope=0.01)", Floats, |[x, slope], _| (x * slope).unless(x.gt(0.0), x))
            .grad("self", "self", |d| {
                apply!(LEAKY_RELU_BACKWARD, d.grad, d.input()?, d.value("negative_slope"), false)
            });

    LEAKY_RELU_BACKWARD = pointwise(
        "leaky_relu_backward(grad_output, self, negative_slope, self_is_result)",
        Floats,
        |[grad, x, slope], _| (grad * slope).unless(x.gt(0.0), grad),
    )
    .symmetric_in("grad_output", "self")
    .flat_in("self");

    ELU = pointwise("elu(self, alpha=1, scale=1, input_scale=1)", Floats, |[x, alpha, scale, input_scale], _| {
        (x * scale).unless(x.le(0.0), (x * input_scale).expm1() * (alpha * scale))
    })
    .grad("self", "self", |d| {
        let given =
            [("grad_output", d.grad.into()), ("is_result", false.into()), ("self_or_result", d.input()?.into())];
        d.call_with(&ELU_BACKWARD, given)
    });

    ELU_BACKWARD = pointwise(
        "elu_backward(grad_output, alpha, scale, input_scale, is_result, self_or_result)",
        Floats,
        elu_backward,
    )
    .symmetric_in("grad_output", "self_or_result")
    .grad("self_or_result", "grad_output self_or_result", |d| {
        let outer = d.grad.mul(d.tensor("grad_output")?)?.mul(d.float("input_scale")?)?;
        let inner = if d.flag("is_result") {
            outer
        } else {
            d.call_with(d.op, [("grad_output", outer.into())])?.into_tensor()?
        };
        inner.mul(d.tensor("self_or_result")?.lt(0)?)
    });

    TANH = pointwise("tanh(self)", ToFloat, |[x], _| x.tanh())
        .grad("self", "result", |d| apply!(TANH_BACKWARD, d.grad, d.result(0)?));

    TANH_BACKWARD = pointwise("tanh_backward(grad_output, output)", Floats, |[grad, y], _| grad * (-y).mul_add(y, 1.0))
        .symmetric_in("grad_output", "output")
        .grad("output", "grad_output output", |d| second_order(d, d.tensor("output")?.mul(-2)?));

    SIGMOID = pointwise("sigmoid(self)", ToFloat, |[x], _| sigmoid(x))
        .grad("self", "result", |d| apply!(SIGMOID_BACKWARD, d.grad, d.result(0)?));

    SIGMOID_BACKWARD = pointwise("sigmoid_backward(grad_output, output)", Floats, |[grad, y], _| grad * (1.0 - y) * y)
        .symmetric_in("grad_output", "output")
        .grad("output", "grad_output output", |d| second_order(d, d.tensor("output")?.mul(-2)?.add(1)?));

    SILU = pointwise("silu(self)", Floats, |[x], _| x / ((-x).exp() + 1.0))
        .grad("self", "self", |d| backward_by(&SILU_BACKWARD, d));

    SILU_BACKWARD = pointwise("silu_backward(grad_output, self)", Floats, |[grad, x], _| {
        let gate = sigmoid(x);
        grad * gate * x.mul_add(1.0 - gate, 1.0)
    })
    .symmetric_in("grad_output", "self")
    .grad("self", "grad_output self", |d| {
        let gate = d.input()?.sigmoid()?;
        second_order(d, apply!(SIGMOID_BACKWARD, gate.mul(-2)?.add(1)?.mul(d.input()?)?.add(2)?, gate)?)
    });

    GELU = checking_form(pointwise("gelu(self, *, approximate=none)", Floats, |[x], args| {
        x * 0.5 * (gelu_gate(x, args) + 1.0)
    }))
    .grad("self", "self", |d| backward_by(&GELU_BACKWARD, d));

    GELU_BACKWARD =
        checking_form(pointwise("gelu_backward(grad_output, self, *, approximate=none)", Floats, gelu_backward))
            .symmetric_in("grad_output", "self")
            .grad("self", "grad_output self", |d| second_order(d, gelu_curvature(d)?));

    SOFTPLUS = pointwise("softplus(self, beta=1, threshold=20)", Floats, |[x, beta, threshold], _| {
        let scaled = x * beta;
        (scaled.exp().log1p() / beta).unless(scaled.gt(threshold), x)
    })
    .grad("self", "self", |d| backward_by(&SOFTPLUS_BACKWARD, d))
    .precision(Precision::Full);

    SOFTPLUS_BACKWARD =
        pointwise("softplus_backward(grad_output, self, beta, threshold)", Floats, |[grad, x, beta, threshold], _| {
            let scaled = x * beta;
            (grad * sigmoid(scaled)).unless(scaled.gt(threshold), grad)
        })
        .symmetric_in("grad_output", "self")
        .grad("self", "grad_output self", |d| {
            let scaled = d.input()?.mul(d.value("beta"))?;
            let is_curved = scaled.lt(d.value("threshold"))?;
            second_order(
                d,
                apply!(SIGMOID_BACKWARD, is_curved.to_dtype(scaled.dtype())?, scaled.sigmoid()?)?
                    .mul(d.value("beta"))?,
            )
        });
}

methods! {
    /// `max(self, 0)`.
    fn relu() = RELU;
    /// `max(self, 0)`, in place.
    fn relu_() -> () = RELU.in_place();
    /// Scales what is negative by `slope`.
    fn leaky_relu(slope: f64) = LEAKY_RELU;
    /// `alpha * (exp(self) - 1)` where it is negative.
    fn elu(alpha: f64) = ELU;
    /// The hyperbolic tangent.
    fn tanh() = TANH;
    /// `1 / (1 + exp(-self))`.
    fn sigmoid() = SIGMOID;
    /// `self * sigmoid(self)`.
    fn silu() = SILU;
    /// `self` times the normal distribution function of it.
    fn gelu(form: Gelu) = GELU;
    /// `log(1 + exp(self))`, and `self` above 20.
    fn softplus() = SOFTPLUS;
}
