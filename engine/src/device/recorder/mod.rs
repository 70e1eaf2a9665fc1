//! A device's recording, with the errors and the allocator's steps that wait for an op to belong to.

mod host;
mod panics;
mod sites;

pub use sites::embed_source;

use crate::allocator::{Memory, Step};
use crate::context::{Context, Line, Link};
use crate::error::Stray;
use crate::{Error, Result};
use gradtape_kernels::{self as kernels, Address, DeviceError, Fault};
use gradtape_recorder::format::*;
use gradtape_recorder::record::{Call, Handle, Host, OpNumber, Recording, Running};
use host::DeviceMemory;
use sites::Sites;
use std::hash::{BuildHasher, RandomState};

/// A search for the largest batch that fits may fail many times, and each failure's keyframe holds the model.
const MOST_ERRORS_KEPT: u32 = 16;

pub(crate) struct Recorder {
    recording: Recording,
    /// `None` for the CPU.
    device: Option<NameId>,
    /// The address and size of each storage, by handle.
    extents: Vec<(Address, u64)>,
    sites: Sites,
    /// What the allocator has done during the running ops, each step with its storage once that is known.
    steps: Vec<(AllocatorEvent, Option<Handle>)>,
    running_ops: u32,
    latest_op: Option<Link>,
    /// An error that no op has followed. If none does, it is what ended the run.
    last_error: Option<Raised>,
    errors: u32,
    rechecks: Sampler,
    unreported: Option<Box<Fault>>,
}

/// Picks other ops in every run, and leaves the program's random numbers alone.
struct Sampler {
    share: f64,
    seed: RandomState,
    ops: u64,
}

/// The recorder with what it needs of its device.
pub(crate) struct Locked<'a> {
    recorder: &'a mut Recorder,
    kernels: &'a mut dyn kernels::Device,
    memory: Memory,
}

pub(crate) fn say(text: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "gradtape: {text}");
}

/// Asked at the start and again at the end, since a GPU's health is among them.
pub(crate) fn device_facts(kernels: &dyn kernels::Device) -> Facts {
    let device = kernels.name();
    kernels.facts().into_iter().map(|(name, value)| (format!("{device}.{name}"), value)).collect()
}

impl Recorder {
    pub fn new(mut recording: Recording, kernels: &dyn kernels::Device, recheck_share: f64) -> Recorder {
        panics::watch();
        Stray::replace_latest(None);
        Recorder {
            device: kernels.memory_bytes().map(|_| recording.text(&kernels.name())),
            recording,
            extents: Vec::new(),
            sites: Sites::default(),
            steps: Vec::new(),
            running_ops: 0,
            latest_op: None,
            last_error: None,
            errors: 0,
            rechecks: Sampler { share: recheck_share, seed: RandomState::new(), ops: 0 },
            unreported: None,
        }
    }

    pub fn lock<'a>(&'a mut self, kernels: &'a mut dyn kernels::Device, memory: Memory) -> Locked<'a> {
        Locked { recorder: self, kernels, memory }
    }

    /// The steps wait to learn their op, and their storage unless it is given.
    pub fn note_steps(&mut self, steps: impl Iterator<Item = Step>, capacity: u64, handle: Option<Handle>) {
        let (device, stream, op, storage) = (self.device, 0, None, None);
        self.steps.extend(steps.map(|Step { action, address, bytes, requested_bytes }| {
            let capacity_bytes = (action == AllocatorAction::Refused).then_some(capacity);
            let step =
                AllocatorEvent { action, device, address, bytes, requested_bytes, capacity_bytes, stream, op, storage };
            (step, handle)
        }));
    }

    fn write_steps(&mut self, op: Option<OpNumber>) {
        for (step, storage) in self.steps.drain(..) {
            self.recording.allocator_event(step, op, storage);
        }
    }

    pub fn take_fault(&mut self, kernels: &mut dyn kernels::Device) -> Result<()> {
        if self.recording.waits_for_each_op() {
            kernels.wait()?;
        }
        self.unreported.take().map_or(Ok(()), |fault| Err(DeviceError::Fault(fault).into()))
    }

    /// Completes the trace, and gives the reason if that failed.
    pub fn close(
        mut self,
        gave_up: Option<String>,
        kernels: &mut dyn kernels::Device,
        memory: Memory,
    ) -> Option<String> {
        self.write_steps(None);
        self.lock(kernels, memory).last_look();
        self.recording.summarise(Summary::Environment(device_facts(kernels)));
        if let Some(raised) = self.ending() {
            self.recording.summarise(Summary::Error(raised));
        }
        let Recorder { recording, extents, mut unreported, .. } = self;
        let closed =
            recording.close(gave_up, &mut DeviceMemory { extents: &extents, kernels, unreported: &mut unreported });
        closed.notices.into_iter().for_each(say);
        closed.failure
    }

