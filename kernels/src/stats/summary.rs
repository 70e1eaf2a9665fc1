//! What is known about a part of a tensor, in a form that adds up.

use super::Stats;

#[derive(Clone, Copy, Debug)]
pub struct Summary {
    pub nan: u64,
    pub pos_inf: u64,
    pub neg_inf: u64,
    pub zeros: u64,
    pub min: f64,
    pub max: f64,
    /// Of the finite values, each multiplied by the pass's scale.
    pub sum: f64,
    pub sum_of_squares: f64,
    pub digest: u64,
}

impl Summary {
    pub const EMPTY: Summary = Summary {
        nan: 0,
        pos_inf: 0,
        neg_inf: 0,
        zeros: 0,
        min: f64::INFINITY,
        max: f64::NEG_INFINITY,
        sum: 0.0,
        sum_of_squares: 0.0,
        digest: 0,
    };

    #[inline]
    pub fn non_finite(&self) -> u64 {
        self.nan + self.pos_inf + self.neg_inf
    }

    /// The largest finite magnitude, or -Inf if there is none.
    #[inline]
    pub fn peak(&self) -> f64 {
        self.max.max(-self.min)
    }

    #[inline]
    pub fn merge(self, other: Summary) -> Summary {
        Summary {
            nan: self.nan + other.nan,
            pos_inf: self.pos_inf + other.pos_inf,
            neg_inf: self.neg_inf + other.neg_inf,
            zeros: self.zeros + other.zeros,
            min: self.min.min(other.min),
            max: self.max.max(other.max),
            sum: self.sum + other.sum,
            sum_of_squares: self.sum_of_squares + other.sum_of_squares,
            digest: self.digest.wrapping_add(other.digest),
        }
    }

    /// The statistics of a tensor of `count` values, whose sums were taken at `scale`.
    #[inline]
    pub fn finish(self, count: u64, scale: f64) -> Stats {
        let Summary { nan, pos_inf, neg_inf, zeros, digest, .. } = self;
        let mut stats = Stats { nan, pos_inf, neg_inf, zeros, digest, ..Stats::default() };
        let finite = (count - self.non_finite()) as f64;
        let unscale = scale.recip();
        if finite > 0.0 {
            // Which zero wins a comparison depends on the order of the values. Adding 0 turns -0 into +0.
            (stats.min, stats.max) = (self.min + 0.0, self.max + 0.0);
            // Rounding must not carry a result past the values themselves, least of all to infinity.
            stats.mean = (self.sum / finite * unscale).max(stats.min).min(stats.max) + 0.0;
            stats.rms = ((self.sum_of_squares / finite).sqrt() * unscale).max(stats.mean.abs()).min(stats.peak());
        }
        stats
    }
}
