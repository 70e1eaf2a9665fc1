//! The models behind `gradtape train`. They use the engine as any program would.
//!
//! This crate is internal to gradtape and has no stable interface.

pub mod gcn;
pub mod gpt;
pub mod recurrent;
mod settings;
mod text;
mod training;
pub mod vae;

pub use training::{Recipe, Training};

/// Lets traces quote the models' lines wherever the command is installed.
pub fn embed_sources() {
    for (file, text) in [gcn::SOURCE, gpt::SOURCE, gpt::model::SOURCE, recurrent::SOURCE, text::SOURCE, vae::SOURCE] {
        gradtape_engine::raw::embed_source(file, text);
    }
}
