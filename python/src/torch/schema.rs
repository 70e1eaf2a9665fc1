//! What an op's definition says, asked once for each overload.

use super::address;
use super::context::Context;
use gradtape_debugger::replay::EngineBackend;
use gradtape_ops::{Traits, aten};
use gradtape_recorder::format::{Access, NameId, OpDef};
use gradtape_recorder::record::Produced;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// An op with the arguments of one call.
#[derive(Clone, Copy)]
pub(super) struct Invocation<'a, 'py> {
    pub op: &'a Bound<'py, PyAny>,
    pub args: &'a Bound<'py, PyTuple>,
    pub kwargs: Option<&'a Bound<'py, PyDict>>,
}

/// Mirrors `gradtape._torch._schema.Schema`, which explains each field.
#[derive(FromPyObject)]
struct Described {
    name: String,
    call: Py<PyAny>,
    parameters: Vec<String>,
    access: Vec<String>,
    produces: Vec<String>,
    recorded: bool,
    pointwise: bool,
    random: bool,
    is_per_tensor: bool,
    training_flag: Option<usize>,
    has_beta: bool,
    collective: bool,
    feels_autocast: bool,
    graph: Option<u32>,
}

pub(super) struct Schema {
    _op: Py<PyAny>,
    pub call: Py<PyAny>,
    /// `None` for an op that is not recorded.
    pub id: Option<NameId>,
    /// For each parameter.
    pub keywords: Vec<(String, NameId)>,
    pub access: Vec<Access>,
    /// For each result.
    pub produces: Vec<Produced>,
    random: bool,
    traits: &'static Traits,
    pub is_per_tensor: bool,
    pub training_flag: Option<usize>,
    pub has_beta: bool,
    pub collective: bool,
    pub feels_autocast: bool,
    pub is_beyond_engine: bool,
}

impl Schema {
    /// Its state is then the one argument that the op is said to ignore.
    pub fn has_own_generator(&self) -> bool {
        self.traits.generator.is_some()
    }

    /// Whether this call may use its generator.
    pub fn draws(&self, Invocation { args, kwargs, .. }: Invocation) -> bool {
        let given = |name: &str| {
            let at = self.keywords.iter().position(|(known, _)| known == name)?;
            if at < args.len() { args.get_item(at).ok() } else { kwargs?.get_item(name).ok()? }
        };
        let is_on = |value: Bound<'_, PyAny>| value.is_none() || value.is_truthy().unwrap_or(true);
        self.random && self.traits.draws(|name| given(name).is_some_and(is_on))
    }
}

#[derive(Default)]
pub(super) struct Schemas(FxHashMap<usize, Arc<Schema>>);

pub(super) fn access_named(name: &str) -> Access {
    match name {
        "update" => Access::Update,
        "overwrite" => Access::Overwrite,
        "ignore" => Access::Ignore,
        _ => Access::Read,
    }
}

impl Schemas {
    pub fn of<'py>(&mut self, op: &Bound<'py, PyAny>, cx: &mut Context<'_, 'py>) -> PyResult<Arc<Schema>> {
        if let Some(schema) = self.0.get(&address(op)) {
            return Ok(Arc::clone(schema));
        }
        let found: Described = cx.ask("describe_op", (op,))?.extract()?;
        let Described { name, call, parameters, pointwise, random, is_per_tensor, training_flag, has_beta, .. } = found;
        let access = found.access.iter().map(|access| access_named(access));
        let produces = found.produces.iter().map(|produced| match produced.as_str() {
            "unwritten" => Produced::Unwritten,
            "scratch" => Produced::Scratch,
            "written" => Produced::Written,
            "view" => Produced::View,
            _ => Produced::Result,
        });
        let (traits, graph) = (aten::traits(&name), found.graph.map(NameId));
        let schema = Arc::new(Schema {
            _op: op.clone().unbind(),
            call,
            is_beyond_engine: graph.is_none() && !EngineBackend::may_have(&name),
            keywords: parameters.iter().map(|name| (name.clone(), cx.recording.text(name))).collect(),
            id: found.recorded.then(|| {
                cx.recording.define_op(OpDef { name, lowered: None, parameters, pointwise, random, graph }, traits)
            }),
            access: access.collect(),
            produces: produces.collect(),
            random,
            traits,
            is_per_tensor,
            training_flag,
            has_beta,
            collective: found.collective,
            feels_autocast: found.feels_autocast,
        });
        self.0.insert(address(op), Arc::clone(&schema));
        Ok(schema)
    }
}
