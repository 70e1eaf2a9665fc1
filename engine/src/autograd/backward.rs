//! Running a backward pass.

use super::node::{Edge, Gradients, Node, Origin, Request, Work};
use super::saved::Saved;
use crate::context::Context;
use crate::error::{ensure, error};
use crate::{Result, Tensor};
use gradtape_recorder::format::Phase;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::panic::Location;
use std::sync::Arc;

/// A backward pass, with more choices than [`Tensor::backward`] has.
///
/// ```
/// # use gradtape_engine::{Backward, Device, Tensor};
/// let x = Tensor::from_slice(&[3.0f32], &[], &Device::cpu())?.requiring_grad()?;
/// let slope = Backward::new(&x.pow(3)?).create_graph().gradients(&[x.clone()])?.remove(0);
/// slope.backward()?;
/// assert_eq!((slope.item()?, x.grad().unwrap().item()?), (27.0, 18.0));
/// # Ok::<(), gradtape_engine::Error>(())
/// ```
#[must_use = "nothing runs before accumulate or gradients"]
pub struct Backward {
    roots: Vec<Tensor>,
    seeds: Option<Vec<Tensor>>,
    create_graph: bool,
    retain_graph: bool,
}

/// A node that the pass will visit.
struct Task {
    node: Arc<Node>,
    gradients: Gradients,
    /// Edges to it from nodes that have yet to run.
    awaited: usize,
    /// Whether it leads to any gradient that was asked for.
    is_needed: bool,
}

struct Pass {
    /// By node number, so that the last is always ready to run.
    tasks: BTreeMap<u64, Task>,
    /// The gradients that were asked for, by node number and output. `None` if the leaves are to get theirs.
    targets: Option<FxHashMap<(u64, usize), Option<Tensor>>>,
    retain_graph: bool,
}

impl Backward {
    /// From a tensor of one element.
    pub fn new(loss: &Tensor) -> Backward {
        Backward { roots: vec![loss.clone()], seeds: None, create_graph: false, retain_graph: false }
    }

    /// From any tensors, each with the gradient that it starts with.
    pub fn seeded(outputs: &[Tensor], gradients: &[Tensor]) -> Backward {
        Backward { roots: outputs.to_vec(), seeds: Some(gradients.to_vec()), create_graph: false, retain_graph: false }
    }

    /// Builds a graph of the pass itself, so that its gradients can be differentiated. This retains the graph.
    pub fn create_graph(self) -> Backward {
        Backward { create_graph: true, retain_graph: true, ..self }
    }

    /// Keeps the saved tensors, for another pass through the same graph.
    pub fn retain_graph(self) -> Backward {
        Backward { retain_graph: true, ..self }
    }

    /// Adds to the [`grad`](Tensor::grad) of every leaf, as `torch.autograd.backward` does.
    #[track_caller]
    pub fn accumulate(self) -> Result<()> {
        self.run(None).map(drop)
    }

    /// Returns the gradients of `inputs`, and leaves the leaves alone, as `torch.autograd.grad` does. An input that had
    /// no effect gets zeros.
    #[track_caller]
    pub fn gradients(self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        self.run(Some(inputs))
    }

    #[track_caller]
    fn run(self, inputs: Option<&[Tensor]>) -> Result<Vec<Tensor>> {
        let device =
            self.roots.first().ok_or_else(|| error!("backward needs a tensor to start from"))?.device().clone();
        let outside = Context::inside_call(None);
        let _here = outside.install();
        let backward_site = device.note_backward(&self.roots, &outside);
        let inside = Context {
            grad: self.create_graph,
            autocast: None,
            place: None,
            phase: Phase::Backward,
            backward_site: backward_site.filter(|_| outside.phase != Phase::Backward).or(outside.backward_site),
            ..outside
        };
        let found = self.traverse(inputs, inside).map_err(|error| device.blame(error));
        let delivered = found.as_deref().ok().filter(|_| outside.phase != Phase::Backward);
        device.note_backward_end(delivered.unwrap_or_default(), self.retain_graph, self.create_graph);
        found.map_err(|error| error.at(outside.lines(Location::caller()).next()))
    }

