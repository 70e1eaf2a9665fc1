//! The object that Python talks to: one method for each thing that the program does.

use super::bridge::Bridge;
use super::last_words;
use super::ops::may_add_in_place;
use super::places::{Frames, stack_of};
use super::regions::{self, NodeSite, RegionCall};
use super::schema::Invocation;
use super::shared::{Parts, Shared};
use crate::termination::before_a_signal_kills;
use gradtape_recorder::format::{Exit, Facts, NameId, OpDef, Quiet, Raised, Repeat, Role, Summary};
use gradtape_recorder::record::{Optimizing, Route};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

#[pyclass(frozen, module = "gradtape._native")]
pub struct Recorder(Shared);

impl Recorder {
    /// Asked without the recording, which holds references of its own.
    fn adds_in_place(&self, args: &Bound<'_, PyTuple>) -> PyResult<bool> {
        let answer = self.0.bridge().ask(args.py(), "adds_in_place", (args,)).and_then(|answer| answer.is_truthy());
        answer.or_else(|error| self.0.bridge().ask(args.py(), "fault", (error,)).map(|_| false))
    }
}

#[pymethods]
impl Recorder {
    #[new]
    fn new(bridge: &Bound<'_, PyAny>, stop_on_harm: bool, dormant: bool) -> PyResult<Recorder> {
        Ok(Recorder(Shared::new(Bridge::new(bridge)?, stop_on_harm, dormant)))
    }

    /// Claims a place in the trace now, and raises if that fails.
    fn open(&self, py: Python<'_>) -> PyResult<()> {
        self.0.open(py)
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
        let (py, bridge, kwargs) = (op.py(), self.0.bridge(), kwargs.filter(|kwargs| !kwargs.is_empty()));
        if types.is_truthy()? && bridge.ask(py, "unwraps_itself", (op, types))?.is_truthy()? {
            return Ok(py.NotImplemented().into_bound(py));
        }
        if bridge.is_inference_mode.bind(py).call0()?.is_truthy()?
            && bridge.ask(py, "can_take_apart", (op, args))?.is_truthy()?
        {
            return bridge.ask(py, "take_apart", (mode, op, args, kwargs));
        }
        self.0.wake_if(|| bridge.ask(py, "trains", (op, args))?.is_truthy())?;
        let in_place = op.is(&bridge.add) && may_add_in_place() && kwargs.is_none() && self.adds_in_place(args)?;
        let op = if in_place { bridge.add_in_place.bind(py) } else { op };
        let invocation = Invocation { op, args, kwargs };
        let Some((schema, begun)) = self.0.record(py, |it, cx| it.ops.begin(invocation, &mut it.tensors, cx))? else {
            return bridge.ask(py, "callable_for", (op,))?.call(args, kwargs);
        };
        let mut result = schema.call.bind(py).call(args, kwargs);
        if let Some(begun) = begun {
            self.0.record(py, |it, cx| {
                it.ops.end((&schema, begun), &mut result, (&mut it.tensors, &mut it.errors), cx)
            })?;
        }
        result
    }

    /// The path of the module that this thread is in, and its phase.
    fn place(&self, py: Python<'_>) -> PyResult<Option<(String, &'static str)>> {
        self.0.record(py, |Parts { ops, tensors, .. }, cx| {
            let (site, names) = (ops.site_of("gradtape.place", tensors, cx)?, cx.recording.names());
            let path = names.site_module(site).map(|module| module.path.clone()).unwrap_or_default();
            Ok((path, names.site(site).map(|site| site.phase).unwrap_or_default().name()))
        })
    }

    fn define_graph(
        &self,
        py: Python<'_>,
        nodes: Vec<NodeSite>,
        results: Vec<Option<u32>>,
        closed: Option<String>,
    ) -> PyResult<Option<(u32, Vec<u32>)>> {
        self.0.record(py, |_, cx| Ok(regions::define(nodes, results, closed, cx)))
    }

    /// Says whether to record nothing of this thread from now on. Returns whether that was so.
    fn ignore_this_thread(&self, ignores: bool) -> bool {
        Shared::ignore_this_thread(ignores)
    }

