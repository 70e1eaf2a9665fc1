//! More ops that move values and compute nothing.

use super::operands::narrow;
use crate::dispatch::{Args, Op, ops};
use crate::error::ensure;
use crate::ops::views::{DIAGONAL, SELECT, SLICE};
use crate::ops::windows::{Windows, measures};
use crate::shape::{self, Shape};
use crate::{Result, Tensor};

/// A copy of `self` with `src` in one of its views.
fn into_view(schema: &'static str, view: fn() -> &'static Op) -> Op {
    Op::new(schema, move |args| {
        let (whole, source) = (args.input()?.copy()?, args.tensor("src")?);
        let place = args.call_with(view(), [("self", whole.clone().into())])?.into_tensor()?;
        ensure!(place.shape() == source.shape(), "src must have shape {:?}", place.shape());
        place.copy_(source).map(|()| whole)
    })
}

fn roll(args: &Args) -> Result<Tensor> {
    let (input, shifts, dims) = (args.input()?, args.ints("shifts")?, args.ints("dims")?);
    ensure!(shifts.len() == dims.len().max(1), "there must be one shift for each dimension");
    let mut rolled = if dims.is_empty() { input.reshape(&[input.numel()])? } else { input.clone() };
    for (&shift, &dim) in shifts.iter().zip(dims.iter().chain(&[0])).filter(|_| input.numel() > 0) {
        let size = rolled.size(dim)?;
        let moved = shift.rem_euclid(size);
        rolled =
            Tensor::cat(&[narrow(&rolled, dim, size - moved, moved)?, narrow(&rolled, dim, 0, size - moved)?], dim)?;
    }
    rolled.reshape(input.shape())
}

fn diag_embed(args: &Args) -> Result<Tensor> {
    let (input, offset) = (args.input()?, args.int("offset")?);
    let side = input.size(-1)?.saturating_add(offset.saturating_abs());
    let is_side = shape::dim_mask(&[args.int("dim1")?, args.int("dim2")?], input.rank() + 1)?;
    let mut sizes = input.shape().iter();
    let shape: Shape =
        is_side.iter().map(|&is_side| if is_side { side } else { *sizes.next().unwrap_or(&0) }).collect();
    let whole = Tensor::zeros(&shape, input.dtype(), &args.device)?;
    whole.diagonal(offset, args.int("dim1")?, args.int("dim2")?)?.copy_(input).map(|()| whole)
}

/// Moves squares of pixels out of the channels, or into them.
fn shuffle_pixels(args: &Args, factor: &str) -> Result<Tensor> {
    let (input, side) = (args.input()?, args.int(factor)?);
    ensure!(input.rank() >= 3 && (1..1 << 16).contains(&side), "it takes an image and a positive factor");
    let (leading, image) = input.shape().split_at(input.rank() - 3);
    let (batch, area, [channels, height, width]) =
        (leading.iter().product(), side * side, [image[0], image[1], image[2]]);
    let (split, order, joined) = match factor {
        "upscale_factor" => (
            [batch, channels / area, side, side, height, width],
            [0, 1, 4, 2, 5, 3],
            [channels / area, height.saturating_mul(side), width.saturating_mul(side)],
        ),
        _ => (
            [batch, channels, height / side, side, width / side, side],
            [0, 1, 3, 5, 2, 4],
            [channels.saturating_mul(area), height / side, width / side],
        ),
    };
    input.reshape(&split)?.permute(&order)?.reshape(&[leading, &joined].concat())
}

fn windows_over(args: &Args, image: &[i64]) -> Result<Windows> {
    Windows::new(args, &measures(args, "kernel_size", 2, 1, &[])?, |at, axis| axis.over(image[at], false))
}

fn im2col(args: &Args) -> Result<Tensor> {
    let image = args.input()?;
    ensure!(matches!(image.rank(), 3 | 4), "it takes an image, or a batch of them");
    let cut = windows_over(args, &image.shape()[image.rank() - 2..])?.cut(image, 0.0)?;
    cut.flatten(-2, -1)?.flatten(-4, -2)
}

fn col2im(args: &Args) -> Result<Tensor> {
    let (columns, windows) = (args.input()?, windows_over(args, &measures(args, "output_size", 2, 1, &[])?)?);
    ensure!(matches!(columns.rank(), 2 | 3), "it takes a matrix of windows, or a batch of them");
    let (area, places) = windows.0.iter().fold((1, 1), |(area, places), axis| (area * axis.size, places * axis.count));
    ensure!(columns.size(-1)? == places, "there must be {places} windows");
    ensure!(columns.size(-2)? % area == 0, "a window must have {area} values for each channel");
    let leading = [&columns.shape()[..columns.rank() - 2], &[columns.size(-2)? / area]].concat();
    let shape = windows.shape(&windows.shape(&leading, |axis| axis.size), |axis| axis.count);
    windows.overlay(&columns.reshape(&shape)?, columns.dtype())
}

ops! {
    SLICE_SCATTER = into_view("slice_scatter(self, src, dim=0, start=None, end=None, step=1)", || &SLICE);
    SELECT_SCATTER = into_view("select_scatter(self, src, dim, index)", || &SELECT);
    DIAGONAL_SCATTER = into_view("diagonal_scatter(self, src, offset=0, dim1=0, dim2=1)", || &DIAGONAL);
    ROLL = Op::new("roll(self, shifts, dims=[])", roll);
    DIAG_EMBED = Op::new("diag_embed(self, offset=0, dim1=-2, dim2=-1)", diag_embed);
    PIXEL_SHUFFLE = Op::new("pixel_shuffle(self, upscale_factor)", |args| shuffle_pixels(args, "upscale_factor"));
    PIXEL_UNSHUFFLE =
        Op::new("pixel_unshuffle(self, downscale_factor)", |args| shuffle_pixels(args, "downscale_factor"));
    IM2COL = Op::new("im2col(self, kernel_size, dilation, padding, stride)", im2col);
    COL2IM = Op::new("col2im(self, output_size, kernel_size, dilation, padding, stride)", col2im);
}
