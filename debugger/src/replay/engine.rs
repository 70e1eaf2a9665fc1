//! The `engine` backend: gradtape's own engine, in this process.

use super::arguments::{lower, out_arguments};
use super::storages::Storages;
use super::{Backend, Noise, Outcome, Ready};
use crate::describe::StatsFacts;
use crate::node::written_input;
use crate::{Error, Framework, Node, unanswerable};
use gradtape_engine::raw::{self, Value};
use gradtape_engine::{Device, ErrorKind, Flags, Tensor as Live};
use gradtape_kernels::{DType, KERNELS_VERSION, Layout, Stats};
use gradtape_ops::Special;
use gradtape_recorder::format::{Access, Argument, Effect, EventId, Facts, Input, Output, Tensor};
use gradtape_recorder::read::Rank;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub struct EngineBackend {
    device: Device,
    pub(super) storages: Storages,
    /// The latest op's inputs as they were before it, where its bits may differ from the recording's.
    latest_inputs: Option<(EventId, Vec<Live>)>,
    /// And the mask of its dropout, if that never left its kernel.
    latest_mask: Vec<u8>,
    expects_other_bits: bool,
}

/// What keeps an op from giving its results.
enum Stop {
    Raised(gradtape_engine::Error),
    Misfit(String),
    Refused(String),
}

impl From<gradtape_engine::Error> for Stop {
    fn from(error: gradtape_engine::Error) -> Stop {
        Stop::Raised(error)
    }
}

fn cannot_hold(error: gradtape_engine::Error) -> Error {
    Error::Unanswerable(format!("cannot hold a tensor of the trace: {error}"))
}

fn refused(error: gradtape_engine::Error) -> Stop {
    Stop::Refused(raw::message(&error).to_owned())
}

fn has_pending_signs(tensor: &Tensor) -> bool {
    tensor.conjugated || tensor.negated
}

/// From what a recorded tensor's memory holds to the values that it stands for, or back.
fn with_signs_of(tensor: &Tensor, live: &Live) -> gradtape_engine::Result<Live> {
    if has_pending_signs(tensor) { raw::resolved(live, tensor.conjugated, tensor.negated) } else { Ok(live.clone()) }
}

impl EngineBackend {
    /// `device` is as `--device` names it.
    pub fn new(device: Option<String>) -> Result<EngineBackend, Error> {
        let mut flags = Flags::default();
        flags.device = device;
        let device = flags.open().map_err(|error| Error::Unanswerable(error.to_string()))?;
        if let Some(bytes) = super::limit::chosen_bytes()? {
            device.set_memory_limit(bytes.min(device.memory().capacity));
        }
        Ok(EngineBackend::on(device, None))
    }

    /// On the CPU, for work that nobody has asked for, and that must not have the process killed.
    pub(super) fn within_free_memory() -> Result<EngineBackend, Error> {
        let engine = EngineBackend::new(None)?;
        engine.device.set_memory_limit(engine.device.memory().capacity.min(raw::free_main_memory() / 4 * 3));
        Ok(engine)
    }

    /// Whether it runs an op of this name, at least with some arguments.
    pub fn may_have(op: &str) -> bool {
        raw::Lowered::is_possible(op)
    }

    fn on(device: Device, wide: Option<DType>) -> EngineBackend {
        let storages = Storages::new(&device, wide);
        EngineBackend { device, storages, latest_inputs: None, latest_mask: Vec::new(), expects_other_bits: false }
    }

    /// Another on the same device.
    pub(super) fn another(&self) -> EngineBackend {
        EngineBackend::on(self.device.clone(), None)
    }

    /// Another on the same device, in which no float is narrower than `wide`.
    pub(super) fn widened(&self, wide: DType) -> EngineBackend {
        EngineBackend::on(self.device.clone(), Some(wide))
    }

    /// A result as the recording has it. PyTorch's devices differ in the dtype and shape of side results, such as a
    /// norm's statistics, and its default dtype may not be `f32`.
    fn fitted(&self, node: &Node, index: usize, result: &Live) -> Result<Live, Stop> {
        let recorded = &node.outputs[index].tensor.layout;
        let (wanted, given) =
            (Layout::contiguous(self.storages.held_as(recorded.dtype), &recorded.shape), raw::layout(result));
        if (given.dtype, &given.shape) == (wanted.dtype, &wanted.shape) {
            return Ok(result.clone());
        }
        let is_side_result = index > 0 && given.numel() == wanted.numel();
        let is_left_open = given.dtype == DType::F32 && !matches!(node.argument("dtype"), Some(Argument::Constant(_)));
        let are_real = !given.dtype.is_complex() && !wanted.dtype.is_complex();
        let may_cast = are_real && wanted.dtype.is_float() && (is_left_open || is_side_result);
        let dtype_fits = given.dtype == wanted.dtype || may_cast;
        if self.is_lenient(node) && dtype_fits && (given.shape == wanted.shape || is_side_result) {
            let shape: Vec<i64> = wanted.shape.iter().map(|&size| size as i64).collect();
            return Ok(result.to_dtype(wanted.dtype)?.reshape(&shape)?);
        }
        Err(Stop::Misfit(format!("it gave {given} in place of {wanted}")))
    }

