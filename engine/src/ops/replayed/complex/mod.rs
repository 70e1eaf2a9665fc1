//! Ops on complex tensors. They have the names of ops on real ones, and a call with anything complex in it gets these.

mod elementwise;
mod number;
mod partwise;
mod products;

use crate::dispatch::Op;

/// Some are made from their twins among the `real` ops.
pub(crate) fn ops(real: impl Iterator<Item = &'static Op>) -> Vec<Op> {
    let own = [elementwise::ALL, products::ALL, super::fourier::OF_COMPLEX].into_iter().flatten();
    let of_complex = own.map(|op| Op::clone(op)).chain(real.filter_map(partwise::twin_of)).map(Op::of_complex);
    of_complex.chain(elementwise::of_reals()).collect()
}
