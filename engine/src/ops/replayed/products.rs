//! Products of vectors and matrices, as cases of the engine's matrix product.

use super::operands::narrow;
use crate::dispatch::{Args, Op, Value, ops};
use crate::error::ensure;
use crate::ops::matrices::{ADDMM, BMM, MM};
use crate::shape::Shape;
use crate::{DType, Gelu, Result, Tensor};

fn add_product(args: &Args, addend: Tensor, left: Tensor, right: Tensor) -> Result<Tensor> {
    args.call_with(&ADDMM, [("self", addend.into()), ("mat1", left.into()), ("mat2", right.into())])?.into_tensor()
}

fn column(args: &Args, name: &str) -> Result<Tensor> {
    ensure!(args.shape(name)?.len() == 1, "{name} must be a vector");
    args.tensor(name)?.unsqueeze(1)
}

fn dot(args: &Args, other: &str) -> Result<Tensor> {
    column(args, "self")?.t()?.mm(&column(args, other)?)?.view(&[])
}

/// The matrix product takes no `bool`, so those are counted.
fn add_outer(args: &Args) -> Result<Tensor> {
    let counted = |it: Tensor| if it.dtype() == DType::Bool { it.to_dtype(DType::I32) } else { Ok(it) };
    let [addend, left, right] = [args.input()?.clone(), column(args, "vec1")?, column(args, "vec2")?.t()?].map(counted);
    args.like("self", add_product(args, addend?, left?, right?)?)
}

/// A product of narrow floats that is not rounded to their dtype.
fn into_dtype(schema: &'static str, op: fn() -> &'static Op) -> Op {
    Op::new(schema, move |args| {
        let Value::DType(dtype) = *args.value("out_dtype") else { return args.call_with(op(), []) };
        let widen =
            |name| Ok::<_, crate::Error>((name, args.optional(name)?.map(|it| it.to_dtype(dtype)).transpose()?.into()));
        args.call_with(op(), [widen("self")?, widen("mat1")?, widen("mat2")?])
    })
}

/// The products of a mixture of experts. `offs` has where each group ends, along the dimension of a matrix that is split.
fn grouped(args: &Args) -> Result<Tensor> {
    let (left, right) = (args.input()?, args.tensor("mat2")?);
    if !args.has("offs") {
        return left.bmm(right);
    }
    let (mut products, mut start) = (Vec::new(), 0);
    for (group, end) in (0..).zip(args.listed("offs")?) {
        let share = |matrix, dim| narrow(matrix, dim, start, end.saturating_sub(start));
        products.push(match (left.rank(), right.rank()) {
            (2, 2) => share(left, 1)?.mm(&share(right, 0)?)?,
            (2, _) => share(left, 0)?.mm(&right.select(0, group)?)?,
            _ => left.select(0, group)?.mm(&share(right, 1)?)?,
        });
        start = end;
    }
    match (left.rank(), right.rank()) {
        (2, 2) => Tensor::stack(&products, 0),
        (2, _) => Tensor::cat(&products, 0)?.pad(&[0, 0, 0, left.size(0)? - start], 0),
        _ => Tensor::cat(&products, 1)?.pad(&[0, right.size(1)? - start], 0),
    }
}

fn cross(args: &Args) -> Result<Tensor> {
    let (left, right, dim) = (args.input()?.widened()?, args.tensor("other")?.widened()?, args.int("dim")?);
    ensure!(
        left.rank() == right.rank() && left.size(dim)? == 3 && right.size(dim)? == 3,
        "the vectors must have 3 elements"
    );
    let (next, last) = (args.indices(&[1, 2, 0])?, args.indices(&[2, 0, 1])?);
    let term = |first, second| left.index_select(dim, first)?.mul(right.index_select(dim, second)?);
    args.like("self", term(&next, &last)?.sub(term(&last, &next)?)?)
}

/// `nn.Bilinear` and its gradients. Each of the summed dimensions goes as soon as the factors that have it are in.
fn trilinear(args: &Args) -> Result<Tensor> {
    let mut factors = Vec::new();
    for (name, expand) in [("i1", "expand1"), ("i2", "expand2"), ("i3", "expand3")] {
        let mut dims = args.ints(expand)?;
        dims.sort_unstable();
        factors.push(dims.iter().try_fold(args.wide(name)?, |factor, &dim| factor.unsqueeze(dim))?);
    }
    let (summed, absent) = (args.ints("sumdim")?, args.ints("expand3")?);
    let early: Shape = summed.iter().copied().filter(|dim| absent.contains(dim)).collect();
    let pair = factors[0].mul(&factors[1])?;
    let pair = if early.is_empty() { pair } else { pair.sum_dims(&early, true)? };
    let all = pair.mul(&factors[2])?;
    args.like("i1", if summed.is_empty() { all } else { all.sum_dims(&summed, false)? })
}

ops! {
    DOT = Op::new("dot(self, tensor)", |args| dot(args, "tensor"));
    VDOT = Op::new("vdot(self, other)", |args| dot(args, "other"));
    MV = Op::new("mv(self, vec)", |args| args.input()?.mm(&column(args, "vec")?)?.squeeze(1));

    ADDMV = Op::new("addmv(self, mat, vec, *, beta=1, alpha=1)", |args| {
        add_product(args, args.input()?.unsqueeze(-1)?, args.tensor("mat")?.clone(), column(args, "vec")?)?.squeeze(1)
    });

    ADDR = Op::new("addr(self, vec1, vec2, *, beta=1, alpha=1)", add_outer);

    ADDBMM = Op::new("addbmm(self, batch1, batch2, *, beta=1, alpha=1)", |args| {
        let (left, right) = (args.tensor("batch1")?, args.tensor("batch2")?);
        ensure!(left.dims::<3>()?[0] == right.dims::<3>()?[0], "the batches must have one size");
        add_product(args, args.input()?.clone(), left.transpose(0, 1)?.flatten(1, 2)?, right.flatten(0, 1)?)
    });

    ADDMM_ACTIVATION = Op::new("_addmm_activation(self, mat1, mat2, *, beta=1, alpha=1, use_gelu=False)", |args| {
        let product = args.call_with(&ADDMM, [])?.into_tensor()?;
        if args.flag("use_gelu") { product.gelu(Gelu::Exact) } else { product.relu() }
    });

    MM_DTYPE = into_dtype("mm.dtype(self, mat2, out_dtype)", || &MM);
    BMM_DTYPE = into_dtype("bmm.dtype(self, mat2, out_dtype)", || &BMM);
    ADDMM_DTYPE = into_dtype("addmm.dtype(self, mat1, mat2, out_dtype, *, beta=1, alpha=1)", || &ADDMM);
    GROUPED = Op::new("_grouped_mm(self, mat2, offs=None, bias=None, out_dtype=None)", grouped).only_with("bias", "None");

    OF_BYTES = Op::new("_int_mm(self, mat2)", |args| {
        args.input()?.to_dtype(DType::I32)?.mm(&args.tensor("mat2")?.to_dtype(DType::I32)?)
    });

    CROSS = Op::new("linalg_cross(self, other, *, dim=-1)", cross);
    TRILINEAR = Op::new("_trilinear(i1, i2, i3, expand1, expand2, expand3, sumdim, unroll_dim=1)", trilinear);
}
