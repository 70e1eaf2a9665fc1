//! Runs that did not end well, though no error is seen to end them: crashes, exit statuses, and stops from outside.

use super::Failure;
use super::failures::{Found, Gravity, Symptom};
use crate::words::grouped;
use crate::{Node, Place, Run};
use gradtape_recorder::format::{EventId, Exit, Summary};
use gradtape_recorder::read::Rank;

/// Frees may follow the last op.
const MOST_EVENTS_AFTER_LAST_OP: u64 = 1 << 18;

pub(super) fn bad_exit(rank: &Rank) -> Option<&Exit> {
    rank.exit().filter(|exit| !exit.is_stop())
}

/// Adds the crash or the exit status of a run, unless another failure explains it.
pub(super) fn blame_exit<'r>(run: &'r Run, found: &mut Vec<Found<'r>>) {
    let exits = run.ranks.iter().filter_map(|rank| Some((rank, bad_exit(rank)?)));
    // A launcher's status only repeats a worker's.
    let Some((rank, exit)) = exits.min_by_key(|(_, exit)| (exit.signal().is_none(), exit.stack.is_none())) else {
        return;
    };
    let gravity = match found.iter().map(|found| found.gravity).max() {
        Some(Gravity::Fatal) => return,
        Some(Gravity::Harmful) if exit.signal().is_none() => return,
        Some(Gravity::Harmful) => Gravity::Harmful,
        _ => Gravity::Fatal,
    };
    found.push(Found::new(rank, None, gravity, Symptom::Exit(exit)));
}

fn last_op<'r>(rank: &'r Rank, exit: &Exit) -> Option<Node<'r>> {
    let recent = EventId(exit.before.0.saturating_sub(MOST_EVENTS_AFTER_LAST_OP))..exit.before;
    Node::get(rank, Node::all_in(rank, recent).rfind(|node| !node.def().is_observation())?.id)
}

fn place(rank: &Rank, exit: &Exit) -> Place {
    let asked_at = exit.stack.into_iter().flat_map(|stack| rank.names.frames(stack)).find(|frame| !frame.library);
    match (exit.running, asked_at) {
        (Some(site), _) => Place::of_site(rank, exit.before, site),
        (None, Some(frame)) => Place::at(rank, exit.before, Some(frame)),
        (None, None) => last_op(rank, exit).map_or_else(|| Place::at(rank, exit.before, None), |node| node.place()),
    }
}

/// As in `a segmentation fault (SIGSEGV)`.
pub(super) fn crash_name(signal: &str) -> String {
    match signal {
        "SIGSEGV" => format!("a segmentation fault ({signal})"),
        "SIGABRT" => format!("an abort ({signal})"),
        "SIGBUS" => format!("a bus error ({signal})"),
        "SIGILL" => format!("an illegal instruction ({signal})"),
        "SIGFPE" => format!("an arithmetic fault ({signal})"),
        _ => signal.to_owned(),
    }
}

pub(super) fn summary(rank: &Rank, exit: &Exit) -> (Place, String) {
    let step = grouped(rank.steps.step_of(exit.before));
    let harm = match exit.signal() {
        Some(signal) => format!("The process died of {} at step {step}.", crash_name(signal)),
        None => format!("The program exited with status {} at step {step}.", exit.code.unwrap_or(1)),
    };
    (place(rank, exit), harm)
}

pub(super) fn describe(failure: &mut Failure, rank: &Rank, exit: &Exit) {
    let last = last_op(rank, exit).map(|node| node.place()).map_or("It had finished no op.".to_owned(), |last| {
        format!("The last op to finish was {} at {}.", last.op.as_deref().unwrap_or_default(), last.short_line())
    });
    let (mechanism, lead, advice) = match (exit.signal(), exit.running) {
        (None, _) => {
            ("exit_status", "No op had failed, and no NaN or Inf had done harm.", "read what the program printed last")
        }
        (Some(_), Some(_)) => {
            ("crash", "This op was running.", "run that op alone, and report it to the library that it belongs to")
        }
        (Some(_), None) => (
            "crash",
            "It is not seen to have been in an op.",
            "set PYTHONFAULTHANDLER=1, which prints each thread's line at a crash",
        ),
    };
    let cause = exit.signal().map_or_else(|| format!("status {}", exit.code.unwrap_or(1)), str::to_owned);
    (failure.mechanism, failure.advice) = (mechanism, Some(advice.to_owned()));
    failure.explanation = format!("It ended with {cause}. {lead} {last}");
}

/// Why the trace does not show the whole run, in a sentence.
pub(super) fn unfinished(run: &Run) -> Option<String> {
    let step = grouped(run.step_count());
    fn stop(rank: &Rank) -> Option<&str> {
        let is_terminated = || rank.summary.iter().any(|record| matches!(record, Summary::Terminated { .. }));
        rank.exit().filter(|exit| exit.is_stop()).and_then(Exit::signal).or(is_terminated().then_some("SIGTERM"))
    }
    let expected = run.ranks.iter().map(|rank| rank.start.world_size as usize).max().unwrap_or(0);
    match run.ranks.iter().find_map(stop) {
        _ if run.is_report() => None,
        Some("SIGINT") => Some(format!("The run was stopped by Ctrl-C at step {step}.")),
        Some(signal) => Some(format!("The run was stopped by {signal} at step {step}.")),
        None if run.ranks.iter().any(|rank| rank.end.is_none() && rank.exit().is_none()) => {
            Some(format!("The run is still going, or was killed: its trace reaches step {step}."))
        }
        None if expected > run.ranks.len() => {
            Some(format!("The trace has only {} of the run's {expected} ranks.", run.ranks.len()))
        }
        None => None,
    }
}
