//! Following a non-finite value through collectives, to the rank where it began.

use super::explain::{Explanation, said};
use super::failures::{Found, Gravity, Symptom, is_parameter};
use super::walk::{Birth, Cause, Walker};
use super::{Failure, report};
use crate::words::ranks;
use crate::{Node, Run};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::{EventId, Group, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// Each stage of a pipeline is one hop forwards and one back.
const MOST_HOPS: usize = 256;

/// What a failure did to other ranks than its own.
pub(super) struct Spread {
    /// The collective by which it left.
    through: EventId,
    harmed: BTreeSet<u32>,
    /// In a sentence, for a failure that shows nowhere on its own rank.
    pub harm: String,
}

/// A bad value that a rank put into a collective, and its cause on that rank.
#[derive(Clone)]
struct Source<'r> {
    collective: Node<'r>,
    input: usize,
    cause: Cause,
}

impl Source<'_> {
    /// Lower is likelier.
    fn doubt(&self) -> impl Ord + use<> {
        let (origin, rank) = (&self.cause.origin, self.collective.rank);
        (origin.unlikeliness(), rank.steps.step_of(origin.value.op), rank.number)
    }
}

struct Tracer<'r, 'a> {
    run: &'r Run,
    harmless: &'a [Harmless],
    known: FxHashMap<(&'r Group, u64), Option<Source<'r>>>,
}

/// The tensors with non-finite values among a collective's inputs.
fn bad_inputs<'n>(collective: &'n Node) -> impl Iterator<Item = (usize, &'n Tensor)> {
    let bad = collective.inputs.iter().enumerate().filter(|(_, it)| it.stats.is_some_and(|stats| !stats.is_finite()));
    bad.map(|(index, input)| (index, &input.tensor))
}

impl<'r> Tracer<'r, '_> {
    /// Where a cause that was received comes from, if any rank's trace shows that.
    fn source_of(&mut self, rank: &'r Rank, cause: &Cause, hops: usize) -> Option<Source<'r>> {
        let received = Node::get(rank, cause.origin.value.op).filter(|_| cause.origin.birth == Birth::Received)?;
        let key = received.group().filter(|_| hops < MOST_HOPS)?;
        if let Some(known) = self.known.get(&key) {
            return known.clone();
        }
        // A forged trace may lead back here.
        self.known.insert(key, None);
        let mut sources = Vec::new();
        for collective in received.participants(self.run) {
            for (input, tensor) in bad_inputs(&collective) {
                let Some(cause) = Walker::new(collective.rank, self.harmless).cause_of(tensor) else { continue };
                let further = self.source_of(collective.rank, &cause, hops + 1);
                sources.push(further.unwrap_or_else(|| Source { collective: collective.clone(), input, cause }));
            }
        }
        let source = sources.into_iter().min_by_key(Source::doubt);
        self.known.insert(key, source.clone());
        source
    }
}

/// Whether the value would have been no failure on the rank that sent it, either.
fn is_excused(found: &Found, source: &Source) -> bool {
    let origin = &source.cause.origin;
    let Symptom::Harm(harm) = found.symptom else { return origin.harmless };
    (origin.harmless && !is_parameter(found.rank, &harm.value)) || (origin.deliberate && !harm.kind.is_certain())
}

/// Gives each failure whose cause was received to the rank that sent it.
pub(super) fn blame_senders<'r>(run: &'r Run, harmless: &[Harmless], found: Vec<Found<'r>>) -> Vec<Found<'r>> {
    let mut tracer = Tracer { run, harmless, known: FxHashMap::default() };
    let (mut kept, mut second_hand) = (Vec::new(), Vec::new());
    for found in found {
        let is_another = |source: &Source| {
            let own = found.cause.as_ref().map(|cause| cause.origin.value.op);
            (source.collective.rank.number, Some(source.cause.origin.value.op)) != (found.rank.number, own)
        };
        match found.cause.as_ref().and_then(|cause| tracer.source_of(found.rank, cause, 0)).filter(is_another) {
            Some(source) if is_excused(&found, &source) => {}
            Some(source) => second_hand.push((found, source)),
            None => kept.push(found),
        }
    }
    for (found, Source { collective, input, cause }) in second_hand {
        let rank = collective.rank;
        let at = kept.iter().position(|own| own.rank.number == rank.number && own.begins_like(&cause));
        let sent = Found::new(rank, Some(cause), found.gravity, Symptom::Sent(collective.id, input));
        let first_hand = match at {
            Some(at) if kept[at].gravity == Gravity::Passing && found.gravity > Gravity::Passing => {
                kept[at] = sent;
                &mut kept[at]
            }
            Some(at) => &mut kept[at],
            None => kept.push_mut(sent),
        };
        first_hand.gravity = first_hand.gravity.max(found.gravity);
        let spread = first_hand.spread.get_or_insert_with(|| {
            let harm = format!("On rank {}: {}", found.rank.number, report::summary(&found).1);
            Spread { through: collective.id, harmed: BTreeSet::new(), harm }
        });
        spread.harmed.extend(Some(found.rank.number).filter(|&harmed| harmed != rank.number));
    }
    // What no rank put in, all ranks received alike.
    let mut seen = BTreeSet::new();
    kept.retain(|found| {
        let origin = found.cause.as_ref().map(|cause| cause.origin).filter(|origin| origin.birth == Birth::Received);
        let collective = origin.and_then(|origin| Node::get(found.rank, origin.value.op)?.group());
        collective.is_none_or(|(group, number)| seen.insert((&group.name, number)))
    });
    kept
}

pub(super) fn describe(failure: &mut Failure, rank: &Rank, spread: &Spread) {
    failure.spread_to = spread.harmed.iter().copied().collect();
    if let Some(through) = Node::get(rank, spread.through).filter(|_| !spread.harmed.is_empty()) {
        let (name, line, harmed) = (&through.def().name, through.place().short_line(), ranks(&failure.spread_to));
        failure.explanation +=
            &format!(" It began on rank {}, left by {name} at {line}, and harmed {harmed}.", rank.number);
    }
}

/// For a value that came out of a collective, and that no rank is seen to have put in.
pub(super) fn explain_received(run: &Run, received: &Node, kind: &str) -> Explanation {
    let present: Vec<_> = received.participants(run).map(|node| node.rank.number).collect();
    let members = received.group().map_or(&[][..], |(group, _)| &group.ranks);
    let absent: Vec<_> = members.iter().copied().filter(|member| !present.contains(member)).collect();
    if members.is_empty() || !absent.is_empty() {
        let whose = if absent.is_empty() { "the other ranks".to_owned() } else { ranks(&absent) };
        let text = format!("This {kind} came in through a collective, and the trace lacks what {whose} put into it.");
        return said("other_rank", text, "copy the folders of all ranks into this trace, if there are more");
    }
    let text = format!("Every rank put finite values into this collective, and this {kind} came out.");
    let advice = "if it adds large values, divide them first or reduce in float32; if not, suspect the network";
    said("collective", text, advice)
}
