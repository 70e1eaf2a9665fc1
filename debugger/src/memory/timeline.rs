//! The peak that a set of lifetimes comes to, so that they can be changed and added up again.

use super::Allocation;
use gradtape_recorder::format::EventId;

const NEVER: EventId = EventId(u64::MAX);

#[derive(Clone, Copy)]
pub(super) struct Span {
    pub born: EventId,
    pub freed: EventId,
    pub bytes: u64,
}

impl Span {
    pub fn of(allocation: &Allocation) -> Span {
        Span { born: allocation.born, freed: allocation.freed.unwrap_or(NEVER), bytes: allocation.bytes }
    }

    pub fn ending_by(self, event: Option<EventId>) -> Span {
        Span { freed: self.freed.min(event.unwrap_or(NEVER)), ..self }
    }

    pub fn outlasts_trace(&self) -> bool {
        self.freed == NEVER
    }
}

/// The most that is alive at once.
pub(super) fn peak(spans: impl IntoIterator<Item = Span>) -> u64 {
    let lasting = spans.into_iter().filter(|span| span.born < span.freed);
    let mut changes: Vec<_> =
        lasting.flat_map(|span| [(span.born, i128::from(span.bytes)), (span.freed, -i128::from(span.bytes))]).collect();
    changes.sort_unstable();
    let levels = changes.into_iter().scan(0, |level, (_, change)| {
        *level += change;
        Some(*level)
    });
    levels.max().map_or(0, |most| u64::try_from(most).unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_freed_at_an_event_makes_room_for_what_is_born_there() {
        let span = |born, freed, bytes| Span { born: EventId(born), freed: EventId(freed), bytes };
        assert_eq!(peak([span(0, 5, 10), span(5, 9, 7), span(4, 6, 1), span(3, 3, 99)]), 11);
    }
}
