//! A trace in the formats of other tools. Each format is a function that writes to what it is given.

mod memory_viz;
mod perfetto;
mod pickle;
mod python;
mod tensorboard;
mod tensors;

pub use memory_viz::memory_viz;
pub use perfetto::perfetto;
pub use python::{Script, python};
pub use tensorboard::{tensorboard, tensorboard_name};
pub use tensors::{Selection, Tensors, one_tensor, safetensors};

use crate::diagnose::{Question, diagnose};
use crate::{Error, Run, unanswerable};
use gradtape_recorder::format::EventId;
use gradtape_recorder::read::Rank;
use std::ops::{Range, RangeInclusive};

/// Viewers load a whole file into a browser, so unless steps are named an export has no more events than this.
const MOST_EVENTS: u64 = 300_000;

/// The part of a run that a timeline shows op by op.
pub struct Excerpt<'r> {
    /// The one where the failure began comes first.
    pub ranks: Vec<&'r Rank>,
    pub steps: RangeInclusive<u64>,
    /// It has every step of the run.
    pub is_whole: bool,
}

fn events_in(rank: &Rank, steps: &RangeInclusive<u64>) -> Range<EventId> {
    let mut passes = rank.steps.passes().iter().filter(|numbered| steps.contains(&numbered.step));
    let first = passes.next().map(|first| &first.pass);
    let last = passes.next_back().map(|last| &last.pass).or(first);
    first.zip(last).map(|(first, last)| first.first_event..last.end_event).unwrap_or_default()
}

fn is_within(inner: Range<EventId>, outer: Range<EventId>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// As many steps as fit: the last ones, unless that would leave out the failure.
fn usual_steps(rank: &Rank, last: u64, failing: Option<u64>, most_events: u64) -> RangeInclusive<u64> {
    let ending_with = |last: u64| {
        let end = events_in(rank, &(0..=last)).end.0;
        let mut fitting = rank.steps.passes().iter().filter(|numbered| numbered.number == 0);
        let resumes = rank.rotated_events().map(|gone| gone.end.0).rfind(|&resumes| resumes < end).unwrap_or(0);
        let first =
            fitting.find(|numbered| numbered.pass.first_event.0 >= end.saturating_sub(most_events).max(resumes));
        first.map_or(last, |first| first.step.min(last))..=last
    };
    // What follows the last update is often no more than the program freeing its tensors.
    let tail = ending_with(last);
    let tail = *tail.start().min(&rank.steps.completed().saturating_sub(1))..=last;
    failing.filter(|step| step < tail.start()).map_or(tail, ending_with)
}

impl<'r> Excerpt<'r> {
    /// Of all ranks, unless one is named.
    pub fn new(run: &'r Run, rank: Option<u32>, steps: Option<RangeInclusive<u64>>) -> Result<Excerpt<'r>, Error> {
        if run.op_count() == 0 {
            return unanswerable(run.why_empty());
        }
        let failure = diagnose(run, &Question::default()).ok().and_then(|diagnosis| diagnosis.failure);
        let first = run.rank(rank.or(failure.as_ref().map(|failure| failure.rank)))?;
        let others = run.ranks.iter().filter(|other| rank.is_none() && other.number != first.number);
        let ranks: Vec<_> = [first].into_iter().chain(others).collect();
        let last = first.steps.passes().last().map_or(0, |last| last.step);
        let steps = match steps {
            Some(steps) if *steps.start() > last => {
                return unanswerable(format!("the run ended before step {}; its last is {last}", steps.start()));
            }
            Some(steps) if first.rotated_events().any(|gone| is_within(events_in(first, &steps), gone)) => {
                return unanswerable(
                    "the ops of those steps were rotated out; `gradtape info` lists the steps that were",
                );
            }
            Some(steps) => *steps.start()..=last.min(*steps.end()),
            None => usual_steps(first, last, failure.map(|it| it.place.step), MOST_EVENTS / ranks.len() as u64),
        };
        Ok(Excerpt { ranks, is_whole: steps == (0..=last), steps })
    }

    fn events(&self, rank: &Rank) -> Range<EventId> {
        events_in(rank, &self.steps)
    }
}
