//! The records that one failure's diagnosis rests on.

use super::failures::{self, Symptom};
use super::{Diagnosis, Question, Verdict, refuted, report};
use crate::{Node, Run};
use gradtape_recorder::format::{EventId, Summary};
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
            let core: BTreeSet<_> = refuted(rank).map(|(node, ..)| node.id).collect();
            let symptoms = rank.summary.iter().filter(|record| matches!(record, Summary::Mismatch { .. })).cloned();
            return Some(Evidence { symptoms: symptoms.collect(), searched: core.clone(), core });
        }
        let mut of_rank = diagnosis.failures.iter().filter(|listed| listed.rank == rank.number);
        let mut all = Vec::new();
        let searched = rank.consulted_by(|| all = failures::find(rank, &question.harmless));
        all.sort_by_key(failures::Found::order);
        let found = all.get(of_rank.position(|listed| listed.shown)?)?;
        let mut core = rank.consulted_by(|| drop(report::failure(found)));
        let mut symptoms = Vec::new();
        for &symptom in [&found.symptom].into_iter().chain(&found.later) {
            core.insert(symptom.event());
            match symptom {
                Symptom::Harm(harm) => {
                    core.extend(harm.value.writer);
                    symptoms.push(Summary::Harm(harm.clone()));
                }
                Symptom::Stall(first, last) => {
                    core.extend(last.value.writer.into_iter().chain([last.op]));
                    symptoms.extend([first, last].map(|skip| Summary::Skip(skip.clone())));
                }
                Symptom::Error(raised) => {
                    core.extend((raised.before.0.saturating_sub(EVENTS_BEFORE_AN_ERROR)..raised.before.0).map(EventId));
                    symptoms.push(Summary::Error(raised.clone()));
                }
            }
        }
        if let Some(witness) = failure.witness {
            let earlier = failure.trend.iter().filter_map(|point| rank.steps.events_in(point.step));
            let same = earlier.flat_map(|step| Node::all_in(rank, step)).filter(|node| node.site == witness.site);
            core.extend(same.map(|node| node.id).chain([witness.op]));
        }
        Some(Evidence { symptoms, searched: &searched | &core, core })
    }
}
