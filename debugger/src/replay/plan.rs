//! Which steps can be replayed, and from which keyframes.

use crate::words::ranges;
use crate::{Error, Node, unanswerable};
use bytesize::ByteSize;
use gradtape_recorder::format::{Effect, EventId, OpDef, Reproducer, Summary};
use gradtape_recorder::read::{Keyframe, Rank};

/// The keyframes that replay one step.
pub(crate) struct Plan {
    pub keyframes: Vec<Keyframe>,
    /// Ops before this only lead up to the step.
    pub first_event: EventId,
    pub note: Option<String>,
}

impl Plan {
    pub fn of_reproducer(rank: &Rank, reproducer: &Reproducer) -> Plan {
        let values = if reproducer.synthetic { "made-up values" } else { "the elements that matter" };
        let note = Some(format!("This is a report. It has only the ops around the cause, cut down to {values}."));
        Plan {
            keyframes: keyframe_holding(rank, reproducer.witness).into_iter().collect(),
            first_event: EventId(0),
            note,
        }
    }

    /// With `prefers_whole`, running on goes before a keyframe that has the witness but only part of the step.
    pub fn new(rank: &Rank, step: u64, witness: Option<EventId>, prefers_whole: bool) -> Result<Plan, Error> {
        let holds_witness = |keyframe: &Keyframe| witness.is_some_and(|op| keyframe.events.contains(&op));
        let is_own = |keyframe: &&Keyframe| step_of(rank, keyframe) == step || holds_witness(keyframe);
        let own: Vec<_> = usable(rank).filter(is_own).cloned().collect();
        let events = rank.steps.events_in(step).unwrap_or_default();
        let (covered, in_step) = (total_length(&own), events.end.0.saturating_sub(events.start.0));
        // The first step's keyframe leaves out the making of the model.
        let is_whole = !own.is_empty() && (step == 0 || covered >= in_step - in_step / 10);
        let own_will_do = is_whole || (!prefers_whole && own.iter().any(holds_witness));
        let running_on = running_on_through(rank, step);
        let note = (!is_whole).then(|| {
            let percent = (covered as f64 / in_step as f64 * 100.0).ceil();
            match running_on {
                Some(_) => {
                    format!("This is the {percent}% of the step that has a keyframe. --step {step} runs it all.")
                }
                None => format!("The trace has the values for only {percent}% of this step."),
            }
        });
        match running_on.filter(|_| !own_will_do) {
            Some(keyframe) => Ok(Plan { keyframes: vec![keyframe], first_event: events.start, note: None }),
            None if own.is_empty() => no_keyframe(rank, step),
            None => Ok(Plan { keyframes: own, first_event: EventId(0), note }),
        }
    }
}

/// Views need not run, since every input is rebuilt from its recorded layout.
pub(super) fn computes(node: &Node) -> bool {
    let writes = node.outputs.iter().any(|output| matches!(output.effect, Effect::New | Effect::Written));
    // An op that was refused memory did nothing, and the replay of the allocations checks the refusal.
    let is_refused = || records!(node.rank, Summary::Error).any(|it| it.op == Some(node.id) && it.memory.is_some());
    (writes || (node.error.is_some() && !is_refused())) && node.def().name != OpDef::ARRIVAL
}

pub(super) fn total_length(keyframes: &[Keyframe]) -> u64 {
    keyframes.iter().map(|keyframe| keyframe.events.end.0 - keyframe.events.start.0).fold(0, u64::saturating_add)
}

fn usable(rank: &Rank) -> impl Iterator<Item = &Keyframe> {
    rank.keyframes.iter().filter(|keyframe| !keyframe.events.is_empty())
}

/// A keyframe may begin or end a few events into a neighbouring step.
fn step_of(rank: &Rank, keyframe: &Keyframe) -> u64 {
    rank.steps.step_of(EventId(keyframe.events.start.0.midpoint(keyframe.events.end.0)))
}

fn running_on_through(rank: &Rank, step: u64) -> Option<Keyframe> {
    rank.running_on_through(rank.steps.events_in(step)?).filter(|_| has_step(rank, step))
}

/// What follows the last update is often no more than the program freeing its tensors.
pub(super) fn has_step(rank: &Rank, step: u64) -> bool {
    let mut ops = Node::all_in(rank, rank.steps.events_in(step).unwrap_or_default());
    step < rank.steps.completed() || ops.any(|node| computes(&node))
}

/// The shortest way to one op.
pub(crate) fn keyframe_holding(rank: &Rank, op: EventId) -> Option<Keyframe> {
    let own = rank.keyframes.iter().find(|keyframe| keyframe.events.contains(&op)).cloned();
    own.or_else(|| rank.running_on_through(op..rank.steps.pass_of(op)?.pass.end_event))
}

pub fn replayable_steps(rank: &Rank) -> Vec<u64> {
    let mut steps: Vec<_> = rank.steps.passes().iter().map(|numbered| numbered.step).collect();
    steps.dedup();
    steps.retain(|&step| running_on_through(rank, step).is_some());
    steps.extend(usable(rank).map(|keyframe| step_of(rank, keyframe)).filter(|&step| has_step(rank, step)));
    steps.sort_unstable();
    steps.dedup();
    steps
}

/// Why a replay cannot run on to the end of the trace, if it cannot.
pub(crate) fn why_running_on_ends(rank: &Rank) -> Option<String> {
    rank.summary.iter().find_map(|record| {
        let Summary::RunOnEnd { end_event, limit_bytes } = *record else { return None };
        Some(format!(
            "The batches outgrew their {} at step {}. To keep more, record with a larger --keep-batches or --max-size.",
            ByteSize(limit_bytes),
            rank.steps.step_of(end_event)
        ))
    })
}

pub(super) fn no_keyframe<T>(rank: &Rank, step: u64) -> Result<T, Error> {
    let steps = replayable_steps(rank);
    let others = match steps.len() {
        0 => return unanswerable("the trace holds no keyframe, so no step of it can be replayed"),
        1 => format!("step {} can be replayed", steps[0]),
        _ => format!("steps {} can be replayed", ranges(&steps)),
    };
    if rank.steps.events_in(step).is_some_and(|events| rank.is_rotated(events)) {
        return unanswerable(format!("the ops of step {step} were rotated out; {others}"));
    }
    unanswerable(match why_running_on_ends(rank) {
        _ if !has_step(rank, step) => format!("the run ended before step {step}; {others}"),
        Some(why) => format!("step {step} was not saved; {others}. {why}"),
        None => format!("step {step} was not saved; {others}. To save it, record again with --keep {step}"),
    })
}
