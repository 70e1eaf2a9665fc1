//! A small model and its training loop, for tests to vary.

use gradtape_engine::nn::{Dropout, LayerNorm, Linear, Module};
use gradtape_engine::optim::{Adam, Optimizer};
use gradtape_engine::{Device, Reduction, Result, Tensor};

pub const BATCH: [i64; 2] = [8, 4];

#[derive(Clone)]
pub struct Mlp {
    pub module: Module,
    up: Linear,
    norm: LayerNorm,
    dropout: Dropout,
    down: Linear,
}

impl Mlp {
    pub fn new(module: Module, width: i64) -> Result<Mlp> {
        Ok(Mlp {
            up: Linear::new(module.child("up"), BATCH[1], width)?,
            norm: LayerNorm::new(module.child("norm"), width)?,
            dropout: Dropout::new(module.child("dropout"), 0.25),
            down: Linear::new(module.child("down"), width, BATCH[1])?,
            module,
        })
    }

    pub fn small(device: &Device) -> Result<Mlp> {
        Mlp::new(Module::root(device), 16)
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        self.down.forward(&self.dropout.forward(&self.norm.forward(&self.up.forward(x)?)?.tanh()?)?)
    }

    pub fn loss(&self, x: &Tensor) -> Result<Tensor> {
        self.forward(x)?.mse_loss(x, Reduction::Mean)
    }

    /// With Adam, on one batch from outside for each step. Gives the losses.
    pub fn train(&self, steps: u64, mut loss: impl FnMut(&Tensor, u64) -> Result<Tensor>) -> Result<Vec<f64>> {
        let mut optimizer = Adam::new(self.module.parameters(), 0.01);
        let step = |number| {
            let loss = loss(&batch(number, self.module.device())?, number)?;
            optimizer.zero_grad();
            loss.backward()?;
            optimizer.step()?;
            loss.item()
        };
        (0..steps).map(step).collect()
    }
}

/// Values that no op made, and that differ for each number.
pub fn batch(number: u64, device: &Device) -> Result<Tensor> {
    let values: Vec<_> = (0..32).map(|at| ((at * 7 + number * 13) % 1009) as f32 / 100.0 - 1.0).collect();
    Tensor::from_slice(&values, &BATCH, device)
}

pub fn plain(steps: u64, device: &Device) -> Result<Vec<f64>> {
    let model = Mlp::small(device)?;
    model.train(steps, |x, _| model.loss(x))
}
