//! Ops that PyTorch's traces hold and the engine's own programs never call. They have no derivatives and no methods.

use crate::dispatch::Op;

pub(crate) fn all() -> impl Iterator<Item = &'static Op> {
    std::iter::empty()
}

pub(crate) fn sparse_ops() -> impl Iterator<Item = &'static Op> {
    std::iter::empty()
}
