//! One device with its primary context: the streams, and what becomes of their commands.

use crate::errors::{ILLEGAL_ADDRESS, INVALID_HANDLE, INVALID_VALUE, Result, forbid, is_sticky};
use crate::execute::{Interpreter, Launch, Trap};
use crate::memory::{Memory, share_an_allocation};
use crate::settings::{SETTINGS, log};
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

pub enum Command {
    Launch {
        number: u64,
        module: usize,
        launch: Launch<'static>,
        fault: Option<u32>,
    },
    Copy {
        host: Range<usize>,
        device: u64,
        is_upload: bool,
    },
    /// A download that has read its bytes already.
    Deliver {
        host: Range<usize>,
        bytes: Vec<u8>,
    },
    /// A command that has failed already.
    Report(u32, bool),
}

#[derive(Default)]
pub struct Stream {
    queue: VecDeque<Command>,
    /// A fault that is not sticky, until a wait reports it.
    unreported: Option<u32>,
}

#[derive(Default)]
pub struct Device {
    pub retained: u64,
    pub sticky_fault: Option<u32>,
    pub memory: Memory,
    pub streams: BTreeMap<usize, Stream>,
    interpreter: Interpreter,
}

impl Device {
    pub fn stream(&mut self, handle: usize) -> Result<&mut Stream> {
        if handle == 0 {
            forbid("the default stream is used, which would wait for the program's other work");
        }
        self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    pub fn queued(&self) -> impl Iterator<Item = &Command> {
        self.streams.values().flat_map(|stream| &stream.queue)
    }

    pub fn enqueue(&mut self, stream: usize, command: Command) -> Result {
        let held = match command {
            Command::Copy { host, device, is_upload: false } if SETTINGS.shares_main_memory => {
                let bytes = self.memory.range(device, host.len()).ok_or(INVALID_VALUE)?.to_vec();
                Some(Command::Deliver { host, bytes })
            }
            _ if SETTINGS.shares_main_memory => {
                self.run(command).err().map(|(code, sticks)| Command::Report(code, sticks))
            }
            _ => Some(command),
        };
        self.stream(stream)?.queue.extend(held);
        self.advance(stream, SETTINGS.lag)
    }

    pub fn wait(&mut self, stream: usize) -> Result {
        self.advance(stream, 0)?;
        self.sticky_fault.or(self.stream(stream)?.unreported.take()).map_or(Ok(()), Err)
    }

    pub fn free(&mut self, address: u64) -> Result {
        let is_in_use = self.queued().any(|command| match command {
            Command::Launch { launch, .. } => launch.arguments.iter().any(|&it| share_an_allocation(it, address)),
            Command::Copy { device, .. } => share_an_allocation(*device, address),
            Command::Deliver { .. } | Command::Report(..) => false,
        });
        if is_in_use {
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
            match self.run(command) {
                Ok(()) => {}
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
            Command::Deliver { host, bytes } => {
                let to = std::ptr::with_exposed_provenance_mut::<u8>(host.start);
                // SAFETY: as above.
                unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                Ok(())
            }
            Command::Report(code, sticks) => Err((code, sticks)),
            Command::Launch { number, mut launch, fault, .. } => {
                let outcome = match fault {
                    Some(code) => Err((code, SETTINGS.sticky.unwrap_or(is_sticky(code)))),
                    None => self.interpret(number, &mut launch).map_err(|code| (code, true)),
                };
                outcome.inspect_err(|(code, _)| log(format_args!("fault {number} {code}")))
            }
        }
    }

    fn interpret(&mut self, number: u64, launch: &mut Launch) -> Result {
        let (name, was_to_flip) = (&launch.kernel.name, launch.flip.is_some());
        match self.interpreter.run(launch, &mut self.memory) {
            Ok(instructions) => log(format_args!("ran {number} {instructions}")),
            Err(Trap::Access { code, line, group, thread }) => {
                eprintln!("fake CUDA: error {code} in {name}, line {line}, group {group}, thread {thread}");
                return Err(code);
            }
            Err(Trap::MissedBarrier { line, group }) => {
                forbid(&format!("in {name}, some threads of group {group} miss the barrier on line {line}"))
            }
        }
        if was_to_flip && launch.flip.is_none() {
            log(format_args!("flip {number}"));
        }
        Ok(())
    }
}
