//! The definition of an op: its schema, how it runs, and its derivatives.

use super::value::Value;
use crate::context::intern_text;
use crate::device::Generator;
use crate::{Device, Result, Tensor};
use gradtape_recorder::format::Access;
use std::sync::{Arc, OnceLock};

pub type Forward = Arc<dyn Fn(&Args) -> Result<Value> + Send + Sync>;
type Test = fn(&Value) -> bool;
type Formula = Arc<dyn Fn(&Derivative) -> Result<Value> + Send + Sync>;

#[derive(Clone)]
pub struct Parameter {
    pub name: &'static str,
    pub default: Option<Value>,
    pub is_keyword: bool,
    /// The only values that the engine has the op for, as words.
    pub(crate) choices: Option<&'static str>,
    /// Likewise, as a test, with words for the values that fail it.
    pub(crate) limit: Option<(&'static str, Test)>,
    access: Access,
}

/// The gradients of some of an op's inputs.
#[derive(Clone)]
pub(crate) struct Rule {
    /// Parameters, by position.
    pub inputs: Vec<usize>,
    /// The parameters and results whose values the formula reads. Only those are kept for backward.
    pub needs_inputs: Vec<usize>,
    pub needs_results: Vec<usize>,
    pub formula: Formula,
}

/// What autocast does to an op's float inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    AsGiven,
    Lower,
    Full,
}

#[derive(Clone)]
pub struct Op {
    name: String,
    /// It treats the tensors of its lists one by one.
    pub(crate) is_per_tensor: bool,
    pub parameters: Vec<Parameter>,
    pub(crate) forward: Forward,
    pub(crate) rules: Vec<Rule>,
    /// The name of its autograd node, as PyTorch would give it.
    pub(crate) node_name: &'static str,
    /// How many of its results, from the first, have gradients.
    pub(crate) differentiable_results: usize,
    pub(crate) precision: Precision,
    pub(crate) is_pointwise: bool,
    pub(crate) is_random: bool,
    pub(crate) is_view: bool,
    /// It is for the calls that have something complex in them, and for no others.
    pub(crate) is_complex: bool,
    /// It writes its first argument and returns it.
    pub(crate) is_in_place: bool,
    /// The argument without which it writes nothing.
    writes_only_if: Option<&'static str>,
    /// The overload to call when this parameter is a number.
    with_number: Option<(usize, Box<Op>)>,
    in_place: OnceLock<Box<Op>>,
}

/// The arguments of one call.
#[derive(Clone)]
pub struct Args {
    pub op: &'static Op,
    /// One for each parameter.
    pub values: Vec<Value>,
    pub device: Device,
    /// What a random op draws from.
    pub generator: Generator,
}

/// What a rule's formula sees: the op's arguments, with the tensors that the rule needs, and the results' gradients.
pub struct Derivative<'a> {
    pub(super) args: &'a Args,
    /// That of the first result.
    pub grad: &'a Tensor,
    pub grads: &'a [Tensor],
    pub(super) results: &'a [Option<Tensor>],
    pub(super) rule: &'a Rule,
    /// By parameter.
    pub(super) wanted: &'a [bool],
}

fn parse_default(text: &str) -> Value {
    match text {
        "None" => Value::None,
        "True" | "False" => Value::Bool(text == "True"),
        "[]" => Value::List(Vec::new()),
        _ => (text.parse().map(Value::Int).ok()).or(text.parse().map(Value::Float).ok()).unwrap_or(text.into()),
    }
}

fn parse_schema(schema: &'static str) -> (String, Vec<Parameter>) {
    let (name, list) = schema.trim_end_matches(')').split_once('(').expect("a schema has a parameter list");
    let (positional, keywords) = list.split_once('*').unwrap_or((list, ""));
    let parse = |list: &'static str, is_keyword| {
        list.split(',').map(str::trim).filter(|text| !text.is_empty()).map(move |text| {
            let (name, default) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
            Parameter {
                name,
                default: default.map(parse_default),
                is_keyword,
                choices: None,
                limit: None,
                access: Access::Read,
            }
        })
    };
    let overload = if name.contains('.') { "" } else { ".default" };
    (format!("aten.{name}{overload}"), parse(positional, false).chain(parse(keywords, true)).collect())
}

