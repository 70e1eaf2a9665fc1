//! The `gradtape` command. It is a library so that the Python package can offer the very same one.
//!
//! This crate is internal to gradtape, and has no stable interface.

mod args;
mod demo;
mod devices;
mod diff;
mod ending;
mod export;
mod killed;
mod launch;
mod render;
mod repeat;
mod report;
mod train;
#[cfg(feature = "viewer")]
mod view;

pub use gradtape_engine::raw::{parse_max_size, parse_size};

use anyhow::{Result, bail};
use args::{Backend, Cli, Command};
use clap::{CommandFactory, Parser};
use gradtape_debugger::diagnose::{Diagnosis, Question, Verdict, diagnose, replay_request};
use gradtape_debugger::replay::{self, EngineBackend, Request, TorchBackend, replay};
use gradtape_debugger::{Run, attempts, info::info};
use gradtape_recorder::format::Start;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use render::Page;
use serde::Serialize;
use std::ffi::OsString;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

const FINDING: i32 = 1;
const CANNOT_ANSWER: i32 = 2;

/// Runs a command line and returns its exit code. `own_python` is the interpreter that this is running in, if any.
pub fn run(arguments: impl IntoIterator<Item = OsString>, own_python: Option<OsString>) -> i32 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code();
        }
    };
    execute(cli.command, own_python).unwrap_or_else(|error| {
        complain(&error);
        CANNOT_ANSWER
    })
}

fn execute(command: Command, own_python: Option<OsString>) -> Result<i32> {
    let python =
        |chosen: &args::Python| chosen.python.clone().or(own_python.clone()).unwrap_or_else(launch::python_on_path);
    match command {
        Command::Record(options) => record(&options, &python(&options.python)),
        Command::Train(model) => train::run(&model),
        Command::Demo(options) => demo::run(&options),
        Command::Devices(options) => devices::run(&options),
        #[cfg(feature = "viewer")]
        Command::View(options) => view::run(&options, own_python.clone(), python(&options.python)),
        #[cfg(not(feature = "viewer"))]
        Command::View(_) => bail!("this gradtape was built without the viewer"),
        Command::Diagnose(options) => run_diagnose(&options),
        Command::Replay(options) => run_replay(&options, python(&options.python)),
        Command::Diff(options) => diff::run(&options),
        Command::Export(options) => export::run(&options, python(&options.python)),
        Command::Report(options) => report::run(&options, python(&options.python)),
        Command::Info(options) => run_info(&options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "gradtape", &mut script);
            printed(io::stdout().write_all(&script)).map(|()| 0)
        }
    }
}

/// The diagnosis of a job, or else of one attempt, without colour, for a notebook or a log.
pub fn diagnosis_text(trace: &Path, attempt: u32, job: Option<&str>) -> Result<String, gradtape_debugger::Error> {
    let run = match job {
        Some(job) => attempts::open_own(trace, |start| start.job == job)?,
        None => Run::open(trace, Some(attempt))?,
    };
    Ok(render::diagnosis(&diagnose(&run, &Question::default())?, &run).plain())
}

fn complain(error: &anyhow::Error) {
    let _ = render::error(&format!("{error:#}")).write_to(io::stderr());
}

fn answer(json: bool, value: &impl Serialize, page: impl FnOnce() -> Page) -> Result<()> {
    printed(match json {
        true => writeln!(io::stdout(), "{}", render::json(value)?),
        false => page().write_to(io::stdout()),
    })
}

/// A reader such as `head` may leave early, which changes nothing about the answer.
fn printed(written: io::Result<()>) -> Result<()> {
    Ok(written.or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?)
}

/// Shown only on a terminal, and gone when dropped.
fn progress_bar(message: &'static str) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {msg} {bar:30} {percent}%").unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::no_length().with_style(style).with_message(message).with_finish(ProgressFinish::AndClear);
    bar.enable_steady_tick(Duration::from_millis(100));
    bar
}

fn moving(bar: &ProgressBar) -> impl Fn(u64, u64) {
    |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}

