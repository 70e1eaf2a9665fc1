//! Backward passes, modes, hooks and custom functions.

use crate::{assert_fails, check_gradients, grad_of, leaf, vector};
use gradtape_engine::{Backward, DType, Device, Error, ErrorKind::*, Function, Result, Tensor, no_grad, with_grad};

#[test]
fn gradients_add_up_over_uses_and_passes() -> Result<()> {
    let device = Device::cpu();
    let (x, y) = (vector(&[1.0, 2.0], &device)?, vector(&[0.0, 0.0], &device)?);
    for _ in 0..2 {
        x.mul(&x)?.add(x.add(&y)?)?.sum()?.backward()?;
    }
    assert_eq!((grad_of(&x)?, grad_of(&y)?), (vec![6.0, 10.0], vec![2.0, 2.0]));
    Ok(())
}

#[test]
fn a_seed_is_neither_kept_nor_changed() -> Result<()> {
    let device = Device::cpu();
    let (x, seed) = (leaf(&[2], &device)?, Tensor::ones(&[2], DType::F64, &device)?);
    for _ in 0..2 {
        Backward::seeded(&[x.add(&x)?, x.clone()], &[seed.clone(), seed.clone()]).accumulate()?;
    }
    assert_eq!((grad_of(&x)?, seed.to_vec::<f64>()?), (vec![6.0; 2], vec![1.0; 2]));
    Ok(())
}

#[test]
fn create_graph_goes_to_any_order() -> Result<()> {
    let x = vector(&[2.0], &Device::cpu())?;
    let mut y = x.pow(4)?;
    for expected in [32.0, 48.0, 48.0, 24.0] {
        y = Backward::new(&y).create_graph().gradients(std::slice::from_ref(&x))?.remove(0);
        assert_eq!(y.item()?, expected);
    }
    assert!(x.grad().is_none());
    Ok(())
}

#[test]
fn gradients_of_inner_and_unused_tensors() -> Result<()> {
    let device = Device::cpu();
    let (inner, unused) = (vector(&[3.0], &device)?.mul(2)?, leaf(&[1], &device)?);
    let found = Backward::new(&inner.pow(2)?).gradients(&[inner, unused])?;
    assert_eq!((found[0].item()?, found[1].item()?), (12.0, 0.0));
    Ok(())
}

#[test]
fn a_second_pass_needs_retain_graph() -> Result<()> {
    let x = vector(&[3.0], &Device::cpu())?;
    let loss = x.mul(&x)?;
    Backward::new(&loss).retain_graph().accumulate()?;
    loss.backward()?;
    assert_fails(loss.backward(), Autograd, &["MulBackward0", "retain_graph"]);
    assert_eq!(grad_of(&x)?, [12.0]);
    Ok(())
}

#[test]
fn no_grad_and_detach_cut_the_graph() -> Result<()> {
    let x = vector(&[3.0], &Device::cpu())?;
    let (off, on) = no_grad(|| (x.mul(5), with_grad(true, || x.mul(7))));
    assert_fails(off.as_ref().expect("a product").backward(), Autograd, &["does not require a gradient"]);
    x.detach()?.mul(&x)?.add(off?)?.add(on?)?.backward()?;
    assert_eq!(grad_of(&x)?, [10.0]);
    Ok(())
}

#[test]
fn a_hook_replaces_the_summed_gradient_until_it_is_removed() -> Result<()> {
    let x = vector(&[1.0], &Device::cpu())?;
    let hook = x.register_hook(|grad| grad.pow(2).map(Some))?;
    let pass = || {
        let y = x.mul(2)?;
        y.register_hook(|grad| grad.add(1).map(Some))?;
        y.register_hook(|_| Ok(None))?;
        y.add(&y)?.add(&x)?.backward()
    };
    pass()?;
    assert_eq!(grad_of(&x)?, [49.0]);
    hook.remove();
    pass()?;
    assert_eq!(grad_of(&x)?, [56.0]);
    Ok(())
}

#[test]
fn a_hook_can_end_the_pass() -> Result<()> {
    let x = leaf(&[2], &Device::cpu())?;
    x.register_hook(|_| Err(Error::new(Invalid, "too large")))?;
    assert_fails(x.sum()?.backward(), Invalid, &["too large"]);
    assert!(x.grad().is_none() && x.neg()?.requires_grad());
    Ok(())
}

/// `exp(x)` and `x * y`.
struct Pair;

impl Function for Pair {
    fn forward(&self, inputs: &[Tensor], saved: &mut Vec<Tensor>) -> Result<Vec<Tensor>> {
        let power = inputs[0].exp()?;
        saved.extend([inputs[0].clone(), inputs[1].clone(), power.clone()]);
        Ok(vec![power, inputs[0].mul(&inputs[1])?])
    }

    fn backward(&self, grads: &[Tensor], saved: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        Ok(vec![Some(grads[0].mul(&saved[2])?.add(grads[1].mul(&saved[1])?)?), Some(grads[1].mul(&saved[0])?)])
    }
}

#[test]
fn a_custom_function_is_differentiated_twice() -> Result<()> {
    check_gradients(|x| Tensor::cat(&Pair.apply(&[x.div(2)?, x.cos()?])?, 0))?;
    check_gradients(|x| Ok(Pair.apply(&[x.clone(), x.clone()])?.remove(1)))
}

/// The identity, which gives these as its gradients.
struct Giving(Vec<Option<Tensor>>);

impl Function for Giving {
    fn forward(&self, inputs: &[Tensor], _: &mut Vec<Tensor>) -> Result<Vec<Tensor>> {
        Ok(inputs.to_vec())
    }

    fn backward(&self, _: &[Tensor], _: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        Ok(self.0.clone())
    }
}

#[test]
fn a_custom_function_must_give_gradients_that_fit() -> Result<()> {
    let x = leaf(&[2], &Device::cpu())?;
    let pass = |grads| Giving(grads).apply(std::slice::from_ref(&x))?[0].sum()?.backward();
    assert_fails(pass(vec![]), Autograd, &["GivingBackward", "0 gradients for 1 inputs"]);
    assert_fails(pass(vec![Some(leaf(&[3], x.device())?)]), Autograd, &["GivingBackward", "f64[3]", "[2]"]);
    pass(vec![None])?;
    assert!(x.grad().is_none());
    Ok(())
}

#[test]
fn a_chain_may_be_far_longer_than_the_stack_is_deep() -> Result<()> {
    const LENGTH: usize = 100_000;
    let x = vector(&[0.0], &Device::cpu())?;
    (0..LENGTH).try_fold(x.clone(), |y, _| y.add(&x))?.backward()?;
    assert_eq!(grad_of(&x)?, [LENGTH as f64 + 1.0]);
    Ok(())
}
