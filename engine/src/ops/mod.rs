//! The ops. Each is defined once: its ATen schema, its lowering to primitives, its derivatives, and the methods of
//! [`Tensor`](crate::Tensor) that call it.
//!
//! Derivatives follow PyTorch's formulas op for op where that decides which node makes a NaN.

mod activations;
mod arithmetic;
mod comparisons;
mod convolution;
mod copies;
mod extremes;
mod factories;
mod functions;
mod indexing;
mod losses;
mod matrices;
mod methods;
mod norms;
mod operators;
mod pointwise;
mod pooling;
mod promotion;
mod random;
mod reductions;
pub(crate) mod replayed;
mod softmax;
pub(crate) mod updates;
mod views;
mod windows;

pub use activations::Gelu;
pub use losses::Reduction;
pub use windows::Window;

use crate::dispatch::Op;

pub(crate) fn all() -> impl Iterator<Item = &'static Op> {
    let families = [
        activations::ALL,
        arithmetic::ALL,
        comparisons::ALL,
        convolution::ALL,
        copies::ALL,
        extremes::ALL,
        factories::ALL,
        functions::ALL,
        indexing::ALL,
        losses::ALL,
        matrices::ALL,
        norms::ALL,
        pooling::ALL,
        random::ALL,
        reductions::ALL,
        softmax::ALL,
        updates::ALL,
        views::ALL,
    ];
    families.into_iter().flatten().map(|op| &***op)
}
