//! What a mistake is told as.

use crate::{assert_fails, leaf};
use gradtape_engine::nn::{Attention, Embedding, Linear, Lstm, Module};
use gradtape_engine::optim::{AdaHessian, Adam, GradScaler, Optimizer, Sgd};
use gradtape_engine::{DType, Device, ErrorKind::*, Reduction, Result, Tensor};

#[test]
fn a_mistake_names_the_op_the_shapes_and_the_line() -> Result<()> {
    let device = Device::cpu();
    let (a, b) = (leaf(&[2, 3], &device)?, leaf(&[4, 5], &device)?);
    let (product, line) = (a.mm(&b), format!("errors.rs:{}", line!()));
    assert_fails(product, Invalid, &["aten.mm", "f64[2, 3]", "f64[4, 5]", &line]);
    assert_fails(&a + &b, Invalid, &["aten.add", "f64[2, 3]", "f64[4, 5]", "broadcast"]);
    assert_fails(a.matmul(&b), Invalid, &["matmul", "f64[2, 3]", "f64[4, 5]"]);
    assert_fails(a.view(&[4, -1]), Invalid, &["aten.view", "f64[2, 3]", "[4, -1]"]);
    assert_fails(a.t()?.view(&[6]), Invalid, &["aten.view", "reshape"]);
    assert_fails(a.softmax(2), Index, &["softmax", "f64[2, 3]", "dimension 2"]);
    assert_fails(a.flatten(0, 2), Index, &["flatten", "f64[2, 3]", "dimension 2"]);
    assert_fails(a.size(2), Index, &["f64[2, 3]", "dimension 2"]);
    assert_fails(Tensor::cat(&[a.clone(), b], 0), Invalid, &["aten.cat", "f64[2, 3]", "f64[4, 5]"]);
    assert_fails(a.add(leaf(&[3], &Device::cpu())?), Invalid, &["aten.add", "different devices"]);
    assert_fails(a.item(), Invalid, &["f64[2, 3]", "one element"]);
    assert_fails(a.backward(), Autograd, &["f64[2, 3]", "Backward::seeded"]);
    assert_fails(Tensor::from_slice(&[1.0; 5], &[2, 3], &device), Invalid, &["[2, 3]", "5 elements"]);
    Ok(())
}

#[test]
fn a_bad_index_is_named() -> Result<()> {
    let device = Device::cpu();
    let labels = Tensor::from_slice(&[1i64, 7], &[2], &device)?;
    let table = Embedding::new(Module::root(&device), 5, 3)?;
    assert_fails(table.forward(&labels), Index, &["aten.embedding", "f32[5, 3]", "index 7", "errors.rs"]);
    assert_fails(leaf(&[2, 3], &device)?.cross_entropy(&labels, Reduction::Mean), Index, &["nll_loss", "index 7"]);
    Ok(())
}

#[test]
fn a_range_of_large_integers_lacks_none() -> Result<()> {
    for start in [(1 << 53) + 1, i64::MAX - 3, i64::MIN] {
        let range = Tensor::arange(start, start + 3, DType::I64, &Device::cpu())?;
        assert_eq!(range.to_vec::<i64>()?, [start, start + 1, start + 2]);
    }
    assert_fails(Tensor::arange(i64::MAX, i64::MAX - 1, DType::I64, &Device::cpu()), Invalid, &["do not lead"]);
    Ok(())
}

#[test]
fn layers_check_their_sizes() -> Result<()> {
    let device = Device::cpu();
    let (model, x) = (Module::root(&device), Tensor::ones(&[2, 3], DType::F32, &device)?);
    assert_fails(Linear::new(model.child("a"), 4, 2)?.forward(&x), Invalid, &["f32[2, 3]", "errors.rs"]);
    assert_fails(Linear::new(model.child("a"), 4, 2), Invalid, &["a.weight", "already"]);
    assert_fails(Linear::new(model.child("b"), -1, 2), Invalid, &["negative"]);
    assert_fails(Attention::new(model.child("c"), 10, 3), Invalid, &["10", "3 heads"]);
    assert_fails(Lstm::new(model.child("rnn"), 3, 3, 1)?.forward(&x, None), Invalid, &["rnn", "3 dimensions"]);
    Ok(())
}

#[test]
fn optimizers_refuse_what_cannot_work() -> Result<()> {
    let device = Device::cpu();
    let x = leaf(&[2], &device)?;
    let (own, before) = (|| vec![x.clone()], x.to_vec::<f64>()?);
    assert_fails(GradScaler::new(&device, 2.0)?.step(&mut Sgd::new(own(), 0.1)), Autograd, &["backward"]);
    x.pow(2)?.sum()?.backward()?;
    assert_fails(AdaHessian::new(own(), 0.1).step(), Autograd, &["create_graph"]);
    assert_fails(Sgd::new(own(), -0.1).step(), Invalid, &["SGD", "learning rate", "-0.1"]);
    assert_fails(Adam::new(own(), f64::NAN).step(), Invalid, &["Adam", "learning rate"]);
    assert_fails(Adam::new(own(), 0.1).betas(0.9, 1.0).step(), Invalid, &["betas"]);
    assert_eq!(x.to_vec::<f64>()?, before);
    Ok(())
}
