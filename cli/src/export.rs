//! `gradtape export`.

use crate::args::{DEFAULT_TRACE, Force, Python, Which};
use crate::render;
use crate::report::{Values, with_backends};
use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use gradtape_debugger::export::{self, Excerpt, Selection, memory_viz, perfetto};
use gradtape_debugger::report;
use gradtape_debugger::{Framework, Output, Run};
use gradtape_recorder::format::EventId;
use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// One page for a browser, with the answer, the graph and the run's history
    Html,
    /// A snapshot for PyTorch's memory viewer
    MemoryViz,
    /// A timeline of steps, ops and memory, as JSON for Perfetto
    Perfetto,
    /// A short script that shows the failure with the run's framework alone
    Python,
    /// The inputs and outputs of the failing op, or of another, or the batch
    Safetensors,
    /// The history of the loss and of every layer, as a folder for TensorBoard
    Tensorboard,
}

#[derive(Args)]
#[command(after_help = "Examples:
  gradtape export run.tape --format html -o run.html
  gradtape export run.tape --format memory-viz -o memory.pickle
  gradtape export run.tape --format perfetto --steps 410-412 -o timeline.json
  gradtape export run.tape --format python -o repro.py
  gradtape export run.tape --format safetensors --batch -o batch.safetensors
  gradtape export run.tape --format tensorboard -o logs/run")]
pub struct Options {
    /// A recording's folder or a packed trace, here or at user@host:path
    #[arg(default_value = DEFAULT_TRACE)]
    trace: PathBuf,
    #[arg(long, value_enum, ignore_case = true)]
    format: Format,
    /// The file to write, or for tensorboard the folder
    #[arg(short, long, value_name = "FILE", value_parser = gradtape_engine::raw::typed_path())]
    output: PathBuf,
    #[command(flatten)]
    force: Force,
    /// For a timeline: one step, FIRST-LAST, or all [default: as many as a browser can show, up to the failure or the end]
    #[arg(long, value_parser = steps)]
    steps: Option<RangeInclusive<u64>>,
    /// [default: the rank where the failure began, or else the first; for perfetto, all]
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Which run under this path, counting from 0 [default: the last]
    #[arg(long, value_name = "N")]
    attempt: Option<u32>,
    /// For safetensors and html: the op with this id, as the viewer and Python give it [default: the failing one]
    #[arg(long, value_name = "ID")]
    op: Option<u64>,
    /// For safetensors: what the model and the loss were given in the failing pass, or else in that of the highest spike
    #[arg(long, conflicts_with = "op")]
    batch: bool,
    /// With --batch: the step whose batch to write. For html: the step whose graph to show
    #[arg(long, value_name = "N")]
    step: Option<u64>,
    #[command(flatten)]
    values: Values,
    /// For python and safetensors: load a Python module, and let the custom ops that it defines run; may be repeated
    #[arg(long = "import", value_name = "MODULE")]
    imports: Vec<String>,
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    pub python: Python,
}

impl Options {
    /// A flag that was given, and means nothing to this format.
    fn stray_flag(&self) -> Option<&'static str> {
        let (is_script, is_tensors) = (self.format == Format::Python, self.format == Format::Safetensors);
        let (replays, is_page) = (is_script || is_tensors, self.format == Format::Html);
        let flags = [
            ("--steps", self.steps.is_some() && (replays || is_page || self.format == Format::Tensorboard)),
            ("--rank", self.rank.is_some() && is_script),
            ("--op", self.op.is_some() && !is_tensors && !is_page),
            ("--batch", self.batch && !is_tensors),
            ("--values", self.values.values && !replays),
            ("--no-values", self.values.no_values && !is_script),
            ("--import", !self.imports.is_empty() && !replays),
            ("--failure", self.which.failure.is_some() && !replays && !is_page),
            ("--harmless", !self.which.declared.harmless.is_empty() && !replays && !is_page),
        ];
        flags.into_iter().find_map(|(flag, is_stray)| is_stray.then_some(flag))
    }
}

fn steps(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        _ if text == "all" => Ok(0..=u64::MAX),
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("give a step, a range such as 10-12, or all"),
    }
}

const TIMELINE_DISCLOSES: &str = "It discloses your files' full paths, source lines, module and parameter names, \
    shapes, marks and error messages, and may give exact statistics. It holds no tensor. To share less, export from a \
    report.";

/// Unless some of the trace did not arrive.
fn save(run: &Run, output: &Output, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    Ok(output.write(|file| write(file).and_then(|()| run.trace.check_connection().map_err(io::Error::other)))?)
}

