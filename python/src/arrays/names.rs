//! The names that Python defines. `gradtape._arrays._sites` mirrors each.

use crate::naming::phase_named;
use gradtape_ops::aten;
use gradtape_recorder::format::{Graph, GraphNode, Module, Name, NameId, OpDef, Site};
use gradtape_recorder::record::Recording;
use pyo3::prelude::*;

#[derive(FromPyObject)]
pub(super) struct OpFacts {
    name: String,
    lowered: Option<String>,
    parameters: Vec<String>,
    pointwise: bool,
    graph: Option<u32>,
}

#[derive(FromPyObject)]
pub(super) struct SiteFacts {
    op: OpFacts,
    stack: u32,
    module: Option<(String, String)>,
    phase: String,
    forward: Option<u32>,
    is_recomputed: bool,
    is_run_again: bool,
}

impl SiteFacts {
    pub fn intern(self, recording: &mut Recording) -> NameId {
        let OpFacts { name, lowered, parameters, pointwise, graph } = self.op;
        let def = OpDef { name, lowered, parameters, pointwise, random: false, graph: graph.map(NameId) };
        let traits = aten::traits(def.meaning());
        let site = Site {
            op: recording.define_op(def, traits),
            phase: phase_named(&self.phase),
            stack: NameId(self.stack),
            module: self.module.map(|(path, class)| recording.intern(Name::Module(Module { path, class }))),
            forward: self.forward.map(NameId),
            recomputed: self.is_recomputed,
            again: self.is_run_again,
            ..Site::default()
        };
        recording.intern(Name::Site(site))
    }
}

pub(super) fn graph(nodes: Vec<(u32, Vec<u32>)>, results: Vec<Option<u32>>, closed: Option<String>) -> Name {
    let nodes = nodes.into_iter().map(|(site, inputs)| GraphNode { site: NameId(site), inputs }).collect();
    Name::Graph(Graph { nodes, results, closed })
}
