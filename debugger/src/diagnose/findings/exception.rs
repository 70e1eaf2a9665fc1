//! An error that no other rule explains, so that its own message has to.

use super::error;
use super::rule::Rule;
use crate::diagnose::failure::{Explanation, Failure};
use crate::diagnose::search::incident::Incident;
use crate::{Node, Run};
use gradtape_recorder::format::Raised;

pub struct Exception<'r> {
    raised: &'r Raised,
    op: Option<Node<'r>>,
}

impl<'r> Rule<'r> for Exception<'r> {
    fn find(_: &'r Run, incident: &Incident<'r>) -> Option<Self> {
        incident.error().map(|raised| Exception { raised, op: error::raising_op(incident.rank, raised) })
    }

    fn op(&self) -> Option<&Node<'r>> {
        self.op.as_ref()
    }

    fn describe(&self, incident: &Incident) -> Failure {
        error::failure(
            incident.rank,
            self.raised,
            self.op(),
            Explanation::new("exception", error::message(self.raised)),
        )
    }
}
