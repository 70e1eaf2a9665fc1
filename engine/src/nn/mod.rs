//! Layers. Their parameters have the names, shapes and initial distributions of PyTorch's, so weights carry over.
//!
//! A model is a plain struct of layers with a method that calls them. Its [`Module`] names the parameters, and tells
//! a recording which part of the model an op is in.
//!
//! ```
//! use gradtape_engine::nn::{Linear, Module};
//! use gradtape_engine::{Device, Result, Tensor};
//!
//! struct Mlp {
//!     module: Module,
//!     up: Linear,
//!     down: Linear,
//! }
//!
//! impl Mlp {
//!     fn new(module: Module, width: i64) -> Result<Mlp> {
//!         let up = Linear::new(module.child("up"), width, 4 * width)?;
//!         let down = Linear::new(module.child("down"), 4 * width, width)?;
//!         Ok(Mlp { module, up, down })
//!     }
//!
//!     fn forward(&self, x: &Tensor) -> Result<Tensor> {
//!         let _inside = self.module.enter::<Self>();
//!         self.down.forward(&self.up.forward(x)?.relu()?)
//!     }
//! }
//!
//! let mlp = Mlp::new(Module::root(&Device::cpu()), 8)?;
//! assert_eq!(mlp.module.named_tensors()[0].0, "up.weight");
//! # Ok::<(), gradtape_engine::Error>(())
//! ```

mod attention;
mod basic;
mod graph;
mod module;
mod norms;
mod recurrent;

pub use attention::{Attention, Mask, attend};
pub use basic::{Conv2d, Dropout, Embedding, Linear};
pub use graph::{Graph, GraphConv};
pub use module::{Inside, Module};
pub use norms::{BatchNorm, LayerNorm, RmsNorm};
pub use recurrent::{Gru, Lstm};
