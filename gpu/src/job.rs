//! What a launch is told: a shape to walk, its operands, settings and a program. `job.h` has the same layout.

use crate::driver::{Buffer, GROUP, Result};
use gradtape_kernels::{DType, DeviceError, Dims, Layout};
use smallvec::{SmallVec, smallvec};

/// Those that remain after dimensions of size 1 are dropped and neighbours in memory are merged.
pub const MOST_DIMS: usize = 12;
pub const MOST_SETTINGS: usize = 8;

/// A tensor on the device, or a counter, whose elements are their own offsets.
#[derive(Clone, Debug)]
pub struct View {
    /// `None` for a counter, and for a tensor that nothing reads or writes.
    pub buffer: Option<Buffer>,
    /// In bytes, as are strides and pitch.
    pub offset: u64,
    pub dtype: DType,
    pub shape: Dims,
    pub strides: Dims,
    /// From one element to the next of a line that a kernel indexes by itself.
    pub pitch: u64,
}

impl View {
    pub fn new(buffer: Option<Buffer>, offset: u64, layout: &Layout) -> View {
        let bytes = |elements: u64| elements.wrapping_mul(layout.dtype.size_bytes() as u64);
        let (offset, strides) =
            (offset.wrapping_add(bytes(layout.offset)), layout.strides.iter().copied().map(bytes).collect());
        View { buffer, offset, dtype: layout.dtype, shape: layout.shape.clone(), strides, pitch: 0 }
    }

    pub fn dense(buffer: Buffer, offset: u64, dtype: DType, shape: &[u64]) -> View {
        View::new(Some(buffer), offset, &Layout::contiguous(dtype, shape))
    }

    /// Counts the elements in row-major order.
    pub fn row_major(shape: &[u64]) -> View {
        View::new(None, 0, &Layout::contiguous(DType::U8, shape))
    }

    /// Counts along one dimension.
    pub fn coordinate(shape: &[u64], dim: usize) -> View {
        View { strides: (0..shape.len()).map(|other| u64::from(other == dim)).collect(), ..View::row_major(shape) }
    }

    /// Stands for an operand that this launch does not have.
    pub fn absent() -> View {
        View::row_major(&[])
    }

    pub fn elements(&self) -> u64 {
        product(&self.shape)
    }

    /// A tensor without dimensions is a line of one element.
    pub fn at_least_1d(self) -> View {
        if self.shape.is_empty() { View { shape: smallvec![1], strides: smallvec![0], ..self } } else { self }
    }

    pub fn length(&self) -> u64 {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The start of each line, with its pitch.
    pub fn lines(&self) -> View {
        let mut lines = self.clone();
        (_, lines.pitch) = (lines.shape.pop(), lines.strides.pop().unwrap_or(0));
        lines
    }

    /// Without the repeats of its broadcast dimensions, among the first `dims`.
    pub fn distinct(&self, dims: usize) -> View {
        let size =
            |dim: usize| if dim < dims && self.strides[dim] == 0 { self.shape[dim].min(1) } else { self.shape[dim] };
        View { shape: (0..self.shape.len()).map(size).collect(), ..self.clone() }
    }

    /// A view stands still along the dimensions that it lacks at the end, and those where it has one element.
    fn stride(&self, dim: usize) -> u64 {
        if self.shape.get(dim).is_some_and(|&size| size > 1) { self.strides[dim] } else { 0 }
    }
}

pub fn product(sizes: &[u64]) -> u64 {
    sizes.iter().fold(1, |count, &size| count.saturating_mul(size))
}

/// The order in which threads take the elements.
#[derive(Clone, Copy)]
pub enum Order {
    RowMajor,
    /// That of this stream's memory.
    Following(usize),
    /// The dimensions stay as they are.
    Untouched,
}

pub struct Job {
    pub shape: Dims,
    pub order: Order,
    /// Those in memory come first.
    pub streams: Vec<View>,
    pub settings: SmallVec<[u64; MOST_SETTINGS]>,
    pub code: Vec<[u64; 2]>,
}

impl Job {
    pub fn new(shape: &[u64], order: Order, streams: Vec<View>, settings: &[u64]) -> Job {
        Job { shape: shape.into(), order, streams, settings: settings.into(), code: Vec::new() }
    }

    /// Enough for a thread for each element.
    pub fn groups(&self) -> u64 {
        product(&self.shape).div_ceil(GROUP)
    }

    /// Each walked dimension's size, and the given dimension whose strides it has.
    fn walk(&self) -> SmallVec<[(u64, usize); 6]> {
        let mut dims: SmallVec<[(u64, usize); 6]> = self.shape.iter().copied().zip(0..).collect();
        match self.order {
            Order::Untouched => return dims,
            Order::Following(leader) => {
                dims.sort_by_key(|&(_, dim)| std::cmp::Reverse(self.streams[leader].stride(dim)))
            }
            Order::RowMajor => {}
        }
        dims.retain(|(size, _)| *size != 1);
        dims.dedup_by(|&mut (size, inner), outer| {
            let merges =
                self.streams.iter().all(|stream| stream.stride(outer.1) == stream.stride(inner).wrapping_mul(size));
            if merges {
                *outer = (outer.0.wrapping_mul(size), inner);
            }
            merges
        });
        dims
    }

    pub fn encode(&self, words: &mut Vec<u64>) -> Result {
        let dims = self.walk();
        if dims.len() > MOST_DIMS {
            return Err(DeviceError::Invalid(format!(
                "a GPU walks at most {MOST_DIMS} dimensions that memory keeps apart"
            )));
        }
        let padded = |value: &dyn Fn((u64, usize)) -> u64| -> [u64; MOST_DIMS] {
            std::array::from_fn(|at| dims.get(at).copied().map_or(0, value))
        };
        words.clear();
        words.extend([product(&self.shape), dims.len().max(1) as u64]);
        words.extend(padded(&|(size, _)| size));
        words.extend([self.streams.len() as u64, self.code.len() as u64]);
        words.extend((0..MOST_SETTINGS).map(|at| self.settings.get(at).copied().unwrap_or(0)));
        for stream in &self.streams {
            words.extend([stream.offset, stream.dtype as u64, stream.pitch]);
            words.extend(padded(&|(_, dim)| stream.stride(dim)));
        }
        words.extend(self.code.as_flattened());
        Ok(())
    }
}
