//! Ops that resample an image one dimension at a time: upsampling, adaptive pooling, and padding by its own edges.
//!
//! Along a dimension, each is a list of *taps*. A gradient is the same list read the other way.

use super::operands::LONGEST_LISTED;
use crate::dispatch::{Args, Op, ops};
use crate::error::ensure;
use crate::shape::{self, Shape};
use crate::{DType, Result, Tensor};

/// The sharpness of PyTorch's bicubic filter.
const CUBIC: f64 = -0.75;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Nearest,
    NearestExact,
    Linear,
    Cubic,
    Average,
    Reflect,
    Replicate,
}

struct Axis {
    from: i64,
    to: i64,
    /// How many input positions an output position covers.
    ratio: f64,
    aligns_corners: bool,
    padding: i64,
    /// PyTorch works out positions in `f32`, unless it interpolates `f64`.
    is_single: bool,
}

/// The input positions that make an output position, each with its weight.
fn taps(method: Method, axis: &Axis, at: i64) -> Vec<(i64, f64)> {
    let (last, place) = (axis.from - 1, at as f64);
    let rounded = |x: f64| if axis.is_single { f64::from(x as f32) } else { x };
    let ratio = rounded(axis.ratio);
    let centre = rounded(if axis.aligns_corners { ratio * place } else { ratio * (place + 0.5) - 0.5 });
    let found = match method {
        Method::Nearest if axis.to == axis.from => vec![(at, 1.0)],
        Method::Nearest if axis.to == 2 * axis.from => vec![(at / 2, 1.0)],
        Method::Nearest => vec![(rounded(ratio * place) as i64, 1.0)],
        Method::NearestExact => vec![(rounded(ratio * (place + 0.5)) as i64, 1.0)],
        Method::Linear if axis.to == axis.from => vec![(at, 1.0)],
        Method::Linear => {
            let left = (centre as i64).clamp(0, last);
            let share = (centre - left as f64).clamp(0.0, 1.0);
            vec![(left, 1.0 - share), (left + 1, share)]
        }
        Method::Cubic => {
            let left = (centre.floor() as i64).clamp(-1, last);
            let share = (centre - left as f64).clamp(0.0, 1.0);
            let near = |x: f64| ((CUBIC + 2.0) * x - (CUBIC + 3.0)) * x * x + 1.0;
            let far = |x: f64| ((CUBIC * x - 5.0 * CUBIC) * x + 8.0 * CUBIC) * x - 4.0 * CUBIC;
            (left - 1..).zip([far(share + 1.0), near(share), near(1.0 - share), far(2.0 - share)]).collect()
        }
        Method::Average => {
            let (start, end) = (at * axis.from / axis.to, ((at + 1) * axis.from + axis.to - 1) / axis.to);
            (start..end).map(|source| (source, 1.0 / (end - start) as f64)).collect()
        }
        Method::Reflect => vec![(last - (last - (at - axis.padding).abs()).abs(), 1.0)],
        Method::Replicate => vec![(at - axis.padding, 1.0)],
    };
    found.into_iter().map(|(source, weight)| (source.clamp(0, last), weight)).collect()
}

/// The last `count` dimensions of the forward op.
fn axes(args: &Args, method: Method, count: usize, dtype: DType) -> Result<Vec<Axis>> {
    let last = |sizes: Shape| {
        ensure!(sizes.len() >= count, "it needs {count} dimensions to resample");
        Ok(Shape::from_slice(&sizes[sizes.len() - count..]))
    };
    let from = last(if args.has("self") { args.shape("self")?.into() } else { args.ints("input_size")? })?;
    let mut padding = args.ints("padding")?;
    let to = match method {
        Method::Reflect | Method::Replicate => {
            let is_sound =
                padding.len() == 2 * count && padding.iter().all(|width| width.unsigned_abs() < LONGEST_LISTED as u64);
            ensure!(is_sound, "{padding:?} is no padding for {count} dimensions");
            let sides = padding.chunks(2).rev().zip(&from);
            let fits = method != Method::Reflect || sides.clone().all(|(side, &size)| side[0].max(side[1]) < size);
            ensure!(fits, "the padding must be less than the size");
            sides.map(|(side, size)| size + side[0] + side[1]).collect()
        }
        _ if args.has("output_size") => last(args.ints("output_size")?)?,
        _ => last(args.shape("grad_output")?.into())?,
    };
    padding.resize(2 * count, 0);
    ensure!(from.iter().chain(&to).all(|size| (1..LONGEST_LISTED).contains(size)), "{from:?} cannot become {to:?}");
    let scale_names = if count == 1 { &["scales"] } else { &["scales_d", "scales_h", "scales_w"][3 - count..] };
    let axis = |at: usize| {
        let (from, to, aligns_corners) = (from[at], to[at], args.flag("align_corners"));
        let ratio = match args.float_or(scale_names[at], 0.0) {
            _ if aligns_corners => {
                if to > 1 {
                    (from - 1) as f64 / (to - 1) as f64
                } else {
                    0.0
                }
            }
            scale if scale > 0.0 => 1.0 / scale,
            _ => from as f64 / to as f64,
        };
        let is_single = dtype != DType::F64 || matches!(method, Method::Nearest | Method::NearestExact);
        Axis { from, to, ratio, aligns_corners, padding: padding[2 * (count - 1 - at)], is_single }
    };
    Ok((0..count).map(axis).collect())
}

