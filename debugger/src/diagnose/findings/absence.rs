//! A rank that the others waited for in vain.

use super::exit::crash_name;
use super::rule::Rule;
use crate::Run;
use crate::diagnose::failure::{Explanation, Failure};
use crate::diagnose::search::incident::{Absence, Incident, RankState};
use crate::words::number;

pub struct AbsentRank(Absence);

pub fn harm(Absence { rank, place, steps, state, .. }: &Absence) -> String {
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

fn explain(absence: &Absence) -> Explanation {
    let last_op = match &absence.last_op {
        Some(last) => format!("Its last recorded op is {}, in step {}.", last.op_at(), last.step),
        None => "It recorded no op.".to_owned(),
    };
    let died = |how: &str| {
        let advice = "read that rank's own output, and its machine's log for a kill for want of memory";
        Explanation::new("dead_rank", format!("{how} {last_op}")).advising(advice)
    };
    match &absence.state {
        RankState::Unrecorded => {
            let text = "All other ranks of the group began the collective. This one ended before its first op, was not \
                recorded, or has its folder elsewhere.";
            let advice = "read that rank's own output, and copy its folder into this trace if it has one";
            Explanation::new("absent_rank", text).advising(advice)
        }
        RankState::InOtherCollective(own) => {
            let text = format!(
                "It waits in {} instead. All ranks of a group must begin the same collectives, in the same order.",
                own.op_at()
            );
            let advice = "look for a collective in a branch that only some ranks take";
            Explanation::new("mismatched_collective", text).advising(advice)
        }
        RankState::Hung(seen) => {
            let seen = seen.as_ref().map(|(seconds, at)| {
                let (seconds, source) = (number(seconds.floor()), at.source.as_deref().unwrap_or_default().trim());
                format!("It was alive {seconds} s after its last collective, at {}: `{source}`. ", at.short_line())
            });
            let advice =
                "see what keeps it there. If it is only slow, as when it saves a checkpoint, raise the timeout";
            Explanation::new("hung_rank", seen.unwrap_or_default() + &last_op).advising(advice)
        }
        RankState::Terminated => Explanation::new("dead_rank", last_op).advising("find out what sent the signal"),
        RankState::Crashed(signal) => died(&format!("It died of {}.", crash_name(signal))),
        RankState::Failed(status) => died(&format!("It exited with status {status}.")),
        RankState::Vanished => {
            died("Its trace stops with no error, as after a kill, and may lack its last half second.")
        }
        RankState::Left => {
            Explanation::new("rank_left", format!("Its program ended while the others went on. {last_op}"))
                .advising("give all ranks the same number of batches, or use DistributedDataParallel.join")
        }
    }
}

impl<'r> Rule<'r> for AbsentRank {
    fn find(_: &'r Run, incident: &Incident<'r>) -> Option<Self> {
        incident.absence.clone().map(AbsentRank)
    }

    fn describe(&self, _: &Incident) -> Failure {
        Failure { is_absence: true, ..Failure::new(self.0.place.clone(), explain(&self.0)) }
    }
}
