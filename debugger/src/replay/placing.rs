//! Putting elements into a backend's storage, in a recorded layout.

use super::Backend;
use crate::Error;
use gradtape_kernels::{Layout, View};
use gradtape_recorder::format::Tensor;
use gradtape_recorder::read::Rank;
use itertools::Itertools;

/// `elements` are in row-major order. What lies between a tensor's elements is left alone.
pub(super) fn write(backend: &mut dyn Backend, rank: &Rank, tensor: &Tensor, elements: &[u8]) -> Result<(), Error> {
    let (layout, given) = (&tensor.layout, Layout::contiguous(tensor.layout.dtype, &tensor.layout.shape));
    let dims = (0..layout.shape.len()).filter(|&dim| layout.shape[dim] != 1);
    let order = Vec::from_iter(dims.sorted_by_key(|&dim| std::cmp::Reverse(layout.strides[dim])));
    let pick = |all: &[u64]| order.iter().map(|&dim| all[dim]).collect();
    let [target, source] =
        [layout, &given].map(|it| Layout { shape: pick(&it.shape), strides: pick(&it.strides), ..*it });
    let Ok(bytes) = View::new(elements, &source).map(|view| view.to_contiguous()) else { return Ok(()) };
    let innermost = target.shape.iter().zip(&target.strides).rev();
    let run = innermost.fold(1, |run, (&size, &stride)| if stride == run { run * size } else { run }).max(1);
    let size = layout.dtype.size_bytes() as u64;
    for (number, piece) in (0..).zip(bytes.chunks((run * size) as usize)) {
        backend.write(rank, tensor.storage, target.element_at(&target.unravel(number * run)) * size, piece)?;
    }
    Ok(())
}
