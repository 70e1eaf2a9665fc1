//! `gradtape layers`, `ops` and `show`: questions about any run.

use crate::args::{Python, Source};
use crate::output::{answer, progress_bar};
use crate::render;
use anyhow::{Context, Result};
use clap::Args;
use gradtape_debugger::graph::{Filter, ops_in_step};
use gradtape_debugger::inspect::{Opened, Replayer};
use gradtape_debugger::layers::Layers;
use gradtape_debugger::timeline::latest_trained_step;
use gradtape_debugger::{Node, attempts};
use gradtape_recorder::format::EventId;
use serde_json::json;
use std::ffi::OsString;
use std::path::PathBuf;

#[derive(Args)]
pub struct Rank {
    /// [default: the first]
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
}

#[derive(Args)]
#[command(after_help = "Examples:
  gradtape layers run.tape
  gradtape layers run.tape --odd
  gradtape layers run.tape encoder.0 head.weight --json")]
pub struct LayersOptions {
    #[command(flatten)]
    source: Source,
    /// Only the modules and parameters that have one of these in their names
    names: Vec<String>,
    /// Only those that are marked as odd
    #[arg(long)]
    odd: bool,
    #[command(flatten)]
    rank: Rank,
}

#[derive(Args)]
#[command(after_help = "Examples:
  gradtape ops run.tape --step 12
  gradtape ops run.tape --step 12 softmax module:attn
  gradtape ops run.tape line:train.py:41 '>1MB' --json")]
pub struct OpsOptions {
    #[command(flatten)]
    source: Source,
    /// Each must match an op's name, module, line, shape or parameter. op:, module: and line: ask for one of those,
    /// and >1MB for large results
    words: Vec<String>,
    /// [default: the last that trained]
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// Only the ops that gave a NaN or an Inf, or raised
    #[arg(long)]
    non_finite: bool,
    /// List the ops that only make a view too
    #[arg(long)]
    views: bool,
    #[command(flatten)]
    rank: Rank,
}

#[derive(Args)]
#[command(after_help = "Examples:
  gradtape show run.tape 5120
  gradtape show run.tape 5120 --json

`gradtape export --format safetensors --op ID` writes the tensors whole.")]
pub struct ShowOptions {
    /// A recording's folder or a packed trace, here or at user@host:path
    trace: PathBuf,
    /// Its id, as `gradtape ops` and every JSON give it
    op: u64,
    /// Which run under this path, counting from 0 [default: the last]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    #[command(flatten)]
    rank: Rank,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub python: Python,
}

pub fn layers(options: &LayersOptions) -> Result<i32> {
    let run = attempts::open(&options.source.trace, options.source.attempt)?;
    let mut layers = Layers::asked(run.rank(options.rank.rank)?, &options.names)?;
    for listed in [&mut layers.modules, &mut layers.parameters] {
        listed.retain(|layer| !options.odd || layer.odd.is_some());
    }
    answer(options.source.json, &layers, || render::layers(&layers))?;
    Ok(0)
}

pub fn ops(options: &OpsOptions) -> Result<i32> {
    let run = attempts::open(&options.source.trace, options.source.attempt)?;
    let rank = run.rank(options.rank.rank)?;
    let step = options.step.unwrap_or_else(|| latest_trained_step(rank));
    let filter =
        Filter { text: options.words.join(" "), only_non_finite: options.non_finite, with_views: options.views };
    let found = Vec::from_iter(ops_in_step(rank, step, &filter)?.into_iter().filter_map(|op| Node::get(rank, op)));
    let described = Vec::from_iter(found.iter().filter(|_| options.source.json).map(Node::to_json));
    let whole = json!({"rank": rank.number, "step": step, "ops": described});
    answer(options.source.json, &whole, || render::ops(step, &found))?;
    Ok(0)
}

pub fn no_such_op(op: u64) -> String {
    format!("the trace has no op {op}; `gradtape ops` lists a step's ops with their ids")
}

pub fn show(options: &ShowOptions, python: OsString) -> Result<i32> {
    let run = attempts::open(&options.trace, options.attempt)?;
    let lacking = || no_such_op(options.op);
    let node = Node::get(run.rank(options.rank.rank)?, EventId(options.op)).with_context(lacking)?;
    let bar = progress_bar("Replaying");
    let opened = Opened::of(&run, &node, &mut Replayer::new(Some(python))).with_context(lacking)?;
    bar.finish_and_clear();
    answer(options.json, &opened.to_json(&node), || render::op(&opened))?;
    Ok(0)
}
