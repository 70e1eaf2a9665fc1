//! The object that Python talks to. Whatever goes wrong in here ends the recording, and never the program.

use super::bridge::Bridge;
use super::dispatch::WATCHED_NODE;
use super::memory::Memory;
use super::shortage::Shortages;
use super::termination::before_a_signal_kills;
use super::{State, Threads};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::{Exit, Facts, Name, NameId, Quiet, Raised, Role, Summary};
use gradtape_recorder::record::{Operand, Options, Recording, Route};
use gradtape_recorder::write::{FolderError, Launch, Process, RankFolder, Share, Writer};
use pyo3::exceptions::{PyFileExistsError, PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::MutexExt;
use pyo3::types::{PyDict, PyTuple};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

thread_local! {
    /// This thread has the state, so any op that it runs is the recorder's own, or a signal handler's.
    static HAS_STATE: Cell<bool> = const { Cell::new(false) };
}

/// Mirrors `gradtape._bridge.Opening`.
#[derive(FromPyObject)]
struct Opening {
    path: PathBuf,
    place_in_world: Option<(u32, u32)>,
    worker: Option<(u32, u32)>,
    harmless: Vec<String>,
    environment: Facts,
    threads: Py<Threads>,
    memory_limit: Option<u64>,
    max_size: Option<u64>,
    tells_all: bool,
}

#[pyclass(frozen, module = "gradtape._native")]
pub struct Recorder {
    bridge: Arc<Bridge>,
    stop_on_harm: bool,
    ended: AtomicBool,
    /// The process is a child of a recorded one, and has not begun to train.
    dormant: AtomicBool,
    /// `None` until the first op, so that a launcher which runs none takes no rank.
    state: Mutex<Option<State>>,
    /// Notes can be made while the state is taken, so they wait here.
    notes: Mutex<Vec<String>>,
}

impl Recorder {
    fn new_state(&self, py: Python<'_>) -> PyResult<State> {
        let Opening {
            path,
            place_in_world,
            worker,
            harmless,
            mut environment,
            threads,
            memory_limit,
            max_size,
            tells_all,
        } = self.bridge.ask(py, "opening", ())?.extract()?;
        let launch = Launch::from_environment(Process { worker, joined: place_in_world });
        let world_size = launch.world_size.max(1);
        environment.extend(launch.id.filter(|_| world_size > 1).map(|id| ("launch".to_owned(), format!("{id:016x}"))));
        let folder = RankFolder::claim(&path, &launch).map_err(|error| match error {
            FolderError::Io { .. } => PyOSError::new_err(error.to_string()),
            _ => PyFileExistsError::new_err(error.to_string()),
        })?;
        // Every rank has the same good news.
        let tells_all = tells_all && launch.rank == 0;
        let harmless = harmless.iter().map(|place| Harmless::parse(place)).collect();
        let (source, Launch { job, restarts, .. }) = ("torch".to_owned(), launch.clone());
        let options = Options {
            source,
            world_size,
            job,
            restarts,
            harmless,
            tells_all,
            joins_out_of_place: true,
            ..Options::default()
        };
        let share = Share::new(max_size, world_size);
        let mut recording = Recording::new(Writer::within(&folder, share)?, options);
        recording.summarise(Summary::Environment(environment));
        // A process that dies at once must not look like one that was never recorded.
        recording.flush();
        self.bridge.ask(py, "opened", (folder.attempt, launch.rank, launch.world_size))?;
        Ok(State {
            recording,
            bridge: Arc::clone(&self.bridge),
            memory: Memory::new(py, Arc::clone(&threads.get().0))?,
            allocator: Default::default(),
            shortages: Shortages::under(memory_limit),
            schemas: Default::default(),
            places: Default::default(),
            modules: Default::default(),
            autograd: Default::default(),
            constants: Default::default(),
            groups: Default::default(),
            spare_calls: Vec::new(),
            last_error: None,
            running: None,
        })
    }

    /// Runs `work` with the state to itself, turning a panic into an error. `None` if there is no recording to act on.
    fn exclusively<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Option<State>) -> PyResult<Option<T>>,
    ) -> PyResult<Option<T>> {
        if self.ended.load(Ordering::Relaxed) || HAS_STATE.replace(true) {
            return Ok(None);
        }
        let mut state = self.state.lock_py_attached(py).unwrap_or_else(PoisonError::into_inner);
        let ended = self.ended.load(Ordering::Relaxed);
        // A finaliser that ran now could wait for a lock whose holder is waiting for the state.
        // SAFETY: the thread is attached to Python, here and below.
        let collects = unsafe { pyo3::ffi::PyGC_Disable() } != 0;
        let outcome = catch_unwind(AssertUnwindSafe(|| if ended { Ok(None) } else { work(&mut state) }));
        if let Some(state) = state.as_mut() {
            state.memory.end_turn();
        }
        if collects {
            // SAFETY: as above.
            unsafe { pyo3::ffi::PyGC_Enable() };
        }
        drop(state);
        HAS_STATE.set(false);
        outcome.unwrap_or_else(|_| Err(PyRuntimeError::new_err("a bug in gradtape made it panic")))
    }

    fn catch_up(&self, state: &mut State) {
        state.memory.bury_the_dead(&mut state.recording);
        for text in self.notes.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            state.recording.summarise(Summary::Note { text });
        }
    }

    /// One turn at recording. It raises only what the program should see: an interrupt, or the harm that it asked for.
    fn turn<T>(&self, py: Python<'_>, work: impl FnOnce(&mut State) -> PyResult<T>) -> PyResult<Option<T>> {
        if self.dormant.load(Ordering::Relaxed) {
            return Ok(None);
        }
        let outcome = self.exclusively(py, |state| {
            let state = match state {
                Some(state) => state,
                None => state.insert(self.new_state(py)?),
            };
            self.catch_up(state);
            let value = work(state).map_err(|error| state.memory.error = Some(error)).ok();
            state.notice_device_fault(py)?;
            for text in state.recording.take_notices() {
                self.bridge.ask(py, "tell", (text,))?;
            }
            state.memory.error.take().map_or(Ok(()), Err)?;
            match state.recording.failure() {
                Some(failure) => Err(PyOSError::new_err(failure.to_owned())),
                None => Ok(Some((value, state.recording.take_harm()))),
            }
        });
        match outcome {
            Ok(Some((_, true))) if self.stop_on_harm => self.bridge.ask(py, "stop_at_harm", ()).map(|_| None),
            Ok(done) => Ok(done.and_then(|(value, _)| value)),
            Err(error) => self.bridge.ask(py, "fault", (error,)).map(|_| None),
        }
    }

    /// Asked outside any turn, since a turn holds references of its own.
    fn adds_in_place(&self, args: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let answer = self.bridge.ask(args.py(), "adds_in_place", (args,)).and_then(|answer| answer.is_truthy());
        answer.or_else(|error| self.bridge.ask(args.py(), "fault", (error,)).map(|_| false))
    }

    fn act(&self, py: Python<'_>, work: impl FnOnce(&mut State) -> PyResult<()>) -> PyResult<()> {
        self.turn(py, work).map(drop)
    }
}

