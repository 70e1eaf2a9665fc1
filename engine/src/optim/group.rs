//! What every optimizer has: parameters, a learning rate, and state for each parameter.

use crate::context::Context;
use crate::error::{ensure, error};
use crate::{DType, Result, Tensor, load_tensors, save_tensors};
use gradtape_recorder::format::{Phase, Role};
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

/// One parameter, with what its optimizer keeps for it.
pub struct State {
    parameter: Tensor,
    tensors: BTreeMap<String, Tensor>,
}

impl State {
    /// The tensor to update in place.
    pub fn parameter(&self) -> &Tensor {
        &self.parameter
    }

    fn keep(&mut self, key: &str, tensor: Tensor) -> Tensor {
        tensor.label(Role::OptimizerState, &format!("{key} of {}", self.parameter.name().unwrap_or("a parameter")));
        self.tensors.insert(key.to_owned(), tensor.clone());
        tensor
    }

    /// The tensor of this name, which starts as zeros like the parameter. Update it in place.
    #[track_caller]
    pub fn moment(&mut self, key: &str) -> Result<Tensor> {
        match self.tensors.get(key) {
            Some(known) => Ok(known.clone()),
            None => Ok(self.keep(key, self.parameter.zeros_like()?)),
        }
    }

    /// Counts one more step, and gives the count as an `f32` scalar.
    #[track_caller]
    pub fn count_step(&mut self) -> Result<Tensor> {
        let steps = match self.tensors.get("step") {
            Some(known) => known.clone(),
            None => self.keep("step", Tensor::zeros(&[], DType::F32, self.parameter.device())?),
        };
        steps.add_(1).map(|()| steps)
    }
}

/// The parameters of an optimizer. One of your own keeps a group too, and does its work in [`Group::step`].
pub struct Group {
    /// The size of its steps.
    pub learning_rate: f64,
    states: Vec<State>,
    name: &'static str,
    /// What the recording knows the optimizer as.
    id: Option<u32>,
    holder: Option<u32>,
}

impl Group {
    /// `name` is the optimizer's in a recording. A parameter that is given twice counts once.
    #[track_caller]
    pub fn new(name: &'static str, parameters: Vec<Tensor>, learning_rate: f64) -> Group {
        let holder = if let Some(first) = parameters.first() { first.device().note_holder(&parameters) } else { None };
        let mut seen = FxHashSet::default();
        let distinct = parameters.into_iter().filter(|parameter| seen.insert(Arc::as_ptr(&parameter.0)));
        let states = distinct.map(|parameter| State { parameter, tensors: BTreeMap::new() }).collect();
        Group { learning_rate, states, name, id: None, holder }
    }

    /// What it updates.
    pub fn parameters(&self) -> Vec<Tensor> {
        self.states.iter().map(|state| state.parameter.clone()).collect()
    }

    /// Calls `update` with the number, the state and the gradient of each parameter that has one, and builds no graph.
    /// A recording counts this as one step.
    #[track_caller]
    pub fn step(&mut self, mut update: impl FnMut(usize, &mut State, &Tensor) -> Result<()>) -> Result<()> {
        let (name, rate) = (self.name, self.learning_rate);
        ensure!(rate >= 0.0, "{name}: the learning rate cannot be {rate}");
        ensure!(!self.states.is_empty(), "{name} has no parameters: make it after the model's layers");
        let inside = Context { grad: false, autocast: None, phase: Phase::Optimizer, ..Context::inside_call(None) };
        let _inside = inside.install();
        for (number, state) in self.states.iter_mut().enumerate() {
            state.parameter.grad().map_or(Ok(()), |grad| update(number, state, &grad))?;
        }
        let device = self.states[0].parameter.device();
        self.id = self.id.or_else(|| device.note_optimizer(name));
        if let Some(id) = self.id {
            device.note_update(id, self.holder, rate);
        }
        Ok(())
    }

    /// Writes the state as safetensors, with names such as `0.exp_avg` for the first parameter's.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let named = self.states.iter().enumerate().flat_map(|(number, state)| {
            state.tensors.iter().map(move |(key, tensor)| (format!("{number}.{key}"), tensor.clone()))
        });
        save_tensors(&named.collect::<Vec<_>>(), path)
    }

    /// Replaces the state with one that was saved for the same parameters. If it does not fit, nothing changes.
    #[track_caller]
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (_here, path) = (Context::inside_call(None).install(), path.as_ref());
        let Some(first) = self.states.first() else { return Ok(()) };
        let mut found = Vec::new();
        for (name, tensor) in load_tensors(path, first.parameter.device())? {
            let placed = name.split_once('.').and_then(|(number, key)| Some((number.parse::<usize>().ok()?, key)));
            let fits = |&(number, key): &(usize, &str)| {
                let shape =
                    self.states.get(number).map(|state| if key == "step" { &[] } else { state.parameter.shape() });
                shape == Some(tensor.shape())
            };
            let misfit = || error!(File: "{}: {name}, a {tensor:?}, is no state of these parameters", path.display());
            let (number, key) = placed.filter(fits).ok_or_else(misfit)?;
            found.push((number, key.to_owned(), tensor));
        }
        self.states.iter_mut().for_each(|state| state.tensors.clear());
        found.into_iter().for_each(|(number, key, tensor)| drop(self.states[number].keep(&key, tensor)));
        Ok(())
    }
}