    fn seeds(&self) -> Result<Vec<Tensor>> {
        let Some(seeds) = &self.seeds else {
            let loss = &self.roots[0];
            ensure!(loss.numel() == 1, Autograd: "backward from {loss:?} needs its gradient: see Backward::seeded");
            return Ok(vec![loss.ones_like()?]);
        };
        let fits = self.roots.iter().map(Tensor::shape).eq(seeds.iter().map(Tensor::shape));
        ensure!(fits, "{seeds:?} cannot be the gradients of {:?}", self.roots);
        Ok(seeds.clone())
    }

    fn traverse(&self, inputs: Option<&[Tensor]>, inside: Context) -> Result<Vec<Tensor>> {
        let edges = |tensors: &[Tensor]| -> Result<Vec<Edge>> {
            let lacks = |tensor: &Tensor| error!(Autograd: "backward: {tensor:?} does not require a gradient");
            tensors.iter().map(|tensor| tensor.edge().ok_or_else(|| lacks(tensor))).collect()
        };
        let (roots, targets, seeds) = (edges(&self.roots)?, inputs.map(edges).transpose()?, self.seeds()?);
        let _inside = inside.install();
        let mut pass = Pass::plan(&roots, targets.as_deref(), self.retain_graph);
        for (root, seed) in roots.iter().zip(seeds) {
            pass.deliver(root, seed)?;
        }
        drop(roots);
        while let Some((_, task)) = pass.tasks.pop_last() {
            pass.visit(task)?;
        }
        let found = pass.targets.unwrap_or_default();
        (targets.iter().flatten().zip(inputs.unwrap_or_default()))
            .map(|(edge, input)| found[&(edge.node.number, edge.output)].clone().map_or_else(|| input.zeros_like(), Ok))
            .collect()
    }
}

impl Tensor {
    /// Adds the gradient of this one number to every leaf behind it, and frees the graph. See [`Backward`] for more.
    #[track_caller]
    pub fn backward(&self) -> Result<()> {
        Backward::new(self).accumulate()
    }
}

impl Pass {
    fn plan(roots: &[Edge], targets: Option<&[Edge]>, retain_graph: bool) -> Pass {
        let oldest = targets.map_or(0, |edges| edges.iter().map(|edge| edge.node.number).min().unwrap_or(u64::MAX));
        let mut tasks = BTreeMap::new();
        let mut unseen: Vec<(&Edge, usize)> = roots.iter().map(|root| (root, 0)).collect();
        while let Some((Edge { node, .. }, edges)) = unseen.pop() {
            if node.number >= oldest {
                let task = tasks.entry(node.number).or_insert_with(|| {
                    unseen.extend(node.inputs.iter().flatten().map(|edge| (edge, 1)));
                    let gradients = vec![None; node.outputs.len()];
                    Task { node: Arc::clone(node), gradients, awaited: 0, is_needed: targets.is_none() }
                });
                task.awaited += edges;
            }
        }
        let targets = targets.map(|edges| edges.iter().map(|edge| ((edge.node.number, edge.output), None)).collect());
        let mut pass = Pass { tasks, targets, retain_graph };
        if pass.targets.is_some() {
            for number in pass.tasks.keys().copied().collect::<Vec<_>>() {
                let is_needed = pass.tasks[&number].node.inputs.iter().flatten().any(|edge| pass.wants(edge));
                pass.tasks.entry(number).and_modify(|task| task.is_needed = is_needed);
            }
        }
        pass
    }

    fn wants(&self, edge: &Edge) -> bool {
        self.tasks.get(&edge.node.number).is_some_and(|task| task.is_needed)
            || self.targets.as_ref().is_some_and(|targets| targets.contains_key(&(edge.node.number, edge.output)))
    }

    fn deliver(&mut self, edge: &Edge, gradient: Tensor) -> Result<()> {
        if let Some(task) = self.tasks.get_mut(&edge.node.number) {
            let (gradient, slot) = (fitted(gradient, edge)?, &mut task.gradients[edge.output]);
            *slot = Some(match slot.take() {
                Some(sum) => added(sum, gradient)?,
                None => gradient,
            });
        }
        Ok(())
    }

