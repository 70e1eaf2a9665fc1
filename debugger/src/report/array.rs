//! A tensor's values in main memory.

use gradtape_kernels::{DType, Layout, Serial, Stats, View};
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone)]
pub(crate) struct Array {
    pub layout: Layout,
    bytes: Arc<Vec<u8>>,
}

/// Part of one dimension.
pub(super) fn narrow(layout: &mut Layout, dimension: usize, part: &Range<u64>) {
    layout.offset = layout.offset.saturating_add(part.start.saturating_mul(layout.strides[dimension]));
    layout.shape[dimension] = part.end - part.start;
}

/// Its dimensions, outermost in memory first.
fn memory_order(layout: &Layout) -> Vec<usize> {
    let mut order: Vec<_> = (0..layout.shape.len()).collect();
    if !layout.strides.contains(&0) {
        order.sort_by_key(|&dimension| std::cmp::Reverse(layout.strides[dimension]));
    }
    order
}

/// The same shape with no gaps, and its dimensions in the same order, since a library's kernel may depend on that.
pub(super) fn packed(layout: &Layout) -> Layout {
    let (mut packed, mut stride) = (Layout { offset: 0, ..layout.clone() }, 1u64);
    for dimension in memory_order(layout).into_iter().rev() {
        packed.strides[dimension] = stride;
        stride = stride.saturating_mul(layout.shape[dimension].max(1));
    }
    packed
}

fn encode(value: f64, dtype: DType, into: &mut Vec<u8>) {
    match dtype {
        DType::F64 => into.extend(value.to_le_bytes()),
        DType::F32 => into.extend((value as f32).to_le_bytes()),
        DType::F16 => into.extend(half::f16::from_f32(value as f32).to_le_bytes()),
        DType::BF16 => into.extend(half::bf16::from_f32(value as f32).to_le_bytes()),
        _ if dtype.is_float() => into.resize(into.len() + dtype.size_bytes(), 0),
        _ => into.extend(&(value.round() as i64).to_le_bytes()[..dtype.size_bytes()]),
    }
}

impl Array {
    /// `bytes` has the elements in row-major order.
    pub fn new(dtype: DType, shape: &[u64], bytes: Vec<u8>) -> Option<Array> {
        Array::in_storage(&Layout::contiguous(dtype, shape), bytes)
    }

    /// 8-bit floats and complex numbers are all 0.
    pub fn from_fn(dtype: DType, shape: &[u64], value: impl Fn(u64) -> f64) -> Array {
        let (layout, mut bytes) = (Layout::contiguous(dtype, shape), Vec::new());
        (0..layout.numel()).for_each(|flat| encode(value(flat), dtype, &mut bytes));
        Array { layout, bytes: Arc::new(bytes) }
    }

    /// One value in every place, which takes no room.
    pub fn filled(dtype: DType, shape: &[u64], value: f64) -> Array {
        let layout = Layout { strides: shape.iter().map(|_| 0).collect(), ..Layout::contiguous(dtype, shape) };
        Array { layout, ..Array::from_fn(dtype, &[], |_| value) }
    }

    pub fn is_filled(&self) -> bool {
        self.layout.numel() > 1 && self.layout.strides.iter().all(|&stride| stride == 0)
    }

    pub fn view(&self) -> Option<View<'_>> {
        View::new(&self.bytes, &self.layout).ok()
    }

    pub fn stats(&self) -> Stats {
        self.view().map(|view| view.stats(&Serial)).unwrap_or_default()
    }

    /// The storage of these values under a [`packed`] layout of their shape.
    pub fn bytes_for(&self, packed: &Layout) -> Vec<u8> {
        let order = memory_order(packed);
        let pick = |all: &[u64]| order.iter().map(|&dimension| all[dimension]).collect();
        let layout = Layout { shape: pick(&self.layout.shape), strides: pick(&self.layout.strides), ..self.layout };
        View::new(&self.bytes, &layout).map(|view| view.to_contiguous()).unwrap_or_default()
    }

    pub fn first_bytes(&self) -> Vec<u8> {
        self.bytes[..self.layout.dtype.size_bytes()].to_vec()
    }

    /// The values that a storage holds in a view.
    pub fn in_storage(layout: &Layout, storage: Vec<u8>) -> Option<Array> {
        let array = Array { layout: layout.clone(), bytes: Arc::new(storage) };
        array.view().is_some().then_some(array)
    }
}
