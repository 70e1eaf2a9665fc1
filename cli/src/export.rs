//! `gradtape export`.

use crate::args::DEFAULT_TRACE;
use crate::render;
use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use gradtape_debugger::Run;
use gradtape_debugger::export::{Excerpt, memory_viz, perfetto};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    /// A snapshot for PyTorch's memory viewer
    MemoryViz,
    /// A timeline of steps, ops and memory, as JSON for Perfetto
    Perfetto,
}

#[derive(Args)]
#[command(after_help = "Examples:
  gradtape export run.tape --format memory-viz -o memory.pickle
  gradtape export run.tape --format perfetto --steps 410-412 -o timeline.json")]
pub struct Options {
    /// A recording's folder, or a packed trace
    #[arg(default_value = DEFAULT_TRACE)]
    trace: PathBuf,
    #[arg(long, value_enum)]
    format: Format,
    /// The file to write
    #[arg(short, long, value_name = "FILE", value_parser = gradtape_engine::raw::typed_path())]
    output: PathBuf,
    /// One step, FIRST-LAST, or all [default: as many as a browser can show, up to the failure or the end]
    #[arg(long, value_parser = steps)]
    steps: Option<RangeInclusive<u64>>,
    /// [default: the rank where the failure began, or else the first; for perfetto, all]
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Which run under this path, counting from 0 [default: the last]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
}

fn steps(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        _ if text == "all" => Ok(0..=u64::MAX),
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("give a step, a range such as 10-12, or all"),
    }
}

fn write_file(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let written =
        File::create(path).map(BufWriter::new).and_then(|mut file| write(&mut file).and_then(|()| file.flush()));
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Returns what to tell the user.
fn timeline(
    options: &Options,
    run: &Run,
    write: fn(&Excerpt, &mut dyn Write) -> io::Result<()>,
    viewer: &str,
) -> Result<String> {
    let excerpt = Excerpt::new(run, options.rank, options.steps.clone())?;
    write_file(&options.output, |file| write(&excerpt, file))?;
    let steps = match (excerpt.steps.start(), excerpt.steps.end()) {
        _ if excerpt.is_whole => "the whole run".to_owned(),
        (first, last) if first == last => format!("step {first}"),
        (first, last) => format!("steps {first} to {last}"),
    };
    let others = if excerpt.is_whole || options.steps.is_some() { "" } else { " --steps chooses others." };
    Ok(format!("Wrote {steps} to {}.{others} Open it at {viewer}", options.output.display()))
}

pub fn run(options: &Options) -> Result<i32> {
    let run = Run::open(&options.trace, options.attempt)?;
    let is_the_trace = options
        .output
        .canonicalize()
        .is_ok_and(|output| options.trace.canonicalize().is_ok_and(|trace| output == trace));
    anyhow::ensure!(!is_the_trace, "{} is the trace itself; choose another output", options.output.display());
    let done = match options.format {
        Format::MemoryViz => timeline(options, &run, memory_viz, "https://pytorch.org/memory_viz")?,
        Format::Perfetto => timeline(options, &run, perfetto, "https://ui.perfetto.dev")?,
    };
    let _ = render::exported(&done, &run).write_to(io::stderr());
    Ok(0)
}
