//! The `engine` backend: gradtape's own engine, in this process.

use super::memory::PaperMemory;
use super::{Backend, Outcome, Ready};
use crate::describe::StatsFacts;
use crate::{Error, Framework, Node, unanswerable};
use gradtape_engine::raw::{self, Value};
use gradtape_engine::{Device, ErrorKind, Flags, Tensor as Live};
use gradtape_kernels::{DType, KERNELS_VERSION, Layout};
use gradtape_recorder::format::{Argument, Effect, Event, EventId, Facts, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

pub struct EngineBackend {
    device: Device,
    /// Any view of each storage.
    storages: FxHashMap<EventId, Live>,
    memory: PaperMemory,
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
    Stop::Refused(error.to_string())
}

fn value_of(argument: &Argument, inputs: &[Live]) -> Result<Value, Stop> {
    let unknown = |what: &str| Err(Stop::Refused(format!("the engine has no {what}")));
    Ok(match *argument {
        Argument::None | Argument::Generator => Value::None,
        Argument::Bool(flag) => Value::Bool(flag),
        Argument::Int(number) => Value::Int(number),
        Argument::Float(number) => Value::Float(number),
        Argument::Text(text) | Argument::Device(text) => Value::Text(text.to_owned()),
        Argument::Constant(name) => match raw::dtype(name) {
            Some(dtype) => Value::DType(dtype),
            None if name == "strided" || name.ends_with("_format") || name.starts_with("channels_last") => Value::None,
            None => return unknown(name),
        },
        Argument::Tensor(input) => Value::Tensor(inputs[input].clone()),
        Argument::List(ref items) => {
            Value::List(items.iter().map(|item| value_of(item, inputs)).collect::<Result<_, _>>()?)
        }
        Argument::Complex(..) => return unknown("complex numbers"),
        Argument::Sparse(..) => return unknown("sparse tensors"),
        Argument::Opaque(kind) => return unknown(&format!("argument of the kind {kind}")),
    })
}

impl EngineBackend {
    /// `device` is as `--device` names it.
    pub fn new(device: Option<String>) -> Result<EngineBackend, Error> {
        let mut flags = Flags::default();
        flags.device = device;
        let device = flags.open().map_err(|error| Error::Unanswerable(error.to_string()))?;
        Ok(EngineBackend { device, storages: FxHashMap::default(), memory: PaperMemory::default() })
    }

    /// A storage of at least `bytes`. One that no op has made here gets its recorded size, so it seldom has to grow.
    fn storage(&mut self, rank: &Rank, id: EventId, bytes: u64) -> gradtape_engine::Result<&Live> {
        let old = self.storages.get(&id);
        if old.is_none_or(|old| raw::storage_bytes(old) < bytes) {
            let recorded = match rank.event(id).as_deref() {
                Some(&Event::Storage { bytes: recorded, .. }) if recorded >= bytes => recorded,
                _ => bytes.max(old.map_or(0, raw::storage_bytes).saturating_mul(2)),
            };
            let grown = raw::storage(recorded, &self.device)?;
            if let Some(old) = old {
                let bytes = Layout::contiguous(DType::U8, &[raw::storage_bytes(old)]);
                raw::copy(&raw::view(old, &bytes)?, &raw::view(&grown, &bytes)?)?;
            }
            self.storages.insert(id, grown);
        }
        Ok(&self.storages[&id])
    }

    fn view(&mut self, rank: &Rank, tensor: &Tensor) -> gradtape_engine::Result<Live> {
        raw::view(self.storage(rank, tensor.storage, tensor.layout.span().end)?, &tensor.layout)
    }

    /// Puts a new result where later ops will look for it, in the recorded layout.
    fn adopt(&mut self, rank: &Rank, recorded: &Tensor, result: &Live) -> Result<(), Stop> {
        let (wanted, given) = (&recorded.layout, raw::layout(result));
        if (given.dtype, &given.shape) != (wanted.dtype, &wanted.shape) {
            return Err(Stop::Misfit(format!("it gave {given} in place of {wanted}")));
        }
        if given == wanted {
            self.storages.insert(recorded.storage, result.clone());
            return Ok(());
        }
        Ok(raw::copy(result, &self.view(rank, recorded)?)?)
    }

    fn call(&mut self, node: &Node, generator: &[u8]) -> Result<Vec<Option<StatsFacts>>, Stop> {
        let (rank, name) = (node.rank, &node.def().name);
        let op = raw::op(name).ok_or_else(|| Stop::Refused(format!("the engine has no {name}")))?;
        let operands = || node.inputs.iter().map(|input| &input.tensor);
        if operands().any(|tensor| tensor.conjugated || tensor.negated) {
            return Err(Stop::Refused("the engine has no lazily negated tensors".to_owned()));
        }
        // Growing a storage replaces it, so all are sized before any is viewed.
        for tensor in operands() {
            self.storage(rank, tensor.storage, tensor.layout.span().end)?;
        }
        let inputs =
            operands().map(|tensor| self.view(rank, tensor)).collect::<Result<Vec<_>, _>>().map_err(refused)?;
        let arguments = node.named_arguments();
        let named = arguments.iter().map(|(name, argument)| Ok((*name, value_of(argument, &inputs)?)));
        let values = op.bind(named.collect::<Result<_, Stop>>()?).map_err(refused)?;
        if !generator.is_empty() {
            raw::restore_generator(&self.device, generator).map_err(refused)?;
        }
        let (_, results) = op.run(&self.device, values)?;
        let mut all = Vec::new();
        for (index, output) in node.outputs.iter().enumerate() {
            if matches!(output.effect, Effect::New | Effect::Unset) {
                let lacking = || Stop::Misfit(format!("it gave {} tensors of {}", results.len(), node.outputs.len()));
                self.adopt(rank, &output.tensor, results.get(index).ok_or_else(lacking)?)?;
            }
            let stats = output.stats.map(|_| raw::measure(&self.view(rank, &output.tensor)?)).transpose()?;
            all.push(stats.map(|stats| StatsFacts::new(&stats, true)));
        }
        Ok(all)
    }
}

impl Backend for EngineBackend {
    fn framework(&self) -> Framework {
        Framework::Engine
    }

    fn begin(&mut self, environment: &Facts, _: &Facts, _: &str) -> Result<Ready, Error> {
        self.storages.clear();
        self.memory = PaperMemory::default();
        let other_kernels = environment.get("engine.kernels").filter(|&there| *there != KERNELS_VERSION.to_string());
        let difference = other_kernels.map(|there| {
            format!("The recording's kernels were version {there}, and this gradtape's are version {KERNELS_VERSION}.")
        });
        Ok(Ready { device: self.device.to_string(), differences: difference.into_iter().collect() })
    }

    fn write(&mut self, rank: &Rank, storage: EventId, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let storage = self.storage(rank, storage, offset.saturating_add(bytes.len() as u64));
        storage.and_then(|storage| raw::write(storage, offset, bytes)).map_err(cannot_hold)
    }

    fn run(&mut self, node: &Node, generator: &[u8]) -> Result<Outcome, Error> {
        if let Some(outcome) = self.memory.refuses(node) {
            return Ok(outcome);
        }
        let name = &node.def().name;
        match catch_unwind(AssertUnwindSafe(|| self.call(node, generator))) {
            Ok(Ok(stats)) => Ok(Outcome::Ran(stats)),
            // That says nothing about the recording.
            Ok(Err(Stop::Raised(error))) if error.kind() == ErrorKind::OutOfMemory => {
                unanswerable(format!("this machine has too little memory for the replay: {error}"))
            }
            Ok(Err(Stop::Raised(error))) => Ok(Outcome::Raised(error.to_string())),
            Ok(Err(Stop::Misfit(what))) => Ok(Outcome::Raised(what)),
            Ok(Err(Stop::Refused(reason))) => Ok(Outcome::Refused(reason)),
            Err(_) => unanswerable(format!("a bug in gradtape made the engine panic in {name}")),
        }
    }

    fn free(&mut self, storage: EventId) {
        self.storages.remove(&storage);
    }

    fn read(&mut self, rank: &Rank, tensor: &Tensor) -> Result<Vec<u8>, Error> {
        self.view(rank, tensor).and_then(|view| raw::read(&view)).map_err(cannot_hold)
    }
}
