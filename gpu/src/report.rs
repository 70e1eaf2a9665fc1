//! What the kernel that measures sends back, and how that is read.

use gradtape_kernels::{
    Class, DType, InspectedInput, Inspection, MOST_INSPECTED_INPUTS, MOST_POSITIONS, Measurement, Stats,
};

/// The fields that `tally.c` lists.
const TALLY_WORDS: usize = 15;
const INSPECTION_WORDS: usize = 3 * (MOST_POSITIONS + 2 * MOST_INSPECTED_INPUTS);
/// A checksum, a tally, and an inspection if the tally is not finite.
pub const REPORT_WORDS: usize = 1 + TALLY_WORDS + INSPECTION_WORDS;
pub const REPORT_BYTES: usize = 8 * REPORT_WORDS;
/// A checksum begins as its ticket times this, which is far from that of any other ticket, and from 0.
pub const TICKET_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
const SIGN: u64 = 1 << 63;
const UNKNOWN: u64 = u64::MAX;

/// Values beyond 2 to the power of ± `ordinary_exponent` are summed apart, scaled by 2 to the ∓ `scale_exponent`. A run
/// is summed in f32 if its squares are within 2 to the ± `squares_exponent`.
pub struct Bins {
    pub ordinary_exponent: i64,
    pub scale_exponent: i64,
    pub squares_exponent: i64,
}

impl Bins {
    pub fn of(has_f64: bool) -> Bins {
        if has_f64 {
            Bins { ordinary_exponent: 400, scale_exponent: 600, squares_exponent: 120 }
        } else {
            Bins { ordinary_exponent: 40, scale_exponent: 88, squares_exponent: 80 }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Input {
    /// Its place among those that the kernel was given.
    pub number: u8,
    pub class: Class,
    pub broadcasts: bool,
}

/// `None` for one that the kernel cannot read.
pub type Inputs = [Option<Input>; MOST_INSPECTED_INPUTS];

#[derive(Clone, Copy)]
pub struct Request {
    pub dtype: DType,
    pub values: u64,
    /// `None` for a complex tensor, whose positions would be those of its parts.
    pub inputs: Option<Inputs>,
}

pub struct Report {
    tally: [u64; TALLY_WORDS],
    inspection: Option<Box<[u64; INSPECTION_WORDS]>>,
}

impl Report {
    /// `None` unless the words are the whole of this ticket's own report. The device may be halfway through it.
    pub fn read(ticket: u64, word: impl Fn(usize) -> u64) -> Option<Report> {
        let tally: [u64; TALLY_WORDS] = std::array::from_fn(|at| word(1 + at));
        let inspection: Option<[u64; INSPECTION_WORDS]> =
            (tally[..3] != [0; 3]).then(|| std::array::from_fn(|at| word(1 + TALLY_WORDS + at)));
        let written = tally.iter().chain(inspection.iter().flatten());
        let sum = written.fold(ticket.wrapping_mul(TICKET_FACTOR), |sum, word| sum.wrapping_add(*word));
        (sum == word(0)).then(|| Report { tally, inspection: inspection.map(Box::new) })
    }
}

/// A GPU sums in another order than the CPU, so its mean and root mean square may be off by `slack`.
pub fn agree(ours: Stats, truth: Stats, slack: f64) -> bool {
    let is_near = |a: f64, b: f64| (a - b).abs() <= slack;
    Stats { mean: truth.mean, rms: truth.rms, ..ours } == truth
        && is_near(ours.mean, truth.mean)
        && is_near(ours.rms, truth.rms)
}

/// Undoes the kernel's ordering of values as integers.
fn value_of(key: u64, dtype: DType) -> f64 {
    let (size, sign) = (key.abs_diff(SIGN), if key < SIGN { -1.0 } else { 1.0 });
    match dtype {
        DType::F64 => sign * f64::from_bits(size),
        DType::U64 => key as f64,
        _ if dtype.is_float() => sign * f64::from(f32::from_bits(size as u32)),
        _ => (key ^ SIGN) as i64 as f64,
    }
}

fn inspection(words: &[u64; INSPECTION_WORDS], inputs: Inputs) -> Inspection {
    let (positions, rest) = words.split_at(3 * MOST_POSITIONS);
    let (samples, counts) = rest.as_chunks::<3>().0.split_at(MOST_INSPECTED_INPUTS);
    let known = |kind: usize| positions[kind * MOST_POSITIONS..][..MOST_POSITIONS].iter().filter(|&&it| it != UNKNOWN);
    let positions: [Vec<u64>; 3] = std::array::from_fn(|kind| known(kind).copied().collect());
    let read = |Input { number, class, broadcasts }| {
        let value = |bits: u64| match class {
            Class::F32 => f32::from_bits(bits as u32).into(),
            Class::F64 => f64::from_bits(bits),
            Class::I64 | Class::Bool => bits as i64 as f64,
        };
        let (samples, counts) = (samples[usize::from(number)], counts[usize::from(number)]);
        let sample = |kind: usize| (broadcasts && !positions[kind].is_empty()).then(|| value(samples[kind]));
        InspectedInput { samples: std::array::from_fn(sample), counts: Some(counts).filter(|it| it[0] != UNKNOWN) }
    };
    Inspection { inputs: inputs.iter().map(|input| input.map(read).unwrap_or_default()).collect(), positions }
}

impl Request {
    fn statistics(&self, tally: &[u64; TALLY_WORDS], has_f64: bool) -> Stats {
        let [nan, pos_inf, neg_inf, zeros, digest, greatest, least, _, _, _, sums @ ..] = *tally;
        let mut stats = Stats { nan, pos_inf, neg_inf, zeros, digest, ..Stats::default() };
        let finite = self.values.saturating_sub(stats.non_finite()) as f64;
        if finite > 0.0 {
            (stats.min, stats.max) = (value_of(least, self.dtype), value_of(greatest, self.dtype));
            let wide = |bits| if has_f64 { f64::from_bits(bits) } else { f32::from_bits(bits as u32).into() };
            let [sum, huge_sum, tiny_squares, squares, huge_squares] = sums.map(|bits| wide(bits) / finite);
            let scale = f64::from_bits(((1023 + Bins::of(has_f64).scale_exponent) as u64) << 52);
            let rms = match tiny_squares + huge_squares {
                0.0 => squares.sqrt(),
                _ => squares.sqrt().hypot(tiny_squares.sqrt() / scale).hypot(huge_squares.sqrt() * scale),
            };
            // Rounding must not carry a result past the values themselves.
            stats.mean = (sum + huge_sum * scale).max(stats.min).min(stats.max) + 0.0;
            stats.rms = rms.max(stats.mean.abs()).min(stats.peak());
        }
        stats
    }

    pub fn answer(&self, report: &Report, has_f64: bool) -> Measurement {
        let inspected = report.inspection.as_deref().zip(self.inputs);
        let inspection = inspected.map(|(words, inputs)| Box::new(inspection(words, inputs)));
        Measurement { stats: self.statistics(&report.tally, has_f64), inspection }
    }
}
