//! A layout together with the bytes that it describes.

use std::ops::ControlFlow;

use smallvec::smallvec;

use crate::float_mode::with_ieee_mode;
use crate::{Dims, Layout, LayoutError, Simd, Stats, Workers, stats};

/// A tensor in host memory, checked to lie inside its storage. The bytes need no alignment.
///
/// Broadcasting lets a small storage hold up to 2^63 elements, and most methods visit each. Limit
/// [`Layout::numel`] first if the layout comes from a stranger.
#[derive(Clone, Copy)]
pub struct View<'a> {
    /// The layout's span, so the first element is at byte 0.
    bytes: &'a [u8],
    layout: &'a Layout,
}

impl<'a> View<'a> {
    /// Checks `layout`, and that it stays inside `storage`.
    #[inline]
    pub fn new(storage: &'a [u8], layout: &'a Layout) -> Result<View<'a>, LayoutError> {
        let span = layout.checked_span()?;
        let storage_bytes = storage.len() as u64;
        if span.end > storage_bytes {
            return Err(LayoutError::OutOfBounds { needed_bytes: span.end, storage_bytes });
        }
        Ok(View { bytes: &storage[span.start as usize..span.end as usize], layout })
    }

    /// Statistics and digest, in one pass.
    #[inline]
    pub fn stats(&self, workers: &dyn Workers) -> Stats {
        self.stats_with(Simd::Avx512, workers)
    }

    /// [`stats`](Self::stats) at a given level, or at the best one below it that the processor has.
    #[inline]
    pub fn stats_with(&self, simd: Simd, workers: &dyn Workers) -> Stats {
        stats::measure(self.bytes, self.layout, simd, workers)
    }

    /// The value at a row-major logical index, or `None` past the end.
    ///
    /// A complex element gives its first non-finite component if it has one, else its real part.
    pub fn get(&self, flat: u64) -> Option<f64> {
        let layout = self.layout;
        let element = (flat < layout.numel()).then(|| layout.element_at(&layout.unravel(flat)) - layout.offset)?;
        Some(with_ieee_mode(|| self.value(element)))
    }

    /// The first `limit` logical indices whose value, as [`get`](Self::get) gives it, is `wanted`.
    pub fn find(&self, limit: usize, wanted: impl Fn(f64) -> bool) -> Vec<u64> {
        let mut found = Vec::new();
        let mut flat = 0;
        let search_row = |first, size: u64, stride: u64| {
            for at in 0..size {
                if found.len() == limit {
                    return ControlFlow::Break(());
                }
                if wanted(self.value(first + at * stride)) {
                    found.push(flat + at);
                }
            }
            flat += size;
            ControlFlow::Continue(())
        };
        let _ = with_ieee_mode(|| self.for_each_row(search_row));
        found
    }

    /// The elements' bytes in row-major order, or no bytes if that much memory can't be had.
    pub fn to_contiguous(&self) -> Vec<u8> {
        let mut copy = Vec::new();
        let size_bytes = self.layout.numel().saturating_mul(self.layout.dtype.size_bytes() as u64);
        if usize::try_from(size_bytes).is_ok_and(|size_bytes| copy.try_reserve_exact(size_bytes).is_ok()) {
            let _ = self.for_each_row(|first, size, stride| {
                match stride {
                    1 => copy.extend_from_slice(self.elements(first, size)),
                    _ => (0..size).for_each(|at| copy.extend_from_slice(self.elements(first + at * stride, 1))),
                }
                ControlFlow::Continue(())
            });
        }
        copy
    }

    #[inline]
    fn elements(&self, first: u64, count: u64) -> &'a [u8] {
        let size_bytes = self.layout.dtype.size_bytes();
        &self.bytes[first as usize * size_bytes..][..count as usize * size_bytes]
    }

    fn value(&self, element: u64) -> f64 {
        let component = self.layout.dtype.component();
        let decode = |bytes: &[u8]| component.decode(bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)));
        let bytes = self.elements(element, 1);
        let non_finite = bytes.chunks(component.size_bytes()).map(decode).find(|value| !value.is_finite());
        non_finite.unwrap_or_else(|| decode(&bytes[..component.size_bytes()]))
    }

    /// Visits the runs along the last dimension in logical order, as first element, size and stride.
    fn for_each_row(&self, mut visit: impl FnMut(u64, u64, u64) -> ControlFlow<()>) -> ControlFlow<()> {
        if self.layout.numel() == 0 {
            return ControlFlow::Continue(());
        }
        let mut outer: Vec<(u64, u64)> = self.layout.dims().filter(|&(size, _)| size > 1).collect();
        let (row_size, row_stride) = outer.pop().unwrap_or((1, 1));
        let mut coordinates: Dims = smallvec![0; outer.len()];
        let mut first = 0;
        'rows: loop {
            visit(first, row_size, row_stride)?;
            for (at, &(size, stride)) in coordinates.iter_mut().zip(&outer).rev() {
                if *at + 1 < size {
                    *at += 1;
                    first += stride;
                    continue 'rows;
                }
                first -= *at * stride;
                *at = 0;
            }
            return ControlFlow::Continue(());
        }
    }
}
