//! Sampling an image or a volume at the points of a grid, and the grid of an affine map.
//!
//! A point that is not finite is treated as CUDA's kernels treat it.

use crate::dispatch::{Args, Op, ops};
use crate::error::{ensure, error};
use crate::ops::promotion::wide;
use crate::tensor::class_of;
use crate::{DType, Result, Tensor, launch};
use gradtape_kernels::{Class, Combine, Expr};

/// The parameter of the cubic convolution.
const SHARPNESS: f64 = -0.75;
/// Where a point goes that has no place: so far out that none of its neighbours is inside.
const NOWHERE: f64 = -100.0;

#[derive(Clone, Copy, PartialEq)]
enum Interpolation {
    Linear,
    Nearest,
    Cubic,
}

#[derive(Clone, Copy, PartialEq)]
enum Padding {
    Zeros,
    Border,
    Reflection,
}

/// cuDNN's ops have no options, and align the corners.
fn aligns_corners(args: &Args) -> bool {
    args.flag("align_corners") || !args.has("align_corners")
}

/// How one coordinate of the points reads one dimension of the input.
#[derive(Clone, Copy)]
struct Axis {
    size: f64,
    interpolation: Interpolation,
    padding: Padding,
    aligns_corners: bool,
}

impl Axis {
    fn neighbours(self) -> i32 {
        match self.interpolation {
            Interpolation::Nearest => 1,
            Interpolation::Linear => 2,
            Interpolation::Cubic => 4,
        }
    }

    /// The pixels from -1 to 1.
    fn span(self) -> f64 {
        if self.aligns_corners { self.size - 1.0 } else { self.size }
    }

    /// A place in pixels as the padding moves it, and the derivative of that.
    fn padded(self, mut place: Expr<'_>) -> [Expr<'_>; 2] {
        let (mut slope, last) = (place.like(1.0), self.size - 1.0);
        if self.padding == Padding::Reflection {
            let edge = if self.aligns_corners { 0.0 } else { -0.5 };
            let distance = (place - edge).abs();
            let (rest, is_mirrored) = (distance % self.span(), ((distance / self.span()).floor() % 2.0).eq(1.0));
            slope = slope.unless(is_mirrored ^ place.lt(edge), -1.0);
            place = rest.unless(is_mirrored, self.span() - rest) + edge;
        }
        if self.padding != Padding::Zeros {
            slope = slope.unless(!(place.gt(0.0) & place.lt(last)), 0.0);
            place = place.unless(!place.gt(0.0), 0.0).min(last);
        }
        [place.unless(!place.abs().lt(f64::from(i32::MAX)), NOWHERE), slope]
    }

    /// The position of a point's neighbour, which may lie outside, its weight, and the derivative of that.
    fn neighbour(self, point: Expr<'_>, number: i32) -> [Expr<'_>; 3] {
        let place = match self.aligns_corners {
            true => (point + 1.0) / 2.0 * self.span(),
            false => ((point + 1.0) * self.span() - 1.0) / 2.0,
        };
        let [position, weight, slope] = match self.interpolation {
            Interpolation::Nearest => [self.padded(place)[0].round(), place.like(1.0), place.like(0.0)],
            Interpolation::Linear => match (self.padded(place), number) {
                ([place, slope], 0) => [place.floor(), place.floor() + 1.0 - place, -slope],
                ([place, slope], _) => [place.floor() + 1.0, place - place.floor(), slope],
            },
            Interpolation::Cubic => {
                let (offset, a) = (f64::from(number - 1), SHARPNESS);
                let x = (place - place.floor() - offset).abs();
                let [weight, slope] = match number {
                    1 | 2 => [((a + 2.0) * x - (a + 3.0)) * x * x + 1.0, (3.0 * (a + 2.0) * x - 2.0 * (a + 3.0)) * x],
                    _ => [((a * x - 5.0 * a) * x + 8.0 * a) * x - 4.0 * a, (3.0 * a * x - 10.0 * a) * x + 8.0 * a],
                };
                [self.padded(place.floor() + offset)[0], weight, if number < 2 { slope } else { -slope }]
            }
        };
        [position, weight, slope * (self.span() / 2.0)]
    }
}

/// One neighbour of every point, along some of the axes. Each tensor is `[batch, 1, points]`.
#[derive(Clone)]
struct Neighbour {
    /// In the flattened image. It is negative outside.
    position: Tensor,
    weight: Tensor,
    /// The derivatives of the weight by the coordinates so far, if they are wanted.
    slopes: Vec<Tensor>,
}

struct Sampler {
    /// `[batch, channels, pixels]`.
    image: Tensor,
    /// `[batch, 1, points, coordinates]`. The first coordinate goes along the last dimension of the input.
    points: Tensor,
    axes: Vec<Axis>,
    /// That of the result.
    shape: Vec<i64>,
}

