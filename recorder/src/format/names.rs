//! Things that many records refer to. Their number follows the size of the program, not the length of the run.

use super::{Record, Stream, is_default};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct NameId(pub u32);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Name {
    Text(String),
    Frame(Frame),
    /// Frames, innermost first.
    Stack(Vec<NameId>),
    Module(Module),
    Op(OpDef),
    Site(Site),
    Label(Label),
    Group(Group),
    Graph(Graph),
}

impl Record for Name {
    const STREAM: Stream = Stream::Names;

    /// A group's name may be a hash, which looks like a key and is what tells it from other groups.
    fn may_hold_text(&self) -> bool {
        !matches!(self, Name::Stack(_) | Name::Site(_) | Name::Op(_) | Name::Group(_) | Name::Graph(_))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub file: String,
    pub line: u32,
    pub function: String,
    /// The text of the line, so that the trace reads where the file is not.
    pub source: String,
    /// Not the user's own code.
    #[serde(default, skip_serializing_if = "is_default")]
    pub library: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Module {
    /// As `named_modules` of the outermost module gives it: empty for that module itself.
    pub path: String,
    pub class: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OpDef {
    /// Namespace, name and overload, as in `aten.addmm.default`.
    pub name: String,
    /// For another framework's op, the one of ATen's that computes it or this part of it. The parameters are that one's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lowered: Option<String>,
    #[serde(default)]
    pub parameters: Vec<String>,
    /// Each output element depends only on the same element of each broadcast input.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pointwise: bool,
    /// It draws from a generator.
    #[serde(default, skip_serializing_if = "is_default")]
    pub random: bool,
    /// Set in a region: compiled code, each call of which is one op.
    #[serde(default, skip_serializing_if = "is_default")]
    pub graph: Option<NameId>,
}

impl OpDef {
    /// A storage that no recorded op made came into view. Its output is what the storage held.
    pub const ARRIVAL: &str = "gradtape.arrival";
    /// Something that the recorder cannot see changed a storage. Its output is what the storage then held.
    pub const OPAQUE: &str = "gradtape.opaque";
    /// Non-finite values left the framework by a route that is no op. Its argument names the route.
    pub const EXIT: &str = "gradtape.exit";
    /// A collective's result is about to be used. Its output is that result.
    pub const RECEIVED: &str = "gradtape.received";

    /// The name that says what it computes.
    pub fn meaning(&self) -> &str {
        self.lowered.as_ref().unwrap_or(&self.name)
    }

    /// Whether this stands for something that the recorder observed, and is no op of the program.
    pub fn is_observation(&self) -> bool {
        self.name.starts_with("gradtape.")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    Backward,
    Optimizer,
    #[default]
    #[serde(other)]
    Forward,
}

impl Phase {
    pub fn name(self) -> &'static str {
        match self {
            Phase::Forward => "forward",
            Phase::Backward => "backward",
            Phase::Optimizer => "optimizer",
        }
    }
}

/// An op at a place in the program: what stays the same from one step to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Site {
    pub op: NameId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub phase: Phase,
    /// In backward, only the frames inside the backward pass: a hook, a custom derivative, a recomputation.
    pub stack: NameId,
    #[serde(default, skip_serializing_if = "is_default")]
    pub module: Option<NameId>,
    /// The autograd node that is running, such as `SqrtBackward0`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub node: Option<NameId>,
    /// The site of the op that this one differentiates.
    #[serde(default, skip_serializing_if = "is_default")]
    pub forward: Option<NameId>,
    /// A forward op that activation checkpointing runs again during backward.
    #[serde(default, skip_serializing_if = "is_default")]
    pub recomputed: bool,
    /// It belongs to a gradient scaler.
    #[serde(default, skip_serializing_if = "is_default")]
    pub scaler: bool,
    /// It is a node of a region's graph. The program ran the compiled code, and the recorder runs this afterwards.
    #[serde(default, skip_serializing_if = "is_default")]
    pub again: bool,
    /// In such a node, the op that the program called, if the compiler took that apart.
    #[serde(default, skip_serializing_if = "is_default")]
    pub called: Option<NameId>,
}

/// What a region computes, as it was before the compiler fused it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Graph {
    /// In the order in which they run. There are none if the graph is not known.
    pub nodes: Vec<GraphNode>,
    /// For each output of a call, the node that gives it.
    pub results: Vec<Option<u32>>,
    /// Why it cannot be run again. It completes the sentence "It was not run again, since ...".
    #[serde(skip_serializing_if = "is_default")]
    pub closed: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct GraphNode {
    pub site: NameId,
    /// The earlier nodes whose results it takes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Parameter,
    Buffer,
    Gradient,
    OptimizerState,
    #[serde(other)]
    Other,
}

impl Role {
    /// Whether an optimizer writes to it.
    pub(crate) fn is_updated(self) -> bool {
        matches!(self, Role::Parameter | Role::OptimizerState)
    }
}

/// What a storage is to the model. A gradient has its parameter's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Label {
    pub role: Role,
    pub name: String,
}

/// Ranks that take part in the same collectives. It is equal on all of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    /// Empty if they are not known.
    pub ranks: Vec<u32>,
}

