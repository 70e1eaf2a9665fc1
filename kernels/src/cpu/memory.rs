//! Segments of main memory, and the checks that keep kernels inside them.

use memmap2::{MmapMut, MmapRaw};

use super::tensor::{Pointer, Tensor};
use crate::{Address, DeviceError, Operand, Segment, contract};

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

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

    #[inline]
    fn pages(&self, address: Address) -> Option<&Pages> {
        self.segments.get(usize::try_from(address.segment.0).ok()?)?.as_ref()
    }

    /// For an address that has been checked, or that has no bytes.
    #[inline]
    fn start_of(pages: Option<&Pages>, address: Address, bytes: u64) -> *mut u8 {
        let pages = pages.filter(|_| bytes > 0);
        pages.map_or(std::ptr::dangling_mut(), |pages| pages.start().wrapping_add(address.offset as usize))
    }

    /// Where `bytes` bytes from an address are, if its segment has them.
    pub fn locate(&self, address: Address, bytes: u64) -> Result<*mut u8, DeviceError> {
        let pages = self.pages(address);
        contract::bytes(address, bytes, pages.map(|pages| pages.len as u64))?;
        Ok(Memory::start_of(pages, address, bytes))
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
        let pages = self.pages(*address);
        let span = contract::operand(operand, pages.map(|pages| pages.len as u64))?;
        let start = Pointer(Memory::start_of(pages, *address, span.end)).add(span.start as usize);
        let span_bytes = (span.end - span.start) as usize;
        Ok(Tensor { start, span_bytes, dtype: layout.dtype, shape: &layout.shape, strides: &layout.strides })
    }
}
