//! What the whole process shares: devices, contexts, modules, registered memory, and the count of launches.

use crate::code::Kernel;
use crate::decode::decode;
use crate::device::{Command, Device, Stream};
use crate::errors::*;
use crate::execute::Launch;
use crate::settings::{Injection, SETTINGS, log};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

thread_local! {
    /// The thread's stack of contexts, as device numbers.
    static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) };
}

#[derive(Clone, Copy)]
struct Module {
    device: usize,
    kernels: &'static [Kernel],
}

#[derive(Clone, Copy)]
enum Recorded {
    On(usize),
    InCapture,
}

/// Every handle is a number. That of a context is one more than its device's.
#[derive(Default)]
pub struct Driver {
    pub devices: Vec<Device>,
    handles: usize,
    decoded: BTreeMap<String, &'static [Kernel]>,
    modules: BTreeMap<usize, Module>,
    /// Each with its module's handle.
    functions: BTreeMap<usize, (usize, &'static Kernel)>,
    /// Each with the device whose context registered it.
    registered: Vec<(Range<usize>, usize)>,
    /// Each with its device, and where it was last recorded.
    events: BTreeMap<usize, (usize, Recorded)>,
    launches: u64,
    launches_by_kernel: BTreeMap<&'static str, u64>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Driver {
    pub fn start() -> Result<Driver> {
        match (SETTINGS.init_error, SETTINGS.devices) {
            (0, 0) => Err(NO_DEVICE),
            (0, count) => Ok(Driver { devices: (0..count).map(|_| Device::default()).collect(), ..Driver::default() }),
            (code, _) => Err(code),
        }
    }

    fn fresh_handle(&mut self) -> usize {
        self.handles += 1;
        self.handles << 16
    }

    pub fn device(&mut self, number: i32) -> Result<&mut Device> {
        self.devices.get_mut(number as usize).ok_or(INVALID_DEVICE)
    }

    pub fn retain_context(&mut self, number: i32) -> Result<usize> {
        self.device(number)?.retained += 1;
        Ok(number as usize + 1)
    }

    pub fn release_context(&mut self, number: i32) -> Result {
        let device = self.device(number)?;
        device.retained = device.retained.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        if device.retained == 0 {
            if device.queued().next().is_some() {
                forbid("a context is destroyed while it has queued work");
            }
            device.streams.clear();
            device.memory.free_all();
            self.modules.retain(|_, module| module.device != number as usize);
            self.registered.retain(|(_, device)| *device != number as usize);
        }
        Ok(())
    }

    pub fn push_context(&mut self, context: usize) -> Result {
        let number = context.checked_sub(1).filter(|&number| number < self.devices.len()).ok_or(INVALID_CONTEXT)?;
        CONTEXTS.with_borrow_mut(|stack| stack.push(number));
        Ok(())
    }

    pub fn pop_context(&mut self) -> Result<usize> {
        CONTEXTS.with_borrow_mut(Vec::pop).map(|number| number + 1).ok_or(INVALID_CONTEXT)
    }

    /// The device of the thread's context, if that can still be used.
    pub fn current_number(&self) -> Result<usize> {
        let number = CONTEXTS.with_borrow(|stack| stack.last().copied()).ok_or(INVALID_CONTEXT)?;
        match self.devices[number] {
            Device { retained: 0, .. } => Err(CONTEXT_IS_DESTROYED),
            Device { sticky_fault: Some(code), .. } => Err(code),
            _ => Ok(number),
        }
    }

    pub fn current(&mut self) -> Result<&mut Device> {
        self.current_number().map(|number| &mut self.devices[number])
    }

    /// The device, for an allocation or the like.
    pub fn outside_captures(&mut self) -> Result<&mut Device> {
        let device = self.current()?;
        device.captures.allow_unsafe_call().map(|()| device)
    }

    fn wait_for_all(&mut self) -> Result {
        let device = self.current()?;
        device.captures.allow_wait_for(None)?;
        Vec::from_iter(device.streams.keys().copied()).into_iter().try_for_each(|stream| device.advance(stream, 0))
    }

    /// The device of a stream that the program has named.
    pub fn with_stream(&mut self, stream: usize) -> Result<&mut Device> {
        let device = self.current()?;
        device.check_stream(stream).map(|()| device)
    }

    pub fn wait(&mut self, stream: usize) -> Result {
        let device = self.with_stream(stream)?;
        device.captures.allow_wait_for(Some(stream)).and_then(|()| device.wait(stream))
    }

    /// Work that is captured does not run.
    pub fn enqueue(&mut self, stream: usize, command: Command) -> Result {
        let device = self.with_stream(stream)?;
        if device.captures.has(stream) {
            log(format_args!("captured"));
            return Ok(());
        }
        device.enqueue(stream, command)
    }

    pub fn create_event(&mut self) -> Result<usize> {
        let (device, handle) = (self.current_number()?, self.fresh_handle());
        self.events.insert(handle, (device, Recorded::On(0)));
        Ok(handle)
    }

    fn event(&mut self, handle: usize) -> Result<&mut Recorded> {
        let number = self.current_number()?;
        self.events.get_mut(&handle).filter(|(device, _)| *device == number).map(|(_, it)| it).ok_or(INVALID_HANDLE)
    }

    pub fn destroy_event(&mut self, handle: usize) -> Result {
        self.event(handle)?;
        self.events.remove(&handle);
        Ok(())
    }

    pub fn record_event(&mut self, event: usize, stream: usize) -> Result {
        let is_captured = self.with_stream(stream)?.captures.has(stream);
        *self.event(event)? = if is_captured { Recorded::InCapture } else { Recorded::On(stream) };
        self.enqueue(stream, Command::Mark(event))
    }

    pub fn wait_for_event(&mut self, event: usize) -> Result {
        let Recorded::On(stream) = *self.event(event)? else { return Err(CAPTURED_EVENT) };
        self.outside_captures()?.wait_for_event(event, stream)
    }

    pub fn load_module(&mut self, text: &str) -> Result<usize> {
        let device = self.current_number()?;
        self.wait_for_all()?;
        log(format_args!("load"));
        if !self.decoded.contains_key(text) {
            let kernels = decode(text).inspect_err(|error| eprintln!("fake CUDA: {error}")).or(Err(INVALID_PTX))?;
            self.decoded.insert(text.to_owned(), kernels.leak());
        }
        let handle = self.fresh_handle();
        self.modules.insert(handle, Module { device, kernels: self.decoded[text] });
        Ok(handle)
    }

    fn module(&self, handle: usize) -> Result<Module> {
        let device = self.current_number()?;
        self.modules.get(&handle).copied().filter(|module| module.device == device).ok_or(INVALID_HANDLE)
    }

    pub fn unload_module(&mut self, handle: usize) -> Result {
        let mut queued = self.devices[self.module(handle)?.device].queued();
        if queued.any(|command| matches!(command, Command::Launch { module, .. } if *module == handle)) {
            forbid("a module is unloaded while one of its kernels is queued");
        }
        self.modules.remove(&handle);
        self.functions.retain(|_, (module, _)| *module != handle);
        Ok(())
    }

    pub fn find_function(&mut self, module: usize, name: &str) -> Result<usize> {
        let kernel = self.module(module)?.kernels.iter().find(|kernel| kernel.name == name).ok_or(NOT_FOUND)?;
        let handle = self.fresh_handle();
        self.functions.insert(handle, (module, kernel));
        Ok(handle)
    }

    pub fn create_stream(&mut self) -> Result<usize> {
        let handle = self.fresh_handle();
        self.current()?.streams.insert(handle, Stream::default());
        Ok(handle)
    }

    pub fn destroy_stream(&mut self, handle: usize) -> Result {
        self.with_stream(handle)?.stream(handle).map(|stream| stream.is_destroyed = true)
    }

    pub fn register(&mut self, host: Range<usize>) -> Result {
        let device = self.current_number()?;
        self.outside_captures()?;
        if host.start == 0 || host.is_empty() {
            return Err(INVALID_VALUE);
        }
        if self.registered.iter().any(|(other, _)| overlap(other, &host)) {
            return Err(ALREADY_REGISTERED);
        }
        self.registered.push((host, device));
        Ok(())
    }

    pub fn map(&mut self, start: usize) -> Result<u64> {
        let (host, _) = self.registered.iter().find(|(range, _)| range.start == start).cloned().ok_or(INVALID_VALUE)?;
        Ok(self.current()?.memory.map(host))
    }

    pub fn unregister(&mut self, start: usize) -> Result {
        self.outside_captures()?;
        let index = self.registered.iter().position(|(range, _)| range.start == start).ok_or(NOT_REGISTERED)?;
        let (range, device) = self.registered.swap_remove(index);
        let device = &mut self.devices[device];
        let reaches_it = |command: &Command| match command {
            Command::Copy { host, .. } => overlap(host, &range),
            Command::Deliver(stores) => stores.iter().any(|(address, _)| range.contains(address)),
            _ => false,
        };
        if device.memory.unmap(start).is_some_and(|address| device.uses(address)) || device.queued().any(reaches_it) {
            forbid("host memory is unregistered while queued work uses it");
        }
        Ok(())
    }

    pub fn before_a_fork(&self) {
        if self.registered.iter().any(|(pages, _)| crate::fork::is_inherited(pages)) {
            forbid("a fork shares pinned memory with its child, so that the next write moves it away from the device");
        }
    }

    pub fn copy(&mut self, stream: usize, host: Range<usize>, device: u64, is_upload: bool) -> Result {
        let number = self.current_number()?;
        self.with_stream(stream)?;
        if host.is_empty() {
            return Ok(());
        }
        self.devices[number].check_range(device, host.len())?;
        let holds = |range: &Range<usize>| range.start <= host.start && host.end <= range.end;
        if !self.registered.iter().any(|(range, owner)| *owner == number && holds(range)) {
            forbid("an asynchronous copy uses host memory that is not registered, so it would stall");
        }
        log(format_args!("{} {}", if is_upload { "upload" } else { "download" }, host.len()));
        self.enqueue(stream, Command::Copy { host, device, is_upload })
    }

    /// `argument` fills in the one at an index.
    pub fn launch(
        &mut self,
        function: usize,
        [groups, threads]: [u32; 2],
        stream: usize,
        argument: impl Fn(usize, &mut [u8]) -> Result,
    ) -> Result {
        self.with_stream(stream)?;
        let (module, kernel) = *self.functions.get(&function).ok_or(INVALID_HANDLE)?;
        let device = self.module(module)?.device;
        if !(1..1 << 31).contains(&groups) || !(1..=kernel.most_threads).contains(&threads) {
            return Err(INVALID_VALUE);
        }
        let mut constants = kernel.constants.clone();
        kernel.parameters.iter().enumerate().try_for_each(|(index, at)| argument(index, &mut constants[at.clone()]))?;

        let of_kernel = self.launches_by_kernel.entry(&kernel.name).or_default();
        *of_kernel += 1;
        self.launches += 1;
        let number = self.launches;
        log(format_args!("launch {number} {} {groups}", kernel.name));
        let injected = |injection: &Option<Injection>| injection.as_ref()?.at(number, &kernel.name, *of_kernel);
        if let Some(code) = injected(&SETTINGS.refuse) {
            return Err(code);
        }
        let launch = Launch {
            kernel,
            groups,
            threads,
            constants,
            runs_backwards: number.is_multiple_of(2),
            rounds_fma_twice: SETTINGS.unfused_device == Some(device),
            flip: injected(&SETTINGS.flip),
        };
        let fault = injected(&SETTINGS.fault);
        self.enqueue(stream, Command::Launch { module, launch, fault })
    }
}
