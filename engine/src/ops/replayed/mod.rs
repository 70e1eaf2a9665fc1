//! Ops that PyTorch's traces hold and the engine's own programs never call. They have no derivatives and no methods.
//!
//! What PyTorch returns only for its own backward op, such as a workspace, is left out where ours does not need it.

mod activations;
mod attention;
mod bags;
pub(crate) mod complex;
mod ctc;
mod encoder;
mod factories;
mod fourier;
mod grids;
mod indexing;
mod linalg;
mod losses;
mod masks;
mod math;
mod norms;
mod on_host;
mod operands;
mod optimizers;
mod pooling;
mod products;
mod rearranging;
mod recurrent;
mod reductions;
mod resampling;
mod scaled;
mod shards;
mod sparse;
mod special;
mod synced_norm;

use crate::dispatch::Op;

pub(crate) fn all() -> impl Iterator<Item = &'static Op> {
    let families = [
        activations::ALL,
        attention::ALL,
        bags::ALL,
        ctc::ALL,
        encoder::ALL,
        factories::ALL,
        fourier::ALL,
        grids::ALL,
        indexing::ALL,
        linalg::ALL,
        losses::ALL,
        math::ALL,
        norms::ALL,
        on_host::ALL,
        optimizers::ALL,
        pooling::ALL,
        products::ALL,
        rearranging::ALL,
        recurrent::ALL,
        reductions::ALL,
        resampling::ALL,
        scaled::ALL,
        special::ALL,
        synced_norm::ALL,
    ];
    families.into_iter().flatten().map(|op| &***op)
}

/// Those that no name in ATen stands for: the sparse ones have the names of ops on dense tensors.
pub(crate) fn unlisted() -> impl Iterator<Item = &'static Op> {
    sparse::ALL.iter().chain(shards::ALL).map(|op| &***op)
}
