//! Ops that move values and compute nothing.

use super::factories;
use super::methods::methods;
use super::promotion::{promote, wide};
use super::views::{DIAGONAL, SELECT, SLICE, narrowed};
use crate::dispatch::{Args, Op, Value, apply, call, ops};
use crate::error::{ensure, error};
use crate::launch::{self, Exprs};
use crate::shape::{self, Shape, wrap_dim};
use crate::{DType, Number, Operand, Result, Tensor};

pub(super) fn part(tensor: &Tensor, dim: usize, start: i64, length: i64) -> Tensor {
    tensor.with_layout(narrowed(tensor.layout().clone(), dim, start, length))
}

pub(super) fn check_single_value(args: &Args) -> Result<()> {
    let is_single = args.value("value").as_tensor().is_none_or(|value| value.rank() == 0);
    ensure!(is_single, "value must be a number, or a tensor with no dimensions");
    Ok(())
}

fn fill(args: &Args) -> Result<Tensor> {
    let (target, value) = (args.input()?, args.value("value"));
    match value.as_tensor() {
        Some(value) => check_single_value(args).and_then(|()| launch::copy(value, target))?,
        None => factories::fill(target, value)?,
    }
    Ok(target.clone())
}

/// PyTorch lets a tensor of shape `[0]` join any other.
fn is_placeholder(shape: &[i64]) -> bool {
    shape == [0]
}

fn concatenate(tensors: &[&Tensor], dim: i64) -> Result<Tensor> {
    let dtype =
        tensors.iter().map(|tensor| tensor.dtype()).reduce(promote).ok_or_else(|| error!("the list is empty"))?;
    let parts = || tensors.iter().filter(|tensor| !is_placeholder(tensor.shape()));
    let Some(first) = parts().next() else { return Tensor::unwritten(&[0], dtype, tensors[0].device()) };
    ensure!(first.rank() > 0, "scalars cannot be joined: use stack");
    let dim = wrap_dim(dim, first.rank())?;
    let fits = |other: &&Tensor| shape::with_size(other.shape(), dim, 0) == shape::with_size(first.shape(), dim, 0);
    ensure!(parts().all(fits), "the shapes must agree except along dimension {dim}");
    let length = parts().fold(0i64, |length, tensor| length.saturating_add(tensor.shape()[dim]));
    let (output, mut start) =
        (Tensor::unwritten(&shape::with_size(first.shape(), dim, length), dtype, first.device())?, 0);
    for tensor in parts() {
        launch::copy(tensor, &part(&output, dim, start, tensor.shape()[dim]))?;
        start += tensor.shape()[dim];
    }
    Ok(output)
}

/// `widths` has the padding before and after each dimension, from the last. A negative one cuts.
pub(super) fn padded(input: &Tensor, widths: &[i64], value: &Value) -> Result<Tensor> {
    ensure!(
        widths.len().is_multiple_of(2) && widths.len() / 2 <= input.rank(),
        "{widths:?} is no padding for its dimensions"
    );
    let sides = || (0..input.rank()).rev().zip(widths.chunks_exact(2));
    let (mut shape, mut kept) = (Shape::from_slice(input.shape()), input.clone());
    for (dim, side) in sides() {
        let remaining = shape[dim].saturating_add(side[0].min(0)).saturating_add(side[1].min(0));
        ensure!(remaining >= 0, "{widths:?} cuts off more than there is");
        kept = part(&kept, dim, -side[0].min(0), remaining);
        shape[dim] = remaining.saturating_add(side[0].max(0)).saturating_add(side[1].max(0));
    }
    let output = factories::filled(&shape, value, input.dtype(), input.device())?;
    launch::copy(
        &kept,
        &sides().fold(output.clone(), |inner, (dim, side)| part(&inner, dim, side[0].max(0), kept.shape()[dim])),
    )?;
    Ok(output)
}

fn flipped(args: &Args) -> Result<Tensor> {
    let mut tensor = args.input()?.clone();
    let listed = shape::dim_mask(&args.ints("dims")?, tensor.rank())?;
    for dim in (0..listed.len()).filter(|&dim| listed[dim]) {
        let size = tensor.shape()[dim];
        let backwards = launch::generate(&[size], DType::I64, &args.device, |b| -b.coordinate(0) + (size - 1) as f64)?;
        tensor = tensor.index_select(dim as i64, &backwards)?;
    }
    Ok(tensor)
}

