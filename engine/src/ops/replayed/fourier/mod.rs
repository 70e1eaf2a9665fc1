//! Fourier transforms. They run on the host in `f64`, with `libm`'s sines, so they give the same bits everywhere.

mod plan;

use super::on_host::stored;
use crate::dispatch::{Args, Op, ops};
use crate::error::{ensure, error};
use crate::shape::{self, Shape};
use crate::tensor::class_of;
use crate::{DType, Result, Tensor, launch};
use plan::{Number, Plan, conj};
use std::f64::consts::TAU;
use std::sync::LazyLock;

/// A tensor on the host, in row-major order.
struct Signal {
    shape: Shape,
    values: Vec<Number>,
    /// That of its parts.
    dtype: DType,
    /// The product of the lengths that have been transformed.
    points: f64,
}

impl Signal {
    /// `self`, and the dimensions to transform.
    fn of(args: &Args) -> Result<(Signal, Vec<usize>)> {
        let (input, dims) = (args.float_tensor("self")?, args.ints("dim")?);
        ensure!(input.rank() > 0, "a scalar has no dimension to transform");
        shape::dim_mask(&dims, input.rank())?;
        let dims = dims.iter().map(|&dim| shape::wrap_dim(dim, input.rank())).collect::<Result<Vec<_>>>()?;
        ensure!(dims.iter().all(|&dim| input.shape()[dim] > 0), "a transform needs at least one point");
        args.check_room(&[input.numel(), 2, size_of::<Number>() as i64])?;
        let values = if input.dtype().is_complex() {
            let [re, im] = input.parts().map(|part| part.to_vec::<f64>());
            re?.into_iter().zip(im?).map(Number::from).collect()
        } else {
            input.to_vec()?.into_iter().map(|re| [re, 0.0]).collect()
        };
        Ok((Signal { shape: input.shape().into(), values, dtype: input.dtype().component(), points: 1.0 }, dims))
    }

    /// Replaces each line along `dim` by the first `kept` values that `change` makes of it, with a plan for `length`.
    fn transform(
        &mut self,
        args: &Args,
        dim: usize,
        [length, kept]: [i64; 2],
        change: impl Fn(&Plan, &mut Vec<Number>),
    ) -> Result<()> {
        let size = std::mem::replace(&mut self.shape[dim], kept) as usize;
        self.points *= length as f64;
        if self.values.is_empty() {
            return Ok(());
        }
        args.check_room(&[length, Plan::MOST_NUMBERS, size_of::<Number>() as i64])?;
        let (plan, kept, mut line) = (Plan::new(length as usize), kept as usize, Vec::new());
        let stride = self.shape[dim + 1..].iter().product::<i64>() as usize;
        let mut changed = vec![[0.0; 2]; self.values.len() / size * kept];
        for (from, into) in self.values.chunks_exact(size * stride).zip(changed.chunks_exact_mut(kept * stride)) {
            for start in 0..stride {
                line.clear();
                line.extend(from[start..].iter().step_by(stride));
                change(&plan, &mut line);
                into[start..].iter_mut().step_by(stride).zip(&line).for_each(|(place, value)| *place = *value);
            }
        }
        self.values = changed;
        Ok(())
    }

    fn transform_all(&mut self, args: &Args, dims: &[usize]) -> Result<()> {
        dims.iter().try_for_each(|&dim| self.transform(args, dim, [self.shape[dim]; 2], Plan::run))
    }

    /// Between two of these, a forward transform is an inverse one.
    fn conjugate(&mut self) {
        self.values.iter_mut().for_each(|value| *value = conj(*value));
    }

    /// The real or the imaginary part, normalised.
    fn part(&self, args: &Args, part: usize) -> Result<Tensor> {
        let divisor = match args.int("normalization")? {
            0 => 1.0,
            1 => self.points.sqrt(),
            2 => self.points,
            other => return Err(error!("there is no normalization {other}")),
        };
        stored(args, self.values.iter().map(|value| value[part] / divisor), &self.shape, self.dtype)
    }

    fn whole(&self, args: &Args) -> Result<Tensor> {
        launch::join(&self.part(args, 0)?, &self.part(args, 1)?)
    }
}

/// The frequencies at which the spectrum of a real signal is real.
fn clear_imaginary_ends(line: &mut [Number]) {
    line[0][1] = 0.0;
    if line.len().is_multiple_of(2) {
        line[line.len() / 2][1] = 0.0;
    }
}

