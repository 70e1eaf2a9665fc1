//! Recording one op: what happens before it runs, and after.

use super::arguments::{Arguments, Written, add_results};
use super::autograd::Autograd;
use super::collectives::Groups;
use super::context::Context;
use super::errors::Errors;
use super::regions::running_node;
use super::schema::{Invocation, Schema, Schemas};
use super::sites::Sites;
use super::tensors::Tensors;
use gradtape_recorder::format::{Access, Arg, NameId, Phase, Role};
use gradtape_recorder::record::{OpNumber, Running};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use std::cell::Cell;
use std::sync::Arc;

/// Adding smaller gradients in place would save less memory than it costs time.
const LEAST_BYTES_ADDED_IN_PLACE: u64 = 256 << 10;

thread_local! {
    /// The number of the autograd node of this thread's latest op, if that node's sums may be made in place.
    static WATCHED_NODE: Cell<Option<u64>> = const { Cell::new(None) };
}

pub(super) fn may_add_in_place() -> bool {
    WATCHED_NODE.get().is_some() && running_node().is_none()
}

/// An op that has begun.
pub(super) struct Begun<'py> {
    running: Running,
    written: Written<'py>,
    next_node: u64,
    /// The leaf whose gradient it accumulates.
    variable: Option<Bound<'py, PyAny>>,
    /// The number of the node whose built-in derivative it is part of.
    derivative: Option<u64>,
    has_large_input: bool,
    /// The device of an input.
    source: Option<NameId>,
}

#[derive(Default)]
pub(super) struct Ops {
    schemas: Schemas,
    sites: Sites,
    autograd: Autograd,
    arguments: Arguments,
    groups: Groups,
    /// The site of the op that is under way.
    running: Option<NameId>,
    update: Update,
}

/// How far the update after the latest backward pass has come.
#[derive(Default, PartialEq)]
enum Update {
    #[default]
    Told,
    Awaited,
    HasWritten,
    /// Another op has begun, so the parameter has its new version.
    IsNews,
}

impl Ops {
    pub fn running(&self) -> Option<NameId> {
        self.running
    }

    pub fn have_run_on_this_thread(&self) -> bool {
        self.autograd.knows_this_thread()
    }

    /// The site of something that the program does which is no op.
    pub fn site_of(&mut self, name: &str, tensors: &mut Tensors, cx: &mut Context) -> PyResult<NameId> {
        self.sites.named(name, &mut self.autograd, tensors, cx)
    }

    /// Returns the site of the call.
    pub fn backward_begins(&mut self, tensors: &mut Tensors, cx: &mut Context) -> PyResult<NameId> {
        self.site_of("gradtape.backward", tensors, cx).inspect(|&site| self.autograd.backward_begins(site))
    }

    pub fn backward_ends(&mut self) {
        self.autograd.backward_ends();
        self.update = Update::Awaited;
    }

    /// Whether a parameter has just been written, for the first time since backward.
    pub fn take_news_of_update(&mut self) -> bool {
        let is_news = self.update == Update::IsNews;
        if is_news {
            self.update = Update::Told;
        }
        is_news
    }

