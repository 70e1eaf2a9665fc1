//! The recording, as the program's threads take turns with it. Whatever goes wrong in here ends it, and never the program.

use super::Threads;
use super::bridge::Bridge;
use super::context::Context;
use super::devices::Devices;
use super::errors::{Errors, notice_device_fault};
use super::host::{Arrived, TorchHost};
use super::last_words;
use super::ops::Ops;
use super::storages::Storages;
use super::tensors::Tensors;
use crate::opening::Opening;
use gradtape_recorder::format::{Exit, Facts, Summary};
use gradtape_recorder::record::{Host, Options, Recording};
use pyo3::exceptions::{PyOSError, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

thread_local! {
    /// This thread has the recording, so any op that it runs is the recorder's own, or a signal handler's.
    static HAS_RECORDING: Cell<bool> = const { Cell::new(false) };
}

/// The parts that each follow one side of the program.
pub(super) struct Parts {
    pub ops: Ops,
    pub tensors: Tensors,
    pub errors: Errors,
}

/// A recording in progress. Only one thread at a time has it.
struct Open {
    recording: Recording,
    storages: Storages,
    devices: Devices,
    parts: Parts,
}

pub(super) struct Shared {
    bridge: Bridge,
    stop_on_harm: bool,
    ended: AtomicBool,
    /// The process is a child of a recorded one, and has not begun to train.
    dormant: AtomicBool,
    /// `None` until the first op, so that a launcher which runs none takes no rank.
    open: Mutex<Option<Open>>,
    /// Notes can be made while the recording is taken, so they wait here.
    notes: Mutex<Vec<String>>,
    has_notes: AtomicBool,
    /// The Python half has calls of regions that it could run again.
    has_regions: AtomicBool,
}

impl Shared {
    pub fn new(bridge: Bridge, stop_on_harm: bool, dormant: bool) -> Shared {
        let (ended, open, notes, has_notes, has_regions) = Default::default();
        Shared { bridge, stop_on_harm, ended, dormant: dormant.into(), open, notes, has_notes, has_regions }
    }

    pub fn bridge(&self) -> &Bridge {
        &self.bridge
    }

    pub fn open(&self, py: Python<'_>) -> PyResult<()> {
        self.exclusively(py, |open| Ok(open.replace(self.begin(py)?))).map(drop)
    }

    #[inline]
    pub fn wake_if(&self, trains: impl FnOnce() -> PyResult<bool>) -> PyResult<()> {
        if self.dormant.load(Ordering::Relaxed) && trains()? {
            self.dormant.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    pub fn ignore_this_thread(ignores: bool) -> bool {
        HAS_RECORDING.replace(ignores)
    }

    pub fn set_has_regions(&self, has_regions: bool) {
        self.has_regions.store(has_regions, Ordering::Relaxed);
    }

    pub fn note(&self, text: String) {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner).push(text);
        self.has_notes.store(true, Ordering::Relaxed);
    }

    fn begin(&self, py: Python<'_>) -> PyResult<Open> {
        let (opening, threads, memory_limit): (Opening, Py<Threads>, Option<u64>) =
            self.bridge.ask(py, "opening", ())?.extract()?;
        let options = Options { source: "torch".to_owned(), joins_out_of_place: true, ..Options::default() };
        let (recording, place) = opening.begin(options)?;
        self.bridge.ask(py, "opened", place)?;
        let (tensors, errors) = (Tensors::new(memory_limit.is_some()), Errors::new(memory_limit));
        let storages = Storages::new(py, Arc::clone(&threads.get().0))?;
        Ok(Open {
            recording,
            storages,
            devices: Devices::default(),
            parts: Parts { ops: Ops::default(), tensors, errors },
        })
    }

    /// Runs `work` with the recording to itself, turning a panic into an error. `None` if there is none to act on.
    #[inline]
    fn exclusively<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Option<Open>) -> PyResult<Option<T>>,
    ) -> PyResult<Option<T>> {
        if self.ended.load(Ordering::Relaxed) || HAS_RECORDING.replace(true) {
            return Ok(None);
        }
        let mut open = self.open.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        let ended = self.ended.load(Ordering::Relaxed);
        // A finaliser that ran now could wait for a lock whose holder is waiting for the recording.
        // SAFETY: the thread is attached to Python, here and below.
        let collects = unsafe { pyo3::ffi::PyGC_Disable() } != 0;
        let outcome = catch_unwind(AssertUnwindSafe(|| if ended { Ok(None) } else { work(&mut open) }));
        if let Some(open) = open.as_mut() {
            open.devices.submit();
            open.storages.unpin(py);
        }
        if collects {
            // SAFETY: as above.
            unsafe { pyo3::ffi::PyGC_Enable() };
        }
        drop(open);
        HAS_RECORDING.set(false);
        outcome.unwrap_or_else(|_| Err(PyRuntimeError::new_err("a bug in gradtape made it panic")))
    }

    /// Brings the recording up to date with what has happened since it was last taken.
    fn enter<'a, 'py>(&'a self, py: Python<'py>, open: &'a mut Open) -> (&'a mut Parts, Context<'a, 'py>) {
        let Open { recording, storages, devices, parts } = open;
        storages.record_frees(py, recording);
        if self.has_notes.load(Ordering::Relaxed) {
            self.has_notes.store(false, Ordering::Relaxed);
            let mut notes = self.notes.lock().unwrap_or_else(PoisonError::into_inner);
            notes.drain(..).for_each(|text| recording.summarise(Summary::Note { text }));
        }
        (parts, Context { py, bridge: &self.bridge, recording, storages, devices })
    }

    /// It raises only what the program should see: an interrupt, or the harm that it asked for.
    #[inline]
    pub fn record<'py, T>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(&mut Parts, &mut Context<'_, 'py>) -> PyResult<T>,
    ) -> PyResult<Option<T>> {
        if self.dormant.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let (mut value, mut wants_regions, mut has_begun_update) = (None, false, false);
        let is_harmed = self.exclusively(py, |open| {
            let open = match open {
                Some(open) => open,
                None => open.insert(self.begin(py)?),
            };
            let (parts, mut cx) = self.enter(py, open);
            let outcome = work(parts, &mut cx);
            value = cx.devices.set_aside(outcome);
            wants_regions = self.has_regions.load(Ordering::Relaxed) && cx.recording.wants_regions();
            has_begun_update = parts.ops.take_news_of_update();
            Self::leave(&mut cx).map(Some)
        });
        if wants_regions && is_harmed.is_ok() && self.has_regions.swap(false, Ordering::Relaxed) {
            self.bridge.ask(py, "run_regions_again", ())?;
        }
        if has_begun_update && is_harmed.is_ok() {
            self.bridge.ask(py, "update_has_begun", ())?;
        }
        match is_harmed {
            Ok(Some(true)) if self.stop_on_harm => self.bridge.ask(py, "stop_at_harm", ()).map(|_| None),
            Ok(_) => Ok(value),
            Err(error) => self.bridge.ask(py, "fault", (error,)).map(|_| None),
        }
    }

    /// Returns whether the run has been harmed.
    fn leave(cx: &mut Context) -> PyResult<bool> {
        notice_device_fault(cx)?;
        for text in cx.recording.take_notices() {
            cx.ask("tell", (text,))?;
        }
        cx.devices.take_error()?;
        match cx.recording.failure() {
            Some(failure) => Err(PyOSError::new_err(failure.to_owned())),
            None => Ok(cx.recording.take_harm()),
        }
    }

    pub fn act<'py>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(&mut Parts, &mut Context<'_, 'py>) -> PyResult<()>,
    ) -> PyResult<()> {
        self.record(py, work).map(drop)
    }

    /// For what takes nothing but the recording.
    pub fn tell(&self, py: Python<'_>, work: impl FnOnce(&mut Recording, &mut dyn Host)) -> PyResult<()> {
        self.record(py, |_, cx| {
            cx.with_host(work);
            Ok(())
        })
        .map(drop)
    }

    /// Runs on a thread of its own, before the signal ends the process.
    pub fn will_die(&self, signal: &str) {
        let lock = || self.open.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut open, mut is_in_region) = (lock(), false);
        if let Some(Open { recording, devices, parts, .. }) = open.as_mut() {
            recording.catch_up(&mut Arrived(devices));
            let (before, running) = (recording.next_event(), parts.ops.running());
            is_in_region = running.and_then(|site| recording.names().site_op(site)?.graph).is_some();
            if signal == "SIGTERM" {
                recording.summarise(Summary::Terminated { before });
            } else {
                parts.errors.note_caught(recording);
                let exit = Exit { before, signal: Some(signal.to_owned()), running, ..Exit::default() };
                recording.summarise(Summary::Exit(exit));
            }
            recording.flush();
        }
        if is_in_region && signal == "SIGABRT" {
            drop(open);
            last_words::say(|py| {
                let _ = self.bridge.ask(py, "region_aborted", ());
                lock().iter_mut().for_each(|open| open.recording.flush());
            });
            open = lock();
        }
        // The program gets no further than its next op.
        std::mem::forget(open);
    }

    pub fn end(&self) {
        self.ended.store(true, Ordering::Relaxed);
    }

    pub fn close(&self, py: Python<'_>, environment: Facts, gave_up: Option<String>) -> PyResult<Option<String>> {
        let failure = self.exclusively(py, |open| {
            self.end();
            let Some(mut open) = open.take() else { return Ok(None) };
            let (Parts { tensors, errors, .. }, mut cx) = self.enter(py, &mut open);
            if gave_up.is_none() {
                errors.last_look(tensors, &mut cx)?;
            }
            cx.catch_up();
            notice_device_fault(&mut cx)?;
            errors.note_caught(cx.recording);
            cx.recording.summarise(Summary::Environment(environment));
            let host = &mut TorchHost::new(py, &self.bridge, &mut open.storages, &mut open.devices);
            let closed = open.recording.close(gave_up, host);
            closed.notices.iter().try_for_each(|text| self.bridge.ask(py, "tell", (text,)).map(drop))?;
            Ok(closed.failure)
        });
        self.end();
        failure
    }
}
