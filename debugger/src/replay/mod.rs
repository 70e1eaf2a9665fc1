//! Running a step again from its keyframe, and checking every op against the recording.

mod allocations;
mod arguments;
mod backend;
mod choice;
mod completion;
mod cursor;
mod engine;
mod limit;
mod placing;
mod plan;
mod precision;
mod repeat;
mod request;
mod result;
mod step;
mod storages;
mod tally;
mod tolerance;
mod torch;

pub use backend::{Backend, Noise, Outcome, Ready};
pub use choice::needs_torch;
pub(crate) use completion::measure_after_the_fact;
pub use cursor::{Cursor, Operand};
pub(crate) use cursor::{stored_element, values_in};
pub use engine::EngineBackend;
pub(crate) use limit::check_tensors;
pub use plan::replayable_steps;
pub(crate) use plan::{keyframe_holding, why_running_on_ends};
pub use precision::replay_wider;
pub use repeat::{Judgement, Repeated, Repetition, Verdict, repeat};
pub(crate) use request::Witness;
pub use request::{Request, Target};
pub use result::{Difference, Fidelity, Growth, Precision, Replay, Room};
pub use step::replay;
pub use torch::TorchBackend;
