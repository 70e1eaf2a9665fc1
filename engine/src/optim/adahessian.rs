//! AdaHessian (Yao et al., 2021).

use super::{Group, Optimizer, States, check_betas, state};
use crate::context::Context;
use crate::error::ensure;
use crate::{Backward, Result, Tensor};

/// Adam, with an estimate of the Hessian's diagonal in place of the squared gradient.
///
/// The gradients must come from a pass with [`create_graph`](Backward::create_graph), since a step differentiates them.
pub struct AdaHessian {
    group: Group,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
    moments: States<Moments>,
}

struct Moments {
    gradient: Tensor,
    squared_curvature: Tensor,
    /// Each beta to the power of the steps so far.
    decayed: (f64, f64),
}

impl AdaHessian {
    /// With betas of 0.9 and 0.999, an eps of 1e-4, and no decay. Rates near 0.1 are usual.
    pub fn new(parameters: Vec<Tensor>, learning_rate: f64) -> AdaHessian {
        let group = Group::new("AdaHessian", parameters, learning_rate);
        AdaHessian { group, betas: (0.9, 0.999), eps: 1e-4, weight_decay: 0.0, moments: States(Vec::new()) }
    }

    /// How slowly the mean gradient and the mean squared curvature change.
    pub fn betas(self, first: f64, second: f64) -> AdaHessian {
        AdaHessian { betas: (first, second), ..self }
    }

    /// What is added to the curvature.
    pub fn eps(self, eps: f64) -> AdaHessian {
        AdaHessian { eps, ..self }
    }

    /// Decoupled, as in AdamW.
    pub fn weight_decay(self, weight_decay: f64) -> AdaHessian {
        AdaHessian { weight_decay, ..self }
    }

    /// Hutchinson's estimate: the Hessian times random signs has the diagonal's size in each element.
    fn curvatures(&self) -> Result<Vec<Tensor>> {
        let parameters = &self.group.parameters;
        let grads: Vec<Tensor> = parameters.iter().filter_map(Tensor::grad).filter(Tensor::requires_grad).collect();
        ensure!(!grads.is_empty(), Autograd: "AdaHessian needs gradients from Backward::new(&loss).create_graph()");
        let signs = |grad: &Tensor| {
            let bits = grad.zeros_like()?;
            bits.bernoulli_(0.5)?;
            bits.mul(2)?.sub(1)
        };
        Backward::seeded(&grads, &grads.iter().map(signs).collect::<Result<Vec<_>>>()?).gradients(parameters)
    }
}

impl Optimizer for AdaHessian {
    fn group(&mut self) -> &mut Group {
        &mut self.group
    }

    fn step(&mut self) -> Result<()> {
        check_betas(self.betas)?;
        let _here = Context::inside_call(None).install();
        let (curvatures, rate, (first, second)) = (self.curvatures()?, self.group.learning_rate, self.betas);
        self.group.step(|number, parameter, grad| {
            let Moments { gradient, squared_curvature, decayed } = self.moments.of(number, || {
                let zeros = |key| parameter.zeros_like().map(|zeros| state(key, parameter, zeros));
                Ok(Moments {
                    gradient: zeros("exp_avg")?,
                    squared_curvature: zeros("exp_hessian_diag_sq")?,
                    decayed: (1.0, 1.0),
                })
            })?;
            // The paper averages over each filter of a convolution, which steadies the estimate.
            let curvature = curvatures[number].abs()?;
            let curvature = if curvature.rank() == 4 { curvature.mean_dims(&[2, 3], true)? } else { curvature };
            *decayed = (decayed.0 * first, decayed.1 * second);
            gradient.lerp_(grad, 1.0 - first)?;
            squared_curvature.mul_(second)?;
            squared_curvature.addcmul_(&curvature, &curvature, 1.0 - second)?;
            let divisor = squared_curvature.sqrt()?.div((1.0 - decayed.1).sqrt())?.add(self.eps)?;
            if self.weight_decay != 0.0 {
                parameter.mul_(1.0 - rate * self.weight_decay)?;
            }
            parameter.addcdiv_(gradient, &divisor, -rate / (1.0 - decayed.0))
        })
    }
}
