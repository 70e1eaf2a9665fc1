//! Compiled code: naming the nodes of its graph, and placing the ops that run them again.

use super::context::Context;
use crate::naming::{Line, intern_stack, phase_named};
use gradtape_recorder::format::{Graph, GraphNode, Module, Name, NameId, OpDef, Phase, Site};
use gradtape_recorder::record::OpNumber;
use pyo3::prelude::*;
use std::cell::Cell;

thread_local! {
    /// The site of the node that this thread is running again.
    static RUNNING: Cell<Option<NameId>> = const { Cell::new(None) };
}

#[inline]
pub(super) fn running_node() -> Option<NameId> {
    RUNNING.get()
}

pub(super) fn run_node(site: Option<NameId>) {
    RUNNING.set(site);
}

/// A call of a region that the recording has.
#[pyclass(frozen, module = "gradtape._native")]
pub struct RegionCall(pub(super) OpNumber);

/// Mirrors `gradtape._torch._compiled._sites.NodeSite`, which explains each field.
#[derive(FromPyObject)]
pub(super) struct NodeSite {
    op: String,
    called: Option<String>,
    frames: Vec<Line>,
    module: Option<(String, String)>,
    phase: String,
    is_recomputed: bool,
    derivative: Option<(String, String)>,
    inputs: Vec<u32>,
}

impl NodeSite {
    fn intern(self, cx: &mut Context) -> GraphNode {
        let stack = intern_stack(self.frames, cx.recording);
        let mut intern = |name| cx.recording.intern(name);
        let named = |name| Name::Op(OpDef { name, ..OpDef::default() });
        let own = Site {
            op: intern(named(self.op)),
            phase: phase_named(&self.phase),
            stack,
            module: self.module.map(|(path, class)| intern(Name::Module(Module { path, class }))),
            recomputed: self.is_recomputed,
            again: true,
            called: self.called.map(named).map(&mut intern),
            ..Site::default()
        };
        // As in eager code, a built-in derivative has no frames but those of its forward op.
        let site = self.derivative.map_or(own, |(op, node)| {
            let forward = Site { op: intern(named(op)), phase: Phase::Forward, ..own };
            let (forward, node) = (Some(intern(Name::Site(forward))), Some(intern(Name::Text(node))));
            Site { stack: intern(Name::Stack(Vec::new())), module: None, forward, node, ..own }
        });
        GraphNode { site: intern(Name::Site(site)), inputs: self.inputs }
    }
}

/// Returns the graph's name, and each node's site.
pub(super) fn define(
    nodes: Vec<NodeSite>,
    results: Vec<Option<u32>>,
    closed: Option<String>,
    cx: &mut Context,
) -> (u32, Vec<u32>) {
    let nodes = Vec::from_iter(nodes.into_iter().map(|node| node.intern(cx)));
    let sites = nodes.iter().map(|node| node.site.0).collect();
    (cx.recording.intern(Name::Graph(Graph { nodes, results, closed })).0, sites)
}
