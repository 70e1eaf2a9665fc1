//! `gradtape report`.

use crate::args::{Python, Source, Which};
use crate::{answer, progress_bar, render};
use anyhow::Result;
use clap::Args;
use gradtape_debugger::diagnose::{Question, diagnose};
use gradtape_debugger::replay::{Backend, EngineBackend, TorchBackend};
use gradtape_debugger::report::{self, report};
use gradtape_debugger::{Error, Framework, Run};
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

#[derive(Args)]
#[command(after_help = "Examples:
  gradtape report run.tape -o bug.tape > issue.md
  gradtape report run.tape --no-values     With made-up numbers in place of your data and weights
  gradtape report run.tape --full          The whole step, with the model

The Markdown for an issue goes to standard output, and what the file discloses to standard error.")]
pub struct Options {
    #[command(flatten)]
    source: Source,
    /// The file to write. Only an earlier report is replaced
    #[arg(short, long, value_name = "FILE", default_value = "bug.tape", value_parser = gradtape_engine::raw::typed_path())]
    output: PathBuf,
    /// Keep the whole step, with every weight that it reads and its batch
    #[arg(long)]
    full: bool,
    /// Replace the values with synthetic ones, and say whether the failure survives that
    #[arg(long, conflicts_with = "full")]
    no_values: bool,
    /// Load a Python module, and let the custom ops that it defines run; may be repeated
    #[arg(long = "import", value_name = "MODULE")]
    imports: Vec<String>,
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    pub python: Python,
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
        Framework::Engine => work(&mut [&mut engine]),
        Framework::Torch => work(&mut [&mut engine, &mut torch]),
    }
}

pub fn run(options: &Options, python: OsString) -> Result<i32> {
    let run = gradtape_debugger::attempts::open(&options.source.trace, options.source.attempt)?;
    let wishes =
        report::Options { question: options.which.question(), full: options.full, no_values: options.no_values };
    let made =
        with_backends(&run, (python, options.imports.clone()), |all| report(&run, &wishes, all, &options.output))?;
    // From the file, so that the text tells no more than the file does.
    let packed = Run::open(&options.output, None)?;
    let diagnosis = diagnose(&packed, &Question::default())?;
    answer(options.source.json, &made, || render::issue(&made, &diagnosis, &packed))?;
    if !options.source.json {
        let _ = render::disclosure(&made, &options.output, options.no_values).write_to(io::stderr());
    }
    Ok(0)
}
