//! Reads one block, a vector at a time.

use fearless_simd::prelude::*;
use fearless_simd::u32x16;

use super::digest::{key, key_distance};
use super::format::{self, Format, Visitor};
use super::plan::{Block, Plan, Position};
use super::summary::Summary;
use super::sums::fits_single;
use super::tally::{Lanes, Tally};
use crate::DType;
use crate::simd::{Kernel, prefetch};

/// One pass over a tensor.
pub struct Pass<'a> {
    pub bytes: &'a [u8],
    pub plan: &'a Plan,
    pub dtype: DType,
    pub simd: crate::Simd,
    /// What `f64` values are multiplied by before they are summed: a power of two.
    pub scale: f64,
}

impl Pass<'_> {
    /// Summarizes a block.
    ///
    /// `careful` is a guess at whether the block needs the careful tally, and is set to the answer, since neighbours
    /// tend to be alike. A wrong guess costs time and changes no result.
    #[inline]
    pub fn summarize(&self, block: &Block, careful: &mut bool) -> Summary {
        let tally = |careful| self.simd.run(Job { pass: self, block, careful });
        let guess = *careful;
        let summary = tally(guess);
        *careful = self.needs_care(&summary);
        if *careful == guess { summary } else { tally(*careful) }
    }

    /// Gives the same answer for a block whichever tally made its summary.
    #[inline]
    fn needs_care(&self, summary: &Summary) -> bool {
        // The quick tally counts no NaN or infinity, but any reaches its sum of squares.
        let finite = summary.non_finite() == 0 && summary.sum_of_squares.is_finite();
        let fits = if self.dtype.size_bytes() == 8 { self.scale == 1.0 } else { fits_single(summary.peak()) };
        !(finite && fits)
    }
}

#[derive(Clone, Copy)]
struct Job<'a> {
    pass: &'a Pass<'a>,
    block: &'a Block,
    careful: bool,
}

impl Kernel for Job<'_> {
    type Output = Summary;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> Summary {
        format::visit(self.pass.dtype, (simd, self))
    }
}

impl<S: Simd> Visitor<S> for (S, Job<'_>) {
    type Output = Summary;

    #[inline(always)]
    fn visit<F: Format<S>>(self) -> Summary {
        let (simd, Job { pass, block, careful }) = self;
        if const { F::DTYPE.is_float() } && careful {
            read_block::<S, F, true>(simd, pass, block)
        } else {
            read_block::<S, F, false>(simd, pass, block)
        }
    }
}

#[inline(always)]
fn read_block<S: Simd, F: Format<S>, const CAREFUL: bool>(simd: S, pass: &Pass, block: &Block) -> Summary {
    simd.vectorize(
        #[inline(always)]
        move || {
            let mut reader = Reader::<S, F, CAREFUL>::new(simd, pass);
            let mut row = block.rows.start;
            while row < block.rows.end {
                let (start, evenly_spaced) = pass.plan.locate(row);
                let mut start = start.advanced(reader.stride, block.columns.start);
                let rows = evenly_spaced.size.min(block.rows.end - row);
                for _ in 0..rows {
                    reader.read_row(start, block.columns.end - block.columns.start);
                    start = start.advanced(evenly_spaced.stride, 1);
                }
                row += rows;
            }
            reader.tally.summary()
        },
    )
}

struct Reader<'a, S: Simd, F: Format<S>, const CAREFUL: bool> {
    simd: S,
    bytes: &'a [u8],
    /// From one value of a row to the next.
    stride: Position,
    /// The keys of a vector's words, less that of the first.
    key_offsets: u32x16<S>,
    tally: Tally<S, F, CAREFUL>,
}

impl<'a, S: Simd, F: Format<S>, const CAREFUL: bool> Reader<'a, S, F, CAREFUL> {
    const LANES: usize = F::Stored::LEN;
    const VALUE_BYTES: usize = F::DTYPE.size_bytes();
    const VECTOR_BYTES: usize = Self::LANES * Self::VALUE_BYTES;

    #[inline(always)]
    fn new(simd: S, pass: &Pass<'a>) -> Self {
        let stride = pass.plan.row.stride;
        let words_per_value = 16 / Self::LANES;
        let values = u32x16::from_fn(simd, |word| (word / words_per_value) as u32);
        let halves = u32x16::from_fn(simd, |word| key_distance((word % words_per_value) as u64));
        let key_offsets = values * key_distance(stride.index) + halves;
        Reader { simd, bytes: pass.bytes, stride, key_offsets, tally: Tally::new(simd, pass.scale) }
    }

