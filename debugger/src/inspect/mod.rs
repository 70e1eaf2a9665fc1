//! All about one op: its arguments and neighbours, its results in other steps, and the values of its tensors.

mod detail;
mod history;
mod opened;
mod values;

pub use detail::{Detail, Operand, SourceLine, listed, operand_name};
pub(crate) use history::counterpart;
pub use history::{Sample, history};
pub use opened::Opened;
pub use values::{Cell, Histogram, Plane, Replayer, Values, way_to};
