//! Turning an op's call into a node, by the rules in its definition.

use super::op::{Args, Derivative, Rule};
use super::value::Value;
use crate::autograd::node::{Edge, Gradients, Node, Origin, Request, Work};
use crate::autograd::saved::Saved;
use crate::context::{Context, Link};
use crate::error::{ensure, error};
use crate::{Backward, Result, Tensor, launch, no_grad, with_grad};
use smallvec::SmallVec;
use std::ops::Deref;

impl Deref for Derivative<'_> {
    type Target = Args;

    fn deref(&self) -> &Args {
        self.args
    }
}

impl Derivative<'_> {
    pub fn result(&self, number: usize) -> Result<&Tensor> {
        self.results.get(number).and_then(Option::as_ref).ok_or_else(|| error!("result {number} was not saved"))
    }

    /// For each of the rule's inputs, whether its gradient is of any use.
    pub fn wanted(&self) -> Vec<bool> {
        self.rule.inputs.iter().map(|&input| self.wanted[input]).collect()
    }

    /// Whether this gradient will be differentiated in turn.
    pub fn builds_graph(&self) -> bool {
        Context::current().grad
    }

    /// The gradients of the rule's inputs, found by running `form`, which is the op written in differentiable ops.
    pub fn through(&self, form: impl FnOnce(&Args) -> Result<Tensor>) -> Result<Value> {
        let (mut args, mut inputs, builds_graph) = (self.args.clone(), Vec::new(), self.builds_graph());
        for &input in self.rule.inputs.iter().filter(|&&input| self.wanted[input]) {
            // A node of its own keeps out the paths by which one input depends on another.
            let saved = args.tensor(args.op.parameters[input].name)?;
            inputs.push(if builds_graph { saved.alias()? } else { saved.requiring_grad()? });
            args.values[input] = inputs[inputs.len() - 1].clone().into();
        }
        let result = with_grad(true, || form(&args))?;
        let backward = Backward::seeded(&[result], std::slice::from_ref(self.grad));
        let mut found = if builds_graph { backward.create_graph() } else { backward }.gradients(&inputs)?.into_iter();
        Ok(self.wanted().into_iter().map(|wanted| wanted.then(|| found.next())).collect::<Vec<_>>().into())
    }
}

/// A node whose op is about to run.
pub struct Pending {
    /// For each tensor among the arguments, in order.
    inputs: SmallVec<[Option<Edge>; 2]>,
    /// The arguments that the op overwrites and a rule needs, each with a copy of what it held.
    earlier: Vec<(Tensor, Tensor)>,
}

/// The parameter of each tensor among the arguments, in order.
fn parameters_of(args: &Args) -> impl Iterator<Item = usize> + Clone {
    args.values.iter().enumerate().flat_map(|(at, value)| value.tensors().map(move |_| at))
}

impl Pending {
    /// `None` if no gradient can flow through this call.
    #[track_caller]
    pub fn before(args: &Args, context: &Context) -> Result<Option<Pending>> {
        if !context.grad || args.op.differentiable_results == 0 {
            return Ok(None);
        }
        let inputs = args.accesses().map(|(tensor, _)| tensor.edge()).collect();
        let mut pending = Pending { inputs, earlier: Vec::new() };
        let target = args.values[0].as_tensor().filter(|_| args.op.is_in_place);
        if pending.inputs.iter().all(Option::is_none) && !target.is_some_and(Tensor::base_requires_grad) {
            return Ok(None);
        }
        if let Some(target) = target {
            target.check_writable().map_err(|error| args.device.blame(error.within(args)))?;
            let needed = Vec::from_iter(pending.rules(args).flat_map(|rule| &rule.needs_inputs));
            for tensor in needed.into_iter().filter_map(|&at| args.values[at].as_tensor()) {
                if (tensor.is(target) || launch::overlaps(tensor, target)) && pending.copy_of(tensor).is_none() {
                    pending.earlier.push((tensor.clone(), no_grad_copy(tensor)?));
                }
            }
        }
        Ok(Some(pending))
    }

    fn copy_of(&self, tensor: &Tensor) -> Option<&Tensor> {
        self.earlier.iter().find(|(overwritten, _)| overwritten.is(tensor)).map(|(_, copy)| copy)
    }

