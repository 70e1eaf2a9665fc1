//! The primitives, checked through the public API against naive code that follows their contract.

mod arena;
mod formulas;
mod generator;
mod lines;
mod map;
mod matmul;
mod misuse;
mod reduce;
mod samples;
mod value;