/// The last of the dimensions is the one of which a spectrum may have only half.
fn split_halved(dims: &[usize]) -> Result<(&usize, &[usize])> {
    dims.split_last().ok_or_else(|| error!("it needs a dimension to transform"))
}

fn real_to_complex(args: &Args) -> Result<Tensor> {
    let (mut signal, dims) = Signal::of(args)?;
    let (&last, others) = split_halved(&dims)?;
    let length = signal.shape[last];
    signal.transform(
        args,
        last,
        [length, if args.flag("onesided") { length / 2 + 1 } else { length }],
        |plan, line| {
            plan.run(line);
            clear_imaginary_ends(line);
        },
    )?;
    signal.transform_all(args, others)?;
    signal.whole(args)
}

fn complex_to_real(args: &Args) -> Result<Tensor> {
    let ((mut signal, dims), length) = (Signal::of(args)?, args.int("last_dim_size")?);
    let (&last, others) = split_halved(&dims)?;
    let half = length / 2 + 1;
    ensure!(length > 0 && half <= signal.shape[last], "{} frequencies do not make {length} points", signal.shape[last]);
    signal.conjugate();
    signal.transform_all(args, others)?;
    signal.transform(args, last, [length; 2], |plan, line| {
        line.truncate(half as usize);
        for mirrored in (1..=(length - half) as usize).rev() {
            line.push(conj(line[mirrored]));
        }
        clear_imaginary_ends(line);
        plan.run(line);
    })?;
    signal.part(args, 0)
}

fn complex_to_complex(args: &Args) -> Result<Tensor> {
    let (mut signal, dims) = Signal::of(args)?;
    if args.flag("forward") {
        signal.transform_all(args, &dims)?;
    } else {
        signal.conjugate();
        signal.transform_all(args, &dims)?;
        signal.conjugate();
    }
    signal.whole(args)
}

/// The frequencies of a spectrum's elements, or of those of its first half.
fn frequencies(args: &Args, is_halved: bool) -> Result<Tensor> {
    let (length, dtype) = (args.int("n")?, args.dtype_or(DType::F32));
    ensure!(length >= 0 && dtype.is_float(), "it takes a number of points, and gives floats");
    let (count, step) = (if is_halved { length / 2 + 1 } else { length }, 1.0 / (length as f64 * args.float("d")?));
    launch::generate(&[count], dtype, &args.device, |builder| {
        let at = builder.coordinate(0);
        let at = if is_halved { at } else { at.unless((at * 2.0).ge(length as f64), at - length as f64) };
        at.cast(class_of(dtype)) * step
    })
}

/// A raised cosine, which an STFT lays over each frame. `mean` is its value a quarter of the way in.
fn window(schema: &'static str, mean: f64) -> Op {
    Op::new(schema, move |args| {
        let (length, dtype) = (args.int("window_length")?, args.dtype_or(DType::F32));
        ensure!(dtype.is_float(), "a window needs a float dtype");
        let period = length as f64 - if args.flag("periodic") || !args.has("periodic") { 0.0 } else { 1.0 };
        launch::generate(&[length], dtype, &args.device, |builder| {
            let at = builder.coordinate(0).cast(class_of(dtype));
            if length == 1 { at.like(1.0) } else { (at * (TAU / period)).cos() * (mean - 1.0) + mean }
        })
    })
}

static C2C: LazyLock<Op> = LazyLock::new(|| Op::new("_fft_c2c(self, dim, normalization, forward)", complex_to_complex));
static C2R: LazyLock<Op> =
    LazyLock::new(|| Op::new("_fft_c2r(self, dim, normalization, last_dim_size)", complex_to_real));

pub(super) static OF_COMPLEX: &[&LazyLock<Op>] = &[&C2C, &C2R];

ops! {
    R2C = Op::new("_fft_r2c(self, dim, normalization, onesided)", real_to_complex);
    FREQUENCIES = Op::new("fft_fftfreq(n, d=1.0, *, dtype=None)", |args| frequencies(args, false));
    HALF_FREQUENCIES = Op::new("fft_rfftfreq(n, d=1.0, *, dtype=None)", |args| frequencies(args, true));
    HANN = window("hann_window(window_length, *, dtype=None)", 0.5);
    HANN_PERIODIC = window("hann_window.periodic(window_length, periodic, *, dtype=None)", 0.5);
    HAMMING = window("hamming_window(window_length, *, dtype=None)", 0.54);
    HAMMING_PERIODIC = window("hamming_window.periodic(window_length, periodic, *, dtype=None)", 0.54);
}
