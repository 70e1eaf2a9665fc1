//! Telling a trace how its program ended, where the program could not.

use gradtape_debugger::{Run, attempts};
use gradtape_recorder::format::{Exit, Start, Summary};
use gradtape_recorder::read::Rank;
use gradtape_recorder::write::add_postscript;
use std::path::Path;

/// Adds the exit to the process with this id, or if that ran no op, to one of its job that has ended.
pub fn tell(trace: &Path, is_own: impl Fn(&Start) -> bool, pid: u32, exit: Exit) -> anyhow::Result<()> {
    let own = attempts::open_own(trace, |start| is_own(start) && start.pid == pid);
    let Ok(Run { ranks, .. }) = own.or_else(|_| attempts::open_own(trace, &is_own)) else { return Ok(()) };
    // One that is still running would go on to write a record with the same id.
    let has_ended =
        |rank: &Rank| rank.end.is_some() || rank.summary.iter().any(|it| matches!(it, Summary::Terminated { .. }));
    let ranks = ranks.iter().filter(|rank| is_own(&rank.start));
    match ranks.min_by_key(|rank| (rank.start.pid != pid, !has_ended(rank))) {
        Some(rank) if rank.exit().is_none() => {
            Ok(add_postscript(trace, rank, &Summary::Exit(Exit { before: rank.end_event(), ..exit }))?)
        }
        _ => Ok(()),
    }
}
