//! The few ops on sparse COO tensors that a graph network or a sparse embedding needs.

use super::operands::narrow;
use crate::dispatch::{Args, Op, Value, apply, ops};
use crate::error::{ensure, error};
use crate::{DType, Result, Tensor};

const COO: &str = "sparse_coo";

struct Sparse {
    shape: Vec<i64>,
    /// `[sparse dimensions, entries]`.
    indices: Tensor,
    /// `[entries, dense dimensions..]`.
    values: Tensor,
}

impl Sparse {
    fn of(args: &Args, name: &str) -> Result<Sparse> {
        if let [_, shape, _, parts] = args.value(name).items()
            && let [Value::Tensor(indices), Value::Tensor(values)] = parts.items()
        {
            let shape: Vec<i64> = shape.items().iter().map(|size| size.as_number().unwrap_or(-1.0) as i64).collect();
            ensure!(
                indices.dims::<2>()?[0] <= shape.len() as i64 && values.rank() > 0,
                "{name} has parts that do not fit"
            );
            return Ok(Sparse { shape, indices: indices.clone(), values: values.clone() });
        }
        Err(error!("{name} must be a sparse tensor"))
    }

    fn coordinates(&self) -> Result<Vec<Tensor>> {
        self.indices.unbind(0)
    }

    fn added_to(&self, dense: &Tensor, values: Tensor) -> Result<Tensor> {
        ensure!(dense.shape() == self.shape, "the shapes must be the same");
        apply!(super::indexing::INDEX_PUT, dense, self.coordinates()?, values.to_dtype(dense.dtype())?, true)
    }

    /// Only its entries take part, so a NaN in `right` spreads as it does in PyTorch.
    fn times(&self, right: &Tensor) -> Result<Tensor> {
        let (&[rows, inner], [others, columns]) = (&self.shape[..], right.dims()?) else {
            return Err(error!("it takes matrices"));
        };
        ensure!(inner == others, "{inner} columns cannot be multiplied by {others} rows");
        let terms =
            right.widened()?.index_select(0, &self.indices.select(0, 1)?)?.mul(self.values.widened()?.unsqueeze(1)?)?;
        Tensor::zeros(&[rows, columns], terms.dtype(), right.device())?.index_add(
            0,
            &self.indices.select(0, 0)?,
            &terms,
        )
    }
}

fn add_product(args: &Args) -> Result<Tensor> {
    let product = Sparse::of(args, "mat1")?.times(args.tensor("mat2")?)?.mul(args.float("alpha")?)?;
    let sum = if args.flag("beta") { product.add(args.wide("self")?.mul(args.float("beta")?)?)? } else { product };
    args.like("mat2", sum)
}

/// Sorts the entries, and adds up those at one place.
fn coalesce(args: &Args) -> Result<[Tensor; 2]> {
    let sparse = Sparse::of(args, "self")?;
    let count = sparse.indices.size(1)?;
    let mut places = Tensor::zeros(&[count], DType::I64, &args.device)?;
    for (coordinates, &size) in sparse.coordinates()?.iter().zip(&sparse.shape) {
        places = places.mul(size)?.add(coordinates)?;
    }
    let [places, order] = places.sort(0, false)?;
    let is_first = places.ne(narrow(&places.pad(&[1, 0], -1)?, 0, 0, count)?)?;
    let firsts = apply!(super::indexing::MASKED_SELECT, &order, &is_first)?;
    let sums = sparse.values.index_select(0, &firsts)?.zeros_like()?;
    let sums = sums.index_add(0, &is_first.cumsum(0)?.sub(1)?, &sparse.values.index_select(0, &order)?)?;
    Ok([sparse.indices.index_select(1, &firsts)?, sums])
}

ops! {
    COALESCE = Op::new("_coalesce(self)", coalesce).only_with("self", COO);
    CLONE = Op::new("clone(self)", |args| Sparse::of(args, "self").map(|it| [it.indices, it.values]))
        .only_with("self", COO);
    SPARSE_ADDMM = Op::new("_sparse_addmm(self, mat1, mat2, *, beta=1, alpha=1)", add_product).only_with("mat1", COO);
    ADDMM = Op::new("addmm(self, mat1, mat2, *, beta=1, alpha=1)", add_product).only_with("mat1", COO);

    MM = Op::new("mm(self, mat2)", |args| args.like("mat2", Sparse::of(args, "self")?.times(args.tensor("mat2")?)?))
        .only_with("self", COO);

    ADD = Op::new("add.Tensor(self, other, *, alpha=1)", |args| {
        let sparse = Sparse::of(args, "other")?;
        sparse.added_to(args.input()?, sparse.values.mul(args.value("alpha"))?)
    })
    .only_with("other", COO);

    TO_DENSE = Op::new("_to_dense(self, dtype=None, masked_grad=None)", |args| {
        let sparse = Sparse::of(args, "self")?;
        sparse.added_to(&Tensor::zeros(&sparse.shape, sparse.values.dtype(), &args.device)?, sparse.values.clone())
    })
    .only_with("self", COO);
}
