//! Adam and AdamW, with one fused op for each parameter.

use super::{Group, Optimizer, check_betas};
use crate::dispatch::{Value, call};
use crate::ops::updates::{FUSED_ADAM, FUSED_ADAMW};
use crate::{Result, Tensor};

/// Adam, or with [`Adam::adamw`] its form with decoupled weight decay. Its state has each parameter's dtype.
#[doc(alias = "AdamW")]
pub struct Adam {
    group: Group,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
    is_decoupled: bool,
}

impl Adam {
    /// With betas of 0.9 and 0.999, an eps of 1e-8, and no decay.
    #[track_caller]
    pub fn new(parameters: Vec<Tensor>, learning_rate: f64) -> Adam {
        let group = Group::new("Adam", parameters, learning_rate);
        Adam { group, betas: (0.9, 0.999), eps: 1e-8, weight_decay: 0.0, is_decoupled: false }
    }

    /// AdamW, with a decay of 0.01.
    #[track_caller]
    pub fn adamw(parameters: Vec<Tensor>, learning_rate: f64) -> Adam {
        let group = Group::new("AdamW", parameters, learning_rate);
        Adam { group, weight_decay: 0.01, is_decoupled: true, ..Adam::new(Vec::new(), learning_rate) }
    }

    /// How slowly the mean and the mean square of the gradient change.
    pub fn betas(self, first: f64, second: f64) -> Adam {
        Adam { betas: (first, second), ..self }
    }

    /// What is added to the root of the mean square.
    pub fn eps(self, eps: f64) -> Adam {
        Adam { eps, ..self }
    }

    /// Adam adds this much of each parameter to its gradient. AdamW shrinks the parameter by this times the rate.
    pub fn weight_decay(self, weight_decay: f64) -> Adam {
        Adam { weight_decay, ..self }
    }
}

impl Optimizer for Adam {
    fn group(&mut self) -> &mut Group {
        &mut self.group
    }

    fn step(&mut self) -> Result<()> {
        check_betas(self.betas)?;
        let (op, rate) = (if self.is_decoupled { &FUSED_ADAMW } else { &FUSED_ADAM }, self.group.learning_rate);
        self.group.step(|_, state, grad| {
            let (mean, square, steps) = (state.moment("exp_avg")?, state.moment("exp_avg_sq")?, state.count_step()?);
            let ((first, second), no_maxima) = (self.betas, Value::List(Vec::new()));
            call!(
                op,
                [state.parameter()],
                [grad],
                [mean],
                [square],
                no_maxima,
                [steps],
                rate,
                first,
                second,
                self.weight_decay,
                self.eps,
                false,
                false
            )
        })
    }
}
