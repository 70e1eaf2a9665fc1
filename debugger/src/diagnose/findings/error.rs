//! What the findings about raised errors share.

use crate::Node;
use gradtape_ops::Special;
use gradtape_recorder::format::Raised;
use gradtape_recorder::read::Rank;

/// No trail is followed through more ops than this.
pub const LONGEST_TRAIL: usize = 1000;

/// In compiled code, it is the op that raised when the call was run again.
pub fn raising_op<'r>(rank: &'r Rank, raised: &Raised) -> Option<Node<'r>> {
    let node = Node::get(rank, raised.op?)?;
    let inside = node.ops_inside().find(|op| op.error.is_some() && raised.memory.is_none());
    // Asking for it by its id tells a report that it is needed.
    inside.map_or(Some(node), |inside| Node::get(rank, inside.id))
}

/// Whether the op only marks values coming in from a list, an array, a file or another process.
pub fn brings_data(node: &Node) -> bool {
    node.def().is_observation() || node.traits().is(Special::Import)
}

/// The whole numbers that a message spells out.
pub fn numbers_in(text: &str) -> impl Iterator<Item = i64> {
    text.split(|letter: char| !letter.is_ascii_digit() && letter != '-').filter_map(|word| word.parse().ok())
}