    fn is_lenient(&self, node: &Node) -> bool {
        self.expects_other_bits || Framework::of(node.rank) != Framework::Engine
    }

    /// Runs an op. Gives each output that it did not write in place, but for empty ones and PyTorch's scratch memory.
    fn compute(&mut self, node: &Node, stored: &[Live], randomness: &[u8]) -> Result<Vec<Option<Live>>, Stop> {
        let inputs = node.inputs.iter().zip(stored).map(|(input, live)| with_signs_of(&input.tensor, live));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let results = self.compute_values(node, &inputs, randomness)?;
        for ((input, values), place) in node.inputs.iter().zip(&inputs).zip(stored) {
            if input.access.writes() && has_pending_signs(&input.tensor) {
                raw::copy(&with_signs_of(&input.tensor, values)?, place)?;
            }
        }
        let as_stored = |(output, result): (&Output, Option<Live>)| {
            result.map(|result| with_signs_of(&output.tensor, &result)).transpose()
        };
        Ok(node.outputs.iter().zip(results).map(as_stored).collect::<Result<_, _>>()?)
    }

    /// Likewise, on tensors with no signs pending.
    fn compute_values(&mut self, node: &Node, inputs: &[Live], randomness: &[u8]) -> Result<Vec<Option<Live>>, Stop> {
        // From integers alone the engine computes in f32, and PyTorch in the program's default dtype.
        let gives_doubles = |output: &Output| self.storages.held_as(output.tensor.layout.dtype) == DType::F64;
        let has_floats = inputs.iter().any(|input| input.dtype().is_float());
        let promotes = node.def().pointwise && !has_floats && node.outputs.first().is_some_and(gives_doubles);
        let value =
            |input: &Live| if promotes { input.to_dtype(DType::F64).map(Value::from) } else { Ok(input.into()) };
        let values = inputs.iter().map(value).collect::<Result<Vec<_>, _>>()?;
        let kept = node.has_hidden_dropout().then(|| Live::from_slice(randomness, &[-1], &self.device)).transpose()?;
        let generator = if kept.is_some() { &[] } else { randomness };
        let mut lowered = lower(node, &values, kept, &|dtype| self.storages.held_as(dtype)).map_err(Stop::Refused)?;
        let mask = node.outputs.get(1).filter(|_| node.traits().is(Special::Dropout) && generator.is_empty());
        let mask = mask.filter(|_| node.draws()).map(|mask| self.storages.view(node.rank, &mask.tensor));
        let mask = mask.transpose()?;
        if let (Some(mask), Some(input)) = (&mask, inputs.first()) {
            let kept = 1.0 - node.number("p").unwrap_or(0.0);
            let scale = if kept == 0.0 { 0.0 } else { 1.0 / kept };
            let named = vec![("grad_output", input.into()), ("mask", mask.into()), ("scale", scale.into())];
            lowered = raw::Lowered::new("aten.native_dropout_backward.default", named).map_err(refused)?;
        }
        if !generator.is_empty() {
            raw::restore_generator(&self.device, generator).map_err(refused)?;
        }
        let mut results = lowered.run(&self.device)?;
        results.extend(mask);
        let fills_arguments = !out_arguments(node).is_empty();
        let place = |(index, output): (usize, &Output)| match (output.effect, results.get(index)) {
            (Effect::Alias, _) => Ok(None),
            (Effect::Written, _) if !fills_arguments => Ok(None),
            (Effect::Unset, result) => Ok(result.and_then(|result| self.fitted(node, index, result).ok())),
            _ if index > 0 && output.tensor.layout.numel() == 0 => Ok(None),
            (_, Some(result)) => self.fitted(node, index, result).map(Some),
            (_, None) => Err(Stop::Misfit(format!("it gave {} tensors of {}", results.len(), node.outputs.len()))),
        };
        node.outputs.iter().enumerate().map(place).collect()
    }

