//! Telling a [`Recording`] what the engine does. Whatever goes wrong here ends the recording, and never the run.

mod allocations;
mod environment;
mod exits;
mod flags;
mod host;
mod ops;
mod panics;
mod recheck;
mod sites;
mod training;

pub use flags::{Flags, parse_max_size, parse_size, parse_step, typed_dtype, typed_path};
pub use ops::{DTYPE_NAMES, GENERATOR_BYTES};
pub use recheck::parse_share;
pub use sites::embed_source;

use crate::context::{Context, Link};
use crate::device::State;
use crate::error::{Stray, error};
use crate::{Device, Error, Result, Tensor};
use gradtape_kernels::{self as kernels, Address, DeviceError, Fault};
use gradtape_recorder::format::*;
use gradtape_recorder::record::{Budgets, Handle, Host, OpNumber, Operand, Options, Recording};
use gradtape_recorder::write::{FolderError, Launch, RankFolder, Share, Writer, watch_exit_status};
use host::DeviceMemory;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::path::Path;
use std::sync::atomic::Ordering;

/// A search for the largest batch that fits may fail many times, and each failure's keyframe holds the model.
const MOST_ERRORS_KEPT: u32 = 16;

pub(crate) struct Recorder {
    recording: Recording,
    /// `None` for the CPU.
    device: Option<NameId>,
    /// The address and size of each storage, by handle.
    extents: Vec<(Address, u64)>,
    sites: sites::Sites,
    /// What the allocator has done during the running ops, each step with its storage once that is known.
    steps: Vec<(AllocatorEvent, Option<Handle>)>,
    running_ops: u32,
    latest_op: Option<Link>,
    /// An error that no op has followed. If none does, it is what ended the run.
    last_error: Option<Raised>,
    errors: u32,
    rechecks: recheck::Sampler,
    unreported: Option<Box<Fault>>,
}

/// The recorder with what it needs of its device.
struct Locked<'a> {
    recorder: &'a mut Recorder,
    kernels: &'a mut dyn kernels::Device,
    memory: crate::Memory,
}

impl Locked<'_> {
    fn with_host<T>(&mut self, work: impl FnOnce(&mut Recording, &mut dyn Host) -> T) -> T {
        let Recorder { recording, extents, unreported, .. } = self.recorder;
        work(recording, &mut DeviceMemory { extents, kernels: self.kernels, unreported })
    }

    /// The recording hears of a storage when it first meets it, so it never hears of an op's workspace.
    fn operand(&mut self, tensor: &Tensor) -> Operand {
        let (recorder, storage) = (&mut *self.recorder, tensor.storage());
        let handle = *storage.seen.lock().get_or_insert_with(|| {
            let handle = recorder.recording.new_storage(storage.bytes, recorder.device);
            let extent = (storage.address(), storage.bytes);
            recorder.extents.resize(recorder.extents.len().max(handle.index() + 1), extent);
            recorder.extents[handle.index()] = extent;
            storage.block.into_iter().for_each(|block| recorder.name_block(block.id, handle));
            handle
        });
        Operand::plain(handle, tensor.layout().clone())
    }

    /// The last ops may have failed with nobody waiting for them.
    fn last_look(&mut self) {
        self.with_host(|recording, host| {
            host.wait();
            recording.catch_up(host);
        });
        if let Some(fault) = self.recorder.unreported.take() {
            self.note_error(&DeviceError::Fault(fault).into(), None, None);
        }
    }

    /// Keeps what led to an error now, while the model is still there. Only later is it known whether it was caught.
    fn note_error(&mut self, error: &Error, op: Option<OpNumber>, stack: Option<NameId>) {
        if self.recorder.has_lost_device() {
            return;
        }
        self.recorder.errors += 1;
        let clean = self.recorder.recording.last_finished(false);
        self.with_host(|recording, host| recording.catch_up(host));
        let recording = &self.recorder.recording;
        let op = op.and_then(|op| recording.event_of(op));
        let device = error.fault().map(|fault| DeviceFault {
            device: self.recorder.device,
            library: fault.library.to_lowercase(),
            code: fault.code,
            sticky: fault.sticky,
            last_finished: match (fault.sticky, fault.is_late) {
                (true, _) => recording.last_finished(true),
                (_, true) => clean,
                _ => self.recorder.latest_op.and_then(|(op, _)| recording.event_of(op)),
            },
        });
        // A lost device has no values to keep. A replay runs on from an earlier keyframe.
        if self.recorder.errors <= MOST_ERRORS_KEPT && !error.fault().is_some_and(|fault| fault.sticky) {
            self.with_host(|recording, host| recording.keep_for_error(host));
        }
        let memory = error.requested_bytes().map(|requested_bytes| {
            Box::new(MemoryFault {
                device: self.recorder.device,
                requested_bytes,
                capacity_bytes: Some(self.memory.capacity),
                free_bytes: Some(self.memory.capacity.saturating_sub(self.memory.reserved)),
                ..MemoryFault::default()
            })
        });
        let class = error.kind().class();
        let message = error.message().to_owned();
        let before = self.recorder.recording.next_event();
        self.recorder.last_error = Some(Raised { before, class, message, stack, op, memory, device, caught: false });
    }
}

