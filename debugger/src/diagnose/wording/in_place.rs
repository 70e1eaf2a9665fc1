//! A write to a tensor that backward needed.

use crate::Node;
use crate::describe::label_text;
use crate::diagnose::failure::{Failure, Hop};
use crate::diagnose::findings::in_place::{ModifiedInPlace, Suspect};
use crate::words::counted;
use gradtape_ops::Syntax;
use gradtape_recorder::format::Phase;

fn advice(write: &Node) -> &'static str {
    match write.traits().syntax {
        _ if write.phase() == Phase::Optimizer => {
            "run every backward pass before the optimizer's step, or detach what is carried over from before it"
        }
        Syntax::Operator => "compute a new tensor, as x = x + y does and x += y does not",
        Syntax::Assignment => "write into a clone, or collect the pieces and stack them",
        Syntax::Method => "use the form of this op that returns a new tensor, or give it a clone",
    }
}

impl ModifiedInPlace<'_> {
    pub fn describe(&self) -> Failure {
        let Suspect { saver, tensor, is_result, writes, fit: [.., versions_fit] } = &self.suspect;
        let name = saver.label(tensor).map(|label| format!(" ({})", label_text(label))).unwrap_or_default();
        let (layout, op, role) = (&tensor.layout, saver.place().op_at(), if *is_result { "result" } else { "input" });
        let mut text = format!("This op overwrote the {layout}{name} that {op} had saved for backward, as its {role}.");
        if let Some(last) = writes.first() {
            let more = counted(writes.len() as u64, "more write");
            text += &format!(" {more} followed, the last by {}.", last.place().op_at());
        }
        if !versions_fit {
            text += " The recorded writes do not add up to those versions, so this is the likeliest one only.";
        }
        let path = vec![Hop::at(saver, format!("saves {layout}")), Hop::at(&self.write, "overwrites it")];
        Failure { path, ..Failure::new("modified_in_place", text).advising(advice(&self.write)) }
    }
}
