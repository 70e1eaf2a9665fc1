//! One failure in full, as the faces show it.

use super::origin::rows::Rows;
use super::origin::trend::TrendPoint;
use super::search::incident::Waiting;
use crate::describe::TensorFacts;
use crate::memory::{Cause, Holder};
use crate::node::is_torch;
use crate::replay::Witness;
use crate::{Node, Place};
use gradtape_ops::{Decision, Special, aten};
use gradtape_recorder::format::{EventId, Pass, Phase, Raised, Summary};
use gradtape_recorder::read::Rank;
use serde::Serialize;

const MOST_INPUTS_SHOWN: usize = 8;

#[derive(Debug, Default, Serialize)]
pub struct Failure {
    /// Where it began.
    #[serde(flatten)]
    pub place: Place,
    pub rank: u32,
    /// What went wrong in the end, in a sentence.
    pub harm: String,
    pub mechanism: &'static str,
    pub explanation: String,
    pub advice: Option<String>,
    /// The path includes a link that is inferred, and was not seen.
    pub guess: bool,
    /// Counting from 0, in a step with several backward passes.
    pub micro_batch: Option<u32>,
    /// The optimizer's own count, where a resume makes it differ.
    pub trainer_step: Option<u64>,
    /// The innermost frame in a library other than PyTorch, if one lies inside the user's line.
    pub library: Option<Place>,
    /// The forward op that the guilty one differentiates.
    pub derivative_of: Option<String>,
    pub output: Option<TensorFacts>,
    pub inputs: Vec<TensorFacts>,
    /// Coordinates in the output of the first few bad elements.
    pub elements: Vec<Vec<u64>>,
    /// The input data behind the first of them.
    pub rows: Option<Rows>,
    /// From the cause to the harm, one entry for each line and module.
    pub path: Vec<Hop>,
    /// Every op on that path.
    #[serde(skip)]
    pub trail: Vec<EventId>,
    /// The largest magnitude that this op gave in earlier steps.
    pub trend: Vec<TrendPoint>,
    /// The other ranks that the value harmed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub spread_to: Vec<u32>,
    /// The collective in which other ranks waited for this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Waiting>,
    /// For a run that does not learn, the names of those that it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameters: Option<Vec<String>>,
    /// Why memory ran out, and the lines that held it, the one to change first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holders: Option<Vec<Holder>>,
    /// A rank failed only by not being there, so no op is at fault.
    #[serde(skip)]
    pub is_absence: bool,
    /// The `trend` shows that the values grew over several steps.
    #[serde(skip)]
    pub has_diverged: bool,
    /// The error, if it was for want of memory.
    #[serde(skip)]
    pub(crate) shortage: Option<Raised>,
    #[serde(skip)]
    pub(crate) witness: Option<Witness>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Hop<Holds = String> {
    #[serde(flatten)]
    pub place: Place,
    /// What it left, as in `2 NaN`.
    pub holds: Holds,
    /// The link from the previous hop is inferred.
    pub guess: bool,
}

impl Hop {
    pub(super) fn at(node: &Node, holds: impl Into<String>) -> Hop {
        Hop { place: node.place(), holds: holds.into(), guess: false }
    }
}

/// The plain name of the forward op that a backward op differentiates.
pub(super) fn derivative_of(node: &Node) -> Option<String> {
    let (names, site) = (&node.rank.names, node.site_facts());
    let forward = names.site_op(site.forward?).filter(|def| !def.is_observation() && !site.recomputed)?;
    // A custom function's node is credited to its first op, which says nothing of it.
    let custom = node.autograd_node().filter(|_| !node.is_built_in_backward()).and_then(aten::function_of_node);
    let traits = crate::node::traits_at(node.rank, site.forward?);
    let is_cast = traits.decides == Some(Decision::Cast) && !traits.is(Special::Assign);
    Some(custom.unwrap_or(if is_cast { "a cast" } else { aten::public_name(&forward.name) }).to_owned())
}

impl Failure {
    pub(super) fn new(mechanism: &'static str, explanation: impl Into<String>) -> Failure {
        Failure { mechanism, explanation: explanation.into(), ..Failure::default() }
    }

    pub(super) fn advising(self, advice: impl Into<String>) -> Failure {
        Failure { advice: Some(advice.into()), ..self }
    }

    /// Adds the op that is at fault, and those of its inputs that matter.
    pub(super) fn with_op(self, node: &Node, inputs: impl IntoIterator<Item = usize>) -> Failure {
        let inputs = inputs.into_iter().take(MOST_INPUTS_SHOWN).map(|index| node.input_facts(index)).collect();
        Failure { inputs, derivative_of: derivative_of(node), ..self }
    }

    /// Adds where an error is to be blamed.
    pub(super) fn with_error(self, rank: &Rank, raised: &Raised, op: Option<&Node>) -> Failure {
        let failure = Failure { place: Place::of_error(rank, raised, op), ..self };
        let Some(op) = op else { return failure.with_moment(rank, raised.before) };
        failure.with_moment(rank, op.id).with_op(op, 0..op.inputs.len()).with_library(op)
    }

    pub(super) fn with_output(self, node: &Node, index: usize) -> Failure {
        let output = &node.outputs[index];
        let elements = output.bad.iter().map(|&flat| output.tensor.layout.unravel(flat).to_vec()).collect();
        Failure { output: Some(node.output_facts(index)), elements, ..self }
    }

    pub(super) fn with_library(self, node: &Node) -> Failure {
        let mut inside = node.rank.names.site_frames(node.site).take_while(|frame| frame.library);
        let library = inside.find(|frame| !is_torch(frame)).map(|frame| Place::at(node.rank, node.id, Some(frame)));
        let library = library.filter(|it| (&it.file, it.line) != (&self.place.file, self.place.line));
        Failure { library, ..self }
    }

    /// Adds where an event lies in the trainer's own counts.
    pub(super) fn with_moment(self, rank: &Rank, event: EventId) -> Failure {
        let passes = rank.steps.passes_in(rank.steps.step_of(event)).iter().map(|numbered| &numbered.pass);
        let batches: Vec<&Pass> = passes.filter(|pass| pass.backward && !pass.skipped).collect();
        let earlier = batches.iter().filter(|pass| pass.end_event <= event).count();
        let is_divided = (earlier > 0 || batches.len() > 1) && self.place.phase != Phase::Optimizer.name();
        let resumed = records!(rank, Summary::Optimizer).next().map(|first| first.earlier_steps);
        let trainer_step = resumed.filter(|&steps| steps > 0).map(|steps| steps.saturating_add(self.place.step));
        Failure { micro_batch: is_divided.then_some(earlier as u32), trainer_step, ..self }
    }
}
