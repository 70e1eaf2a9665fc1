//! Data types, layouts and the primitive kernels of gradtape.
//!
//! This crate is internal to gradtape and has no stable interface, but for [`DType`] as `gradtape-engine` exports it.
//!
//! A [`Device`] holds memory and runs kernels on it. [`Cpu`] is the one whose bits all others must give, and
//! `docs/internals/kernels.md` defines them.
//!
//! A [`View`] joins a storage's bytes to a [`Layout`]. [`View::stats`] measures it in one pass, and gives the same
//! bits for every thread count and instruction set. `docs/reference/statistics.md` defines the result.
//!
//! ```
//! use gradtape_kernels::{DType, Layout, Serial, View};
//!
//! let storage: Vec<u8> = [1.0, -0.0, f32::NAN, f32::INFINITY].iter().flat_map(|x| x.to_le_bytes()).collect();
//! let layout = Layout::contiguous(DType::F32, &[2, 2]);
//! let stats = View::new(&storage, &layout)?.stats(&Serial);
//! assert_eq!((stats.nan, stats.pos_inf, stats.zeros, stats.max), (1, 1, 1, 1.0));
//! assert_eq!(stats.digest, 0x2246_124c_316a_28f0);
//! # Ok::<(), gradtape_kernels::LayoutError>(())
//! ```

mod builder;
pub mod contract;
mod cpu;
mod device;
mod dtype;
mod float_mode;
mod later;
mod layout;
mod math;
mod measurement;
mod pool;
mod program;
mod simd;
mod stats;
mod view;
mod workers;

pub use builder::{Builder, Expr, Term};
pub use cpu::Cpu;
pub use device::{Address, Combine, Device, DeviceError, Fault, Fold, KERNELS_VERSION, Operand, Outbox, Segment};
pub use dtype::DType;
pub use later::Later;
pub use layout::{Dims, Layout, LayoutError};
#[doc(hidden)]
pub use math::{F32 as F32_TABLE, F64 as F64_TABLE, TWO_OVER_PI, Table};
pub use measurement::{InspectedInput, Inspection, MOST_INSPECTED_INPUTS, MOST_POSITIONS, Measurement};
pub use pool::Pool;
pub use program::{Binary, Class, Instruction, Program, Slot, Unary};
pub use simd::Simd;
pub use stats::{DIGEST_VERSION, Stats};
pub use view::View;
pub use workers::{Serial, Workers};
