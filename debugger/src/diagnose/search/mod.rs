//! Finding a run's incidents: one for each cause, on the rank where it began.

mod absence;
pub mod exceptions;
pub mod incident;
pub mod lineage;
mod rank;
pub mod skips;
mod spread;

use crate::Run;
use crate::recheck::failed_rechecks;
use crate::replay::measure_after_the_fact;
use gradtape_recorder::Harmless;
use incident::{Incident, Severity, Symptom};

/// The crash or the exit status of a run, unless another incident explains it.
fn bad_exit<'r>(run: &'r Run, others: &[Incident]) -> Option<Incident<'r>> {
    let exits = run.ranks.iter().filter_map(|rank| Some((rank, rank.exit().filter(|exit| !exit.is_stop())?)));
    // A launcher's status only repeats a worker's.
    let (rank, exit) = exits.min_by_key(|(_, exit)| (exit.signal().is_none(), exit.stack.is_none()))?;
    let severity = match others.iter().map(|other| other.severity).max() {
        Some(Severity::Fatal) => return None,
        Some(Severity::Harmful) => exit.signal().map(|_| Severity::Harmful)?,
        _ => Severity::Fatal,
    };
    Some(Incident::new(rank, None, severity, Symptom::Exit(exit)))
}

/// In the order in which they happened.
pub fn incidents<'r>(run: &'r Run, harmless: &[Harmless]) -> Vec<Incident<'r>> {
    run.ranks.iter().for_each(measure_after_the_fact);
    let own = run.ranks.iter().flat_map(|rank| rank::incidents(rank, harmless)).collect();
    let mut all = spread::blame_senders(run, harmless, own);
    absence::blame_absent(run, &mut all);
    all.extend(bad_exit(run, &all));
    all.sort_by_key(Incident::order);
    // Beside any other incident, a failed recheck is only a remark.
    if all.is_empty()
        && let Some(first) = run.ranks.iter().flat_map(failed_rechecks).next()
    {
        all.push(Incident::new(first.node.rank, None, Severity::Harmful, Symptom::Recheck(first.node.id)));
    }
    all
}
