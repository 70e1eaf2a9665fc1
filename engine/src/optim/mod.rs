//! Optimizers, gradient clipping and loss scaling, with PyTorch's formulas and defaults.

mod adahessian;
mod adam;
mod clipping;
mod scaler;
mod sgd;

pub use adahessian::AdaHessian;
pub use adam::Adam;
pub use clipping::{clip_grad_norm, clip_grad_value};
pub use scaler::GradScaler;
pub use sgd::Sgd;

use crate::context::Context;
use crate::error::ensure;
use crate::{Result, Tensor};
use gradtape_recorder::format::{Phase, Role};

/// Updates parameters from their gradients.
pub trait Optimizer {
    /// What it updates, and how fast.
    fn group(&mut self) -> &mut Group;

    /// Updates every parameter that has a gradient.
    #[track_caller]
    fn step(&mut self) -> Result<()>;

    /// Frees the gradients.
    fn zero_grad(&mut self) {
        self.group().parameters.iter().for_each(|parameter| drop(parameter.replace_grad(None)));
    }

    /// For a schedule.
    fn set_learning_rate(&mut self, rate: f64) {
        self.group().learning_rate = rate;
    }
}

/// What every optimizer has. One of your own keeps a group too, and does its work in [`Group::step`].
pub struct Group {
    /// What it updates.
    pub parameters: Vec<Tensor>,
    /// The size of its steps.
    pub learning_rate: f64,
    name: &'static str,
    /// What the recording knows the optimizer as.
    id: Option<u32>,
}

impl Group {
    /// `name` is the optimizer's in a recording.
    pub fn new(name: &'static str, parameters: Vec<Tensor>, learning_rate: f64) -> Group {
        Group { parameters, learning_rate, name, id: None }
    }

    /// Calls `update` with the number, the parameter and the gradient of each that has one, and builds no graph. A
    /// recording counts this as one step.
    #[track_caller]
    pub fn step(&mut self, mut update: impl FnMut(usize, &Tensor, &Tensor) -> Result<()>) -> Result<()> {
        let rate = self.learning_rate;
        ensure!(rate >= 0.0, "{}: the learning rate cannot be {rate}", self.name);
        let inside = Context { grad: false, autocast: None, phase: Phase::Optimizer, ..Context::inside_call(None) };
        let _inside = inside.install();
        for (number, parameter) in self.parameters.iter().enumerate() {
            parameter.grad().map_or(Ok(()), |grad| update(number, parameter, &grad))?;
        }
        if let Some(device) = self.parameters.first().map(Tensor::device) {
            self.id = self.id.or_else(|| device.note_optimizer(self.name));
            self.id.into_iter().for_each(|id| device.note_update(id));
        }
        Ok(())
    }
}

fn check_betas((first, second): (f64, f64)) -> Result<()> {
    let fit = [first, second].iter().all(|beta| (0.0..1.0).contains(beta));
    ensure!(fit, "betas must be at least 0 and below 1, and are {first} and {second}");
    Ok(())
}

/// Names a tensor as an optimizer's state for a parameter.
fn state(key: &str, parameter: &Tensor, tensor: Tensor) -> Tensor {
    tensor.label(Role::OptimizerState, &format!("{key} of {}", parameter.name().unwrap_or("a parameter")));
    tensor
}

/// What an optimizer keeps for each parameter, made when it is first needed.
struct States<T>(Vec<Option<T>>);

impl<T> States<T> {
    fn of(&mut self, number: usize, make: impl FnOnce() -> Result<T>) -> Result<&mut T> {
        self.0.resize_with(self.0.len().max(number + 1), || None);
        let state = self.0[number].take().map_or_else(make, Ok)?;
        Ok(self.0[number].insert(state))
    }
}
