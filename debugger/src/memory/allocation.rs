//! One piece of memory, from its allocation until it is freed.

use super::Device;
use crate::Place;
use crate::node::traits_at;
use gradtape_kernels::Layout;
use gradtape_recorder::format::{EventId, Frame, NameId, Phase, Role};
use gradtape_recorder::read::Rank;
use serde::Serialize;

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Buffers too.
    Parameter,
    Gradient,
    OptimizerState,
    /// Part of a graph, and alive when its backward begins or the trace ends.
    Activation,
    Temporary,
    /// What the program keeps outside any graph: data, results, caches.
    Data,
}

impl Kind {
    /// As a heading.
    pub fn name(self) -> &'static str {
        match self {
            Kind::Parameter => "parameters",
            Kind::Gradient => "gradients",
            Kind::OptimizerState => "optimizer state",
            Kind::Activation => "activations",
            Kind::Temporary => "temporaries",
            Kind::Data => "data",
        }
    }
}

/// A storage, or a workspace: a block that an op took for itself.
#[derive(Clone, Debug, Default)]
pub struct Allocation {
    /// The storage's id, or the event that allocated the workspace. A resized storage is born again with the same id.
    pub id: EventId,
    pub is_workspace: bool,
    pub device: Device,
    /// As requested. Its block may be larger.
    pub bytes: u64,
    pub born: EventId,
    pub freed: Option<EventId>,
    /// The op that made it, or that first met it.
    pub op: Option<EventId>,
    pub site: Option<NameId>,
    /// Of the tensor that its op gave.
    pub layout: Option<Layout>,
    pub label: Option<NameId>,
    /// The latest forward op that took it or gave it, with its site.
    pub(super) last_use: Option<(EventId, NameId)>,
    pub(super) in_graph: bool,
    pub(super) is_accumulated_gradient: bool,
    /// A backward op ran during its life.
    pub(super) met_backward: bool,
    pub(super) is_read_by_backward: bool,
}

impl Allocation {
    /// When and where it was made. A backward op has the line and module of the op that it differentiates.
    pub fn place(&self, rank: &Rank) -> Place {
        let event = self.op.unwrap_or(self.born);
        self.site.map_or_else(|| Place::at(rank, event, None), |site| Place::of_site(rank, event, site))
    }

    pub(super) fn phase(&self, rank: &Rank) -> Option<Phase> {
        Some(rank.names.site(self.site?)?.phase)
    }

    /// As in `f32[64, 64]`.
    pub(crate) fn shape_text(&self) -> Option<String> {
        self.layout.as_ref().map(Layout::to_string)
    }

    /// By what has been seen of it so far, so it is surest once it has been freed.
    pub fn kind(&self, rank: &Rank) -> Kind {
        let names = &rank.names;
        match self.label.and_then(|label| names.label(label)).map(|label| label.role) {
            Some(Role::Parameter | Role::Buffer) => return Kind::Parameter,
            Some(Role::Gradient) => return Kind::Gradient,
            Some(Role::OptimizerState) => return Kind::OptimizerState,
            _ if self.is_accumulated_gradient => return Kind::Gradient,
            _ if self.is_workspace => return Kind::Temporary,
            _ => {}
        }
        let Some((id, site)) = self.site.and_then(|id| Some((id, names.site(id)?))) else { return Kind::Data };
        // State and weights get their labels only at their first use, and may run out of memory before it.
        match site.phase {
            Phase::Optimizer if traits_at(rank, id).makes_state => Kind::OptimizerState,
            Phase::Backward if site.recomputed => Kind::Activation,
            Phase::Optimizer | Phase::Backward => Kind::Temporary,
            Phase::Forward if site.module.is_none() && names.site_frames(id).any(builds_module) => Kind::Parameter,
            Phase::Forward if self.freed.is_some() && !self.met_backward => Kind::Temporary,
            Phase::Forward if self.in_graph => Kind::Activation,
            Phase::Forward => Kind::Data,
        }
    }
}

fn builds_module(frame: &Frame) -> bool {
    let in_layers = frame.file.contains("torch/nn/") || frame.file.contains("torch\\nn\\");
    let function = frame.function.rsplit('.').next().unwrap_or_default();
    in_layers && matches!(function, "__init__" | "__deepcopy__" | "_apply")
}
