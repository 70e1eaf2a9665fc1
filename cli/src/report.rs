//! `gradtape report`.

use crate::args::{Force, Python, Source, Which};
use crate::output::{answer, progress_bar};
use crate::render;
use anyhow::Result;
use clap::Args;
use gradtape_debugger::diagnose::{Question, diagnose};
use gradtape_debugger::replay::{Backend, EngineBackend, TorchBackend};
use gradtape_debugger::report::{self, report};
use gradtape_debugger::{Error, Framework, Run};
use serde::Serialize;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

#[derive(Args)]
#[command(after_help = "Examples:
  gradtape report run.tape -o bug.tape > issue.md
  gradtape report run.tape --values        With the few real values that the failing op read
  gradtape report run.tape --full          The whole step, with the model

The file has made-up values unless you ask for yours, and no text that the Markdown does not show.
The Markdown for an issue goes to standard output, and what the file discloses to standard error.")]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "bug.tape", value_parser = gradtape_engine::raw::typed_path())]
    output: PathBuf,
    #[command(flatten)]
    force: Force,
    /// For a run with no failure, the step to keep [default: that of its highest spike]
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    /// Keep the whole step, with every weight that it reads and its batch
    #[arg(long, conflicts_with = "no_values")]
    full: bool,
    #[command(flatten)]
    values: Values,
    /// Load a Python module, and let the custom ops that it defines run; may be repeated
    #[arg(long = "import", value_name = "MODULE")]
    imports: Vec<String>,
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    pub python: Python,
}

#[derive(Args)]
pub struct Values {
    /// Keep the real values that the failing op read, and exact statistics
    #[arg(long, overrides_with = "no_values")]
    pub values: bool,
    /// Make up values that fail in the same way (the default)
    #[arg(long)]
    pub no_values: bool,
}

#[derive(Serialize)]
struct Answer<'a> {
    #[serde(flatten)]
    report: &'a report::Report,
    markdown: String,
}

/// Lends the engine, and after it PyTorch if that recorded the run. PyTorch starts only if it is used.
pub fn with_backends<T>(
    run: &Run,
    (python, imports): (OsString, Vec<String>),
    work: impl FnOnce(&mut [&mut dyn Backend]) -> Result<T, Error>,
) -> Result<T, Error> {
    let (mut engine, mut torch) = (EngineBackend::new(None)?, TorchBackend::new(python, imports, None));
    let _bar = progress_bar("Replaying");
    match run.framework() {
        Framework::Torch => work(&mut [&mut engine, &mut torch]),
        _ => work(&mut [&mut engine]),
    }
}

pub fn run(options: &Options, python: OsString) -> Result<i32> {
    let run = gradtape_debugger::attempts::open(&options.source.trace, options.source.attempt)?;
    let output = options.force.output(&options.output)?;
    anyhow::ensure!(output.is_file(), "a report must go to a file, which {} is not", options.output.display());
    let wishes = report::Options {
        question: options.which.question(),
        full: options.full,
        values: options.values.values,
        step: options.step,
    };
    let made = with_backends(&run, (python, options.imports.clone()), |all| report(&run, &wishes, all, &output))?;
    // From the file, so that the text tells what the file does.
    let packed = Run::open(&options.output, None)?;
    let issue = render::issue(&made, &diagnose(&packed, &Question::default())?, &packed);
    answer(options.source.json, &Answer { report: &made, markdown: issue.plain() }, || issue)?;
    if !options.source.json {
        let _ = render::disclosure(&made, &options.output).write_to(io::stderr());
    }
    Ok(0)
}
