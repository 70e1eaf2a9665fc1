//! Tensors on two devices that meet in one op: where the stray one was made.

use super::error::{self, LONGEST_TRAIL};
use crate::Node;
use gradtape_recorder::format::{Argument, Raised, Tensor};
use gradtape_recorder::read::Rank;

const MOST_EVENTS_TO_MAKER: u64 = 400_000;

pub struct OtherDevice<'r> {
    pub op: Node<'r>,
    /// Among its inputs: the one that is out of place, and one that is not. One on the meta device is no input.
    pub stray: Option<usize>,
    pub usual: usize,
    /// From the op that first had it on that device.
    pub trail: Vec<Node<'r>>,
    pub is_guess: bool,
}

/// Such a tensor has no memory by which to follow it, so all that is known is which lines have made one.
fn on_meta<'r>(op: Node<'r>, usual: usize) -> Option<OtherDevice<'r>> {
    let is_maker = |node: &Node| node.argument("device") == Some(Argument::Device("meta"));
    let mut makers = Node::before(op.rank, op.id, MOST_EVENTS_TO_MAKER).rev().filter(is_maker);
    let latest = makers.next()?;
    let is_guess = makers.any(|other| other.place().short_line() != latest.place().short_line());
    Some(OtherDevice { op, stray: None, usual, trail: vec![latest], is_guess })
}

pub fn find<'r>(rank: &'r Rank, raised: &Raised) -> Option<OtherDevice<'r>> {
    let op = error::raising_op(rank, raised)?;
    ["device", "should be the same"].iter().any(|words| raised.message.contains(words)).then_some(())?;
    // A single number in main memory goes with any device.
    let placed = || {
        op.inputs
            .iter()
            .map(|input| &input.tensor)
            .enumerate()
            .filter(|(_, it)| !it.layout.shape.is_empty() || it.device.is_some())
    };
    let (usual, right) = placed().max_by_key(|(_, it)| (it.device.is_some(), it.label.is_some()))?;
    let Some((stray, wrong)) = placed().find(|(_, it)| it.device != right.device) else {
        return raised.message.contains("meta").then(|| on_meta(op.clone(), usual))?;
    };
    let maker =
        |node: &Node<'r>, tensor: &Tensor| node.writers_of(tensor).take(LONGEST_TRAIL).last().map(|(maker, _)| maker);
    let earlier = |node: &Node<'r>| {
        let mut read = node.inputs.iter().filter(|input| input.access.reads()).map(|input| &input.tensor);
        maker(node, read.find(|tensor| tensor.device == wrong.device && !tensor.layout.shape.is_empty())?)
    };
    let mut trail = Vec::from_iter(std::iter::successors(maker(&op, wrong), earlier).take(LONGEST_TRAIL));
    trail.reverse();
    Some(OtherDevice { op, stray: Some(stray), usual, trail, is_guess: false })
}
