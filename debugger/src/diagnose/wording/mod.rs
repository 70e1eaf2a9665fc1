//! The last stage: every sentence of a diagnosis, made from typed facts for the framework of the trace.

mod compiled;
mod device;
mod ending;
mod error;
mod hardware;
mod harm;
mod in_place;
mod index;
pub mod learning;
pub mod memory;
mod mismatch;
mod non_finite;
mod reason;
mod refused;
pub mod remarks;
mod terms;

use super::failure::Failure;
use super::findings::{Fault, Finding};
use super::origin::rows::Rows;
use super::search::incident::{Incident, Spread, Waiting};
use crate::memory::Cause;
use crate::words::{capitalised, number, ranks};
use crate::{Framework, Node};
use gradtape_recorder::format::Raised;
use gradtape_recorder::read::Rank;

fn of_error(rank: &Rank, raised: &Raised, fault: &Fault) -> Failure {
    match fault {
        Fault::OutOfMemory(shortage) => shortage.describe(Framework::of(rank)),
        Fault::Device(error) => error.describe(),
        Fault::ModifiedInPlace(modified) => error::mistake(raised, modified.describe()),
        Fault::IndexOutOfRange(refused) => error::mistake(raised, refused.describe()),
        Fault::Mismatch(mismatch) => error::mistake(raised, mismatch.describe()),
        Fault::FreedGraph(freed) => error::mistake(raised, freed.describe()),
        Fault::InferenceTensor(tensor) => error::mistake(raised, tensor.describe()),
        Fault::OtherDevice(stray) => error::mistake(raised, stray.describe()),
        Fault::Squeezed(squeezed) => error::mistake(raised, squeezed.describe()),
        Fault::OutsideDomain(outside) => error::mistake(raised, outside.describe()),
        Fault::Unknown => Failure::new("exception", error::message(raised)),
    }
}

fn of_finding(incident: &Incident, finding: &Finding) -> Failure {
    let rank = incident.rank;
    match finding {
        Finding::ImpossibleOutput(impossible) => impossible.describe(),
        Finding::NonFinite(value) => value.describe(incident),
        Finding::Error(raised, fault) => {
            let op = fault.op(rank, raised);
            let witness = op.as_ref().and_then(|op| fault.witness(op, raised));
            Failure {
                witness,
                place: fault.place(rank, raised),
                ..of_error(rank, raised, fault).with_error(rank, raised, op.as_ref())
            }
        }
        Finding::BadExit(exit) => exit.describe(),
        Finding::AbsentRank(it) => Failure { place: it.place.clone(), is_absence: true, ..ending::of_absence(it) },
        Finding::Corruption(corruption) => corruption.describe(),
    }
}

pub fn headline(incident: &Incident) -> String {
    harm::harm(incident, "")
}

fn of_shortage(failure: &Failure) -> Option<String> {
    let why = match failure.cause? {
        Cause::Peak => "a peak",
        Cause::Leak => "a leak",
        Cause::Fragmentation => "fragmentation",
    };
    let line = failure.holders.as_ref()?.first().map(|first| format!(" at {}", first.place.short_line()));
    Some(format!(": {why}{}", line.unwrap_or_default()))
}

fn of_spread(rank: &Rank, spread: &Spread) -> Option<String> {
    let through = Node::get(rank, spread.through).filter(|_| !spread.harmed.is_empty())?;
    let harmed = ranks(&Vec::from_iter(spread.harmed.iter().copied()));
    Some(format!(" It began on rank {}, left by {}, and harmed {harmed}.", rank.number, through.place().op_at()))
}

fn of_waiting(Waiting { ranks: waiters, place, seconds }: &Waiting) -> String {
    let time = seconds.map(|seconds| format!(", for {} s or more", number(seconds.floor()))).unwrap_or_default();
    format!(" {} waited for it in {}, in step {}{time}.", capitalised(&ranks(waiters)), place.op_at(), place.step)
}

pub fn failure(incident: &Incident, finding: Option<&Finding>) -> Failure {
    let mut failure = finding.map(|finding| of_finding(incident, finding)).unwrap_or_default();
    if let Some(Rows { sample: Some(sample), batch_row: Some(row), .. }) =
        failure.rows.as_ref().filter(|_| !crate::words::is_rounding())
    {
        failure.explanation +=
            &format!(" It comes from sample {sample} of the data set, which is row {row} of its batch.");
    }
    if let Some(spread) = &incident.spread {
        failure.explanation.extend(of_spread(incident.rank, spread));
        failure.spread_to = spread.harmed.iter().copied().collect();
    }
    if let Some(waiting) = &incident.waiting {
        // An error's own message may have no full stop.
        failure.explanation += if failure.explanation.ends_with('.') { "" } else { "." };
        failure.explanation += &of_waiting(waiting);
    }
    let harm = harm::harm(incident, &of_shortage(&failure).unwrap_or_default());
    Failure { harm, rank: incident.guilty_rank(), waiting: incident.waiting.clone(), ..failure }
}
