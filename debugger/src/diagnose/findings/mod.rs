//! What explains an incident.
//!
//! Each file has one kind of finding: its typed facts, the rule that gathers them, and their words. To add a diagnosis,
//! write such a file and name it in the list below.

use super::failure::Failure;
use super::search::incident::{Incident, Severity, Symptom};
use crate::{Node, Place, Run};
use gradtape_recorder::format::Raised;
use gradtape_recorder::read::Rank;
use rule::Rule;

pub mod absence;
mod device;
mod error;
mod exception;
pub mod exit;
mod impossible;
mod in_place;
mod index;
mod memory;
mod mismatch;
mod non_finite;
mod reason;
pub mod recheck;
mod rule;

macro_rules! findings {
    ($($file:ident::$name:ident$(<$life:lifetime>)?,)*) => {
        pub enum Finding<'r> {
            $($name(Box<$file::$name$(<$life>)?>),)*
        }

        impl<'r> Finding<'r> {
            /// By the first rule that fits.
            pub fn of(run: &'r Run, incident: &Incident<'r>) -> Option<Finding<'r>> {
                None$(.or_else(|| Some(Finding::$name(Box::new(Rule::find(run, incident)?)))))*
            }

            fn op(&self) -> Option<&Node<'r>> {
                match self {
                    $(Finding::$name(facts) => facts.op(),)*
                }
            }

            pub fn describe(&self, incident: &Incident) -> Failure {
                match self {
                    $(Finding::$name(facts) => facts.describe(incident),)*
                }
            }
        }
    };
}

findings! {
    impossible::ImpossibleOutput<'r>,
    non_finite::NonFinite<'r>,
    memory::OutOfMemory<'r>,
    device::DeviceError<'r>,
    in_place::ModifiedInPlace<'r>,
    index::IndexOutOfRange<'r>,
    mismatch::Mismatch<'r>,
    exception::Exception<'r>,
    exit::BadExit<'r>,
    absence::AbsentRank,
    recheck::Corruption<'r>,
}

/// Where an error is to be blamed, if no non-finite value is behind it.
pub fn place_of_error<'r>(run: &'r Run, rank: &'r Rank, raised: &'r Raised) -> Place {
    // The place of a shortage needs no account of the memory.
    if raised.memory.is_some() {
        return error::place(rank, raised, error::raising_op(rank, raised).as_ref());
    }
    let finding = Finding::of(run, &Incident::new(rank, None, Severity::Fatal, Symptom::Error(raised)));
    error::place(rank, raised, finding.as_ref().and_then(Finding::op))
}
