//! Recording one op: the turn before it runs, and the turn after.

use super::State;
use super::arguments::Written;
use super::autograd::Node;
use super::schema::Schema;
use gradtape_recorder::format::{Arg, Name, NameId, OpDef, Phase, Role, Site};
use gradtape_recorder::record::Call;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};
use std::cell::Cell;
use std::sync::Arc;

/// Adding smaller gradients in place would save less memory than it costs time.
const LEAST_BYTES_ADDED_IN_PLACE: u64 = 256 << 10;

thread_local! {
    /// The number of the autograd node of this thread's latest op, if that node's sums may be made in place.
    pub(super) static WATCHED_NODE: Cell<Option<u64>> = const { Cell::new(None) };
}

/// An op between its two turns.
pub(super) struct Running<'py> {
    call: Box<Call>,
    written: Written<'py>,
    next_node: u64,
    variable: Option<Bound<'py, PyAny>>,
    /// The number of the node whose built-in derivative it is part of.
    derivative: Option<u64>,
}

impl State {
    /// Where the thread is, and the autograd node that it is running.
    fn site<'py>(&mut self, py: Python<'py>, op: NameId, thread: u32) -> PyResult<(Site, Option<Node<'py>>)> {
        let place = self.place(py)?;
        let mut node = self.running_node(py, thread)?;
        // A gradient hook runs under the node that accumulates the gradient, but its ops make no gradient.
        if let Some(node) = node.as_mut().filter(|_| place.stack.has_frames) {
            (node.variable, node.number) = (None, None);
        }
        let in_backward = node.is_some() || place.in_backward;
        let mut module = None;
        if let Some((innermost, outermost)) = &place.module_calls {
            if !in_backward {
                self.notice_model_call(outermost)?;
            }
            module = self.module_of(innermost)?;
        }
        let phase = match (place.stack.in_optimizer, in_backward) {
            (true, _) => Phase::Optimizer,
            (_, true) => Phase::Backward,
            _ => Phase::Forward,
        };
        let linked = node.as_ref().and_then(|node| node.forward).map(|(_, site)| site);
        let site = Site {
            op,
            phase,
            stack: place.stack.id,
            module,
            node: node.as_ref().map(|node| node.name),
            forward: linked.or(self.autograd.caller.map(|(_, site)| site)).filter(|_| in_backward),
            recomputed: in_backward && place.stack.in_checkpoint,
            scaler: place.stack.in_scaler,
        };
        Ok((site, node))
    }

    /// The site of something that the program does which is no op.
    pub fn site_of(&mut self, py: Python<'_>, name: &str) -> PyResult<NameId> {
        let op = self.recording.intern(Name::Op(OpDef { name: name.to_owned(), ..OpDef::default() }));
        let thread = self.autograd.this_thread();
        let (site, _) = self.site(py, op, thread)?;
        Ok(self.recording.intern(Name::Site(site)))
    }

    pub fn before_op<'py>(
        &mut self,
        op: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<(Arc<Schema>, Option<Running<'py>>)> {
        let py = op.py();
        let schema = self.schema(op)?;
        let Some(name) = schema.id else { return Ok((schema, None)) };
        let thread = self.autograd.this_thread();
        let (site, node) = self.site(py, name, thread)?;
        let mut call = self.spare_calls.pop().unwrap_or_default();
        call.begin(self.recording.intern(Name::Site(site)));
        call.op.thread = thread;
        call.is_beyond_engine = schema.is_beyond_engine;
        call.op.grad = self.bridge.is_grad_enabled.bind(py).call0()?.is_truthy()?;
        call.forward = node.as_ref().and_then(|node| node.forward).map(|(op, _)| op);
        let access = schema.collective.then(|| self.begin_collective(&mut call, op, args, kwargs)).transpose()?;
        let access = access.as_ref().unwrap_or(&schema.access);
        let written = self.add_arguments(&mut call, &schema, access, args, kwargs)?;
        // A replay has no autocast, so it takes this op's results from the trace.
        if schema.feels_autocast && self.bridge.ask(py, "autocast_inside", (op,))?.is_truthy()? {
            let autocast = self.recording.text("autocast");
            call.op.args.extend([Arg::Keyword(autocast), Arg::Opaque(autocast)]);
        }
        if schema.draws(args, kwargs)
            && let Ok(state) = self.bridge.ask(py, "generator_state", (args, kwargs))?.cast::<PyBytes>()
        {
            call.generator.extend_from_slice(state.as_bytes());
        }
        let next_node = self.bridge.sequence_number.bind(py).call0()?.extract()?;
        call.op.node = self.autograd.has_new_node(next_node);
        call.grows_graph = site.phase == Phase::Forward && call.op.node;
        self.recording.before(&mut call, &mut self.memory.host(py, &self.bridge));
        self.tag_allocations(py)?;
        self.running = Some(call.op.site);
        let (variable, derivative) = node.map(|node| (node.variable, node.number)).unwrap_or_default();
        Ok((schema, Some(Running { call, written, next_node, variable, derivative })))
    }

    pub fn after_op(
        &mut self,
        py: Python<'_>,
        schema: &Schema,
        running: Running<'_>,
        result: &mut PyResult<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let Running { mut call, written, next_node, variable, derivative } = running;
        self.running = None;
        let wrote = !written.is_empty();
        let over_limit = self.enforce_limit(py, call.op.site, result)?;
        match result {
            Ok(result) => self.add_results(&mut call, schema, result, written)?,
            Err(error) => call.op.error = Some(error.value(py).str()?.to_string_lossy().into_owned()),
        }
        if WATCHED_NODE.get() != derivative {
            let is_large = derivative.is_some() && call.largest_bytes() >= LEAST_BYTES_ADDED_IN_PLACE;
            let is_watched = is_large && self.bridge.ask(py, "watch_node", ())?.is_truthy()?;
            WATCHED_NODE.set(derivative.filter(|_| is_watched));
        }
        // A copy from a device may return before the data has arrived.
        let fills_main_memory =
            !schema.collective && call.result_storages().any(|storage| self.memory.device_of(storage).is_none());
        let mut inputs = call.input_storages().iter().filter(|_| fills_main_memory);
        let device = inputs.find_map(|&storage| self.memory.device_of(storage));
        if let Some(device) = device {
            let waited = self.bridge.ask(py, "wait_for", (self.recording.names().text(device),));
            self.memory.error = self.memory.error.take().or(waited.err());
        }
        let (site, error) = (call.op.site, call.op.error.clone());
        let number = self.recording.after(&mut call, &mut self.memory.host(py, &self.bridge));
        self.autograd.credit(next_node, (number, site), wrote);
        if let Some(message) = error {
            if let Some(fault) = over_limit.map_or_else(|| self.refusal_in(py, &message), |fault| Ok(Some(fault)))? {
                self.op_ran_out(py, number, message.clone(), fault)?;
            }
            self.last_error = Some((number, message));
        }
        if let (Some(variable), Ok(result)) = (variable, result)
            && self.is_tensor(result)
            && let Some(leaf) = self.operand(&variable)?
            && let Some(gradient) = self.operands(result)?.pop()
        {
            if self.recording.role(leaf.storage).is_none() {
                self.recording.label(leaf.storage, Role::Parameter, "");
            }
            self.recording.gradient(Some(leaf.storage), gradient, &mut self.memory.host(py, &self.bridge));
        }
        self.spare_calls.push(call);
        Ok(())
    }
}
