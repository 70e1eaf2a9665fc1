//! What the kernel that measures sends back, and how that is read.

use crate::inspect::{INSPECTION_WORDS, Inputs};
use gradtape_kernels::{Class, DType, Measurement, Stats};

/// The fields that `measure.c` lists.
const TALLY_WORDS: usize = 16;
/// A tally, an inspection and a seal.
pub const REPORT_WORDS: usize = TALLY_WORDS + INSPECTION_WORDS + 1;
pub const REPORT_BYTES: usize = 8 * REPORT_WORDS;
pub const MOST_GROUPS: u64 = 2048;
/// A report, and after it a tally for each group of the first launch.
pub const RESULT_BYTES: u64 = REPORT_BYTES as u64 + MOST_GROUPS * 8 * TALLY_WORDS as u64;
const SIGN: u64 = 1 << 63;

/// Values beyond 2 to the power of ± `ordinary_exponent` are summed apart, scaled by 2 to the ∓ `scale_exponent`.
pub struct Bins {
    pub ordinary_exponent: i64,
    pub scale_exponent: i64,
}

impl Bins {
    pub fn of(has_f64: bool) -> Bins {
        if has_f64 {
            Bins { ordinary_exponent: 400, scale_exponent: 600 }
        } else {
            Bins { ordinary_exponent: 40, scale_exponent: 88 }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Request {
    pub ticket: u64,
    pub dtype: DType,
    pub values: u64,
    pub has_f64: bool,
    /// `None` for a complex tensor, whose positions would be those of its parts.
    pub inputs: Option<Inputs>,
}

/// Far from that of any other ticket, and from 0.
pub fn seal(ticket: u64) -> u64 {
    ticket.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn class_of(dtype: DType) -> Class {
    match dtype {
        DType::F64 => Class::F64,
        _ if dtype.is_float() => Class::F32,
        _ => Class::I64,
    }
}

/// Undoes the kernel's ordering of values as integers.
fn value_of(key: u64, dtype: DType) -> f64 {
    let (size, sign) = (key.abs_diff(SIGN), if key < SIGN { -1.0 } else { 1.0 });
    match class_of(dtype) {
        Class::F64 => sign * f64::from_bits(size),
        Class::F32 => sign * f64::from(f32::from_bits(size as u32)),
        _ if matches!(dtype, DType::U16 | DType::U32 | DType::U64) => key as f64,
        _ => (key ^ SIGN) as i64 as f64,
    }
}

fn statistics(tally: &[u64; TALLY_WORDS], request: &Request) -> Stats {
    let has_f64 = request.has_f64;
    let [nan, pos_inf, neg_inf, zeros, digest, greatest, least, _, _, _, sums @ ..] = *tally;
    let mut stats = Stats { nan, pos_inf, neg_inf, zeros, digest, ..Stats::default() };
    let finite = request.values.saturating_sub(stats.non_finite()) as f64;
    if finite > 0.0 {
        (stats.min, stats.max) = (value_of(least, request.dtype), value_of(greatest, request.dtype));
        let sums = sums.map(|bits| if has_f64 { f64::from_bits(bits) } else { f32::from_bits(bits as u32).into() });
        let scale = f64::from_bits(((1023 + Bins::of(has_f64).scale_exponent) as u64) << 52);
        let bins = || [scale.recip(), 1.0, scale].into_iter().enumerate();
        let mean: f64 = bins().map(|(bin, unit)| sums[bin] / finite * unit).sum();
        let rms = bins().map(|(bin, unit)| (sums[3 + bin] / finite).sqrt() * unit).fold(0.0, f64::hypot);
        // Rounding must not carry a result past the values themselves.
        stats.mean = mean.max(stats.min).min(stats.max) + 0.0;
        stats.rms = rms.max(stats.mean.abs()).min(stats.peak());
    }
    stats
}

impl Request {
    /// `None` unless these words are the whole of this request's own report.
    pub fn read(&self, report: &[u64; REPORT_WORDS]) -> Option<Measurement> {
        let [written @ .., found] = report;
        let (tally, inspection) = written.split_first_chunk()?;
        let inspection = if tally[..3] == [0; 3] { &[] } else { inspection };
        let sum = tally.iter().chain(inspection).fold(seal(self.ticket), |sum, word| sum.wrapping_add(*word));
        let inspection = self.inputs.filter(|_| !inspection.is_empty()).map(|inputs| Box::new(inputs.read(inspection)));
        (sum == *found).then(|| Measurement { stats: statistics(tally, self), inspection })
    }
}
