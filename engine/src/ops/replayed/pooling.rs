//! Pooling over volumes, and max pooling to a given size.

use super::operands::LONGEST_LISTED;
use crate::dispatch::{Args, Op, ops};
use crate::error::ensure;
use crate::ops::indexing::positions;
use crate::ops::pooling::{at_last_nans, avg_pool, avg_pool_backward, max_pool, max_pool_backward};
use crate::{DType, Result, Tensor};

/// From `[.., pooled dimensions]` to `[.., places, elements of a window]`. A short window repeats its last element.
fn adaptive_windows(args: &Args, image: &Tensor, sizes: &[i64]) -> Result<Tensor> {
    let (mut windows, first) = (image.unsqueeze(-1)?, image.rank() - sizes.len());
    for (dim, &count) in (first as i64..).zip(sizes) {
        let length = image.size(dim)?;
        ensure!(
            [length, count].iter().all(|size| (1..LONGEST_LISTED).contains(size)),
            "{length} cannot become {count}"
        );
        let (longest, end) = (length / count + 2, |at: i64| ((at + 1) * length + count - 1) / count);
        let listed =
            (0..count).flat_map(|at| (0..longest).map(move |step| (at * length / count + step).min(end(at) - 1)));
        let taken = windows.index_select(dim, &args.indices(&listed.collect::<Vec<_>>())?)?;
        let (before, after) = taken.shape().split_at(dim as usize);
        let split = taken.view(&[before, &[count, longest], &after[1..]].concat())?;
        let order: Vec<i64> = (0..split.rank() as i64).filter(|&other| other != dim + 1).chain([dim + 1]).collect();
        windows = split.permute(&order)?.flatten(-2, -1)?;
    }
    Ok(windows)
}

fn adaptive_max(args: &Args, pooled: usize) -> Result<[Tensor; 2]> {
    let (image, sizes) = (args.float_tensor("self")?, args.ints("output_size")?);
    ensure!(
        sizes.len() == pooled && (1..=2).contains(&image.rank().saturating_sub(pooled)),
        "it pools {pooled} dimensions"
    );
    let [most, offsets] = adaptive_windows(args, image, &sizes)?.max_dim(-1, true)?;
    let shape = &image.shape()[image.rank() - pooled..];
    let places = Tensor::arange(0, shape.iter().product(), DType::I64, &args.device)?.view(shape)?;
    let places = adaptive_windows(args, &places, &sizes)?;
    let places = places.expand(&[&image.shape()[..image.rank() - pooled], places.shape()].concat())?;
    let largest = |image: &Tensor| adaptive_windows(args, image, &sizes)?.max_dim(-1, false).map(|[most, _]| most);
    Ok([most.squeeze(-1)?, at_last_nans(places.gather(-1, &offsets)?.squeeze(-1)?, image, pooled, largest)?])
}

fn adaptive_max_backward(args: &Args, pooled: i64) -> Result<Tensor> {
    let (grad, indices) =
        (args.tensor("grad_output")?.flatten(-pooled, -1)?, positions(args, "indices")?.flatten(-pooled, -1)?);
    args.input()?.zeros_like()?.flatten(-pooled, -1)?.scatter_add(-1, &indices, &grad)?.view(args.shape("self")?)
}

ops! {
    MAX_3D = Op::new("max_pool3d_with_indices(self, kernel_size, stride=[], padding=0, dilation=1, ceil_mode=False)", max_pool);

    MAX_3D_BACKWARD = Op::new(
        "max_pool3d_with_indices_backward(grad_output, self, kernel_size, stride, padding, dilation, ceil_mode, \
         indices)",
        max_pool_backward,
    );

    AVERAGE_3D = Op::new(
        "avg_pool3d(self, kernel_size, stride=[], padding=0, ceil_mode=False, count_include_pad=True, \
         divisor_override=None)",
        avg_pool,
    );

    AVERAGE_3D_BACKWARD = Op::new(
        "avg_pool3d_backward(grad_output, self, kernel_size, stride, padding, ceil_mode, count_include_pad, \
         divisor_override)",
        avg_pool_backward,
    );

    ADAPTIVE_2D = Op::new("adaptive_max_pool2d(self, output_size)", |args| adaptive_max(args, 2));
    ADAPTIVE_3D = Op::new("adaptive_max_pool3d(self, output_size)", |args| adaptive_max(args, 3));
    ADAPTIVE_2D_BACKWARD = Op::new("adaptive_max_pool2d_backward(grad_output, self, indices)", |args| adaptive_max_backward(args, 2));
    ADAPTIVE_3D_BACKWARD = Op::new("adaptive_max_pool3d_backward(grad_output, self, indices)", |args| adaptive_max_backward(args, 3));
}