fn record(options: &args::Record, python: &OsString) -> Result<i32> {
    let (exit_code, job) = launch::record(options, python)?;
    // A recording whose folder has vanished has said so itself.
    if let Some(job) = job.filter(|_| !options.quiet && options.output.exists()) {
        match judged(&options.output, |start| start.job == job) {
            Ok((diagnosis, run)) => {
                let _ = Page::blank_line().followed_by(render::diagnosis(&diagnosis, &run)).write_to(io::stderr());
            }
            Err(error) => complain(&error.into()),
        }
    }
    Ok(exit_code)
}

fn judged(trace: &Path, is_own: impl Fn(&Start) -> bool) -> Result<(Diagnosis, Run), gradtape_debugger::Error> {
    let run = attempts::open_own(trace, is_own)?;
    Ok((diagnose(&run, &Question::default())?, run))
}

fn run_diagnose(options: &args::Diagnose) -> Result<i32> {
    let run = attempts::open(&options.source.trace, options.source.attempt)?;
    let question = Question { memory_limit: options.memory_limit, ..options.which.question() };
    let diagnosis = attempts::diagnose_among_others(&run, &question)?;
    answer(options.source.json, &diagnosis, || render::diagnosis(&diagnosis, &run))?;
    Ok(if diagnosis.verdict == Verdict::Healthy { 0 } else { FINDING })
}

/// The backend that was asked for or else the default, and a note if that is not what a user would expect.
fn backend_for(
    options: &args::Replay,
    run: &Run,
    request: &Request,
    python: OsString,
) -> Result<(Box<dyn replay::Backend>, Option<String>)> {
    let mut torch = TorchBackend::new(python, options.imports.clone(), options.device.clone());
    let note = match options.backend {
        Some(Backend::Torch) => return Ok((Box::new(torch), None)),
        Some(Backend::Engine) => None,
        None => match replay::needs_torch(run, request, !options.imports.is_empty())? {
            None => None,
            Some(why) => match torch.check() {
                Ok(()) => return Ok((Box::new(torch), Some(format!("PyTorch ran this replay, since {why}.")))),
                Err(error) => Some(format!("PyTorch could run more of this step, but {error}.")),
            },
        },
    };
    Ok((Box::new(EngineBackend::new(options.device.clone())?), note))
}

fn run_replay(options: &args::Replay, python: OsString) -> Result<i32> {
    let run = attempts::open(&options.source.trace, options.source.attempt)?;
    let request = replay_request(&run, &options.which.question())?;
    let request = Request { step: options.step, rank: options.rank, memory_limit: options.memory_limit, ..request };
    if let Some(times) = options.repeat {
        return repeat::run(options, &run, request, times, python);
    }
    if options.device.as_ref().is_some_and(|device| device.contains(',')) {
        bail!("several devices are compared with --repeat");
    }
    let bar = progress_bar("Replaying");
    let progress = moving(&bar);
    let replayed = match options.dtype {
        Some(_) if matches!(options.backend, Some(Backend::Torch)) => bail!("--dtype needs the engine backend"),
        Some(wide) => replay::replay_wider(&run, &request, options.device.clone(), wide, progress),
        None => {
            let (mut backend, note) = backend_for(options, &run, &request, python)?;
            replay(&run, &request, &mut *backend, progress).map(|mut replayed| {
                replayed.notes.extend(note);
                replayed
            })
        }
    };
    bar.finish_and_clear();
    let replayed = replayed?;
    answer(options.source.json, &replayed, || render::replay(&replayed))?;
    Ok(if replayed.succeeded() { 0 } else { FINDING })
}

fn run_info(options: &args::Info) -> Result<i32> {
    let mut run = attempts::open(&options.source.trace, options.source.attempt)?;
    if options.verify {
        let bar = progress_bar("Verifying");
        bar.set_length(run.trace.bytes);
        run.verify(|bytes| bar.inc(bytes));
        run.decode_all();
        bar.finish_and_clear();
    }
    let info = info(&run);
    answer(options.source.json, &info, || render::info(&info, &run))?;
    Ok(0)
}
