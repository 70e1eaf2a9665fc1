//! The rank, step and op that a page is about.

use gradtape_debugger::diagnose::{Diagnosis, Failure, Question};
use gradtape_debugger::timeline::latest_trained_pass;
use gradtape_debugger::{Error, Node, Run};
use gradtape_recorder::format::EventId;
use gradtape_recorder::read::Rank;

#[derive(Default)]
pub struct Options {
    pub question: Question,
    /// By default that of the failure, or else the first.
    pub rank: Option<u32>,
    /// By default that of the failure, or else the last.
    pub step: Option<u64>,
    /// The op to open at. It goes before `step`.
    pub op: Option<EventId>,
}

pub(crate) struct Focus<'r> {
    pub rank: &'r Rank,
    pub event: EventId,
    /// The event is the op to select, and not just the start of a step.
    pub is_op: bool,
    /// If it began on this rank.
    pub failure: Option<&'r Failure>,
}

impl<'r> Focus<'r> {
    pub fn new(run: &'r Run, diagnosis: &'r Diagnosis, options: &Options) -> Result<Focus<'r>, Error> {
        let rank = run.rank(options.rank.or(diagnosis.failure.as_ref().map(|failure| failure.rank)))?;
        let failure = diagnosis.failure.as_ref().filter(|failure| failure.rank == rank.number);
        if let Some(op) = options.op.filter(|&op| Node::get(rank, op).is_none()) {
            return Err(Error::Unanswerable(format!("the trace has no op {}", op.0)));
        }
        let blamed = failure.filter(|it| options.step.is_none_or(|step| step == it.place.step));
        let op = options.op.or(blamed.map(|failure| failure.place.event));
        // A run that does not learn may have only a line to blame, which is near no op.
        let is_op = options.op.is_some() || blamed.is_some_and(|it| it.place.op.is_some() || it.parameters.is_none());
        let event = match (op, options.step) {
            (Some(op), _) => op,
            (None, Some(step)) => {
                let too_late = || Error::Unanswerable(format!("the run ended before step {step}"));
                rank.steps.events_in(step).ok_or_else(too_late)?.start
            }
            (None, None) => {
                rank.steps.passes().get(latest_trained_pass(rank)).map_or(EventId(0), |it| it.pass.first_event)
            }
        };
        Ok(Focus { rank, event, is_op, failure })
    }
}
