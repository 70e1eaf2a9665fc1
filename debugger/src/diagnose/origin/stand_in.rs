//! A NaN that lives on as an extreme number, as in a max pooling that passes over NaNs and so keeps its starting value.

use crate::Node;
use gradtape_recorder::format::Tensor;

const MOST_OPS: usize = 64;

/// What an op read, if it put an infinity or the dtype's largest number in the place of that tensor's NaNs.
fn replaced(node: &Node) -> Option<Tensor> {
    let has_nans = || node.stats_around_input(0).is_some_and(|it| it.nan > 0);
    let input = node.inputs.first().filter(|_| node.flow().drops_nan && has_nans())?;
    let stand_in = node.argument("nan")?.as_number()?;
    (stand_in.abs() >= input.tensor.layout.dtype.largest()).then(|| input.tensor.clone())
}

/// The op that made an input whose square would overflow.
fn maker_of_huge_input<'r>(node: &Node<'r>) -> Option<Node<'r>> {
    let is_huge = |&at: &usize| {
        let (tensor, stats) = (&node.inputs[at].tensor, node.stats_around_input(at));
        let dtype = tensor.layout.dtype;
        tensor.label.is_none() && dtype.is_float() && stats.is_some_and(|it| it.peak() >= dtype.largest().sqrt())
    };
    let input = &node.inputs[(0..node.inputs.len()).find(is_huge)?];
    node.writers_of(&input.tensor).next().map(|(maker, _)| maker)
}

/// For an op that seems to begin a non-finite value: the op that replaced the NaNs behind that, and where they were.
pub(super) fn behind<'r>(node: &Node<'r>) -> Option<(Node<'r>, Tensor)> {
    let mut makers = std::iter::successors(Some(node.clone()), maker_of_huge_input).take(MOST_OPS);
    makers.find_map(|maker| replaced(&maker).map(|tensor| (maker, tensor)))
}
