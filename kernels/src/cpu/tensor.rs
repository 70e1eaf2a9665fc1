//! Operands whose memory is known to be there.

use std::mem::MaybeUninit;

use crate::{Class, DType, DeviceError, Layout, contract};

/// An address that threads may share. Each kernel gives its tasks separate elements to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pointer(pub *mut u8);

// SAFETY: it is only an address, and every use of it is unsafe in turn.
unsafe impl Send for Pointer {}
// SAFETY: likewise.
unsafe impl Sync for Pointer {}

impl Pointer {
    pub const NULL: Pointer = Pointer(std::ptr::null_mut());

    #[inline(always)]
    pub fn add(self, bytes: usize) -> Pointer {
        Pointer(self.0.wrapping_add(bytes))
    }

    #[inline(always)]
    pub fn cast<T>(self) -> *mut T {
        self.0.cast()
    }
}

/// Elements that may be read and written for `'a`, each aligned to its size. Whoever makes one vouches for that.
///
/// A *counter* is a tensor without memory: each element is its own distance from the first, as an `i64`.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    /// The first element, or null for a counter.
    pub start: Pointer,
    /// To the end of the last element.
    pub span_bytes: usize,
    pub dtype: DType,
    pub shape: &'a [u64],
    pub strides: &'a [u64],
}

impl<'a> Tensor<'a> {
    pub fn counter(shape: &'a [u64], strides: &'a [u64]) -> Tensor<'a> {
        Tensor { start: Pointer::NULL, span_bytes: 0, dtype: DType::I64, shape, strides }
    }

    pub fn is_counter(&self) -> bool {
        self.start == Pointer::NULL
    }

    /// Wraps only on the way to 0.
    pub fn numel(&self) -> usize {
        self.shape.iter().fold(1, |count, &size| count.wrapping_mul(size as usize))
    }

    /// A tensor without dimensions is a line of one element.
    pub fn at_least_1d(self) -> Tensor<'a> {
        if self.shape.is_empty() { Tensor { shape: &[1], strides: &[1], ..self } } else { self }
    }

    /// The size of the last dimension.
    pub fn line_length(&self) -> usize {
        self.shape.last().map_or(1, |&size| size as usize)
    }

    /// How far a pointer moves for a step along a dimension: 0 if there is no step to take.
    #[inline]
    pub fn pitch(&self, dim: usize) -> usize {
        let unit = if self.is_counter() { 1 } else { self.dtype.size_bytes() };
        if self.shape[dim] > 1 { (self.strides[dim] as usize).wrapping_mul(unit) } else { 0 }
    }

    /// For a tensor that has elements.
    pub fn is_row_major(&self) -> bool {
        let mut dims = self.shape.iter().zip(self.strides).rev().filter(|&(&size, _)| size > 1);
        dims.try_fold(1, |covered, (size, &stride)| (stride == covered).then(|| covered * size)).is_some()
    }

    pub fn class(&self) -> Result<Class, DeviceError> {
        contract::class_of(self.dtype)
    }

    #[inline]
    pub fn overlaps(&self, other: &Tensor) -> bool {
        self.start.max(other.start) < self.start.add(self.span_bytes).min(other.start.add(other.span_bytes))
    }
}

/// A row-major tensor for a kernel's own use. It must be written before it is read.
pub struct Temporary {
    start: Pointer,
    layout: Layout,
    _memory: Vec<MaybeUninit<u64>>,
}

impl Temporary {
    pub fn new(dtype: DType, shape: &[u64]) -> Result<Temporary, DeviceError> {
        let layout = Layout::contiguous(dtype, shape);
        let bytes = layout.span().end;
        let mut memory: Vec<MaybeUninit<u64>> = Vec::new();
        let words = usize::try_from(bytes.div_ceil(8)).unwrap_or(usize::MAX);
        memory.try_reserve_exact(words).map_err(|_| DeviceError::OutOfMemory(bytes))?;
        Ok(Temporary { start: Pointer(memory.as_mut_ptr().cast()), layout, _memory: memory })
    }

    pub fn tensor(&self) -> Tensor<'_> {
        let Layout { dtype, shape, strides, .. } = &self.layout;
        Tensor { start: self.start, span_bytes: self.layout.span().end as usize, dtype: *dtype, shape, strides }
    }
}
