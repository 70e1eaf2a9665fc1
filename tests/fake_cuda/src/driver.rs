//! What the whole process shares: devices, contexts, modules, registered memory, and the count of launches.

use crate::code::Kernel;
use crate::decode::decode;
use crate::device::{Command, Device, Stream};
use crate::errors::*;
use crate::execute::Launch;
use crate::memory::Flip;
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
    fn current_number(&self) -> Result<usize> {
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

    pub fn load_module(&mut self, text: &str) -> Result<usize> {
        let device = self.current_number()?;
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
        let device = self.current()?;
        device.advance(handle, 0)?;
        device.streams.remove(&handle);
        Ok(())
    }

    pub fn register(&mut self, host: Range<usize>) -> Result {
        let device = self.current_number()?;
        if host.start == 0 || host.is_empty() {
            return Err(INVALID_VALUE);
        }
        if self.registered.iter().any(|(other, _)| overlap(other, &host)) {
            return Err(ALREADY_REGISTERED);
        }
        self.registered.push((host, device));
        Ok(())
    }

    pub fn unregister(&mut self, start: usize) -> Result {
        self.current_number()?;
        let index = self.registered.iter().position(|(range, _)| range.start == start).ok_or(NOT_REGISTERED)?;
        let (range, device) = self.registered.swap_remove(index);
        let mut queued = self.devices[device].queued();
        if queued.any(|command| matches!(command, Command::Copy { host, .. } | Command::Deliver { host, .. } if overlap(host, &range))) {
            forbid("host memory is unregistered while a queued copy uses it");
        }
        Ok(())
    }

    pub fn copy(&mut self, stream: usize, host: Range<usize>, device: u64, is_upload: bool) -> Result {
        let number = self.current_number()?;
        self.devices[number].stream(stream)?;
        if host.is_empty() {
            return Ok(());
        }
        self.devices[number].check_range(device, host.len())?;
        let holds = |range: &Range<usize>| range.start <= host.start && host.end <= range.end;
        if !self.registered.iter().any(|(range, owner)| *owner == number && holds(range)) {
            forbid("an asynchronous copy uses host memory that is not registered, so it would stall");
        }
        log(format_args!("{} {}", if is_upload { "upload" } else { "download" }, host.len()));
        self.devices[number].enqueue(stream, Command::Copy { host, device, is_upload })
    }

    /// `argument` reads the one at an index, given its size.
    pub fn launch(
        &mut self,
        function: usize,
        [groups, threads]: [u32; 2],
        stream: usize,
        argument: impl Fn(usize, usize) -> Result<u64>,
    ) -> Result {
        self.current()?.stream(stream)?;
        let (module, kernel) = *self.functions.get(&function).ok_or(INVALID_HANDLE)?;
        let device = self.module(module)?.device;
        if !(1..1 << 31).contains(&groups) || !(1..=kernel.most_threads).contains(&threads) {
            return Err(INVALID_VALUE);
        }
        let arguments = kernel.parameters.iter().enumerate().map(|(index, &(_, bytes))| argument(index, bytes));
        let arguments = arguments.collect::<Result<_>>()?;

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
            arguments,
            runs_backwards: number.is_multiple_of(2),
            rounds_fma_twice: SETTINGS.unfused_device == Some(device),
            flip: injected(&SETTINGS.flip)
                .map(|bit| Flip { bit, stores_before: SETTINGS.flip_store.saturating_sub(1) }),
        };
        let fault = injected(&SETTINGS.fault);
        self.devices[device].enqueue(stream, Command::Launch { number, module, launch, fault })
    }
}
