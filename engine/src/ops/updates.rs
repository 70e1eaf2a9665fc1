//! The fused ops of optimizers and of the gradient scaler. They read their counters on the device.

use super::arithmetic::lerp;
use super::promotion::wide;
use crate::dispatch::{Args, Op, ops};
use crate::error::ensure;
use crate::launch::{self, Exprs};
use crate::{DType, Result, Tensor};
use gradtape_recorder::format::Access;

const ADAM_STATE: &str = "self exp_avgs exp_avg_sqs max_exp_avg_sqs";

/// For each parameter, its tensor from each of the named lists, of which the first is `grads`. Those are divided by
/// `grad_scale` here. With `found_inf` set there are none, since the update is skipped.
pub(super) fn unscaled_lanes<'a>(args: &'a Args, names: &[&str]) -> Result<Vec<Vec<&'a Tensor>>> {
    let lists = names.iter().map(|name| args.tensors(name)).collect::<Result<Vec<_>>>()?;
    ensure!(lists.iter().all(|list| list.len() == lists[0].len()), "the lists must have one length");
    let is_skipped = args.has("found_inf") && args.float("found_inf")? == 1.0;
    let lane = |at: usize| {
        let tensors: Vec<&Tensor> = lists.iter().map(|list| list[at]).collect();
        let fits = |(name, tensor): (&&str, &&Tensor)| {
            *name == "state_steps" || (tensor.shape() == tensors[0].shape() && tensor.dtype().is_float())
        };
        ensure!(
            names.iter().zip(&tensors).all(fits),
            "a parameter, its gradient and its state must be floats of one shape"
        );
        if let Some(scale) = args.optional("grad_scale")? {
            tensors[0].div_(scale.reshape(&[])?)?;
        }
        Ok(tensors)
    };
    (0..lists[0].len()).filter(|_| !is_skipped).map(lane).collect()
}

/// `is_decoupled` makes it AdamW.
fn adam(args: &Args, is_decoupled: bool) -> Result<()> {
    let (rate, decay, eps) = (args.float("lr")?, args.float("weight_decay")?, args.float("eps")?);
    let (beta1, beta2, amsgrad) = (args.float("beta1")?, args.float("beta2")?, args.flag("amsgrad"));
    let names = ["grads", "self", "exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"];
    for mut tensors in unscaled_lanes(args, &[&names[..4 + usize::from(amsgrad)], &["state_steps"]].concat())? {
        tensors.rotate_right(1);
        let (steps, state, dtype) = (tensors[0].reshape(&[])?, &tensors[2..], wide(tensors[2].dtype()));
        let (step_size, unbias) =
            (Tensor::unwritten(&[], dtype, &args.device)?, Tensor::unwritten(&[], dtype, &args.device)?);
        launch::store([&step_size, &unbias], [&steps], |[steps]| {
            // 1 - beta^steps, without the cancellation.
            let steps = steps.cast(step_size.class());
            let [first, second] = [beta1, beta2].map(|beta| -(steps.like(beta - 1.0).log1p() * steps).expm1());
            [-rate / first, 1.0 / second.sqrt()]
        })?;
        launch::map(state, &[&[&step_size, &unbias], &tensors[1..]].concat(), &|_, loaded| {
            let [step_size, unbias, mut grad, mut weight, mean, square] = std::array::from_fn(|at| loaded[at]);
            if args.flag("maximize") {
                grad = -grad;
            }
            match decay {
                0.0 => {}
                _ if is_decoupled => weight = weight * (1.0 - rate * decay),
                _ => grad = weight.mul_add(decay, grad),
            }
            let mean = match 1.0 - beta1 {
                share @ ..0.5 => (grad - mean).mul_add(share, mean),
                share => lerp(mean, grad, grad.like(share)),
            };
            let square = (grad * (1.0 - beta2)).mul_add(grad, square * beta2);
            let bound = if amsgrad { square.max(loaded[6]) } else { square };
            let weight = (mean / bound.sqrt().mul_add(unbias, eps)).mul_add(step_size, weight);
            Exprs::from_slice(&[weight, mean, square, bound][..state.len()])
        })?;
    }
    Ok(())
}

fn scalar<'a>(args: &'a Args, name: &str) -> Result<&'a Tensor> {
    let tensor = args.tensor(name)?;
    ensure!(tensor.numel() == 1, "{name} must have one element");
    Ok(tensor)
}

fn check_and_unscale(args: &Args) -> Result<()> {
    let (found, inverse) = (scalar(args, "found_inf")?, scalar(args, "inv_scale")?.reshape(&[])?);
    for grad in args.tensors("self")? {
        ensure!(grad.dtype().is_float(), "gradients must be floats");
        // A finite value times 0 is 0, and any other is NaN.
        let probe = launch::total([grad], &vec![true; grad.rank()], DType::F32, |[x]| x * 0.0)?.view(&[])?;
        launch::store([found], [found, &probe], |[found, probe]| [found.unless(probe.is_nan(), 1.0)])?;
        launch::store([grad], [grad, &inverse], |[x, inverse]| [x * inverse])?;
    }
    Ok(())
}

fn update_scale(args: &Args) -> Result<Tensor> {
    let (scale, tracker) = (scalar(args, "self")?.view(&[])?, scalar(args, "growth_tracker")?.view(&[])?);
    let (growth, backoff) = (args.float("scale_growth_factor")?, args.float("scale_backoff_factor")?);
    let (found, interval) = (scalar(args, "found_inf")?.view(&[])?, args.float("growth_interval")?);
    launch::store([&scale, &tracker], [&scale, &tracker, &found], |[scale, tracker, found]| {
        let (good_steps, grown) = (tracker + 1.0, scale * growth);
        let is_due = good_steps.eq(interval);
        [
            scale.unless(is_due & grown.lt(f64::INFINITY), grown).unless(found, scale * backoff),
            good_steps.unless(is_due, 0.0).unless(found, 0.0),
        ]
    })?;
    args.input().cloned()
}

ops! {
    FUSED_ADAM = Op::new(
        "_fused_adam_(self, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps, *, lr, beta1, beta2, \
         weight_decay, eps, amsgrad, maximize, grad_scale=None, found_inf=None)",
        |args| adam(args, false),
    )
    .with_access(ADAM_STATE, Access::Update)
    .constant();

    FUSED_ADAMW = Op::new(
        "_fused_adamw_(self, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, state_steps, *, lr, beta1, beta2, \
         weight_decay, eps, amsgrad, maximize, grad_scale=None, found_inf=None)",
        |args| adam(args, true),
    )
    .with_access(ADAM_STATE, Access::Update)
    .constant();

    CHECK_AND_UNSCALE =
        Op::new("_amp_foreach_non_finite_check_and_unscale_(self, found_inf, inv_scale)", check_and_unscale)
            .with_access("self found_inf", Access::Update)
            .constant();

    UPDATE_SCALE = Op::new(
        "_amp_update_scale_(self, growth_tracker, found_inf, scale_growth_factor, scale_backoff_factor, \
         growth_interval)",
        update_scale,
    )
    .with_access("growth_tracker", Access::Update)
    .updating()
    .constant();
}
