//! A model of your own, which learns which of three rings a point lies in.
//!
//!     cargo run --release --example rings -- --record run.tape

use gradtape_engine::nn::{LayerNorm, Linear, Module};
use gradtape_engine::optim::{Adam, Optimizer};
use gradtape_engine::{DType, Device, Gelu, Reduction, Result, Tensor};

struct Classifier {
    module: Module,
    hidden: Linear,
    norm: LayerNorm,
    head: Linear,
}

impl Classifier {
    fn new(module: Module, width: i64) -> Result<Classifier> {
        Ok(Classifier {
            hidden: Linear::new(module.child("hidden"), 2, width)?,
            norm: LayerNorm::new(module.child("norm"), width)?,
            head: Linear::new(module.child("head"), width, 3)?,
            module,
        })
    }

    fn forward(&self, points: &Tensor) -> Result<Tensor> {
        let _inside = self.module.enter::<Self>(); // puts the module's path into the trace
        let features = self.hidden.forward(points)?.gelu(Gelu::Exact)?;
        self.head.forward(&self.norm.forward(&features)?)
    }
}

fn main() -> Result<()> {
    let device = Device::from_args()?; // --record, --device, --memory-limit, --threads
    let model = Classifier::new(Module::root(&device), 64)?;
    let mut optimizer = Adam::adamw(model.module.parameters(), 0.01);
    for step in 0..=300 {
        let points = Tensor::randn(&[256, 2], DType::F32, &device)?;
        let rings = points.vector_norm(2.0, &[1], false)?.clamp_max(2)?.to_dtype(DType::I64)?;
        let loss = model.forward(&points)?.cross_entropy(&rings, Reduction::Mean)?;
        optimizer.zero_grad();
        loss.backward()?;
        optimizer.step()?;
        if step % 100 == 0 {
            println!("step {step}: loss {:.3}", loss.item()?);
        }
    }
    Ok(())
}
