//! Reading and writing at positions that a tensor gives.

use super::arithmetic::scaled;
use super::copies::part;
use super::methods::methods;
use super::promotion::wide;
use crate::dispatch::{Args, Derivative, Op, Value, apply, ops};
use crate::error::ensure;
use crate::shape::{self, Shape};
use crate::{DType, Operand, Result, Tensor, launch};
use gradtape_kernels::Combine;

pub(super) fn positions(args: &Args, name: &str) -> Result<Tensor> {
    let index = args.tensor(name)?;
    ensure!(
        matches!(index.dtype(), DType::I64 | DType::I32) || index.numel() == 0,
        "{name} must be of dtype i64 or i32"
    );
    index.to_dtype(DType::I64)
}

fn at_least_vector(tensor: &Tensor) -> Result<Tensor> {
    if tensor.rank() == 0 { tensor.unsqueeze(0) } else { Ok(tensor.clone()) }
}

/// A vector of positions along `dim`, repeated for all other dimensions of `shape`.
pub(super) fn spread(index: &Tensor, shape: &[i64], dim: usize) -> Result<Tensor> {
    ensure!(index.rank() <= 1, "index must be a vector");
    if shape.is_empty() {
        ensure!(index.numel() == 1, "a scalar takes exactly one index");
        return index.view(&[]);
    }
    let line = shape::line(shape.len(), dim, index.numel());
    index.view(&line)?.expand(&shape::with_size(shape, dim, index.numel()))
}

fn index_add(args: &Args) -> Result<Tensor> {
    let (source, dim, alpha) = (args.tensor("source")?, args.dim_of("self")?, args.value("alpha"));
    let index = spread(&positions(args, "index")?, args.shape("self")?, dim)?;
    ensure!(source.shape() == index.shape(), "source must have shape {:?}", index.shape());
    ensure!(source.dtype() == args.input()?.dtype(), "source must have the dtype of self");
    let source = match args.float("alpha")? {
        1.0 => source.clone(),
        _ => launch::compute([source], source.dtype(), |[x]| x * alpha.constant(x.builder(), x.class()))?,
    };
    let output = args.self_to_update()?;
    launch::scatter(Combine::Add, &source, dim, &index, &output).map(|()| output)
}

/// The corner of a tensor that has the index's sizes, except along `whole`.
fn corner(tensor: &Tensor, index: &Tensor, whole: Option<usize>) -> Result<Tensor> {
    let mut corner = at_least_vector(tensor)?;
    ensure!(corner.rank() == index.rank(), "index must have as many dimensions as {tensor:?}");
    for (dim, &size) in index.shape().iter().enumerate().filter(|&(dim, _)| Some(dim) != whole) {
        ensure!(size <= corner.shape()[dim], "index is larger than {tensor:?} along dimension {dim}");
        corner = part(&corner, dim, 0, size);
    }
    Ok(corner)
}

fn gather(args: &Args) -> Result<Tensor> {
    let (input, dim, given) = (args.input()?, args.dim_of("self")?, positions(args, "index")?);
    if given.numel() == 0 {
        return Tensor::unwritten(given.shape(), input.dtype(), &args.device);
    }
    let index = at_least_vector(&given)?;
    launch::gather(&corner(input, &index, Some(dim))?, dim, &index)?.view(given.shape())
}

fn scatter(args: &Args, combine: Combine) -> Result<Tensor> {
    let (dim, index, dtype) =
        (args.dim_of("self")?, at_least_vector(&positions(args, "index")?)?, args.input()?.dtype());
    let source = match &args.values[3] {
        Value::Tensor(source) => source.clone(),
        number => super::factories::filled(&[], number, dtype, &args.device)?.expand(index.shape())?,
    };
    ensure!(source.dtype() == dtype, "src must have the dtype of self");
    let output = args.self_to_update()?;
    if index.numel() > 0 {
        launch::scatter(combine, &corner(&source, &index, None)?, dim, &index, &corner(&output, &index, Some(dim))?)?;
    }
    Ok(output)
}

fn without_scattered(d: &Derivative) -> Result<Tensor> {
    d.grad.scatter(d.int("dim")?, d.tensor("index")?, 0)
}

/// What a scatter leaves of a larger source has no gradient.
fn gathered_for_source(d: &Derivative) -> Result<Tensor> {
    let (used, shape) = (d.grad.gather(d.int("dim")?, d.tensor("index")?)?, d.shape("src")?);
    if used.numel() == 0 {
        return Tensor::zeros(shape, used.dtype(), &d.device);
    }
    if used.numel() == shape.iter().product::<i64>() {
        return used.reshape(shape);
    }
    let used = at_least_vector(&used)?;
    used.pad(&shape.iter().zip(used.shape()).rev().flat_map(|(whole, part)| [0, whole - part]).collect::<Shape>(), 0)
}

fn embedding(args: &Args) -> Result<Tensor> {
    let (table, indices) = (args.tensor("weight")?, positions(args, "indices")?);
    let [_, width] = table.dims()?;
    table.index_select(0, &indices.flatten(0, -1)?)?.view(&[indices.shape(), &[width]].concat())
}

