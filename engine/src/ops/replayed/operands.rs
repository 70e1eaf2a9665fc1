//! Reading, widening and cutting the operands of these ops.

use crate::dispatch::{Args, Value};
use crate::error::ensure;
use crate::ops::promotion::wide;
use crate::shape::Shape;
use crate::{DType, Result, Tensor};

/// The longest dimension whose positions are worked out on the host.
pub(super) const LONGEST_LISTED: i64 = 1 << 22;

impl Args {
    /// A float argument in `f32` at least, for an op that takes several kernels and should round once.
    pub(super) fn wide(&self, name: &str) -> Result<Tensor> {
        let tensor = self.float_tensor(name)?;
        tensor.to_dtype(wide(tensor.dtype()))
    }

    pub(super) fn wide_optional(&self, name: &str) -> Result<Option<Tensor>> {
        self.has(name).then(|| self.wide(name)).transpose()
    }

    /// Rounds a result to the dtype of an argument.
    pub(super) fn like(&self, name: &str, result: Tensor) -> Result<Tensor> {
        result.to_dtype(self.layout(name)?.dtype)
    }

    /// One entry of a list of flags, such as `output_mask`.
    pub(super) fn wants(&self, name: &str, at: usize) -> bool {
        self.value(name).items().get(at).and_then(Value::as_number) == Some(1.0)
    }

    /// Integers, which an overload may take as a tensor.
    pub(super) fn listed(&self, name: &str) -> Result<Shape> {
        self.value(name).as_tensor().map_or_else(|| self.ints(name), |tensor| Ok(tensor.to_vec::<i64>()?.into()))
    }

    /// Holds what an op takes on the host to the device's limit. The bytes are the product of the factors.
    pub(super) fn check_room(&self, factors: &[i64]) -> Result<()> {
        let bytes = factors.iter().fold(1i64, |bytes, &factor| bytes.saturating_mul(factor));
        ensure!(bytes < 1 << 60, "it is too large for any memory");
        Tensor::unwritten(&[bytes], DType::U8, &self.device).map(drop)
    }

    pub(super) fn indices(&self, values: &[i64]) -> Result<Tensor> {
        Tensor::from_slice(values, &[values.len() as i64], &self.device)
    }

    /// The positions along a dimension of `tensor`, made to broadcast with it.
    pub(super) fn positions_along(&self, tensor: &Tensor, dim: usize) -> Result<Tensor> {
        let length = if tensor.numel() == 0 { 0 } else { tensor.size(dim as i64)? };
        let line = Tensor::arange(0, length, DType::I64, &self.device)?;
        match tensor.numel() {
            0 => line.view(tensor.shape()),
            _ => line.view(&crate::shape::line(tensor.rank(), dim, length)),
        }
    }
}

/// `length` elements along a dimension.
pub(super) fn narrow(tensor: &Tensor, dim: i64, start: i64, length: i64) -> Result<Tensor> {
    let fits =
        start >= 0 && length >= 0 && start.checked_add(length).is_some_and(|end| Some(end) <= tensor.size(dim).ok());
    ensure!(fits, "{tensor:?} has no {length} elements from {start} along dimension {dim}");
    tensor.slice(dim, start..start + length)
}
