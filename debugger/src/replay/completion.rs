//! Measuring, from a keyframe, the ops of compiled code that the recording had no memory to run.

use super::cursor::{Cursor, Execution};
use super::{Backend, EngineBackend};
use crate::{Error, Node};
use gradtape_kernels::{Layout, MOST_POSITIONS, Serial, View};
use gradtape_recorder::format::{Access, Event, EventId, Op, Output, Summary, Tensor};
use gradtape_recorder::read::{Keyframe, Rank};
use gradtape_recorder::record::{element_at, positions};
use gradtape_recorder::semantics::Kind;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Each costs a replay, and the first failures are the ones that matter.
const MOST_KEYFRAMES: usize = 4;

/// A tensor's elements in row-major order.
struct Values(Vec<u8>, Layout);

impl Values {
    fn of(node: &Node, tensor: &Tensor, engine: &mut EngineBackend) -> Option<Values> {
        let layout = Layout::contiguous(tensor.layout.dtype, &tensor.layout.shape);
        Some(Values(engine.read(node.rank, tensor).ok()?, layout))
    }

    fn view(&self) -> Option<View<'_>> {
        View::new(&self.0, &self.1).ok()
    }
}

/// As the recorder would have left an op that has just run.
fn measured(node: &Node, error: Option<String>, engine: &mut EngineBackend) -> Option<Op> {
    let mut op = Op { error, ..Op::clone(node) };
    let mut bad = Vec::new();
    for (at, output) in op.outputs.iter_mut().enumerate().filter(|(_, it)| it.is_unmeasured() && op.error.is_none()) {
        let values = Values::of(node, &output.tensor, engine)?;
        output.stats = Some(values.view()?.stats(&Serial));
        bad.extend(output.is_non_finite().then_some((at, values)));
    }
    if bad.is_empty() && op.error.is_none() {
        return Some(op);
    }
    let mut inputs = Vec::new();
    for (at, input) in op.inputs.iter_mut().enumerate().filter(|(_, input)| input.access == Access::Read) {
        let values = Values::of(node, &input.tensor, engine)?;
        input.stats = Some(values.view()?.stats(&Serial));
        inputs.push((at, values));
    }
    for (at, values) in bad {
        let Some(kind) = Kind::ALL.into_iter().find(|&kind| node.flow().begins(&op, &op.outputs[at], kind)) else {
            continue;
        };
        op.outputs[at].bad = positions(&values.view()?, kind, MOST_POSITIONS);
        for (input, Values(bytes, layout)) in &inputs {
            let element = element_at(layout, &values.1, *op.outputs[at].bad.first()?);
            op.inputs[*input].sample = element.and_then(|element| View::new(bytes, &element).ok()?.get(0));
        }
    }
    Some(op)
}

fn measure_in(rank: &Rank, keyframe: &Keyframe, ops: &mut BTreeMap<EventId, Arc<Event>>) -> Result<(), Error> {
    let mut engine = EngineBackend::within_free_memory()?;
    let (mut cursor, _) = Cursor::begin(rank, keyframe, &mut engine)?;
    while let Some((node, execution)) = cursor.advance(rank, keyframe.events.end, &mut engine)? {
        if let Execution::Ran(outcome) = execution
            && node.site_facts().again
            && node.outputs.iter().any(Output::is_unmeasured)
            && let Some(op) = measured(&node, outcome.err(), &mut engine)
        {
            ops.insert(node.id, Arc::new(Event::Op(op)));
        }
    }
    Ok(())
}

/// Gives such ops their statistics, where their step has a call that went wrong. What cannot be replayed stays as it is.
pub fn measure_after_the_fact(rank: &Rank) {
    let went_wrong = |call: Node| call.error.is_some() || call.outputs.iter().any(|output| output.is_non_finite());
    let is_wanted = |keyframe: &&Keyframe| {
        let runs = || records!(rank, Summary::RunAgain).filter(|run| keyframe.events.contains(&run.call));
        runs().any(|run| run.unmeasured) && runs().filter_map(|run| Node::get(rank, run.call)).any(went_wrong)
    };
    if rank.report.is_none() && records!(rank, Summary::RunAgain).any(|run| run.unmeasured) {
        rank.complete_ops(|| {
            let mut ops = BTreeMap::new();
            for keyframe in rank.keyframes.iter().filter(is_wanted).take(MOST_KEYFRAMES) {
                let _ = measure_in(rank, keyframe, &mut ops);
            }
            ops
        });
    }
}
