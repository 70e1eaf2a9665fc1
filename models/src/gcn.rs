//! A graph convolutional network that finds the communities of a generated graph from a few labels.

use crate::settings::{rate, size};
use crate::{Recipe, Training};
use clap::Args;
use gradtape_engine::nn::{Dropout, Graph, GraphConv, Module};
use gradtape_engine::optim::{Adam, Optimizer};
use gradtape_engine::{DType, Device, Reduction, Result, Tensor, no_grad};

pub(crate) const SOURCE: (&str, &str) = (file!(), include_str!("gcn.rs"));

const COMMUNITIES: i64 = 8;
const FEATURES: i64 = 16;
/// The share of edges that are drawn within a community.
const LOYALTY: f64 = 0.6;
/// One node in this many has a label to learn from.
const LABELLED_ONE_IN: i64 = 10;

#[derive(Args)]
#[group(id = "gcn")]
pub struct Options {
    /// Also learn a weight for each edge, whose gradient needs far more memory than the forward pass
    #[arg(long)]
    learn_edges: bool,
    /// Nodes in each of the 8 communities
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 375)]
    members: i64,
    /// Edges that each node draws
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 8)]
    edges: i64,
    /// The size of each node's hidden vector
    #[arg(long, value_name = "N", value_parser = size, default_value_t = 64)]
    width: i64,
    /// The learning rate
    #[arg(long, value_name = "RATE", value_parser = rate, default_value_t = 0.01)]
    lr: f64,
}

struct Gcn {
    module: Module,
    first: GraphConv,
    dropout: Dropout,
    second: GraphConv,
    edge_gains: Option<Tensor>,
}

impl Gcn {
    fn forward(&self, features: &Tensor, graph: &Graph) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        let weights = self.edge_gains.as_ref().map_or(Ok(graph.weights.clone()), |gains| gains.mul(&graph.weights))?;
        let graph = Graph::new(&graph.sources, &graph.targets, &weights);
        let hidden = self.first.forward(features, &graph)?.relu()?;
        self.second.forward(&self.dropout.forward(&hidden)?, &graph)
    }
}

struct Run {
    model: Gcn,
    optimizer: Adam,
    graph: Graph,
    features: Tensor,
    labels: Tensor,
}

/// Node `n` belongs to community `n % COMMUNITIES`.
fn communities(members: i64, edges_each: i64, device: &Device) -> Result<Graph> {
    let nodes = members * COMMUNITIES;
    let from = Tensor::arange(0, nodes, DType::I64, device)?.repeat(&[edges_each])?;
    let neighbour =
        Tensor::randint(0, members, from.shape(), device)?.mul(COMMUNITIES)?.add(from.remainder(COMMUNITIES)?)?;
    let stranger = Tensor::randint(0, nodes, from.shape(), device)?;
    let to = Tensor::rand(from.shape(), DType::F32, device)?.lt(LOYALTY)?.choose(neighbour, stranger)?;
    Graph::normalized(&Tensor::cat(&[from.clone(), to.clone()], 0)?, &Tensor::cat(&[to, from], 0)?, nodes)
}

impl Recipe for Options {
    fn usual_steps(&self) -> u64 {
        100
    }

    fn start(&self, device: &Device) -> Result<Box<dyn Training>> {
        let (graph, nodes) = (communities(self.members, self.edges, device)?, self.members * COMMUNITIES);
        let labels = Tensor::arange(0, nodes, DType::I64, device)?.remainder(COMMUNITIES)?;
        // A node's own features are mostly noise, so the graph has to help.
        let hints = Tensor::randn(&[COMMUNITIES, FEATURES], DType::F32, device)?.mul(0.3)?.embedding(&labels)?;
        let features = hints.add(hints.randn_like()?)?;
        let module = Module::root(device);
        let model = Gcn {
            first: GraphConv::new(module.child("first"), FEATURES, self.width)?,
            dropout: Dropout::new(module.child("dropout"), 0.5),
            second: GraphConv::new(module.child("second"), self.width, COMMUNITIES)?,
            edge_gains: self
                .learn_edges
                .then(|| module.parameter("edge_gains", &graph.weights.ones_like()?))
                .transpose()?,
            module,
        };
        let optimizer = Adam::new(model.module.parameters(), self.lr);
        Ok(Box::new(Run { model, optimizer, graph, features, labels }))
    }
}

impl Run {
    fn labelled(&self) -> i64 {
        (self.labels.numel() / LABELLED_ONE_IN).max(1)
    }
}

impl Training for Run {
    fn module(&self) -> &Module {
        &self.model.module
    }

    fn step(&mut self, _: u64) -> Result<f64> {
        self.optimizer.zero_grad();
        let logits = self.model.forward(&self.features, &self.graph)?.slice(0, ..self.labelled())?;
        let loss = logits.cross_entropy(&self.labels.slice(0, ..self.labelled())?, Reduction::Mean)?;
        loss.backward()?;
        self.optimizer.step()?;
        loss.item()
    }

    fn show(&self) -> Result<String> {
        let guesses = no_grad(|| self.model.forward(&self.features, &self.graph))?.argmax(1, false)?;
        let right = guesses.eq(&self.labels)?.slice(0, self.labelled()..)?.to_dtype(DType::F32)?.mean()?.item()?;
        Ok(format!("It places {:.1}% of the unlabelled nodes in the right community.", 100.0 * right))
    }
}
