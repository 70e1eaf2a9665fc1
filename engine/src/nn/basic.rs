//! Layers of one op.

use super::Module;
use crate::error::ensure;
use crate::{DType, Result, Tensor, Window};

pub(super) fn bound_for(fan_in: i64) -> f64 {
    1.0 / (fan_in.max(1) as f64).sqrt()
}

/// `x @ weight.t() + bias`.
#[derive(Clone)]
pub struct Linear {
    module: Module,
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    /// With a bias. Both parameters start uniform within `1 / sqrt(inputs)` of 0.
    #[track_caller]
    pub fn new(module: Module, inputs: i64, outputs: i64) -> Result<Linear> {
        let layer = Linear::without_bias(module, inputs, outputs)?;
        let _inside = layer.module.build::<Self>();
        Ok(Linear { bias: Some(layer.module.uniform("bias", &[outputs], bound_for(inputs))?), ..layer })
    }

    /// PyTorch's `bias=False`.
    #[track_caller]
    pub fn without_bias(module: Module, inputs: i64, outputs: i64) -> Result<Linear> {
        let _inside = module.build::<Self>();
        Ok(Linear { weight: module.uniform("weight", &[outputs, inputs], bound_for(inputs))?, bias: None, module })
    }

    /// Of shape `[outputs, inputs]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// Of shape `[outputs]`.
    pub fn bias(&self) -> Option<&Tensor> {
        self.bias.as_ref()
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        x.linear(&self.weight, self.bias())
    }
}

/// A table of vectors.
#[derive(Clone)]
pub struct Embedding {
    module: Module,
    weight: Tensor,
}

impl Embedding {
    /// Of `count` standard normal vectors.
    #[track_caller]
    pub fn new(module: Module, count: i64, width: i64) -> Result<Embedding> {
        let _inside = module.build::<Self>();
        let weight = module.parameter("weight", &Tensor::randn(&[count, width], DType::F32, module.device())?)?;
        Ok(Embedding { module, weight })
    }

    /// Of shape `[count, width]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// From indices of any shape to their vectors.
    #[track_caller]
    pub fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        self.weight.embedding(indices)
    }
}

/// A convolution over images, with a bias.
#[derive(Clone)]
pub struct Conv2d {
    module: Module,
    weight: Tensor,
    bias: Tensor,
    window: Window,
    groups: i64,
}

impl Conv2d {
    /// From `channels` to `filters`.
    #[track_caller]
    pub fn new(module: Module, channels: i64, filters: i64, window: Window) -> Result<Conv2d> {
        Conv2d::grouped(module, channels, filters, window, 1)
    }

    /// Where each filter sees only the channels of its group.
    #[track_caller]
    pub fn grouped(module: Module, channels: i64, filters: i64, window: Window, groups: i64) -> Result<Conv2d> {
        let _inside = module.build::<Self>();
        let divides = groups > 0 && channels % groups == 0 && filters % groups == 0;
        ensure!(divides, "{channels} channels and {filters} filters do not make {groups} groups");
        let shape = [filters, channels / groups, window.size[0], window.size[1]];
        let bound = bound_for(shape[1..].iter().fold(1, |count, &size| size.saturating_mul(count)));
        let (weight, bias) = (module.uniform("weight", &shape, bound)?, module.uniform("bias", &[filters], bound)?);
        Ok(Conv2d { module, weight, bias, window, groups })
    }

    /// Of shape `[filters, channels / groups, height, width]`.
    pub fn weight(&self) -> &Tensor {
        &self.weight
    }

    /// Takes `[batch, channels, height, width]`.
    #[track_caller]
    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        images.conv2d(&self.weight, Some(&self.bias), self.window, self.groups)
    }
}

/// [`Tensor::dropout`] while its module is in training mode.
#[derive(Clone)]
pub struct Dropout {
    module: Module,
    chance: f64,
}

impl Dropout {
    /// Drops each element by this chance.
    pub fn new(module: Module, chance: f64) -> Dropout {
        Dropout { module, chance }
    }

    /// Takes any shape. Outside training, it changes no value.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        x.dropout(self.module.dropout(self.chance))
    }
}

impl Module {
    pub(super) fn dropout(&self, chance: f64) -> f64 {
        if self.is_training() { chance } else { 0.0 }
    }
}