fn triangle(schema: &'static str, is_upper: bool) -> Op {
    let forward = move |args: &Args| {
        let (input, diagonal) = (args.input()?, args.int("diagonal")?);
        ensure!(input.rank() >= 2, "it needs at least 2 dimensions");
        let (output, last) = (args.output(input.shape(), input.dtype())?, input.rank() as u8 - 1);
        launch::map(&[&output], &[input], &|builder, x| {
            let offset = builder.coordinate(last) - builder.coordinate(last - 1);
            let edge = builder.int(diagonal, offset.class());
            Exprs::from_slice(&[x[0].unless(if is_upper { offset.lt(edge) } else { offset.gt(edge) }, 0.0)])
        })?;
        Ok(output)
    };
    Op::new(schema, forward)
        .grad("self", "", move |d| apply!(if is_upper { &TRIU } else { &TRIL }, d.grad, d.int("diagonal")?))
}

/// The input's shape with a 1 before each size, and the same with the number of copies there.
fn interleaved(args: &Args) -> Result<[Shape; 2]> {
    let (repeats, shape) = (args.ints("repeats")?, args.shape("self")?);
    ensure!(repeats.len() >= shape.len(), "{repeats:?} has fewer dimensions than the tensor");
    let sizes = || std::iter::repeat_n(&1, repeats.len() - shape.len()).chain(shape);
    shape::sizes(&repeats)?;
    Ok([
        sizes().flat_map(|&size| [1, size]).collect(),
        sizes().zip(&repeats).flat_map(|(&size, &count)| [count, size]).collect(),
    ])
}

/// The gradient of a view, in zeros of its input's shape.
fn embedding(schema: &'static str, view: fn() -> &'static Op) -> Op {
    let forward = move |args: &Args| {
        let grad = args.tensor("grad_output")?;
        let whole = Tensor::zeros(&args.ints("input_sizes")?, grad.dtype(), &args.device)?;
        launch::copy(grad, &args.call_with(view(), [("self", whole.clone().into())])?.into_tensor()?)?;
        Ok(whole)
    };
    Op::new(schema, forward).grad("grad_output", "", move |d| d.call_with(view(), [("self", d.grad.into())]))
}

fn fold_windows(args: &Args) -> Result<Tensor> {
    let grad = args.tensor("grad_in")?;
    let whole = Tensor::zeros(&args.ints("input_sizes")?, wide(grad.dtype()), &args.device)?;
    let windows = whole.unfold(args.int("dim")?, args.int("size")?, args.int("step")?)?;
    ensure!(windows.shape() == grad.shape(), "the windows have shape {:?}", windows.shape());
    for at in (0..args.int("size")?).take_while(|_| grad.numel() > 0) {
        windows.select(-1, at)?.add_(grad.select(-1, at)?)?;
    }
    whole.to_dtype(grad.dtype())
}

