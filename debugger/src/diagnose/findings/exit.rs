//! A run that did not end well, though no error is seen to end it: a crash, or an exit status.

use super::rule::Rule;
use crate::diagnose::failure::{Explanation, Failure};
use crate::diagnose::search::incident::{Incident, Symptom};
use crate::words::grouped;
use crate::{Node, Place, Run};
use gradtape_recorder::format::Exit;
use gradtape_recorder::read::Rank;

/// Frees may follow the last op.
const MOST_EVENTS_AFTER_LAST_OP: u64 = 1 << 18;

pub struct BadExit<'r> {
    exit: &'r Exit,
    last_op: Option<Node<'r>>,
}

fn last_op<'r>(rank: &'r Rank, exit: &Exit) -> Option<Node<'r>> {
    let last = Node::before(rank, exit.before, MOST_EVENTS_AFTER_LAST_OP).rfind(|node| !node.def().is_observation())?;
    // Asking for it by its id tells a report that it is needed.
    Node::get(rank, last.id)
}

pub fn place(rank: &Rank, exit: &Exit) -> Place {
    let asked_at = exit.stack.into_iter().flat_map(|stack| rank.names.frames(stack)).find(|frame| !frame.library);
    match (exit.running, asked_at) {
        (Some(site), _) => Place::of_site(rank, exit.before, site),
        (None, Some(frame)) => Place::at(rank, exit.before, Some(frame)),
        (None, None) => last_op(rank, exit).map_or_else(|| Place::at(rank, exit.before, None), |node| node.place()),
    }
}

/// As in `a segmentation fault (SIGSEGV)`.
pub fn crash_name(signal: &str) -> String {
    match signal {
        "SIGSEGV" => format!("a segmentation fault ({signal})"),
        "SIGABRT" => format!("an abort ({signal})"),
        "SIGBUS" => format!("a bus error ({signal})"),
        "SIGILL" => format!("an illegal instruction ({signal})"),
        "SIGFPE" => format!("an arithmetic fault ({signal})"),
        _ => signal.to_owned(),
    }
}

pub fn harm(exit: &Exit, step: u64) -> String {
    match exit.signal() {
        Some(signal) => format!("The process died of {} at step {}", crash_name(signal), grouped(step)),
        None => format!("The program exited with status {} at step {}", exit.code.unwrap_or(1), grouped(step)),
    }
}

impl<'r> Rule<'r> for BadExit<'r> {
    fn find(_: &'r Run, incident: &Incident<'r>) -> Option<Self> {
        let Symptom::Exit(exit) = incident.symptom else { return None };
        Some(BadExit { exit, last_op: last_op(incident.rank, exit) })
    }

    fn describe(&self, incident: &Incident) -> Failure {
        let exit = self.exit;
        let last = match &self.last_op {
            Some(last) => format!("The last op to finish was {}.", last.place().op_at()),
            None => "It had finished no op.".to_owned(),
        };
        let ending = exit.signal().map_or_else(|| format!("status {}", exit.code.unwrap_or(1)), str::to_owned);
        let said = |mechanism, lead| Explanation::new(mechanism, format!("It ended with {ending}. {lead} {last}"));
        let explanation = match (exit.signal(), exit.running) {
            (None, _) => said("exit_status", "No op had failed, and no NaN or Inf had done harm.")
                .advising("read what the program printed last"),
            (Some(_), Some(_)) => said("crash", "This op was running.")
                .advising("run that op alone, and report it to the library that it belongs to"),
            (Some(_), None) => said("crash", "It is not seen to have been in an op.")
                .advising("set PYTHONFAULTHANDLER=1, which prints each thread's line at a crash"),
        };
        Failure::new(place(incident.rank, exit), explanation)
    }
}
