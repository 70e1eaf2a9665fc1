//! Records 10 million ops, 100,000 to a step: a very deep, very narrow model, whose last step goes wrong half way down.
//!
//!     cargo run --release --example large_trace -- --record large.tape

use clap::Parser;
use gradtape_engine::nn::{LayerNorm, Linear, Module};
use gradtape_engine::optim::{Adam, Optimizer};
use gradtape_engine::{DType, Flags, Gelu, Reduction, Result, Tensor};

const WIDTH: i64 = 8;

#[derive(Parser)]
struct Options {
    #[arg(long, default_value_t = 100)]
    steps: u32,
    /// Each adds 57 ops to a step
    #[arg(long, default_value_t = 1760)]
    layers: usize,
    /// Leave out the failure
    #[arg(long)]
    healthy: bool,
    /// Keep each step's output, to run out of memory under --memory-limit
    #[arg(long)]
    leak: bool,
    #[command(flatten)]
    gradtape: Flags,
}

struct Block {
    module: Module,
    norm: LayerNorm,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(module: Module) -> Result<Block> {
        Ok(Block {
            norm: LayerNorm::new(module.child("norm"), WIDTH)?,
            up: Linear::new(module.child("up"), WIDTH, 2 * WIDTH)?,
            down: Linear::new(module.child("down"), 2 * WIDTH, WIDTH)?,
            module,
        })
    }

    /// With a `gate` of 0, the root's derivative divides by 0.
    fn forward(&self, x: &Tensor, gate: f64) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>();
        let hidden = self.up.forward(&self.norm.forward(x)?)?.gelu(Gelu::Exact)?;
        let weight = hidden.sigmoid()?.mul(gate)?.sqrt()?;
        x.add(self.down.forward(&hidden.mul(weight)?)?)
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    let device = options.gradtape.open()?;
    let root = Module::root(&device);
    let layers = (0..options.layers).map(|index| Block::new(root.child("layers").child(index)));
    let layers = layers.collect::<Result<Vec<_>>>()?;
    let mut optimizer = Adam::adamw(root.parameters(), 1e-4);
    let mut kept = Vec::new();
    for step in 1..=options.steps {
        let broken = (step == options.steps && !options.healthy).then_some(layers.len() / 2);
        let batch = Tensor::randn(&[4, WIDTH], DType::F32, &device)?;
        let mut x = batch.clone();
        for (index, layer) in layers.iter().enumerate() {
            x = layer.forward(&x, if broken == Some(index) { 0.0 } else { 0.01 })?;
        }
        if options.leak {
            kept.push(x.detach()?.repeat(&[1 << 13, 1])?);
        }
        optimizer.zero_grad();
        x.mse_loss(&batch, Reduction::Mean)?.backward()?;
        optimizer.step()?;
    }
    Ok(())
}
