//! Stochastic gradient descent.

use super::{Group, Optimizer};
use crate::{Result, Tensor};

/// Gradient descent, with momentum and weight decay if they are asked for.
pub struct Sgd {
    group: Group,
    momentum: f64,
    is_nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// With no momentum and no decay.
    #[track_caller]
    pub fn new(parameters: Vec<Tensor>, learning_rate: f64) -> Sgd {
        let group = Group::new("SGD", parameters, learning_rate);
        Sgd { group, momentum: 0.0, is_nesterov: false, weight_decay: 0.0 }
    }

    /// The share of the last step's direction that stays.
    pub fn momentum(self, momentum: f64) -> Sgd {
        Sgd { momentum, ..self }
    }

    /// Nesterov's form of momentum.
    pub fn nesterov(self, momentum: f64) -> Sgd {
        Sgd { momentum, is_nesterov: true, ..self }
    }

    /// Adds this much of each parameter to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Sgd {
        Sgd { weight_decay, ..self }
    }
}

fn plus_scaled(base: &Tensor, other: &Tensor, factor: f64) -> Result<Tensor> {
    let sum = base.copy()?;
    sum.add_scaled_(other, factor).map(|()| sum)
}

impl Optimizer for Sgd {
    fn group(&mut self) -> &mut Group {
        &mut self.group
    }

    fn step(&mut self) -> Result<()> {
        let rate = self.group.learning_rate;
        self.group.step(|_, state, grad| {
            let parameter = &state.parameter().clone();
            let mut direction =
                if self.weight_decay == 0.0 { grad.clone() } else { plus_scaled(grad, parameter, self.weight_decay)? };
            if self.momentum != 0.0 {
                let velocity = state.moment("momentum_buffer")?;
                velocity.mul_(self.momentum)?;
                velocity.add_(&direction)?;
                direction =
                    if self.is_nesterov { plus_scaled(&direction, &velocity, self.momentum)? } else { velocity };
            }
            parameter.add_scaled_(&direction, -rate)
        })
    }
}
