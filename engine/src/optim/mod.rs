//! Optimizers, gradient clipping and loss scaling, with PyTorch's formulas and defaults.

mod adahessian;
mod adam;
mod clipping;
mod group;
mod scaler;
mod sgd;

pub use adahessian::AdaHessian;
pub use adam::Adam;
pub use clipping::{clip_grad_norm, clip_grad_value};
pub use group::{Group, State};
pub use scaler::GradScaler;
pub use sgd::Sgd;

use crate::Result;
use crate::error::ensure;

/// Updates parameters from their gradients. To write your own, keep a [`Group`].
pub trait Optimizer {
    /// Its parameters, its learning rate, and its state to save and load.
    fn group(&mut self) -> &mut Group;

    /// Updates every parameter that has a gradient.
    #[track_caller]
    fn step(&mut self) -> Result<()>;

    /// Frees the gradients, as PyTorch's does with `set_to_none`.
    fn zero_grad(&mut self) {
        self.group().parameters().iter().for_each(|parameter| drop(parameter.replace_grad(None)));
    }

    /// Applies from the next step on. There are no schedulers: call this before each step.
    fn set_learning_rate(&mut self, rate: f64) {
        self.group().learning_rate = rate;
    }
}

fn check_betas((first, second): (f64, f64)) -> Result<()> {
    let fit = [first, second].iter().all(|beta| (0.0..1.0).contains(beta));
    ensure!(fit, "betas must be at least 0 and below 1, and are {first} and {second}");
    Ok(())
}
