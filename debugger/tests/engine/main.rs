//! Small programs on the engine: recorded, diagnosed and replayed.

mod endings;
mod failures;
mod forged;
mod learning;
mod memory;
mod mistakes;
mod programs;
mod ranks;
mod running_on;
mod tape;
