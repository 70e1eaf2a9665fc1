//! From a call as a trace has it to calls of the engine's ops.
//!
//! ATen has many names for one computation. An overload that the engine lacks runs as any op of the same family that
//! takes its arguments, and a `_foreach_` op runs as the plain one for each tensor of its lists.

use crate::dispatch::{Op, Value};
use crate::error::{ensure, error};
use crate::{Device, Result, Tensor, raw};
use rustc_hash::FxHashMap;
use std::sync::LazyLock;

/// Keywords of ATen that say where or how a result lies, and nothing about its values.
const PLACEMENT_KEYWORDS: [&str; 6] = ["layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"];

type Named<'a> = Vec<(&'a str, Value)>;

/// `add_` of `aten.add_.Tensor`.
fn family_of(name: &str) -> Option<&str> {
    Some(name.strip_prefix("aten.")?.split_once('.')?.0)
}

/// The ops that make complex tensors, and those that take the place of the real ones in a call with complex numbers.
pub fn complex_ops() -> impl Iterator<Item = &'static Op> {
    static ALL: LazyLock<Vec<Op>> = LazyLock::new(|| crate::ops::replayed::complex::ops(raw::ops()));
    ALL.iter()
}

/// The ops of a family, which may be the twins that work in place.
fn overloads(family: &str) -> Vec<&'static Op> {
    static FAMILIES: LazyLock<FxHashMap<&str, Vec<&Op>>> = LazyLock::new(|| {
        let mut families = FxHashMap::<_, Vec<_>>::default();
        for op in raw::ops().chain(crate::ops::replayed::unlisted()).chain(complex_ops()) {
            families.entry(family_of(op.name()).unwrap_or_default()).or_default().push(op);
        }
        families
    });
    let twins = || {
        let plain = family.strip_suffix('_').and_then(|plain| FAMILIES.get(plain)).into_iter().flatten();
        plain.filter(|op| op.can_work_in_place()).map(|op| op.in_place()).collect()
    };
    FAMILIES.get(family).cloned().unwrap_or_else(twins)
}

/// The ops that may do a recorded one's work, and whether it takes a call for each tensor of its lists.
fn candidates(name: &str) -> (Vec<&'static Op>, bool) {
    if let Some((family, _)) = name.strip_prefix("fsdp.").and_then(|rest| rest.split_once('.')) {
        return (overloads(&format!("fsdp_{family}")), false);
    }
    let family = family_of(name).unwrap_or_default();
    match family.strip_prefix("_foreach_") {
        Some("norm") => (overloads("linalg_vector_norm"), true),
        Some("powsum") => (overloads("linalg__powsum"), true),
        Some(plain) => (overloads(plain), true),
        None if family == "_pin_memory" => (overloads("clone"), false),
        None => (overloads(family), false),
    }
}

/// A value as [`Op::only_with`] names it.
fn word_for(value: &Value) -> String {
    match value {
        Value::Text(text) => text.clone(),
        Value::None => "None".to_owned(),
        Value::Tensor(_) | Value::Unsaved(_) => "strided".to_owned(),
        Value::List(items) if items.is_empty() => "[]".to_owned(),
        Value::List(items) => value.sparse_layout().map_or_else(|| word_for(&items[0]), str::to_owned),
        other => other.as_number().map(|number| number.to_string()).unwrap_or_default(),
    }
}

