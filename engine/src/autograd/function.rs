//! Functions with a derivative of the user's own.

use super::node::{Node, Origin, Request, Work};
use super::saved::Saved;
use crate::context::{Context, class_name, intern_text};
use crate::error::ensure;
use crate::{Result, Tensor, no_grad};

/// A function that brings its own derivative.
///
/// ```
/// # use gradtape_engine::{Device, Function, Result, Tensor};
/// /// Rounds, and lets the gradient pass as if it had not.
/// struct StraightThrough;
///
/// impl Function for StraightThrough {
///     fn forward(&self, inputs: &[Tensor], _saved: &mut Vec<Tensor>) -> Result<Vec<Tensor>> {
///         Ok(vec![inputs[0].round()?])
///     }
///
///     fn backward(&self, gradients: &[Tensor], _saved: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
///         Ok(vec![Some(gradients[0].clone())])
///     }
/// }
///
/// let x = Tensor::from_slice(&[0.7f32], &[], &Device::cpu())?.requiring_grad()?;
/// StraightThrough.apply(&[x.clone()])?[0].backward()?;
/// assert_eq!(x.grad().unwrap().item()?, 1.0);
/// # Ok::<(), gradtape_engine::Error>(())
/// ```
pub trait Function: Sized + Send + Sync + 'static {
    /// Runs with no graph being built. Whatever it adds to `saved` is given to `backward`.
    fn forward(&self, inputs: &[Tensor], saved: &mut Vec<Tensor>) -> Result<Vec<Tensor>>;

    /// From the gradient of each output, that of each input. It can be differentiated again if all that it saved were
    /// inputs or outputs.
    fn backward(&self, gradients: &[Tensor], saved: &[Tensor]) -> Result<Vec<Option<Tensor>>>;

    /// Calls `forward`, and puts one node in the graph for it.
    #[track_caller]
    fn apply(self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let _here = Context::inside_call(None).install();
        let versions = || inputs.iter().map(|input| input.storage().version()).collect::<Vec<_>>();
        let (mut saved, before) = (Vec::new(), versions());
        let results = no_grad(|| self.forward(inputs, &mut saved))?;
        if !Context::current().grad || !inputs.iter().any(Tensor::requires_grad) {
            return Ok(results);
        }
        let name = intern_text(format!("{}Backward", class_name::<Self>())).0;
        ensure!(versions() == before, Autograd: "{name}: forward must not write to its inputs");
        // The outputs get a new history, which must not be that of any other tensor's memory.
        let own = |result: &Tensor| match inputs.iter().any(|input| input.shares_memory(result)) {
            true => no_grad(|| result.copy()),
            false => Ok(result.with_layout(result.layout().clone())),
        };
        let outputs = results.iter().map(own).collect::<Result<Vec<_>>>()?;
        let origin = |tensor: &Tensor| {
            let place = |among: &[Tensor]| among.iter().position(|other| other.is(tensor));
            let output = place(&results).filter(|_| tensor.dtype().is_float());
            place(inputs).map(Origin::Input).or(output.map(Origin::Output)).unwrap_or(Origin::Elsewhere)
        };
        let saved = saved.iter().map(|tensor| (origin(tensor), Saved::new(tensor))).collect();
        let device = inputs[0].device().clone();
        let link = device.latest_op();
        let formula = move |request: Request| {
            let gradients = (request.gradients.into_iter().zip(request.outputs))
                .map(|(grad, (dtype, shape))| grad.map_or_else(|| Tensor::zeros(shape, *dtype, &device), Ok))
                .collect::<Result<Vec<_>>>()?;
            let (found, count) = (self.backward(&gradients, &request.saved)?, request.wanted.len());
            ensure!(found.len() == count, Autograd: "it gave {} gradients for {count} inputs", found.len());
            Ok(found)
        };
        let edges = inputs.iter().map(Tensor::edge).collect();
        let node = Node::new(name, link, edges, &outputs, saved, Work::Formula(Box::new(formula)));
        for (number, output) in outputs.iter().enumerate().filter(|(_, output)| output.dtype().is_float()) {
            output.set_edge(Some(node.edge(number)));
        }
        Ok(outputs)
    }
}
