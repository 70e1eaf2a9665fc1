//! Convolution over a sparse graph.

use super::{Linear, Module};
use crate::context::Context;
use crate::error::ensure;
use crate::{DType, Result, Tensor};

/// A sparse matrix over a graph's nodes, as a list of weighted edges.
#[derive(Clone)]
#[non_exhaustive]
pub struct Graph {
    /// For each edge, the node that it leaves, as `i64`.
    pub sources: Tensor,
    /// The node that it reaches.
    pub targets: Tensor,
    /// Its weight, which may be learned.
    pub weights: Tensor,
}

impl Graph {
    /// From three vectors with an element for each edge.
    pub fn new(sources: &Tensor, targets: &Tensor, weights: &Tensor) -> Graph {
        Graph { sources: sources.clone(), targets: targets.clone(), weights: weights.clone() }
    }

    /// These edges and a loop at each node, each weighted by `1 / sqrt(degree of source * degree of target)`. An
    /// undirected edge must be given both ways.
    #[track_caller]
    pub fn normalized(sources: &Tensor, targets: &Tensor, nodes: i64) -> Result<Graph> {
        let _here = Context::inside_call(None).install();
        let (device, loops) = (sources.device(), Tensor::arange(0, nodes, DType::I64, sources.device())?);
        let [sources, targets] = [sources, targets].map(|ends| Tensor::cat(&[ends.clone(), loops.clone()], 0));
        let (sources, targets) = (sources?, targets?);
        let ones = Tensor::ones(sources.shape(), DType::F32, device)?;
        let scale = Tensor::zeros(&[nodes], DType::F32, device)?.index_add(0, &targets, &ones)?.rsqrt()?;
        Ok(Graph { weights: scale.index_select(0, &sources)?.mul(scale.index_select(0, &targets)?)?, sources, targets })
    }

    /// For `[nodes, width]`, each node's weighted sum over the edges that reach it, added in the order of the list.
    #[track_caller]
    pub fn propagate(&self, features: &Tensor) -> Result<Tensor> {
        let _here = Context::inside_call(None).install();
        ensure!(features.rank() == 2, "a graph's features must have shape [nodes, width], and are {features:?}");
        let messages =
            features.index_select(0, &self.sources)?.mul(self.weights.to_dtype(features.dtype())?.unsqueeze(1)?)?;
        let sums = features.zeros_like()?;
        sums.index_add_(0, &self.targets, &messages).map(|()| sums)
    }
}

/// The graph convolution of Kipf and Welling: a linear map, a sum over each node's neighbours, and a bias.
#[derive(Clone)]
pub struct GraphConv {
    module: Module,
    linear: Linear,
    bias: Tensor,
}

impl GraphConv {
    /// From vectors of `inputs` to vectors of `outputs`.
    #[track_caller]
    pub fn new(module: Module, inputs: i64, outputs: i64) -> Result<GraphConv> {
        let _inside = module.build::<Self>();
        let linear = Linear::without_bias(module.child("lin"), inputs, outputs)?;
        Ok(GraphConv { linear, bias: module.constant("bias", outputs, 0.0)?, module })
    }

    /// From `[nodes, inputs]` to `[nodes, outputs]`.
    #[track_caller]
    pub fn forward(&self, features: &Tensor, graph: &Graph) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        graph.propagate(&self.linear.forward(features)?)?.add(&self.bias)
    }
}
