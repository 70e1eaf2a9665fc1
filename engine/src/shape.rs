//! Arithmetic on shapes and layouts. Sizes are `i64` in the API, as in ATen, and `u64` in a layout.

use crate::Result;
use crate::error::{ensure, error};
use gradtape_kernels::{Dims, Layout};
use smallvec::{SmallVec, smallvec};

pub type Shape = SmallVec<[i64; 6]>;

pub fn signed(sizes: &[u64]) -> &[i64] {
    bytemuck::cast_slice(sizes)
}

pub fn sizes(shape: &[i64]) -> Result<&[u64]> {
    ensure!(shape.iter().all(|&size| size >= 0), "{shape:?} has a negative size");
    Ok(bytemuck::cast_slice(shape))
}

/// Also bounds the product of the sizes of an empty tensor, so that no arithmetic on a shape overflows.
pub fn checked(layout: Layout) -> Result<Layout> {
    layout.check().map_err(|cause| error!("{layout}: {cause}"))?;
    let product = layout.shape.iter().try_fold(1u64, |product, &size| product.checked_mul(size.max(1)));
    ensure!(product.is_some_and(|product| product < 1 << 60), "{layout} is too large");
    Ok(layout)
}

/// A scalar accepts 0 and -1, as in PyTorch.
#[track_caller]
pub fn wrap_dim(dim: i64, rank: usize) -> Result<usize> {
    let count = rank.max(1) as i64;
    ensure!((-count..count).contains(&dim), Index: "dimension {dim} is out of range for {rank} dimensions");
    Ok(dim.rem_euclid(count) as usize)
}

/// For each dimension, whether it is listed.
pub fn dim_mask(dims: &[i64], rank: usize) -> Result<SmallVec<[bool; 8]>> {
    let mut listed: SmallVec<[bool; 8]> = smallvec![false; rank.max(1)];
    for &dim in dims {
        ensure!(!std::mem::replace(&mut listed[wrap_dim(dim, rank)?], true), "dimension {dim} is listed twice");
    }
    listed.truncate(rank);
    Ok(listed)
}

/// The dimensions that a mask marks.
pub fn marked_dims(mask: &[bool]) -> Shape {
    (0..).zip(mask).filter(|(_, is_marked)| **is_marked).map(|(dim, _)| dim).collect()
}

/// The product of their sizes.
pub fn marked_count(shape: &[i64], mask: &[bool]) -> i64 {
    shape.iter().zip(mask).filter(|(_, is_marked)| **is_marked).map(|(size, _)| size).product()
}

/// `shape` with a size of 1 for each of them.
pub fn collapsed(shape: &[i64], mask: &[bool]) -> Shape {
    shape.iter().zip(mask).map(|(&size, &is_marked)| if is_marked { 1 } else { size }).collect()
}

pub fn is_contiguous(layout: &Layout) -> bool {
    let mut expected = 1;
    layout.numel() == 0
        || layout.shape.iter().zip(&layout.strides).rev().all(|(&size, &stride)| {
            let fits = size == 1 || stride == expected;
            expected *= size;
            fits
        })
}

pub fn broadcast<'a>(shapes: impl IntoIterator<Item = &'a [i64]>) -> Result<Shape> {
    let mut common = Shape::new();
    for shape in shapes {
        let fits = |(&a, &b): (&i64, &i64)| a == b || a == 1 || b == 1;
        ensure!(common.iter().rev().zip(shape.iter().rev()).all(fits), "{common:?} and {shape:?} do not broadcast");
        common.insert_many(0, std::iter::repeat_n(1, shape.len().saturating_sub(common.len())));
        for (size, &other) in common.iter_mut().rev().zip(shape.iter().rev()).filter(|(size, _)| **size == 1) {
            *size = other;
        }
    }
    Ok(common)
}

pub fn expanded(layout: &Layout, shape: &[i64]) -> Result<Layout> {
    if signed(&layout.shape) == shape {
        return Ok(layout.clone());
    }
    let misfit = || error!("{:?} does not broadcast to {shape:?}", layout.shape);
    let added = shape.len().checked_sub(layout.shape.len()).ok_or_else(misfit)?;
    let (shape, mut strides): (Dims, Dims) = (sizes(shape)?.into(), smallvec![0; shape.len()]);
    for (dim, (&size, &stride)) in layout.shape.iter().zip(&layout.strides).enumerate() {
        if size == shape[added + dim] {
            strides[added + dim] = stride;
        } else if size != 1 {
            return Err(misfit());
        }
    }
    checked(Layout { shape, strides, ..*layout })
}

pub fn permuted(layout: &Layout, order: impl Iterator<Item = usize>) -> Layout {
    let (shape, strides) = order.map(|dim| (layout.shape[dim], layout.strides[dim])).unzip();
    Layout { shape, strides, ..*layout }
}

/// Fills in a size of -1.
#[track_caller]
pub fn inferred(shape: &[i64], numel: i64) -> Result<Shape> {
    let mut full = Shape::from_slice(shape);
    let product =
        |sizes: &[i64]| sizes.iter().filter(|&&size| size != -1).try_fold(1i64, |all, &size| all.checked_mul(size));
    if let (Some(open), Some(known @ 1..)) = (full.iter().position(|&size| size == -1), product(shape)) {
        full[open] = numel / known;
    }
    let fits = full.iter().all(|&size| size >= 0) && product(&full) == Some(numel);
    ensure!(fits, "shape {shape:?} does not fit {numel} elements");
    Ok(full)
}

/// The same elements in row-major order under another shape, if strides can express that.
pub fn reshaped(layout: &Layout, shape: &[i64]) -> Result<Option<Layout>> {
    let mut view = checked(Layout { offset: layout.offset, ..Layout::contiguous(layout.dtype, sizes(shape)?) })?;
    if is_contiguous(layout) {
        return Ok(Some(view));
    }
    // Dimensions that follow one another in memory make a run, and each new dimension must lie within one run.
    let mut old = layout.shape.iter().zip(&layout.strides).rev().filter(|&(&size, _)| size > 1);
    let (mut left, mut stride) = (1, 1);
    for (&size, new_stride) in view.shape.iter().zip(&mut view.strides).rev() {
        while left % size != 0 {
            let Some((&next_size, &next_stride)) = old.next() else { return Ok(None) };
            if left == 1 {
                stride = next_stride;
            } else if next_stride != stride * left {
                return Ok(None);
            }
            left *= next_size;
        }
        *new_stride = stride;
        (left, stride) = (left / size, stride * size);
    }
    Ok(Some(view))
}

/// The shape in which a vector of `size` broadcasts along one of `rank` dimensions.
pub fn line(rank: usize, dim: usize, size: i64) -> Shape {
    (0..rank).map(|at| if at == dim { size } else { 1 }).collect()
}

/// `shape` with another size along one dimension.
pub fn with_size(shape: &[i64], dim: usize, size: i64) -> Shape {
    shape.iter().enumerate().map(|(at, &old)| if at == dim { size } else { old }).collect()
}
