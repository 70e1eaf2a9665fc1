//! Pooling over the rows and columns of an image, and for a replay also over the planes of a volume.

use super::promotion::wide;
use super::windows::{Axis, Window, Windows, measures};
use crate::dispatch::{Args, Op, apply, call, ops};
use crate::error::ensure;
use crate::launch::{self, Exprs};
use crate::{DType, Result, Tensor};
use gradtape_kernels::{Combine, Expr, Fold};
use gradtape_recorder::format::Access;

struct Pool<'a> {
    image: &'a Tensor,
    windows: Windows,
    /// The dimensions before the rows.
    leading: usize,
}

impl<'a> Pool<'a> {
    fn of(args: &'a Args) -> Result<Pool<'a>> {
        let image = args.float_tensor("self")?;
        let pooled = if args.op.name().contains("3d") { 3 } else { 2 };
        ensure!(
            (pooled + 1..=pooled + 2).contains(&image.rank()),
            "the input must have a batch or none, channels, and {pooled} more dimensions"
        );
        let leading = image.rank() - pooled;
        ensure!(!image.shape()[leading - 1..].contains(&0), "the image is empty");
        let windows = Windows::new(args, &measures(args, "kernel_size", pooled, 1, &[])?, |at, axis| {
            ensure!(axis.padding <= axis.size / 2, "padding must be at most half the window");
            axis.over(image.shape()[leading + at], args.flag("ceil_mode"))
        })?;
        Ok(Pool { image, windows, leading })
    }

    /// Folds each window, with `fill` as the padding.
    fn fold<const M: usize>(&self, fill: f64, folds: [(Fold, DType); M]) -> Result<[Tensor; M]> {
        let rank = self.image.rank();
        let offsets: Vec<bool> = (0..2 * rank - self.leading).map(|dim| (self.leading..rank).contains(&dim)).collect();
        launch::fold([&self.windows.cut(self.image, fill)?], &offsets, folds, |[x]| [x; M])
    }

    fn output_shape(&self) -> crate::shape::Shape {
        self.windows.shape(&self.image.shape()[..self.leading], |axis| axis.count)
    }

    fn grad(&self, args: &Args) -> Result<Tensor> {
        let grad = args.tensor("grad_output")?;
        ensure!(grad.shape() == &self.output_shape()[..], "grad_output must have shape {:?}", self.output_shape());
        grad.to_dtype(self.image.dtype())
    }

    /// Divides by the size of each window, which depends on its place.
    fn averaged(&self, args: &Args, sums: &Tensor, dtype: DType) -> Result<Tensor> {
        let fixed = args.value("divisor_override").as_number();
        ensure!(fixed != Some(0.0), "divisor_override must not be 0");
        launch::compute([sums], dtype, |[sum]| {
            let sides = self.windows.0.iter().enumerate().map(|(at, &axis)| {
                let margin = if args.flag("count_include_pad") { axis.padding } else { 0 };
                let start = start_of(axis, sum.builder().coordinate((self.leading + at) as u8));
                (start + axis.size as f64).min((axis.length + margin) as f64) - start.max(-margin as f64)
            });
            let size = sides.reduce(|area, side| area * side).filter(|_| fixed.is_none());
            size.map_or_else(|| sum / fixed.unwrap_or(1.0), |size| sum / size)
        })
    }
}

fn start_of(axis: Axis, place: Expr<'_>) -> Expr<'_> {
    place * axis.stride as f64 - axis.padding as f64
}

pub(super) fn max_pool(args: &Args) -> Result<[Tensor; 2]> {
    let pool = Pool::of(args)?;
    let [most, offset] = pool.fold(f64::NEG_INFINITY, [(Fold::Max, pool.image.dtype()), (Fold::ArgMax, DType::I64)])?;
    let indices = offset.view(&pool.output_shape())?;
    launch::map(&[&indices], &[&indices], &|builder, offset| {
        let (mut rest, mut flat, mut stride) = (offset[0], offset[0].like(0.0), 1.0);
        for (at, &axis) in pool.windows.0.iter().enumerate().rev() {
            let (start, dilation) =
                (start_of(axis, builder.coordinate((pool.leading + at) as u8)), axis.dilation as f64);
            // Where all is -inf, the padding won the tie.
            let first_inside = (dilation - 1.0 - start) / dilation;
            let place = (start + (rest % axis.size as f64).max(first_inside) * dilation).min((axis.length - 1) as f64);
            (rest, flat, stride) = (rest / axis.size as f64, flat + place * stride, stride * axis.length as f64);
        }
        Exprs::from_slice(&[flat])
    })?;
    let (image, shape, pooled) = (pool.image, pool.output_shape(), pool.windows.0.len());
    let largest = |image: &Tensor| {
        let [largest] = Pool { image, ..pool }.fold(f64::NEG_INFINITY, [(Fold::Max, image.dtype())])?;
        largest.view(&shape)
    };
    Ok([most.view(&shape)?, at_last_nans(indices, image, pooled, largest)?])
}

/// `indices` point at the first NaN of a window. `largest` pools another image in the same way.
pub(super) fn at_last_nans(
    indices: Tensor,
    image: &Tensor,
    pooled: usize,
    largest: impl FnOnce(&Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    if !image.device().conventions().pools_last_nan {
        return Ok(indices);
    }
    let shape = &image.shape()[image.rank() - pooled..];
    let places = Tensor::arange(0, shape.iter().product(), DType::F64, image.device())?.view(shape)?;
    let places_of_nans = places.expand(image.shape())?.masked_fill(&image.eq(image)?, -1)?;
    indices.maximum(&largest(&places_of_nans)?.to_dtype(DType::I64)?)
}

pub(super) fn max_pool_backward(args: &Args) -> Result<Tensor> {
    let pool = Pool::of(args)?;
    let (grad, indices, image) =
        (pool.grad(args)?, super::indexing::positions(args, "indices")?, pool.image.zeros_like()?);
    ensure!(indices.shape() == grad.shape(), "indices must have the shape of grad_output");
    launch::scatter(
        Combine::Add,
        &grad.flatten(pool.leading as i64, -1)?,
        pool.leading,
        &indices.flatten(pool.leading as i64, -1)?,
        &image.flatten(pool.leading as i64, -1)?,
    )?;
    Ok(image)
}

pub(super) fn avg_pool(args: &Args) -> Result<Tensor> {
    let pool = Pool::of(args)?;
    let [sums] = pool.fold(0.0, [(Fold::Sum, wide(pool.image.dtype()))])?;
    pool.averaged(args, &sums.view(&pool.output_shape())?, pool.image.dtype())
}

pub(super) fn avg_pool_backward(args: &Args) -> Result<Tensor> {
    let pool = Pool::of(args)?;
    let (dtype, leading) = (pool.image.dtype(), &pool.image.shape()[..pool.leading]);
    let shares = pool.averaged(args, &pool.grad(args)?, wide(dtype))?;
    let shares = shares.view(&pool.windows.shape(&pool.windows.shape(leading, |_| 1), |axis| axis.count))?;
    let shape = pool.windows.shape(&pool.windows.shape(leading, |axis| axis.size), |axis| axis.count);
    pool.windows.overlay(&shares.expand(&shape)?, dtype)
}

/// A backward op that takes the image for its shape alone.
fn shaped_by_image(op: Op) -> Op {
    op.with_access("self", Access::Ignore).flat_in("self")
}

ops! {
    MAX_POOL = Op::new(
        "max_pool2d_with_indices(self, kernel_size, stride=[], padding=0, dilation=1, ceil_mode=False)",
        max_pool,
    )
    .grad("self", "self result1", |d| {
        d.call_with(&MAX_POOL_BACKWARD, [("grad_output", d.grad.into()), ("indices", d.result(1)?.into())])
    })
    .differentiable_results(1);

    MAX_POOL_BACKWARD = shaped_by_image(Op::new(
        "max_pool2d_with_indices_backward(grad_output, self, kernel_size, stride, padding, dilation, ceil_mode, \
         indices)",
        max_pool_backward,
    ))
    .grad("grad_output", "indices", |d| {
        let indices = d.tensor("indices")?;
        d.grad.flatten(-2, -1)?.gather(-1, &indices.flatten(-2, -1)?)?.view(indices.shape())
    });

    AVG_POOL = Op::new(
        "avg_pool2d(self, kernel_size, stride=[], padding=0, ceil_mode=False, count_include_pad=True, \
         divisor_override=None)",
        avg_pool,
    )
    .grad("self", "self", |d| d.call_with(&AVG_POOL_BACKWARD, [("grad_output", d.grad.into())]));

    AVG_POOL_BACKWARD = shaped_by_image(Op::new(
        "avg_pool2d_backward(grad_output, self, kernel_size, stride, padding, ceil_mode, count_include_pad, \
         divisor_override)",
        avg_pool_backward,
    ))
    .grad("grad_output", "", |d| d.call_with(&AVG_POOL, [("self", d.grad.into())]));
}

impl Tensor {
    /// The greatest value in each window. The usual pooling by 2 is `Window::square(2).stride(2)`.
    #[track_caller]
    pub fn max_pool2d(&self, window: Window) -> Result<Tensor> {
        let [most, _indices] = call!(MAX_POOL, self, window.size, window.stride, window.padding, window.dilation)?;
        Ok(most)
    }

    /// The mean of each window, padding included.
    #[track_caller]
    pub fn avg_pool2d(&self, window: Window) -> Result<Tensor> {
        ensure!(window.dilation == [1; 2], "avg_pool2d takes no dilation");
        apply!(AVG_POOL, self, window.size, window.stride, window.padding)
    }
}
