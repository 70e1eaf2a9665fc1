//! Answers each line of JSON on standard input with one on standard output. `tests/engine/driver.py` is the other end.

mod layers;
mod optimizers;
mod wire;

use gradtape_engine::raw::{self, Value};
use gradtape_engine::{Backward, DType, Device, Result, Tensor, autocast};
use serde_json::{Value as Json, json};
use std::io;
use wire::{Arguments, Reader, encode, invalid};

fn schemas() -> Json {
    let schema = |op: &raw::Op| {
        let parameters = op.parameters.iter().map(|parameter| {
            let default = parameter.default.as_ref().and_then(|value| encode(value).ok());
            json!([parameter.name, parameter.is_keyword, default.as_slice()])
        });
        (op.name().to_owned(), parameters.collect::<Json>())
    };
    raw::ops().map(schema).collect()
}

/// Returns the results. A layer adds its parameters to `leaves`.
fn run(name: &str, arguments: &Arguments, device: &Device, leaves: &mut Vec<Tensor>) -> Result<Value> {
    if let Some(recorded) = name.strip_prefix("lower ") {
        return raw::Lowered::new(recorded, arguments.0.clone()).map(|_| Value::None);
    }
    if let Some(recorded) = name.strip_prefix("replay ") {
        return raw::Lowered::new(recorded, arguments.0.clone())?.run(device).map(Value::from);
    }
    match raw::op(name) {
        Some(op) => Ok(op.run(device, op.bind(arguments.0.clone())?)?.0),
        None if name == "optimize" => optimizers::run(arguments, device),
        None => layers::run(name, arguments, device, leaves),
    }
}

/// A pass from those of `outputs` that have both a seed and a gradient. With none, all gradients are zero.
fn gradients(outputs: &[Value], seeds: &[Value], inputs: &[Tensor], mode: fn(Backward) -> Backward) -> Result<Value> {
    let pairs = outputs.iter().zip(seeds).filter_map(|(output, seed)| output.as_tensor().zip(seed.as_tensor()));
    let (outputs, seeds): (Vec<_>, Vec<_>) =
        pairs.filter(|(output, _)| output.requires_grad()).map(|(output, seed)| (output.clone(), seed.clone())).unzip();
    let found = match outputs.is_empty() {
        true => inputs.iter().map(Tensor::zeros_like).collect(),
        false => mode(Backward::seeded(&outputs, &seeds)).gradients(inputs),
    };
    found.map(Value::from)
}

/// Adds each stage to the answer as it succeeds.
fn call(request: &Json, device: &Device, answer: &mut Json) -> Result<()> {
    let name = request["call"].as_str().ok_or_else(|| invalid("the request names no call"))?;
    if let Some(seed) = request["seed"].as_u64() {
        device.seed(seed);
    }
    let mut reader = Reader::new(device);
    let arguments = reader.arguments(&request["arguments"])?;
    let lower = request["autocast"].as_str().and_then(raw::dtype).unwrap_or(DType::F32);
    let results = autocast(lower, || run(name, &arguments, device, &mut reader.leaves))?;
    let written = reader.written.iter().map(Value::from);
    answer["values"] = encode(&Value::List(results.items().iter().cloned().chain(written).collect()))?;
    if request["seeds"].is_null() {
        return Ok(());
    }
    let leaves = reader.leaves.clone();
    let (seeds, second_seeds) = (reader.value(&request["seeds"])?, reader.value(&request["second_seeds"])?);
    answer["gradients"] = encode(&gradients(results.items(), seeds.items(), &leaves, Backward::retain_graph)?)?;
    let first = gradients(results.items(), seeds.items(), &leaves, Backward::create_graph)?;
    answer["graphed gradients"] = encode(&first)?;
    let second = gradients(first.items(), second_seeds.items(), &reader.leaves, Backward::retain_graph)?;
    answer["second gradients"] = encode(&second)?;
    Ok(())
}

fn main() -> io::Result<()> {
    let device = Device::cpu();
    raw::follow_torch(&device, &std::env::args().nth(1).unwrap_or_default());
    println!("{}", schemas());
    println!("{}", raw::replayed_ops().map(raw::Op::name).collect::<Json>());
    for line in io::stdin().lines() {
        let mut answer = json!({});
        if let Err(error) = call(&serde_json::from_str(&line?)?, &device, &mut answer) {
            answer["error"] = error.to_string().into();
        }
        answer["leaked"] = device.memory().allocated.into();
        println!("{answer}");
    }
    Ok(())
}
