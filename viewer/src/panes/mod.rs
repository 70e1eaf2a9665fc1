//! The parts of the window.

mod camera;
pub mod diagnosis;
pub mod diff;
pub mod graph;
mod graph_paint;
mod heat_map;
pub mod inspector;
pub mod layers;
pub mod memory;
mod memory_chart;
pub mod ops;
pub mod run;
mod source;
pub mod timeline;
pub mod values;
