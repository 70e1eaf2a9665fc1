//! Reverse-mode differentiation.
//!
//! Each op that needs a gradient leaves a node, with edges to the nodes that made its inputs. Derivatives are written
//! in ops, so they are recorded, and can be differentiated again.

mod backward;
mod checkpoint;
mod function;
mod history;
pub(crate) mod node;
pub(crate) mod saved;
pub(crate) mod strided;

pub use backward::Backward;
pub use checkpoint::checkpoint;
pub use function::Function;
pub use history::Hook;
