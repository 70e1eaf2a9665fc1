//! A tensor that was made in inference mode, and is then used in training.
//!
//! Autograd refuses it before any op runs, so it is sought among those that are still alive.

use crate::Node;
use crate::memory::Inventory;
use gradtape_recorder::format::{EventId, Raised};
use gradtape_recorder::read::Rank;

/// Views of it, or the write that was refused, come just before the error.
const LATEST_EVENTS: u64 = 8;
const MOST_EVENTS_TO_READER: u64 = 2000;
const MOST_CANDIDATES: usize = 256;

pub struct InferenceTensor<'r> {
    pub maker: Node<'r>,
    /// Others are alive too, and nothing ties this one to the line that raised.
    pub is_guess: bool,
}

pub fn find<'r>(rank: &'r Rank, raised: &Raised) -> Option<InferenceTensor<'r>> {
    raised.message.to_lowercase().contains("inference tensor").then_some(())?;
    let line = raised.stack.and_then(|stack| rank.names.frames(stack).find(|frame| !frame.library));
    let inventory = Inventory::at(rank, raised.before);
    let mut alive = Vec::from_iter(inventory.live().filter_map(|it| Some((it.op?, it.id))));
    alive.sort_unstable();
    let made = alive
        .into_iter()
        .rev()
        .filter_map(|(op, storage)| Some((Node::get(rank, op).filter(|it| it.inference)?, storage)));
    let candidates = Vec::from_iter(made.take(MOST_CANDIDATES));
    let ties = |(maker, storage): &(Node, EventId)| {
        let takes_it = |node: &Node| node.inputs.iter().any(|input| input.tensor.storage == *storage);
        let is_fresh = Node::before(rank, raised.before, LATEST_EVENTS).any(|node| !node.inference && takes_it(&node));
        let mut later = Node::all_in(rank, maker.id..EventId(maker.id.0.saturating_add(MOST_EVENTS_TO_READER)));
        (is_fresh, later.any(|node| takes_it(&node) && line.is_some() && rank.names.user_frame(node.site) == line))
    };
    let (tie, (maker, _)) = candidates.iter().rev().map(|it| (ties(it), it)).max_by_key(|(tie, _)| *tie)?;
    Some(InferenceTensor { maker: maker.clone(), is_guess: tie == (false, false) && candidates.len() > 1 })
}
