//! A tensor's place in the graph, and how writing in place changes it.
//!
//! A view shares its base's memory, so a write to either is a write to both. The base's history takes the write, and
//! each view derives its own from the base's again when it is next asked.

use super::node::{Edge, HookFn, Node, Request, Work};
use super::strided;
use crate::context::{Link, intern_text};
use crate::error::ensure;
use crate::{Result, Tensor};
use gradtape_recorder::format::Role;
use parking_lot::{Mutex, MutexGuard};
use smallvec::smallvec;
use std::sync::{Arc, Weak};

#[derive(Default)]
struct History {
    edge: Option<Edge>,
    grad: Option<Tensor>,
    view: Option<ViewOf>,
    /// How often `edge` has been replaced.
    rewrites: u64,
    /// What its model calls it.
    name: Option<&'static str>,
}

#[derive(Clone)]
struct ViewOf {
    /// No view itself.
    base: Tensor,
    /// The base's `rewrites` that this view's edge accounts for. `None` if it was made with no graph being built.
    follows: Option<u64>,
}

/// A function that sees a tensor's gradient. It stays until it is removed, or the graph is gone.
pub struct Hook(Weak<Node>, HookFn);

impl Hook {
    /// Stops calling the function.
    pub fn remove(self) {
        if let Some(node) = self.0.upgrade() {
            node.hooks.lock().retain(|(_, other)| !Arc::ptr_eq(other, &self.1));
        }
    }
}

