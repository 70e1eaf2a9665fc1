//! What is said of a run besides its failures.

use crate::Run;
use crate::diagnose::answer::{self, Diagnosis};
use crate::diagnose::remarks::{Remark, Sign};
use crate::diagnose::spikes::{BatchTensor, Rows, Spike};
use crate::diagnose::{Failure, Hop, Verdict};
use crate::words::{Tone, counted, grouped, non_finite, number, series};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::Leap;

impl Hop {
    /// What it left, in few words for a row.
    pub fn badge(&self) -> (String, Tone) {
        let text = self.holds.replace(" and ", ", ") + if self.guess { " (a guess)" } else { "" };
        (text, if self.holds.contains("NaN") { Tone::Bad } else { Tone::Warning })
    }
}

impl Failure {
    /// What its op is to it, as a flag on that op.
    pub fn flag(&self) -> &'static str {
        match self.cause {
            Some(_) => "refused",
            None if self.is_absence => "last seen",
            None => "cause",
        }
    }

    /// The same, as words before its place.
    pub fn role(&self) -> &'static str {
        match self.path.is_empty() {
            _ if self.parameters.is_some() => "Look at",
            true => "Failed at",
            false => "Began at",
        }
    }
}

impl Diagnosis {
    /// Its verdict, in a word or two.
    pub fn badge(&self) -> (&'static str, Tone) {
        match self.verdict {
            Verdict::Healthy if self.coverage.unfinished.is_some() => ("No failure so far", Tone::Warning),
            Verdict::Healthy => ("Healthy", Tone::Good),
            Verdict::Nonfinite => ("Non-finite", Tone::Bad),
            Verdict::Oom => ("Out of memory", Tone::Bad),
            Verdict::Suspect => ("Suspect", Tone::Warning),
            Verdict::Error => ("Error", Tone::Bad),
            Verdict::Corrupt => ("Corrupt result", Tone::Bad),
        }
    }

    /// The word for a run with no failure. Only one that was seen whole is called healthy outright.
    pub fn clean_bill(&self) -> &'static str {
        match (&self.coverage.unfinished, self.missing.is_empty()) {
            (Some(_), _) => "Nothing was wrong up to there.",
            (None, false) => "Nothing is wrong in what is left of the trace.",
            (None, true) => "Healthy.",
        }
    }
}

/// Why the trace does not show the whole run.
pub fn unfinished(run: &Run) -> Option<String> {
    let (step, present, expected) = (grouped(run.step_count()), run.ranks.len(), run.world_size());
    match run.stopped_by() {
        _ if run.is_report() => None,
        Some("SIGINT") => Some(format!("The run was stopped by Ctrl-C at step {step}.")),
        Some(signal) => Some(format!("The run was stopped by {signal} at step {step}.")),
        None if run.is_cut() => Some(format!("The run is still going, or was killed: its trace reaches step {step}.")),
        None => (expected > present).then(|| format!("The trace has only {present} of the run's {expected} ranks.")),
    }
}

pub const UNUSED_MEMORY_LIMIT: &str = "This answer does not use the memory limit that you gave, since the run failed. \
    `gradtape replay --memory-limit` says whether the run fits.";

pub fn unused_declaration(place: &Harmless) -> String {
    format!("{place} is declared harmless, but no op ran at such a line or module.")
}

pub fn remark(Remark { rank, place, sign }: Remark) -> answer::Remark {
    let percent = |share: f64| (share * 100.0).floor();
    let (kind, text) = match sign {
        Sign::Overflow(dtype, share) => {
            let reached = number(share * dtype.largest());
            ("overflow", format!("reached {reached}, {}% of the most that {dtype} holds", percent(share)))
        }
        Sign::Underflow(dtype, share) => {
            ("underflow", format!("{}% of this gradient underflowed to zero in {dtype}", percent(share)))
        }
        Sign::NonFinite { stats, came_in, skip } => {
            let sequel = skip.map(|skip| match skip.check {
                Some(_) => format!(", and the scaler skipped {}", counted(skip.streak.into(), "update")),
                None => format!(", and the program gave up {}", counted(skip.streak.into(), "batch")),
            });
            let verb = if came_in { "came in with" } else { "gave" };
            ("nonfinite", format!("{verb} {}{}", non_finite(&stats), sequel.unwrap_or_default()))
        }
    };
    answer::Remark { kind, rank, place, text }
}

fn batch_tensor(BatchTensor { tensor, place, rows, growth }: BatchTensor<Rows>) -> BatchTensor {
    let rows = rows.map(|rows| match rows {
        Rows::Picked(first, more) => {
            series(first.iter().map(f64::to_string).chain((more > 0).then(|| format!("{more} more"))))
        }
        Rows::Sliced(range) => format!("{}:{}", range.start, range.end),
    });
    BatchTensor { tensor, place, rows, growth }
}

pub fn spike(Spike { recorded, rank, pass, began, batch, rows, mark, replayable }: Spike) -> answer::Spike {
    let (loss, gradient_norm) = (recorded.loss, recorded.gradient_norm);
    let text = series([("loss", loss), ("gradient norm", gradient_norm)].into_iter().filter_map(|(name, leap)| {
        leap.map(|Leap { value, usual }| format!("the {name} leapt from {} to {}", number(usual), number(value)))
    }));
    let (step, pass, mark) = (pass.step, pass.number, mark.map(str::to_owned));
    let ((began, growth), batch) = (began.unzip(), batch.into_iter().map(batch_tensor).collect());
    answer::Spike { step, pass, rank, loss, gradient_norm, text, began, growth, batch, rows, mark, replayable }
}