/// Rows of a gradient, each divided by how often its index occurs if the op asks for that.
fn weighted_rows(args: &Args, rows: Tensor, indices: &Tensor) -> Result<Tensor> {
    if !args.flag("scale_grad_by_freq") {
        return Ok(rows);
    }
    let ones = Tensor::ones(indices.shape(), rows.dtype(), &args.device)?;
    let counts =
        Tensor::zeros(&[args.int("num_weights")?], rows.dtype(), &args.device)?.index_add(0, indices, &ones)?;
    rows.div(counts.index_select(0, indices)?.unsqueeze(1)?)
}

fn embedding_backward(args: &Args) -> Result<Tensor> {
    let (grad, indices) = (args.float_tensor("grad_output")?, positions(args, "indices")?.flatten(0, -1)?);
    let (count, width, padding) = (args.int("num_weights")?, grad.size(-1)?, args.int("padding_idx")?);
    let rows = weighted_rows(args, grad.reshape(&[indices.numel(), width])?.widened()?, &indices)?;
    let table = Tensor::zeros(&[count, width], wide(grad.dtype()), &args.device)?;
    table.index_add_(0, &indices, &rows)?;
    if (0..count).contains(&padding) {
        table.select(0, padding)?.zero_()?;
    }
    table.to_dtype(grad.dtype())
}

fn zeros_like_input(d: &Derivative) -> Result<Tensor> {
    Tensor::zeros(d.shape("self")?, d.grad.dtype(), &d.device)
}

ops! {
    INDEX_SELECT = Op::new("index_select(self, dim, index)", |args| {
        let (input, dim) = (args.input()?, args.dim_of("self")?);
        launch::gather(input, dim, &spread(&positions(args, "index")?, input.shape(), dim)?)
    })
    .grad("self", "index", |d| {
        let sum = zeros_like_input(d)?;
        sum.index_add_(d.int("dim")?, d.tensor("index")?, d.grad).map(|()| sum)
    });

    INDEX_ADD = Op::new("index_add(self, dim, index, source, *, alpha=1)", index_add).passes_grad("self").grad(
        "source",
        "index",
        |d| scaled(&d.grad.index_select(d.int("dim")?, d.tensor("index")?)?, d.float("alpha")?),
    );

    GATHER = Op::new("gather(self, dim, index, *, sparse_grad=False)", gather).grad("self", "index", |d| {
        let sum = zeros_like_input(d)?;
        sum.scatter_add_(d.int("dim")?, d.tensor("index")?, d.grad).map(|()| sum)
    });

    SCATTER = Op::new("scatter.src(self, dim, index, src)", |args| scatter(args, Combine::Replace))
        .grad("self", "index", without_scattered)
        .grad("src", "index", gathered_for_source);

    SCATTER_VALUE = Op::new("scatter.value(self, dim, index, value)", |args| scatter(args, Combine::Replace)).grad(
        "self",
        "index",
        without_scattered,
    );

    SCATTER_ADD = Op::new("scatter_add(self, dim, index, src)", |args| scatter(args, Combine::Add))
        .passes_grad("self")
        .grad("src", "index", gathered_for_source);

    EMBEDDING = Op::new(
        "embedding(weight, indices, padding_idx=-1, scale_grad_by_freq=False, sparse=False)",
        embedding,
    )
    .grad("weight", "indices", |d| {
        d.call_with(
            &EMBEDDING_BACKWARD,
            [("grad_output", d.grad.into()), ("num_weights", d.shape("weight")?[0].into())],
        )
    });

    EMBEDDING_BACKWARD = Op::new(
        "embedding_dense_backward(grad_output, indices, num_weights, padding_idx, scale_grad_by_freq)",
        embedding_backward,
    )
    .grad("grad_output", "indices", |d| {
        let indices = d.tensor("indices")?.flatten(0, -1)?;
        let rows =
            d.grad.index_select(0, &indices)?.masked_fill(&indices.eq(d.int("padding_idx")?)?.unsqueeze(1)?, 0)?;
        weighted_rows(d, rows, &indices)?.view(d.shape("grad_output")?)
    });
}

methods! {
    /// The slices along a dimension at a vector of positions.
    fn index_select(dim: i64, index: &Tensor) = INDEX_SELECT;
    /// Adds the slices of `source` to those at a vector of positions, in their order.
    fn index_add(dim: i64, index: &Tensor, source: &Tensor) = INDEX_ADD;
    /// [`index_add`](Tensor::index_add), in place.
    fn index_add_(dim: i64, index: &Tensor, source: &Tensor) -> () = INDEX_ADD.in_place();
    /// For each element of `index`, the element that it points to along a dimension.
    fn gather(dim: i64, index: &Tensor) = GATHER;
    /// Adds each element of `source` where `index` points along a dimension.
    fn scatter_add(dim: i64, index: &Tensor, source: &Tensor) = SCATTER_ADD;
    /// [`scatter_add`](Tensor::scatter_add), in place.
    fn scatter_add_(dim: i64, index: &Tensor, source: &Tensor) -> () = SCATTER_ADD.in_place();
    /// The rows of this table at `indices`, which may have any shape.
    fn embedding(indices: &Tensor) = EMBEDDING;
}

impl Tensor {
    /// Puts each element of `source`, or one number, where `index` points along a dimension. The last one stays.
    #[track_caller]
    pub fn scatter(&self, dim: i64, index: &Tensor, source: impl Operand) -> Result<Tensor> {
        let source: Value = source.into();
        apply!(if source.as_tensor().is_some() { &SCATTER } else { &SCATTER_VALUE }, self, dim, index, source)
    }
}