fn resample(args: &Args, method: Method, count: usize) -> Result<Tensor> {
    let (is_backward, name) = if args.has("grad_output") { (true, "grad_output") } else { (false, "self") };
    let mut image = args.tensor(name)?.widened()?;
    ensure!(image.rank() > count, "it needs more than {count} dimensions");
    let is_weighted = matches!(method, Method::Linear | Method::Cubic | Method::Average);
    ensure!(image.dtype().is_float() || !is_weighted, "{name} must have a float dtype");
    for (dim, axis) in (image.rank() - count..).zip(axes(args, method, count, image.dtype())?) {
        let listed = (0..axis.to)
            .flat_map(|at| taps(method, &axis, at).into_iter().map(move |(source, weight)| (source, (at, weight))));
        let (sources, (targets, weights)): (Vec<i64>, (Vec<i64>, Vec<f64>)) = listed.unzip();
        let (read, written, old, new) =
            if is_backward { (targets, sources, axis.to, axis.from) } else { (sources, targets, axis.from, axis.to) };
        ensure!(image.shape()[dim] == old, "{name} must have size {old} along dimension {dim}");
        let mut terms = image.index_select(dim as i64, &args.indices(&read)?)?;
        if is_weighted {
            let shape = shape::line(image.rank(), dim, weights.len() as i64);
            let singles: Vec<f32> = weights.iter().map(|&weight| weight as f32).collect();
            terms = terms.mul(match image.dtype() {
                DType::F64 => Tensor::from_slice(&weights, &shape, &args.device)?,
                _ => Tensor::from_slice(&singles, &shape, &args.device)?,
            })?;
        }
        let zeros = Tensor::zeros(&shape::with_size(image.shape(), dim, new), image.dtype(), &args.device)?;
        image = zeros.index_add(dim as i64, &args.indices(&written)?, &terms)?;
    }
    args.like(name, image)
}

/// An op's name has the number of dimensions.
fn resampling(schema: &'static str, method: Method) -> Op {
    let count = (1..=3).find(|count| schema.contains(&format!("{count}d"))).unwrap_or(1);
    Op::new(schema, move |args| resample(args, method, count))
}