impl Recorder {
    /// What ended the run: a panic, unless it only unwraps an error, or else an error that no op has followed.
    fn ending(&mut self) -> Option<Raised> {
        let stray = Stray::replace_latest(None).map(|Stray { kind, message, context, line }| {
            let (before, stack) = (self.recording.next_event(), Some(self.stack(&context, line)));
            Raised { before, class: kind.class(), message, stack, ..Raised::default() }
        });
        match (self.last_error.take().or(stray), self.panic()) {
            (Some(error), Some(panic)) if !panic.message.contains(&error.message) => Some(panic),
            (error, panic) => error.or(panic),
        }
    }

    /// The errors that follow a sticky one only repeat it.
    fn has_lost_device(&self) -> bool {
        self.last_error.as_ref().and_then(|raised| raised.device.as_ref()).is_some_and(|fault| fault.sticky)
    }
}

impl State {
    fn record<T>(&mut self, work: impl FnOnce(&mut Locked) -> T) -> Option<T> {
        let mut locked =
            Locked { recorder: self.recorder.as_mut()?, kernels: &mut *self.kernels, memory: self.allocator.memory() };
        let outcome = catch_unwind(AssertUnwindSafe(|| work(&mut locked)));
        locked.recorder.recording.take_notices().into_iter().for_each(say);
        let failure = match &outcome {
            Ok(_) => locked.recorder.recording.failure().map(str::to_owned),
            Err(_) => Some("a bug in gradtape made it panic".to_owned()),
        };
        if failure.is_some() {
            warn_of(self.end_recording(failure));
        }
        outcome.ok()
    }

    /// A fault that the recording took from the device, and owes to the program.
    pub fn take_fault(&mut self) -> Result<()> {
        if self.recorder.as_ref().is_some_and(|recorder| recorder.recording.waits_for_each_op()) {
            self.kernels.wait()?;
        }
        let fault = self.recorder.as_mut().and_then(|recorder| recorder.unreported.take());
        fault.map_or(Ok(()), |fault| Err(DeviceError::Fault(fault).into()))
    }

    fn end_recording(&mut self, gave_up: Option<String>) -> Result<()> {
        self.allocator.steps = None;
        let Some(mut recorder) = self.recorder.take() else { return Ok(()) };
        let reason = gave_up.clone();
        let closed = catch_unwind(AssertUnwindSafe(|| {
            recorder.write_steps(None);
            Locked { recorder: &mut recorder, kernels: &mut *self.kernels, memory: self.allocator.memory() }
                .last_look();
            recorder.recording.summarise(Summary::Environment(environment::of_device(&*self.kernels)));
            if let Some(raised) = recorder.ending() {
                recorder.recording.summarise(Summary::Error(raised));
            }
            let Recorder { recording, extents, mut unreported, .. } = recorder;
            let kernels = &mut *self.kernels;
            let closed =
                recording.close(gave_up, &mut DeviceMemory { extents: &extents, kernels, unreported: &mut unreported });
            closed.notices.into_iter().for_each(say);
            closed.failure
        }));
        let failure = reason.or(closed.unwrap_or(Some("a bug in gradtape made it panic".to_owned())));
        failure.map_or(Ok(()), |reason| Err(error!(File: "recording stopped: {reason}")))
    }

