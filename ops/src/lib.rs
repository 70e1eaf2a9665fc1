//! All that gradtape knows of an op, in one row for each.
//!
//! [`Traits`] is a row, and `table.rs` has the rows. [`aten`] maps the names of PyTorch and the engine to them, and
//! other frameworks' ops are lowered to those. No other code looks into an op's name.
//!
//! This crate is internal to gradtape, and has no stable interface.

pub mod aten;
mod columns;
mod hazard;
mod table;
mod traits;

pub use columns::*;
pub use hazard::{Derivative, Hazard, Remedy};
pub use table::rows;
pub use traits::Traits;
