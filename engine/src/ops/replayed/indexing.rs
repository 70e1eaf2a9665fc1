//! Indexing by tensors, as in `x[rows, :, mask]`, and the other ops that pick or place by position.

use super::operands::narrow;
use crate::dispatch::{Args, Op, Value, ops};
use crate::error::{ensure, error};
use crate::ops::factories::filled;
use crate::ops::indexing::{positions, spread};
use crate::shape::{self, Shape};
use crate::{DType, Result, Tensor, launch};
use gradtape_kernels::{Class, Combine};

/// The row-major positions of the elements that are not zero. Their number is a size, so the host has to see them.
fn where_true(mask: &Tensor) -> Result<Tensor> {
    let flags = mask.to_vec::<bool>()?;
    let found: Vec<i64> = (0..).zip(flags).filter_map(|(at, flag)| flag.then_some(at)).collect();
    Tensor::from_slice(&found, &[found.len() as i64], mask.device())
}

/// For each dimension, the coordinates of the elements that are not zero.
fn coordinates_where(mask: &Tensor) -> Result<Vec<Tensor>> {
    let flat = where_true(mask)?;
    let along =
        |dim: usize| flat.floor_divide(mask.shape()[dim + 1..].iter().product::<i64>())?.remainder(mask.shape()[dim]);
    (0..mask.rank()).map(along).collect()
}

/// Counts negative indices from the end, and refuses any that lie outside.
fn wrapped(index: &Tensor, size: i64) -> Result<Tensor> {
    let index =
        launch::compute([index], DType::I64, |[at]| at.unless(at.lt(0.0) & at.ge(-size as f64), at + size as f64))?;
    launch::gather(&Tensor::zeros(&[], DType::Bool, index.device())?.expand(&[size])?, 0, &index.reshape(&[-1])?)?;
    Ok(index)
}

/// What a list of index tensors picks: rows of a table that has the indexed dimensions flattened into its first.
struct Picked {
    /// The input with the indexed dimensions first, which are these many.
    sorted: Tensor,
    order: Shape,
    count: usize,
    /// Of the shape that the indices broadcast to.
    rows: Tensor,
    /// How many of the other dimensions come before those of `rows` in the result.
    before: usize,
}

impl Picked {
    fn new(input: &Tensor, indices: &[Value]) -> Result<Picked> {
        let (mut indexed, mut dim) = (Vec::new(), 0);
        for item in indices {
            let found = match item.as_tensor() {
                Some(mask) if matches!(mask.dtype(), DType::Bool | DType::U8) => {
                    let fits = input.shape().get(dim..).is_some_and(|rest| rest.starts_with(mask.shape()));
                    ensure!(fits, Index: "the mask {mask:?} does not match the tensor from dimension {dim}");
                    coordinates_where(mask)?.into_iter().map(Some).collect()
                }
                Some(index) => {
                    ensure!(matches!(index.dtype(), DType::I64 | DType::I32), Index: "{index:?} is no index");
                    vec![Some(index.clone())]
                }
                None => vec![None],
            };
            indexed.extend((dim..).zip(&found).filter_map(|(dim, index)| Some((dim, index.clone()?))));
            dim += found.len();
            ensure!(dim <= input.rank(), Index: "there are more indices than dimensions");
        }
        let shape = shape::broadcast(indexed.iter().map(|(_, index)| index.shape()))?;
        let mut rows = Tensor::zeros(&shape, DType::I64, input.device())?;
        for (dim, index) in indexed.iter().filter(|_| !shape.contains(&0)) {
            rows = rows.mul(input.shape()[*dim])?.add(wrapped(index, input.shape()[*dim])?)?;
        }
        let dims: Shape = indexed.iter().map(|&(dim, _)| dim as i64).collect();
        let order: Shape =
            dims.iter().copied().chain((0..input.rank() as i64).filter(|dim| !dims.contains(dim))).collect();
        let are_adjacent = dims.windows(2).all(|pair| pair[0] + 1 == pair[1]);
        let before = dims.first().filter(|_| are_adjacent).map_or(0, |&first| first as usize);
        Ok(Picked { sorted: input.permute(&order)?, order, count: dims.len(), rows, before })
    }

    fn rest(&self) -> &[i64] {
        &self.sorted.shape()[self.count..]
    }

