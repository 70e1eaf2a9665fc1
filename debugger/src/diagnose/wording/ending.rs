//! A process that crashed or exited with an error, and a rank that the others waited for in vain.

use crate::diagnose::failure::Failure;
use crate::diagnose::findings::exit::BadExit;
use crate::diagnose::search::incident::{Absence, RankState};
use crate::words::{grouped, number};
use gradtape_recorder::format::Exit;

/// As in `a segmentation fault (SIGSEGV)`.
fn crash_name(signal: &str) -> String {
    match signal {
        "SIGSEGV" => format!("a segmentation fault ({signal})"),
        "SIGABRT" => format!("an abort ({signal})"),
        "SIGBUS" => format!("a bus error ({signal})"),
        "SIGILL" => format!("an illegal instruction ({signal})"),
        "SIGFPE" => format!("an arithmetic fault ({signal})"),
        _ => signal.to_owned(),
    }
}

pub fn harm_of_exit(exit: &Exit, step: u64) -> String {
    match exit.signal() {
        Some(signal) => format!("The process died of {} at step {}", crash_name(signal), grouped(step)),
        None => format!("The program exited with status {} at step {}", exit.code.unwrap_or(1), grouped(step)),
    }
}

impl BadExit<'_> {
    pub fn describe(&self) -> Failure {
        let exit = self.exit;
        let last = match &self.last_op {
            Some(last) => format!("The last op to finish was {}.", last.place().op_at()),
            None => "It had finished no op.".to_owned(),
        };
        let ending = exit.signal().map_or_else(|| format!("status {}", exit.code.unwrap_or(1)), str::to_owned);
        let said = |mechanism, lead| Failure::new(mechanism, format!("It ended with {ending}. {lead} {last}"));
        let failure = match (exit.signal(), exit.running) {
            (None, _) => said("exit_status", "No op had failed, and no NaN or Inf had done harm.")
                .advising("read what the program printed last"),
            (Some(_), Some(_)) => said("crash", "This op was running.")
                .advising("run that op alone, and report it to the library that it belongs to"),
            (Some(_), None) => said("crash", "It is not seen to have been in an op.")
                .advising("set PYTHONFAULTHANDLER=1, which prints each thread's line at a crash"),
        };
        Failure { place: self.place.clone(), ..failure }
    }
}

pub fn harm_of_absence(Absence { rank, place, steps, state, .. }: &Absence) -> String {
    match state {
        RankState::Unrecorded => format!("Rank {rank} is not in the trace"),
        RankState::InOtherCollective(_) => format!("Rank {rank} began another collective at step {steps}"),
        RankState::Hung(_) => format!("Rank {rank} hangs at step {steps}"),
        RankState::Terminated => format!("Rank {rank} was stopped by SIGTERM at step {steps}"),
        RankState::Left => format!("Rank {rank} left at step {steps}"),
        RankState::Crashed(_) | RankState::Failed(_) | RankState::Vanished => {
            format!("Rank {rank} died at step {}", place.step)
        }
    }
}

pub fn of_absence(absence: &Absence) -> Failure {
    let last_op = match &absence.last_op {
        Some(last) => format!("Its last recorded op is {}, in step {}.", last.op_at(), last.step),
        None => "It recorded no op.".to_owned(),
    };
    let died = |how: &str| {
        let advice = "read that rank's own output, and its machine's log for a kill for want of memory";
        Failure::new("dead_rank", format!("{how} {last_op}")).advising(advice)
    };
    match &absence.state {
        RankState::Unrecorded => {
            let text = "All other ranks of the group began the collective. This one ended before its first op, was not \
                recorded, or has its folder elsewhere.";
            let advice = "read that rank's own output, and copy its folder into this trace if it has one";
            Failure::new("absent_rank", text).advising(advice)
        }
        RankState::InOtherCollective(own) => {
            let text = format!(
                "It waits in {} instead. All ranks of a group must begin the same collectives, in the same order.",
                own.op_at()
            );
            let advice = "look for a collective in a branch that only some ranks take";
            Failure::new("mismatched_collective", text).advising(advice)
        }
        RankState::Hung(seen) => {
            let seen = seen.as_ref().map(|(seconds, at)| {
                let (seconds, source) = (number(seconds.floor()), at.source.as_deref().unwrap_or_default().trim());
                format!("It was alive {seconds} s after its last collective, at {}: `{source}`. ", at.short_line())
            });
            let advice =
                "see what keeps it there. If it is only slow, as when it saves a checkpoint, raise the timeout";
            Failure::new("hung_rank", seen.unwrap_or_default() + &last_op).advising(advice)
        }
        RankState::Terminated => Failure::new("dead_rank", last_op).advising("find out what sent the signal"),
        RankState::Crashed(signal) => died(&format!("It died of {}.", crash_name(signal))),
        RankState::Failed(status) => died(&format!("It exited with status {status}.")),
        RankState::Vanished => {
            died("Its trace stops with no error, as after a kill, and may lack its last half second.")
        }
        RankState::Left => Failure::new("rank_left", format!("Its program ended while the others went on. {last_op}"))
            .advising("give all ranks the same number of batches, or use DistributedDataParallel.join"),
    }
}
