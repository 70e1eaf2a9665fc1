//! Errors of ops, of the program and of devices, and the ways in which a process ends.

use super::context::Context;
use super::shortage::{Shortages, refusal_in};
use super::tensors::Tensors;
use gradtape_recorder::format::{DeviceFault, EventId, Exit, MemoryFault, NameId, Raised, Summary};
use gradtape_recorder::record::{OpNumber, Recording};
use pyo3::prelude::*;

#[derive(Default)]
pub(super) struct Errors {
    shortages: Shortages,
    /// The last op that raised since the last update, and its message.
    latest: Option<(OpNumber, String)>,
    /// The latest refusal of an op, which is in the trace as caught and may yet end the program.
    refusal: Option<(EventId, Box<MemoryFault>)>,
}

/// If the recorder has met a sticky error, records it in place of giving up. The program meets it at its own next call.
pub(super) fn notice_device_fault(cx: &mut Context) -> PyResult<()> {
    let Some((code, message)) = cx.devices.take_fault(cx.py)? else { return Ok(()) };
    cx.catch_up();
    let (library, last_finished) = ("cuda".to_owned(), cx.recording.last_finished(true));
    let device = Some(DeviceFault { library, code, sticky: true, last_finished, ..DeviceFault::default() });
    write(Raised { class: "AcceleratorError".to_owned(), message, device, ..Raised::default() }, cx.recording);
    Ok(())
}

fn write(raised: Raised, recording: &mut Recording) {
    recording.summarise(Summary::Error(Raised { before: recording.next_event(), ..raised }));
    recording.flush();
}

impl Errors {
    pub fn new(memory_limit: Option<u64>) -> Errors {
        Errors { shortages: Shortages::under(memory_limit), ..Errors::default() }
    }

    /// Takes back a result that would pass the limit, and puts PyTorch's own kind of error in its place.
    #[inline]
    pub fn enforce_limit<'py>(
        &self,
        site: NameId,
        result: &mut PyResult<Bound<'py, PyAny>>,
        tensors: &mut Tensors,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<Option<MemoryFault>> {
        self.shortages.enforce_limit(site, result, tensors, cx)
    }

    /// A refusal of memory counts as caught until it is seen to end the program.
    pub fn op_raised(
        &mut self,
        op: OpNumber,
        message: String,
        over_limit: Option<MemoryFault>,
        tensors: &mut Tensors,
        cx: &mut Context,
    ) -> PyResult<()> {
        if let Some(fault) = over_limit.map_or_else(|| refusal_in(&message, cx), |fault| Ok(Some(fault)))? {
            let memory = Some(self.shortages.refuse(Some(op), fault, tensors, cx)?);
            let (op, class, message) = (cx.recording.event_of(op), "OutOfMemoryError".to_owned(), message.clone());
            self.refusal = op.zip(memory.clone());
            write(Raised { class, message, op, caught: true, memory, ..Raised::default() }, cx.recording);
        }
        self.latest = Some((op, message));
        Ok(())
    }

    pub fn optimizer_stepped(&mut self, tensors: &mut Tensors, cx: &mut Context) -> PyResult<()> {
        self.latest = None;
        self.shortages.watch_growth(tensors, cx)
    }

    /// A `caught` error may yet come again, as the one that ends the program.
    pub fn raised(&mut self, mut raised: Raised, tensors: &mut Tensors, cx: &mut Context) -> PyResult<()> {
        // A device's fault goes first, with the op that it was running.
        cx.catch_up();
        notice_device_fault(cx)?;
        // PyTorch may add a heading to an op's message, or raise it again as a new object.
        let op = self.latest.as_ref().filter(|(_, own)| raised.message.contains(own.as_str()));
        raised.op = op.and_then(|(op, _)| cx.recording.event_of(*op));
        let is_refusal = self.refusal.as_ref().is_some_and(|(op, _)| raised.op == Some(*op));
        if raised.caught && is_refusal {
            return Ok(());
        }
        raised.memory = match self.refusal.take().filter(|_| is_refusal) {
            Some((_, fault)) => Some(fault),
            None => {
                refusal_in(&raised.message, cx)?.map(|it| self.shortages.refuse(None, it, tensors, cx)).transpose()?
            }
        };
        // The replay of a refusal needs no values.
        if raised.memory.is_some() {
            write(raised, cx.recording);
        } else {
            cx.with_host(|recording, host| recording.raised(raised, host));
            cx.recording.flush();
        }
        Ok(())
    }

    pub fn exiting(&self, exit: Exit, cx: &mut Context) {
        match self.latest {
            Some(_) if exit.signal.is_none() => cx.with_host(|recording, host| recording.keep_for_error(host)),
            _ => cx.catch_up(),
        }
        cx.recording.summarise(Summary::Exit(Exit { before: cx.recording.next_event(), ..exit }));
    }

    /// Call as the process ends. Only its exit status tells whether it got over the error.
    pub fn note_caught(&mut self, recording: &mut Recording) {
        if let Some((op, message)) = self.latest.take()
            && let op @ Some(_) = recording.event_of(op)
        {
            let (before, class) = (recording.next_event(), "An error".to_owned());
            recording.summarise(Summary::Caught(Raised { before, class, message, op, ..Raised::default() }));
        }
    }

    /// Call before a recording ends that has not given up.
    pub fn last_look(&mut self, tensors: &mut Tensors, cx: &mut Context) -> PyResult<()> {
        self.shortages.look_for_variables_if_grown(tensors, cx)?;
        cx.devices.allocator().drain(None, cx.py, cx.bridge, cx.recording).map(drop)
    }
}