    /// Reads a row in runs whose keys are evenly spaced. Below 2^32 words, that is one run.
    #[inline(always)]
    fn read_row(&mut self, mut start: Position, mut count: u64) {
        while count > 0 {
            let room = u64::from(u32::MAX - start.index as u32);
            let fits = (count - 1).wrapping_mul(self.stride.index) <= room;
            let run = if fits { count } else { room / self.stride.index + 1 };
            self.read_run(start, run as usize);
            start = start.advanced(self.stride, run);
            count -= run;
        }
    }

    #[inline(always)]
    fn read_run(&mut self, start: Position, count: usize) {
        let mut keys = self.key_offsets + key(start.index);
        let key_step = key_distance(self.stride.index).wrapping_mul(Self::LANES as u32);
        let row = &self.bytes[start.byte..];
        let (vectors, left_over) = (count / Self::LANES, count % Self::LANES);
        let vector_stride = self.stride.byte.wrapping_mul(Self::LANES);
        let contiguous = self.stride.byte == Self::VALUE_BYTES;
        if contiguous {
            for vector in row[..vectors * Self::VECTOR_BYTES].chunks_exact(Self::VECTOR_BYTES) {
                // The next page. The loop is too long for the processor to look that far ahead by itself.
                prefetch(vector.as_ptr().wrapping_add(4096));
                self.tally.add(self.load(vector), keys, None);
                keys += key_step;
            }
        } else if self.stride.byte == 0 {
            let repeated = self.gather(row, 1);
            for _ in 0..vectors {
                self.tally.add(repeated, keys, None);
                keys += key_step;
            }
        } else {
            for vector in 0..vectors {
                self.tally.add(self.gather(&row[vector * vector_stride..], Self::LANES), keys, None);
                keys += key_step;
            }
        }
        if left_over > 0 {
            let rest = &row[vectors * vector_stride..];
            let only = Some(Lanes::<S, F>::from_bitmask(self.simd, (1 << left_over) - 1));
            match rest.get(..Self::VECTOR_BYTES) {
                Some(vector) if contiguous => self.tally.add(self.load(vector), keys, only),
                _ => self.tally.add(self.gather(rest, left_over), keys, only),
            }
        }
    }

    #[inline(always)]
    fn load(&self, vector: &[u8]) -> F::Stored {
        F::Stored::from_bytes(SimdBase::from_slice(self.simd, vector))
    }

    /// Loads the first `lanes` values of a row one by one, and repeats the last in the other lanes.
    #[inline(always)]
    fn gather(&self, row: &[u8], lanes: usize) -> F::Stored {
        let (stride, last) = (self.stride.byte, lanes - 1);
        let end = last.saturating_mul(stride).saturating_add(size_of::<<F::Stored as SimdBase<S>>::Element>());
        let row = row[..end].as_ptr();
        F::Stored::from_fn(
            self.simd,
            #[inline(always)]
            // SAFETY: the slicing above checked the last value's bytes, and any bits are a valid integer.
            |lane| unsafe {
                row.add(lane.min(last) * stride).cast::<<F::Stored as SimdBase<S>>::Element>().read_unaligned()
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;

    /// A whole tensor of this size would take too long, so compare a block with its values taken one at a time.
    #[test]
    fn keys_are_right_where_a_row_crosses_2_to_the_32() {
        assert_eq!(key(5 << 32 | 2), 0x9E37_79B1u32.wrapping_mul(3).wrapping_add(0x7FEB_352Du32.wrapping_mul(5)));
        let bytes: Vec<u8> = (0..800).map(|at| at as u8).collect();
        for dtype in [DType::U8, DType::I32, DType::I64] {
            let layout = Layout { dtype, shape: [100, 200_000_001][..].into(), strides: [1, 0][..].into(), offset: 0 };
            let plan = Plan::new(&layout);
            for simd in crate::Simd::available() {
                let pass = Pass { bytes: &bytes, plan: &plan, dtype, simd, scale: 1.0 };
                let digest = |columns| pass.summarize(&Block { rows: 7..9, columns }, &mut false).digest;
                assert_eq!(digest(0..100), (0..100).map(|at| digest(at..at + 1)).fold(0, u64::wrapping_add));
            }
        }
    }
}