ops! {
    NEAREST_1D = resampling("upsample_nearest1d(self, output_size, scales=None)", Method::Nearest);
    NEAREST_1D_BACKWARD =
        resampling("upsample_nearest1d_backward(grad_output, output_size, input_size, scales=None)", Method::Nearest);
    NEAREST_2D = resampling("upsample_nearest2d(self, output_size, scales_h=None, scales_w=None)", Method::Nearest);
    NEAREST_2D_BACKWARD = resampling(
        "upsample_nearest2d_backward(grad_output, output_size, input_size, scales_h=None, scales_w=None)",
        Method::Nearest,
    );
    NEAREST_3D = resampling(
        "upsample_nearest3d(self, output_size, scales_d=None, scales_h=None, scales_w=None)",
        Method::Nearest,
    );
    NEAREST_3D_BACKWARD = resampling(
        "upsample_nearest3d_backward(grad_output, output_size, input_size, scales_d=None, \
         scales_h=None, scales_w=None)",
        Method::Nearest,
    );
    NEAREST_EXACT_1D = resampling("_upsample_nearest_exact1d(self, output_size, scales=None)", Method::NearestExact);
    NEAREST_EXACT_1D_BACKWARD = resampling(
        "_upsample_nearest_exact1d_backward(grad_output, output_size, input_size, scales=None)",
        Method::NearestExact,
    );
    NEAREST_EXACT_2D =
        resampling("_upsample_nearest_exact2d(self, output_size, scales_h=None, scales_w=None)", Method::NearestExact);
    NEAREST_EXACT_2D_BACKWARD = resampling(
        "_upsample_nearest_exact2d_backward(grad_output, output_size, input_size, scales_h=None, \
         scales_w=None)",
        Method::NearestExact,
    );
    NEAREST_EXACT_3D = resampling(
        "_upsample_nearest_exact3d(self, output_size, scales_d=None, scales_h=None, scales_w=None)",
        Method::NearestExact,
    );
    NEAREST_EXACT_3D_BACKWARD = resampling(
        "_upsample_nearest_exact3d_backward(grad_output, output_size, input_size, scales_d=None, \
         scales_h=None, scales_w=None)",
        Method::NearestExact,
    );
    LINEAR_1D = resampling("upsample_linear1d(self, output_size, align_corners, scales=None)", Method::Linear);
    LINEAR_1D_BACKWARD = resampling(
        "upsample_linear1d_backward(grad_output, output_size, input_size, align_corners, scales=None)",
        Method::Linear,
    );
    BILINEAR_2D = resampling(
        "upsample_bilinear2d(self, output_size, align_corners, scales_h=None, scales_w=None)",
        Method::Linear,
    );
    BILINEAR_2D_BACKWARD = resampling(
        "upsample_bilinear2d_backward(grad_output, output_size, input_size, align_corners, \
         scales_h=None, scales_w=None)",
        Method::Linear,
    );
    TRILINEAR_3D = resampling(
        "upsample_trilinear3d(self, output_size, align_corners, scales_d=None, scales_h=None, \
         scales_w=None)",
        Method::Linear,
    );
    TRILINEAR_3D_BACKWARD = resampling(
        "upsample_trilinear3d_backward(grad_output, output_size, input_size, align_corners, \
         scales_d=None, scales_h=None, scales_w=None)",
        Method::Linear,
    );
    BICUBIC_2D =
        resampling("upsample_bicubic2d(self, output_size, align_corners, scales_h=None, scales_w=None)", Method::Cubic);
    BICUBIC_2D_BACKWARD = resampling(
        "upsample_bicubic2d_backward(grad_output, output_size, input_size, align_corners, \
         scales_h=None, scales_w=None)",
        Method::Cubic,
    );

    AVERAGE_2D = resampling("_adaptive_avg_pool2d(self, output_size)", Method::Average);
    AVERAGE_2D_BACKWARD = resampling("_adaptive_avg_pool2d_backward(grad_output, self)", Method::Average);
    AVERAGE_3D = resampling("_adaptive_avg_pool3d(self, output_size)", Method::Average);
    AVERAGE_3D_BACKWARD = resampling("_adaptive_avg_pool3d_backward(grad_output, self)", Method::Average);

    REFLECT_1D = resampling("reflection_pad1d(self, padding)", Method::Reflect);
    REFLECT_1D_BACKWARD = resampling("reflection_pad1d_backward(grad_output, self, padding)", Method::Reflect);
    REFLECT_2D = resampling("reflection_pad2d(self, padding)", Method::Reflect);
    REFLECT_2D_BACKWARD = resampling("reflection_pad2d_backward(grad_output, self, padding)", Method::Reflect);
    REFLECT_3D = resampling("reflection_pad3d(self, padding)", Method::Reflect);
    REFLECT_3D_BACKWARD = resampling("reflection_pad3d_backward(grad_output, self, padding)", Method::Reflect);
    REPLICATE_1D = resampling("replication_pad1d(self, padding)", Method::Replicate);
    REPLICATE_1D_BACKWARD = resampling("replication_pad1d_backward(grad_output, self, padding)", Method::Replicate);
    REPLICATE_2D = resampling("replication_pad2d(self, padding)", Method::Replicate);
    REPLICATE_2D_BACKWARD = resampling("replication_pad2d_backward(grad_output, self, padding)", Method::Replicate);
    REPLICATE_3D = resampling("replication_pad3d(self, padding)", Method::Replicate);
    REPLICATE_3D_BACKWARD = resampling("replication_pad3d_backward(grad_output, self, padding)", Method::Replicate);
}
