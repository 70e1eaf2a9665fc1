//! What a trace lacks, in words. Every command says it alike.

use crate::words::{counted, grouped, series};
use crate::{Framework, Run};
use gradtape_recorder::format::{EventId, Stream, Summary};
use gradtape_recorder::read::{Gap, Rank};
use itertools::Itertools;

const MOST_LISTED_PROBLEMS: usize = 12;
const MOST_LISTED_RANGES: usize = 6;

impl Run {
    /// Why finding no failure says nothing of this run: its recorder stopped, or what tells of failures is damaged.
    pub(crate) fn why_unjudged(&self) -> Option<String> {
        let stopped = |rank: &Rank| {
            let (step, reason) = (rank.steps.completed(), rank.end.as_ref()?.gave_up.as_ref()?);
            Some(format!("nothing was wrong up to step {step}, but there the recording stopped: {reason}"))
        };
        let damaged = |rank: &Rank| {
            let gap = rank.gaps().into_iter().find(|gap| gap.stream == Stream::Summary && !gap.rotated)?;
            Some(format!("nothing is wrong in what is left of the trace, but {}", describe_gap(rank, &gap)))
        };
        let recordings = || self.ranks.iter().filter(|rank| rank.report.is_none());
        recordings().find_map(stopped).or_else(|| recordings().find_map(damaged))
    }

    pub(crate) fn why_empty(&self) -> String {
        let path = self.trace.path.display();
        let gave_up = self.ranks.iter().find_map(|rank| rank.end.as_ref()?.gave_up.as_ref());
        if let Some(reason) = gave_up.or(self.trace.why_stopped(self.attempt)) {
            return format!("{path} holds no op, since the recording stopped: {reason}");
        }
        match self.trace.unreadable.first() {
            Some(damage) => format!("no op of {path} is intact: {damage}"),
            None if self.framework() == Framework::Engine => {
                let earlier =
                    self.attempt.checked_sub(1).map(|before| format!("; the run before it is --attempt {before}"));
                format!("{path} holds no op, so there is nothing to judge{}", earlier.unwrap_or_default())
            }
            None if self.ranks.iter().any(|rank| rank.end.is_none()) => {
                format!("{path} holds no op. The program has only just begun, or was killed before any was written")
            }
            None => format!(
                "{path} holds no op, so there is nothing to judge. Either the program ran none, or it ran in a \
                 Python that does not have gradtape installed"
            ),
        }
    }

    /// What the recorder told the user about its own limits.
    pub(crate) fn notes(&self) -> Vec<String> {
        let texts = self.ranks.iter().flat_map(|rank| records!(rank, Summary::Note { text } => text));
        let of_ranks =
            [describe_rotation, describe_unknown, describe_rounding].map(|it| self.ranks.iter().find_map(it));
        texts.unique().cloned().chain(of_ranks.into_iter().flatten()).collect()
    }

    /// All that is known to be absent or damaged, in words.
    pub fn missing(&self) -> Vec<String> {
        let mut missing = Vec::new();
        for rank in &self.ranks {
            let ending = match rank.end.as_ref().map(|end| &end.gave_up) {
                None if rank.exit().is_none() => Some(
                    "the recording has no end: the run is still going, was killed, or the trace was cut".to_owned(),
                ),
                Some(Some(reason)) => Some(format!("recording stopped at step {}: {reason}", rank.steps.completed())),
                _ => None,
            };
            let whose = if self.ranks.len() > 1 { format!("rank {}: ", rank.number) } else { String::new() };
            let gaps = rank.gaps().into_iter().filter(|gap| !gap.rotated);
            let gaps = gaps.map(|gap| describe_gap(rank, &gap));
            missing.extend(ending.into_iter().chain(gaps).map(|text| format!("{whose}{text}")));
        }
        let expected = self.world_size();
        if expected > self.ranks.len() && !self.is_report() {
            missing.push(format!("only {} of the run's {expected} ranks are here", self.ranks.len()));
        }
        if !self.ranks.iter().filter_map(Rank::launch).all_equal() {
            missing.push("the ranks of this attempt are from different launches".to_owned());
        }
        missing.extend(self.trace.unreadable.iter().chain(self.damaged_chunks()).cloned());
        if missing.len() > MOST_LISTED_PROBLEMS {
            let more = missing.drain(MOST_LISTED_PROBLEMS..).count();
            missing.push(format!("and {more} more"));
        }
        missing
    }
}

fn describe_gap(rank: &Rank, gap: &Gap) -> String {
    let (first, end) = (gap.ids.start, gap.ids.end);
    let what = match gap.stream {
        Stream::Events => {
            let steps = [first, end - 1].map(|id| grouped(rank.steps.step_of(EventId(id))));
            let place = if steps[0] == steps[1] {
                format!("step {}", steps[0])
            } else {
                format!("steps {}", steps.join(" to "))
            };
            format!("the ops of {place} ({})", counted(end - first, "event"))
        }
        Stream::Blocks | Stream::Keyframes => format!("values for replay ({})", counted(end - first, "record")),
        Stream::Names => format!("names of ops and lines ({})", counted(end - first, "record")),
        Stream::Censuses => "what was alive".to_owned(),
        Stream::Summary => {
            format!("parts of the summary, which may have held a failure ({})", counted(end - first, "record"))
        }
    };
    format!("{what} {}", if gap.undecodable { "are damaged, and cannot be decoded" } else { "are missing" })
}

fn describe_unknown(rank: &Rank) -> Option<String> {
    let kinds = rank.unknown_kinds();
    let (records, names) = (counted(kinds.values().sum(), "record"), series(kinds.keys().take(MOST_LISTED_RANGES)));
    (!kinds.is_empty())
        .then(|| format!("This leaves out {records} of a kind that a later release added ({names}). Upgrade gradtape."))
}

fn describe_rounding(rank: &Rank) -> Option<String> {
    let digits = rank.report.as_ref()?.digits?;
    Some(format!(
        "This report gives the run's numbers to {digits} digits, and rounds each tensor's range outwards. The run's own differ."
    ))
}

fn describe_rotation(rank: &Rank) -> Option<String> {
    let mut steps: Vec<_> = (rank.rotated_events())
        .map(|gone| match [gone.start, EventId(gone.end.0 - 1)].map(|event| grouped(rank.steps.step_of(event))) {
            [first, last] if first == last => first,
            both => both.join(" to "),
        })
        .collect();
    steps.dedup();
    if steps.len() > MOST_LISTED_RANGES {
        let more = steps.drain(MOST_LISTED_RANGES..).count();
        steps.push(format!("{more} more stretches"));
    }
    (!steps.is_empty()).then(|| {
        format!(
            "The ops of steps {} were rotated out, to keep the trace within its --max-size. Their summaries remain.",
            series(steps)
        )
    })
}