    fn table(&self) -> Result<Tensor> {
        self.sorted.reshape(&[self.sorted.shape()[..self.count].iter().product(), self.rest().iter().product()])
    }

    /// From `[rows.., rest..]` to the result's order of dimensions.
    fn result_order(&self) -> Shape {
        let (picked, before) = (self.rows.rank() as i64, self.before as i64);
        (picked..picked + before).chain(0..picked).chain(picked + before..picked + self.rest().len() as i64).collect()
    }

    fn take(&self) -> Result<Tensor> {
        let taken = self.table()?.index_select(0, &self.rows.view(&[self.rows.numel()])?)?;
        taken.view(&[self.rows.shape(), self.rest()].concat())?.permute(&self.result_order())
    }

    fn put(&self, values: &Tensor, accumulates: bool) -> Result<Tensor> {
        ensure!(values.dtype() == self.sorted.dtype(), "the values must have the dtype of self");
        let (table, count) = (self.table()?.copy()?, self.rows.numel());
        let source = Tensor::unwritten(&[self.rows.shape(), self.rest()].concat(), table.dtype(), table.device())?;
        launch::copy(values, &source.permute(&self.result_order())?)?;
        let (source, combine) =
            (source.view(&[count, table.size(1)?])?, if accumulates { Combine::Add } else { Combine::Replace });
        launch::scatter(combine, &source, 0, &spread(&self.rows.view(&[count])?, source.shape(), 0)?, &table)?;
        let mut back = self.order.clone();
        (0..).zip(&self.order).for_each(|(at, &dim)| back[dim as usize] = at);
        table.view(self.sorted.shape())?.permute(&back)
    }
}

fn index(args: &Args) -> Result<Tensor> {
    Picked::new(args.input()?, args.value("indices").items())?.take()
}

fn index_put(args: &Args) -> Result<Tensor> {
    Picked::new(args.input()?, args.value("indices").items())?.put(args.tensor("values")?, args.flag("accumulate"))
}

fn flat(tensor: &Tensor) -> Result<Tensor> {
    tensor.reshape(&[tensor.numel()])
}

/// `self` and `mask` in their common shape.
fn masked(args: &Args, name: &str) -> Result<[Tensor; 2]> {
    let (input, mask) = (args.tensor(name)?, args.tensor("mask")?);
    ensure!(mask.dtype() == DType::Bool, "mask must be of dtype bool");
    let shape = shape::broadcast([input.shape(), mask.shape()])?;
    Ok([input.expand(&shape)?, where_true(&mask.expand(&shape)?)?])
}

fn masked_scatter(args: &Args) -> Result<Tensor> {
    let ([input, places], source) = (masked(args, "self")?, flat(args.tensor("source")?)?);
    let values = narrow(&source, 0, 0, places.numel())?;
    flat(&input)?.scatter(0, &places, values)?.view(input.shape())
}

fn index_fill(args: &Args) -> Result<Tensor> {
    let (input, dim) = (args.input()?, args.dim_of("self")?);
    let index = wrapped(&positions(args, "index")?, input.size(dim as i64)?)?;
    let index = if input.rank() == 0 { index } else { spread(&index, input.shape(), dim)? };
    let value = match args.value("value") {
        Value::Tensor(value) => args.like("self", value.view(&[])?)?,
        number => filled(&[], number, input.dtype(), &args.device)?,
    };
    input.scatter(dim as i64, &index, value.expand(index.shape())?)
}