/// With their line numbers, innermost first.
type Frames<'py> = Vec<(Bound<'py, PyAny>, Bound<'py, PyAny>)>;

impl State {
    fn stack_of(&mut self, frames: &Frames<'_>) -> PyResult<NameId> {
        let ids =
            frames.iter().map(|(frame, line)| Ok(self.describe_frame(frame, line)?.0)).collect::<PyResult<_>>()?;
        Ok(self.recording.intern(Name::Stack(ids)))
    }

    /// Call as the process ends. Only its exit status tells whether it got over the error.
    fn note_caught_error(&mut self) {
        if let Some((op, message)) = self.last_error.take()
            && let op @ Some(_) = self.recording.event_of(op)
        {
            let (before, class) = (self.recording.next_event(), "An error".to_owned());
            self.recording.summarise(Summary::Caught(Raised { before, class, message, op, ..Raised::default() }));
        }
    }

    /// The values of those among `objects` that are tensors.
    fn values_among(&mut self, objects: &[Bound<'_, PyAny>]) -> PyResult<Vec<Operand>> {
        let mut values = Vec::new();
        for object in objects {
            if self.is_tensor(object) {
                values.extend(self.operands(object)?.pop());
            }
        }
        Ok(values)
    }
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(bridge: &Bound<'_, PyAny>, stop_on_harm: bool, dormant: bool) -> PyResult<Recorder> {
        let bridge = Arc::new(Bridge::new(bridge)?);
        Ok(Recorder {
            bridge,
            stop_on_harm,
            ended: AtomicBool::new(false),
            dormant: AtomicBool::new(dormant),
            state: Mutex::default(),
            notes: Mutex::default(),
        })
    }

    /// Claims a place in the trace now, and raises if that fails.
    fn open(&self, py: Python<'_>) -> PyResult<()> {
        self.exclusively(py, |state| Ok(state.replace(self.new_state(py)?))).map(drop)
    }

    /// The dispatch mode's `__torch_dispatch__`.
    #[pyo3(signature = (mode, op, types, args, kwargs=None))]
    fn dispatch<'py>(
        &self,
        mode: &Bound<'py, PyAny>,
        op: &Bound<'py, PyAny>,
        types: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = op.py();
        if types.is_truthy()? && self.bridge.ask(py, "unwraps_itself", (op, types))?.is_truthy()? {
            return Ok(py.NotImplemented().into_bound(py));
        }
        if self.bridge.is_inference_mode.bind(py).call0()?.is_truthy()?
            && self.bridge.ask(py, "can_take_apart", (op, args))?.is_truthy()?
        {
            return self.bridge.ask(py, "take_apart", (mode, op, args, kwargs));
        }
        if self.dormant.load(Ordering::Relaxed) && self.bridge.ask(py, "trains", (op, args))?.is_truthy()? {
            self.dormant.store(false, Ordering::Relaxed);
        }
        let may_join = op.is(&self.bridge.add) && WATCHED_NODE.get().is_some() && kwargs.is_none_or(|it| it.is_empty());
        let in_place = may_join && self.adds_in_place(args)?;
        let op = if in_place { self.bridge.add_in_place.bind(py) } else { op };
        let Some((schema, running)) = self.turn(py, |state| state.before_op(op, args, kwargs))? else {
            return self.bridge.ask(py, "callable_for", (op,))?.call(args, kwargs);
        };
        let mut result = schema.call.bind(py).call(args, kwargs);
        if let Some(running) = running {
            self.act(py, |state| state.after_op(py, &schema, running, &mut result))?;
        }
        result
    }

