//! Errors whose cause lies far from the line that raised.

use super::terms::terms;
use crate::describe::{device_name, label_text};
use crate::diagnose::failure::{Failure, Hop};
use crate::diagnose::findings::domain::OutsideDomain;
use crate::diagnose::findings::freed_graph::FreedGraph;
use crate::diagnose::findings::inference::InferenceTensor;
use crate::diagnose::findings::mismatch::Squeezed;
use crate::diagnose::findings::other_device::OtherDevice;
use crate::words::{self, number};
use crate::{Framework, Node};

fn result_of(node: &Node) -> String {
    node.outputs.first().map_or("result".to_owned(), |output| output.tensor.layout.to_string())
}

impl FreedGraph<'_> {
    pub fn describe(&self) -> Failure {
        let (kept, step) = (result_of(&self.kept), self.kept.step());
        let Some(reader) = &self.reader else {
            let text =
                format!("Two losses come from the {kept} of this op, and the first backward pass freed its graph.");
            return Failure::new("freed_graph", text).advising("add the losses, and run backward once");
        };
        let text = format!(
            "The program keeps the {kept} that this op made in step {step}, with its graph, which a backward pass has since freed. \
             In step {}, {} takes it into a new graph.",
            reader.step(),
            reader.place().op_at()
        );
        let path = vec![Hop::at(&self.kept, kept), Hop::at(reader, "reads it again")];
        let advice = "compute it anew in each step, or keep its .detach() if no gradient should go back through it";
        Failure { path, ..Failure::new("freed_graph", text).advising(advice) }
    }
}

impl InferenceTensor<'_> {
    pub fn describe(&self) -> Failure {
        let (tensor, step) = (result_of(&self.maker), self.maker.step());
        let mut text =
            format!("This op made a {tensor} under inference mode in step {step}, and the program has kept it.");
        text.extend(self.is_guess.then_some(" It keeps others too, and this one is only the latest."));
        let advice = format!(
            "run that part under {} instead, or keep a .clone() made outside it",
            terms(Framework::of(self.maker.rank)).no_grad
        );
        Failure { guess: self.is_guess, ..Failure::new("inference_tensor", text).advising(advice) }
    }
}

impl OtherDevice<'_> {
    pub fn describe(&self) -> Failure {
        let (stray, usual) =
            (self.stray.map(|input| &self.op.inputs[input].tensor), &self.op.inputs[self.usual].tensor);
        let right = device_name(self.op.rank, usual.device);
        let wrong = stray.map_or("meta", |stray| device_name(self.op.rank, stray.device));
        let label = stray.and_then(|stray| self.op.label(stray));
        let what =
            label.map(label_text).or(stray.map(|it| format!("a {}", it.layout))).unwrap_or("a tensor".to_owned());
        let mut text =
            format!("{} is given {what} on {wrong}, and a {} on {right}.", self.op.place().op_at(), usual.layout);
        text.extend(self.trail.first().map(|first| match self.is_guess {
            true => format!(" Several lines have made tensors there, the last with {}.", first.place().op_at()),
            false => format!(" The first has been on {wrong} since {}.", first.place().op_at()),
        }));
        let advice = match (stray, label) {
            (None, _) => format!("make it on {right}. A tensor on meta has no values to move"),
            (_, Some(_)) => format!("move the model to {right}"),
            _ => {
                format!("make it on {right}, or move it there. A module moves a tensor along only if that is a buffer")
            }
        };
        let hops = self.trail.iter().map(|node| Hop::at(node, format!("{} on {wrong}", result_of(node))));
        let path = hops.chain([Hop::at(&self.op, "refuses it")]).collect();
        Failure { path, guess: self.is_guess, ..Failure::new("device_mismatch", text).advising(advice) }
    }
}

impl Squeezed<'_> {
    pub fn describe(&self) -> Failure {
        let given = |node: &Node| node.inputs.first().map(|input| input.tensor.layout.to_string()).unwrap_or_default();
        let Squeezed { op, earlier } = self;
        let text = format!(
            "This squeeze made {} of {}. In step {} it made {} of {}. So it has dropped a dimension that is 1 only this time, as that \
             of a last batch can be.",
            result_of(op),
            given(op),
            earlier.step(),
            result_of(earlier),
            given(earlier)
        );
        Failure::new("shape_mismatch", text).advising("tell squeeze which dimension to drop, as in squeeze(-1)")
    }
}

impl OutsideDomain<'_> {
    pub fn describe(&self) -> Failure {
        let value = number(words::extreme(self.trail.value));
        let lead = match self.bounds {
            Some((name, low, high)) if high.is_finite() => {
                format!("The argument {name} holds {value}, and must lie between {low} and {high}.")
            }
            Some((name, low, _)) => format!("The argument {name} holds {value}, and must be at least {low}."),
            None => format!("The check has found {value}."),
        };
        Failure {
            path: self.trail.hops(&self.op),
            ..Failure::new("out_of_domain", format!("{lead}{}", self.trail.text()))
        }
    }
}
