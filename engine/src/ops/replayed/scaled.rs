//! Products of matrices of 8-bit floats, with a scale for each matrix, or for each row and column of the result.

use crate::dispatch::{Args, Op, Value, layout_of, ops};
use crate::error::{ensure, error};
use crate::ops::promotion::{promote, wide};
use crate::{DType, Result, Tensor, launch};

/// Scales for blocks along the summed dimension have several for each row, or are themselves 8-bit floats.
fn is_plain_scale(scale: &Value, summed: usize) -> bool {
    let [scale] = scale.items() else { return false };
    let fits = |shape: &[u64]| shape.iter().all(|&size| size == 1) || (shape.len() == 2 && shape[summed] == 1);
    layout_of(scale).is_some_and(|layout| fits(&layout.shape) && !layout.dtype.is_float8())
}

fn scale(args: &Args, name: &str) -> Result<Tensor> {
    let scale = args.value(name).tensors().next().ok_or_else(|| error!("{name} must be a tensor"))?;
    if scale.numel() == 1 { scale.view(&[]) } else { Ok(scale.clone()) }
}

fn multiply(args: &Args) -> Result<Tensor> {
    let (left, right) = (args.float_tensor("self")?, args.float_tensor("mat2")?);
    let dtype = if let Value::DType(dtype) = *args.value("out_dtype") { dtype } else { left.dtype() };
    ensure!(dtype.is_float(), "out_dtype must be a float");
    let summed_as = wide(promote(left.dtype(), right.dtype()));
    let product = left.to_dtype(summed_as)?.mm(&right.to_dtype(summed_as)?)?;
    // Adding -0 changes nothing.
    let bias = args.optional("bias")?.cloned().map_or_else(|| Tensor::full(&[], -0.0, summed_as, &args.device), Ok)?;
    let [first, second, bias] =
        [scale(args, "scale_a")?, scale(args, "scale_b")?, bias].map(|it| it.expand(product.shape()));
    launch::compute([&product, &first?, &second?, &bias?], dtype, |[product, first, second, bias]| {
        let result = product * (first * second) + bias;
        // cuBLAS saturates, even in the releases of PyTorch whose casts do not.
        if dtype == DType::F8E4M3Fn { result.max(-dtype.largest()).min(dtype.largest()) } else { result }
    })
}

fn scaled(schema: &'static str) -> Op {
    Op::new(schema, multiply).only_where("scale_a", "by blocks", |scale| is_plain_scale(scale, 1)).only_where(
        "scale_b",
        "by blocks",
        |scale| is_plain_scale(scale, 0),
    )
}

ops! {
    // PyTorch's devices do not agree on what `scale_result` means.
    SCALED_MM = scaled(
        "_scaled_mm(self, mat2, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False)",
    )
    .only_with("scale_result", "None");

    SCALED_MM_V2 = scaled(
        "_scaled_mm_v2(self, mat2, scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b, bias, out_dtype, \
         contraction_dim=[], use_fast_accum=False)",
    )
    .only_with("recipe_a", "0 1")
    .only_with("recipe_b", "0 1")
    .only_with("contraction_dim", "[] 1");
}