    fn call(&mut self, node: &Node, randomness: &[u8]) -> Result<Vec<Option<StatsFacts>>, Stop> {
        let rank = node.rank;
        if let Some(lack) = super::arguments::lack(node) {
            return Err(Stop::Refused(lack));
        }
        if node.has_hidden_dropout() && randomness.is_empty() && node.error.is_none() {
            return Err(Stop::Refused("the trace lacks the mask of its dropout".to_owned()));
        }
        // Growing a storage replaces it, so all are sized before any is viewed.
        for input in &node.inputs {
            self.storages.reserve(rank, &input.tensor)?;
        }
        let inputs = node.inputs.iter().map(|input| self.storages.view(rank, &input.tensor));
        let inputs = inputs.collect::<Result<Vec<_>, _>>().map_err(refused)?;
        if self.expects_other_bits {
            self.latest_mask = if node.has_hidden_dropout() { randomness.to_vec() } else { Vec::new() };
            let as_it_is = |(input, live): (&Input, &Live)| match input.access {
                Access::Update => raw::duplicate(live),
                _ => Ok(live.clone()),
            };
            self.latest_inputs =
                Some((node.id, node.inputs.iter().zip(&inputs).map(as_it_is).collect::<Result<_, _>>()?));
        }
        let mut all = Vec::new();
        for (output, result) in node.outputs.iter().zip(self.compute(node, &inputs, randomness)?) {
            if let Some(result) = result {
                self.storages.put(rank, output, &result)?;
            }
            let stats = output.stats.map(|_| raw::measure(&self.storages.view(rank, &output.tensor)?)).transpose()?;
            all.push(stats.map(|stats| StatsFacts::new(&stats, true)));
        }
        Ok(all)
    }

    fn call_with_noise(&mut self, node: &Node, noise: &[Noise], trial: u64) -> Option<Vec<Option<Stats>>> {
        let (_, inputs) = self.latest_inputs.as_ref().filter(|(op, _)| *op == node.id)?;
        let jitter = |(number, (input, noise)): (u64, (&Live, &Noise))| {
            let is_positive = raw::measure(input)?.min >= 0.0;
            raw::jittered(input, [noise.absolute, noise.relative], is_positive, trial << 32 | number)
        };
        let inputs: Vec<Live> = (0..).zip(inputs.iter().zip(noise)).map(jitter).collect::<Result<_, _>>().ok()?;
        let results = self.compute(node, &inputs, &self.latest_mask.clone()).ok()?;
        let measure = |(output, result): (&Output, &Option<Live>)| {
            raw::measure(result.as_ref().or_else(|| inputs.get(written_input(node, output)?))?).ok()
        };
        Some(node.outputs.iter().zip(&results).map(measure).collect())
    }
}

impl Backend for EngineBackend {
    fn framework(&self) -> Framework {
        Framework::Engine
    }

    fn begin(&mut self, environment: &Facts, _: &Facts, _: &str) -> Result<Ready, Error> {
        self.storages.clear();
        raw::follow_torch(&self.device, environment.get("torch").map_or("", String::as_str));
        self.expects_other_bits =
            self.storages.is_widened() || environment.get("engine.kernels") != Some(&KERNELS_VERSION.to_string());
        let other_kernels = environment.get("engine.kernels").filter(|&there| *there != KERNELS_VERSION.to_string());
        let difference = other_kernels.map(|there| {
            format!("The recording's kernels were version {there}, and this gradtape's are version {KERNELS_VERSION}.")
        });
        Ok(Ready {
            device: self.device.to_string(),
            differences: difference.into_iter().collect(),
            is_other_framework: false,
        })
    }

    fn write(&mut self, rank: &Rank, storage: EventId, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.storages.write(rank, storage, offset, bytes).map_err(cannot_hold)
    }

    fn run(&mut self, node: &Node, randomness: &[u8]) -> Result<Outcome, Error> {
        let name = &node.def().name;
        match catch_unwind(AssertUnwindSafe(|| self.call(node, randomness))) {
            Ok(Ok(stats)) => Ok(Outcome::Ran(stats)),
            // That says nothing about the recording.
            Ok(Err(Stop::Raised(error))) if error.kind() == ErrorKind::OutOfMemory => {
                unanswerable(format!("this machine has too little memory for the replay: {error}"))
            }
            Ok(Err(Stop::Raised(error))) => Ok(Outcome::Raised(raw::message(&error).to_owned())),
            Ok(Err(Stop::Misfit(what))) => Ok(Outcome::Raised(what)),
            Ok(Err(Stop::Refused(reason))) => Ok(Outcome::Refused(reason)),
            Err(_) => unanswerable(format!("a bug in gradtape made the engine panic in {name}")),
        }
    }

    fn probe(&mut self, node: &Node, noise: &[Noise], trial: u64) -> Option<Vec<Option<Stats>>> {
        catch_unwind(AssertUnwindSafe(|| self.call_with_noise(node, noise, trial))).ok()?
    }

    fn free(&mut self, storage: EventId) {
        self.storages.remove(storage);
    }

    fn read(&mut self, rank: &Rank, tensor: &Tensor) -> Result<Vec<u8>, Error> {
        self.storages.view(rank, tensor).and_then(|view| raw::read(&view)).map_err(cannot_hold)
    }
}
