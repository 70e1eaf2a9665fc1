//! Following a non-finite value through collectives, to the rank where it began.

use super::incident::{Incident, Severity, Spread, Symptom, harms_training, is_parameter};
use crate::diagnose::origin::cause::{Cause, Source};
use crate::diagnose::origin::walk::Walker;
use crate::{Node, Run};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::{Group, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;

/// Each stage of a pipeline is one hop forwards and one back.
const MOST_HOPS: usize = 256;

/// A bad value that a rank put into a collective, and its cause on that rank.
#[derive(Clone)]
struct Sender<'r> {
    collective: Node<'r>,
    input: usize,
    cause: Cause,
}

impl Sender<'_> {
    /// Lower is likelier.
    fn doubt(&self) -> impl Ord + use<> {
        let (origin, rank) = (&self.cause.origin, self.collective.rank);
        (origin.unlikeliness(), rank.steps.step_of(origin.value.op), rank.number)
    }
}

struct Tracer<'r, 'a> {
    run: &'r Run,
    harmless: &'a [Harmless],
    known: FxHashMap<(&'r Group, u64), Option<Sender<'r>>>,
}

/// The tensors with non-finite values among a collective's inputs.
fn bad_inputs<'n>(collective: &'n Node) -> impl Iterator<Item = (usize, &'n Tensor)> {
    let bad = collective.inputs.iter().enumerate().filter(|(_, it)| it.is_non_finite());
    bad.map(|(index, input)| (index, &input.tensor))
}

impl<'r> Tracer<'r, '_> {
    /// Where a cause that was received comes from, if any rank's trace shows that.
    fn sender_of(&mut self, rank: &'r Rank, cause: &Cause, hops: usize) -> Option<Sender<'r>> {
        let received = Node::get(rank, cause.origin.value.op).filter(|_| cause.origin.source == Source::Received)?;
        let key = received.group().filter(|_| hops < MOST_HOPS)?;
        if let Some(known) = self.known.get(&key) {
            return known.clone();
        }
        // A forged trace may lead back here.
        self.known.insert(key, None);
        let mut senders = Vec::new();
        for collective in received.participants(self.run) {
            for (input, tensor) in bad_inputs(&collective) {
                let Some(cause) = Walker::new(collective.rank, self.harmless).cause_of(tensor) else { continue };
                let further = self.sender_of(collective.rank, &cause, hops + 1);
                senders.push(further.unwrap_or_else(|| Sender { collective: collective.clone(), input, cause }));
            }
        }
        let sender = senders.into_iter().min_by_key(Sender::doubt);
        self.known.insert(key, sender.clone());
        sender
    }
}

/// Whether the value would have been no failure on the rank that sent it, either.
fn is_excused(incident: &Incident, sender: &Sender) -> bool {
    let origin = &sender.cause.origin;
    let Symptom::Harm(harm) = incident.symptom else { return origin.harmless };
    (origin.harmless && !is_parameter(incident.rank, &harm.value)) || (origin.deliberate && !harms_training(harm))
}

/// Gives each failure whose cause was received to the rank that sent it.
pub fn blame_senders<'r>(run: &'r Run, harmless: &[Harmless], incidents: Vec<Incident<'r>>) -> Vec<Incident<'r>> {
    let mut tracer = Tracer { run, harmless, known: FxHashMap::default() };
    let (mut kept, mut second_hand) = (Vec::new(), Vec::new());
    for incident in incidents {
        let is_another = |sender: &Sender| {
            let own = incident.cause.as_ref().map(|cause| cause.origin.value.op);
            (sender.collective.rank.number, Some(sender.cause.origin.value.op)) != (incident.rank.number, own)
        };
        match incident.cause.as_ref().and_then(|cause| tracer.sender_of(incident.rank, cause, 0)).filter(is_another) {
            Some(sender) if is_excused(&incident, &sender) => {}
            Some(sender) => second_hand.push((incident, sender)),
            None => kept.push(incident),
        }
    }
    for (incident, Sender { collective, input, cause }) in second_hand {
        let rank = collective.rank;
        let at = kept.iter().position(|own| own.rank.number == rank.number && own.begins_like(&cause));
        let sent = Incident::new(rank, Some(cause), incident.severity, Symptom::Sent(collective.id, input));
        let first_hand = match at {
            Some(at) if kept[at].severity == Severity::Minor && incident.severity > Severity::Minor => {
                kept[at] = sent;
                &mut kept[at]
            }
            Some(at) => &mut kept[at],
            None => kept.push_mut(sent),
        };
        first_hand.severity = first_hand.severity.max(incident.severity);
        let harmed = Some(incident.rank.number).filter(|&harmed| harmed != rank.number);
        let fresh = || Spread { through: collective.id, harmed: BTreeSet::new(), first: Box::new(incident) };
        first_hand.spread.get_or_insert_with(fresh).harmed.extend(harmed);
    }
    // What no rank put in, all ranks received alike.
    let mut seen = BTreeSet::new();
    kept.retain(|incident| {
        let origin =
            incident.cause.as_ref().map(|cause| cause.origin).filter(|origin| origin.source == Source::Received);
        let collective = origin.and_then(|origin| Node::get(incident.rank, origin.value.op)?.group());
        collective.is_none_or(|(group, number)| seen.insert((&group.name, number)))
    });
    kept
}
