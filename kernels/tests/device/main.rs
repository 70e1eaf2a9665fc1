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
