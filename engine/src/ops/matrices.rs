//! Matrix products.

use super::arithmetic::scaled;
use super::methods::methods;
use super::promotion::wide;
use crate::context::Context;
use crate::dispatch::{Args, Op, Precision, ops};
use crate::error::ensure;
use crate::{DType, Result, Tensor, launch, shape};

/// `beta * self + alpha * left @ right`, where the op has those.
fn multiply(args: &Args, left: &Tensor, right: &Tensor, addend: Option<&Tensor>, rank: usize) -> Result<Tensor> {
    ensure!(left.rank() == rank && right.rank() == rank, "both factors must have {rank} dimensions");
    let batched = |matrix: &Tensor| if rank == 2 { matrix.unsqueeze(0) } else { Ok(matrix.clone()) };
    let (left, right, dtype) = (batched(left)?, batched(right)?, left.dtype());
    let ([batch, rows, inner], [other_batch, other_inner, columns]) = (left.dims()?, right.dims()?);
    ensure!(inner == other_inner, "{inner} columns cannot be multiplied by {other_inner} rows");
    ensure!(batch == other_batch, "the batches have sizes {batch} and {other_batch}");
    let is_uniform = right.dtype() == dtype && addend.is_none_or(|addend| addend.dtype() == dtype);
    ensure!(is_uniform && dtype != DType::Bool, "all tensors must have one dtype, which is not bool");

    let (shape, alpha, beta) =
        (&[batch, rows, columns][3 - rank..], args.float_or("alpha", 1.0), args.float_or("beta", 1.0));
    // With a beta of 0, a NaN in the addend does not count.
    let addend = addend.map(|addend| addend.expand(shape)).transpose()?.filter(|_| beta != 0.0);
    if dtype.is_float() && alpha == 1.0 && (beta == 1.0 || addend.is_none()) {
        return launch::matmul(&left, &right, addend.as_ref(), dtype)?.view(shape);
    }
    let product = match dtype.is_float() {
        true => launch::matmul(&left, &right, None, wide(dtype))?,
        false => launch::total(
            [&left.unsqueeze(3)?, &right.unsqueeze(1)?],
            &[false, false, true, false],
            dtype,
            |[a, b]| a * b,
        )?,
    };
    let product = product.view(shape)?;
    match &addend {
        Some(addend) => {
            launch::compute([&product, addend], dtype, |[product, addend]| product.mul_add(alpha, addend * beta))
        }
        None => launch::compute([&product], dtype, |[product]| product * alpha),
    }
}

/// `left @ right`, laid out by columns if the tensor whose gradient it is was. Then a weight that was transposed for
/// the product gets a gradient in its own layout, with no copy.
fn gradient_product(left: &Tensor, right: &Tensor, strides: &[u64]) -> Result<Tensor> {
    match strides {
        [1, columns] if *columns != 1 => right.t()?.mm(&left.t()?)?.t(),
        [_, _] => left.mm(right),
        _ => left.bmm(right),
    }
}

fn product(schema: &'static str, left: &'static str, right: &'static str, rank: usize) -> Op {
    let has_addend = left != "self";
    let forward = move |args: &Args| {
        multiply(args, args.tensor(left)?, args.tensor(right)?, has_addend.then(|| args.input()).transpose()?, rank)
    };
    let op = Op::new(schema, forward)
        .grad(left, right, move |d| {
            let transposed = d.tensor(right)?.transpose(-2, -1)?;
            scaled(&gradient_product(d.grad, &transposed, &d.layout(left)?.strides)?, d.float_or("alpha", 1.0))
        })
        .grad(right, left, move |d| {
            let transposed = d.tensor(left)?.transpose(-2, -1)?;
            scaled(&gradient_product(&transposed, d.grad, &d.layout(right)?.strides)?, d.float_or("alpha", 1.0))
        })
        .precision(Precision::Lower);
    if has_addend { op.grad("self", "", |d| scaled(d.grad, d.float_or("beta", 1.0))) } else { op }
}

ops! {
    MM = product("mm(self, mat2)", "self", "mat2", 2);
    BMM = product("bmm(self, mat2)", "self", "mat2", 3);
    ADDMM = product("addmm(self, mat1, mat2, *, beta=1, alpha=1)", "mat1", "mat2", 2);
    BADDBMM = product("baddbmm(self, batch1, batch2, *, beta=1, alpha=1)", "batch1", "batch2", 3);
}

methods! {
    /// The product of two matrices.
    fn mm(right: &Tensor) = MM;
    /// The products of two batches of matrices.
    fn bmm(right: &Tensor) = BMM;
    /// `self + left @ right`, for matrices.
    fn addmm(left: &Tensor, right: &Tensor) = ADDMM;
    /// `self + left @ right`, for batches of matrices.
    fn baddbmm(left: &Tensor, right: &Tensor) = BADDBMM;
}

impl Tensor {
    /// The matrix product of the last two dimensions. The others broadcast, and either side may be a vector.
    #[track_caller]
    pub fn matmul(&self, right: &Tensor) -> Result<Tensor> {
        let inner = right.rank().checked_sub(1).map(|last| right.shape()[last.saturating_sub(1)]);
        let (left_batch, right_batch) =
            (&self.shape()[..self.rank().saturating_sub(2)], &right.shape()[..right.rank().saturating_sub(2)]);
        let batch = shape::broadcast([left_batch, right_batch])
            .ok()
            .filter(|_| inner.is_some() && inner == self.shape().last().copied());
        let Some(batch) = batch else {
            let misfit = crate::error::error!("matmul: {self:?} cannot be multiplied by {right:?}");
            return Err(self.device().blame(misfit));
        };
        match (self.rank(), right.rank()) {
            (_, 1) => self.matmul(&right.unsqueeze(1)?)?.squeeze(-1),
            (1, _) => self.unsqueeze(0)?.matmul(right)?.squeeze(-2),
            (_, 2) => self.affine(right, None),
            _ => self
                .stacked(&batch)?
                .bmm(&right.stacked(&batch)?)?
                .view(&[&batch[..], &[self.size(-2)?, right.size(-1)?]].concat()),
        }
    }

    /// Its matrices, broadcast to `batch`, along one dimension.
    #[track_caller]
    fn stacked(&self, batch: &[i64]) -> Result<Tensor> {
        let shape = [batch, &self.shape()[self.rank() - 2..]].concat();
        if shape == self.shape() { self.flatten(0, -3) } else { self.expand(&shape)?.flatten(0, -3) }
    }

    /// `self @ matrix + bias`, for any leading dimensions.
    #[track_caller]
    pub fn affine(&self, matrix: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let rows = match self.rank() {
            1 => self.unsqueeze(0)?,
            3.. => self.flatten(0, -2)?,
            _ => self.clone(),
        };
        let product = match bias {
            Some(bias) => bias.addmm(&rows, matrix)?,
            None => rows.mm(matrix)?,
        };
        if self.rank() == 2 {
            Ok(product)
        } else {
            product.view(&shape::with_size(self.shape(), self.rank() - 1, product.size(1)?))
        }
    }

    /// `self @ weight.t() + bias`, for a weight of shape `[outputs, inputs]`.
    #[track_caller]
    pub fn linear(&self, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        // A cast before the transposition keeps the weight's layout, and so that of its gradient.
        let weight = weight.autocast_to(Context::current().autocast.unwrap_or(weight.dtype()))?;
        self.affine(&weight.t()?, bias)
    }
}