impl Tensor {
    fn history(&self) -> MutexGuard<'_, History> {
        let history = self.0.history.get_or_init(|| Box::new(Mutex::<History>::default()));
        history.downcast_ref::<Mutex<History>>().expect("only autograd fills it").lock()
    }

    pub(crate) fn set_edge(&self, edge: Option<Edge>) {
        self.history().edge = edge;
    }

    pub(crate) fn edge(&self) -> Option<Edge> {
        let mut history = self.history();
        let History { edge, view, .. } = &mut *history;
        if let Some(ViewOf { base, follows: Some(follows) }) = view {
            let of_base = base.history();
            if std::mem::replace(follows, of_base.rewrites) != of_base.rewrites {
                let (whole, part) = (base.layout().clone(), self.layout().clone());
                let formula = move |request: Request| {
                    request
                        .gradients
                        .iter()
                        .flatten()
                        .map(|grad| strided::relay(grad, &part, &whole).map(Some))
                        .collect()
                };
                *edge = of_base.edge.clone().map(|base| {
                    let (link, work) = (base.node.link, Work::Formula(Box::new(formula)));
                    Node::new("AsStridedBackward0", link, smallvec![Some(base)], [self], Vec::new(), work).edge(0)
                });
            }
        }
        edge.clone()
    }

    pub(crate) fn become_view_of(&self, parent: &Tensor, builds_graph: bool) {
        let inherited = parent.history().view.clone();
        let is_tracked = builds_graph && inherited.as_ref().is_none_or(|view| view.follows.is_some());
        let base = inherited.map_or_else(|| parent.clone(), |view| view.base);
        let follows = is_tracked.then(|| base.history().rewrites);
        self.history().view = Some(ViewOf { base, follows });
    }

    pub(crate) fn base_requires_grad(&self) -> bool {
        let view = self.history().view.clone();
        view.is_some_and(|view| view.base.requires_grad())
    }

    /// Whether an op that builds a graph may write to it.
    pub(crate) fn check_writable(&self) -> Result<()> {
        let view = self.history().view.clone();
        let base = view.as_ref().map_or(self, |view| &view.base);
        let is_leaf = |tensor: &Tensor| tensor.edge().is_some_and(|edge| matches!(edge.node.work, Work::Accumulate(_)));
        ensure!(
            !is_leaf(base) && !is_leaf(self),
            Autograd: "a leaf that requires a gradient cannot be written in place, except under no_grad"
        );
        ensure!(
            view.is_none_or(|view| view.follows.is_some()),
            Autograd: "a view that was made under no_grad cannot be written in place outside it"
        );
        Ok(())
    }

    /// Makes `edge` the history of values that were just written in place.
    pub(crate) fn rewrite_history(&self, edge: Edge, link: Option<Link>) {
        let view = self.history().view.clone();
        let Some(ViewOf { base, .. }) = view else {
            let history = &mut *self.history();
            (history.edge, history.rewrites) = (Some(edge), history.rewrites + 1);
            return;
        };
        let (whole, part) = (base.layout().clone(), self.layout().clone());
        let formula = move |request: Request| {
            let Some(grad) = &request.gradients[0] else { return Ok(Vec::new()) };
            let rest = request.wanted[0].then(|| strided::without(grad, &whole, &part)).transpose()?;
            Ok(vec![rest, Some(strided::relay(grad, &whole, &part)?)])
        };
        let (inputs, work) = (smallvec![base.edge(), Some(edge.clone())], Work::Formula(Box::new(formula)));
        base.rewrite_history(Node::new("CopySlices", link, inputs, [&base], Vec::new(), work).edge(0), link);
        let follows = Some(base.history().rewrites);
        let history = &mut *self.history();
        (history.edge, history.view) = (Some(edge), Some(ViewOf { base, follows }));
    }

    /// Whether gradients flow back through it.
    pub fn requires_grad(&self) -> bool {
        self.edge().is_some()
    }

    /// A leaf with this tensor's memory, in which [`backward`](Tensor::backward) leaves a gradient: PyTorch's
    /// `detach().requires_grad_()`.
    #[doc(alias = "requires_grad_")]
    pub fn requiring_grad(&self) -> Result<Tensor> {
        ensure!(self.dtype().is_float(), Autograd: "only floats have gradients, and this is {self:?}");
        let leaf = self.with_layout(self.layout().clone());
        let work = Work::Accumulate(Arc::downgrade(&leaf.0).into());
        leaf.history().edge = Some(Node::new("AccumulateGrad", None, smallvec![], [self], Vec::new(), work).edge(0));
        Ok(leaf)
    }

    /// The gradient that backward passes have added up in this leaf.
    pub fn grad(&self) -> Option<Tensor> {
        self.history().grad.clone()
    }

    /// Replaces the gradient, or with `None` frees it.
    pub fn set_grad(&self, grad: Option<Tensor>) -> Result<()> {
        if let Some(grad) = &grad {
            let fits = (grad.dtype(), grad.shape()) == (self.dtype(), self.shape());
            ensure!(fits, "{grad:?} cannot be the gradient of {self:?}");
        }
        self.replace_grad(grad);
        Ok(())
    }

    pub(crate) fn replace_grad(&self, grad: Option<Tensor>) -> Option<Tensor> {
        std::mem::replace(&mut self.history().grad, grad)
    }

    /// Calls `hook` with this tensor's gradient in each backward pass. It may return another to use in its place.
    pub fn register_hook(
        &self,
        hook: impl Fn(&Tensor) -> Result<Option<Tensor>> + Send + Sync + 'static,
    ) -> Result<Hook> {
        let edge = self.edge().ok_or_else(|| crate::error::error!(Autograd: "{self:?} requires no gradient"))?;
        let hook: HookFn = Arc::new(hook);
        edge.node.hooks.lock().push((edge.output, Arc::clone(&hook)));
        Ok(Hook(Arc::downgrade(&edge.node), hook))
    }

    /// Tells a recording what this tensor is to the model.
    pub(crate) fn label(&self, role: Role, name: &str) {
        self.history().name = Some(intern_text(name.to_owned()).0);
        self.device().note_label(self, role, name);
    }

    pub(crate) fn name(&self) -> Option<&'static str> {
        self.history().name
    }

    /// Whether nothing else can see its memory, counting the base that a view alone keeps alive as itself.
    pub(super) fn is_private(&self) -> bool {
        let base_users = self.history().view.as_ref().map(|view| Arc::strong_count(&view.base.0));
        Arc::strong_count(&self.0) == 1
            && base_users.is_none_or(|users| users == 1)
            && Arc::strong_count(self.storage()) == 1 + usize::from(base_users.is_some())
    }
}
