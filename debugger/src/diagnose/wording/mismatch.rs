//! Shapes or dtypes that do not fit.

use super::error::provenance;
use crate::Node;
use crate::diagnose::failure::{Failure, Hop};
use crate::diagnose::findings::error::brings_data;
use crate::diagnose::findings::mismatch::{Aspect, Change, Mismatch};
use gradtape_kernels::Layout;

fn beginning(first: &Node, layout: &Layout) -> String {
    match brings_data(first) {
        true => format!("the {layout} that came in at {}", first.place().short_line()),
        false => format!("{}, which gave {layout}", first.place().op_at()),
    }
}

impl Mismatch<'_> {
    fn operand_text(&self, input: usize) -> Option<String> {
        let op = self.op.as_ref()?;
        let (name, tensor) = (op.parameter_of(input).unwrap_or_default(), &op.inputs[input].tensor);
        let origin = provenance(op, tensor, self.makers[input].as_ref()).map(|origin| format!(", {origin}"));
        Some(format!("Its {name} is {}{}.", tensor.layout, origin.unwrap_or_default()))
    }

    fn change_text(&self) -> Option<String> {
        let start = self.trail.first().map(|(first, new)| beginning(first, new));
        Some(match self.change.as_ref()? {
            Change::Input { input, old, step } => {
                let name = self.op.as_ref()?.parameter_of(*input).unwrap_or_default();
                let start = start.map(|start| format!(" The change begins with {start}.")).unwrap_or_default();
                format!("At step {step} this op passed, and its {name} was {old}.{start}")
            }
            Change::OddDtype(dtype) => format!("The {} begins with {}.", dtype.name(), start?),
            Change::Result { node, new, old, step } => {
                format!("This pass first differs in {}, where step {step} had {old}.", beginning(node, new))
            }
        })
    }

    pub fn describe(&self) -> Failure {
        let operands = (0..self.makers.len()).filter_map(|input| self.operand_text(input));
        let text = Vec::from_iter(operands.chain(self.change_text())).join(" ");
        let mechanism = if self.aspect == Aspect::Shape { "shape_mismatch" } else { "dtype_mismatch" };
        let first = self.trail.first().filter(|_| self.aspect == Aspect::Dtype);
        let advice = first.map(|(first, _)| format!("convert it at {}", first.place().short_line()));
        let hops = self.trail.iter().map(|(node, layout)| Hop::at(node, layout.to_string()));
        let path = hops.chain(self.op.iter().map(|op| Hop::at(op, "refuses it"))).collect();
        Failure { advice, path, ..Failure::new(mechanism, text) }
    }
}
