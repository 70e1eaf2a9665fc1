use crate::{Error, Framework, unanswerable};
use gradtape_recorder::format::{Exit, Summary};
use gradtape_recorder::read::{Rank, Trace};
use std::path::Path;

/// Checking reads every byte, so a larger trace, or one on another machine, is checked only where it is read, or on request.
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
    /// Opens the last attempt unless another is named. The path may be one on another machine.
    pub fn open(path: impl AsRef<Path>, attempt: Option<u32>) -> Result<Run, Error> {
        let trace = gradtape_recorder::remote::open(path)?;
        let last = trace.attempts().next_back().unwrap_or(0);
        if let Some(wanted) = attempt.filter(|&wanted| trace.attempts().all(|known| known != wanted)) {
            return unanswerable(format!("{} has no attempt {wanted}; its last is {last}", trace.path.display()));
        }
        let run = Run::of(trace, attempt.unwrap_or(last));
        run.trace.check_connection()?;
        Ok(run)
    }

    pub(crate) fn of(trace: Trace, attempt: u32) -> Run {
        let mut run = Run { ranks: trace.ranks(attempt), trace, attempt, damaged: None };
        if run.trace.bytes <= ALWAYS_VERIFIED_BYTES && !run.trace.is_remote() {
            run.verify(|_| {});
        }
        if run.ranks.iter().map(|rank| rank.end_event().0).fold(0, u64::saturating_add) <= ALWAYS_DECODED_EVENTS {
            run.decode_all();
        }
        run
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

    pub(crate) fn damaged_chunks(&self) -> &[String] {
        self.damaged.as_deref().unwrap_or_default()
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
}
