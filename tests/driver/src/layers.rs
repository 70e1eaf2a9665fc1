//! Layers, and the methods that are made of several ops, through the public API.

use crate::wire::{Arguments, invalid};
use gradtape_engine::nn::*;
use gradtape_engine::raw::Value;
use gradtape_engine::{Device, Reduction, Result, Tensor, Window, load_tensors, save_tensors};

fn window(given: &Arguments) -> Window {
    let window = Window::new(given.int("height", 1), given.int("width", 1));
    window.stride(given.int("stride", 1)).padding(given.int("padding", 0)).dilation(given.int("dilation", 1))
}

fn mask<'a>(given: &'a Arguments) -> Mask<'a> {
    match (given.optional("allowed"), given.optional("bias")) {
        (Some(allowed), _) => Mask::Allowed(allowed),
        (_, Some(bias)) => Mask::Bias(bias),
        _ if given.flag("causal") => Mask::Causal,
        _ => Mask::None,
    }
}

fn method(name: &str, given: &Arguments) -> Result<Tensor> {
    let (x, other, bias) = (given.tensor("x")?, given.tensor("other"), given.optional("bias"));
    let reduction = match given.text("reduction") {
        "none" => Reduction::None,
        "sum" => Reduction::Sum,
        _ => Reduction::Mean,
    };
    match name {
        "matmul" => x.matmul(other?),
        "linear" => x.linear(other?, bias),
        "cross_entropy" => x.cross_entropy(other?, reduction),
        "l1_loss" => x.l1_loss(other?, reduction),
        "kl_div" => x.kl_div(other?, reduction),
        "conv_transpose2d" => x.conv_transpose2d(other?, bias, window(given), given.int("groups", 1)),
        "max_pool2d" => x.max_pool2d(window(given)),
        "avg_pool2d" => x.avg_pool2d(window(given)),
        "attend" => attend(x, other?, given.tensor("value")?, mask(given), 0.0),
        _ => Err(invalid(format!("the driver knows no {name}"))),
    }
}

/// Makes a layer in `module`, and calls it with the weights of the file `load`.
fn layer(name: &str, given: &Arguments, module: &Module) -> Result<Value> {
    fn loaded<T>(layer: Result<T>, module: &Module, given: &Arguments) -> Result<T> {
        let (layer, unused) = (layer?, module.load(given.text("load"))?);
        if unused.is_empty() { Ok(layer) } else { Err(invalid(format!("the layer lacks {unused:?}"))) }
    }
    let (x, own) = (given.tensor("x")?, module.clone());
    let (inputs, outputs, layers) = (given.int("inputs", 0), given.int("outputs", 0), given.int("layers", 1) as usize);
    let output = match name {
        "Linear" => loaded(Linear::new(own, inputs, outputs), module, given)?.forward(x),
        "Embedding" => loaded(Embedding::new(own, inputs, outputs), module, given)?.forward(x),
        "Conv2d" => {
            loaded(Conv2d::grouped(own, inputs, outputs, window(given), given.int("groups", 1)), module, given)?
                .forward(x)
        }
        "LayerNorm" => loaded(LayerNorm::new(own, inputs), module, given)?.forward(x),
        "RmsNorm" => loaded(RmsNorm::new(own, inputs), module, given)?.forward(x),
        "BatchNorm" => loaded(BatchNorm::new(own, inputs), module, given)?.forward(x),
        "Attention" => {
            let attention = loaded(Attention::new(own, inputs, given.int("heads", 1)), module, given)?;
            match given.optional("memory") {
                Some(memory) => attention.across(x, memory, mask(given)),
                None => attention.forward(x, mask(given)),
            }
        }
        "GraphConv" => {
            let graph = Graph::normalized(given.tensor("sources")?, given.tensor("targets")?, x.size(0)?)?;
            loaded(GraphConv::new(own, inputs, outputs), module, given)?.forward(x, &graph)
        }
        "Lstm" => {
            let start = given.optional("hidden").zip(given.optional("cell")).map(|(h, c)| [h.clone(), c.clone()]);
            let lstm = loaded(Lstm::new(own, inputs, outputs, layers), module, given)?;
            let (outputs, [hidden, cell]) = lstm.forward(x, start.as_ref())?;
            return Ok([outputs, hidden, cell].into());
        }
        "Gru" => {
            let gru = loaded(Gru::new(own, inputs, outputs, layers), module, given)?;
            let (outputs, hidden) = gru.forward(x, given.optional("hidden"))?;
            return Ok([outputs, hidden].into());
        }
        _ => Err(invalid(format!("the driver knows no {name}"))),
    };
    output.map(Value::from)
}

/// A layer's parameters join `leaves` in the order of their names, and its tensors end in the file `save`.
pub fn run(name: &str, given: &Arguments, device: &Device, leaves: &mut Vec<Tensor>) -> Result<Value> {
    if name == "copy_file" {
        let tensors: Vec<_> = load_tensors(given.text("load"), device)?.into_iter().collect();
        return save_tensors(&tensors, given.text("save")).map(Value::from);
    }
    let Value::DType(dtype) = *given.value("dtype") else { return method(name, given).map(Value::from) };
    let module = Module::root(device).with_dtype(dtype);
    module.set_training(given.flag("training"));
    let results = layer(name, given, &module)?;
    module.save(given.text("save"))?;
    let mut tensors = module.named_tensors();
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    leaves.extend(tensors.into_iter().map(|(_, tensor)| tensor).filter(Tensor::requires_grad));
    Ok(results)
}
