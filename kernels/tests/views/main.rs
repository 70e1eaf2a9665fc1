//! Layouts, views and statistics, checked through the public API against a naive reference.

mod dtypes;
mod layouts;
mod reference;
mod samples;
mod statistics;
