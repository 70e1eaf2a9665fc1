//! The dimensions that several tensors are walked along together.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::tensor::{Pointer, Tensor};

/// One or more dimensions that all the tensors step through evenly.
#[derive(Clone, Debug)]
pub struct Axis {
    pub size: usize,
    /// Each tensor's step, in bytes.
    pub pitches: SmallVec<[usize; 8]>,
}

impl Axis {
    /// An axis with one place.
    pub fn unit(tensors: usize) -> Axis {
        Axis { size: 1, pitches: smallvec![0; tensors] }
    }

    /// 0 for the tensors that lack the dimension.
    #[inline]
    pub fn of(size: u64, dim: usize, tensors: &[Tensor]) -> Axis {
        let pitch = |tensor: &Tensor| if dim < tensor.shape.len() { tensor.pitch(dim) } else { 0 };
        Axis { size: size as usize, pitches: tensors.iter().map(pitch).collect() }
    }

    #[inline]
    pub fn advance(&self, pointers: &mut [Pointer], steps: usize) {
        for (pointer, pitch) in pointers.iter_mut().zip(&self.pitches) {
            *pointer = pointer.add(pitch * steps);
        }
    }

    fn continues(&self, inner: &Axis) -> bool {
        self.pitches.iter().zip(&inner.pitches).all(|(&outer, pitch)| pitch.checked_mul(inner.size) == Some(outer))
    }
}

/// Axes of more than one place each, the innermost first.
#[derive(Clone, Debug, Default)]
pub struct Axes(pub SmallVec<[Axis; 3]>);

impl Axes {
    /// Some dimensions of a shape that has elements, in row-major order.
    #[inline]
    pub fn in_order(shape: &[u64], dims: Range<usize>, tensors: &[Tensor]) -> Axes {
        Axes::merged(shape, dims.rev(), tensors)
    }

    /// The same in the order in which one of the tensors lies in memory.
    #[inline]
    pub fn following(leader: usize, shape: &[u64], dims: Range<usize>, tensors: &[Tensor]) -> Axes {
        let mut dims: SmallVec<[usize; 8]> = dims.rev().collect();
        // Broadcast dimensions go outermost.
        dims.sort_by_key(|&dim| tensors[leader].strides[dim].wrapping_sub(1));
        Axes::merged(shape, dims.iter().copied(), tensors)
    }

    #[inline]
    fn merged(shape: &[u64], dims: impl Iterator<Item = usize>, tensors: &[Tensor]) -> Axes {
        let mut axes = Axes::default();
        for dim in dims.filter(|&dim| shape[dim] > 1) {
            let axis = Axis::of(shape[dim], dim, tensors);
            match axes.0.last_mut() {
                Some(inner) if axis.continues(inner) => inner.size *= axis.size,
                _ => axes.0.push(axis),
            }
        }
        axes
    }

    /// Removes an axis, or makes up a unit one if there is none at that position.
    #[inline]
    pub fn take(&mut self, position: usize, tensors: usize) -> Axis {
        if position < self.0.len() { self.0.remove(position) } else { Axis::unit(tensors) }
    }

    /// The number of places.
    pub fn count(&self) -> usize {
        self.0.iter().map(|axis| axis.size).product()
    }

    /// Moves pointers from the first place to the one of this number.
    #[inline]
    pub fn advance(&self, pointers: &mut [Pointer], mut place: usize) {
        for axis in &self.0 {
            if place < axis.size {
                return axis.advance(pointers, place);
            }
            axis.advance(pointers, place % axis.size);
            place /= axis.size;
        }
    }
}
