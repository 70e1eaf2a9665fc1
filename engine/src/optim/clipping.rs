//! Limiting gradients before a step.

use crate::context::Context;
use crate::error::ensure;
use crate::{Result, Tensor};

/// Scales all gradients down so that their joint Euclidean norm is at most `limit`. Returns the norm that they had.
#[track_caller]
pub fn clip_grad_norm(parameters: &[Tensor], limit: f64) -> Result<Tensor> {
    let _here = Context { grad: false, autocast: None, ..Context::inside_call(None) }.install();
    let grads: Vec<Tensor> = parameters.iter().filter_map(Tensor::grad).collect();
    ensure!(!grads.is_empty(), Autograd: "clip_grad_norm: no parameter has a gradient; call backward first");
    // Passed by name, the method would take a line of the standard library for its caller.
    let norms = grads.iter().map(|grad| grad.wide_norm()).collect::<Result<Vec<_>>>()?;
    let norm = Tensor::stack(&norms, 0)?.norm()?;
    let factor = norm.add(1e-6)?.reciprocal()?.mul(limit)?.clamp_max(1.0)?;
    grads.iter().try_for_each(|grad| grad.mul_(&factor))?;
    Ok(norm)
}

/// Limits each element of each gradient to at most `limit` in size.
#[track_caller]
pub fn clip_grad_value(parameters: &[Tensor], limit: f64) -> Result<()> {
    let _here = Context { grad: false, ..Context::inside_call(None) }.install();
    parameters.iter().filter_map(Tensor::grad).try_for_each(|grad| grad.clamp_(-limit, limit))
}
