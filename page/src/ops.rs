//! What the inspector shows of each op.

use gradtape_debugger::Node;
use gradtape_debugger::graph::Sheet;
use gradtape_debugger::inspect::{listed, operand_name};
use gradtape_debugger::replay::Operand;
use gradtape_debugger::report::{Redacted, Redactor};
use gradtape_debugger::words::{grouped, non_finite, number};
use gradtape_recorder::format::{EventId, Frame};
use gradtape_recorder::read::Rank;
use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use serde_json::{Value, json};

/// An op over lists may have thousands.
const MOST_TENSORS: usize = 8;
/// The statistics of so few numbers are those numbers, which may be one sample's. A report has them only on the path.
const MOST_ELEMENTS_GIVEN_AWAY: u64 = 4;
const MOST_FRAMES: usize = 40;

pub(crate) struct Ops<'r> {
    rank: &'r Rank,
    sheet: &'r Sheet,
    redactor: &'r Redactor<'r>,
    frames: IndexSet<(&'r Frame, bool), FxBuildHasher>,
}

fn tensor(Redacted { facts, elements }: Redacted, which: Operand, writer: Option<EventId>, is_on_path: bool) -> Value {
    let stats = facts.stats.as_ref().map(|stats| stats.to_stats());
    let figures = stats
        .filter(|it| it.non_finite() < elements && (is_on_path || elements > MOST_ELEMENTS_GIVEN_AWAY))
        .map(|it| [number(it.min), number(it.max), number(it.rms), number(it.mean), grouped(it.zeros)]);
    json!([
        operand_name(which, &facts),
        format!("{}{:?}", facts.dtype, facts.shape),
        facts.label,
        stats.filter(|stats| !stats.is_finite()).map(|stats| non_finite(&stats)),
        figures,
        writer.map(|writer| writer.0),
    ])
}

impl<'r> Ops<'r> {
    pub fn new(rank: &'r Rank, sheet: &'r Sheet, redactor: &'r Redactor<'r>) -> Ops<'r> {
        Ops { rank, sheet, redactor, frames: IndexSet::default() }
    }

    pub fn describe(&mut self, row: u32, is_on_path: bool) -> Option<Value> {
        let (sheet, redactor) = (self.sheet, self.redactor);
        let (node, site) = (Node::get(self.rank, sheet.row(row).id)?, sheet.site(row));
        let inputs = listed(node.inputs.iter().map(|it| it.stats), MOST_TENSORS)
            .map(|at| tensor(redactor.input(&node, at), Operand::Input(at), node.inputs[at].tensor.writer, is_on_path));
        let outputs = listed(node.outputs.iter().map(|it| it.stats), MOST_TENSORS)
            .map(|at| tensor(redactor.output(&node, at), Operand::Output(at), None, is_on_path));
        let unlisted = [node.inputs.len(), node.outputs.len()].map(|count| count.saturating_sub(MOST_TENSORS));
        let stack = redactor.stack(node.site).take(MOST_FRAMES).map(|frame| self.frames.insert_full(frame).0);
        Some(json!({
            "id": node.id.0,
            "full": node.def().name,
            "module": site.place.module,
            "class": site.place.module_class,
            "lines": [&*site.line, &*site.inner_line],
            "shape": sheet.shape(row),
            "stack": Vec::from_iter(stack),
            "error": node.error.as_deref().map(|error| redactor.message(error.trim())),
            "arguments": redactor.arguments(&node),
            "inputs": Vec::from_iter(inputs),
            "outputs": Vec::from_iter(outputs),
            "unlisted": unlisted[0] + unlisted[1],
            "forward": node.forward.map(|forward| forward.0),
        }))
    }

    /// Those that the stacks refer to, in order.
    pub fn frames(&self) -> Vec<Value> {
        let frame = |&frame: &(&Frame, bool)| {
            let Frame { file, line, function, source, library } = self.redactor.frame(frame);
            json!({"file": file, "line": line, "function": function, "source": source.trim(), "library": library})
        };
        self.frames.iter().map(frame).collect()
    }
}
