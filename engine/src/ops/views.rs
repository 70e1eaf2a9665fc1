//! Ops that give another view of the same memory.

use super::copies::{DIAGONAL_BACKWARD, SELECT_BACKWARD, SLICE_BACKWARD, UNFOLD_BACKWARD};
use super::methods::methods;
use crate::autograd::strided;
use crate::dispatch::{Args, Derivative, Op, Value, apply, ops};
use crate::error::{ensure, error};
use crate::shape::{self, Shape, wrap_dim};
use crate::{Result, Tensor};
use gradtape_kernels::Layout;
use std::ops::{Bound, RangeBounds};

/// More views than this from one op are a mistake, and would take all memory.
const MOST_PIECES: i64 = 1 << 24;

fn view_op(schema: &'static str, relayout: fn(Layout, &Args) -> Result<Layout>) -> Op {
    Op::new(schema, move |args| Ok(args.input()?.with_layout(relayout(args.layout("self")?.clone(), args)?))).view()
}

fn by_reshaping(op: Op) -> Op {
    op.grad("self", "", |d| d.grad.reshape(d.shape("self")?))
}

/// The gradient by an op that takes the view's own arguments.
fn embedded_by(op: &'static Op, d: &Derivative) -> Result<Value> {
    let grad = op.parameters[0].name;
    d.call_with(op, [(grad, d.grad.into()), ("input_sizes", d.shape("self")?.into())])
}

fn viewed(layout: Layout, args: &Args) -> Result<Layout> {
    let shape = shape::inferred(&args.ints("size")?, layout.numel() as i64)?;
    shape::reshaped(&layout, &shape)?.ok_or_else(|| error!("its strides allow no view of shape {shape:?}: use reshape"))
}

fn expanded(layout: Layout, args: &Args) -> Result<Layout> {
    let mut shape = args.ints("size")?;
    for (size, &old) in shape.iter_mut().rev().zip(layout.shape.iter().rev()).filter(|(size, _)| **size == -1) {
        *size = old as i64;
    }
    shape::expanded(&layout, &shape)
}

fn transposed(mut layout: Layout, a: i64, b: i64) -> Result<Layout> {
    let (a, b) = (wrap_dim(a, layout.shape.len())?, wrap_dim(b, layout.shape.len())?);
    if a != b {
        layout.shape.swap(a, b);
        layout.strides.swap(a, b);
    }
    Ok(layout)
}

fn permutation(args: &Args) -> Result<Vec<usize>> {
    let (dims, rank) = (args.ints("dims")?, args.shape("self")?.len());
    ensure!(dims.len() == rank, "{dims:?} is no order of {rank} dimensions");
    shape::dim_mask(&dims, rank)?;
    dims.iter().map(|&dim| wrap_dim(dim, rank)).collect()
}

/// A dimension that is really there, which a scalar's is not.
fn real_dim(layout: &Layout, dim: i64) -> Result<usize> {
    ensure!(!layout.shape.is_empty(), Index: "a scalar has no dimension {dim}");
    wrap_dim(dim, layout.shape.len())
}

pub(super) fn narrowed(mut layout: Layout, dim: usize, start: i64, length: i64) -> Layout {
    layout.shape[dim] = length as u64;
    if layout.numel() > 0 {
        layout.offset += start as u64 * layout.strides[dim];
    }
    layout
}

fn without_dim(mut layout: Layout, dim: usize) -> Layout {
    layout.shape.remove(dim);
    layout.strides.remove(dim);
    layout
}

fn selected(layout: Layout, args: &Args) -> Result<Layout> {
    let (dim, index) = (real_dim(&layout, args.int("dim")?)?, args.int("index")?);
    let size = layout.shape[dim] as i64;
    ensure!((-size..size).contains(&index), Index: "index {index} is out of bounds for size {size}");
    Ok(without_dim(narrowed(layout, dim, index.rem_euclid(size), 1), dim))
}

fn sliced(layout: Layout, args: &Args) -> Result<Layout> {
    let (dim, step) = (real_dim(&layout, args.int("dim")?)?, args.int("step")?);
    ensure!(step > 0, "step must be positive");
    let size = layout.shape[dim] as i64;
    let bound = |at: i64| if at < 0 { at + size } else { at }.clamp(0, size);
    let (start, end) = (bound(args.int_or("start", 0)?), bound(args.int_or("end", size)?));
    let length = ((end - start).max(0) as u64).div_ceil(step as u64);
    let mut layout = narrowed(layout, dim, start, length as i64);
    layout.strides[dim] = layout.strides[dim].saturating_mul(step.min(size.max(1)) as u64);
    Ok(layout)
}

