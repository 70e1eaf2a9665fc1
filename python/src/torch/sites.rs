//! Joining an op's stack, module, phase and autograd node into its site.

use super::autograd::{Autograd, Node};
use super::context::Context;
use super::modules::Modules;
use super::places::Places;
use super::regions::running_node;
use super::tensors::Tensors;
use gradtape_recorder::format::{Name, NameId, OpDef, Phase, Site};
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct Sites {
    places: Places,
    modules: Modules,
    /// Spares each op the comparison of names.
    ids: FxHashMap<Site, NameId>,
}

pub(super) struct Found<'py> {
    pub id: NameId,
    pub phase: Phase,
    /// The autograd node that the thread is running.
    pub node: Option<Node<'py>>,
}

impl Sites {
    /// Of an op that this thread runs now.
    pub fn find<'py>(
        &mut self,
        op: NameId,
        autograd: &mut Autograd,
        tensors: &mut Tensors,
        cx: &mut Context<'_, 'py>,
    ) -> PyResult<Found<'py>> {
        if let Some(&node) = running_node().and_then(|site| cx.recording.names().site(site)) {
            return Ok(Found { id: self.intern(Site { op, ..node }, cx), phase: node.phase, node: None });
        }
        let (place, mut node) = (self.places.find(cx)?, autograd.running_node(cx)?);
        // A gradient hook runs under the node that accumulates the gradient, but its ops make no gradient.
        if let Some(node) = node.as_mut().filter(|_| place.stack.has_frames) {
            (node.variable, node.number) = (None, None);
        }
        let in_backward = node.is_some() || place.in_backward || autograd.is_on_a_worker();
        let mut module = None;
        if let Some((innermost, outermost)) = &place.module_calls {
            if !in_backward {
                self.modules.notice_model_call(outermost, tensors, cx)?;
            }
            module = self.modules.name_of(innermost, cx)?;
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
            stack: self.modules.placed(&place.stack, module, cx).unwrap_or(place.stack.id),
            module,
            node: node.as_ref().map(|node| node.name),
            forward: linked.or(autograd.backward_site()).filter(|_| in_backward),
            recomputed: in_backward && place.stack.in_checkpoint,
            scaler: place.stack.in_scaler,
            ..Site::default()
        };
        Ok(Found { id: self.intern(site, cx), phase, node })
    }

    fn intern(&mut self, site: Site, cx: &mut Context) -> NameId {
        *self.ids.entry(site).or_insert_with(|| cx.recording.intern(Name::Site(site)))
    }

    /// Of something that the program does which is no op.
    pub fn named(
        &mut self,
        name: &str,
        autograd: &mut Autograd,
        tensors: &mut Tensors,
        cx: &mut Context,
    ) -> PyResult<NameId> {
        let op = cx.recording.intern(Name::Op(OpDef { name: name.to_owned(), ..OpDef::default() }));
        Ok(self.find(op, autograd, tensors, cx)?.id)
    }
}
