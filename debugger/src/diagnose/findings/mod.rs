//! What explains an incident: the typed facts of the first rule that fits.
//!
//! A rule is the `find` of its file. It sees no other rule's facts, and makes no words.

pub mod device;
pub mod domain;
pub mod error;
pub mod exit;
pub mod freed_graph;
pub mod impossible;
pub mod in_place;
pub mod index;
pub mod inference;
pub mod mismatch;
pub mod non_finite;
pub mod other_device;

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
    FreedGraph(freed_graph::FreedGraph<'r>),
    InferenceTensor(inference::InferenceTensor<'r>),
    OtherDevice(other_device::OtherDevice<'r>),
    OutsideDomain(domain::OutsideDomain<'r>),
    Squeezed(mismatch::Squeezed<'r>),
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
            .or_else(|| freed_graph::find(rank, raised).map(Fault::FreedGraph))
            .or_else(|| inference::find(rank, raised).map(Fault::InferenceTensor))
            .or_else(|| other_device::find(rank, raised).map(Fault::OtherDevice))
            .or_else(|| domain::find(rank, raised).map(Fault::OutsideDomain))
            .or_else(|| mismatch::squeezed(rank, raised).map(Fault::Squeezed))
            .or_else(|| mismatch::find(rank, raised).map(|found| Fault::Mismatch(found.into())))
            .unwrap_or(Fault::Unknown)
    }

    /// The op to blame. It need not be the one that raised.
    pub fn op(&self, rank: &'r Rank, raised: &Raised) -> Option<Node<'r>> {
        match self {
            Fault::Device(error) => error.op().cloned(),
            Fault::ModifiedInPlace(modified) => Some(modified.write.clone()),
            Fault::IndexOutOfRange(index::Refused::ByOneHot(..)) => None,
            Fault::FreedGraph(freed) => Some(freed.kept.clone()),
            Fault::InferenceTensor(tensor) => Some(tensor.maker.clone()),
            Fault::OtherDevice(stray) => Some(stray.trail.first().unwrap_or(&stray.op).clone()),
            Fault::Squeezed(squeezed) => Some(squeezed.op.clone()),
            _ => error::raising_op(rank, raised),
        }
    }

    /// A tensor that was kept has the line that made it, and the step in which it was refused.
    pub fn place(&self, rank: &'r Rank, raised: &Raised) -> Place {
        let place = Place::of_error(rank, raised, self.op(rank, raised).as_ref());
        match self {
            Fault::FreedGraph(_) | Fault::InferenceTensor(_) | Fault::OtherDevice(_) => {
                Place { step: rank.steps.step_of(raised.before), ..place }
            }
            _ => place,
        }
    }

    /// `op` is the one to blame. A replay has no autograd, and one device.
    pub fn witness(&self, op: &Node, raised: &Raised) -> Option<Witness> {
        match self {
            Fault::ModifiedInPlace(it) => {
                Some(Witness { saved_by: Some(it.suspect.saver.id), ..Witness::new(op, None) })
            }
            Fault::FreedGraph(_) | Fault::InferenceTensor(_) | Fault::OtherDevice(_) => None,
            Fault::Squeezed(_) => error::raising_op(op.rank, raised).map(|op| Witness::new(&op, None)),
            _ => Some(Witness::new(op, None)),
        }
    }
}

/// Where an error is to be blamed, if no non-finite value is behind it.
pub fn place_of_error(rank: &Rank, raised: &Raised) -> Place {
    // The place of a shortage needs no account of the memory.
    let fault = if raised.memory.is_some() { Fault::Unknown } else { Fault::of(rank, raised) };
    fault.place(rank, raised)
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
