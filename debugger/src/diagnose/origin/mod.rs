//! Where a non-finite value began, and why. Everything here is facts, and nothing is words.

pub mod bounds;
pub mod cause;
mod garbage;
pub mod reason;
pub mod rows;
pub mod trend;
pub mod walk;
