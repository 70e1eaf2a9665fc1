//! AdaHessian (Yao et al., 2021).

use super::{Group, Optimizer, check_betas};
use crate::context::Context;
use crate::error::ensure;
use crate::{Backward, DType, Result, Tensor};

/// Adam, with an estimate of the Hessian's diagonal in place of the squared gradient.
///
/// The gradients must come from a pass with [`create_graph`](Backward::create_graph), since a step differentiates them.
pub struct AdaHessian {
    group: Group,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
}

impl AdaHessian {
    /// With betas of 0.9 and 0.999, an eps of 1e-4, and no decay. Rates near 0.1 are usual.
    #[track_caller]
    pub fn new(parameters: Vec<Tensor>, learning_rate: f64) -> AdaHessian {
        let group = Group::new("AdaHessian", parameters, learning_rate);
        AdaHessian { group, betas: (0.9, 0.999), eps: 1e-4, weight_decay: 0.0 }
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
        let parameters = &self.group.parameters();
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
        self.group.step(|number, state, grad| {
            let (gradient, squared_curvature) = (state.moment("exp_avg")?, state.moment("exp_hessian_diag_sq")?);
            let (steps, parameter) = (state.count_step()?, state.parameter());
            let steps = steps.to_dtype(if parameter.dtype() == DType::F64 { DType::F64 } else { DType::F32 })?;
            let unbiased = |moment: &Tensor, beta: f64| moment.div(steps.power_of(beta)?.rsub(1)?);
            // The paper averages over each filter of a convolution, which steadies the estimate.
            let curvature = curvatures[number].abs()?;
            let curvature = if curvature.rank() == 4 { curvature.mean_dims(&[2, 3], true)? } else { curvature };
            gradient.lerp_(grad, 1.0 - first)?;
            squared_curvature.mul_(second)?;
            squared_curvature.addcmul_(&curvature, &curvature, 1.0 - second)?;
            let divisor = unbiased(&squared_curvature, second)?.sqrt()?.add(self.eps)?;
            if self.weight_decay != 0.0 {
                parameter.mul_(1.0 - rate * self.weight_decay)?;
            }
            parameter.addcdiv_(&unbiased(&gradient, first)?, &divisor, -rate)
        })
    }
}
