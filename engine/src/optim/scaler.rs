//! Loss scaling, which keeps small `f16` gradients from becoming 0.

use super::Optimizer;
use crate::context::{Context, Restore};
use crate::dispatch::call;
use crate::error::ensure;
use crate::ops::updates::{CHECK_AND_UNSCALE, UPDATE_SCALE};
use crate::{DType, Device, Result, Tensor};

/// Multiplies the loss by a scale that it halves whenever a gradient overflows, and doubles after many good steps.
///
/// ```
/// # use gradtape_engine::{nn, optim::*, *};
/// # let device = Device::cpu();
/// # let model = nn::Module::root(&device);
/// # let layer = nn::Linear::new(model.child("layer"), 4, 4)?;
/// # let x = Tensor::randn(&[8, 4], DType::F32, &device)?;
/// let mut optimizer = Adam::adamw(model.parameters(), 1e-3);
/// let mut scaler = GradScaler::new(&device, 65536.0)?;
/// let loss = autocast(DType::F16, || layer.forward(&x)?.mse_loss(&x, Reduction::Mean))?;
/// optimizer.zero_grad();
/// scaler.scale(&loss)?.backward()?;
/// scaler.unscale(&mut optimizer)?; // needed only to clip
/// clip_grad_norm(&model.parameters(), 1.0)?;
/// scaler.step(&mut optimizer)?;
/// scaler.update()?;
/// # Ok::<(), gradtape_engine::Error>(())
/// ```
pub struct GradScaler {
    scale: Tensor,
    good_steps: Tensor,
    growth_interval: i64,
    /// Since the last update: a parameter of each optimizer that was unscaled, and whether its gradients overflowed.
    checks: Vec<(Tensor, Tensor)>,
}

#[track_caller]
fn as_scaler(grad: bool) -> Restore {
    Context { scaler: true, grad: grad && Context::current().grad, ..Context::inside_call(None) }.install()
}

impl GradScaler {
    /// PyTorch starts from a scale of 65536.
    #[track_caller]
    pub fn new(device: &Device, scale: f64) -> Result<GradScaler> {
        let _inside = as_scaler(false);
        let (scale, good_steps) =
            (Tensor::full(&[], scale, DType::F32, device)?, Tensor::zeros(&[], DType::I32, device)?);
        Ok(GradScaler { scale, good_steps, growth_interval: 2000, checks: Vec::new() })
    }

    /// How many good steps in a row double the scale, in place of 2000.
    pub fn growth_interval(self, growth_interval: i64) -> GradScaler {
        GradScaler { growth_interval, ..self }
    }

    /// The present scale.
    #[track_caller]
    pub fn current(&self) -> Result<f64> {
        let _inside = as_scaler(false);
        self.scale.item()
    }

    /// The loss to call backward on.
    #[track_caller]
    pub fn scale(&self, loss: &Tensor) -> Result<Tensor> {
        let _inside = as_scaler(true);
        loss.mul(&self.scale)
    }

    /// Gives the flag that is set if the optimizer's gradients overflowed.
    #[track_caller]
    fn check(&mut self, optimizer: &mut (impl Optimizer + ?Sized)) -> Result<Tensor> {
        let (_inside, parameters) = (as_scaler(false), optimizer.group().parameters());
        let grads: Vec<Tensor> = parameters.iter().filter_map(Tensor::grad).collect();
        ensure!(!grads.is_empty(), Autograd: "the scaler found no gradients; call backward first");
        if let Some((_, overflowed)) = self.checks.iter().find(|(first, _)| first.is(&parameters[0])) {
            return Ok(overflowed.clone());
        }
        let underflows = grads.iter().any(|grad| grad.dtype() == DType::F16);
        ensure!(
            !underflows,
            "unscaled f16 gradients would underflow again: keep the parameters in f32, and use autocast"
        );
        let overflowed = self.scale.zeros_like()?;
        let () = call!(CHECK_AND_UNSCALE, grads, &overflowed, self.scale.reciprocal()?)?;
        Ok(self.checks.push_mut((parameters[0].clone(), overflowed)).1.clone())
    }

    /// Divides the optimizer's gradients by the scale, unless that is done already.
    #[track_caller]
    pub fn unscale(&mut self, optimizer: &mut (impl Optimizer + ?Sized)) -> Result<()> {
        self.check(optimizer).map(drop)
    }

    /// Unscales, and steps unless a gradient is not finite. Returns whether it stepped.
    #[track_caller]
    pub fn step(&mut self, optimizer: &mut (impl Optimizer + ?Sized)) -> Result<bool> {
        let (overflowed, inside) = (self.check(optimizer)?, as_scaler(false));
        let is_finite = overflowed.item()? == 0.0;
        drop(inside);
        if is_finite { optimizer.step().map(|()| true) } else { Ok(false) }
    }

    /// Adjusts the scale. Call it once after all optimizers have had their step.
    #[track_caller]
    pub fn update(&mut self) -> Result<()> {
        let _inside = as_scaler(false);
        let flags = self.checks.drain(..).map(|(_, overflowed)| Ok(overflowed));
        let Some(overflowed) = flags.reduce(|all: Result<Tensor>, one| all?.add(one?)) else {
            return Err(crate::error::error!(
                "the scaler has checked no gradients since its last update; call step first"
            ));
        };
        call!(UPDATE_SCALE, &self.scale, &self.good_steps, overflowed?, 2.0, 0.5, self.growth_interval)
    }
}
