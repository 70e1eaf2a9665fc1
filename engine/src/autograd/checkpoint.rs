//! Activation checkpointing: computing saved tensors again, in place of keeping them.
//!
//! The graph is built as usual, so all that works on a graph works here. Only what its nodes save is left out.

use super::saved::{Held, Recompute, Saved, Saver, with_saver};
use crate::context::Context;
use crate::device::Generator;
use crate::error::error;
use crate::{Device, Result, Tensor};
use gradtape_kernels::Layout;
use gradtape_recorder::format::Phase;
use parking_lot::Mutex;
use std::sync::Arc;

type Body = Box<dyn Fn(&[Tensor]) -> Result<()> + Send + Sync>;

struct Region {
    body: Body,
    /// Each with whether it required a gradient, which decides what the body saves.
    inputs: Vec<(Saved, bool)>,
    device: Device,
    generator: Generator,
    context: Context,
    /// Each is let go as soon as backward has used it.
    recomputed: Mutex<Vec<Option<Held>>>,
}

impl Region {
    fn recompute(&self) -> Result<()> {
        let restore = |(saved, requires_grad): &(Saved, bool)| {
            saved.unpack().and_then(|input| if *requires_grad { input.requiring_grad() } else { Ok(input) })
        };
        let inputs = self.inputs.iter().map(restore).collect::<Result<Vec<_>>>()?;
        let (node, backward_site) = (Context::current().node, Context::current().backward_site);
        let _as_before =
            Context { phase: Phase::Backward, recomputed: true, node, backward_site, ..self.context }.install();
        let later = std::mem::replace(&mut self.device.lock().generator, self.generator);
        let (outcome, saver) = with_saver(Saver::Collect(Vec::new()), || (self.body)(&inputs));
        self.device.lock().generator = later;
        if let (Ok(()), Some(Saver::Collect(all))) = (&outcome, saver) {
            *self.recomputed.lock() = all;
        }
        outcome
    }
}

impl Recompute for Region {
    fn take(&self, number: usize, layout: &Layout) -> Result<Tensor> {
        let take = || self.recomputed.lock().get_mut(number).and_then(Option::take);
        let held = match take() {
            Some(held) => Some(held),
            None => self.recompute().map(|()| take())?,
        };
        let tensor = held.map(|held| held.tensor()).transpose()?.filter(|tensor| tensor.layout() == layout);
        tensor.ok_or_else(|| error!(Autograd: "a checkpointed function ran other ops the second time"))
    }
}

/// Calls `body` without keeping its activations. Backward calls it again, with the same random numbers and modes.
///
/// Layers are cheap to clone, so give the closure its own.
///
/// ```
/// # use gradtape_engine::{DType, Device, Tensor, checkpoint, nn};
/// let device = Device::cpu();
/// let layer = nn::Linear::new(nn::Module::root(&device), 4, 4)?;
/// let x = Tensor::ones(&[2, 4], DType::F32, &device)?;
/// let own = layer.clone();
/// checkpoint(&[x], move |inputs| own.forward(&inputs[0])?.tanh())?.sum()?.backward()?;
/// assert!(layer.weight().grad().is_some());
/// # Ok::<(), gradtape_engine::Error>(())
/// ```
#[track_caller]
pub fn checkpoint<T>(inputs: &[Tensor], body: impl Fn(&[Tensor]) -> Result<T> + Send + Sync + 'static) -> Result<T> {
    let context = Context::inside_call(None);
    let _here = context.install();
    let device = inputs.first().ok_or_else(|| error!("checkpoint needs at least one input"))?.device().clone();
    if !context.grad {
        return body(inputs);
    }
    let (body, generator) = (Arc::new(body), device.lock().generator);
    let again = Arc::clone(&body);
    let region = Region {
        body: Box::new(move |inputs| again(inputs).map(drop)),
        inputs: inputs.iter().map(|input| (Saved::new(input), input.requires_grad())).collect(),
        device,
        generator,
        context,
        recomputed: Mutex::default(),
    };
    with_saver(Saver::Defer(Arc::new(region), 0), || body(inputs)).0
}
