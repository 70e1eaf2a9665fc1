//! Estimating how far an update moves a parameter, from a small block of it before and after.

use crate::record::measure::Moment;
use crate::record::{Handle, size};
use gradtape_kernels::{DType, Later, Layout, View};
use std::ops::Range;
use xxhash_rust::xxh3::xxh3_64;

const BLOCK_BYTES: u64 = 2048;

/// The first update, every 8th of the early ones, and then every 32nd.
pub fn is_sampled(count: u64) -> bool {
    count == 1 || count.is_multiple_of(if count <= 128 { 8 } else { 32 })
}

pub struct Before {
    storage: Handle,
    range: Range<u64>,
    dtype: DType,
    bytes: Later<Vec<u8>>,
}

pub struct Moved {
    before: Before,
    after: Later<Vec<u8>>,
}

impl Before {
    /// The block lies elsewhere for each `count`.
    pub fn take(storage: Handle, layout: &Layout, count: u64, memory: &mut Moment) -> Option<Before> {
        let span =
            Some(layout.span()).filter(|span| !span.is_empty() && layout.is_dense() && layout.dtype.is_float())?;
        let start = span.start + xxh3_64(&count.to_le_bytes()) % (size(&span) / BLOCK_BYTES).max(1) * BLOCK_BYTES;
        let range = start..span.end.min(start + BLOCK_BYTES);
        Some(Before { storage, bytes: memory.copy_later(storage, range.clone())?, range, dtype: layout.dtype })
    }

    pub fn and_now(self, memory: &mut Moment) -> Option<Moved> {
        Some(Moved { after: memory.copy_later(self.storage, self.range.clone())?, before: self })
    }
}

impl Moved {
    pub fn has_arrived(&self) -> bool {
        self.before.bytes.is_settled() && self.after.is_settled()
    }

    pub fn rms(&self) -> Option<f64> {
        let count = size(&self.before.range) / self.before.dtype.size_bytes() as u64;
        let layout = Layout::contiguous(self.before.dtype, &[count]);
        let (before, after) =
            (View::new(self.before.bytes.get()?, &layout).ok()?, View::new(self.after.get()?, &layout).ok()?);
        let squares: Option<f64> = (0..count).map(|at| Some((after.get(at)? - before.get(at)?).powi(2))).sum();
        Some((squares? / count as f64).sqrt())
    }
}