    /// The rules for those inputs that need gradients.
    fn rules<'a>(&'a self, args: &'a Args) -> impl Iterator<Item = &'static Rule> + Clone + 'a {
        let needy = parameters_of(args).zip(&self.inputs).filter(|(_, edge)| edge.is_some());
        args.op.rules.iter().filter(move |rule| needy.clone().any(|(parameter, _)| rule.inputs.contains(&parameter)))
    }

    /// Gives the results their history.
    pub fn attach(self, mut args: Args, result: &Value, link: Option<Link>) {
        let op = args.op;
        let outputs = || result.tensors().take(op.differentiable_results);
        if !outputs().any(|output| output.dtype().is_float()) {
            return;
        }
        let (mut saved, mut places) = (Vec::new(), Vec::new());
        for (input, (parameter, (tensor, _))) in parameters_of(&args).zip(args.accesses()).enumerate() {
            if self.rules(&args).any(|rule| rule.needs_inputs.contains(&parameter)) {
                saved.push((Origin::Input(input), Saved::new(self.copy_of(tensor).unwrap_or(tensor))));
                places.push(Origin::Input(input));
            }
        }
        for (number, tensor) in result.tensors().enumerate() {
            if self.rules(&args).any(|rule| rule.needs_results.contains(&number)) {
                let is_output = number < op.differentiable_results;
                saved.push((if is_output { Origin::Output(number) } else { Origin::Elsewhere }, Saved::new(tensor)));
                places.push(Origin::Output(number));
            }
        }
        for value in args.values.iter_mut().flat_map(Value::items_mut) {
            if let Value::Tensor(tensor) = value {
                *value = Value::Unsaved(Box::new(tensor.layout().clone()));
            }
        }
        let work = Work::Formula(Box::new(move |request| differentiate(&args, &places, request)));
        let node = Node::new(op.node_name, link, self.inputs, outputs(), saved, work);
        for (number, output) in outputs().enumerate().filter(|(_, output)| output.dtype().is_float()) {
            match op.is_in_place {
                true => output.rewrite_history(node.edge(number), link),
                false => output.set_edge(Some(node.edge(number))),
            }
        }
    }
}

#[track_caller]
fn no_grad_copy(tensor: &Tensor) -> Result<Tensor> {
    let _here = Context::inside_call(None).install();
    no_grad(|| tensor.copy())
}

/// `places` says which input or result each saved tensor is.
fn differentiate(unsaved: &Args, places: &[Origin], request: Request) -> Result<Gradients> {
    let (mut args, mut results) = (unsaved.clone(), Vec::new());
    // Each input, as its parameter and its place in that parameter's list.
    let inputs: SmallVec<[(usize, usize); 4]> = (unsaved.values.iter().enumerate())
        .flat_map(|(parameter, value)| {
            let items = value.items().iter().enumerate();
            items.filter(|(_, item)| matches!(item, Value::Unsaved(_))).map(move |(item, _)| (parameter, item))
        })
        .collect();
    for (place, tensor) in places.iter().zip(request.saved) {
        if let Origin::Input(input) = *place {
            args.values[inputs[input].0].items_mut()[inputs[input].1] = tensor.into();
        } else if let Origin::Output(number) = *place {
            results.resize(number, None);
            results.push(Some(tensor));
        }
    }
    let mut wanted: SmallVec<[bool; 16]> = smallvec::smallvec![false; args.values.len()];
    for (&(parameter, _), &is_wanted) in inputs.iter().zip(request.wanted) {
        wanted[parameter] |= is_wanted;
        let has_rule = args.op.rules.iter().any(|rule| rule.inputs.contains(&parameter));
        let name = args.op.parameters[parameter].name;
        ensure!(has_rule || !is_wanted, Autograd: "{} has no derivative for {name}", args.op.name());
    }
    let grads = (request.gradients.into_iter().zip(request.outputs))
        .map(|(grad, (dtype, shape))| grad.map_or_else(|| Tensor::zeros(shape, *dtype, &args.device), Ok))
        .collect::<Result<Vec<_>>>()?;

    let mut found: Gradients = vec![None; inputs.len()];
    for rule in args.op.rules.iter().filter(|rule| rule.inputs.iter().any(|&input| wanted[input])) {
        let derivative =
            Derivative { args: &args, grad: &grads[0], grads: &grads, results: &results, rule, wanted: &wanted };
        let value = (rule.formula)(&derivative)?;
        for (slot, (parameter, item)) in found.iter_mut().zip(&inputs) {
            if let Some(nth) = rule.inputs.iter().position(|input| input == parameter) {
                let own = if rule.inputs.len() == 1 { Some(&value) } else { value.items().get(nth) };
                *slot = own.and_then(|own| own.items().get(*item)?.as_tensor().cloned());
            }
        }
    }
    Ok(found)
}
