//! Statistics and digest of a tensor.
//!
//! The layout alone decides how the tensor is cut into blocks (`plan`) and in what order their summaries are added
//! (`schedule`), and vectors have the same lanes at every SIMD level (`block`). So sums always round the same way.

mod block;
mod digest;
mod format;
mod numbers;
mod plan;
mod schedule;
mod summary;
mod sums;
mod tally;

pub(crate) use schedule::measure;

/// Changes whenever the same elements would get another [`Stats::digest`].
pub const DIGEST_VERSION: u32 = 1;

/// What one pass over a tensor finds. A complex element counts as two values, its real and imaginary components.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stats {
    /// How many values are NaN.
    pub nan: u64,
    /// How many values are +Inf.
    pub pos_inf: u64,
    /// How many values are -Inf.
    pub neg_inf: u64,
    /// How many values are zero, of either sign.
    pub zeros: u64,
    /// The least finite value, or 0 if there is none.
    pub min: f64,
    /// The greatest finite value, or 0 if there is none.
    pub max: f64,
    /// The mean of the finite values, or 0 if there are none. Its last digits may depend on the strides.
    pub mean: f64,
    /// The root mean square of the finite values, or 0 if there are none. Its last digits may depend on the strides.
    pub rms: f64,
    /// A hash of the values' bits and logical positions. It is blind to strides, shape, dtype and NaN payloads.
    pub digest: u64,
}

impl Stats {
    /// How many values are NaN or infinite.
    #[inline]
    pub fn non_finite(&self) -> u64 {
        self.nan.saturating_add(self.pos_inf).saturating_add(self.neg_inf)
    }

    /// Whether every value is finite.
    #[inline]
    pub fn is_finite(&self) -> bool {
        self.non_finite() == 0
    }

    /// The largest finite magnitude.
    #[inline]
    pub fn peak(&self) -> f64 {
        self.min.abs().max(self.max.abs())
    }
}