ops! {
    CLONE = Op::new("clone(self)", |args| launch::duplicate(args.input()?)).passes_grad("self");

    TO_COPY = Op::new("_to_copy(self, *, dtype=None)", |args| {
        launch::compute([args.input()?], args.dtype_or(args.input()?.dtype()), |[x]| x)
    })
    .passes_grad("self");

    COPY = Op::new("copy_(self, src, non_blocking=False)", |args| {
        launch::copy(args.tensor("src")?, args.input()?).and(args.input().cloned())
    })
    .overwriting()
    .passes_grad("src");

    FILL =
        Op::new("fill_.Tensor(self, value)", fill).overwriting().passes_grad("value").or_with_number("value", "Scalar");

    ZERO = Op::new("zero_(self)", |args| factories::fill(args.input()?, &0.into()).and(args.input().cloned()))
        .overwriting();

    ITEM = Op::new("_local_scalar_dense(self)", |args| {
        let input = args.input()?;
        ensure!(input.numel() == 1, "only a tensor of one element is a number");
        Ok(match input.dtype() {
            DType::Bool => Value::Bool(input.to_vec()?[0]),
            dtype if dtype.is_float() => Value::Float(input.to_vec()?[0]),
            _ => Value::Int(input.to_vec()?[0]),
        })
    })
    .constant();

    CAT = Op::new("cat(tensors, dim=0)", |args| concatenate(&args.tensors("tensors")?, args.int("dim")?)).grad(
        "tensors",
        "",
        |d| {
            let (dim, mut start) = (wrap_dim(d.int("dim")?, d.grad.rank())?, 0);
            let shapes = d
                .value("tensors")
                .items()
                .iter()
                .filter_map(crate::dispatch::layout_of)
                .map(|layout| shape::signed(&layout.shape));
            let mut next = |shape: &[i64]| {
                if is_placeholder(shape) {
                    return Tensor::zeros(shape, d.grad.dtype(), &d.device);
                }
                start += shape[dim];
                d.grad.slice(dim as i64, start - shape[dim]..start)
            };
            shapes.map(&mut next).collect::<Result<Vec<_>>>()
        },
    );

    STACK = Op::new("stack(tensors, dim=0)", |args| {
        let (tensors, dim) = (args.tensors("tensors")?, args.int("dim")?);
        ensure!(tensors.iter().all(|tensor| tensor.shape() == tensors[0].shape()), "the shapes must all be the same");
        let slices = tensors.iter().map(|tensor| tensor.unsqueeze(dim)).collect::<Result<Vec<_>>>()?;
        concatenate(&slices.iter().collect::<Vec<_>>(), dim)
    })
    .grad("tensors", "", |d| d.grad.unbind(d.int("dim")?));

    PAD = Op::new("constant_pad_nd(self, pad, value=0)", |args| {
        padded(args.input()?, &args.ints("pad")?, args.value("value"))
    })
    .grad("self", "", |d| d.grad.pad(&d.ints("pad")?.iter().map(|width| -width).collect::<Shape>(), 0));

    FLIP = Op::new("flip(self, dims)", flipped).symmetric_in("self", "");
    TRIL = triangle("tril(self, diagonal=0)", false);
    TRIU = triangle("triu(self, diagonal=0)", true);

    REPEAT = Op::new("repeat(self, repeats)", |args| {
        let [once, copies] = interleaved(args)?;
        let tiles = args.input()?.reshape(&once)?.expand(&copies)?.copy()?;
        tiles.view(&copies.chunks(2).map(|pair| pair[0] * pair[1]).collect::<Shape>())
    })
    .grad("self", "", |d| {
        let [once, copies] = interleaved(d)?;
        d.grad.reshape(&copies)?.sum_to(&once)?.reshape(d.shape("self")?)
    });

    SELECT_BACKWARD = embedding("select_backward(grad_output, input_sizes, dim, index)", || &SELECT);
    SLICE_BACKWARD = embedding("slice_backward(grad_output, input_sizes, dim, start, end, step)", || &SLICE);
    DIAGONAL_BACKWARD = embedding("diagonal_backward(grad_output, input_sizes, offset, dim1, dim2)", || &DIAGONAL);

    UNFOLD_BACKWARD =
        Op::new("unfold_backward(grad_in, input_sizes, dim, size, step)", fold_windows)
            .grad("grad_in", "", |d| d.grad.unfold(d.int("dim")?, d.int("size")?, d.int("step")?));
}

methods! {
    /// A contiguous copy in memory of its own: PyTorch's `clone`.
    #[doc(alias = "clone")]
    fn copy() = CLONE;
    /// Overwrites the values with those of `source`, which is broadcast and cast.
    fn copy_(source: &Tensor) -> () = COPY;
    /// Overwrites every value.
    fn fill_(value: impl Operand) -> () = FILL;
    /// Overwrites every value with 0.
    fn zero_() -> () = ZERO;
    /// Adds `value` before and after each dimension, from the last: `[left, right, top, bottom]`.
    fn pad(widths: &[i64], value: impl Number) = PAD;
    /// Reverses the order along these dimensions.
    fn flip(dims: &[i64]) = FLIP;
    /// Zeroes what lies above a diagonal of the last two dimensions.
    fn tril(diagonal: i64) = TRIL;
    /// Zeroes what lies below a diagonal of the last two dimensions.
    fn triu(diagonal: i64) = TRIU;
    /// Tiles it this many times along each dimension.
    fn repeat(repeats: &[i64]) = REPEAT;
}

impl Tensor {
    /// A copy in another dtype, or this tensor if it has that one.
    #[track_caller]
    pub fn to_dtype(&self, dtype: DType) -> Result<Tensor> {
        if dtype == self.dtype() { Ok(self.clone()) } else { apply!(TO_COPY, self, dtype) }
    }

    /// In `f32` if it is `f16` or `bf16`.
    #[track_caller]
    pub(crate) fn widened(&self) -> Result<Tensor> {
        self.autocast_to(DType::F32)
    }

    /// This tensor if it is contiguous, and otherwise a copy.
    #[track_caller]
    pub fn contiguous(&self) -> Result<Tensor> {
        if self.is_contiguous() { Ok(self.clone()) } else { self.copy() }
    }

    /// The value of a tensor of one element.
    #[track_caller]
    pub fn item(&self) -> Result<f64> {
        let value: Value = call!(ITEM, self)?;
        Ok(value.as_number().unwrap_or(f64::NAN))
    }

    /// Joins tensors along a dimension that they have.
    #[track_caller]
    pub fn cat(tensors: &[Tensor], dim: i64) -> Result<Tensor> {
        apply!(CAT, tensors, dim)
    }

    /// Joins tensors of one shape along a new dimension.
    #[track_caller]
    pub fn stack(tensors: &[Tensor], dim: i64) -> Result<Tensor> {
        apply!(STACK, tensors, dim)
    }
}
