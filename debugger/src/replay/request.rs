//! What to replay, and the failure to look out for.

use super::plan::{Plan, has_step, replayable_steps};
use crate::{Error, Node, Place, Run};
use gradtape_recorder::format::{EventId, NameId, Raised};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::Kind;

#[derive(Debug, Default)]
pub struct Request {
    pub step: Option<u64>,
    pub rank: Option<u32>,
    pub target: Option<Target>,
    /// Replay the allocations alone, within this capacity.
    pub memory_limit: Option<u64>,
}

/// The failure that a replay should reproduce, as a diagnosis gives it.
#[derive(Clone, Debug)]
pub struct Target {
    pub(crate) rank: u32,
    pub(crate) place: Place,
    pub(crate) witness: Option<Witness>,
    /// The error, if it was for want of memory.
    pub(crate) shortage: Option<Raised>,
    /// The user asked for this one among the run's failures.
    pub(crate) is_named: bool,
}

/// The op that a replay must see go wrong again.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Witness {
    pub op: EventId,
    /// It goes wrong in every pass of its step, so any op of its site will do.
    pub recurs: bool,
    pub site: NameId,
    /// `None` if it raised.
    pub kind: Option<Kind>,
    /// It raised nothing itself, but overwrote what this op had saved for backward.
    pub saved_by: Option<EventId>,
    /// An earlier op that must have run, if this one is to count.
    pub cause: Option<EventId>,
}

impl Witness {
    pub fn new(node: &Node, kind: Option<Kind>) -> Witness {
        Witness { op: node.id, recurs: false, site: node.site, kind, saved_by: None, cause: None }
    }

    /// For a failure that began at `place`, where nothing can stand in for what made the value: code that went unseen,
    /// another rank, an op that is lost.
    pub fn after(self, place: &Place) -> Witness {
        // With no op, the place is that of the first one that is known to have had the value.
        let cause = if place.op.is_some() { place.event } else { EventId(u64::MAX) };
        Witness { cause: Some(cause).filter(|&cause| cause != self.op), ..self }
    }
}

/// What a request comes to.
pub(crate) struct Aim {
    pub step: u64,
    /// If its failure began in that step.
    pub target: Option<Target>,
    pub plan: Plan,
}

impl Request {
    /// The rank to replay, and the target if it is that rank's.
    pub(super) fn subject<'r>(&self, run: &'r Run) -> Result<(&'r Rank, Option<&Target>), Error> {
        let rank = run.rank(self.rank.or(self.target.as_ref().map(|target| target.rank)))?;
        Ok((rank, self.target.as_ref().filter(|target| target.rank == rank.number)))
    }

    pub(crate) fn aim(&self, run: &Run) -> Result<Aim, Error> {
        let (rank, target) = self.subject(run)?;
        if let Some(reproducer) =
            rank.reproducer().filter(|reproducer| self.step.is_none_or(|step| step == reproducer.step))
        {
            let moved = |witness| Witness { op: reproducer.witness, recurs: false, ..witness };
            let target = target.map(|target| Target { witness: target.witness.map(moved), ..target.clone() });
            return Ok(Aim { step: reproducer.step, target, plan: Plan::of_reproducer(rank, reproducer) });
        }
        // A program may fail between two steps.
        let failing_step = target.map(|target| target.place.step).filter(|&step| has_step(rank, step));
        let step = self.step.or(failing_step).or(replayable_steps(rank).pop()).unwrap_or(0);
        let target = target.filter(|_| failing_step == Some(step)).cloned();
        let witness = target.as_ref().and_then(|target| Some(target.witness?.op));
        Ok(Aim { step, target, plan: Plan::new(rank, step, witness, self.step.is_some())? })
    }
}