/// `index` has the shape of `source`, or of a corner of it.
fn scatter_reduce(args: &Args, index: &Tensor, source: &Tensor) -> Result<Tensor> {
    let (input, dim, how) = (args.input()?, args.int("dim")?, args.text("reduce"));
    let ones = Tensor::ones(&[], DType::I64, &args.device)?.expand(index.shape())?;
    let hits = Tensor::zeros(input.shape(), DType::I64, &args.device)?.scatter_add(dim, index, &ones)?;
    let (is_hit, with_self) = (hits.gt(0)?, args.flag("include_self"));
    let start = if with_self { input.clone() } else { input.masked_fill(&is_hit, 0)? };
    let used = || (0..).zip(index.shape()).try_fold(source.clone(), |it, (dim, &size)| narrow(&it, dim, 0, size));
    match how {
        "sum" => start.scatter_add(dim, index, source),
        "mean" => {
            let (sum, count) = (start.scatter_add(dim, index, source)?, hits.add(i64::from(with_self))?.clamp_min(1)?);
            args.like("self", if input.dtype().is_float() { sum.div(count)? } else { sum.floor_divide(count)? })
        }
        "prod" => {
            let start = if with_self { input.clone() } else { input.masked_fill(&is_hit, 1)? };
            let used = used()?;
            // No primitive scatters by product, so each slice goes in by itself.
            (0..index.size(dim)?).try_fold(start, |product, at| {
                let [index, factor] =
                    [index, &used].map(|it| if it.rank() == 0 { Ok(it.clone()) } else { narrow(it, dim, at, 1) });
                let index = index?;
                product.scatter(dim, &index, product.gather(dim, &index)?.mul(factor?)?)
            })
        }
        "amax" | "amin" => {
            // The last one to reach an element stays, and NaN sorts last.
            let used = used()?;
            let keys = launch::compute([&used], crate::ops::promotion::wide(used.dtype()), |[x]| {
                if how == "amin" { -x } else { x }
            })?;
            let [_, order] = keys.sort(dim, false)?;
            let extremes = input.scatter(dim, &index.gather(dim, &order)?, used.gather(dim, &order)?)?;
            match (with_self, how) {
                (false, _) => Ok(extremes),
                (_, "amax") => extremes.maximum(input),
                _ => extremes.minimum(input),
            }
        }
        _ => Err(error!("there is no reduction {how}")),
    }
}

/// For each value, how many elements of a sorted sequence come before it.
fn search(args: &Args, sequence: &str) -> Result<Tensor> {
    let sequence = args.tensor(sequence)?;
    let values = match args.value("self") {
        Value::Tensor(values) => values.clone(),
        number => {
            filled(&[], number, crate::ops::promotion::common([number, &sequence.into()].into_iter()), &args.device)?
        }
    };
    ensure!(sequence.rank() == 1 || sequence.rank() == values.rank().max(1), "the sequence does not fit the values");
    let sequence = if sequence.rank() == 1 { sequence.clone() } else { sequence.unsqueeze(-2)? };
    let (from_right, last) = (args.flag("right") || args.text("side") == "right", values.rank());
    let dtype = if args.flag("out_int32") { DType::I32 } else { DType::I64 };
    let folded: Vec<bool> = (0..=last).map(|dim| dim == last).collect();
    launch::total([&sequence, &values.unsqueeze(-1)?], &folded, dtype, |[edge, x]| {
        (!if from_right { edge.gt(x) } else { edge.ge(x) }).cast(Class::I64)
    })?
    .view(values.shape())
}

fn repeat_interleave(args: &Args) -> Result<Tensor> {
    let repeats = positions(args, "repeats")?;
    ensure!(repeats.rank() == 1 && repeats.lt(0)?.any()?.item()? == 0.0, "repeats must be a vector of counts");
    let total = repeats.sum()?.to_vec::<i64>()?[0];
    ensure!(total >= 0 && args.int_or("output_size", total)? == total, "output_size must be {total}");
    let steps = Tensor::zeros(&[total.saturating_add(1)], DType::I64, &args.device)?;
    let steps = steps.index_add(0, &repeats.cumsum(0)?, &repeats.ones_like()?)?;
    args.like("repeats", narrow(&steps.cumsum(0)?, 0, 0, total)?)
}

fn bincount(args: &Args) -> Result<Tensor> {
    let bins = args.input()?.to_dtype(DType::I64)?;
    let needed = if bins.numel() == 0 { 0 } else { bins.max()?.to_vec::<i64>()?[0].saturating_add(1) };
    let weights = match args.optional("weights")? {
        Some(weights) => weights.to_dtype(if weights.dtype() == DType::F32 { DType::F32 } else { DType::F64 })?,
        None => bins.ones_like()?,
    };
    Tensor::zeros(&[needed.max(args.int("minlength")?)], weights.dtype(), &args.device)?.index_add(0, &bins, &weights)
}

