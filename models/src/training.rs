//! What every model provides.

use gradtape_engine::nn::Module;
use gradtape_engine::{Device, Result};

/// A model with its data and its optimizer.
pub trait Training {
    fn module(&self) -> &Module;

    /// Trains on the batch of this number, and gives its loss.
    fn step(&mut self, number: u64) -> Result<f64>;

    /// What sets this batch apart from the others, if anything does.
    fn describe_batch(&self, _number: u64) -> Option<String> {
        None
    }

    /// A line that shows what it has learned.
    fn show(&self) -> Result<String>;
}

/// The flags of one model.
pub trait Recipe {
    /// Enough steps to learn something in seconds.
    fn usual_steps(&self) -> u64;

    fn start(&self, device: &Device) -> Result<Box<dyn Training>>;
}
