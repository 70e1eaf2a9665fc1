//! `gradtape diff`.

use crate::output::{FINDING, answer, moving, progress_bar};
use crate::render;
use anyhow::{Context, Result};
use clap::Args;
use gradtape_debugger::diff::{Likeness, Tolerance, diff};
use gradtape_debugger::{Run, attempts};
use std::path::PathBuf;

#[derive(Args)]
#[command(after_help = "Examples:
  gradtape diff good.tape bad.tape
  gradtape diff run.tape                             Its last two attempts
  gradtape diff fp32.tape fp16.tape --tolerance auto

Exits 0 if the runs are identical, or within the tolerance, 1 if they differ, and 2 if they cannot be compared.")]
pub struct Options {
    /// A trace
    a: PathBuf,
    /// Another [default: the last attempt of A, with the one before it as A]
    b: Option<PathBuf>,
    /// Compare statistics and not bits, as for other hardware or dtypes: auto, or a share such as 1e-4
    #[arg(long, value_name = "SHARE", value_parser = tolerance)]
    tolerance: Option<Tolerance>,
    /// Which run under each path, counting from 0 [default: the last]
    #[arg(long, num_args = 2, value_names = ["OF_A", "OF_B"])]
    attempts: Vec<u32>,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
}

fn tolerance(text: &str) -> Result<Tolerance, &'static str> {
    match text.parse() {
        _ if text == "auto" => Ok(Tolerance::Auto),
        Ok(share) if (0.0..1.0).contains(&share) => Ok(Tolerance::Share(share)),
        _ => Err("give auto, or a number from 0 to below 1"),
    }
}

pub fn run(options: &Options) -> Result<i32> {
    let b = match &options.b {
        Some(b) => attempts::open(b, options.attempts.get(1).copied())?,
        None => Run::open(&options.a, options.attempts.get(1).copied())?,
    };
    let attempt = match (options.attempts.first(), &options.b) {
        (None, None) => {
            let lone = || format!("{} has only one attempt; name a second trace", options.a.display());
            Some(b.trace.attempts().nth_back(1).with_context(lone)?)
        }
        (given, _) => given.copied(),
    };
    let a = attempts::open(&options.a, attempt)?;
    let bar = progress_bar("Comparing");
    let found = diff(&a, &b, options.tolerance, moving(&bar));
    bar.finish_and_clear();
    let found = found?;
    answer(options.json, &found, || render::diff(&found, [&a, &b], options.tolerance.is_some()))?;
    Ok(if found.result == Likeness::Different { FINDING } else { 0 })
}
