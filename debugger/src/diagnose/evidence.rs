//! The records that one failure's diagnosis rests on.

use super::findings::Finding;
use super::search::incident::{Symptom, Verdict};
use super::search::{self, skips::Stall};
use super::{Diagnosis, Question, wording};
use crate::recheck::failed_rechecks;
use crate::{Node, Run};
use gradtape_recorder::format::{EventId, Harm, HarmKind, Skip, Summary};
use std::collections::BTreeSet;

/// An error may have no op, and is then explained by what ran just before it.
const EVENTS_BEFORE_AN_ERROR: u64 = 256;

#[derive(Default)]
pub(crate) struct Evidence {
    /// How the failure showed.
    pub symptoms: Vec<Summary>,
    /// The ops from the cause to the harm, and those that its explanation looks at.
    pub core: BTreeSet<EventId>,
    /// With all that the search went through.
    pub searched: BTreeSet<EventId>,
}

impl Evidence {
    pub fn of(run: &Run, question: &Question, diagnosis: &Diagnosis) -> Option<Evidence> {
        let failure = diagnosis.failure.as_ref()?;
        let rank = run.rank(Some(failure.rank)).ok()?;
        if diagnosis.verdict == Verdict::Corrupt {
            let core: BTreeSet<_> = failed_rechecks(rank).map(|failed| failed.node.id).collect();
            let symptoms = rank.summary.iter().filter(|record| matches!(record, Summary::Mismatch { .. })).cloned();
            return Some(Evidence { symptoms: symptoms.collect(), searched: core.clone(), core });
        }
        let mut all = Vec::new();
        let searched = rank.consulted_by(|| all = search::incidents(run, &question.harmless));
        let incident = all.get(diagnosis.failures.iter().position(|listed| listed.shown)?)?;
        let explain = || drop(wording::failure(incident, Finding::of(run, incident).as_ref()));
        // A shortage rests on whole ranges of events, which the report chooses.
        let mut core = if diagnosis.verdict == Verdict::Oom { BTreeSet::new() } else { rank.consulted_by(explain) };
        let (mut symptoms, mut checks) = (Vec::new(), BTreeSet::new());
        // A report lacks what lay between two streaks at one check, so it would read them as one.
        let is_new =
            |it: &&Symptom| if let Symptom::Stall(stall) = it { checks.insert(stall.first.check) } else { true };
        for &symptom in [&incident.symptom].into_iter().chain(&incident.later).filter(is_new) {
            core.insert(symptom.event());
            match symptom {
                Symptom::Harm(harm) => {
                    core.extend(harm.value.writer);
                    symptoms.push(Summary::Harm(harm.clone()));
                }
                Symptom::Exit(exit) => symptoms.push(Summary::Exit(exit.clone())),
                Symptom::Stall(Stall { first, last, lost }) => {
                    core.extend(last.value.writer.into_iter().chain([last.op]));
                    symptoms.extend([first, last].map(|skip| Summary::Skip(Skip { lost, ..skip.clone() })));
                }
                Symptom::Sent(op, input) => {
                    let sent = Node::get(rank, op)?;
                    let value = sent.inputs.get(input)?.tensor.clone();
                    core.extend(value.writer);
                    let harm = Harm { kind: HarmKind::Sent, op, site: sent.site, value, origin: None };
                    symptoms.push(Summary::Harm(harm));
                }
                Symptom::Waits(_) | Symptom::Recheck(_) => return None,
                Symptom::Error(raised) => {
                    core.extend((raised.before.0.saturating_sub(EVENTS_BEFORE_AN_ERROR)..raised.before.0).map(EventId));
                    symptoms.push(Summary::Error(raised.clone()));
                }
            }
        }
        // The path goes through the result of a collective, and the walk through the collective itself.
        let on_path = failure.trail.iter().filter_map(|&op| Node::get(rank, op)?.collective_on(rank));
        core.extend(on_path.map(|collective| collective.id));
        if let Some(witness) = failure.witness {
            let earlier = failure.trend.iter().filter_map(|point| rank.steps.events_in(point.step));
            let same = earlier.flat_map(|step| Node::all_in(rank, step)).filter(|node| node.site == witness.site);
            core.extend(same.map(|node| node.id).chain([witness.op]));
        }
        Some(Evidence { symptoms, searched: &searched | &core, core })
    }
}