fn unsqueezed(mut layout: Layout, args: &Args) -> Result<Layout> {
    let dim = wrap_dim(args.int("dim")?, layout.shape.len() + 1)?;
    let stride = layout.shape.get(dim).map_or(1, |size| size.saturating_mul(layout.strides[dim]));
    layout.shape.insert(dim, 1);
    layout.strides.insert(dim, stride);
    Ok(layout)
}

fn squeezed(layout: Layout, args: &Args) -> Result<Layout> {
    let listed = shape::dim_mask(&args.ints("dim")?, layout.shape.len())?;
    Ok(shape::permuted(&layout, (0..listed.len()).filter(|&dim| !(listed[dim] && layout.shape[dim] == 1))))
}

fn unfolded(mut layout: Layout, args: &Args) -> Result<Layout> {
    let (dim, size, step) =
        (wrap_dim(args.int("dimension")?, layout.shape.len())?, args.int("size")?, args.int("step")?);
    let (length, stride) = layout.shape.get(dim).map_or((1, 1), |&length| (length as i64, layout.strides[dim]));
    ensure!((0..=length).contains(&size) && step > 0, "windows of {size} every {step} do not fit a size of {length}");
    if !layout.shape.is_empty() {
        layout.shape[dim] = ((length - size) / step + 1) as u64;
        layout.strides[dim] = stride.saturating_mul(step.min(length.max(1)) as u64);
    }
    layout.shape.push(size as u64);
    layout.strides.push(stride);
    shape::checked(layout)
}

fn diagonal(layout: Layout, args: &Args) -> Result<Layout> {
    let (rows, columns) = (real_dim(&layout, args.int("dim1")?)?, real_dim(&layout, args.int("dim2")?)?);
    ensure!(rows != columns, "the two dimensions must differ");
    let offset = args.int("offset")?;
    let (shifted, other) = if offset >= 0 { (columns, rows) } else { (rows, columns) };
    let shift = offset.unsigned_abs().min(layout.shape[shifted]);
    let length = (layout.shape[shifted] - shift).min(layout.shape[other]);
    let mut layout = narrowed(layout, shifted, shift as i64, length as i64);
    layout.strides[shifted] = layout.strides[rows].saturating_add(layout.strides[columns]);
    Ok(shape::permuted(&layout, (0..layout.shape.len()).filter(|&dim| dim != rows && dim != columns).chain([shifted])))
}

fn restrided(args: &Args) -> Result<Layout> {
    let old = args.layout("self")?;
    let offset = args.int_or("storage_offset", old.offset as i64)?;
    ensure!(offset >= 0, "storage_offset must not be negative");
    let (shape, strides) = (shape::sizes(&args.ints("size")?)?.into(), shape::sizes(&args.ints("stride")?)?.into());
    shape::checked(Layout { dtype: old.dtype, shape, strides, offset: offset as u64 })
}

/// Consecutive parts along `dim`.
fn pieces(args: &Args, lengths: impl FnOnce(i64) -> Result<Vec<i64>>) -> Result<Vec<Layout>> {
    let layout = args.layout("self")?;
    let dim = real_dim(layout, args.int("dim")?)?;
    let starts = lengths(layout.shape[dim] as i64)?
        .into_iter()
        .scan(0, |end, length| Some((std::mem::replace(end, *end + length), length)));
    Ok(starts.map(|(start, length)| narrowed(layout.clone(), dim, start, length)).collect())
}

fn equal_lengths(size: i64, length: i64) -> Result<Vec<i64>> {
    ensure!(length > 0 || (length == 0 && size == 0), "the size of a part must be positive");
    ensure!(size / length.max(1) < MOST_PIECES, "that makes too many parts");
    Ok((0..size.max(1)).step_by(length.max(1) as usize).map(|start| length.min(size - start)).collect())
}

fn views_op(schema: &'static str, layouts: fn(&Args) -> Result<Vec<Layout>>) -> Op {
    let views = move |args: &Args| {
        let input = args.input()?;
        Ok(layouts(args)?.into_iter().map(|layout| input.with_layout(layout)).collect::<Vec<_>>())
    };
    Op::new(schema, views).view()
}

