//! Finding, among the events, the request that an error speaks of.

use gradtape_recorder::format::{AllocatorAction, AllocatorEvent, Event, EventId, MemoryFault, Raised};
use gradtape_recorder::read::Rank;

/// It comes with the allocator's next batch of steps, though the error may end the program much later.
const MOST_EVENTS_TO_REFUSAL: u64 = 1 << 21;

pub(crate) struct Refusal<'r> {
    pub raised: &'r Raised,
    pub fault: &'r MemoryFault,
    /// Memory stood as the request found it just before this event.
    pub at: EventId,
    /// The allocator's own word on it.
    pub step: Option<AllocatorEvent>,
}

impl<'r> Refusal<'r> {
    /// `None` unless the error was for want of memory.
    pub fn of(rank: &Rank, raised: &'r Raised) -> Option<Refusal<'r>> {
        let fault = raised.memory.as_deref()?;
        let first = raised.op.unwrap_or_else(|| {
            let earlier = rank.events(EventId(0)..raised.before).rev();
            earlier.take_while(|(_, event)| !matches!(**event, Event::Op(_))).last().map_or(raised.before, |(id, _)| id)
        });
        let end = raised.before.min(EventId(first.0.saturating_add(MOST_EVENTS_TO_REFUSAL))).max(first);
        let mut refusals = rank.events(first..end).filter_map(|(id, event)| match &*event {
            Event::Allocator(step) if step.action == AllocatorAction::Refused => Some((id, step.clone())),
            _ => None,
        });
        let (at, step) = refusals.rfind(|(_, step)| step.op == raised.op).unzip();
        Some(Refusal { raised, fault, at: at.or(raised.op).unwrap_or(raised.before), step })
    }

    /// The system ended the process, and no request was seen to fail.
    pub fn is_kill(&self) -> bool {
        self.raised.class == Raised::KILLED
    }
}
