//! The engine as its users meet it. Its values are held against PyTorch's in `tests/engine`.

mod arbitrary;
mod autocast;
mod autograd;
mod checkpointing;
mod errors;
mod files;
mod in_place;
mod memory;
mod resuming;
mod threads;

use gradtape_engine::{Backward, DType, Device, Error, ErrorKind, Result, Tensor};

fn leaf(shape: &[i64], device: &Device) -> Result<Tensor> {
    Tensor::randn(shape, DType::F64, device)?.requiring_grad()
}

fn vector(values: &[f64], device: &Device) -> Result<Tensor> {
    Tensor::from_slice(values, &[-1], device)?.requiring_grad()
}

fn grad_of(tensor: &Tensor) -> Result<Vec<f64>> {
    tensor.grad().expect("backward leaves a gradient").to_vec()
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, parts: &[&str]) {
    let error: Error = result.err().expect("this must fail");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(parts.iter().all(|part| error.to_string().contains(part)), "{error} lacks one of {parts:?}");
}

fn assert_slopes(x: &Tensor, function: &dyn Fn(&Tensor) -> Result<Tensor>) -> Result<()> {
    const STEP: f64 = 1e-6;
    let slopes = Backward::new(&function(x)?).gradients(std::slice::from_ref(x))?[0].to_vec::<f64>()?;
    for (at, slope) in slopes.into_iter().enumerate() {
        let moved = |step| {
            let mut values = x.to_vec::<f64>()?;
            values[at] += step;
            function(&Tensor::from_slice(&values, x.shape(), x.device())?.requiring_grad()?)?.item()
        };
        let measured = (moved(STEP)? - moved(-STEP)?) / (2.0 * STEP);
        assert!((slope - measured).abs() < 1e-6 * (1.0 + slope.abs()), "element {at}: {slope}, not {measured}");
    }
    Ok(())
}

/// Holds the first and second gradients of a function of a `[3, 4]` tensor against finite differences.
fn check_gradients(function: impl Fn(&Tensor) -> Result<Tensor>) -> Result<()> {
    // Each element counts differently, so that a gradient in the wrong place shows.
    let weighed = |y: Tensor| {
        let weights = Tensor::arange(1, y.numel() + 1, DType::F64, y.device())?.sqrt()?.view(y.shape())?;
        y.sin()?.mul(weights)?.sum()
    };
    let loss = |x: &Tensor| weighed(function(x)?);
    let x = leaf(&[3, 4], &Device::cpu())?;
    assert_slopes(&x, &loss)?;
    assert_slopes(&x, &|x| {
        Backward::new(&loss(x)?).create_graph().gradients(std::slice::from_ref(x))?[0].div(8).and_then(weighed)
    })
}