    fn visit(&mut self, task: Task) -> Result<()> {
        let node = &task.node;
        let _running = Context { node: Some((node.name, node.link)), ..Context::current() }.install();
        self.run_node(node, task.gradients, task.is_needed).map_err(|error| error.within(node.name))?;
        for edge in node.inputs.iter().flatten() {
            let Some(next) = self.tasks.get_mut(&edge.node.number) else { continue };
            next.awaited -= 1;
            // A leaf takes its gradient at once, so that it is not kept beside an earlier one until the end.
            if next.awaited == 0
                && next.node.inputs.is_empty()
                && let Some(leaf) = self.tasks.remove(&edge.node.number)
            {
                self.visit(leaf)?;
            }
        }
        Ok(())
    }

    fn run_node(&mut self, node: &Arc<Node>, mut gradients: Gradients, is_needed: bool) -> Result<()> {
        let hooks = node.hooks.lock().clone();
        for (output, hook) in hooks {
            if let Some(replacement) = gradients[output].as_ref().map(&*hook).transpose()?.flatten() {
                gradients[output] = Some(fitted(replacement, &node.edge(output))?);
            }
        }
        for (output, gradient) in gradients.iter().enumerate() {
            if let Some(target) = self.targets.as_mut().and_then(|targets| targets.get_mut(&(node.number, output))) {
                target.clone_from(gradient);
            }
        }
        if !is_needed || gradients.iter().all(Option::is_none) {
            return Ok(());
        }
        match &node.work {
            Work::Accumulate(leaf) => leaf
                .lock()
                .upgrade()
                .zip(gradients.remove(0))
                .map_or(Ok(()), |(leaf, gradient)| accumulate(&Tensor(leaf), gradient)),
            Work::Formula(formula) => {
                let wanted: Vec<bool> =
                    node.inputs.iter().map(|edge| edge.iter().any(|edge| self.wants(edge))).collect();
                let saved = unpack(node, self.retain_graph)?;
                let found = formula(Request { gradients, saved, wanted: &wanted, outputs: &node.outputs })?;
                for ((edge, gradient), wanted) in node.inputs.iter().zip(found).zip(wanted) {
                    if let (Some(edge), Some(gradient), true) = (edge, gradient, wanted) {
                        self.deliver(edge, gradient)?;
                    }
                }
                Ok(())
            }
        }
    }
}

/// The saved tensors, each back in its place in the graph. Unless they are to be kept, the node lets go of them.
fn unpack(node: &Arc<Node>, keep: bool) -> Result<Vec<Tensor>> {
    let saved = node.saved.lock().clone().ok_or_else(
        || error!(Autograd: "an earlier backward pass freed its saved tensors; that one needs Backward::retain_graph"),
    )?;
    if !keep && !saved.is_empty() {
        *node.saved.lock() = None;
    }
    let restore = |(origin, saved): &(Origin, Saved)| {
        let tensor = saved.unpack()?;
        tensor.set_edge(match *origin {
            Origin::Input(input) => node.inputs[input].clone(),
            Origin::Output(output) => Some(node.edge(output)),
            Origin::Elsewhere => None,
        });
        Ok(tensor)
    };
    saved.iter().map(restore).collect()
}

/// A gradient with the shape and dtype of its tensor, which an op may have broadcast or promoted.
fn fitted(gradient: Tensor, edge: &Edge) -> Result<Tensor> {
    let (dtype, shape) = &edge.node.outputs[edge.output];
    if (gradient.dtype(), gradient.shape()) == (*dtype, shape) {
        Ok(gradient)
    } else {
        gradient.sum_to(shape)?.to_dtype(*dtype)
    }
}

fn may_overwrite(tensor: &Tensor) -> bool {
    !Context::current().grad && tensor.is_private() && tensor.layout().is_dense()
}

fn added(sum: Tensor, more: Tensor) -> Result<Tensor> {
    if may_overwrite(&sum) { sum.add_(more).map(|()| sum) } else { sum.add(more) }
}

fn accumulate(leaf: &Tensor, gradient: Tensor) -> Result<()> {
    let total = match leaf.grad() {
        Some(sum) if !Context::current().grad && !sum.requires_grad() => sum.add_(gradient).map(|()| sum)?,
        Some(sum) => sum.add(gradient)?,
        None if may_overwrite(&gradient) && gradient.is_whole() => gradient.detach()?,
        None => gradient.copy()?,
    };
    leaf.device().note_gradient(leaf, &total);
    leaf.replace_grad(Some(total));
    Ok(())
}
