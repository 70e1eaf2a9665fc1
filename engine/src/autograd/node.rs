//! The graph.

use super::saved::Saved;
use crate::context::Link;
use crate::shape::Shape;
use crate::tensor::Inner;
use crate::{DType, Result, Tensor};
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

/// A gradient for each input or output, if it has one.
pub type Gradients = Vec<Option<Tensor>>;
pub type HookFn = Arc<dyn Fn(&Tensor) -> Result<Option<Tensor>> + Send + Sync>;
pub type Formula = Box<dyn Fn(Request) -> Result<Gradients> + Send + Sync>;

/// One output of a node.
#[derive(Clone)]
pub struct Edge {
    pub node: Arc<Node>,
    pub output: usize,
}

/// What a formula gets.
pub struct Request<'a> {
    /// For each output. At least one is there.
    pub gradients: Gradients,
    pub saved: Vec<Tensor>,
    /// For each input, whether anything needs its gradient.
    pub wanted: &'a [bool],
    pub outputs: &'a [(DType, Shape)],
}

/// Where in the graph a saved tensor belongs.
#[derive(Clone, Copy)]
pub enum Origin {
    Input(usize),
    Output(usize),
    Elsewhere,
}

pub enum Work {
    Formula(Formula),
    /// Adds to the gradient of a leaf, if that is still alive. Passes on other threads wait their turn.
    Accumulate(Mutex<Weak<Inner>>),
}

pub struct Node {
    /// Edges lead only to nodes of a lower number.
    pub number: u64,
    pub name: &'static str,
    /// The recorded op that it differentiates.
    pub link: Option<Link>,
    pub inputs: SmallVec<[Option<Edge>; 2]>,
    pub outputs: SmallVec<[(DType, Shape); 1]>,
    pub work: Work,
    /// `None` once a backward pass has freed them.
    pub saved: Mutex<Option<Vec<(Origin, Saved)>>>,
    pub hooks: Mutex<Vec<(usize, HookFn)>>,
}

impl Node {
    pub fn new<'a>(
        name: &'static str,
        link: Option<Link>,
        inputs: SmallVec<[Option<Edge>; 2]>,
        outputs: impl IntoIterator<Item = &'a Tensor>,
        saved: Vec<(Origin, Saved)>,
        work: Work,
    ) -> Arc<Node> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        Arc::new(Node {
            number: NEXT_NUMBER.fetch_add(1, Ordering::Relaxed),
            name,
            link,
            inputs,
            outputs: outputs.into_iter().map(|output| (output.dtype(), output.shape().into())).collect(),
            work,
            saved: Mutex::new(Some(saved)),
            hooks: Mutex::default(),
        })
    }

    pub fn edge(self: &Arc<Node>, output: usize) -> Edge {
        Edge { node: Arc::clone(self), output }
    }
}

// A chain of nodes can be far longer than the stack is deep.
impl Drop for Node {
    fn drop(&mut self) {
        let mut orphans: Vec<Edge> = self.inputs.drain(..).flatten().collect();
        while let Some(edge) = orphans.pop() {
            if let Some(mut node) = Arc::into_inner(edge.node) {
                orphans.extend(node.inputs.drain(..).flatten());
            }
        }
    }
}
