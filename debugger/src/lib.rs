//! Questions asked of a trace. Everything here returns data and prints nothing, so all front ends agree.
//!
//! This crate is internal to gradtape, and has no stable interface.

/// The records of one kind in a rank's summary, as in `records!(rank, Summary::Spike)`, or what one arm makes of them.
macro_rules! records {
    ($rank:expr, $record:pat $(if $guard:expr)? => $item:expr) => {
        $rank.summary.iter().filter_map(move |record| match record {
            $record $(if $guard)? => Some($item),
            _ => None,
        })
    };
    ($rank:expr, $kind:path) => {
        records!($rank, $kind(it) => it)
    };
}

pub mod attempts;
mod collectives;
pub mod describe;
pub mod diagnose;
pub mod diff;
pub mod export;
mod framework;
mod gaps;
pub mod graph;
pub mod info;
pub mod inspect;
pub mod layers;
pub mod memory;
mod node;
mod recheck;
mod regions;
pub mod replay;
pub mod report;
mod run;
pub mod timeline;
pub mod words;

pub use framework::Framework;
pub use gradtape_engine::raw::{Output, OutputError, STAMP};
pub use node::{Node, Place};
pub use run::Run;

use gradtape_recorder::read::OpenError;

/// Why a question has no answer. Each message names the cause and, where there is one, the way out.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Output(#[from] OutputError),
    #[error("{0}")]
    Unanswerable(String),
}

fn unanswerable<T>(reason: impl Into<String>) -> Result<T, Error> {
    Err(Error::Unanswerable(reason.into()))
}