ops! {
    INDEX = Op::new("index.Tensor(self, indices)", index);
    UNSAFE_INDEX = Op::new("_unsafe_index.Tensor(self, indices)", index);
    INDEX_PUT = Op::new("index_put(self, indices, values, accumulate=False)", index_put);
    UNSAFE_INDEX_PUT = Op::new("_unsafe_index_put(self, indices, values, accumulate=False)", index_put);
    INDEX_PUT_IMPL = Op::new("_index_put_impl(self, indices, values, accumulate=False, unsafe=False)", index_put);

    TAKE = Op::new("take(self, index)", |args| {
        Picked::new(&flat(args.input()?)?, &[positions(args, "index")?.into()])?.take()
    });

    PUT = Op::new("put(self, index, source, accumulate=False)", |args| {
        let picked = Picked::new(&flat(args.input()?)?, &[flat(&positions(args, "index")?)?.into()])?;
        picked
            .put(&args.tensor("source")?.reshape(picked.rows.shape())?, args.flag("accumulate"))?
            .view(args.shape("self")?)
    });

    NONZERO = Op::new("nonzero(self)", |args| match args.input()? {
        scalar if scalar.rank() == 0 => Tensor::zeros(&[where_true(scalar)?.numel(), 0], DType::I64, &args.device),
        mask => Tensor::stack(&coordinates_where(mask)?, 1),
    });

    MASKED_SELECT = Op::new("masked_select(self, mask)", |args| {
        let [input, places] = masked(args, "self")?;
        flat(&input)?.index_select(0, &places)
    });

    MASKED_SCATTER = Op::new("masked_scatter(self, mask, source)", masked_scatter);

    MASKED_SCATTER_BACKWARD = Op::new("masked_scatter_backward(grad_output, mask, sizes)", |args| {
        let [grad, places] = masked(args, "grad_output")?;
        let whole = Tensor::zeros(&args.ints("sizes")?, grad.dtype(), &args.device)?;
        narrow(&flat(&whole)?, 0, 0, places.numel())?.copy_(&flat(&grad)?.index_select(0, &places)?)?;
        Ok(whole)
    });

    INDEX_FILL = Op::new("index_fill.int_Scalar(self, dim, index, value)", index_fill);

    INDEX_COPY = Op::new("index_copy(self, dim, index, source)", |args| {
        let index = spread(&positions(args, "index")?, args.shape("self")?, args.dim_of("self")?)?;
        let source = args.tensor("source")?;
        ensure!(
            source.shape() == index.shape() || source.numel() * index.numel() == 1,
            "source must have shape {:?}",
            index.shape()
        );
        args.input()?.scatter(args.int("dim")?, &index, source.reshape(index.shape())?)
    });

    SCATTER_REDUCE = Op::new("scatter_reduce.two(self, dim, index, src, reduce, *, include_self=True)", |args| {
        scatter_reduce(args, &positions(args, "index")?, args.tensor("src")?)
    });

    INDEX_REDUCE = Op::new("index_reduce(self, dim, index, source, reduce, *, include_self=True)", |args| {
        let index = spread(&positions(args, "index")?, args.shape("self")?, args.dim_of("self")?)?;
        ensure!(args.tensor("source")?.numel() == index.numel(), "source must have shape {:?}", index.shape());
        scatter_reduce(args, &index, args.tensor("source")?)
    });

    BUCKETIZE = Op::new("bucketize.Tensor(self, boundaries, *, out_int32=False, right=False)", |args| {
        search(args, "boundaries")
    });

    SEARCHSORTED = Op::new(
        "searchsorted.Tensor(sorted_sequence, self, *, out_int32=False, right=False, side=None, sorter=None)",
        |args| search(args, "sorted_sequence"),
    );

    ISIN = Op::new("isin.Tensor_Tensor(elements, test_elements, *, assume_unique=False, invert=False)", |args| {
        let [elements, tests] = ["elements", "test_elements"].map(|name| match args.value(name) {
            Value::Tensor(tensor) => Ok(tensor.clone()),
            number => filled(&[], number, crate::ops::promotion::common([number].into_iter()), &args.device),
        });
        let is_in = elements?.unsqueeze(-1)?.eq(flat(&tests?)?)?.any_dims(&[-1], false)?;
        if args.flag("invert") { is_in.logical_not() } else { Ok(is_in) }
    });

    REPEAT_INTERLEAVE = Op::new("repeat_interleave.Tensor(repeats, *, output_size=None)", repeat_interleave);
    BINCOUNT = Op::new("bincount(self, weights=None, minlength=0)", bincount);
}
