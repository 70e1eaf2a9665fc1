//! The primitives, checked through the public API against naive code that follows their contract.

mod accuracy;
mod arena;
mod double_double;
mod formulas;
mod generator;
mod host;
mod lines;
mod map;
mod matmul;
mod misuse;
mod reduce;
mod samples;
mod value;
mod version;

use gradtape_kernels::{Cpu, Simd};

/// The kind of device under test. The GPUs' tests use these modules with another.
type Subject = Cpu;

fn subject() -> Cpu {
    Cpu::new(1, Simd::best())
}

/// Each level, and each number of threads from 1 to 3.
pub fn devices() -> Vec<Cpu> {
    let alone = Simd::available().into_iter().map(|level| Cpu::new(1, level));
    alone.chain([Cpu::new(2, Simd::Avx512), Cpu::new(3, Simd::Avx2)]).collect()
}