ops! {
    ALIAS = view_op("alias(self)", |layout, _| Ok(layout)).passes_grad("self");
    DETACH = view_op("detach(self)", |layout, _| Ok(layout)).constant();
    VIEW = by_reshaping(view_op("view(self, size)", viewed));
    UNSAFE_VIEW = by_reshaping(view_op("_unsafe_view(self, size)", viewed));
    UNSQUEEZE = by_reshaping(view_op("unsqueeze(self, dim)", unsqueezed));
    SQUEEZE = by_reshaping(view_op("squeeze.dim(self, dim)", squeezed));
    EXPAND = view_op("expand(self, size, *, implicit=False)", expanded).passes_grad("self");

    T = view_op("t(self)", |layout, _| {
        ensure!(layout.shape.len() <= 2, "it takes at most 2 dimensions: use transpose");
        transposed(layout, 0, -1)
    })
    .symmetric_in("self", "");

    TRANSPOSE = view_op("transpose.int(self, dim0, dim1)", |layout, args| {
        transposed(layout, args.int("dim0")?, args.int("dim1")?)
    })
    .symmetric_in("self", "");

    PERMUTE =
        view_op("permute(self, dims)", |layout, args| Ok(shape::permuted(&layout, permutation(args)?.into_iter())))
            .grad("self", "", |d| {
                let order = permutation(d)?;
                let mut inverse: Shape = (0..order.len() as i64).collect();
                inverse.sort_by_key(|&dim| order[dim as usize]);
                d.grad.permute(&inverse)
            });

    SELECT = view_op("select.int(self, dim, index)", selected).grad("self", "", |d| embedded_by(&SELECT_BACKWARD, d));

    SLICE = view_op("slice.Tensor(self, dim=0, start=None, end=None, step=1)", sliced).grad("self", "", |d| {
        let (start, end) = (d.int_or("start", 0)?, d.int_or("end", i64::MAX)?);
        apply!(SLICE_BACKWARD, d.grad, d.shape("self")?, d.int("dim")?, start, end, d.int("step")?)
    });

    DIAGONAL = view_op("diagonal(self, offset=0, dim1=0, dim2=1)", diagonal)
        .grad("self", "", |d| embedded_by(&DIAGONAL_BACKWARD, d));

    UNFOLD = view_op("unfold(self, dimension, size, step)", unfolded).grad("self", "", |d| {
        apply!(UNFOLD_BACKWARD, d.grad, d.shape("self")?, d.int("dimension")?, d.int("size")?, d.int("step")?)
    });

    AS_STRIDED = view_op("as_strided(self, size, stride, storage_offset=None)", |_, args| {
        let layout = restrided(args)?;
        ensure!(layout.span().end <= args.input()?.storage().bytes, "{layout} reaches past the end of its storage");
        Ok(layout)
    })
    .grad("self", "", |d| strided::relay(d.grad, &restrided(d)?, d.layout("self")?));

    SPLIT = views_op("split.Tensor(self, split_size, dim=0)", |args| {
        pieces(args, |size| equal_lengths(size, args.int("split_size")?))
    })
    .grad("self", "", |d| Tensor::cat(d.grads, d.int("dim")?));

    SPLIT_WITH_SIZES = views_op("split_with_sizes(self, split_sizes, dim=0)", |args| {
        pieces(args, |size| {
            let lengths = args.ints("split_sizes")?;
            let total = shape::sizes(&lengths)?.iter().fold(0u64, |total, &length| total.saturating_add(length));
            ensure!(total == size as u64, "{lengths:?} do not add up to {size}");
            Ok(lengths.to_vec())
        })
    })
    .grad("self", "", |d| Tensor::cat(d.grads, d.int("dim")?));

    UNBIND = views_op("unbind.int(self, dim=0)", |args| {
        let slices = pieces(args, |size| if size == 0 { Ok(Vec::new()) } else { equal_lengths(size, 1) })?;
        let dim = args.dim_of("self")?;
        Ok(slices.into_iter().map(|slice| without_dim(slice, dim)).collect())
    })
    .grad("self", "", |d| Tensor::stack(d.grads, d.int("dim")?));
}

