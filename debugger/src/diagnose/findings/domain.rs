//! A finite value that an op, or a check of the program's, refuses: what it is, and where it was made.

use super::error;
use super::index::Trail;
use crate::Node;
use gradtape_ops::Decision;
use gradtape_recorder::format::{Arg, Raised};
use gradtape_recorder::read::Rank;

const MOST_EVENTS_SINCE_CHECK: u64 = 4096;
const MOST_OPS_IN_CHECK: usize = 8;

pub struct OutsideDomain<'r> {
    /// The op that raised, or the comparison that found it.
    pub op: Node<'r>,
    /// Its parameter, with the least and the most that this may hold.
    pub bounds: Option<(&'static str, f64, f64)>,
    pub trail: Trail<'r>,
}

fn by_op<'r>(op: Node<'r>) -> Option<OutsideDomain<'r>> {
    op.traits().accepts.iter().find_map(|accepts| {
        let input = op.argument(accepts.parameter)?.as_input().filter(|&at| op.inputs[at].access.reads())?;
        let stats = op.input_stats(input)?;
        let value = [stats.min, stats.max].into_iter().find(|value| !(accepts.low..=accepts.high).contains(value))?;
        let (bounds, trail) =
            (Some((accepts.parameter, accepts.low, accepts.high)), Trail::to(&op, &op.inputs[input].tensor, value));
        Some(OutsideDomain { op: op.clone(), bounds, trail })
    })
}

/// A distribution compares its arguments with their bounds, and reads out whether all were within.
fn by_check<'r>(rank: &'r Rank, raised: &Raised) -> Option<OutsideDomain<'r>> {
    ["constraint", "support"].iter().any(|word| raised.message.contains(word)).then_some(())?;
    let has_failed = |node: &Node| node.outputs.first().and_then(|output| output.stats).is_some_and(|it| it.zeros > 0);
    let earlier = |node: &Node<'r>| {
        node.inputs.iter().filter_map(|it| Some(node.writers_of(&it.tensor).next()?.0)).find(has_failed)
    };
    let is_false = |node: &Node| node.result == Some(Arg::Bool(false));
    let check = Node::before(rank, raised.before, MOST_EVENTS_SINCE_CHECK).rfind(is_false)?;
    let mut chain = std::iter::successors(Some(check), earlier).take(MOST_OPS_IN_CHECK);
    let op = chain.find(|node| node.traits().decides == Some(Decision::Order))?;
    // It has expanded them to one shape.
    let (stats, bound) = (op.stats_around_input(0)?, op.number("other")?);
    let value = if bound <= 0.0 { stats.min } else { stats.max };
    Some(OutsideDomain { trail: Trail::to(&op, &op.inputs[0].tensor, value), op, bounds: None })
}

pub fn find<'r>(rank: &'r Rank, raised: &Raised) -> Option<OutsideDomain<'r>> {
    error::raising_op(rank, raised).map_or_else(|| by_check(rank, raised), by_op)
}
