//! The object that Python talks to. `gradtape/_native.pyi` has its methods.

use super::names::{self, SiteFacts};
use super::storages::{ArrayHost, Storages};
use super::{ArrayStorage, ArrayView, arguments};
use crate::naming::{Line, intern_stack};
use crate::opening::Opening;
use crate::termination::before_a_signal_kills;
use gradtape_recorder::format::{Access, Arg, Exit, Facts, MemoryFault, NameId, Raised, Repeat, Role, Summary};
use gradtape_recorder::record::{OpNumber, Operand, Options, Produced, Recording, Route};
use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::PyTuple;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, PoisonError};

/// The bytes that were asked for, and the device with its capacity.
type Refusal = (u64, Option<String>, Option<u64>);

#[pyclass(frozen, module = "gradtape._native")]
pub struct RecordedOp(OpNumber);

#[pyclass(frozen, module = "gradtape._native")]
pub struct ArrayRecorder {
    open: Mutex<Option<(Recording, Storages)>>,
    /// The attempt, the rank and the number of ranks.
    #[pyo3(get)]
    place: (u32, u32, u32),
}

fn operand(view: &Bound<'_, ArrayView>) -> Operand {
    view.get().operand.clone()
}

fn role(name: &str) -> PyResult<Role> {
    serde_json::from_value(name.into()).map_err(|error| PyValueError::new_err(error.to_string()))
}

impl ArrayRecorder {
    fn with<T>(&self, py: Python<'_>, work: impl FnOnce(&mut Recording, &mut ArrayHost) -> PyResult<T>) -> PyResult<T> {
        let mut open = self.open.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        let (recording, storages) = open.as_mut().ok_or_else(|| PyOSError::new_err("the recording has ended"))?;
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            storages.begin_call().into_iter().for_each(|storage| recording.free_storage(storage));
            let mut host = ArrayHost::new(py, storages);
            let value = work(recording, &mut host);
            host.error.map_or(value, Err)
        }));
        outcome.unwrap_or_else(|_| Err(PyRuntimeError::new_err("a bug in gradtape made it panic")))
    }

    fn tell(&self, py: Python<'_>, work: impl FnOnce(&mut Recording, &mut ArrayHost)) -> PyResult<()> {
        self.with(py, |recording, host| {
            work(recording, host);
            Ok(())
        })
    }

    /// Runs on a thread of its own, before the signal ends the process.
    fn will_die(&self, signal: &str) {
        if let Some((recording, _)) = self.open.lock().unwrap_or_else(PoisonError::into_inner).as_mut() {
            let before = recording.next_event();
            recording.summarise(match signal {
                "SIGTERM" => Summary::Terminated { before },
                _ => Summary::Exit(Exit { before, signal: Some(signal.to_owned()), ..Exit::default() }),
            });
            recording.flush();
        }
    }
}

#[pymethods]
impl ArrayRecorder {
    #[new]
    fn new(source: String, opening: Opening) -> PyResult<ArrayRecorder> {
        let (recording, place) = opening.begin(Options { source, ..Options::default() })?;
        Ok(ArrayRecorder { open: Mutex::new(Some((recording, Storages::new()))), place })
    }

    fn stack(&self, py: Python<'_>, frames: Vec<Line>) -> PyResult<u32> {
        self.with(py, |recording, _| Ok(intern_stack(frames, recording).0))
    }

    fn site(&self, py: Python<'_>, site: SiteFacts) -> PyResult<u32> {
        self.with(py, |recording, _| Ok(site.intern(recording).0))
    }

    fn graph(
        &self,
        py: Python<'_>,
        nodes: Vec<(u32, Vec<u32>)>,
        results: Vec<Option<u32>>,
        closed: Option<String>,
    ) -> PyResult<u32> {
        self.with(py, |recording, _| Ok(recording.intern(names::graph(nodes, results, closed)).0))
    }

    fn storage(&self, py: Python<'_>, memory: Py<PyAny>, bytes: u64, device: Option<&str>) -> PyResult<ArrayStorage> {
        self.with(py, |recording, host| {
            let device = device.map(|device| recording.text(device));
            Ok(host.add(recording.new_storage(bytes, device), memory, bytes))
        })
    }

