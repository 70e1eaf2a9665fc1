//! Activation checkpointing.

use crate::{assert_fails, check_gradients, grad_of, leaf};
use gradtape_engine::nn::{BatchNorm, Linear, Module};
use gradtape_engine::{DType, Device, ErrorKind::*, Result, Tensor, autocast, checkpoint};
use std::sync::atomic::{AtomicBool, Ordering};

/// The gradients and the next random number as bits, and the peak of memory.
fn train(is_checkpointed: bool, dtype: DType) -> Result<(Vec<u64>, u64)> {
    let device = Device::cpu();
    let model = Module::root(&device);
    let mut x = Tensor::randn(&[512, 16], DType::F32, &device)?;
    for number in 0..8 {
        let layer = Linear::new(model.child(number), 16, 16)?;
        let block = move |inputs: &[Tensor]| {
            (0..3).try_fold(inputs[0].clone(), |x, _| layer.forward(&x)?.tanh()?.dropout(0.2)?.add(x))
        };
        x = autocast(dtype, || if is_checkpointed { checkpoint(&[x], block) } else { block(&[x]) })?;
    }
    x.mean()?.backward()?;
    let mut numbers = model.parameters().iter().map(grad_of).collect::<Result<Vec<_>>>()?.concat();
    numbers.push(Tensor::rand(&[], DType::F64, &device)?.item()?);
    Ok((numbers.into_iter().map(f64::to_bits).collect(), device.memory().peak_allocated))
}

#[test]
fn it_gives_the_same_bits_in_less_memory() -> Result<()> {
    for dtype in [DType::F32, DType::BF16] {
        let ((plain, plain_peak), (checkpointed, peak)) = (train(false, dtype)?, train(true, dtype)?);
        assert_eq!(plain, checkpointed);
        assert!(peak < plain_peak * 2 / 3, "{peak} bytes against {plain_peak}");
    }
    Ok(())
}

#[test]
fn it_nests_and_is_differentiated_twice() -> Result<()> {
    check_gradients(|x| {
        checkpoint(&[x.clone(), x.cos()?], |inputs| {
            let inner = checkpoint(&[inputs[0].tanh()?], |inputs| inputs[0].exp()?.mul(&inputs[0]))?;
            inner.layer_norm(&[4], None, None, 0.1)?.mul(&inputs[1])
        })
    })
}

#[test]
fn batch_norm_inside_it_has_the_same_gradient() -> Result<()> {
    let device = Device::cpu();
    let norm = BatchNorm::new(Module::root(&device).with_dtype(DType::F64), 3)?;
    let (x, block) = (leaf(&[5, 3], &device)?, move |inputs: &[Tensor]| norm.forward(&inputs[0])?.exp()?.sum());
    block(std::slice::from_ref(&x))?.backward()?;
    let plain = grad_of(&x)?;
    x.set_grad(None)?;
    checkpoint(std::slice::from_ref(&x), block)?.backward()?;
    assert_eq!(grad_of(&x)?, plain);
    Ok(())
}

#[test]
fn a_body_that_changes_its_mind_is_an_error() -> Result<()> {
    let has_run = AtomicBool::new(false);
    let loss = checkpoint(&[leaf(&[4], &Device::cpu())?], move |inputs| {
        inputs[0].slice(0, i64::from(has_run.swap(true, Ordering::Relaxed))..)?.exp()?.sum()
    })?;
    assert_fails(loss.backward(), Autograd, &["checkpointed", "other ops"]);
    Ok(())
}

#[test]
fn a_long_chain_of_regions_is_freed() -> Result<()> {
    let device = Device::cpu();
    let region = |x, _| checkpoint(&[x], |inputs| inputs[0].sin());
    drop((0..20_000).try_fold(leaf(&[1], &device)?, region)?);
    assert_eq!(device.memory().allocated, 0);
    Ok(())
}
