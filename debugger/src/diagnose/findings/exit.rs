//! A run that did not end well, though no error is seen to end it: a crash, or an exit status.

use crate::{Node, Place};
use gradtape_recorder::format::Exit;
use gradtape_recorder::read::Rank;

/// Frees may follow the last op.
const MOST_EVENTS_AFTER_LAST_OP: u64 = 1 << 18;

pub struct BadExit<'r> {
    pub exit: &'r Exit,
    pub last_op: Option<Node<'r>>,
    pub place: Place,
}

fn last_op<'r>(rank: &'r Rank, exit: &Exit) -> Option<Node<'r>> {
    let last = Node::before(rank, exit.before, MOST_EVENTS_AFTER_LAST_OP)
        .rfind(|node| !node.def().is_observation() && !node.is_beside_the_program())?;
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

pub fn find<'r>(rank: &'r Rank, exit: &'r Exit) -> BadExit<'r> {
    BadExit { exit, last_op: last_op(rank, exit), place: place(rank, exit) }
}
