//! `gradtape demo`: three real commands, each shown before it runs.

use crate::args::Demo;
use crate::command::{Cli, Command};
use crate::output::FINDING;
use crate::{render, train};
use anyhow::{Result, bail, ensure};
use clap::Parser;
use std::ffi::OsStr;
use std::io;

const TRAINING: &str = "train gpt --dtype f16 --create-graph --layers 1 --record";

fn announced(why: &str, words: &str, trace: &OsStr) -> Result<Command> {
    let _ = render::demo_stage(why, &format!("gradtape {words} {}", trace.display())).write_to(io::stdout());
    Ok(Cli::try_parse_from(["gradtape"].into_iter().chain(words.split(' ')).map(OsStr::new).chain([trace]))?.command)
}

pub fn run(options: &Demo, execute: fn(Command) -> Result<i32>) -> Result<i32> {
    let trace = options.output.as_os_str();
    let why = "A small GPT trains in f16 with a second-order optimizer, and is recorded.";
    let Command::Train(model) = announced(why, TRAINING, trace)? else { bail!("the demo does not train") };
    if let Err(failure) = train::train(&model)? {
        let _ = render::error(&failure.to_string()).write_to(io::stdout());
    }
    let diagnosis = announced("The trace says where that began.", "diagnose", trace)?;
    ensure!(execute(diagnosis)? == FINDING, "the demo's run should have failed");
    let replay = announced("The step runs again from the trace alone, and every op is checked.", "replay", trace)?;
    ensure!(execute(replay)? == 0, "the demo's step should have replayed");
    Ok(0)
}
