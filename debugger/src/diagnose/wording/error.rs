//! What the words for raised errors share.

use crate::Node;
use crate::describe::label_text;
use crate::diagnose::failure::Failure;
use crate::diagnose::findings::error::brings_data;
use gradtape_recorder::format::{Raised, Tensor};

pub fn message(raised: &Raised) -> String {
    format!("{}: {}", raised.class, raised.message.trim()).trim_end_matches([':', ' ']).to_owned()
}

/// For a program's own mistake, whose explanation follows the error's message.
pub fn mistake(raised: &Raised, failure: Failure) -> Failure {
    let message = message(raised);
    // What follows is PyTorch's general advice.
    let own_words = message.split(" Hint: ").next().unwrap_or_default().trim_end();
    let trail = failure.path.iter().map(|hop| hop.place.event).collect();
    Failure { explanation: format!("{own_words}\n{}", failure.explanation), trail, ..failure }
}

/// What one of an op's tensors is to the model, or else where it came from, as in `made by aten.cat.default at train.py:12`.
pub fn provenance(node: &Node, tensor: &Tensor, maker: Option<&Node>) -> Option<String> {
    let made = |maker: &Node| match brings_data(maker) {
        true => format!("data that came in at {}", maker.place().short_line()),
        false => format!("made by {}", maker.place().op_at()),
    };
    node.label(tensor).map(label_text).or_else(|| maker.map(made))
}
