//! What a value has to do with the model, which decides whether it matters that it is not finite.

use crate::Node;
use crate::diagnose::origin::cause::Cause;
use crate::diagnose::origin::reason::{Reason, blame};
use gradtape_recorder::format::{EventId, NameId, OpDef, Phase, Role, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashSet;
use std::collections::BinaryHeap;

/// The model is seldom more than a few dozen ops behind a result.
const MOST_OPS_SEARCHED: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Purpose {
    /// A forward pass of the kind that backward follows. What becomes of its batch decides whether it did harm.
    Training,
    Evaluation,
}

pub struct Lineage<'r> {
    rank: &'r Rank,
    /// The sites that a backward op has differentiated. A site has its callers, so validation's are others.
    differentiated: FxHashSet<NameId>,
    has_model: bool,
}

fn takes(node: &Node, is_wanted: impl Fn(Role) -> bool) -> bool {
    node.inputs.iter().filter_map(|input| node.label(&input.tensor)).any(|label| is_wanted(label.role))
}

/// Whether an op applies the model, as a statistic of its weights does not.
fn is_layer(node: &Node) -> bool {
    let applies_weights = || takes(node, |role| role == Role::Parameter);
    match node.site_facts().module {
        // A compiled kernel's result comes from nowhere.
        Some(_) => applies_weights() || node.def().name == OpDef::OPAQUE,
        None => applies_weights() && node.inputs.len() > 1 && !node.def().pointwise,
    }
}

impl<'r> Lineage<'r> {
    pub fn of(rank: &'r Rank) -> Lineage<'r> {
        let differentiated = rank.names.sites().filter_map(|(_, site)| site.forward).collect();
        let has_model = rank.names.all().any(|(id, _)| rank.names.label(id).is_some());
        Lineage { rank, differentiated, has_model }
    }

    /// The latest op that `is_wanted` among those whose floats a value was computed from, short of any weight.
    fn nearest(&self, value: &Tensor, is_wanted: impl Fn(&Node) -> bool) -> Option<Node<'r>> {
        let (mut waiting, mut seen) = (BinaryHeap::<EventId>::from_iter(value.writer), FxHashSet::default());
        while let Some(id) = waiting.pop().filter(|_| seen.len() < MOST_OPS_SEARCHED) {
            let Some(node) = seen.insert(id).then(|| Node::get(self.rank, id)).flatten() else { continue };
            if is_wanted(&node) {
                return Some(node);
            }
            let read = node.inputs.iter().filter(|input| input.access.reads()).map(|input| &input.tensor);
            let floats = read.filter(|tensor| tensor.layout.dtype.is_float() && tensor.label.is_none());
            if node.phase() == Phase::Forward {
                waiting.extend(floats.filter_map(|tensor| tensor.writer).filter(|&writer| writer < id));
            }
        }
        None
    }

    fn is_trained(&self, node: &Node) -> bool {
        node.node && self.differentiated.contains(&node.site)
    }

    /// `None` for a value that no output of a model went into.
    fn purpose(&self, value: &Tensor) -> Option<Purpose> {
        let node = self.nearest(value, |node| self.is_trained(node) || is_layer(node))?;
        Some(if self.is_trained(&node) { Purpose::Training } else { Purpose::Evaluation })
    }

    /// Whether weights, gradients or a model's outputs went into a value.
    pub fn is_of_the_model(&self, value: &Tensor) -> bool {
        self.nearest(value, |node| takes(node, |_| true) || is_layer(node)).is_some()
    }

    /// Whether it began inside a model, or went through one or through a loss.
    fn is_output_or_loss(&self, cause: &Cause) -> bool {
        let is_in_model = |node: &Node| {
            let is_model_near = || {
                node.outputs.first().is_some_and(|output| output.tensor.layout.numel() > 1)
                    && node.inputs.iter().any(|input| self.purpose(&input.tensor).is_some())
            };
            node.site_facts().module.is_some() && is_model_near()
        };
        cause.nodes(self.rank).any(|node| node.flow().is_loss || is_layer(&node))
            || cause
                .nodes(self.rank)
                .find(|node| node.site_facts().module.is_some())
                .is_some_and(|node| is_in_model(&node))
    }

    /// A mean over the samples of a class, or the like, in a batch that has none.
    fn is_statistic_of_nothing(&self, cause: &Cause) -> bool {
        let origin = Node::get(self.rank, cause.origin.value.op);
        origin.is_some_and(|node| matches!(blame(&node, &cause.origin), (Reason::EmptyAverage(_), _)))
    }

    /// Whether a value that the program read is a model's output or a validation loss, and no statistic on the side.
    pub fn is_result(&self, value: &Tensor, cause: &Cause) -> bool {
        let is_lone = value.layout.numel() == 1;
        match self.purpose(value) {
            Some(Purpose::Training) => false,
            _ if self.is_output_or_loss(cause) => true,
            Some(Purpose::Evaluation) => is_lone && !self.is_statistic_of_nothing(cause),
            // A program with no model has no other results.
            None => is_lone && !self.has_model,
        }
    }

    /// Whether a value that went into a choice is a model's output outside training.
    pub fn is_decided_on(&self, value: &Tensor, cause: &Cause) -> bool {
        self.purpose(value) == Some(Purpose::Evaluation)
            && (self.is_output_or_loss(cause) || !self.is_statistic_of_nothing(cause))
    }

    /// Whether a value that the program tested is a batch's loss, or on the way to that.
    pub fn is_on_the_way_to_backward(&self, cause: &Cause) -> bool {
        self.differentiated.is_empty()
            || self.is_output_or_loss(cause)
            || cause.nodes(self.rank).any(|it| self.is_trained(&it))
    }
}