impl Op {
    /// `schema` is ATen's without the types, as in `add.Tensor(self, other, *, alpha=1)`. Keywords that change no
    /// value are left out. `forward` checks shapes, and may call other ops.
    pub(crate) fn new<R: Into<Value>>(
        schema: &'static str,
        forward: impl Fn(&Args) -> Result<R> + Send + Sync + 'static,
    ) -> Op {
        Op::boxed(schema, Arc::new(move |args| forward(args).map(R::into)))
    }

    fn boxed(schema: &'static str, forward: Forward) -> Op {
        let (name, parameters) = parse_schema(schema);
        let words = gradtape_ops::aten::base_name(&name).split('_').filter(|word| !word.is_empty());
        let title: String = words.map(|word| word[..1].to_uppercase() + &word[1..]).collect();
        Op {
            node_name: intern_text(title + "Backward0").0,
            is_per_tensor: gradtape_ops::aten::traits(&name).is_per_tensor(),
            name,
            parameters,
            forward,
            rules: Vec::new(),
            differentiable_results: usize::MAX,
            precision: Precision::AsGiven,
            is_pointwise: false,
            is_random: false,
            is_view: false,
            is_complex: false,
            is_in_place: false,
            writes_only_if: None,
            with_number: None,
            in_place: OnceLock::new(),
        }
    }

    /// Another op of the same schema, with no derivatives.
    pub(crate) fn running(&self, forward: impl Fn(&Args) -> Result<Tensor> + Send + Sync + 'static) -> Op {
        let forward: Forward = Arc::new(move |args| forward(args).map(Value::from));
        Op { forward, rules: Vec::new(), with_number: None, in_place: OnceLock::new(), ..self.clone() }
    }

    pub(crate) fn of_complex(self) -> Op {
        Op { is_complex: true, in_place: OnceLock::new(), ..self }
    }

    /// Adds a check of the arguments before it runs.
    pub(crate) fn checking(self, check: fn(&Args) -> Result<()>) -> Op {
        let forward = self.forward;
        Op { forward: Arc::new(move |args| check(args).and_then(|()| forward(args))), ..self }
    }

