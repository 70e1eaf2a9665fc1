//! A recorded op's arguments, as the engine takes them.

use crate::Node;
use gradtape_engine::Tensor;
use gradtape_engine::raw::{self, Lowered, Value};
use gradtape_kernels::DType;
use gradtape_ops::Product;
use gradtape_recorder::format::{Access, Argument};

/// From a recorded dtype to the one to compute in.
type Widen<'a> = &'a dyn Fn(DType) -> DType;

fn value_of(argument: &Argument, inputs: &[Value], widen: Widen) -> Result<Value, String> {
    let unknown = |what: &str| Err(format!("the engine has no {what}"));
    let list =
        |items: &[Argument]| items.iter().map(|item| value_of(item, inputs, widen)).collect::<Result<Vec<_>, _>>();
    Ok(match *argument {
        Argument::None | Argument::Generator => Value::None,
        Argument::Bool(flag) => Value::Bool(flag),
        Argument::Int(number) => Value::Int(number),
        Argument::Float(number) => Value::Float(number),
        Argument::Text(text) | Argument::Device(text) => Value::Text(text.to_owned()),
        Argument::Constant(name) => match raw::dtype(name) {
            Some(dtype) => Value::DType(widen(dtype)),
            None if name == "strided" || name.ends_with("_format") || name.starts_with("channels_last") => Value::None,
            None => return unknown(name),
        },
        Argument::Tensor(input) => inputs[input].clone(),
        Argument::List(ref items) => Value::List(list(items)?),
        Argument::Sparse(layout, ref described) => Value::List([vec![layout.into()], list(described)?].concat()),
        Argument::Complex(re, im) => Value::Complex(re, im),
        Argument::Opaque(kind) => return unknown(&format!("argument of the kind {kind}")),
    })
}

/// The parameters that only say where results go, as `out` does.
pub(super) fn out_arguments<'n>(node: &'n Node) -> Vec<&'n str> {
    if node.traits().in_place || node.inputs.iter().all(|input| input.access != Access::Overwrite) {
        return Vec::new();
    }
    let is_out = |argument: &Argument| {
        let first = if let Argument::List(items) = argument { items.first() } else { Some(argument) };
        first.and_then(Argument::as_input).is_some_and(|input| node.inputs[input].access == Access::Overwrite)
    };
    node.named_arguments().into_iter().filter(|(_, argument)| is_out(argument)).map(|(name, _)| name).collect()
}

/// `inputs` has a value for each of the op's inputs. `kept` is the mask of a dropout inside it.
pub(super) fn lower(node: &Node, inputs: &[Value], kept: Option<Tensor>, widen: Widen) -> Result<Lowered, String> {
    let (outs, mut named) = (out_arguments(node), Vec::from_iter(kept.map(|mask| ("kept", mask.into()))));
    for (name, argument) in node.named_arguments().iter().filter(|(name, _)| !outs.contains(name)) {
        named.push((*name, value_of(argument, inputs, widen)?));
    }
    // CUDA may give all of the gradients, whichever were asked for.
    for (_, mask) in
        named.iter_mut().filter(|(name, it)| *name == "output_mask" && it.items().len() == node.outputs.len())
    {
        *mask = Value::List(vec![Value::Bool(true); node.outputs.len()]);
    }
    // A factory that is not told a dtype takes the program's default, which only its output shows.
    let is_factory = node.inputs.is_empty() && node.def().parameters.iter().any(|name| name == "dtype");
    if let Some(output) = node.outputs.first().filter(|_| is_factory)
        && !matches!(node.argument("dtype"), Some(Argument::Constant(_)))
    {
        named.push(("dtype", widen(output.tensor.layout.dtype).into()));
    }
    Lowered::new(node.def().meaning(), named).map_err(|error| raw::message(&error).to_owned())
}

/// Why the engine cannot run an op, whatever its values.
pub(super) fn lack(node: &Node) -> Option<String> {
    let outputs = node.outputs.iter().filter(|output| output.stats.is_some()).map(|output| &output.tensor);
    for tensor in node.inputs.iter().map(|input| &input.tensor).chain(outputs) {
        let dtype = tensor.layout.dtype;
        // Flash attention passes its generator's state to its derivative, which has the mask here.
        let is_seed = dtype == DType::U64 && node.traits().product == Some(Product::Attention);
        if !raw::computes_with(dtype) && !is_seed {
            return Some(format!("the engine does not compute with {dtype}"));
        } else if dtype.is_float8() && node.error.is_some() {
            // PyTorch has few kernels for these, and those take few shapes. The engine would take the call.
            return Some(format!("the engine does not know which calls with {dtype} PyTorch refuses"));
        }
    }
    let layouts = node.inputs.iter().map(|input| Value::Unsaved(Box::new(input.tensor.layout.clone())));
    lower(node, &layouts.collect::<Vec<_>>(), None, &|dtype| dtype).err()
}
