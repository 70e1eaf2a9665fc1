//! `gradtape train`: one of the built-in models, with its progress on the terminal.

use crate::diagnose::judged;
use crate::ending;
use crate::output::{CANNOT_ANSWER, complain};
use crate::render::{self, Page};
use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use gradtape_debugger::diagnose::Diagnosis;
use gradtape_engine::nn::{Gru, Lstm};
use gradtape_engine::{Device, Flags, Tensor};
use gradtape_models::{Recipe, Training, gcn, gpt, recurrent, vae};
use gradtape_recorder::format::{Exit, Start};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

/// How many lines of progress a run prints.
const REPORTS: u64 = 10;
const INTERRUPTED: i32 = 130;

#[derive(Subcommand)]
pub enum Model {
    /// A GPT: a small one on bytes, or a pretrained GPT-2
    #[command(after_help = "Examples:
  gradtape train gpt --data book.txt --record run.tape
  gradtape train gpt --weights distilgpt2/ --data book.txt --save model.safetensors
  gradtape train gpt --dtype f16 --create-graph --record run.tape
      Fails: NaN gradients, but only with both flags
  gradtape train gpt --context 32 --record run.tape
      Fails: an index out of bounds")]
    Gpt(Train<gpt::Options>),
    /// A language model on an LSTM
    Lstm(Train<recurrent::Options<Lstm>>),
    /// A language model on a GRU
    Gru(Train<recurrent::Options<Gru>>),
    /// A graph convolutional network that finds communities
    #[command(after_help = "Examples:
  gradtape train gcn --learn-edges --memory-limit 48MiB --record run.tape
      Fails: out of memory in backward
  gradtape train gcn --learn-edges --members 3000 --edges 6 --width 10 --memory-limit 70MiB --record run.tape
      Fails: enough memory is free, but in pieces")]
    Gcn(Train<gcn::Options>),
    /// A variational autoencoder for sequences
    #[command(after_help = "Example:
  gradtape train vae --keep-loss --memory-limit 6MiB --record run.tape
      Fails: out of memory, on a shorter sequence than those that passed")]
    Vae(Train<vae::Options>),
}

#[derive(Args)]
pub struct Train<M: Args> {
    #[command(flatten)]
    common: Common,
    #[command(flatten, next_help_heading = "Model")]
    model: M,
}

#[derive(Args)]
pub struct Common {
    #[command(flatten)]
    pub flags: Flags,
    /// Batches to train on [default: enough to learn, in seconds]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    steps: Option<u64>,
    /// Where the random numbers start
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Write the trained weights as safetensors
    #[arg(long, value_name = "FILE", value_parser = gradtape_engine::raw::typed_path())]
    save: Option<PathBuf>,
    #[command(flatten)]
    force: crate::args::Force,
    /// Print only JSON, with the loss of each step
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    /// One that is not finite is `null`.
    losses: Vec<f64>,
    parameters: i64,
    peak_bytes: u64,
}

impl Model {
    pub fn parts(&self) -> (&Common, &dyn Recipe) {
        match self {
            Model::Gpt(train) => (&train.common, &train.model),
            Model::Lstm(train) => (&train.common, &train.model),
            Model::Gru(train) => (&train.common, &train.model),
            Model::Gcn(train) => (&train.common, &train.model),
            Model::Vae(train) => (&train.common, &train.model),
        }
    }
}

/// Set by the first Ctrl-C, so that the run ends after its step with a whole trace. A second one ends it at once.
fn interruption() -> Arc<AtomicBool> {
    use signal_hook::consts::{SIGINT, SIGTERM};
    let flag = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        let _ = signal_hook::flag::register_conditional_default(signal, Arc::clone(&flag));
        let _ = signal_hook::flag::register(signal, Arc::clone(&flag));
    }
    flag
}

struct Trainer<'a> {
    common: &'a Common,
    device: Device,
    report: Report,
    is_interrupted: Arc<AtomicBool>,
}

