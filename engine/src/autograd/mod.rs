//! Reverse-mode differentiation.
//!
//! Each op that needs a gradient leaves a node, with edges to the nodes that made its inputs. Derivatives are written
//! in ops, so they are recorded, and can be differentiated again.

mod backward;
mod checkpoint;
mod derivative;
mod function;
mod history;
mod node;
mod saved;

pub use backward::Backward;
pub use checkpoint::checkpoint;
pub(crate) use derivative::{Derivative, Pending};
pub use function::Function;
pub(crate) use history::History;
pub use history::Hook;