impl Sampler {
    fn new(args: &Args, input: &str, rank: usize) -> Result<Sampler> {
        let (image, grid) = (args.wide(input)?, args.wide("grid")?);
        ensure!(image.rank() == rank + 2 && grid.rank() == rank + 2, "both tensors must have {} dimensions", rank + 2);
        let ((leading, sizes), places) = (image.shape().split_at(2), &grid.shape()[1..=rank]);
        let fits = grid.size(0)? == leading[0] && grid.size(-1)? == rank as i64;
        ensure!(fits, "the grid must have {rank} coordinates for each point, and the input's batch");
        ensure!(!sizes.contains(&0), "the input has no pixels");
        ensure!(args.layout(input)?.dtype == args.layout("grid")?.dtype, "both tensors must have one dtype");
        let interpolation = match args.int_or("interpolation_mode", 0)? {
            0 => Interpolation::Linear,
            1 => Interpolation::Nearest,
            2 => Interpolation::Cubic,
            other => return Err(error!("there is no interpolation_mode {other}")),
        };
        let padding = match args.int_or("padding_mode", 0)? {
            0 => Padding::Zeros,
            1 => Padding::Border,
            2 => Padding::Reflection,
            other => return Err(error!("there is no padding_mode {other}")),
        };
        let axis =
            |&size: &i64| Axis { size: size as f64, interpolation, padding, aligns_corners: aligns_corners(args) };
        Ok(Sampler {
            image: image.flatten(2, -1)?,
            points: grid.flatten(1, -2)?.unsqueeze(1)?,
            axes: sizes.iter().rev().map(axis).collect(),
            shape: [leading, places].concat(),
        })
    }

    fn neighbours(&self, with_slopes: bool) -> Result<Vec<Neighbour>> {
        let (dtype, device, shape) = (self.image.dtype(), self.image.device(), &self.points.shape()[..3]);
        let (position, weight) = (Tensor::zeros(&[], DType::I64, device)?, Tensor::ones(&[], dtype, device)?);
        let (mut all, mut stride) = (vec![Neighbour { position, weight, slopes: Vec::new() }], 1.0);
        for (coordinate, axis) in (0..).zip(&self.axes) {
            let (points, known) = (self.points.select(3, coordinate)?, std::mem::take(&mut all));
            for number in 0..axis.neighbours() {
                let [step, weight, slope] = [DType::I64, dtype, dtype].map(|it| Tensor::unwritten(shape, it, device));
                let [step, weight, slope] = [step?, weight?, slope?];
                launch::store([&step, &weight, &slope], [&points], |[point]| {
                    let [position, weight, slope] = axis.neighbour(point, number);
                    let position = position.cast(Class::I64);
                    [position.unless(position.ge(axis.size), -1.0), weight, slope]
                })?;
                for earlier in &known {
                    let position = launch::compute([&earlier.position, &step], DType::I64, |[start, step]| {
                        (start + step * stride).unless(start.lt(0.0) | step.lt(0.0), -1.0)
                    })?;
                    let slopes = earlier.slopes.iter().map(|other| other.mul(&weight));
                    let slopes =
                        slopes.chain(with_slopes.then(|| earlier.weight.mul(&slope))).collect::<Result<_>>()?;
                    all.push(Neighbour { position, weight: earlier.weight.mul(&weight)?, slopes });
                }
            }
            stride *= axis.size;
        }
        Ok(all)
    }

    /// Of a neighbour in each channel. One that lies outside gets the first pixel.
    fn index(&self, neighbour: &Neighbour) -> Result<Tensor> {
        neighbour.position.clamp_min(0)?.expand(&[-1, self.image.size(1)?, -1])
    }

    fn values(&self, neighbour: &Neighbour) -> Result<Tensor> {
        let values = launch::gather(&self.image, 2, &self.index(neighbour)?)?;
        launch::compute([&values, &neighbour.position], values.dtype(), |[x, at]| x.unless(at.lt(0.0), 0.0))
    }
}

fn sample(args: &Args, input: &str, rank: usize) -> Result<Tensor> {
    let sampler = Sampler::new(args, input, rank)?;
    let sum = Tensor::zeros(&sampler.shape, sampler.image.dtype(), &args.device)?.flatten(2, -1)?;
    for neighbour in sampler.neighbours(false)? {
        sum.addcmul_(&sampler.values(&neighbour)?, &neighbour.weight, 1)?;
    }
    args.like(input, sum.view(&sampler.shape)?)
}

