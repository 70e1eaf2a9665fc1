//! Normalising layers.

use super::Module;
use crate::error::ensure;
use crate::{DType, Result, Tensor};

const USUAL_EPS: f64 = 1e-5;
const MOMENTUM: f64 = 0.1;

/// [`Tensor::layer_norm`] over the last dimension, with a learned scale and shift.
#[derive(Clone)]
pub struct LayerNorm {
    module: Module,
    weight: Tensor,
    bias: Tensor,
    eps: f64,
}

impl LayerNorm {
    /// For a last dimension of `width`.
    #[track_caller]
    pub fn new(module: Module, width: i64) -> Result<LayerNorm> {
        let _inside = module.build::<Self>();
        let (weight, bias) = (module.constant("weight", width, 1.0)?, module.constant("bias", width, 0.0)?);
        Ok(LayerNorm { module, weight, bias, eps: USUAL_EPS })
    }

    /// What is added to the variance, in place of 1e-5.
    pub fn eps(self, eps: f64) -> LayerNorm {
        LayerNorm { eps, ..self }
    }

    /// From `[.., width]` to the same shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        x.layer_norm(self.weight.shape(), Some(&self.weight), Some(&self.bias), self.eps)
    }
}

/// [`Tensor::rms_norm`], with a learned scale.
#[derive(Clone)]
pub struct RmsNorm {
    module: Module,
    weight: Tensor,
    eps: f64,
}

impl RmsNorm {
    /// For a last dimension of `width`.
    #[track_caller]
    pub fn new(module: Module, width: i64) -> Result<RmsNorm> {
        let _inside = module.build::<Self>();
        Ok(RmsNorm { weight: module.constant("weight", width, 1.0)?, module, eps: USUAL_EPS })
    }

    /// What is added to the mean square, in place of 1e-5.
    pub fn eps(self, eps: f64) -> RmsNorm {
        RmsNorm { eps, ..self }
    }

    /// From `[.., width]` to the same shape.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        x.rms_norm(&self.weight, self.eps)
    }
}

/// Normalises each channel over the batch while training, and by running statistics otherwise. It stands
/// for PyTorch's `BatchNorm1d`, `2d` and `3d`.
#[derive(Clone)]
pub struct BatchNorm {
    module: Module,
    /// Weight, bias, running mean and running variance.
    tensors: [Tensor; 4],
    batches: Tensor,
    momentum: f64,
    eps: f64,
}

impl BatchNorm {
    /// For inputs of shape `[batch, channels, ..]`.
    #[track_caller]
    pub fn new(module: Module, channels: i64) -> Result<BatchNorm> {
        let _inside = module.build::<Self>();
        let filled = |value| Tensor::full(&[channels], value, module.dtype(), module.device());
        let tensors = [
            module.constant("weight", channels, 1.0)?,
            module.constant("bias", channels, 0.0)?,
            module.buffer("running_mean", &filled(0.0)?)?,
            module.buffer("running_var", &filled(1.0)?)?,
        ];
        let batches = module.buffer("num_batches_tracked", &Tensor::zeros(&[], DType::I64, module.device())?)?;
        Ok(BatchNorm { module, tensors, batches, momentum: MOMENTUM, eps: USUAL_EPS })
    }

    /// A batch's share in the running statistics, in place of 0.1.
    pub fn momentum(self, momentum: f64) -> BatchNorm {
        BatchNorm { momentum, ..self }
    }

    /// What is added to the variance, in place of 1e-5.
    pub fn eps(self, eps: f64) -> BatchNorm {
        BatchNorm { eps, ..self }
    }

    /// From `[batch, channels, ..]` to the same shape. While training, it updates the running statistics.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        if self.module.is_training() {
            let is_single = x.numel() == self.tensors[0].numel();
            ensure!(
                !is_single,
                "{}: training needs more than one value for each channel, and this is {x:?}",
                self.module.path()
            );
            self.batches.add_(1)?;
        }
        x.batch_norm(self.tensors.each_ref(), self.module.is_training(), self.momentum, self.eps)
    }
}
