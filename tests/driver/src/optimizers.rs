//! Steps of an optimizer on a loss whose Hessian is diagonal.

use crate::wire::{Arguments, invalid};
use gradtape_engine::optim::*;
use gradtape_engine::raw::Value;
use gradtape_engine::{Backward, DType, Device, Result, Tensor};

fn optimizer(given: &Arguments, parameters: Vec<Tensor>) -> Result<Box<dyn Optimizer>> {
    let (rate, decay) = (given.float("lr").unwrap_or(0.0), given.float("weight_decay"));
    let momentum = given.float("momentum").unwrap_or(0.0);
    let tuned = |adam: Adam| {
        let adam = decay.into_iter().fold(adam, Adam::weight_decay);
        let adam = given.float("eps").into_iter().fold(adam, Adam::eps);
        match *given.value("betas").items() {
            [Value::Float(first), Value::Float(second)] => adam.betas(first, second),
            _ => adam,
        }
    };
    Ok(match given.text("optimizer") {
        "SGD" => {
            let sgd = Sgd::new(parameters, rate).weight_decay(decay.unwrap_or(0.0));
            Box::new(if given.flag("nesterov") { sgd.nesterov(momentum) } else { sgd.momentum(momentum) })
        }
        "Adam" => Box::new(tuned(Adam::new(parameters, rate))),
        "AdamW" => Box::new(tuned(Adam::adamw(parameters, rate))),
        "AdaHessian" => Box::new(AdaHessian::new(parameters, rate).weight_decay(decay.unwrap_or(0.0))),
        other => return Err(invalid(format!("the driver knows no {other}"))),
    })
}

/// A step's loss is its factor times the sum of all fourth powers. Returns the parameters after each step, each time
/// after the gradient's norm if that is clipped, and before the scale if there is one.
pub fn run(given: &Arguments, device: &Device) -> Result<Value> {
    let parameters = given.value("parameters").tensors().map(Tensor::requiring_grad).collect::<Result<Vec<_>>>()?;
    let mut optimizer = optimizer(given, parameters.clone())?;
    let scaler = given.float("scale").map(|scale| GradScaler::new(device, scale)).transpose()?;
    let mut scaler = scaler.map(|scaler| scaler.growth_interval(given.int("growth_interval", 0)));
    let mut history = Vec::new();
    for factor in given.value("factors").items() {
        let sums = parameters.iter().map(|parameter| parameter.pow(4)?.sum()).collect::<Result<Vec<_>>>()?;
        let loss = Tensor::stack(&sums, 0)?.sum()?.mul(factor)?;
        optimizer.zero_grad();
        if let Some(scaler) = &mut scaler {
            scaler.scale(&loss)?.backward()?;
            scaler.unscale(&mut *optimizer)?;
        } else if given.text("optimizer") == "AdaHessian" {
            Backward::new(&loss).create_graph().accumulate()?;
        } else {
            loss.backward()?;
        }
        history.extend(given.float("clip_norm").map(|limit| clip_grad_norm(&parameters, limit)).transpose()?);
        given.float("clip_value").map(|limit| clip_grad_value(&parameters, limit)).transpose()?;
        if let Some(scaler) = &mut scaler {
            scaler.step(&mut *optimizer)?;
            scaler.update()?;
            history.push(Tensor::full(&[], scaler.current()?, DType::F32, device)?);
        } else {
            optimizer.step()?;
        }
        for parameter in &parameters {
            history.push(parameter.detach()?.copy()?);
        }
    }
    optimizer.zero_grad();
    Ok(history.into())
}