fn sample_backward(args: &Args, input: &str, rank: usize) -> Result<[Option<Tensor>; 2]> {
    let (sampler, grad) = (Sampler::new(args, input, rank)?, args.wide("grad_output")?);
    ensure!(grad.shape() == sampler.shape, "grad_output must have shape {:?}", sampler.shape);
    let (grad, dtype) = (grad.flatten(2, -1)?, sampler.image.dtype());
    let wants_image = args.wants("output_mask", 0) || !args.has("output_mask");
    let (of_image, of_points) =
        (wants_image.then(|| sampler.image.zeros_like()).transpose()?, sampler.points.zeros_like()?);
    for neighbour in sampler.neighbours(sampler.axes[0].interpolation != Interpolation::Nearest)? {
        if let Some(of_image) = &of_image {
            let inputs = [&grad, &neighbour.weight, &neighbour.position];
            let share = launch::compute(inputs, dtype, |[grad, weight, at]| (grad * weight).unless(at.lt(0.0), 0.0))?;
            launch::scatter(Combine::Add, &share, 2, &sampler.index(&neighbour)?, of_image)?;
        }
        let inputs = [&grad, &sampler.values(&neighbour)?, &neighbour.position];
        let of_weight =
            launch::total(inputs, &[false, true, false], dtype, |[grad, x, at]| (grad * x).unless(at.lt(0.0), 0.0))?;
        for (coordinate, slope) in (0..).zip(&neighbour.slopes) {
            of_points.select(3, coordinate)?.addcmul_(&of_weight, slope, 1)?;
        }
    }
    let shaped = |name, grad: Tensor| args.like(name, grad.view(args.shape(name)?)?);
    Ok([of_image.map(|grad| shaped(input, grad)).transpose()?, Some(shaped("grid", of_points)?)])
}

/// The centres of all pixels, each with a 1 after its coordinates: `[batch, pixels, coordinates + 1]`.
fn centres(args: &Args, batch: i64, sizes: &[i64], dtype: DType) -> Result<Tensor> {
    let (rank, class) = (sizes.len(), class_of(wide(dtype)));
    let all = launch::generate(&[sizes, &[rank as i64 + 1]].concat(), dtype, &args.device, |builder| {
        sizes.iter().enumerate().fold(builder.float(1.0, class), |others, (dim, &size)| {
            let (last, at) = (size as f64 - 1.0, builder.coordinate(dim as u8).cast(class));
            let centre = (at * 2.0 - last) / if aligns_corners(args) { last.max(1.0) } else { size as f64 };
            others.unless(builder.coordinate(rank as u8).eq((rank - 1 - dim) as f64), centre)
        })
    })?;
    all.flatten(0, -2)?.expand(&[batch, -1, -1])
}

/// The batch, and the sizes after the channels.
fn grid_size(args: &Args) -> Result<(i64, Vec<i64>)> {
    if !args.has("size") {
        return Ok((args.int("N")?, vec![args.int("H")?, args.int("W")?]));
    }
    let size = args.ints("size")?;
    ensure!(matches!(size.len(), 4 | 5), "size must be that of a batch of images or volumes");
    Ok((size[0], size[2..].to_vec()))
}

fn affine_grid(args: &Args) -> Result<Tensor> {
    let (theta, (batch, sizes)) = (args.float_tensor("theta")?, grid_size(args)?);
    let grid = centres(args, batch, &sizes, theta.dtype())?.bmm(&theta.transpose(1, 2)?)?;
    grid.view(&[&[batch], &sizes[..], &[sizes.len() as i64]].concat())
}

fn affine_grid_backward(args: &Args) -> Result<Tensor> {
    let (grad, (batch, sizes)) = (args.float_tensor("grad")?, grid_size(args)?);
    ensure!(grad.shape() == [batch, sizes[0], sizes[1], 2], "grad must have the shape of the grid");
    grad.flatten(1, 2)?.transpose(1, 2)?.bmm(&centres(args, batch, &sizes, grad.dtype())?)
}

ops! {
    SAMPLE_2D = Op::new("grid_sampler_2d(input, grid, interpolation_mode, padding_mode, align_corners)", |args| {
        sample(args, "input", 2)
    });

    SAMPLE_3D = Op::new("grid_sampler_3d(input, grid, interpolation_mode, padding_mode, align_corners)", |args| {
        sample(args, "input", 3)
    });

    SAMPLE_2D_BACKWARD = Op::new(
        "grid_sampler_2d_backward(grad_output, input, grid, interpolation_mode, padding_mode, align_corners, \
         output_mask)",
        |args| sample_backward(args, "input", 2),
    );

    SAMPLE_3D_BACKWARD = Op::new(
        "grid_sampler_3d_backward(grad_output, input, grid, interpolation_mode, padding_mode, align_corners, \
         output_mask)",
        |args| sample_backward(args, "input", 3),
    );

    CUDNN_SAMPLE = Op::new("cudnn_grid_sampler(self, grid)", |args| sample(args, "self", 2));

    CUDNN_SAMPLE_BACKWARD =
        Op::new("cudnn_grid_sampler_backward(self, grid, grad_output)", |args| sample_backward(args, "self", 2));

    AFFINE = Op::new("affine_grid_generator(theta, size, align_corners)", affine_grid);
    CUDNN_AFFINE = Op::new("cudnn_affine_grid_generator(theta, N, C, H, W)", affine_grid);
    CUDNN_AFFINE_BACKWARD = Op::new("cudnn_affine_grid_generator_backward(grad, N, C, H, W)", affine_grid_backward);
}
