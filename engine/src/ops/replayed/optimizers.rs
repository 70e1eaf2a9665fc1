//! The other fused optimizers.

use crate::Result;
use crate::dispatch::{Args, Op, ops};
use crate::launch::{self, Exprs};
use crate::ops::updates::unscaled_lanes;
use gradtape_kernels::Expr;

/// The gradient to descend by.
fn with_decay<'b>(args: &Args, grad: Expr<'b>, weight: Expr<'b>) -> Expr<'b> {
    let grad = if args.flag("maximize") { -grad } else { grad };
    if args.flag("weight_decay") { weight.mul_add(args.float_or("weight_decay", 0.0), grad) } else { grad }
}

fn sgd(args: &Args) -> Result<()> {
    let (rate, momentum, dampening) = (args.float("lr")?, args.float("momentum")?, args.float("dampening")?);
    let names = &["grads", "self", "momentum_buffer_list"][..2 + usize::from(momentum != 0.0)];
    for tensors in unscaled_lanes(args, names)? {
        launch::map(&tensors[1..], &tensors, &|_, loaded| {
            let (grad, weight) = (with_decay(args, loaded[0], loaded[1]), loaded[1]);
            let Some(old) = loaded.get(2) else { return Exprs::from_slice(&[grad.mul_add(-rate, weight)]) };
            let velocity =
                if args.flag("is_first_step") { grad } else { old.mul_add(momentum, grad * (1.0 - dampening)) };
            let step = if args.flag("nesterov") { velocity.mul_add(momentum, grad) } else { velocity };
            Exprs::from_slice(&[step.mul_add(-rate, weight), velocity])
        })?;
    }
    Ok(())
}

fn adagrad(args: &Args) -> Result<()> {
    let (rate, decay, eps) = (args.float("lr")?, args.float("lr_decay")?, args.float("eps")?);
    for tensors in unscaled_lanes(args, &["grads", "self", "state_sums", "state_steps"])? {
        let rate = rate / (1.0 + (tensors[3].item()? - 1.0) * decay);
        launch::store([tensors[1], tensors[2]], [tensors[0], tensors[1], tensors[2]], |[grad, weight, sum]| {
            let grad = with_decay(args, grad, weight);
            let sum = grad.mul_add(grad, sum);
            [weight - grad * rate / (sum.sqrt() + eps), sum]
        })?;
    }
    Ok(())
}

ops! {
    SGD = Op::new(
        "_fused_sgd_(self, grads, momentum_buffer_list, *, weight_decay, momentum, lr, dampening, nesterov, maximize, \
         is_first_step, grad_scale=None, found_inf=None)",
        sgd,
    );

    ADAGRAD = Op::new(
        "_fused_adagrad_(self, grads, state_sums, state_steps, *, lr, lr_decay, weight_decay, eps, maximize, \
         grad_scale=None, found_inf=None)",
        adagrad,
    );
}
