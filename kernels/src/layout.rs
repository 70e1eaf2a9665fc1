//! Where a tensor's elements lie in its storage.

use std::fmt;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::DType;

const MAX_RANK: usize = 64;

/// A shape, strides or coordinates.
pub type Dims = SmallVec<[u64; 5]>;

/// A strided view of a storage.
///
/// Layouts may come from untrusted files. No method panics: where [`check`](Self::check) fails, the others saturate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each dimension. A scalar has none.
    pub shape: Dims,
    /// The distance between neighbours along each dimension, in elements.
    pub strides: Dims,
    /// The position of the first element in the storage, in elements.
    pub offset: u64,
}

/// Why a layout is not usable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LayoutError {
    /// Shape and strides differ in length.
    #[error("the shape has {shape} dimensions but there are {strides} strides")]
    RankMismatch {
        /// The length of the shape.
        shape: usize,
        /// The number of strides.
        strides: usize,
    },
    /// There are more than 64 dimensions.
    #[error("the shape has {0} dimensions, and at most {MAX_RANK} are supported")]
    TooManyDimensions(usize),
    /// The element count or the byte span does not fit in an `i64`.
    #[error("the tensor's element count or byte span does not fit in 63 bits")]
    TooLarge,
    /// The layout reaches past the end of the storage.
    #[error("the tensor needs {needed_bytes} bytes of a storage that has {storage_bytes}")]
    OutOfBounds {
        /// Where the layout's span ends.
        needed_bytes: u64,
        /// The size of the storage.
        storage_bytes: u64,
    },
}

impl Layout {
    /// The row-major layout, with the strides that PyTorch gives it.
    pub fn contiguous(dtype: DType, shape: &[u64]) -> Layout {
        let mut strides: Dims = smallvec![1; shape.len()];
        for dim in (1..shape.len()).rev() {
            strides[dim - 1] = strides[dim].saturating_mul(shape[dim].max(1));
        }
        Layout { dtype, shape: Dims::from_slice(shape), strides, offset: 0 }
    }

    /// Checks that the ranks agree and are at most 64, and that the element count and byte span fit in an `i64`.
    #[inline]
    pub fn check(&self) -> Result<(), LayoutError> {
        self.checked_span().map(drop)
    }

    #[inline]
    pub(crate) fn checked_span(&self) -> Result<Range<u64>, LayoutError> {
        if self.shape.len() != self.strides.len() {
            return Err(LayoutError::RankMismatch { shape: self.shape.len(), strides: self.strides.len() });
        }
        if self.shape.len() > MAX_RANK {
            return Err(LayoutError::TooManyDimensions(self.shape.len()));
        }
        let span = self.span();
        if self.numel().max(span.end) > i64::MAX as u64 {
            return Err(LayoutError::TooLarge);
        }
        Ok(span)
    }

    /// The number of elements.
    #[inline]
    pub fn numel(&self) -> u64 {
        self.shape.iter().fold(1, |count, &size| count.saturating_mul(size))
    }

    /// The bytes of the storage from the first element to the end of the last: `0..0` if there are no elements.
    #[inline]
    pub fn span(&self) -> Range<u64> {
        let mut last = self.offset;
        for (size, stride) in self.dims() {
            if size == 0 {
                return 0..0;
            }
            last = last.saturating_add((size - 1).saturating_mul(stride));
        }
        let size_bytes = self.dtype.size_bytes() as u64;
        self.offset.saturating_mul(size_bytes)..last.saturating_add(1).saturating_mul(size_bytes)
    }

    /// Whether the elements cover every byte of the [`span`](Self::span) exactly once, in any dimension order.
    #[inline]
    pub fn is_dense(&self) -> bool {
        let row_major = |covered: u64, (&size, &stride)| (stride == covered).then(|| covered.saturating_mul(size));
        let is_row_major = self.shape.iter().zip(&self.strides).rev().try_fold(1, row_major).is_some();
        is_row_major || self.is_dense_in_any_order()
    }

    fn is_dense_in_any_order(&self) -> bool {
        let mut covered = 1u64;
        self.numel() == 0
            || self.moving_dims().iter().all(|dim| {
                let adjoins = dim.stride == covered;
                covered = covered.saturating_mul(dim.size);
                adjoins
            })
    }

    /// The coordinates of a row-major logical index.
    pub fn unravel(&self, mut flat: u64) -> Dims {
        let mut coordinates = self.shape.clone();
        for slot in coordinates.iter_mut().rev() {
            let size = (*slot).max(1);
            (*slot, flat) = (flat % size, flat / size);
        }
        coordinates
    }

    /// The row-major logical index of some coordinates.
    pub fn ravel(&self, coordinates: &[u64]) -> u64 {
        self.shape.iter().zip(coordinates).fold(0, |flat, (&size, &at)| flat.saturating_mul(size).saturating_add(at))
    }

    /// The number of the storage element at some coordinates, offset included.
    pub fn element_at(&self, coordinates: &[u64]) -> u64 {
        let steps = self.strides.iter().zip(coordinates).map(|(&stride, &at)| stride.saturating_mul(at));
        steps.fold(self.offset, u64::saturating_add)
    }

    /// The inverse of [`element_at`](Self::element_at), or `None` if the view does not hold that element.
    ///
    /// Broadcast dimensions get coordinate 0. Where dimensions overlap or interleave, as `unfold` and `as_strided`
    /// can make them, this is a search, which gives up after a million steps.
    pub fn coordinates_of(&self, element: u64) -> Option<Dims> {
        if self.check().is_err() || self.numel() == 0 {
            return None;
        }
        let mut dims = self.moving_dims();
        dims.retain(|dim| dim.stride != 0);
        let mut coordinates: Dims = smallvec![0; self.shape.len()];
        let mut steps_left = 1 << 20;
        locate(&dims, element.checked_sub(self.offset)?, &mut coordinates, &mut steps_left).then_some(coordinates)
    }

    /// Size and stride of each dimension, outermost first.
    #[inline]
    pub(crate) fn dims(&self) -> impl DoubleEndedIterator<Item = (u64, u64)> + ExactSizeIterator {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The dimensions longer than 1, smallest stride first.
    fn moving_dims(&self) -> SmallVec<[Dim; 5]> {
        let all = self.dims().enumerate().map(|(position, (size, stride))| Dim { position, size, stride });
        let mut dims: SmallVec<[Dim; 5]> = all.filter(|dim| dim.size > 1).collect();
        dims.sort_unstable_by_key(|dim| (dim.stride, dim.position));
        dims
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}{:?}", self.dtype, self.shape.as_slice()))
    }
}

struct Dim {
    position: usize,
    size: u64,
    stride: u64,
}

/// Finds coordinates along `dims` that move `distance` elements. Unless they overlap, each has one candidate.
fn locate(dims: &[Dim], distance: u64, coordinates: &mut [u64], steps_left: &mut u32) -> bool {
    let Some((outer, inner)) = dims.split_last() else { return distance == 0 };
    let inner_reach: u64 = inner.iter().map(|dim| (dim.size - 1) * dim.stride).sum();
    let lowest = distance.saturating_sub(inner_reach).div_ceil(outer.stride);
    let highest = (distance / outer.stride).min(outer.size - 1);
    for at in lowest..=highest {
        if *steps_left == 0 {
            break;
        }
        *steps_left -= 1;
        coordinates[outer.position] = at;
        if locate(inner, distance - at * outer.stride, coordinates, steps_left) {
            return true;
        }
    }
    false
}