    pub fn close_recording(&mut self) {
        warn_of(self.end_recording(None));
    }
}

fn say(text: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "gradtape: {text}");
}

fn warn_of(outcome: Result<()>) {
    outcome.unwrap_or_else(say);
}

impl Device {
    /// The device must be new, so that the trace has every allocation.
    fn start_recording(&self, trace: &Path, flags: &Flags) -> Result<()> {
        let cannot = |cause: &dyn std::fmt::Display| error!(File: "{cause}");
        let folder = match RankFolder::claim(trace, &Launch::default()) {
            Err(cause @ FolderError::Io { .. }) => {
                say(format_args!("the program runs without being recorded: {cause}"));
                return Ok(());
            }
            claimed => claimed.map_err(|cause| cannot(&cause))?,
        };
        let (usual, source, tells_all) = (Budgets::default(), "engine".to_owned(), flags.tells_all);
        let budgets = Budgets { batches: flags.keep_batches.unwrap_or(usual.batches), ..usual };
        let job = std::env::var(Launch::JOB_VARIABLE).unwrap_or_else(|_| Launch::new_job());
        let options = Options {
            source,
            world_size: 1,
            job,
            budgets,
            keep: flags.keep.clone(),
            runs_on: true,
            tells_all,
            ..Options::default()
        };
        let share = Share::new(flags.max_size, 1);
        let mut recording = Recording::new(Writer::within(&folder, share).map_err(|cause| cannot(&cause))?, options);
        panics::watch();
        // Exit functions run last first, and the status is added to a trace that is complete.
        watch_exit_status(folder, || {});
        exits::watch(self);
        Stray::replace_latest(None);
        let state = &mut *self.lock();
        recording.summarise(Summary::Environment(environment::describe(state)));
        state.allocator.steps = Some(Vec::new());
        state.recorder = Some(Recorder {
            device: state.kernels.memory_bytes().map(|_| recording.text(&state.kernels.name())),
            recording,
            extents: Vec::new(),
            sites: sites::Sites::default(),
            steps: Vec::new(),
            running_ops: 0,
            latest_op: None,
            last_error: None,
            errors: 0,
            rechecks: Default::default(),
            unreported: None,
        });
        self.records().store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Completes the trace now, and says if it could not be written. Otherwise that happens when the device and all its
    /// tensors have been dropped. Later ops run unrecorded.
    pub fn finish_recording(&self) -> Result<()> {
        self.records().store(false, Ordering::Relaxed);
        self.lock().end_recording(None)
    }

    /// Puts a note of the program's own into the trace, if there is one.
    pub fn mark(&self, text: &str) {
        self.record(|locked| locked.recorder.recording.mark(text.to_owned()));
    }

    /// Keeps the values of the step that is under way, so that it replays. After an optimizer's step that is the next
    /// one. Does nothing unless recording.
    pub fn keep(&self) {
        self.record(|locked| locked.with_host(|recording, host| recording.keep(host)));
    }

    fn record<T>(&self, work: impl FnOnce(&mut Locked) -> T) -> Option<T> {
        if self.records().load(Ordering::Relaxed) { self.lock().record(work) } else { None }
    }

    /// Records an error that no op raised, unless it comes from one that did. Unlike a [`Stray`], it gets a keyframe,
    /// and keeps its facts about memory and the device.
    #[track_caller]
    pub(crate) fn blame(&self, error: Error) -> Error {
        let (context, line) = (Context::current(), Location::caller());
        self.record(|locked| {
            let known = locked.recorder.last_error.as_ref();
            if !context.lowering && !known.is_some_and(|known| error.message().ends_with(&known.message)) {
                locked.recorder.write_steps(None);
                let stack = locked.recorder.stack(&context, line);
                locked.note_error(&error, None, Some(stack));
            }
        });
        error.at(context.lines(line).next())
    }
}
