//! Products and norms of complex vectors and matrices.

use super::elementwise::{ABS, ADD, CONJ, MUL};
use crate::dispatch::{Args, Op, apply, ops};
use crate::error::ensure;
use crate::ops::matrices::{BMM as REAL_BMM, MM as REAL_MM};
use crate::ops::reductions::VECTOR_NORM as REAL_NORM;
use crate::ops::replayed::products::{DOT as REAL_DOT, MV as REAL_MV};
use crate::{Result, Tensor, launch};

/// From four real products.
fn multiply(real: &'static Op, left: &Tensor, right: &Tensor) -> Result<Tensor> {
    ensure!(left.dtype() == right.dtype() && left.dtype().is_complex(), "both factors must have one complex dtype");
    let ([a, b], [c, d]) = (left.parts(), right.parts());
    let times = |x: &Tensor, y: &Tensor| apply!(real, x.widened()?, y.widened()?);
    let (re, im) = (times(&a, &c)?.sub(times(&b, &d)?)?, times(&a, &d)?.add(times(&b, &c)?)?);
    launch::join(&re.to_dtype(a.dtype())?, &im.to_dtype(a.dtype())?)
}

fn add_product(real: &'static Op, args: &Args, [left, right]: [&str; 2]) -> Result<Tensor> {
    let product = multiply(real, args.tensor(left)?, args.tensor(right)?)?;
    let addend = args.input()?.expand(product.shape())?;
    ensure!(addend.dtype() == product.dtype(), "all tensors must have one dtype");
    let scaled = |tensor: Tensor, factor| match args.value(factor).as_number() {
        Some(1.0) => Ok(tensor),
        _ => apply!(MUL, tensor, args.value(factor)),
    };
    // With a beta of 0, a NaN in the addend does not count.
    match args.value("beta").as_number() {
        Some(0.0) => scaled(product, "alpha"),
        _ => apply!(ADD, scaled(product, "alpha")?, scaled(addend, "beta")?),
    }
}

ops! {
    MM = Op::new("mm(self, mat2)", |args| multiply(&REAL_MM, args.input()?, args.tensor("mat2")?));
    BMM = Op::new("bmm(self, mat2)", |args| multiply(&REAL_BMM, args.input()?, args.tensor("mat2")?));
    MV = Op::new("mv(self, vec)", |args| multiply(&REAL_MV, args.input()?, args.tensor("vec")?));
    DOT = Op::new("dot(self, tensor)", |args| multiply(&REAL_DOT, args.input()?, args.tensor("tensor")?));

    VDOT = Op::new("vdot(self, other)", |args| {
        multiply(&REAL_DOT, &apply!(CONJ, args.input()?)?, args.tensor("other")?)
    });

    ADDMM = Op::new("addmm(self, mat1, mat2, *, beta=1, alpha=1)", |args| {
        add_product(&REAL_MM, args, ["mat1", "mat2"])
    });

    BADDBMM = Op::new("baddbmm(self, batch1, batch2, *, beta=1, alpha=1)", |args| {
        add_product(&REAL_BMM, args, ["batch1", "batch2"])
    });

    VECTOR_NORM = Op::new("linalg_vector_norm(self, ord=2, dim=None, keepdim=False, *, dtype=None)", |args| {
        let (sizes, dtype) = (apply!(ABS, args.input()?)?, args.dtype_or(args.input()?.dtype()).component());
        args.call_with(&REAL_NORM, [("self", sizes.into()), ("dtype", dtype.into())])
    });
}
