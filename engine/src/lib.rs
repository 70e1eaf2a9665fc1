//! A training library that gives the same bits for any thread count and instruction set, and records itself.
//!
//! ```
//! use gradtape_engine::nn::{Linear, Module};
//! use gradtape_engine::optim::{Optimizer, Sgd};
//! use gradtape_engine::{DType, Device, Reduction, Tensor};
//!
//! let device = Device::cpu(); // Device::from_args() adds --record, --device and --memory-limit
//! let model = Module::root(&device);
//! let line = Linear::new(model.child("line"), 3, 1)?;
//! let mut optimizer = Sgd::new(model.parameters(), 0.1);
//! for _ in 0..100 {
//!     let x = Tensor::randn(&[16, 3], DType::F32, &device)?;
//!     let loss = line.forward(&x)?.mse_loss(&x.sum_dims(&[1], true)?, Reduction::Mean)?;
//!     optimizer.zero_grad();
//!     loss.backward()?;
//!     optimizer.step()?;
//! }
//! assert!((line.weight().mean()?.item()? - 1.0).abs() < 1e-3);
//! # Ok::<(), gradtape_engine::Error>(())
//! ```
//!
//! What these pages show is stable. What they hide is internal to gradtape, and may change in any release.

#![warn(missing_docs)]

#[allow(missing_docs)] // What is public here is so only for `raw`.
mod allocator;
mod autograd;
mod context;
mod conventions;
mod device;
#[allow(missing_docs)]
mod dispatch;
mod error;
mod float8;
mod launch;
pub mod nn;
mod ops;
pub mod optim;
#[allow(missing_docs)]
mod output;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod raw;
mod record;
#[allow(missing_docs)]
mod recorded;
mod shape;
mod tensor;
mod transfer;
mod weights;

pub use allocator::Memory;
pub use autograd::{Backward, Function, Hook, checkpoint};
pub use context::{autocast, no_grad, with_grad};
pub use device::Device;
pub use dispatch::{Number, Operand};
pub use error::{Error, ErrorKind, Result};
pub use gradtape_kernels::DType;
pub use half::{bf16, f16};
pub use ops::{Gelu, Reduction, Window};
pub use record::Flags;
pub use tensor::Tensor;
pub use transfer::Element;
pub use weights::{load_tensors, save_tensors};