    /// As in `aten.add.Tensor`.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.parameters.iter().position(|parameter| parameter.name == name)
    }

    fn positions<'a>(&self, names: impl Iterator<Item = &'a str>) -> Vec<usize> {
        names.map(|name| self.position(name).unwrap_or_else(|| panic!("{} has no {name}", self.name))).collect()
    }

    pub(crate) fn access(&self, parameter: usize, args: &Args) -> Access {
        match self.parameters[parameter].access {
            Access::Update if self.writes_only_if.is_some_and(|flag| !args.flag(flag)) => Access::Read,
            access => access,
        }
    }

    /// Gives the gradients of `inputs`: a tensor for one, and a list for several. `needs` names the arguments whose
    /// values the formula reads, and the results, as `result`, `result1` and so on.
    ///
    /// A gradient may have the broadcast shape and any float dtype.
    pub(crate) fn grad<R: Into<Value>>(
        self,
        inputs: &str,
        needs: &str,
        formula: impl Fn(&Derivative) -> Result<R> + Send + Sync + 'static,
    ) -> Op {
        self.boxed_grad(inputs, needs, Arc::new(move |derivative| formula(derivative).map(R::into)))
    }

    fn boxed_grad(mut self, inputs: &str, needs: &str, formula: Formula) -> Op {
        let (results, arguments): (Vec<_>, Vec<_>) =
            needs.split_whitespace().partition(|name| name.starts_with("result") && self.position(name).is_none());
        self.rules.push(Rule {
            inputs: self.positions(inputs.split_whitespace()),
            needs_inputs: self.positions(arguments.into_iter()),
            needs_results: results.iter().map(|name| name["result".len()..].parse().unwrap_or(0)).collect(),
            formula,
        });
        self
    }

    /// The gradient of `input` is that of the result.
    pub(crate) fn passes_grad(self, input: &str) -> Op {
        self.grad(input, "", |d| Ok(d.grad.clone()))
    }

    /// The op is its own transpose as a function of `input`, so it gives that gradient itself.
    pub(crate) fn symmetric_in(self, input: &'static str, needs: &str) -> Op {
        self.grad(input, needs, move |d| d.call_with(d.op, [(input, d.grad.into())]))
    }

    /// The gradient of `input` is zero.
    pub(crate) fn flat_in(self, input: &str) -> Op {
        self.grad(input, "", |d| Tensor::zeros_like(d.grad))
    }

    pub(crate) fn differentiable_results(self, count: usize) -> Op {
        Op { differentiable_results: count, ..self }
    }

    /// Its results are no function of its inputs' values, as far as autograd goes.
    pub(crate) fn constant(self) -> Op {
        self.differentiable_results(0)
    }

    pub(crate) fn precision(self, precision: Precision) -> Op {
        Op { precision, ..self }
    }

    pub(crate) fn pointwise(self) -> Op {
        Op { is_pointwise: true, ..self }
    }

    pub(crate) fn random(self) -> Op {
        Op { is_random: true, ..self }
    }

    /// Its results share the memory of `self`.
    pub(crate) fn view(self) -> Op {
        Op { is_view: true, ..self.with_access("self", Access::Ignore) }
    }

    /// It updates `self` and returns it.
    pub(crate) fn updating(self) -> Op {
        Op { is_in_place: true, ..self.with_access("self", Access::Update) }
    }

    pub(crate) fn with_access(mut self, names: &str, access: Access) -> Op {
        for at in self.positions(names.split_whitespace()) {
            self.parameters[at].access = access;
        }
        self
    }

    /// With any other value of `name`, the engine lacks this op. A tensor's word is its layout.
    pub(crate) fn only_with(mut self, name: &str, choices: &'static str) -> Op {
        let at = self.positions([name].into_iter())[0];
        self.parameters[at].choices = Some(choices);
        self
    }

    /// With a value of `name` that fails the test, the engine lacks this op. `others` describes those.
    pub(crate) fn only_where(mut self, name: &str, others: &'static str, test: Test) -> Op {
        let at = self.positions([name].into_iter())[0];
        self.parameters[at].limit = Some((others, test));
        self
    }

    pub(crate) fn writing_only_if(self, flag: &'static str) -> Op {
        Op { writes_only_if: Some(flag), ..self }
    }

    /// It replaces the values of `self` without reading them, and returns it.
    pub(crate) fn overwriting(self) -> Op {
        Op { is_in_place: true, ..self.with_access("self", Access::Overwrite) }.flat_in("self")
    }

    /// The same op goes by another overload's name when `parameter` is a number. This comes last in a definition.
    pub(crate) fn or_with_number(self, parameter: &str, overload: &str) -> Op {
        let name = format!("{}.{overload}", self.name.rsplit_once('.').map_or("", |(name, _)| name));
        let at = self.positions([parameter].into_iter())[0];
        Op { with_number: Some((at, Box::new(Op { name, ..self.clone() }))), ..self }
    }

    pub(crate) fn overload_for(&self, values: &[Value]) -> &Op {
        match &self.with_number {
            Some((at, other)) if values.get(*at).is_some_and(|value| value.as_number().is_some()) => other,
            _ => self,
        }
    }

    /// Itself and its overload for numbers.
    pub(crate) fn overloads(&self) -> impl Iterator<Item = &Op> {
        std::iter::once(self).chain(self.with_number.iter().map(|(_, other)| &**other))
    }

    pub(crate) fn can_work_in_place(&self) -> bool {
        !self.is_view && !self.is_in_place && self.parameters[0].name == "self"
    }

    /// The twin that leaves its result in the first argument: `add_` for `add`.
    pub(crate) fn in_place(&self) -> &Op {
        self.in_place.get_or_init(|| {
            let (name, overload) = self.name.rsplit_once('.').unwrap_or_default();
            let mut twin = Op {
                name: format!("{name}_.{overload}"),
                is_in_place: true,
                precision: Precision::AsGiven,
                with_number: self.with_number.as_ref().map(|(at, other)| (*at, Box::new(other.in_place().clone()))),
                in_place: OnceLock::new(),
                ..self.clone()
            };
            twin.parameters[0].access = Access::Update;
            if self.differentiable_results == 0 {
                // What `self` held is gone, so no gradient may reach its history.
                twin = self.parameters.iter().fold(twin.differentiable_results(1), |op, input| op.flat_in(input.name));
            }
            Box::new(twin)
        })
    }
}

/// Defines ops as statics, and lists them in the module's `ALL`.
macro_rules! ops {
    ($($(#[$doc:meta])* $name:ident = $definition:expr;)*) => {
        $(
            $(#[$doc])*
            pub(crate) static $name: std::sync::LazyLock<$crate::dispatch::Op> =
                std::sync::LazyLock::new(|| $definition);
        )*

        pub(super) static ALL: &[&std::sync::LazyLock<$crate::dispatch::Op>] = &[$(&$name),*];
    };
}

pub(crate) use ops;
