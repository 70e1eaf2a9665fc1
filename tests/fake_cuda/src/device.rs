//! One device with its primary context: the streams, and what becomes of their commands.

use crate::capture::Captures;
use crate::errors::{ILLEGAL_ADDRESS, INVALID_HANDLE, INVALID_VALUE, Result, forbid, is_sticky};
use crate::execute::{Interpreter, Launch, Trap};
use crate::memory::{Memory, share_an_allocation};
use crate::settings::SETTINGS;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

pub enum Command {
    Launch {
        module: usize,
        launch: Launch<'static>,
        fault: Option<u32>,
    },
    Copy {
        host: Range<usize>,
        device: u64,
        is_upload: bool,
    },
    Fill {
        device: u64,
        value: u8,
        bytes: usize,
    },
    /// What a download or a kernel that has run already leaves in main memory, by address.
    Deliver(Vec<(usize, Vec<u8>)>),
    /// The place of an event.
    Mark(usize),
    /// A command that has failed already.
    Report(u32, bool),
}

#[derive(Default)]
pub struct Stream {
    queue: VecDeque<Command>,
    /// A fault that is not sticky, until a wait reports it.
    unreported: Option<u32>,
    /// Its work goes on, but its handle must not be used.
    pub is_destroyed: bool,
}

#[derive(Default)]
pub struct Device {
    pub captures: Captures,
    pub retained: u64,
    pub sticky_fault: Option<u32>,
    pub memory: Memory,
    pub streams: BTreeMap<usize, Stream>,
    interpreter: Interpreter,
}

fn deliver(stores: Vec<(usize, Vec<u8>)>) {
    for (address, bytes) in stores {
        // SAFETY: the range is registered, and so is the caller's to keep valid. It cannot be unregistered before this.
        unsafe {
            std::ptr::with_exposed_provenance_mut::<u8>(address).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        };
    }
}

impl Device {
    /// For a handle that the program has given. The driver would follow a dead one, and crash or worse.
    pub fn check_stream(&mut self, handle: usize) -> Result {
        if self.stream(handle)?.is_destroyed {
            forbid("a stream is used after it was destroyed");
        }
        Ok(())
    }

    /// The default stream is always there.
    pub fn stream(&mut self, handle: usize) -> Result<&mut Stream> {
        self.streams.entry(0).or_default();
        self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    pub fn queued(&self) -> impl Iterator<Item = &Command> {
        self.streams.values().flat_map(|stream| &stream.queue)
    }

    pub fn enqueue(&mut self, stream: usize, command: Command) -> Result {
        let held = match command {
            Command::Copy { host, device, is_upload: false } if SETTINGS.shares_main_memory => {
                let bytes = self.memory.range(device, host.len()).ok_or(INVALID_VALUE)?.to_vec();
                Command::Deliver(vec![(host.start, bytes)])
            }
            Command::Launch { .. } | Command::Copy { .. } | Command::Fill { .. } if SETTINGS.shares_main_memory => {
                let (outcome, stores) = (self.run(command), std::mem::take(&mut self.memory.in_transit));
                outcome.map_or_else(|(code, sticks)| Command::Report(code, sticks), |()| Command::Deliver(stores))
            }
            _ => command,
        };
        self.stream(stream)?.queue.push_back(held);
        self.advance(stream, SETTINGS.lag)
    }

    fn wait_until(&mut self, stream: usize, left: usize) -> Result {
        self.advance(stream, left)?;
        self.sticky_fault.or(self.stream(stream)?.unreported.take()).map_or(Ok(()), Err)
    }

    pub fn wait(&mut self, stream: usize) -> Result {
        self.wait_until(stream, 0)
    }

    /// The work after it stays queued.
    pub fn wait_for_event(&mut self, event: usize, stream: usize) -> Result {
        let queue = &self.stream(stream)?.queue;
        let after = queue.iter().rev().take_while(|command| !matches!(command, Command::Mark(it) if *it == event));
        let left = after.count();
        self.wait_until(stream, left)
    }

    /// Whether queued work has this address, or another in its allocation.
    pub fn uses(&self, address: u64) -> bool {
        let is_beside = |word: &[u8; 8]| share_an_allocation(u64::from_le_bytes(*word), address);
        self.queued().any(|command| match command {
            Command::Launch { launch, .. } => launch
                .kernel
                .parameters
                .iter()
                .any(|at| launch.constants[at.clone()].as_chunks().0.iter().any(is_beside)),
            Command::Copy { device, .. } | Command::Fill { device, .. } => share_an_allocation(*device, address),
            Command::Deliver(_) | Command::Mark(_) | Command::Report(..) => false,
        })
    }

    pub fn free(&mut self, address: u64) -> Result {
        if self.uses(address) {
            forbid("device memory is freed while queued work uses it");
        }
        self.memory.free(address)
    }

    pub fn check_range(&mut self, address: u64, bytes: usize) -> Result {
        self.memory.range(address, bytes).map(drop).ok_or(INVALID_VALUE)
    }

    /// Runs commands until at most `lag` are left. Their faults are kept for a later call.
    pub fn advance(&mut self, stream: usize, lag: usize) -> Result {
        while self.stream(stream)?.queue.len() > lag {
            let command = self.stream(stream)?.queue.pop_front().expect("the queue is not empty");
            let (outcome, stores) = (self.run(command), std::mem::take(&mut self.memory.in_transit));
            match outcome {
                Ok(()) => deliver(stores),
                Err((code, true)) => {
                    self.sticky_fault = Some(code);
                    self.streams.values_mut().for_each(|stream| stream.queue.clear());
                    self.memory.free_all();
                }
                Err((code, false)) => _ = self.stream(stream)?.unreported.get_or_insert(code),
            }
        }
        Ok(())
    }

    /// A failure is a code, and whether it is sticky.
    fn run(&mut self, command: Command) -> std::result::Result<(), (u32, bool)> {
        match command {
            Command::Copy { host, device, is_upload } => {
                let device = self.memory.range(device, host.len()).ok_or((ILLEGAL_ADDRESS, true))?.as_mut_ptr();
                let start = std::ptr::with_exposed_provenance_mut(host.start);
                let (from, to) = if is_upload { (start, device) } else { (device, start) };
                // SAFETY: the device's range was just checked. The host's is registered, and so is the caller's to
                // keep valid, and it cannot be unregistered while this copy is queued.
                unsafe { to.copy_from_nonoverlapping(from, host.len()) };
                Ok(())
            }
            Command::Fill { device, value, bytes } => {
                self.memory.range(device, bytes).map(|range| range.fill(value)).ok_or((ILLEGAL_ADDRESS, true))
            }
            Command::Deliver(stores) => {
                deliver(stores);
                Ok(())
            }
            Command::Mark(_) => Ok(()),
            Command::Report(code, sticks) => Err((code, sticks)),
            Command::Launch { fault: Some(code), .. } => Err((code, SETTINGS.sticky.unwrap_or(is_sticky(code)))),
            Command::Launch { mut launch, .. } => self.interpret(&mut launch).map_err(|code| (code, true)),
        }
    }

    fn interpret(&mut self, launch: &mut Launch) -> Result {
        let name = &launch.kernel.name;
        self.interpreter.run(launch, &mut self.memory).map_err(|trap| match trap {
            Trap::Access { code, line, group, thread } => {
                eprintln!("fake CUDA: error {code} in {name}, line {line}, group {group}, thread {thread}");
                code
            }
            Trap::MissedBarrier { line, group } => {
                forbid(&format!("in {name}, some threads of group {group} miss the barrier on line {line}"))
            }
        })
    }
}
