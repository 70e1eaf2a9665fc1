//! One op with the first values of its tensors, for a terminal or a program.

use super::{Detail, Replayer, Values};
use crate::graph::Sheet;
use crate::replay::Operand;
use crate::words::number;
use crate::{Node, Run};
use serde_json::{Value, json};

const MOST_ELEMENTS_IN_JSON: u64 = 1024;

pub struct Opened {
    pub detail: Detail,
    values: Vec<(Operand, Values)>,
    /// Why the first tensor without values has none.
    pub lacking: Option<String>,
}

impl Opened {
    pub fn of(run: &Run, node: &Node, replayer: &mut Replayer) -> Option<Opened> {
        let sheet = Sheet::flat(node.rank, Sheet::window(node.rank, node.id));
        let detail = Detail::of(run, &sheet, node.id, &|| true)?;
        let (mut values, mut lacking) = (Vec::new(), None);
        for operand in detail.inputs.iter().chain(&detail.outputs) {
            match replayer.values(node, operand.which, &|_| true) {
                Ok(found) => values.push((operand.which, found)),
                Err(error) => _ = lacking.get_or_insert(error.to_string()),
            }
        }
        Some(Opened { detail, values, lacking })
    }

    pub fn values(&self, of: Operand) -> Option<&Values> {
        self.values.iter().find(|(which, _)| *which == of).map(|(_, values)| values)
    }

    pub fn to_json(&self, node: &Node) -> Value {
        let mut op = node.to_json();
        for (which, values) in &self.values {
            let (side, index) = match *which {
                Operand::Input(index) => ("inputs", index),
                Operand::Output(index) => ("outputs", index),
            };
            let first = (0..values.layout.numel().min(MOST_ELEMENTS_IN_JSON)).filter_map(|at| values.get(at));
            // JSON has no NaN.
            op[side][index]["values"] =
                first.map(|it| if it.is_finite() { json!(it) } else { json!(number(it)) }).collect();
            op[side][index]["exact"] = json!(values.is_exact);
        }
        op["no_values"] = json!(self.lacking);
        op
    }
}