methods! {
    /// The same memory, with no history.
    fn detach() = DETACH;
    /// The same memory under another shape, in which one size may be -1. See also [`reshape`](Tensor::reshape).
    fn view(shape: &[i64]) = VIEW;
    /// Inserts a dimension of size 1.
    fn unsqueeze(dim: i64) = UNSQUEEZE;
    /// Removes a dimension if its size is 1.
    fn squeeze(dim: i64) = SQUEEZE;
    /// Broadcasts with no copy. A size of -1 stays as it is.
    fn expand(shape: &[i64]) = EXPAND;
    /// The transpose of a matrix.
    fn t() = T;
    /// Swaps two dimensions.
    fn transpose(dim0: i64, dim1: i64) = TRANSPOSE;
    /// Reorders the dimensions.
    fn permute(dims: &[i64]) = PERMUTE;
    /// One position along a dimension, which goes away.
    fn select(dim: i64, index: i64) = SELECT;
    /// A diagonal of two dimensions, as the last dimension.
    fn diagonal(offset: i64, dim1: i64, dim2: i64) = DIAGONAL;
    /// Sliding windows along a dimension. Their elements make a new last dimension.
    fn unfold(dim: i64, size: i64, step: i64) = UNFOLD;
    /// Any view of the storage. Strides and offset count elements.
    fn as_strided(shape: &[i64], strides: &[i64], offset: i64) = AS_STRIDED;
    /// Parts of `size` along a dimension. The last may be shorter.
    fn split(size: i64, dim: i64) -> Vec<Tensor> = SPLIT;
    /// Parts of these sizes along a dimension.
    fn split_with_sizes(sizes: &[i64], dim: i64) -> Vec<Tensor> = SPLIT_WITH_SIZES;
    /// Every position along a dimension.
    fn unbind(dim: i64) -> Vec<Tensor> = UNBIND;
}

impl Tensor {
    #[track_caller]
    pub(crate) fn alias(&self) -> Result<Tensor> {
        apply!(ALIAS, self)
    }

    /// Another shape, in which one size may be -1. It is a view if the strides allow that, and otherwise a copy.
    #[track_caller]
    pub fn reshape(&self, shape: &[i64]) -> Result<Tensor> {
        let needs_copy = |shape: Shape| matches!(shape::reshaped(self.layout(), &shape), Ok(None));
        if shape::inferred(shape, self.numel()).is_ok_and(needs_copy) {
            self.copy()?.view(shape)
        } else {
            self.view(shape)
        }
    }

    /// Merges the dimensions from `first` to `last`, both included.
    #[track_caller]
    pub fn flatten(&self, first: i64, last: i64) -> Result<Tensor> {
        let wrap = |dim| wrap_dim(dim, self.rank()).map_err(|error| error.within(format_args!("flatten on {self:?}")));
        let (first, last, old) = (wrap(first)?, wrap(last)?, self.shape());
        ensure!(first <= last, "flatten on {self:?}: the first dimension comes after the last");
        let merged = old.get(first..=last).map_or(1, |sizes| sizes.iter().product());
        self.reshape(&[&old[..first], &[merged], old.get(last + 1..).unwrap_or_default()].concat())
    }

    /// A range along a dimension. As in Python, a negative bound counts from the end, and bounds are clipped.
    #[track_caller]
    pub fn slice(&self, dim: i64, range: impl RangeBounds<i64>) -> Result<Tensor> {
        self.slice_by(dim, range, 1)
    }

    /// Every `step`th position of a [`slice`](Tensor::slice).
    #[track_caller]
    pub fn slice_by(&self, dim: i64, range: impl RangeBounds<i64>, step: i64) -> Result<Tensor> {
        let after = |at: i64| if at == -1 { i64::MAX } else { at.saturating_add(1) };
        let start = match range.start_bound() {
            Bound::Included(&at) => Some(at),
            Bound::Excluded(&at) => Some(after(at)),
            Bound::Unbounded => None,
        };
        let end = match range.end_bound() {
            Bound::Included(&at) => Some(after(at)),
            Bound::Excluded(&at) => Some(at),
            Bound::Unbounded => None,
        };
        apply!(SLICE, self, dim, start, end, step)
    }

    /// `N` equal parts along a dimension: `let [query, key, value] = x.chunk(-1)?`.
    #[track_caller]
    pub fn chunk<const N: usize>(&self, dim: i64) -> Result<[Tensor; N]> {
        let size = self.size(dim)?;
        ensure!(
            size.checked_rem(N as i64) == Some(0),
            "chunk on {self:?}: {size} does not divide into {N} equal parts"
        );
        crate::dispatch::call!(SPLIT_WITH_SIZES, self, [size / N as i64; N], dim)
    }
}