    /// What ended the run: a panic, unless it only unwraps an error, or else an error that no op has followed.
    fn ending(&mut self) -> Option<Raised> {
        let Recorder { recording, sites, .. } = self;
        let before = recording.next_event();
        let stray = Stray::replace_latest(None).map(|Stray { kind, message, context, line }| {
            let stack = Some(sites.stack(recording, &context, line));
            Raised { before, class: kind.class(), message, stack, ..Raised::default() }
        });
        let panic = panics::unwinding().map(|panics::Panic { message, place }| {
            let frame = place.map(|(file, line)| sites.frame(recording, &file, line));
            let stack = frame.map(|frame| recording.intern(Name::Stack(vec![frame])));
            Raised { before, class: "Panic".to_owned(), message, stack, ..Raised::default() }
        });
        match (self.last_error.take().or(stray), panic) {
            (Some(error), Some(panic)) if !panic.message.contains(&error.message) => Some(panic),
            (error, panic) => error.or(panic),
        }
    }

    /// The errors that follow a sticky one only repeat it.
    fn has_lost_device(&self) -> bool {
        self.last_error.as_ref().and_then(|raised| raised.device.as_ref()).is_some_and(|fault| fault.sticky)
    }
}

impl Locked<'_> {
    pub fn recording(&mut self) -> &mut Recording {
        &mut self.recorder.recording
    }

    pub fn with_host<T>(&mut self, work: impl FnOnce(&mut Recording, &mut dyn Host) -> T) -> T {
        let Recorder { recording, extents, unreported, .. } = self.recorder;
        work(recording, &mut DeviceMemory { extents, kernels: self.kernels, unreported })
    }

    /// `op` is an address that stands for what `define` gives.
    pub fn site(&mut self, op: usize, define: impl FnOnce() -> OpDef, context: &Context, line: Line) -> NameId {
        self.recorder.sites.site(&mut self.recorder.recording, op, define, context, line)
    }

    /// The site of something that the program does which is no op.
    pub fn site_of(&mut self, name: &'static str, context: &Context, line: Line) -> NameId {
        self.site(name.as_ptr().addr(), || OpDef { name: name.to_owned(), ..OpDef::default() }, context, line)
    }

    /// `block` is the allocator's, if the storage has one.
    pub fn new_storage(&mut self, address: Address, bytes: u64, block: Option<u64>) -> Handle {
        let Recorder { recording, extents, steps, device, .. } = self.recorder;
        let handle = recording.new_storage(bytes, *device);
        extents.resize(extents.len().max(handle.index() + 1), (address, bytes));
        extents[handle.index()] = (address, bytes);
        let made_it = |step: &AllocatorEvent| step.action == AllocatorAction::BlockAlloc && Some(step.address) == block;
        if let Some((_, named)) = steps.iter_mut().rfind(|(step, _)| made_it(step)) {
            *named = Some(handle);
        }
        handle
    }

    pub fn free_storage(&mut self, handle: Option<Handle>) {
        let recorder = &mut *self.recorder;
        if recorder.running_ops == 0 {
            recorder.write_steps(None);
        }
        if let Some(handle) = handle {
            // The handle may be another storage's by the time that these are written.
            recorder.steps.iter_mut().for_each(|(_, named)| _ = named.take_if(|named| *named == handle));
            recorder.recording.free_storage(handle);
        }
    }

    /// What the allocator has done since the last op was for this one.
    pub fn allocated_for(&mut self, op: OpNumber) {
        self.recorder.write_steps(Some(op));
    }

    pub fn op_begins(&mut self, call: Box<Call>) -> Running {
        self.recorder.write_steps(None);
        let running = self.with_host(|recording, host| recording.op_begins(call, host));
        if !self.recorder.has_lost_device() {
            // An op follows the error, so the program caught it. Only a want of memory is then worth telling.
            if let Some(raised) = self.recorder.last_error.take().filter(|raised| raised.memory.is_some()) {
                self.recording().summarise(Summary::Error(Raised { caught: true, ..raised }));
            }
        }
        Stray::replace_latest(None);
        self.recorder.running_ops += 1;
        running
    }

    pub fn op_ends(&mut self, mut running: Running, error: Option<&Error>) -> Link {
        running.error = error.map(|error| error.message().to_owned());
        let site = running.site();
        let op = self.with_host(|recording, host| recording.op_ends(running, host));
        self.allocated_for(op);
        if let Some(error) = error {
            self.note_error(error, Some(op), None);
        }
        self.recorder.running_ops -= 1;
        *self.recorder.latest_op.insert((op, site))
    }

    pub fn latest_op(&self) -> Option<Link> {
        self.recorder.latest_op
    }

    /// Whether the op that has just run is to be run a second time.
    pub fn picks_for_recheck(&mut self) -> bool {
        let Sampler { share, seed, ops } = &mut self.recorder.rechecks;
        *ops += 1;
        *share > 0.0 && seed.hash_one(*ops) as f64 <= *share * u64::MAX as f64
    }

    /// Notes an error that no op raised, unless it comes from one that did.
    pub fn blame(&mut self, error: &Error, context: &Context, line: Line) {
        if !self.recorder.last_error.as_ref().is_some_and(|known| error.message().ends_with(&known.message)) {
            self.recorder.write_steps(None);
            let stack = self.recorder.sites.stack(&mut self.recorder.recording, context, line);
            self.note_error(error, None, Some(stack));
        }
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