/// The names of one rank. Any lookup can fail, since a damaged trace may lack the record.
#[derive(Debug, Default)]
pub struct Names(FxHashMap<NameId, Name>);

/// More forward links than this would be a derivative of absurd order, or a cycle in a forged file.
const LONGEST_LINEAGE: usize = 16;

macro_rules! lookups {
    ($($method:ident: $variant:ident -> $type:ty),*) => {$(
        pub fn $method(&self, id: NameId) -> Option<&$type> {
            match self.0.get(&id)? {
                Name::$variant(found) => Some(found),
                _ => None,
            }
        }
    )*};
}

impl Names {
    pub fn insert(&mut self, id: NameId, name: Name) {
        self.0.insert(id, name);
    }

    lookups!(
        text: Text -> str,
        frame: Frame -> Frame,
        stack: Stack -> [NameId],
        module: Module -> Module,
        op: Op -> OpDef,
        site: Site -> Site,
        label: Label -> Label,
        group: Group -> Group,
        graph: Graph -> Graph
    );

    /// In no order.
    pub fn all(&self) -> impl Iterator<Item = (NameId, &Name)> {
        self.0.iter().map(|(&id, name)| (id, name))
    }

    pub fn get(&self, id: NameId) -> Option<&Name> {
        self.0.get(&id)
    }

    pub fn sites(&self) -> impl Iterator<Item = (NameId, &Site)> {
        self.0.keys().filter_map(|&id| Some((id, self.site(id)?)))
    }

    pub fn has_groups(&self) -> bool {
        self.0.values().any(|name| matches!(name, Name::Group(_)))
    }

    /// In no order.
    pub fn all_frames(&self) -> impl Iterator<Item = &Frame> {
        self.0.values().filter_map(|name| if let Name::Frame(frame) = name { Some(frame) } else { None })
    }

    /// Innermost first.
    pub fn frames(&self, stack: NameId) -> impl Iterator<Item = &Frame> {
        self.stack(stack).into_iter().flatten().filter_map(|&frame| self.frame(frame))
    }

    /// The site, then the site that it differentiates, and so on.
    pub fn lineage(&self, site: NameId) -> impl Iterator<Item = &Site> {
        std::iter::successors(self.site(site), |site| self.site(site.forward?)).take(LONGEST_LINEAGE)
    }

    /// The frames behind a site, innermost first. A backward op's own frames are followed by its forward op's.
    pub fn site_frames(&self, site: NameId) -> impl Iterator<Item = &Frame> {
        self.lineage(site).flat_map(|site| self.frames(site.stack))
    }

    /// The line to show for a site: the user's innermost, or the innermost of all if the user has none.
    pub fn user_frame(&self, site: NameId) -> Option<&Frame> {
        self.site_frames(site).find(|frame| !frame.library).or_else(|| self.site_frames(site).next())
    }

    pub fn site_module(&self, site: NameId) -> Option<&Module> {
        self.module(self.lineage(site).find_map(|site| site.module)?)
    }

    pub fn site_op(&self, site: NameId) -> Option<&OpDef> {
        self.op(self.site(site)?.op)
    }
}