    pub fn begin<'py>(
        &mut self,
        invocation: Invocation<'_, 'py>,
        tensors: &mut Tensors,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<(Arc<Schema>, Option<Begun<'py>>)> {
        let (py, bridge, schema) = (cx.py, cx.bridge, self.schemas.of(invocation.op, cx)?);
        let Some(name) = schema.id else { return Ok((schema, None)) };
        if self.update == Update::HasWritten {
            self.update = Update::IsNews;
        }
        let thread = self.autograd.this_thread();
        let site = self.sites.find(name, &mut self.autograd, tensors, cx)?;
        let mut call = cx.recording.new_call(site.id);
        (call.op.thread, call.is_beyond_engine) = (thread, schema.is_beyond_engine);
        call.op.grad = bridge.is_grad_enabled.bind(py).call0()?.is_truthy()?;
        call.op.inference = !call.op.grad && bridge.is_inference_mode.bind(py).call0()?.is_truthy()?;
        call.forward = site.node.as_ref().and_then(|node| node.forward).map(|(op, _)| op);
        let (collective, access) = schema.collective.then(|| self.groups.begin(invocation, cx)).transpose()?.unzip();
        call.op.collective = collective;
        let access = access.as_ref().unwrap_or(&schema.access);
        let written = self.arguments.add(&mut call, invocation, (&schema, access), tensors, cx)?;
        // A replay has no autocast, so it takes this op's results from the trace.
        if schema.feels_autocast && cx.ask("autocast_inside", (invocation.op,))?.is_truthy()? {
            let autocast = cx.recording.text("autocast");
            call.op.args.extend([Arg::Keyword(autocast), Arg::Opaque(autocast)]);
        }
        if schema.draws(invocation) {
            if schema.has_own_generator() {
                call.generator_input = call.op.inputs.iter().position(|input| input.access == Access::Ignore);
            } else if let Ok(state) = cx.ask("generator_state", (invocation.args, invocation.kwargs))?.cast::<PyBytes>()
            {
                call.generator.extend_from_slice(state.as_bytes());
            }
        }
        let next_node = bridge.sequence_number.bind(py).call0()?.extract()?;
        call.op.node = running_node().is_none() && self.autograd.has_new_node(next_node);
        call.grows_graph = site.phase == Phase::Forward && call.op.node;
        let (variable, derivative) = site.node.map(|node| (node.variable, node.number)).unwrap_or_default();
        let has_large_input = derivative.is_some() && call.largest_bytes() >= LEAST_BYTES_ADDED_IN_PLACE;
        let source = call.inputs().find_map(|(_, storage)| cx.storages.device(storage)).map(|device| device.name);
        let running = cx.with_host(|recording, host| recording.op_begins(call, host));
        cx.devices.allocator().tag(py, bridge, cx.recording)?;
        self.running = Some(site.id);
        Ok((schema, Some(Begun { running, written, next_node, variable, derivative, has_large_input, source })))
    }

    pub fn end<'py>(
        &mut self,
        (schema, begun): (&Schema, Begun<'py>),
        result: &mut PyResult<Bound<'py, PyAny>>,
        (tensors, errors): (&mut Tensors, &mut Errors),
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<OpNumber> {
        let Begun { mut running, written, next_node, variable, derivative, has_large_input, source } = begun;
        self.running = None;
        let (site, wrote) = (running.site(), !written.is_empty());
        // What is only run again is none of the program's ops, memory or errors.
        let is_again = running_node().is_some();
        let over_limit = if is_again { None } else { errors.enforce_limit(site, result, tensors, cx)? };
        match result {
            Ok(result) => add_results(&mut running, schema, result, written, tensors, cx)?,
            Err(error) => running.error = Some(error.value(cx.py).str()?.to_string_lossy().into_owned()),
        }
        if WATCHED_NODE.get() != derivative && !is_again {
            let is_large =
                has_large_input || (derivative.is_some() && running.largest_bytes() >= LEAST_BYTES_ADDED_IN_PLACE);
            let is_watched = is_large && cx.ask("watch_node", ())?.is_truthy()?;
            WATCHED_NODE.set(derivative.filter(|_| is_watched));
        }
        // A copy from a device may return before the data has arrived.
        if let Some(device) = source.filter(|_| !schema.collective)
            && running.result_storages().any(|storage| cx.storages.device(storage).is_none())
        {
            cx.devices.set_aside(cx.ask("wait_for", (cx.recording.names().text(device),)));
        }
        let is_parameter = |storage| cx.recording.role(storage) == Some(Role::Parameter);
        if wrote && !is_again && self.update == Update::Awaited && running.result_storages().any(is_parameter) {
            self.update = Update::HasWritten;
        }
        let error = running.error.clone();
        let op = cx.with_host(|recording, host| recording.op_ends(running, host));
        if is_again {
            return Ok(op);
        }
        self.autograd.credit(next_node, (op, site), wrote);
        if let Some(message) = error {
            errors.op_raised(op, message, over_limit, tensors, cx)?;
        }
        if let (Some(variable), Ok(result)) = (variable, result)
            && cx.bridge.is_tensor(result)
            && let Some(leaf) = tensors.operand(&variable, cx)?
            && let Some(gradient) = tensors.operands(result, cx)?.pop()
        {
            cx.with_host(|recording, host| recording.gradient(Some(leaf), gradient, host));
        }
        Ok(op)
    }
}
