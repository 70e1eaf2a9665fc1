//! Math functions that give the same bits everywhere. `docs/internals/kernels.md` lists their errors.
//!
//! They use only IEEE arithmetic in their own precision, and integers. Both sides of a choice are computed before it
//! is made, so that a loop over a function vectorises.

mod constants;
mod exponential;
mod logarithm;
mod power;
mod real;
mod remainder;
mod table;
mod trigonometry;

pub use constants::Table;
pub use exponential::{erf, exp, expm1, tanh};
pub use logarithm::{log, log1p};
pub use power::{integer_pow, pow};
pub use real::{Real, max, min, select};
pub use remainder::fmod;
pub use table::{F32, F64, TWO_OVER_PI};
pub use trigonometry::{atan2, is_huge_angle, sine_of_huge, sine_of_moderate};