fn page(options: &Options, (run, output): (&Run, &Output)) -> Result<String> {
    let (question, op) = (options.which.question(), options.op.map(EventId));
    let page =
        gradtape_page::page(run, &gradtape_page::Options { question, rank: options.rank, step: options.step, op })?;
    save(run, output, |file| file.write_all(page.as_bytes()))?;
    Ok(format!(
        "Wrote {}. Open it in any browser; it needs no network.\n{}",
        options.output.display(),
        gradtape_page::DISCLOSES
    ))
}

/// Returns what to tell the user.
fn timeline(
    options: &Options,
    (run, output): (&Run, &Output),
    write: fn(&Excerpt, &mut dyn Write) -> io::Result<()>,
    viewer: &str,
) -> Result<String> {
    let excerpt = Excerpt::new(run, options.rank, options.steps.clone())?;
    save(run, output, |file| write(&excerpt, file))?;
    let steps = match (excerpt.steps.start(), excerpt.steps.end()) {
        _ if excerpt.is_whole => "the whole run".to_owned(),
        (first, last) if first == last => format!("step {first}"),
        (first, last) => format!("steps {first} to {last}"),
    };
    let others = if excerpt.is_whole || options.steps.is_some() { "" } else { " --steps chooses others." };
    Ok(format!("Wrote {steps} to {}.{others} Open it at {viewer}\n{TIMELINE_DISCLOSES}", options.output.display()))
}

fn script(options: &Options, (run, output): (&Run, &Output), python: OsString) -> Result<String> {
    let wishes =
        report::Options { question: options.which.question(), values: options.values.values, ..Default::default() };
    let script =
        with_backends(run, (python, options.imports.clone()), |all| export::python(run, &wishes, all, output))?;
    save(run, output, |file| file.write_all(script.text.as_bytes()))?;
    let values = if script.has_values { "the real values that those ops read" } else { "none of your values" };
    let framework = Some(run.framework()).filter(|&it| it != Framework::Engine).unwrap_or(Framework::Torch);
    Ok(format!(
        "Wrote {}. It needs only {framework}, and raises an error that shows the failure.\n\
         It discloses the diagnosis, a few ops with their source lines and shapes, and {values}.",
        options.output.display()
    ))
}

fn tensors(options: &Options, (run, output): (&Run, &Output), python: OsString) -> Result<String> {
    let selection = options
        .op
        .map_or(if options.batch { Selection::Batch(options.step) } else { Selection::Failure }, Selection::Op);
    let question = options.which.question();
    let found = with_backends(run, (python, options.imports.clone()), |backends| {
        // What recorded the run gives its very bits.
        backends.reverse();
        export::safetensors(run, (&question, options.rank), selection, backends)
    })?;
    save(run, output, |file| file.write_all(&found.file))?;
    let contents = found.contents.iter().map(|(name, what)| format!("\n  {name}: {what}"));
    let missing = found.missing.iter().map(|why| format!("\nLeft out {why}"));
    Ok(format!(
        "Wrote {}. It discloses the real values of:{}",
        options.output.display(),
        contents.chain(missing).collect::<String>()
    ))
}

/// A file's name is that of its attempt and rank, so only an earlier export of the same is ever replaced.
fn histories(options: &Options, run: &Run) -> Result<String> {
    let (rank, folder) = (run.rank(options.rank)?, &options.output);
    std::fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
    save(run, &Output::new(&folder.join(export::tensorboard_name(rank)), true)?, |file| {
        export::tensorboard(rank, file)
    })?;
    Ok(format!(
        "Wrote the run's history. See it with: tensorboard --logdir {}\n\
         It discloses the loss, and the names and sizes of modules' outputs, weights, gradients and updates.",
        folder.display()
    ))
}

pub fn run(options: &Options, python: OsString) -> Result<i32> {
    if let Some(flag) = options.stray_flag() {
        anyhow::bail!("{flag} does not go with this format; see gradtape export --help");
    }
    anyhow::ensure!(
        options.batch || options.step.is_none() || options.format == Format::Html,
        "--step says whose batch to write, so it needs --batch"
    );
    let run = gradtape_debugger::attempts::open(&options.trace, options.attempt)?;
    run.spare(&options.output)?;
    let output = || options.force.output(&options.output);
    let done = match options.format {
        Format::Html => page(options, (&run, &output()?))?,
        Format::MemoryViz => timeline(options, (&run, &output()?), memory_viz, "https://pytorch.org/memory_viz")?,
        Format::Perfetto => timeline(options, (&run, &output()?), perfetto, "https://ui.perfetto.dev")?,
        Format::Python => script(options, (&run, &output()?), python)?,
        Format::Safetensors => tensors(options, (&run, &output()?), python)?,
        Format::Tensorboard => histories(options, &run)?,
    };
    let _ = render::exported(&done, &run).write_to(io::stderr());
    Ok(0)
}
