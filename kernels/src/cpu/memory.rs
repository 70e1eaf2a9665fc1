//! Segments of main memory, and the checks that keep kernels inside them.

use memmap2::{MmapMut, MmapRaw};

use super::tensor::{Pointer, Tensor, invalid};
use crate::{Address, DeviceError, Operand, Segment};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;
const STORAGE_ALIGNMENT: u64 = 64;

/// Memory from the system. It starts as zeros, so all of it may be read.
pub struct Pages {
    map: MmapRaw,
    skipped: usize,
    len: usize,
}

impl Pages {
    pub fn new(bytes: u64) -> Result<Pages, DeviceError> {
        let refused = || DeviceError::OutOfMemory(bytes);
        let len = isize::try_from(bytes).map_err(|_| refused())? as usize;
        let alignment = if len >= HUGE_PAGE_BYTES { HUGE_PAGE_BYTES } else { 1 };
        let map = MmapRaw::from(MmapMut::map_anon(len + alignment).map_err(|_| refused())?);
        // Only advice: a system without huge pages is slower, and that is all.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Pages { skipped: map.as_ptr().addr().wrapping_neg() % alignment, map, len })
    }

    pub fn start(&self) -> *mut u8 {
        self.map.as_mut_ptr().wrapping_add(self.skipped)
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

/// The segments, by number. A released segment's number is used again.
#[derive(Default)]
pub struct Memory {
    segments: Vec<Option<Pages>>,
}

impl Memory {
    pub fn allocate(&mut self, bytes: u64) -> Result<Segment, DeviceError> {
        let pages = Pages::new(bytes)?;
        let number = self.segments.iter().position(Option::is_none).unwrap_or_else(|| {
            self.segments.push(None);
            self.segments.len() - 1
        });
        self.segments[number] = Some(pages);
        Ok(Segment(number as u64))
    }

    pub fn release(&mut self, segment: Segment) {
        if let Some(slot) = usize::try_from(segment.0).ok().and_then(|number| self.segments.get_mut(number)) {
            *slot = None;
        }
    }

    /// Where `bytes` bytes from an address are, if its segment has them. No bytes are anywhere.
    #[inline]
    pub fn locate(&self, address: Address, bytes: u64) -> Result<*mut u8, DeviceError> {
        if bytes == 0 {
            return Ok(std::ptr::dangling_mut());
        }
        let Address { segment: Segment(number), offset } = address;
        let Some(Some(pages)) = usize::try_from(number).ok().and_then(|number| self.segments.get(number)) else {
            return Err(invalid(format_args!("there is no segment {number}")));
        };
        if offset.saturating_add(bytes) > pages.len as u64 {
            let len = pages.len;
            return Err(invalid(format_args!("{bytes} bytes at offset {offset} do not fit in a segment of {len}")));
        }
        Ok(pages.start().wrapping_add(offset as usize))
    }

    pub fn bytes(&self, address: Address, bytes: u64) -> Result<&[u8], DeviceError> {
        let start = self.locate(address, bytes)?;
        // SAFETY: the bytes are in a segment, and all that writes to one holds the device mutably.
        Ok(unsafe { std::slice::from_raw_parts(start, bytes as usize) })
    }

    /// Checks an operand's layout, alignment and bounds.
    #[inline]
    pub fn tensor<'a>(&'a self, operand: &'a Operand) -> Result<Tensor<'a>, DeviceError> {
        let Operand { address, layout } = operand;
        let span = layout.checked_span().map_err(|error| invalid(format_args!("{error}")))?;
        if !span.is_empty() && !address.offset.is_multiple_of(STORAGE_ALIGNMENT) {
            return Err(invalid(format_args!("a storage at offset {} is not aligned to 64 bytes", address.offset)));
        }
        let start = Pointer(self.locate(*address, span.end)?).add(span.start as usize);
        let span_bytes = (span.end - span.start) as usize;
        Ok(Tensor { start, span_bytes, dtype: layout.dtype, shape: &layout.shape, strides: &layout.strides })
    }
}
