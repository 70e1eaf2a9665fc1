//! Where a non-finite value began, and why. Everything here is facts, and nothing is words.

pub mod ancestry;
pub mod bounds;
pub mod cause;
mod garbage;
pub mod loaded;
pub mod outlier;
pub mod reason;
pub mod rows;
mod stand_in;
pub mod trend;
pub mod walk;