impl Op {
    /// Puts named arguments in order, and fills in defaults.
    pub fn bind(&self, named: Named) -> Result<Vec<Value>> {
        let mut values: Vec<_> = self.parameters.iter().map(|parameter| parameter.default.clone()).collect();
        for (name, value) in named {
            match self.position(name) {
                Some(at) => values[at] = Some(value),
                None if PLACEMENT_KEYWORDS.contains(&name) => {}
                None => return Err(error!("the engine's {} takes no {name}", self.name())),
            }
        }
        let mut bound = Vec::with_capacity(values.len());
        for (value, parameter) in values.into_iter().zip(&self.parameters) {
            let value = value.ok_or_else(|| error!("{} lacks its argument {}", self.name(), parameter.name))?;
            let is_taken = match parameter.choices {
                Some(choices) => choices.split(' ').any(|choice| choice == word_for(&value)),
                None => value.items().iter().chain([&value]).all(|item| item.sparse_layout().is_none()),
            };
            ensure!(is_taken, "the engine has no {} with {}={}", self.name(), parameter.name, word_for(&value));
            if let Some((others, is_taken)) = parameter.limit {
                ensure!(is_taken(&value), "the engine has no {} with {} {others}", self.name(), parameter.name);
            }
            bound.push(value);
        }
        Ok(bound)
    }
}

/// The calls that do what a recorded one did.
pub struct Lowered(Vec<(&'static Op, Vec<Value>)>);

impl Lowered {
    /// Whether there are any arguments with which the engine has this op.
    pub fn is_possible(name: &str) -> bool {
        !candidates(name).0.is_empty()
    }

    /// An error says what the engine lacks. To ask only that, tensors may be given as [`Value::Unsaved`].
    pub fn new(name: &str, named: Named) -> Result<Lowered> {
        let (mut ops, is_foreach) = candidates(name);
        ops.sort_by_key(|op| op.name() != name);
        ensure!(!ops.is_empty(), "the engine has no {name}");
        let calls = if is_foreach { lanes(&named)? } else { vec![named] };
        calls.iter().map(|call| first_to_take(name, &ops, call, is_foreach)).collect::<Result<_>>().map(Lowered)
    }

    /// The tensors that the calls return, in order.
    pub fn run(self, device: &Device) -> Result<Vec<Tensor>> {
        let mut results = Vec::new();
        for (op, values) in self.0 {
            results.extend(op.call(Some(device), values)?.tensors().cloned());
        }
        Ok(results)
    }
}

/// The first of the ops that takes a call, with its arguments. A `_foreach_` op names some otherwise, and those go by
/// position.
fn first_to_take(name: &str, ops: &[&'static Op], call: &Named, is_foreach: bool) -> Result<(&'static Op, Vec<Value>)> {
    let (is_complex, mut first_refusal) = (call.iter().any(|(_, value)| value.is_complex()), None);
    for &op in ops.iter().filter(|op| op.is_complex == is_complex) {
        let renamed = call.iter().enumerate().map(|(at, &(given, ref value))| {
            let by_position = op.parameters.get(at).filter(|_| is_foreach && op.position(given).is_none());
            (by_position.map_or(given, |parameter| parameter.name), value.clone())
        });
        match op.bind(renamed.collect()) {
            Ok(values) => return Ok((op, values)),
            Err(refusal) if op.name() == name => _ = first_refusal.get_or_insert(refusal),
            Err(_) => {}
        }
    }
    let kind = if is_complex { " for complex numbers" } else { "" };
    Err(first_refusal.unwrap_or_else(|| error!("the engine has no {name}{kind}")))
}

/// The arguments of a `_foreach_` op for each call of the plain one.
fn lanes<'a>(named: &Named<'a>) -> Result<Vec<Named<'a>>> {
    let lengths = named.iter().filter(|(_, value)| matches!(value, Value::List(_))).map(|(_, list)| list.items().len());
    let count = lengths.clone().max().unwrap_or(0);
    ensure!(lengths.min() == Some(count), "the lists must have one length");
    let argument = |lane: usize, &(name, ref value): &(&'a str, Value)| match value {
        Value::List(items) => Ok((name, items[lane].clone())),
        Value::Tensor(numbers) if name == "scalars" => Ok((name, numbers.select(0, lane as i64)?.into())),
        shared => Ok((name, shared.clone())),
    };
    (0..count).map(|lane| named.iter().map(|given| argument(lane, given)).collect()).collect()
}
