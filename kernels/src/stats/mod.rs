//! Statistics and digest of a tensor.

use crate::{DType, Layout, Simd, View, Workers};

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

pub(crate) fn measure(bytes: &[u8], layout: &Layout, _: Simd, _: &dyn Workers) -> Stats {
    let layout = Layout { offset: 0, ..layout.clone() };
    let copy = View::new(bytes, &layout).map(|view| view.to_contiguous()).unwrap_or_default();
    let dtype = layout.dtype.component();
    let mut stats = Stats::default();
    let mut finite = Vec::new();
    let mut index = 0u64;
    for bytes in copy.chunks(dtype.size_bytes()) {
        let mut bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        let value = dtype.decode(bits);
        stats.nan += u64::from(value.is_nan());
        stats.pos_inf += u64::from(value == f64::INFINITY);
        stats.neg_inf += u64::from(value == f64::NEG_INFINITY);
        stats.zeros += u64::from(value == 0.0);
        if value.is_finite() {
            finite.push(value);
        } else if value.is_nan() {
            bits = match dtype {
                DType::F16 => 0x7e00,
                DType::BF16 => 0x7fc0,
                DType::F32 => 0x7fc0_0000,
                DType::F64 => 0x7ff8 << 48,
                DType::F8E4M3Fn | DType::F8E5M2 => 0x7f,
                _ => bits,
            };
        }
        for word in 0..bytes.len().div_ceil(4) {
            let low = (index as u32).wrapping_add(1).wrapping_mul(0x9E37_79B1);
            let key = low.wrapping_add(((index >> 32) as u32).wrapping_mul(0x7FEB_352D));
            let mut x = (bits >> (32 * word)) as u32 ^ key;
            x = (x ^ x >> 16).wrapping_mul(0x85EB_CA6B);
            x = (x ^ x >> 13).wrapping_mul(0xC2B2_AE35);
            stats.digest = stats.digest.wrapping_add(u64::from(x ^ x >> 16) * u64::from(key | 0x8000_0001));
            index += 1;
        }
    }
    stats.min = finite.iter().copied().min_by(f64::total_cmp).unwrap_or(0.0);
    stats.max = finite.iter().copied().max_by(f64::total_cmp).unwrap_or(0.0);
    let (peak, count) = (stats.peak(), finite.len() as f64);
    if peak > 0.0 {
        stats.mean = finite.iter().map(|x| x / peak).sum::<f64>() / count * peak;
        stats.rms = (finite.iter().map(|x| (x / peak).powi(2)).sum::<f64>() / count).sqrt() * peak;
    }
    stats
}
