//! Running out of memory, and giving it back.

use crate::{assert_fails, leaf};
use gradtape_engine::nn::{Lstm, Module};
use gradtape_engine::optim::{AdaHessian, Adam, Optimizer};
use gradtape_engine::{Backward, DType, Device, ErrorKind::*, Result, Tensor};

#[test]
fn the_program_goes_on_after_running_out_at_any_point() -> Result<()> {
    let step = |device: &Device| {
        let x = leaf(&[256, 256], device)?;
        let y = (0..4).try_fold(x.clone(), |y, _| y.mul(&x)?.softmax(1))?;
        y.sum()?.backward()?;
        Adam::new(vec![x], 0.1).step()
    };
    let (device, mut failures) = (Device::cpu(), 0);
    while let Err(error) = {
        device.set_memory_limit(failures << 20);
        step(&device)
    } {
        assert_fails(Err::<(), _>(error), OutOfMemory, &["out of memory", "aten."]);
        assert_eq!(device.memory().allocated, 0);
        failures += 1;
    }
    assert!(failures > 4);
    device.release_cache();
    assert_eq!(device.memory().reserved, 0);
    Ok(())
}

#[test]
fn a_refusal_names_the_segment_that_the_rounded_block_needs() {
    let (device, bytes) = (Device::cpu(), (10 << 20) - 1);
    device.set_memory_limit(1 << 20);
    assert_fails(Tensor::zeros(&[bytes], DType::U8, &device), OutOfMemory, &["a segment of 10.0 MiB"]);
}

#[test]
fn an_absurd_size_is_an_error() {
    let device = Device::cpu();
    assert_fails(Tensor::zeros(&[1 << 50], DType::F32, &device), OutOfMemory, &["aten.zeros"]);
    assert_fails(Tensor::zeros(&[1 << 40, 1 << 40], DType::F32, &device), Invalid, &["aten.zeros"]);
}

#[test]
fn backward_frees_what_was_saved_while_the_loss_lives() -> Result<()> {
    let device = Device::cpu();
    let x = leaf(&[1024], &device)?;
    let loss = x.exp()?.tanh()?.sum()?;
    let before = device.memory().allocated;
    loss.backward()?;
    assert_eq!(device.memory().allocated, before - 1024 * 8, "two activations go, and one gradient comes");
    Ok(())
}

#[test]
fn training_with_create_graph_leaks_nothing() -> Result<()> {
    let device = Device::cpu();
    {
        let model = Module::root(&device);
        let (lstm, x) = (Lstm::new(model.clone(), 3, 4, 2)?, Tensor::randn(&[5, 2, 3], DType::F32, &device)?);
        let (mut optimizer, mut levels) = (AdaHessian::new(model.parameters(), 0.1), Vec::new());
        for _ in 0..3 {
            optimizer.zero_grad();
            Backward::new(&lstm.forward(&x, None)?.0.pow(2)?.mean()?).create_graph().accumulate()?;
            optimizer.step()?;
            levels.push(device.memory().allocated);
        }
        assert_eq!(levels, [levels[0]; 3]);
    }
    assert_eq!(device.memory().allocated, 0, "the gradients still had graphs, and must not keep their leaves alive");
    Ok(())
}