    fn backward_begins(&self, py: Python<'_>, roots: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        self.act(py, |state| {
            let place = state.site_of(py, "gradtape.backward")?;
            state.autograd.caller = Some((state.autograd.this_thread(), place));
            let roots = state.values_among(&roots)?;
            state.recording.backward_begins(place, roots, &mut state.memory.host(py, &state.bridge));
            Ok(())
        })
    }

    /// `gradients` are those that backward returned, and did not leave in parameters.
    fn backward_ends(
        &self,
        py: Python<'_>,
        gradients: Vec<Bound<'_, PyAny>>,
        retained_graph: bool,
        created_graph: bool,
    ) -> PyResult<()> {
        self.act(py, |state| {
            let gradients = state.values_among(&gradients)?;
            let host = &mut state.memory.host(py, &state.bridge);
            for gradient in gradients {
                state.recording.gradient(None, gradient, host);
            }
            state.recording.backward_ends(retained_graph, created_graph, host);
            Ok(())
        })
    }

    fn new_optimizer(&self, py: Python<'_>, name: &str, earlier_steps: u64) -> PyResult<u32> {
        Ok(self.turn(py, |state| Ok(state.recording.new_optimizer(name, earlier_steps)))?.unwrap_or_default())
    }

    /// `new_state` is the optimizer's tensors with their names, if there may be new ones among them.
    fn optimizer_stepped(
        &self,
        py: Python<'_>,
        optimizer: u32,
        new_state: Vec<(Bound<'_, PyAny>, String)>,
    ) -> PyResult<()> {
        self.act(py, |state| {
            for (tensor, name) in new_state {
                for operand in state.operands(&tensor)? {
                    if state.recording.role(operand.storage).is_none() {
                        state.recording.new_state(
                            operand,
                            Role::OptimizerState,
                            &name,
                            &mut state.memory.host(py, &state.bridge),
                        );
                    }
                }
            }
            state.recording.optimizer_stepped(optimizer, &mut state.memory.host(py, &state.bridge));
            state.last_error = None;
            state.watch_growth(py)
        })
    }

    fn buffer_replaced(&self, buffer: &Bound<'_, PyAny>, name: &str) -> PyResult<()> {
        let py = buffer.py();
        self.act(py, |state| {
            for operand in state.values_among(std::slice::from_ref(buffer))? {
                state.recording.new_state(operand, Role::Buffer, name, &mut state.memory.host(py, &state.bridge));
            }
            Ok(())
        })
    }

    /// A tensor's values are about to leave PyTorch by the named route.
    fn leaving(&self, tensor: &Bound<'_, PyAny>, route: &str) -> PyResult<()> {
        let py = tensor.py();
        let route = Route::ALL
            .into_iter()
            .find(|known| known.name() == route)
            .ok_or_else(|| PyValueError::new_err("no such route"))?;
        self.act(py, |state| {
            let Some(operand) = state.is_tensor(tensor).then(|| state.operand(tensor)).transpose()?.flatten() else {
                return Ok(());
            };
            let host = &mut state.memory.host(py, &state.bridge);
            // FSDP compares the addresses of tensors that are still in flight.
            if route != Route::Pointer {
                state.recording.will_use(operand.storage, &operand.layout, host);
            }
            if state.recording.hand_out(&operand, route, host) {
                let place = state.site_of(py, gradtape_recorder::format::OpDef::EXIT)?;
                state.recording.exit(place, operand, route, &mut state.memory.host(py, &state.bridge));
            }
            Ok(())
        })
    }

    fn resizing(&self, storage: &Bound<'_, PyAny>, bytes: u64) -> PyResult<()> {
        self.act(storage.py(), |state| {
            if let Some(handle) = state.memory.known_handle(storage) {
                state.recording.storage_will_have(handle, bytes, &mut state.memory.host(storage.py(), &state.bridge));
            }
            Ok(())
        })
    }

    /// The program has begun no collective for this long, and is in these frames.
    fn quiet(&self, py: Python<'_>, seconds: f64, frames: Frames<'_>) -> PyResult<()> {
        self.act(py, |state| {
            let (stack, before) = (state.stack_of(&frames)?, state.recording.next_event());
            state.recording.summarise(Summary::Quiet(Quiet { before, seconds, stack }));
            Ok(())
        })
    }

    fn watch_for_signals(this: Py<Self>) -> PyResult<()> {
        Ok(before_a_signal_kills(Box::new(move |signal| {
            let mut state = this.get().state.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(state) = state.as_mut() {
                let (before, running) = (state.recording.next_event(), state.running);
                if signal == "SIGTERM" {
                    state.recording.summarise(Summary::Terminated { before });
                } else {
                    state.note_caught_error();
                    let exit = Exit { before, signal: Some(signal.to_owned()), running, ..Exit::default() };
                    state.recording.summarise(Summary::Exit(exit));
                }
                state.recording.flush();
            }
            // The program gets no further than its next op.
            std::mem::forget(state);
        }))?)
    }

    /// Whether this thread has run an op that was recorded.
    fn has_seen_this_thread(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.turn(py, |state| Ok(state.autograd.knows_this_thread()))?.unwrap_or_default())
    }

    /// The program is ending with this status, or because of this signal.
    fn exiting(&self, py: Python<'_>, code: Option<i64>, signal: Option<String>, frames: Frames<'_>) -> PyResult<()> {
        self.act(py, |state| {
            let (stack, host) = (Some(state.stack_of(&frames)?), &mut state.memory.host(py, &state.bridge));
            match state.last_error {
                Some(_) if signal.is_none() => state.recording.keep_for_error(host),
                _ => state.recording.catch_up(host),
            }
            let before = state.recording.next_event();
            state.recording.summarise(Summary::Exit(Exit { before, code, signal, stack, running: None }));
            Ok(())
        })
    }

    fn note(&self, text: String) {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner).push(text);
    }

    fn mark(&self, py: Python<'_>, text: String) -> PyResult<()> {
        self.act(py, |state| {
            state.recording.mark(text);
            Ok(())
        })
    }

    fn keep(&self, py: Python<'_>) -> PyResult<()> {
        self.act(py, |state| {
            state.recording.keep(&mut state.memory.host(py, &state.bridge));
            Ok(())
        })
    }

    fn mismatch(&self, py: Python<'_>, digest: u64, outvoted: bool) -> PyResult<()> {
        self.act(py, |state| {
            state.recording.mismatch(digest, outvoted, &mut state.memory.host(py, &state.bridge));
            Ok(())
        })
    }

    /// A `caught` error may yet come again, as the one that ends the program.
    fn raised(&self, py: Python<'_>, class: String, message: String, frames: Frames<'_>, caught: bool) -> PyResult<()> {
        self.act(py, |state| {
            let stack = Some(state.stack_of(&frames)?);
            // A device's fault goes first, with the op that it was running.
            state.recording.catch_up(&mut state.memory.host(py, &state.bridge));
            state.notice_device_fault(py)?;
            // PyTorch may add a heading to an op's message, or raise it again as a new object.
            let op = state.last_error.as_ref().filter(|(_, own)| message.contains(own.as_str())).map(|(op, _)| *op);
            let op = op.and_then(|op| state.recording.event_of(op));
            if caught && state.shortages.is_of(op) {
                return Ok(());
            }
            let raised = Raised { class, message, stack, op, caught, ..Raised::default() };
            match state.fatal_fault(py, &raised)? {
                // Its replay needs no values.
                memory @ Some(_) => {
                    state.recording.summarise(Summary::Error(Raised {
                        before: state.recording.next_event(),
                        memory,
                        ..raised
                    }));
                }
                None => state.recording.raised(raised, &mut state.memory.host(py, &state.bridge)),
            }
            state.recording.flush();
            Ok(())
        })
    }

    /// Ends the recording. Returns why the trace could not be written, if it could not.
    fn close(&self, py: Python<'_>, environment: Facts, gave_up: Option<String>) -> PyResult<Option<String>> {
        let failure = self.exclusively(py, |state| {
            self.ended.store(true, Ordering::Relaxed);
            let Some(mut state) = state.take() else { return Ok(None) };
            self.catch_up(&mut state);
            if gave_up.is_none() {
                state.look_for_variables_if_grown(py)?;
                state.drain_allocator(py, None)?;
            }
            state.recording.catch_up(&mut state.memory.host(py, &state.bridge));
            state.notice_device_fault(py)?;
            state.note_caught_error();
            state.recording.summarise(Summary::Environment(environment));
            let closed = state.recording.close(gave_up, &mut state.memory.host(py, &state.bridge));
            closed.notices.iter().try_for_each(|text| self.bridge.ask(py, "tell", (text,)).map(drop))?;
            Ok(closed.failure)
        });
        self.ended.store(true, Ordering::Relaxed);
        failure
    }

    /// For a forked child, which has the parent's state but not its writer thread, and must touch neither.
    fn abandon(this: Bound<'_, Self>) {
        this.get().ended.store(true, Ordering::Relaxed);
        std::mem::forget(this);
    }
}
