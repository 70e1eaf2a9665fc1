//! An op that gave another result when the recording ran it again.

use super::impossible;
use super::rule::Rule;
use crate::Run;
use crate::diagnose::failure::Failure;
use crate::diagnose::search::incident::{Incident, Symptom};
use crate::recheck::{FailedRecheck, failed_rechecks};

pub struct Corruption<'r> {
    first: FailedRecheck<'r>,
    others: usize,
}

impl<'r> Corruption<'r> {
    fn of(run: &'r Run) -> Option<Corruption<'r>> {
        let mut all = run.ranks.iter().flat_map(failed_rechecks);
        Some(Corruption { first: all.next()?, others: all.count() })
    }

    fn others_text(&self) -> String {
        if self.others > 0 { format!(" {} more of the rechecked ops did so too.", self.others) } else { String::new() }
    }
}

/// The warning beside another failure.
pub fn note(run: &Run) -> Option<String> {
    let corruption = Corruption::of(run)?;
    let (place, also) = (corruption.first.node.place(), corruption.others_text());
    let (step, op) = (place.step, place.op_at());
    Some(format!("At step {step}, {op} gave two results for the same inputs.{also} Suspect the hardware."))
}

impl<'r> Rule<'r> for Corruption<'r> {
    fn find(run: &'r Run, incident: &Incident<'r>) -> Option<Self> {
        matches!(incident.symptom, Symptom::Recheck(_)).then(|| Corruption::of(run))?
    }

    fn describe(&self, _: &Incident) -> Failure {
        let FailedRecheck { node, output, is_outvoted } = &self.first;
        let whose = if *is_outvoted { "the odd one, and went on with it" } else { "the usual one" };
        let text = format!(
            "The recording ran this op again, and the bits differed. The program got {whose}.{} This line is not at \
             fault: suspect the hardware.",
            self.others_text()
        );
        impossible::of_hardware(node, *output, "failed_recheck", text)
    }
}
