//! The primitives on CUDA and OpenCL, with the bits of the CPU. `docs/internals/tested.md` says what has run where.
//!
//! This crate is internal to gradtape and has no stable interface.
//!
//! One C source has the kernels, and one host, [`Gpu`], launches them through either driver. Drivers are loaded when
//! they are first asked for, so nothing here needs one to build or to start.

mod batch;
mod catalog;
mod cuda;
mod driver;
mod fold;
mod gpu;
mod item;
mod job;
mod lines;
mod mailbox;
mod opencl;
mod probe;
mod product;
mod program;
mod queue;
mod report;
mod selftest;
mod source;

pub use catalog::{Api, OpenError, list, open, open_untested, plain_name};
pub use cuda::{health, is_device_error, is_immediate, sticky_code};
pub use driver::Description;
pub use gpu::Gpu;
pub use item::Located;
pub use probe::Probe;
pub use selftest::self_test;
pub use source::cuda_sources;
