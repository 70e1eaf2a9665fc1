//! Gradients between any two views of one storage.

use crate::{DType, Device, Result, Tensor};
use gradtape_kernels::Layout;

fn end(layout: &Layout) -> i64 {
    (layout.span().end / layout.dtype.size_bytes() as u64) as i64
}

/// Where in the storage each element lies, in row-major order.
fn positions(layout: &Layout, device: &Device) -> Result<Tensor> {
    let [shape, strides] = [&layout.shape, &layout.strides].map(|dims| crate::shape::signed(dims));
    Tensor::arange(0, end(layout), DType::I64, device)?.as_strided(shape, strides, layout.offset as i64)?.flatten(0, -1)
}

/// The gradient of the view `to`, given that of the view `from`. Elements of `to` that coincide share theirs.
pub fn relay(grad: &Tensor, from: &Layout, to: &Layout) -> Result<Tensor> {
    let zeros = Tensor::zeros(&[end(from).max(end(to))], grad.dtype(), grad.device())?;
    let targets = positions(to, grad.device())?;
    let mut stored = zeros.index_add(0, &positions(from, grad.device())?, &grad.flatten(0, -1)?)?;
    if !to.is_dense() {
        let ones = Tensor::ones(targets.shape(), grad.dtype(), grad.device())?;
        stored = stored.div(zeros.index_add(0, &targets, &ones)?.clamp_min(1)?)?;
    }
    stored.index_select(0, &targets)?.view(crate::shape::signed(&to.shape))
}

/// The gradient of `whole`, with zeros where `part` lies.
pub fn without(grad: &Tensor, whole: &Layout, part: &Layout) -> Result<Tensor> {
    let ones = Tensor::ones(crate::shape::signed(&part.shape), DType::F32, grad.device())?;
    grad.masked_fill(&relay(&ones, part, whole)?.ne(0)?, 0)
}
