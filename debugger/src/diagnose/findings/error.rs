//! What the findings about raised errors share.

use crate::describe::label_text;
use crate::diagnose::failure::{Explanation, Failure, Hop};
use crate::replay::Witness;
use crate::{Node, Place};
use gradtape_ops::Special;
use gradtape_recorder::format::{Raised, Tensor};
use gradtape_recorder::read::Rank;

/// No trail is followed through more ops than this.
pub const LONGEST_TRAIL: usize = 1000;

pub fn raising_op<'r>(rank: &'r Rank, raised: &Raised) -> Option<Node<'r>> {
    Node::get(rank, raised.op?)
}

/// That of the op to blame, or else the line that raised.
pub fn place(rank: &Rank, raised: &Raised, op: Option<&Node>) -> Place {
    op.map_or_else(|| Place::in_stack(rank, raised.before, raised.stack), Node::place)
}

pub fn failure(rank: &Rank, raised: &Raised, op: Option<&Node>, explanation: Explanation) -> Failure {
    let failure = Failure::new(place(rank, raised, op), explanation);
    let Some(op) = op else { return failure.with_moment(rank, raised.before) };
    let failure = failure.with_moment(rank, op.id).with_op(op, 0..op.inputs.len()).with_library(op);
    Failure { witness: Some(Witness::new(op, None)), ..failure }
}

pub fn message(raised: &Raised) -> String {
    format!("{}: {}", raised.class, raised.message.trim()).trim_end_matches([':', ' ']).to_owned()
}

/// For a program's own mistake, whose explanation follows the error's message. `path` leads from where it began.
pub fn mistake(rank: &Rank, raised: &Raised, op: Option<&Node>, explanation: Explanation, path: Vec<Hop>) -> Failure {
    let message = message(raised);
    // What follows is PyTorch's general advice.
    let own_words = message.split(" Hint: ").next().unwrap_or_default().trim_end();
    let explanation = Explanation { text: format!("{own_words}\n{}", explanation.text), ..explanation };
    Failure { trail: path.iter().map(|hop| hop.place.event).collect(), path, ..failure(rank, raised, op, explanation) }
}

/// Whether the op only marks values coming in from a list, an array, a file or another process.
pub fn brings_data(node: &Node) -> bool {
    node.def().is_observation() || node.traits().is(Special::Import)
}

/// What one of an op's tensors is to the model, or else where it came from, as in `made by aten.cat.default at train.py:12`.
pub fn provenance(node: &Node, tensor: &Tensor, maker: Option<&Node>) -> Option<String> {
    let made = |maker: &Node| match brings_data(maker) {
        true => format!("data that came in at {}", maker.place().short_line()),
        false => format!("made by {}", maker.place().op_at()),
    };
    node.label(tensor).map(label_text).or_else(|| maker.map(made))
}

/// The whole numbers that a message spells out.
pub fn numbers_in(text: &str) -> impl Iterator<Item = i64> {
    text.split(|letter: char| !letter.is_ascii_digit() && letter != '-').filter_map(|word| word.parse().ok())
}