    /// An op that has run.
    #[pyo3(signature = (site, args, outputs, iteration=None, error=None))]
    fn op<'py>(
        &self,
        site: u32,
        args: &Bound<'py, PyTuple>,
        outputs: Vec<Bound<'py, ArrayView>>,
        iteration: Option<u64>,
        error: Option<String>,
    ) -> PyResult<RecordedOp> {
        self.with(args.py(), |recording, host| {
            let mut call = recording.new_call(NameId(site));
            call.op.iteration = iteration;
            args.iter().try_for_each(|value| arguments::add(&mut call, &value, recording))?;
            let mut running = recording.op_begins(call, host);
            outputs.iter().for_each(|view| running.add_output(operand(view), Produced::Result, None));
            running.error = error;
            Ok(RecordedOp(recording.op_ends(running, host)))
        })
    }

    /// One op that gives each target the values of its source.
    fn assign<'py>(
        &self,
        py: Python<'py>,
        site: u32,
        targets: Vec<Bound<'py, ArrayView>>,
        sources: Vec<Bound<'py, ArrayView>>,
    ) -> PyResult<()> {
        self.tell(py, |recording, host| {
            let mut call = recording.new_call(NameId(site));
            for (views, access) in [(&targets, Access::Overwrite), (&sources, Access::Read)] {
                call.op.args.push(Arg::List(views.len() as u32));
                for (at, view) in (0..).zip(views) {
                    call.op.args.push(Arg::Tensor);
                    call.add_input(operand(view), access, Some(at));
                }
            }
            let mut running = recording.op_begins(call, host);
            for (at, (target, source)) in (0..).zip(targets.iter().zip(&sources)) {
                host.share(operand(target).storage, operand(source).storage);
                running.add_output(operand(target), Produced::Written, Some(at));
            }
            recording.op_ends(running, host);
        })
    }

    fn label(&self, view: &Bound<'_, ArrayView>, role_name: &str, name: &str) -> PyResult<()> {
        let role = role(role_name)?;
        self.tell(view.py(), |recording, host| recording.new_state(operand(view), role, name, host))
    }

    /// A result goes to the program, at this site.
    fn leaves(&self, view: &Bound<'_, ArrayView>, site: u32) -> PyResult<()> {
        self.tell(view.py(), |recording, host| {
            if recording.hand_out(&operand(view), Route::List, None, host) {
                recording.exit(NameId(site), operand(view), Route::List, host);
            }
        })
    }

    fn model_called(&self, py: Python<'_>, model: usize) -> PyResult<()> {
        self.tell(py, |recording, host| recording.model_called(model, model, host))
    }

    fn backward_begins<'py>(&self, py: Python<'py>, site: u32, losses: Vec<Bound<'py, ArrayView>>) -> PyResult<()> {
        let losses = losses.iter().map(operand).collect();
        self.tell(py, |recording, host| recording.backward_begins(NameId(site), losses, host))
    }

    fn loss_is(&self, py: Python<'_>, loss: Option<f64>, scale: Option<f64>) -> PyResult<()> {
        self.tell(py, |recording, _| recording.loss_is(loss, scale))
    }

    fn gradient_norm_is(&self, py: Python<'_>, norm: f64) -> PyResult<()> {
        self.tell(py, |recording, _| recording.gradient_norm_is(norm))
    }

    fn gradient(&self, parameter: Option<&Bound<'_, ArrayView>>, view: &Bound<'_, ArrayView>) -> PyResult<()> {
        self.tell(view.py(), |recording, host| recording.gradient(parameter.map(operand), operand(view), host))
    }

    fn backward_ends(&self, py: Python<'_>) -> PyResult<()> {
        self.tell(py, |recording, host| recording.backward_ends(false, false, host))
    }

    fn new_optimizer(&self, py: Python<'_>, name: &str) -> PyResult<u32> {
        self.with(py, |recording, _| Ok(recording.new_optimizer(name, 0)))
    }

    fn optimizer_stepped(&self, py: Python<'_>, optimizer: u32) -> PyResult<()> {
        self.tell(py, |recording, host| recording.optimizer_stepped(optimizer, None, host))
    }

    fn update_is_checked(&self, py: Python<'_>, is_skipped: bool, bad: Option<&Bound<'_, ArrayView>>) -> PyResult<()> {
        self.tell(py, |recording, host| recording.update_is_checked(is_skipped, bad.map(operand), host))
    }

    /// Also whether the step is being kept.
    fn wants_regions(&self, py: Python<'_>) -> PyResult<(bool, bool)> {
        self.with(py, |recording, host| {
            recording.catch_up(host);
            Ok((recording.wants_regions(), recording.is_keeping()))
        })
    }

    fn is_suspect(&self, py: Python<'_>, call: &RecordedOp) -> PyResult<bool> {
        self.with(py, |recording, _| Ok(recording.is_suspect(call.0)))
    }

    fn runs_again(&self, py: Python<'_>) -> PyResult<()> {
        self.tell(py, |recording, _| recording.runs_again())
    }

    /// `recurs` says what the compiled code gave when it ran again too.
    fn ran_again<'py>(
        &self,
        call: &Bound<'py, RecordedOp>,
        results: Vec<Option<Bound<'py, ArrayView>>>,
        recurs: Option<bool>,
        has_other_draws: bool,
    ) -> PyResult<()> {
        let results = results.iter().map(|view| view.as_ref().map(operand)).collect();
        let repeat = recurs.map(|recurs| Repeat { recurs, has_other_draws, ..Repeat::default() });
        self.tell(call.py(), |recording, _| recording.ran_again(call.get().0, results, repeat))
    }

    /// What the user should be told, and whether the run has been harmed, since this was last asked.
    fn news(&self, py: Python<'_>) -> PyResult<(Vec<String>, bool)> {
        self.with(py, |recording, _| match recording.failure() {
            Some(failure) => Err(PyOSError::new_err(failure.to_owned())),
            None => Ok((recording.take_notices(), recording.take_harm())),
        })
    }

    fn keep_for_error(&self, py: Python<'_>) -> PyResult<()> {
        self.tell(py, |recording, host| recording.keep_for_error(host))
    }

    fn raised(
        &self,
        py: Python<'_>,
        error: (String, String, u32),
        caught: bool,
        op: Option<&RecordedOp>,
        refusal: Option<Refusal>,
    ) -> PyResult<()> {
        let (class, message, stack) = error;
        self.tell(py, |recording, host| {
            recording.catch_up(host);
            let memory = refusal.map(|(requested_bytes, device, capacity_bytes)| {
                let device = device.map(|device| recording.text(&device));
                Box::new(MemoryFault { device, requested_bytes, capacity_bytes, ..MemoryFault::default() })
            });
            let (op, stack) = (op.and_then(|op| recording.event_of(op.0)), Some(NameId(stack)));
            recording.raised(Raised { class, message, stack, op, caught, memory, ..Raised::default() }, host);
            recording.flush();
        })
    }

    fn exiting(&self, py: Python<'_>, code: Option<i64>, signal: Option<String>, stack: u32) -> PyResult<()> {
        self.tell(py, |recording, host| {
            recording.catch_up(host);
            let (before, stack) = (recording.next_event(), Some(NameId(stack)));
            recording.summarise(Summary::Exit(Exit { before, code, signal, stack, ..Exit::default() }));
        })
    }

    fn watch_for_signals(this: Py<Self>) -> PyResult<()> {
        Ok(before_a_signal_kills(Box::new(move |signal| this.get().will_die(signal)))?)
    }

    fn note(&self, py: Python<'_>, text: String) -> PyResult<()> {
        self.tell(py, |recording, _| recording.summarise(Summary::Note { text }))
    }

    fn mark(&self, py: Python<'_>, text: String) -> PyResult<()> {
        self.tell(py, |recording, _| recording.mark(text))
    }

    fn keep(&self, py: Python<'_>) -> PyResult<()> {
        self.tell(py, |recording, host| recording.keep(host))
    }

    /// Returns what is left to tell the user, and why the trace could not be written, if it could not.
    fn close(
        &self,
        py: Python<'_>,
        environment: Facts,
        gave_up: Option<String>,
    ) -> PyResult<(Vec<String>, Option<String>)> {
        self.tell(py, |recording, _| recording.summarise(Summary::Environment(environment)))?;
        let open = self.open.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner).take();
        let Some((recording, mut storages)) = open else { return Ok((Vec::new(), None)) };
        let closed =
            catch_unwind(AssertUnwindSafe(|| recording.close(gave_up, &mut ArrayHost::new(py, &mut storages))));
        let closed = closed.map_err(|_| PyRuntimeError::new_err("a bug in gradtape made it panic"))?;
        Ok((closed.notices, closed.failure))
    }

    /// For a forked child, which has the parent's recording but not its threads, and must touch neither.
    fn abandon(this: Bound<'_, Self>) {
        std::mem::forget(this);
    }
}
