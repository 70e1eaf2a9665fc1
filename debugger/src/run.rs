use crate::words::{counted, grouped, series};
use crate::{Error, Framework, unanswerable};
use gradtape_recorder::format::{EventId, Exit, Stream, Summary};
use gradtape_recorder::read::{Gap, Rank, Trace};
use itertools::Itertools;
use std::path::Path;

const MOST_LISTED_PROBLEMS: usize = 12;
const MOST_LISTED_RANGES: usize = 6;
/// Checking reads every byte, so a larger trace is checked only where it is read, or on request.
const ALWAYS_VERIFIED_BYTES: u64 = 64 << 20;
/// Likewise for decoding every event, which takes far longer.
const ALWAYS_DECODED_EVENTS: u64 = 20_000;

/// One attempt of a trace.
pub struct Run {
    pub trace: Trace,
    pub attempt: u32,
    pub ranks: Vec<Rank>,
    /// Chunks that failed their checksum, once all have been checked.
    damaged: Option<Vec<String>>,
}

impl Run {
    /// Opens the last attempt unless another is named.
    pub fn open(path: impl AsRef<Path>, attempt: Option<u32>) -> Result<Run, Error> {
        let trace = Trace::open(path)?;
        let last = trace.attempts().next_back().unwrap_or(0);
        if let Some(wanted) = attempt.filter(|&wanted| trace.attempts().all(|known| known != wanted)) {
            return unanswerable(format!("{} has no attempt {wanted}; its last is {last}", trace.path.display()));
        }
        Ok(Run::of(trace, attempt.unwrap_or(last)))
    }

    pub(crate) fn of(trace: Trace, attempt: u32) -> Run {
        let mut run = Run { ranks: trace.ranks(attempt), trace, attempt, damaged: None };
        if run.trace.bytes <= ALWAYS_VERIFIED_BYTES {
            run.verify(|_| {});
        }
        if run.ranks.iter().map(|rank| rank.end_event().0).fold(0, u64::saturating_add) <= ALWAYS_DECODED_EVENTS {
            run.decode_all();
        }
        run
    }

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

    /// Checks every chunk, reporting the bytes as they are read.
    pub fn verify(&mut self, mut progress: impl FnMut(u64)) {
        if self.damaged.is_none() {
            self.damaged = Some(self.ranks.iter().flat_map(|rank| rank.verify(&mut progress)).collect());
        }
    }

    /// Decodes every record, so that [`Run::missing`] has those that fail even where no question reads them.
    pub fn decode_all(&self) {
        self.ranks.iter().for_each(Rank::decode_all);
    }

    pub(crate) fn is_verified(&self) -> bool {
        self.damaged.is_some()
    }

    /// The named rank, or else the first.
    pub fn rank(&self, number: Option<u32>) -> Result<&Rank, Error> {
        match (self.ranks.iter().find(|rank| number.is_none_or(|number| rank.number == number)), number) {
            (Some(rank), _) => Ok(rank),
            (None, Some(number)) => unanswerable(format!("the trace has no rank {number}")),
            (None, None) => unanswerable(self.why_empty()),
        }
    }

    /// What the run was recorded from.
    pub fn framework(&self) -> Framework {
        self.ranks.first().map_or(Framework::Torch, Framework::of)
    }

    /// Refuses an output that is the trace itself, or one of its files.
    pub fn spare(&self, output: &Path) -> Result<(), Error> {
        match output.canonicalize().ok().zip(self.trace.path.canonicalize().ok()) {
            Some((path, trace))
                if path == trace || path.starts_with(&trace) && path.extension() == Some("chunks".as_ref()) =>
            {
                unanswerable(format!("{} is the trace itself; choose another output", output.display()))
            }
            _ => Ok(()),
        }
    }

    /// Whether it was cut down to one failure.
    pub fn is_report(&self) -> bool {
        self.ranks.iter().any(|rank| rank.report.is_some())
    }

    pub(crate) fn op_count(&self) -> u64 {
        self.ranks.iter().map(Rank::op_count).fold(0, u64::saturating_add)
    }

    pub fn step_count(&self) -> u64 {
        self.ranks.iter().map(|rank| rank.steps.completed()).max().unwrap_or(0)
    }

    /// Whether every rank was closed by its writer, having recorded to the end.
    pub(crate) fn is_complete(&self) -> bool {
        !self.ranks.is_empty() && self.ranks.iter().all(Rank::is_complete)
    }

    /// Whether some rank's trace just stops, as when it is still running or was killed.
    pub(crate) fn is_cut(&self) -> bool {
        self.ranks.iter().any(|rank| rank.end.is_none() && rank.exit().is_none())
    }

    /// The signal that asked it to stop, if one did.
    pub(crate) fn stopped_by(&self) -> Option<&str> {
        self.ranks.iter().find_map(|rank| {
            let signal = rank.exit().filter(|exit| exit.is_stop()).and_then(Exit::signal);
            signal.or_else(|| records!(rank, Summary::Terminated { .. } => "SIGTERM").next())
        })
    }

    /// How many ranks it had, whether or not the trace has them.
    pub(crate) fn world_size(&self) -> usize {
        self.ranks.iter().map(|rank| rank.start.world_size as usize).max().unwrap_or(0)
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
        missing.extend(self.trace.unreadable.iter().chain(self.damaged.iter().flatten()).cloned());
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
