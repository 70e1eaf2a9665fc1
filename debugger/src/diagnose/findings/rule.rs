//! What each kind of finding provides.

use crate::diagnose::failure::Failure;
use crate::diagnose::search::incident::Incident;
use crate::{Node, Run};

pub trait Rule<'r>: Sized {
    /// The facts, if this rule explains the incident. It sees no other rule's, and makes no words.
    fn find(run: &'r Run, incident: &Incident<'r>) -> Option<Self>;

    /// For an error, the op to blame. It need not be the one that raised.
    fn op(&self) -> Option<&Node<'r>> {
        None
    }

    /// The facts in words, for the framework of the trace.
    fn describe(&self, incident: &Incident) -> Failure;
}
