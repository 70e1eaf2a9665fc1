//! A variational autoencoder for sequences of any length, on generated waves.

use crate::settings::{rate, size};
use crate::{Recipe, Training};
use clap::Args;
use gradtape_engine::nn::{Gru, Linear, Module};
use gradtape_engine::optim::{Adam, Optimizer};
use gradtape_engine::{DType, Device, Reduction, Result, Tensor, with_grad};
use std::f64::consts::TAU;

pub(crate) const SOURCE: (&str, &str) = (file!(), include_str!("vae.rs"));

const LATENTS: i64 = 4;
const DIVERGENCE_WEIGHT: f64 = 0.002;

#[derive(Args)]
#[group(id = "vae")]
pub struct Options {
    /// Sum the held-out loss with its graph, as a forgotten no_grad does, so that memory grows with each step
    #[arg(long)]
    keep_loss: bool,
    /// Waves in a batch
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 32)]
    batch: i64,
    /// The longest wave. Each epoch goes from this length down to half of it
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 16)]
    length: i64,
    /// The size of the hidden state
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 32)]
    width: i64,
    /// The learning rate
    #[arg(long, value_name = "RATE", value_parser = rate, default_value_t = 0.015)]
    lr: f64,
}

struct Vae {
    module: Module,
    encoder: Gru,
    posterior: Linear,
    decoder: Gru,
    head: Linear,
}

impl Vae {
    /// The negated evidence lower bound, for waves of shape `[length, batch, 1]`.
    fn loss(&self, waves: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        let (_, summary) = self.encoder.forward(waves, None)?;
        let [mean, log_variance] = self.posterior.forward(&summary)?.chunk(2)?;
        let latent = mean.addcmul(&log_variance.mul(0.5)?.exp()?, &mean.randn_like()?, 1)?;
        let (hidden, _) = self.decoder.forward(&latent.expand(&[waves.size(0)?, -1, -1])?, None)?;
        let error = self.head.forward(&hidden)?.mse_loss(waves, Reduction::Mean)?;
        let divergence = mean.pow(2)?.add(log_variance.expm1()?)?.sub(&log_variance)?.mean()?.mul(0.5)?;
        error.add(divergence.mul(DIVERGENCE_WEIGHT)?)
    }
}

struct Run {
    model: Vae,
    optimizer: Adam,
    batch: i64,
    longest: i64,
    keeps_loss: bool,
    held_out_total: Tensor,
    held_out_batches: u64,
}

impl Recipe for Options {
    fn usual_steps(&self) -> u64 {
        300
    }

    fn start(&self, device: &Device) -> Result<Box<dyn Training>> {
        let module = Module::root(device);
        let model = Vae {
            encoder: Gru::new(module.child("encoder"), 1, self.width, 1)?,
            posterior: Linear::new(module.child("posterior"), self.width, 2 * LATENTS)?,
            decoder: Gru::new(module.child("decoder"), LATENTS, self.width, 1)?,
            head: Linear::new(module.child("head"), self.width, 1)?,
            module,
        };
        Ok(Box::new(Run {
            optimizer: Adam::new(model.module.parameters(), self.lr),
            model,
            batch: self.batch,
            longest: self.length,
            keeps_loss: self.keep_loss,
            held_out_total: Tensor::zeros(&[], DType::F32, device)?,
            held_out_batches: 0,
        }))
    }
}

impl Run {
    fn length(&self, number: u64) -> i64 {
        self.longest - (number % (self.longest as u64 / 2 + 1)) as i64
    }

    /// Sine waves, each with its own phase and frequency.
    fn waves(&self, length: i64) -> Result<Tensor> {
        let device = self.model.module.device();
        let [phase, pace] = Tensor::rand(&[2, self.batch, 1], DType::F32, device)?.chunk(0)?;
        let time = Tensor::arange(0, length, DType::F32, device)?.view(&[length, 1, 1])?;
        phase.mul(TAU)?.addcmul(&time, &pace.add(1)?, 0.2)?.sin()
    }
}

impl Training for Run {
    fn module(&self) -> &Module {
        &self.model.module
    }

    fn step(&mut self, number: u64) -> Result<f64> {
        let length = self.length(number);
        self.optimizer.zero_grad();
        let loss = self.model.loss(&self.waves(length)?)?;
        loss.backward()?;
        self.optimizer.step()?;

        let held_out = with_grad(self.keeps_loss, || self.model.loss(&self.waves(length)?))?;
        self.held_out_total = self.held_out_total.add(held_out)?;
        self.held_out_batches += 1;
        loss.item()
    }

    fn describe_batch(&self, number: u64) -> Option<String> {
        Some(format!("length {}", self.length(number)))
    }

    fn show(&self) -> Result<String> {
        let mean = self.held_out_total.item()? / self.held_out_batches as f64;
        Ok(format!("Its loss on held-out waves was {mean:.4}, on average over the run."))
    }
}
