//! Errors that a program's own mistake raises: what was wrong, and where it came from.

mod in_place;
mod index;
mod mismatch;

pub(super) use index::bad_index;

use super::{Failure, Hop};
use crate::Node;
use crate::describe::label_text;
use gradtape_recorder::format::{EventId, Raised, Tensor};
use gradtape_recorder::read::Rank;

/// No trail is followed through more ops than this.
const LONGEST_TRAIL: usize = 1000;

pub(super) struct Mistake<'r> {
    /// The op to blame, which need not be the one that raised.
    pub op: Option<Node<'r>>,
    mechanism: &'static str,
    explanation: String,
    advice: Option<String>,
    /// From where the trouble began to `op`.
    path: Vec<Hop>,
    /// If `op` overwrote a tensor, the op that had saved it for backward.
    saved_by: Option<EventId>,
}

pub(super) fn explain<'r>(rank: &'r Rank, raised: &Raised) -> Option<Mistake<'r>> {
    if raised.memory.is_some() || super::device_errors::is_from_device(raised) {
        return None;
    }
    in_place::explain(rank, raised)
        .or_else(|| index::explain(&Node::get(rank, raised.op?)?))
        .or_else(|| index::explain_one_hot(rank, raised))
        .or_else(|| mismatch::explain(rank, raised))
}

impl Mistake<'_> {
    /// Adds to a failure that so far has the error's own words, and `op` as its witness.
    pub fn describe(self, failure: &mut Failure) {
        // What follows is PyTorch's general advice.
        let own_words = failure.explanation.split(" Hint: ").next().unwrap_or_default().trim_end();
        failure.explanation = format!("{own_words}\n{}", self.explanation);
        failure.trail = self.path.iter().map(|hop| hop.place.event).collect();
        (failure.mechanism, failure.advice, failure.path) = (self.mechanism, self.advice, self.path);
        if let Some(witness) = &mut failure.witness {
            witness.saved_by = self.saved_by;
        }
    }
}

/// `aten.cat.default at train.py:12`.
fn op_at(node: &Node) -> String {
    let place = node.place();
    format!("{} at {}", place.op.as_deref().unwrap_or("code that gradtape cannot see"), place.short_line())
}

/// Whether the op only marks values coming in from a list, an array, a file or another process.
fn brings_data(node: &Node) -> bool {
    node.def().is_observation() || node.base_name().starts_with("lift_fresh")
}

/// `made by aten.cat.default at train.py:12`, or what the tensor is to the model.
fn origin(node: &Node, tensor: &Tensor) -> Option<String> {
    node.label(tensor).map(label_text).or_else(|| Some(made_by(&node.writers_of(tensor).next()?.0)))
}

fn made_by(maker: &Node) -> String {
    match brings_data(maker) {
        true => format!("data that came in at {}", maker.place().short_line()),
        false => format!("made by {}", op_at(maker)),
    }
}

fn hop(node: &Node, holds: String) -> Hop {
    Hop { place: node.place(), holds, guess: false }
}

/// The whole numbers that a message spells out.
fn numbers_in(text: &str) -> impl Iterator<Item = i64> {
    text.split(|letter: char| !letter.is_ascii_digit() && letter != '-').filter_map(|word| word.parse().ok())
}
