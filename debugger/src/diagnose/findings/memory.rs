//! A request for memory that was refused. [`memory`] knows why.

use super::error;
use super::rule::Rule;
use crate::Run;
use crate::diagnose::failure::{Explanation, Failure};
use crate::diagnose::search::incident::Incident;
use crate::memory::{self, Refusal, Shortage};

pub struct OutOfMemory<'r>(Shortage<'r>);

impl<'r> Rule<'r> for OutOfMemory<'r> {
    fn find(_: &'r Run, incident: &Incident<'r>) -> Option<Self> {
        Some(OutOfMemory(Shortage::of(incident.rank, Refusal::of(incident.rank, incident.error()?)?)))
    }

    fn describe(&self, incident: &Incident) -> Failure {
        let (shortage, raised) = (&self.0, self.0.refusal.raised);
        let (text, advice) = memory::explain(shortage);
        let explanation = Explanation { mechanism: "out_of_memory", text, advice };
        Failure {
            cause: Some(shortage.cause),
            holders: Some(shortage.holders()),
            shortage: Some(raised.clone()),
            memory: Some(shortage.account.clone()),
            ..error::failure(incident.rank, raised, error::raising_op(incident.rank, raised).as_ref(), explanation)
        }
    }
}