impl Trainer<'_> {
    fn say(&self, text: &str) {
        if !self.common.json {
            let _ = render::text(text).write_to(io::stdout());
        }
    }

    fn finish_recording(&self) {
        self.device.finish_recording().unwrap_or_else(|error| complain(&error.into()));
    }

    fn take_steps(&mut self, training: &mut dyn Training, steps: u64) -> Result<()> {
        let style = ProgressStyle::with_template("{bar:30} step {pos} of {len}, {msg}, {eta} left")?;
        let bar = ProgressBar::new(steps).with_style(style).with_finish(ProgressFinish::AndClear);
        for number in (0..steps).take_while(|_| !self.is_interrupted.load(Ordering::Relaxed)) {
            let batch = training.describe_batch(number).map(|batch| format!("   {batch}")).unwrap_or_default();
            let line = |outcome: String| format!("step {number:>0$}   {outcome}{batch}", steps.to_string().len());
            let loss =
                training.step(number).inspect_err(|_| bar.suspend(|| self.say(&line("failed     ".to_owned()))))?;
            self.report.losses.push(loss);
            bar.set_message(format!("loss {loss:.4}"));
            bar.inc(1);
            if number % steps.div_ceil(REPORTS) == 0 || number + 1 == steps || !loss.is_finite() {
                bar.suspend(|| self.say(&line(format!("loss {loss:.4}"))));
            }
            if !loss.is_finite() {
                bail!("the loss is {loss} at step {number}, so training stopped");
            }
        }
        Ok(())
    }

    fn train(&mut self, recipe: &dyn Recipe) -> Result<()> {
        self.device.seed(self.common.seed);
        let mut training = recipe.start(&self.device).inspect_err(|_| self.finish_recording())?;
        self.report.parameters = training.module().parameters().iter().map(Tensor::numel).sum();
        self.say(&format!("Training {} parameters on {}", self.report.parameters, self.device));
        let start = Instant::now();
        let outcome = self.take_steps(&mut *training, self.common.steps.unwrap_or(recipe.usual_steps()));
        // Here, so that the trace has none of the checking, saving and sampling below.
        self.finish_recording();
        self.report.peak_bytes = self.device.memory().peak_allocated;
        outcome?;
        for (name, tensor) in training.module().named_tensors() {
            let is_sound = gradtape_engine::raw::measure(&tensor)?.is_finite();
            anyhow::ensure!(is_sound, "the last step left NaN or Inf in {name}, so nothing is saved");
        }
        let (steps, peak) = (
            gradtape_debugger::words::counted(self.report.losses.len() as u64, "step"),
            bytesize::ByteSize(self.report.peak_bytes),
        );
        self.say(&format!("{steps} in {:.1} s, with at most {peak} in tensors.", start.elapsed().as_secs_f64()));
        if let Some(path) = &self.common.save {
            training.module().save(path)?;
        }
        if !self.common.json && !self.is_interrupted.load(Ordering::Relaxed) {
            training.module().set_training(false);
            self.say(&training.show()?);
        }
        Ok(())
    }
}

/// Trains, and completes the trace. The inner result says whether training went well.
pub fn train(model: &Model) -> Result<Result<i32>> {
    let (common, recipe) = model.parts();
    if let Some(path) = &common.save {
        common.force.output(path)?;
    }
    gradtape_models::embed_sources();
    let mut trainer =
        Trainer { common, device: common.flags.open()?, report: Report::default(), is_interrupted: interruption() };
    let outcome = trainer.train(recipe);
    if common.json {
        let _ = writeln!(io::stdout(), "{}", serde_json::to_string(&trainer.report)?);
    }
    Ok(outcome.map(|()| if trainer.is_interrupted.load(Ordering::Relaxed) { INTERRUPTED } else { 0 }))
}

pub fn run(model: &Model) -> Result<i32> {
    let began = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64();
    let (common, _) = model.parts();
    let trace = common.flags.record.as_ref().filter(|_| !common.json);
    // In a container, every run has the same id.
    let is_own = move |start: &Start| start.pid == std::process::id() && start.unix_seconds >= began;
    let watcher = trace.map(|trace| crate::Watcher::printing(trace.clone(), is_own));
    let outcome = train(model)?;
    drop(watcher);
    if let (Some(trace), Ok(INTERRUPTED)) = (trace, &outcome) {
        ending::tell(trace, is_own, std::process::id(), Exit { code: Some(INTERRUPTED.into()), ..Exit::default() })?;
    }
    // A run that could not begin, for a missing file say, has no op to diagnose.
    let explains = |(diagnosis, _): &(Diagnosis, _)| {
        outcome.is_ok() || diagnosis.failure.as_ref().is_some_and(|failure| failure.place.op.is_some())
    };
    match (trace.and_then(|trace| judged(trace, is_own).ok()).filter(explains), &outcome) {
        (Some((diagnosis, run)), _) => {
            let _ = Page::blank_line().followed_by(render::diagnosis(&diagnosis, &run)).write_to(io::stderr());
        }
        (None, Err(error)) => complain(error),
        (None, Ok(_)) => {}
    }
    Ok(outcome.unwrap_or(CANNOT_ANSWER))
}