    /// Records a call of compiled code as one op of `args`. `run` makes the call, and is told whether it may ruin what it
    /// updates. `recorded` is then given the call, whether or not it has raised.
    fn call_region<'py>(
        &self,
        region: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        run: &Bound<'py, PyAny>,
        recorded: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, invocation) = (region.py(), Invocation { op: region, args, kwargs: None });
        let begun = self.0.record(py, |it, cx| {
            let (schema, begun) = it.ops.begin(invocation, &mut it.tensors, cx)?;
            let is_risky = schema.access.iter().any(|access| access.writes()) && cx.recording.may_ruin_state();
            Ok((schema, begun, is_risky))
        })?;
        last_words::note_caller();
        let mut result = run.call1((begun.as_ref().is_some_and(|it| it.2),));
        // Whatever this call gives must wait until the Python half knows of it.
        self.0.set_has_regions(false);
        if let Some((schema, Some(begun), _)) = begun
            && let Some(op) = self
                .0
                .record(py, |it, cx| it.ops.end((&schema, begun), &mut result, (&mut it.tensors, &mut it.errors), cx))?
        {
            recorded.call1((RegionCall(op),))?;
            self.0.set_has_regions(true);
            self.0.act(py, |_, _| Ok(()))?;
        }
        result
    }

    /// Waits for the devices, so that the calls which turn out to matter are run again now.
    fn catch_up(&self, py: Python<'_>) -> PyResult<()> {
        self.0.tell(py, |recording, host| recording.catch_up(host))
    }

    /// What the storages in main memory hold.
    fn live_bytes(&self, py: Python<'_>) -> PyResult<u64> {
        Ok(self.0.record(py, |_, cx| Ok(cx.recording.live_bytes(|device| device.is_none())))?.unwrap_or_default())
    }

    fn is_first_pass(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.0.record(py, |_, cx| Ok(cx.recording.is_first_pass()))?.unwrap_or_default())
    }

    /// The ops of this thread are those of the node with this site from now on, or with `None` the program's again.
    fn run_node(&self, site: Option<u32>) {
        regions::run_node(site.map(NameId));
    }

    /// Call before a call's first node. Returns whether the call gave a non-finite value that may matter.
    fn runs_again(&self, py: Python<'_>, call: &RegionCall) -> PyResult<bool> {
        let is_suspect = self.0.record(py, |_, cx| {
            cx.catch_up();
            cx.recording.runs_again();
            Ok(cx.recording.is_suspect(call.0))
        });
        Ok(is_suspect?.unwrap_or_default())
    }

    /// `repeat` is as the format has it.
    fn ran_again<'py>(
        &self,
        py: Python<'py>,
        call: &RegionCall,
        results: Vec<Bound<'py, PyAny>>,
        repeat: Option<(bool, Option<String>, Vec<u32>)>,
    ) -> PyResult<()> {
        self.0.act(py, |Parts { tensors, .. }, cx| {
            let results = results.iter().map(|result| tensors.operand(result, cx)).collect::<PyResult<_>>()?;
            let repeat = repeat.map(|(recurs, kernel, sites)| Repeat {
                recurs,
                kernel,
                sites: sites.into_iter().map(NameId).collect(),
                has_other_draws: false,
            });
            cx.recording.ran_again(call.0, results, repeat);
            Ok(())
        })
    }

    fn backward_begins<'py>(&self, py: Python<'py>, roots: Vec<Bound<'py, PyAny>>) -> PyResult<()> {
        self.0.act(py, |Parts { ops, tensors, .. }, cx| {
            let (place, roots) = (ops.backward_begins(tensors, cx)?, tensors.values_among(&roots, cx)?);
            cx.with_host(|recording, host| recording.backward_begins(place, roots, host));
            Ok(())
        })
    }

    /// `gradients` are those that backward returned, and did not leave in parameters.
    fn backward_ends<'py>(
        &self,
        py: Python<'py>,
        gradients: Vec<Bound<'py, PyAny>>,
        retained_graph: bool,
        created_graph: bool,
    ) -> PyResult<()> {
        self.0.act(py, |Parts { ops, tensors, .. }, cx| {
            ops.backward_ends();
            for gradient in tensors.values_among(&gradients, cx)? {
                cx.with_host(|recording, host| recording.gradient(None, gradient, host));
            }
            cx.with_host(|recording, host| recording.backward_ends(retained_graph, created_graph, host));
            Ok(())
        })
    }

    fn new_optimizer(&self, py: Python<'_>, name: &str, earlier_steps: u64) -> PyResult<u32> {
        Ok(self.0.record(py, |_, cx| Ok(cx.recording.new_optimizer(name, earlier_steps)))?.unwrap_or_default())
    }

    /// `new_state` is the optimizer's tensors with their names, if there may be new ones among them. `skipped`
    /// is a scaler's verdict, if the optimizer was given one.
    fn optimizer_stepped<'py>(
        &self,
        py: Python<'py>,
        optimizer: u32,
        new_state: Vec<(Bound<'py, PyAny>, String)>,
        skipped: Bound<'py, PyAny>,
    ) -> PyResult<()> {
        self.0.act(py, |Parts { tensors, errors, .. }, cx| {
            for (tensor, name) in new_state {
                for operand in tensors.operands(&tensor, cx)? {
                    if cx.recording.role(operand.storage).is_none() {
                        cx.with_host(|recording, host| recording.new_state(operand, Role::OptimizerState, &name, host));
                    }
                }
            }
            let skipped = tensors.values_among(&[skipped], cx)?.pop();
            cx.with_host(|recording, host| recording.optimizer_stepped(optimizer, skipped, host));
            errors.optimizer_stepped(tensors, cx)
        })
    }

    /// A scaler that is not PyTorch's has looked at the gradients, and skips the update if it found a `bad` one.
    fn update_is_checked(&self, bad: Bound<'_, PyAny>) -> PyResult<()> {
        self.0.act(bad.py(), |Parts { tensors, .. }, cx| {
            let bad = tensors.values_among(&[bad], cx)?.pop();
            cx.with_host(|recording, host| recording.update_is_checked(bad.is_some(), bad, host));
            Ok(())
        })
    }

    /// The number of an optimizer that the program is making here, or else has made.
    fn optimizer_made(&self, py: Python<'_>, is_made_here: bool) -> PyResult<Option<u32>> {
        self.0.record(py, |Parts { ops, tensors, .. }, cx| {
            let site = is_made_here.then(|| ops.site_of("gradtape.optimizer", tensors, cx)).transpose()?;
            Ok(cx.recording.optimizer_made(site))
        })
    }

    /// Each parameter comes with its learning rate.
    fn optimizer_holds<'py>(
        &self,
        py: Python<'py>,
        holder: u32,
        parameters: Vec<(Bound<'py, PyAny>, Option<f64>)>,
    ) -> PyResult<()> {
        self.0.act(py, |Parts { tensors, .. }, cx| {
            let mut held = Vec::new();
            for (parameter, rate) in parameters {
                held.extend(tensors.operand(&parameter, cx)?.map(|view| (view, rate)));
            }
            cx.recording.optimizing(Optimizing::Holds(holder, held));
            Ok(())
        })
    }

    fn holder_stepped(&self, py: Python<'_>, holder: u32, learning_rate: Option<f64>) -> PyResult<()> {
        self.0.act(py, |Parts { ops, tensors, .. }, cx| {
            let site = ops.site_of("gradtape.optimizer", tensors, cx)?;
            cx.recording.optimizing(Optimizing::Stepped { holder, site, learning_rate });
            Ok(())
        })
    }

    fn will_clear_gradients(&self, py: Python<'_>) -> PyResult<()> {
        self.0.act(py, |Parts { ops, tensors, .. }, cx| {
            let site = ops.site_of("gradtape.optimizer", tensors, cx)?;
            cx.recording.optimizing(Optimizing::Clears(site));
            Ok(())
        })
    }

    /// Each tensor has a row for each of these places in a data set.
    fn samples<'py>(&self, py: Python<'py>, batch: Vec<Bound<'py, PyAny>>, indices: Vec<u64>) -> PyResult<()> {
        self.0.act(py, |Parts { tensors, .. }, cx| {
            let storages = tensors.values_among(&batch, cx)?.iter().map(|view| view.storage).collect();
            cx.recording.samples(storages, indices);
            Ok(())
        })
    }

    fn buffer_replaced(&self, buffer: Bound<'_, PyAny>, name: &str) -> PyResult<()> {
        self.0.act(buffer.py(), |Parts { tensors, .. }, cx| {
            for operand in tensors.values_among(&[buffer], cx)? {
                cx.with_host(|recording, host| recording.new_state(operand, Role::Buffer, name, host));
            }
            Ok(())
        })
    }

    /// A tensor's values are about to leave PyTorch by the named route.
    fn leaving(&self, tensor: &Bound<'_, PyAny>, route: &str) -> PyResult<()> {
        let route = Route::ALL.into_iter().find(|known| known.name() == route);
        let route = route.ok_or_else(|| PyValueError::new_err("no such route"))?;
        self.0.act(tensor.py(), |Parts { ops, tensors, .. }, cx| {
            let operand = cx.bridge.is_tensor(tensor).then(|| tensors.operand(tensor, cx)).transpose()?;
            let Some(operand) = operand.flatten() else { return Ok(()) };
            let taken_at = (route == Route::Pointer).then(|| ops.site_of(OpDef::EXIT, tensors, cx)).transpose()?;
            // FSDP compares the addresses of tensors that are still in flight.
            if route != Route::Pointer {
                cx.with_host(|recording, host| recording.will_use(operand.storage, &operand.layout, host));
            }
            if cx.with_host(|recording, host| recording.hand_out(&operand, route, taken_at, host)) {
                let place = taken_at.map_or_else(|| ops.site_of(OpDef::EXIT, tensors, cx), Ok)?;
                cx.with_host(|recording, host| recording.exit(place, operand, route, host));
            }
            Ok(())
        })
    }

    fn resizing(&self, storage: &Bound<'_, PyAny>, bytes: u64) -> PyResult<()> {
        self.0.act(storage.py(), |_, cx| {
            if let Some(handle) = cx.storages.handle(storage, cx.recording) {
                cx.with_host(|recording, host| recording.storage_will_have(handle, bytes, host));
            }
            Ok(())
        })
    }

    /// The program has begun no collective for this long, and is in these frames.
    fn quiet<'py>(&self, py: Python<'py>, seconds: f64, frames: Frames<'py>) -> PyResult<()> {
        self.0.act(py, |_, cx| {
            let (stack, before) = (stack_of(&frames, cx)?, cx.recording.next_event());
            cx.recording.summarise(Summary::Quiet(Quiet { before, seconds, stack }));
            Ok(())
        })
    }

    fn watch_for_signals(this: Py<Self>) -> PyResult<()> {
        Ok(before_a_signal_kills(Box::new(move |signal| this.get().0.will_die(signal)))?)
    }

    /// Whether this thread has run an op that was recorded.
    fn has_seen_this_thread(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.0.record(py, |parts, _| Ok(parts.ops.have_run_on_this_thread()))?.unwrap_or_default())
    }

    /// The program is ending with this status, or because of this signal.
    fn exiting<'py>(
        &self,
        py: Python<'py>,
        code: Option<i64>,
        signal: Option<String>,
        frames: Frames<'py>,
    ) -> PyResult<()> {
        self.0.act(py, |parts, cx| {
            let stack = Some(stack_of(&frames, cx)?);
            parts.errors.exiting(Exit { code, signal, stack, ..Exit::default() }, cx);
            Ok(())
        })
    }

    fn note(&self, text: String) {
        self.0.note(text);
    }

    fn mark(&self, py: Python<'_>, text: String) -> PyResult<()> {
        self.0.tell(py, |recording, _| recording.mark(text))
    }

    fn keep(&self, py: Python<'_>) -> PyResult<()> {
        self.0.tell(py, |recording, host| recording.keep(host))
    }

    fn mismatch(&self, py: Python<'_>, digest: u64, outvoted: bool) -> PyResult<()> {
        self.0.tell(py, |recording, host| recording.mismatch(digest, outvoted, host))
    }

    fn raised<'py>(
        &self,
        py: Python<'py>,
        class: String,
        message: String,
        frames: Frames<'py>,
        caught: bool,
    ) -> PyResult<()> {
        self.0.act(py, |Parts { tensors, errors, .. }, cx| {
            let stack = Some(stack_of(&frames, cx)?);
            errors.raised(Raised { class, message, stack, caught, ..Raised::default() }, tensors, cx)
        })
    }

    /// Ends the recording. Returns why the trace could not be written, if it could not.
    fn close(&self, py: Python<'_>, environment: Facts, gave_up: Option<String>) -> PyResult<Option<String>> {
        self.0.close(py, environment, gave_up)
    }

    /// For a forked child, which has the parent's recording but not its writer thread, and must touch neither.
    fn abandon(this: Bound<'_, Self>) {
        this.get().0.end();
        std::mem::forget(this);
    }
}
