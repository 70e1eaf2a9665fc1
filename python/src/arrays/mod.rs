//! The recorder of frameworks whose arrays never change, as JAX's and TensorFlow's do not. Python does the rest.

mod arguments;
mod names;
mod recorder;
mod storages;

pub use recorder::{ArrayRecorder, RecordedOp};
pub use storages::{ArrayStorage, ArrayView};
