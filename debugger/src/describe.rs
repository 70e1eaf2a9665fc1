//! Ops and tensors with every id resolved, as they go to JSON and to Python.

use crate::Node;
use crate::words::number;
use gradtape_kernels::{Layout, Stats};
use gradtape_recorder::format::{Access, Argument, Effect, Label, NameId, Role, Tensor};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::same_elements;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const MOST_IN_LIST: usize = 12;

/// [`Stats`], with the digest as hexadecimal text, which JSON readers do not round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StatsFacts {
    pub nan: u64,
    pub pos_inf: u64,
    pub neg_inf: u64,
    pub zeros: u64,
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    pub rms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
}

impl StatsFacts {
    pub(crate) fn new(stats: &Stats, has_digest: bool) -> StatsFacts {
        let Stats { nan, pos_inf, neg_inf, zeros, min, max, mean, rms, digest } = *stats;
        StatsFacts {
            nan,
            pos_inf,
            neg_inf,
            zeros,
            min,
            max,
            mean,
            rms,
            digest: has_digest.then(|| format!("{digest:016x}")),
        }
    }

    pub fn to_stats(&self) -> Stats {
        let StatsFacts { nan, pos_inf, neg_inf, zeros, min, max, mean, rms, .. } = *self;
        let digest = self.digest.as_ref().and_then(|text| u64::from_str_radix(text, 16).ok()).unwrap_or(0);
        Stats { nan, pos_inf, neg_inf, zeros, min, max, mean, rms, digest }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TensorFacts {
    /// The op's parameter that took it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub argument: Option<String>,
    /// What it is to the model, as in `parameter fc.weight`.
    pub label: Option<String>,
    pub dtype: &'static str,
    pub shape: Vec<u64>,
    pub stats: Option<StatsFacts>,
}

pub(crate) fn label_text(label: &Label) -> String {
    match (label.role, label.name.as_str()) {
        (Role::Parameter, "") => "a parameter".to_owned(),
        (Role::Gradient, "") => "a parameter's gradient".to_owned(),
        (Role::Parameter, name) => format!("parameter {name}"),
        (Role::Buffer, name) => format!("buffer {name}"),
        (Role::Gradient, name) => format!("the gradient of {name}"),
        (Role::OptimizerState, name) => format!("the optimizer's {name}"),
        (Role::Other, name) => name.to_owned(),
    }
}

fn name_inputs<'n>(argument: &Argument, name: &'n str, names: &mut [Option<&'n str>]) {
    if let Argument::List(items) | Argument::Sparse(_, items) = argument {
        items.iter().for_each(|item| name_inputs(item, name, names));
    } else if let Some(slot) = argument.as_input().and_then(|input| names.get_mut(input)) {
        *slot = Some(name);
    }
}

/// `None` for what holds only tensors.
fn argument_text(argument: &Argument) -> Option<String> {
    Some(match argument {
        Argument::Tensor(_) | Argument::Sparse(..) => return None,
        Argument::None => "None".to_owned(),
        Argument::Bool(value) => value.to_string(),
        Argument::Int(value) => value.to_string(),
        Argument::Float(value) => format!("{value:?}"),
        Argument::Complex(real, imaginary) => format!("{} + {}i", number(*real), number(*imaginary)),
        Argument::Text(text) => format!("{text:?}"),
        Argument::Constant(name) | Argument::Device(name) | Argument::Opaque(name) => (*name).to_owned(),
        Argument::Generator => "a generator".to_owned(),
        Argument::List(items) if !items.is_empty() && items.iter().all(|it| it.as_input().is_some()) => return None,
        Argument::List(items) => {
            let shown = items.iter().take(MOST_IN_LIST).map(|it| argument_text(it).unwrap_or("tensor".to_owned()));
            let more = (items.len() > MOST_IN_LIST).then(|| "...".to_owned());
            format!("[{}]", Vec::from_iter(shown.chain(more)).join(", "))
        }
    })
}

impl Node<'_> {
    /// Those that are no tensors, by name.
    pub(crate) fn plain_arguments(&self) -> Vec<(String, String)> {
        let named = self.named_arguments().into_iter();
        named.filter_map(|(name, value)| Some((name.to_owned(), argument_text(&value)?))).collect()
    }

    /// An input's statistics: its own if it has any, or else its last writer's, if that wrote just these elements.
    pub(crate) fn input_stats(&self, index: usize) -> Option<Stats> {
        let input = self.inputs.get(index)?;
        input.stats.or_else(|| {
            let (writer, output) = self.writers_of(&input.tensor).next()?;
            let output = &writer.outputs[output];
            output.stats.filter(|_| same_elements(&output.tensor.layout, &input.tensor.layout))
        })
    }

    /// Those of the input, or else of the whole result that it is a view of.
    pub(crate) fn stats_around_input(&self, index: usize) -> Option<Stats> {
        let input = self.inputs.get(index)?;
        input.stats.or_else(|| self.writers_of(&input.tensor).next().and_then(|(it, at)| it.outputs[at].stats))
    }

    /// The parameter that took each input.
    pub(crate) fn input_names(&self) -> Vec<Option<&str>> {
        let mut names = vec![None; self.inputs.len()];
        for (name, argument) in self.named_arguments() {
            name_inputs(&argument, name, &mut names);
        }
        names
    }

    /// This reads all the arguments, so a loop over the inputs should use `input_names`.
    pub(crate) fn parameter_of(&self, input: usize) -> Option<String> {
        self.input_names().get(input).copied().flatten().map(str::to_owned)
    }

    fn tensor_facts(&self, tensor: &Tensor, argument: Option<String>, stats: Option<StatsFacts>) -> TensorFacts {
        let Layout { dtype, shape, .. } = &tensor.layout;
        TensorFacts {
            argument,
            label: self.label(tensor).map(label_text),
            dtype: dtype.name(),
            shape: shape.to_vec(),
            stats,
        }
    }

    fn named_input_facts(&self, index: usize, argument: Option<String>) -> TensorFacts {
        let stats = self.input_stats(index).map(|stats| StatsFacts::new(&stats, false));
        self.tensor_facts(&self.inputs[index].tensor, argument, stats)
    }

    pub(crate) fn input_facts(&self, index: usize) -> TensorFacts {
        self.named_input_facts(index, self.parameter_of(index))
    }

    pub(crate) fn all_input_facts(&self) -> impl Iterator<Item = TensorFacts> {
        let names = self.input_names().into_iter().enumerate();
        names.map(move |(index, name)| self.named_input_facts(index, name.map(str::to_owned)))
    }

    pub(crate) fn output_facts(&self, index: usize) -> TensorFacts {
        let output = &self.outputs[index];
        let has_digest =
            self.id >= self.rank.end_event() || self.rank.report.as_ref().is_none_or(|it| it.digits.is_none());
        self.tensor_facts(&output.tensor, None, output.stats.map(|stats| StatsFacts::new(&stats, has_digest)))
    }

    /// One that is not finite, or else the first.
    pub fn main_output(&self) -> Option<TensorFacts> {
        let bad = self.outputs.iter().position(|output| output.is_non_finite());
        (!self.outputs.is_empty()).then(|| self.output_facts(bad.unwrap_or(0)))
    }

    /// The op in full, for a reader in another language.
    pub fn to_json(&self) -> Value {
        let mut op = json!(self.place());
        op["id"] = json!(self.id.0);
        op["name"] = json!(self.def().name);
        op["pass"] = json!(self.rank.steps.pass_of(self.id).map(|numbered| numbered.number));
        op["forward"] = json!(self.forward.map(|forward| forward.0));
        op["arguments"] = self.arguments_json();
        op["inputs"] = json!(Vec::from_iter(self.all_input_facts()));
        op["outputs"] = (0..self.outputs.len()).map(|index| json!(self.output_facts(index))).collect();
        op["error"] = json!(self.error);
        op["run_again"] = json!(self.site_facts().again);
        op
    }

    /// What it takes to run the op again.
    pub(crate) fn call_json(&self) -> Value {
        let outputs = self.outputs.iter().map(|output| {
            let is_fresh = matches!(output.effect, Effect::New | Effect::Unset);
            json!({"view": view_json(self.rank, &output.tensor), "fresh": is_fresh, "measured": output.stats.is_some()})
        });
        let inputs = self.inputs.iter().map(|input| {
            json!({"view": view_json(self.rank, &input.tensor), "written": matches!(input.access, Access::Update | Access::Overwrite)})
        });
        json!({
            "name": self.def().name,
            "grad": self.grad,
            "arguments": self.arguments_json(),
            "inputs": inputs.collect::<Value>(),
            "outputs": outputs.collect::<Value>(),
        })
    }

    /// Pairs of name and value, in order.
    fn arguments_json(&self) -> Value {
        self.named_arguments().iter().map(|(name, value)| json!([name, argument_json(value)])).collect()
    }
}

pub(crate) fn device_name(rank: &Rank, device: Option<NameId>) -> &str {
    device.and_then(|device| rank.names.text(device)).unwrap_or("cpu")
}

pub(crate) fn view_json(rank: &Rank, tensor: &Tensor) -> Value {
    let Layout { dtype, shape, strides, offset } = &tensor.layout;
    json!({
        "storage": tensor.storage.0,
        "device": device_name(rank, tensor.device),
        "end": tensor.layout.span().end,
        "layout": [dtype.name(), shape.as_slice(), strides.as_slice(), offset],
        "conjugated": tensor.conjugated,
        "negated": tensor.negated,
    })
}

/// JSON has no NaN, and does not tell 1 from 1.0, so floats go as text.
pub fn float_json(value: f64) -> Value {
    json!({"float": format!("{value:?}")})
}

fn argument_json(argument: &Argument) -> Value {
    let all = |items: &[Argument]| items.iter().map(argument_json).collect::<Value>();
    match argument {
        Argument::None => Value::Null,
        Argument::Bool(value) => json!(value),
        Argument::Int(value) => json!(value),
        Argument::Float(value) => float_json(*value),
        Argument::Complex(real, imaginary) => json!({"complex": [float_json(*real), float_json(*imaginary)]}),
        Argument::Text(text) => json!(text),
        Argument::Constant(name) => json!({"constant": name}),
        Argument::Device(name) => json!({"device": name}),
        Argument::Generator => json!({"generator": null}),
        Argument::Tensor(input) => json!({"tensor": input}),
        Argument::List(items) => all(items),
        Argument::Sparse(layout, items) => json!({"sparse": [layout, all(items)]}),
        Argument::Opaque(kind) => json!({"opaque": kind}),
    }
}
