//! Dropout inside a fused kernel. Its mask never leaves the kernel, so a replay passes it as one more argument, `kept`.

use super::operands::narrow;
use crate::dispatch::Args;
use crate::error::ensure;
use crate::{DType, Result, Tensor};

/// What each element of this shape is multiplied by, unless the named rate is 0. Each row of `kept` fills whole bytes,
/// and begins at the lowest bit.
pub(super) fn dropout_factors(args: &Args, rate: &str, shape: &[i64], dtype: DType) -> Result<Option<Tensor>> {
    let (rate, Some((&width, rows))) = (args.float_or(rate, 0.0), shape.split_last()) else { return Ok(None) };
    if rate == 0.0 {
        return Ok(None);
    }
    ensure!(args.has("kept"), "the mask of its dropout is not known");
    let row_bytes = (width + 7) / 8;
    let bytes = args.tensor("kept")?.reshape(&[rows, &[row_bytes, 1]].concat())?;
    let places = Tensor::from_slice(&[1u8, 2, 4, 8, 16, 32, 64, 128], &[8], &args.device)?;
    let bits = bytes.bitwise_and(&places)?.ne(0)?.reshape(&[rows, &[8 * row_bytes]].concat())?;
    let kept = narrow(&bits, rows.len() as i64, 0, width)?.to_dtype(dtype)?;
    kept.mul(if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 }).map(Some)
}
