//! One tensor to measure, with its op's inputs, as `batch.h` takes them.

use crate::driver::{Buffer, GROUP, Result};
use crate::job::MOST_DIMS;
use crate::report::{Input, Inputs, Request};
use gradtape_kernels::{Class, DType, DeviceError, Layout, MOST_INSPECTED_INPUTS};
use smallvec::SmallVec;

/// An input with more is not sampled. That keeps an item within the arguments that OpenCL promises.
const MOST_INPUT_DIMS: usize = 3;
const VECTOR_BYTES: u64 = 16;
/// A group reads this many vectors, or elements, at a time.
const RUN: u64 = 4 * GROUP;

/// The places of a tensor's facts in their word.
const RANK: u32 = 6;
const INPUTS: u32 = 10;
const SUSPECTS: u32 = 13;
const HAS_VECTORS: u32 = 16;
const IS_COUNTABLE: u32 = 17;
const IS_COPIED: u32 = 18;
const ELEMENTS: u32 = 19;

/// A view, and where its storage begins.
#[derive(Clone, Copy)]
pub struct Located<'a> {
    pub address: u64,
    pub layout: &'a Layout,
}

impl Located<'_> {
    fn start(&self) -> u64 {
        self.address.wrapping_add(self.layout.offset.wrapping_mul(self.layout.dtype.size_bytes() as u64))
    }
}

#[derive(Clone, Copy)]
struct Dim {
    size: u64,
    stride: u64,
    distance: u64,
}

type Dims = SmallVec<[Dim; 6]>;

/// Those of a view as it broadcasts to `shape`, if it does, where each element is `values` values.
fn walk(layout: &Layout, shape: &[u64], values: u64) -> Option<Dims> {
    let (bytes, mut distance, mut dims) = (layout.dtype.size_bytes() as u64, values, Dims::new());
    dims.extend((values > 1).then_some(Dim { size: values, stride: bytes / values, distance: 1 }));
    let outer = shape.get(shape.len().checked_sub(layout.shape.len())?..)?;
    for ((&size, &stride), &full) in layout.shape.iter().zip(&layout.strides).zip(outer).rev() {
        if size != 1 {
            dims.push((size == full).then_some(Dim { size, stride: stride.wrapping_mul(bytes), distance })?);
        }
        distance = distance.wrapping_mul(full);
    }
    // Repeats go last.
    dims.sort_by_key(|dim| dim.stride.wrapping_sub(1));
    dims.dedup_by(|outer, inner| {
        let follows = |step: u64| step.wrapping_mul(inner.size);
        let merges = (outer.stride, outer.distance) == (follows(inner.stride), follows(inner.distance));
        inner.size = inner.size.wrapping_mul(if merges { outer.size } else { 1 });
        merges
    });
    if layout.numel() == 0 || matches!(dims[..], [Dim { stride, distance: 1, .. }] if stride == bytes / values) {
        dims.clear();
    }
    Some(dims)
}

fn has_vectors(start: u64, dtype: DType, values: u64, dims: &[Dim]) -> bool {
    let (bytes, is_aligned) = (dtype.size_bytes() as u64, |number: u64| number.is_multiple_of(VECTOR_BYTES));
    let rows_have_them = |(row, others): (&Dim, &[Dim])| {
        let is_short = |dim: &Dim| is_aligned(dim.stride) && dim.stride >> 32 == 0;
        row.stride == bytes && is_aligned(row.size * bytes) && others.iter().all(is_short) && values >> 32 == 0
    };
    (bytes == 1 || matches!(dtype, DType::F16 | DType::BF16 | DType::F32))
        && values > GROUP
        && is_aligned(start)
        && dims.split_first().is_none_or(rows_have_them)
}

#[derive(Default)]
pub struct Item {
    pub words: SmallVec<[u64; 32]>,
    /// How often one group would have to read.
    pub runs: u64,
    /// Those of its tensor and its inputs, for a driver whose buffers are no addresses.
    pub buffers: SmallVec<[Buffer; 1 + MOST_INSPECTED_INPUTS]>,
}

impl Item {
    fn add(&mut self, start: u64, dtype: DType, values: u64, dims: &[Dim], facts: u64) {
        self.words.extend([start, dtype as u64 | (dims.len() as u64) << RANK | facts | values << ELEMENTS]);
        dims.iter().for_each(|dim| self.words.extend([dim.size, dim.stride, dim.distance, u64::MAX / dim.size + 1]));
    }

    fn add_input(&mut self, input: Located, shape: &[u64]) -> Option<Input> {
        let (layout, start, elements) = (input.layout, input.start(), input.layout.numel());
        let class = Class::of(layout.dtype).filter(|_| (1..1 << (64 - ELEMENTS)).contains(&elements))?;
        let dims = walk(layout, shape, 1).filter(|dims| dims.len() <= MOST_INPUT_DIMS);
        let is_countable = layout.dtype.is_float() && layout.is_dense();
        let facts = u64::from(is_countable) << IS_COUNTABLE
            | u64::from(has_vectors(start, layout.dtype, elements, &[]) && layout.dtype.size_bytes() > 1)
                << HAS_VECTORS;
        (is_countable || dims.is_some()).then(|| {
            let number = (self.words[1] >> INPUTS & 7) as u8;
            self.words[1] += 1 << INPUTS;
            self.add(start, layout.dtype, elements, dims.as_deref().unwrap_or_default(), facts);
            Input { number, class, broadcasts: dims.is_some() }
        })
    }

    /// The arguments are as for [`gradtape_kernels::Outbox::measure_later`]. An input that is elsewhere is `None`.
    pub fn measuring(tensor: Located, inputs: &[Option<Located>], suspect: [bool; 3]) -> Result<(Item, Request)> {
        let (layout, start) = (tensor.layout, tensor.start());
        // A complex element is two values.
        let (dtype, parts) = (layout.dtype.component(), 1 + u64::from(layout.dtype.is_complex()));
        let (values, dims) =
            (layout.numel().saturating_mul(parts), walk(layout, &layout.shape, parts).unwrap_or_default());
        if dims.len() > MOST_DIMS || values >> (64 - ELEMENTS) != 0 {
            return Err(DeviceError::Invalid(format!("a GPU cannot walk {layout}")));
        }
        let has_vectors = has_vectors(start, dtype, values, &dims);
        let width = if has_vectors { VECTOR_BYTES / dtype.size_bytes() as u64 } else { 1 };
        let mut item = Item { runs: values.div_ceil(RUN * width), ..Item::default() };
        let suspects = suspect.into_iter().rfold(0, |bits, is_suspect| bits << 1 | u64::from(is_suspect));
        item.add(start, dtype, values, &dims, suspects << SUSPECTS | u64::from(has_vectors) << HAS_VECTORS);
        let inputs = (parts == 1).then(|| -> Inputs {
            std::array::from_fn(|at| inputs.get(at).copied().flatten().and_then(|it| item.add_input(it, &layout.shape)))
        });
        Ok((item, Request { dtype, values, inputs }))
    }

    /// Its report says that the bytes have arrived, and so has any download before it.
    pub fn copying(from: u64, to: u64, bytes: u64) -> Item {
        let mut item = Item::default();
        item.add(from, DType::U8, bytes, &[], 1 << IS_COPIED);
        item.words.push(to);
        item
    }
}
