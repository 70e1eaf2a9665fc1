//! The calls of regions that were run again.

use crate::format::{EventId, RunAgain, Summary};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub struct Regions {
    /// In the order of their events.
    runs: Vec<RunAgain>,
    by_call: FxHashMap<EventId, usize>,
}

impl Regions {
    pub(super) fn new(summary: &[Summary]) -> Regions {
        let mut regions = Regions::default();
        for record in summary {
            let end = regions.runs.last().map_or(EventId(0), |last| last.end_event);
            if let Summary::RunAgain(run) = record
                && run.call < run.first_event
                && (end..=run.end_event).contains(&run.first_event)
            {
                regions.by_call.insert(run.call, regions.runs.len());
                regions.runs.push(run.clone());
            }
        }
        regions
    }

    pub fn run_of(&self, call: EventId) -> Option<&RunAgain> {
        self.by_call.get(&call).map(|&at| &self.runs[at])
    }

    /// The one that an event is part of.
    pub fn run_around(&self, event: EventId) -> Option<&RunAgain> {
        self.runs.get(self.runs.partition_point(|run| run.end_event <= event)).filter(|run| run.first_event <= event)
    }

    /// Sorts causes before their effects: an op that was run again goes just before the call that it explains.
    pub fn order_of(&self, event: EventId) -> impl Ord + Copy + use<> {
        self.run_around(event).map_or((event, true, event), |run| (run.call, false, event))
    }
}
