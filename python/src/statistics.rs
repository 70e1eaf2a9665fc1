use gradtape_kernels::Stats;

/// Statistics as they cross to and from Python: NaN, Inf, -Inf and zero counts, min, max, mean, RMS and digest.
pub type StatsTuple = (u64, u64, u64, u64, f64, f64, f64, f64, u64);

pub fn from_tuple((nan, pos_inf, neg_inf, zeros, min, max, mean, rms, digest): StatsTuple) -> Stats {
    Stats { nan, pos_inf, neg_inf, zeros, min, max, mean, rms, digest }
}
