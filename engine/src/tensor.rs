//! Tensors, and what can be asked of one without running an op.

use crate::Result;
use crate::device::{Device, Storage};
use crate::error::ensure;
use crate::shape::{self, wrap_dim};
use gradtape_kernels::{Class, DType, Layout, Operand, Stats};
use std::any::Any;
use std::sync::{Arc, OnceLock};

/// A strided view of memory on a device, and its place in the autograd graph. Clones are the same tensor.
///
/// Methods have PyTorch's names and meaning. A dimension may be negative, to count from the end. Those that end in an
/// underscore write in place.
#[derive(Clone)]
pub struct Tensor(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub storage: Arc<Storage>,
    pub layout: Layout,
    /// Autograd's own, as PyTorch's `AutogradMeta` is. An op's intermediate tensors never get any.
    pub history: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl Tensor {
    pub(crate) fn over(storage: Arc<Storage>, layout: Layout) -> Tensor {
        Tensor(Arc::new(Inner { storage, layout, history: OnceLock::new() }))
    }

    /// Its contents are arbitrary until a kernel writes them.
    pub(crate) fn unwritten(shape: &[i64], dtype: DType, device: &Device) -> Result<Tensor> {
        ensure!(has_real_ops(dtype), "the engine does not compute with {dtype}");
        Tensor::unwritten_of_any(shape, dtype, device)
    }

    /// Likewise, but it may be complex. Only a replay has such tensors, and it keeps them from the ops on real ones.
    pub(crate) fn unwritten_of_any(shape: &[i64], dtype: DType, device: &Device) -> Result<Tensor> {
        let layout = shape::checked(Layout::contiguous(dtype, shape::sizes(shape)?))?;
        Ok(Tensor::over(device.allocate(layout.span().end)?, layout))
    }

    /// Another view of the same memory, with no history.
    pub(crate) fn with_layout(&self, layout: Layout) -> Tensor {
        Tensor::over(Arc::clone(&self.0.storage), layout)
    }

    /// Views of the real and the imaginary parts of a complex tensor.
    pub(crate) fn parts(&self) -> [Tensor; 2] {
        let Layout { dtype, shape, strides, offset } = self.layout();
        [0, 1].map(|part| {
            let strides = strides.iter().map(|stride| stride.saturating_mul(2)).collect();
            let offset = offset.saturating_mul(2) | part;
            self.with_layout(Layout { dtype: dtype.component(), shape: shape.clone(), strides, offset })
        })
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    pub(crate) fn storage(&self) -> &Arc<Storage> {
        &self.0.storage
    }

    pub(crate) fn operand(&self) -> Operand {
        Operand { address: self.storage().address(), layout: self.layout().clone() }
    }

    pub(crate) fn measure(&self) -> Result<Stats> {
        let stats = self.device().lock().kernels.measure(&self.operand());
        Ok(stats?)
    }

    pub(crate) fn class(&self) -> Class {
        class_of(self.dtype())
    }

    pub(crate) fn is(&self, other: &Tensor) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn shares_memory(&self, other: &Tensor) -> bool {
        Arc::ptr_eq(self.storage(), other.storage())
    }

    /// Whether its elements are its whole storage, in row-major order.
    pub(crate) fn is_whole(&self) -> bool {
        self.is_contiguous() && self.layout().span() == (0..self.storage().bytes)
    }

    /// Whether nothing else can see its memory.
    pub(crate) fn is_sole_owner(&self) -> bool {
        Arc::strong_count(&self.0) == 1 && Arc::strong_count(self.storage()) == 1
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.layout().dtype
    }

    /// Where it lives.
    pub fn device(&self) -> &Device {
        &self.storage().device
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[i64] {
        shape::signed(&self.layout().shape)
    }

    /// The distance between neighbours along each dimension, in elements.
    pub fn strides(&self) -> &[i64] {
        shape::signed(&self.layout().strides)
    }

    /// The number of dimensions: PyTorch's `dim`.
    #[doc(alias = "ndim")]
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    pub fn numel(&self) -> i64 {
        self.layout().numel() as i64
    }

    /// The size of one dimension. A scalar counts as one element along dimension 0.
    #[track_caller]
    pub fn size(&self, dim: i64) -> Result<i64> {
        let dim = wrap_dim(dim, self.rank()).map_err(|error| error.within(format_args!("size of {self:?}")))?;
        Ok(self.shape().get(dim).copied().unwrap_or(1))
    }

    /// The shape, which must have `N` dimensions: `let [batch, length] = tokens.dims()?`.
    #[track_caller]
    pub fn dims<const N: usize>(&self) -> Result<[i64; N]> {
        ensure!(self.rank() == N, "expected {N} dimensions, but the tensor is {self:?}");
        Ok(std::array::from_fn(|dim| self.shape()[dim]))
    }

    /// Whether its elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        shape::is_contiguous(self.layout())
    }
}

pub(crate) fn has_real_ops(dtype: DType) -> bool {
    Class::of(dtype).is_some() || dtype.is_float8()
}

/// A program sees an 8-bit float as an `f32`, and a complex tensor only by its parts.
pub(crate) fn class_of(dtype: DType) -> Class {
    Class::of(dtype).unwrap_or(Class::F32)
}
