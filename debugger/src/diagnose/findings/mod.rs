//! What explains an incident: the typed facts of the first rule that fits.
//!
//! A rule is the `find` of its file. It sees no other rule's facts, and makes no words.

pub mod device;
pub mod error;
pub mod exit;
pub mod impossible;
pub mod in_place;
pub mod index;
pub mod mismatch;
pub mod non_finite;

use super::search::incident::{Absence, Incident, Symptom};
use crate::memory::{Refusal, Shortage};
use crate::recheck::Corruption;
use crate::replay::Witness;
use crate::{Node, Place, Run};
use gradtape_recorder::format::Raised;
use gradtape_recorder::read::Rank;

#[expect(clippy::large_enum_variant, reason = "a diagnosis makes only one")]
pub enum Finding<'r> {
    ImpossibleOutput(impossible::ImpossibleOutput<'r>),
    NonFinite(non_finite::NonFinite<'r>),
    Error(&'r Raised, Fault<'r>),
    BadExit(exit::BadExit<'r>),
    AbsentRank(Absence),
    Corruption(Corruption<'r>),
}

/// What is behind an error that no non-finite value led to.
pub enum Fault<'r> {
    OutOfMemory(Box<Shortage<'r>>),
    Device(device::DeviceError<'r>),
    ModifiedInPlace(in_place::ModifiedInPlace<'r>),
    IndexOutOfRange(index::Refused<'r>),
    Mismatch(Box<mismatch::Mismatch<'r>>),
    /// Its own message has to explain it.
    Unknown,
}

impl<'r> Finding<'r> {
    pub fn of(run: &'r Run, incident: &Incident<'r>) -> Option<Finding<'r>> {
        (impossible::find(incident).map(Finding::ImpossibleOutput))
            .or_else(|| non_finite::find(run, incident).map(Finding::NonFinite))
            .or_else(|| match incident.symptom {
                Symptom::Error(raised) => Some(Finding::Error(raised, Fault::of(incident.rank, raised))),
                Symptom::Exit(exit) => Some(Finding::BadExit(exit::find(incident.rank, exit))),
                Symptom::Recheck(_) => Corruption::of(run).map(Finding::Corruption),
                _ => incident.absence.clone().map(Finding::AbsentRank),
            })
    }
}

impl<'r> Fault<'r> {
    fn of(rank: &'r Rank, raised: &'r Raised) -> Fault<'r> {
        (Refusal::of(rank, raised).map(|refusal| Fault::OutOfMemory(Shortage::of(rank, refusal).into())))
            .or_else(|| device::find(rank, raised).map(Fault::Device))
            .or_else(|| in_place::find(rank, raised).map(Fault::ModifiedInPlace))
            .or_else(|| index::find(rank, raised).map(Fault::IndexOutOfRange))
            .or_else(|| mismatch::find(rank, raised).map(|found| Fault::Mismatch(found.into())))
            .unwrap_or(Fault::Unknown)
    }

    /// The op to blame. It need not be the one that raised.
    pub fn op(&self, rank: &'r Rank, raised: &Raised) -> Option<Node<'r>> {
        match self {
            Fault::Device(error) => error.op().cloned(),
            Fault::ModifiedInPlace(modified) => Some(modified.write.clone()),
            Fault::IndexOutOfRange(index::Refused::ByOneHot(..)) => None,
            _ => error::raising_op(rank, raised),
        }
    }

    pub fn witness(&self, op: &Node) -> Witness {
        let saved_by = if let Fault::ModifiedInPlace(modified) = self { Some(modified.suspect.saver.id) } else { None };
        Witness { saved_by, ..Witness::new(op, None) }
    }
}

/// Where an error is to be blamed, if no non-finite value is behind it.
pub fn place_of_error(rank: &Rank, raised: &Raised) -> Place {
    // The place of a shortage needs no account of the memory.
    let fault = if raised.memory.is_some() { Fault::Unknown } else { Fault::of(rank, raised) };
    Place::of_error(rank, raised, fault.op(rank, raised).as_ref())
}

/// Where an incident began.
pub fn place(incident: &Incident) -> Place {
    let rank = incident.rank;
    match (&incident.cause, &incident.absence, incident.symptom) {
        (Some(cause), ..) => cause.place(rank),
        (_, Some(absence), _) => absence.place.clone(),
        (.., Symptom::Error(raised)) => place_of_error(rank, raised),
        (.., Symptom::Exit(exit)) => exit::place(rank, exit),
        (.., symptom) => Place::of_event(rank, symptom.event()),
    }
}
