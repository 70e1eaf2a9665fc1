//! The other activations of `torch.nn.functional`.

use crate::dispatch::{Op, ops};
use crate::error::ensure;
use crate::ops::activations::sigmoid;
use crate::ops::pointwise::{Typing::*, pointwise};
use crate::{Tensor, launch};
use gradtape_kernels::Expr;

fn relu6(x: Expr<'_>) -> Expr<'_> {
    x.max(0.0).min(6.0)
}

fn unless_within<'b>(value: Expr<'b>, x: Expr<'b>, bound: Expr<'b>) -> Expr<'b> {
    value.unless(x.abs().le(bound), 0.0)
}

ops! {
    THRESHOLD =
        pointwise("threshold(self, threshold, value)", First, |[x, edge, value], _| x.unless(x.le(edge), value));
    HARDTANH = pointwise("hardtanh(self, min_val=-1, max_val=1)", First, |[x, min, max], _| x.max(min).min(max));

    HARDTANH_BACKWARD =
        pointwise("hardtanh_backward(grad_output, self, min_val, max_val)", Floats, |[grad, x, min, max], _| {
            grad.unless(x.le(min) | x.ge(max), 0.0)
        });

    HARDSIGMOID = pointwise("hardsigmoid(self)", Floats, |[x], _| relu6(x + 3.0) / 6.0);

    HARDSIGMOID_BACKWARD = pointwise("hardsigmoid_backward(grad_output, self)", Floats, |[grad, x], _| {
        grad.like(0.0).unless(x.abs().lt(3.0), grad / 6.0)
    });

    HARDSWISH = pointwise("hardswish(self)", Floats, |[x], _| x * relu6(x + 3.0) / 6.0);

    HARDSWISH_BACKWARD = pointwise("hardswish_backward(grad_output, self)", Floats, |[grad, x], _| {
        grad.unless(x.lt(3.0), grad * (x / 3.0 + 0.5)).unless(x.le(-3.0), 0.0)
    });

    HARDSHRINK = pointwise("hardshrink(self, lambd=0.5)", Floats, |[x, bound], _| unless_within(x, x, bound));

    HARDSHRINK_BACKWARD = pointwise("hardshrink_backward(grad_out, self, lambd)", Floats, |[grad, x, bound], _| {
        unless_within(grad, x, bound)
    });

    SOFTSHRINK = pointwise("softshrink(self, lambd=0.5)", Floats, |[x, bound], _| {
        unless_within((x - bound).unless(x.lt(0.0), x + bound), x, bound)
    });

    SOFTSHRINK_BACKWARD = pointwise("softshrink_backward(grad_output, self, lambd)", Floats, |[grad, x, bound], _| {
        unless_within(grad, x, bound)
    });

    CELU = pointwise("celu(self, alpha=1.0)", Floats, |[x, alpha], _| x.unless(x.le(0.0), (x / alpha).expm1() * alpha));
    MISH = pointwise("mish(self)", Floats, |[x], _| x * x.exp().log1p().tanh());

    MISH_BACKWARD = pointwise("mish_backward(grad_output, self)", Floats, |[grad, x], _| {
        let gate = x.exp().log1p().tanh();
        grad * (gate + x * sigmoid(x) * (-gate).mul_add(gate, 1.0))
    });

    LOG_SIGMOID = pointwise("log_sigmoid_forward(self)", Floats, |[x], _| x.min(0.0) - (-x.abs()).exp().log1p());

    LOG_SIGMOID_BACKWARD =
        pointwise("log_sigmoid_backward(grad_output, self, buffer)", Floats, |[grad, x], _| grad * sigmoid(-x));

    PRELU = pointwise("_prelu_kernel(self, weight)", Floats, |[x, slope], _| (x * slope).unless(x.gt(0.0), x));

    PRELU_BACKWARD = Op::new("_prelu_kernel_backward(grad_output, self, weight)", |args| {
        let inputs = [args.float_tensor("grad_output")?, args.input()?, args.tensor("weight")?];
        Ok([
            launch::compute(inputs, inputs[0].dtype(), |[grad, x, slope]| (grad * slope).unless(x.gt(0.0), grad))?,
            launch::compute(inputs, inputs[0].dtype(), |[grad, x, _]| (grad * x).unless(x.gt(0.0), 0.0))?,
        ])
    });

    RRELU = Op::new("rrelu_with_noise(self, noise, lower=0.125, upper=0.3333333333333333, training=False)", |args| {
        ensure!(args.shape("noise")? == args.shape("self")?, "noise must have the shape of self");
        args.input()?.leaky_relu(args.float("lower")?.midpoint(args.float("upper")?))
    })
    .only_with("training", "0");

    RRELU_BACKWARD = pointwise(
        "rrelu_with_noise_backward(grad_output, self, noise, lower, upper, training, self_is_result)",
        Floats,
        |[grad, x, noise, lower, upper], args| match args.flag("training") {
            true => grad * noise,
            false => (grad * (lower + upper) * 0.5).unless(x.gt(0.0), grad),
        },
    );

    GLU = Op::new("glu(self, dim=-1)", |args| {
        let [x, gate] = args.float_tensor("self")?.chunk(args.int("dim")?)?;
        launch::compute([&x, &gate], x.dtype(), |[x, gate]| x * sigmoid(gate))
    });

    GLU_BACKWARD = Op::new("glu_backward(grad_output, self, dim)", |args| {
        let (grad, [x, gate]) = (args.tensor("grad_output")?, args.float_tensor("self")?.chunk(args.int("dim")?)?);
        let grad = &grad.expand(x.shape())?;
        let of_x = launch::compute([grad, &gate], x.dtype(), |[grad, gate]| grad * sigmoid(gate))?;
        let of_gate = launch::compute([grad, &x, &gate], x.dtype(), |[grad, x, gate]| {
            (1.0 - sigmoid(gate)) * sigmoid(gate) * x * grad
        })?;
        Tensor::cat(&[of_x, of_gate], args.int("dim")?)
    });
}
