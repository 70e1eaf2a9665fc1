//! Mixed precision, by the rules of PyTorch's autocast for CUDA.

use gradtape_engine::nn::{Attention, BatchNorm, Conv2d, Gru, LayerNorm, Linear, Lstm, Mask, Module};
use gradtape_engine::{DType, Device, Reduction, Result, Tensor, Window, autocast};

#[test]
fn products_run_low_and_what_overflows_runs_in_f32() -> Result<()> {
    for lower in [DType::F16, DType::BF16] {
        let device = Device::cpu();
        let (model, x) = (Module::root(&device), Tensor::randn(&[2, 4, 4], DType::F32, &device)?);
        let (low, full) = autocast(lower, || -> Result<_> {
            let y = Linear::new(model.child("linear"), 4, 4)?.forward(&x)?;
            let low = [
                x.matmul(&x)?,
                y.relu()?.mul(2.0)?,
                Conv2d::new(model.child("conv"), 2, 2, Window::square(3))?.forward(&x.unsqueeze(0)?)?,
                BatchNorm::new(model.child("batch"), 4)?.forward(&y)?,
                Attention::new(model.child("attention"), 4, 2)?.forward(&x, Mask::Causal)?,
                Lstm::new(model.child("lstm"), 4, 4, 1)?.forward(&x, None)?.0,
                Gru::new(model.child("gru"), 4, 4, 1)?.forward(&x, None)?.0,
            ];
            let full = [
                y.add(&x)?,
                y.exp()?,
                y.pow(2)?,
                y.sum()?,
                y.norm()?,
                y.softmax(-1)?,
                y.mse_loss(&y, Reduction::Mean)?,
                LayerNorm::new(model.child("layer"), 4)?.forward(&y)?,
                autocast(DType::F32, || x.matmul(&x))?,
            ];
            assert_eq!(x.to_dtype(DType::F64)?.matmul(&x.to_dtype(DType::F64)?)?.dtype(), DType::F64);
            Ok((low, full))
        })?;
        assert_eq!(low.each_ref().map(Tensor::dtype), [lower; 7]);
        assert_eq!(full.each_ref().map(Tensor::dtype), [DType::F32; 9]);

        low.iter().chain(&full).try_fold(x.sum()?, |loss, y| loss.add(y.mean()?))?.backward()?;
        for parameter in model.parameters() {
            assert_eq!(parameter.grad().map(|grad| grad.dtype()), Some(DType::F32));
        }
    }
    Ok(())
}
