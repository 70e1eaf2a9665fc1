//! The flags of the commands.

use clap::{Args, ValueEnum};
use gradtape_debugger::diagnose::Question;
use gradtape_engine::DType;
use gradtape_engine::raw::{Output, OutputError, parse_size, parse_step, typed_dtype, typed_path};
use gradtape_recorder::Harmless;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

pub const DEFAULT_TRACE: &str = "run.tape";

#[derive(Args)]
pub struct Devices {
    /// Prove each GPU in full: every primitive and model against the CPU, a provoked error, and the kernels' speed
    #[arg(long, conflicts_with = "json")]
    pub check: bool,
    /// Check only this one
    #[arg(long, requires = "check")]
    pub device: Option<String>,
    /// Print JSON, for programs
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Demo {
    /// The trace to write
    #[arg(short, long, value_name = "TRACE", default_value = "demo.tape")]
    pub output: PathBuf,
}

#[derive(Args)]
pub struct Python {
    /// The Python that has your framework and gradtape [default: this command's own, or the first on PATH]
    #[arg(long, value_name = "PATH", env = "GRADTAPE_PYTHON", hide_env = true)]
    pub python: Option<OsString>,
}

#[derive(Args)]
pub struct Force {
    /// Replace the output file even if gradtape did not write it
    #[arg(long)]
    force: bool,
}

impl Force {
    /// Call before the work begins, so that a refusal costs none.
    pub fn output(&self, path: &Path) -> anyhow::Result<Output> {
        Output::new(path, self.force).map_err(|error| match error {
            OutputError::Taken(_) => anyhow::anyhow!("{error}, or replace it with --force"),
            _ => error.into(),
        })
    }
}

#[derive(Args)]
pub struct Declared {
    /// A line (train.py:41) or module (encoder.attention) whose NaNs, Infs or suspect ways are meant; may be repeated
    #[arg(long, value_name = "PLACE", value_delimiter = ',')]
    pub harmless: Vec<String>,
}

#[derive(Args)]
pub struct Record {
    /// The trace to write. One that exists gains an attempt, and is never overwritten
    #[arg(short, long, value_name = "TRACE", default_value = DEFAULT_TRACE)]
    pub output: PathBuf,
    /// The most that the trace may take. The oldest ops make room for new ones [default: 16GiB, or less on a small disk]
    #[arg(long, value_name = "SIZE", value_parser = gradtape_engine::raw::parse_max_size)]
    pub max_size: Option<u64>,
    /// Run out of memory as a device of this size would, such as 16GiB or 500MB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory_limit: Option<u64>,
    /// Keep the values of these steps, such as 100,200, so that they replay
    #[arg(long, value_name = "STEPS", value_delimiter = ',', value_parser = parse_step)]
    pub keep: Vec<u64>,
    /// Stop the program when a NaN or an Inf first does harm, as in the loss or the weights
    #[arg(long)]
    pub stop_on_harm: bool,
    #[command(flatten)]
    pub declared: Declared,
    /// Turn torch.compile, tf.function and jax.jit off, so that every op is recorded
    #[arg(long)]
    pub eager: bool,
    /// Run this share of ops twice and compare the bits, to catch faulty hardware: 0.01, say
    #[arg(long, value_name = "SHARE", value_parser = gradtape_engine::raw::parse_share)]
    pub recheck: Option<f64>,
    /// Print only warnings, and no diagnosis
    #[arg(short, long)]
    pub quiet: bool,
    #[command(flatten)]
    pub python: Python,
    /// PROGRAM is a module, as with python -m
    #[arg(short = 'm')]
    pub module: bool,
    /// A Python script or any other command, with its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub program: Vec<OsString>,
}

#[derive(Args)]
pub struct Source {
    /// A recording's folder or a packed trace, here or at user@host:path
    #[arg(default_value = DEFAULT_TRACE)]
    pub trace: PathBuf,
    /// Which run under this path, counting from 0 [default: the last]
    #[arg(long, value_name = "N")]
    pub attempt: Option<u32>,
    /// Print JSON, for programs
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Which {
    /// Which failure, counting from 1 [default: the one that ended the run, or else the first]
    #[arg(long, value_name = "N")]
    pub failure: Option<usize>,
    #[command(flatten)]
    pub declared: Declared,
}

impl Which {
    pub fn question(&self) -> Question {
        Question {
            failure: self.failure,
            harmless: self.declared.harmless.iter().map(|place| Harmless::parse(place)).collect(),
            memory_limit: None,
        }
    }
}

#[derive(Args)]
pub struct Diagnose {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    pub which: Which,
    /// For a healthy run: what its peak held, what would fit this size, and when a leak will reach it
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory_limit: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Pane {
    Graph,
    Values,
    Memory,
    Run,
    Layers,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Theme {
    Light,
    Dark,
}

fn pixels(text: &str) -> Result<[u32; 2], &'static str> {
    let sides =
        text.split_once(['x', 'X', '×']).and_then(|(width, height)| Some([width.parse().ok()?, height.parse().ok()?]));
    let is_possible = |&[width, height]: &[u32; 2]| (900..=7680).contains(&width) && (560..=4320).contains(&height);
    sides.filter(is_possible).ok_or("give a size from 900x560 to 7680x4320")
}

#[derive(Args)]
pub struct View {
    /// A recording's folder or a packed trace, here or at user@host:path. With none, the window offers recent ones and the demo
    pub trace: Option<PathBuf>,
    /// A second trace, to compare with the first
    pub other: Option<PathBuf>,
    /// Which run under the first path, counting from 0 [default: the last]
    #[arg(long, value_name = "N")]
    pub attempt: Option<u32>,
    /// Which failure, counting from 1 [default: the one that ended the run, or else the first]
    #[arg(long, value_name = "N")]
    pub failure: Option<usize>,
    /// Open at this step [default: that of the failure, or else the last]
    #[arg(long, value_name = "N")]
    pub step: Option<u64>,
    /// Open at the op with this id. With --step, at the same op in that step
    #[arg(long, value_name = "ID")]
    pub op: Option<u64>,
    /// What to show in the middle [default: the pane that has the answer]
    #[arg(long, value_enum, ignore_case = true)]
    pub pane: Option<Pane>,
    /// Write the window to a PNG file, and open none
    #[arg(long, value_name = "FILE", value_parser = typed_path())]
    pub screenshot: Option<PathBuf>,
    #[command(flatten)]
    pub force: Force,
    /// [default: 1920x1080 for a screenshot]
    #[arg(long, value_name = "WIDTHxHEIGHT", value_parser = pixels)]
    pub size: Option<[u32; 2]>,
    /// [default: the one last chosen, or the system's; dark for a screenshot]
    #[arg(long, value_enum, ignore_case = true)]
    pub theme: Option<Theme>,
    #[command(flatten)]
    pub python: Python,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Backend {
    /// gradtape's own, which needs no Python
    Engine,
    /// PyTorch, in a process of its own
    Torch,
}

#[derive(Args)]
pub struct Replay {
    #[command(flatten)]
    pub source: Source,
    /// [default: the step where the failure began, or else the latest that can be replayed]
    #[arg(long, value_name = "N")]
    pub step: Option<u64>,
    /// [default: the rank where the failure began, or else the first]
    #[arg(long, value_name = "N")]
    pub rank: Option<u32>,
    /// What runs the ops [default: engine, unless the step needs an op that only torch has]
    #[arg(long, value_enum, ignore_case = true)]
    pub backend: Option<Backend>,
    /// cpu, gpu, cuda:N or opencl:N [default: cpu, or for torch the recorded one if it is here]
    #[arg(long)]
    pub device: Option<String>,
    /// Code or hardware? Replay N times on each device of a list such as cuda:0,cuda:1, and on the CPU, and give a verdict
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..), conflicts_with_all = ["memory_limit", "dtype"])]
    pub repeat: Option<u32>,
    /// Say whether the run's allocations fit a device of this size. Exits 0 if they do
    #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with_all = ["step", "repeat", "dtype"])]
    pub memory_limit: Option<u64>,
    /// Run the step in a wider dtype, to see whether the failure goes away and where rounding errors grow
    #[arg(long, value_parser = typed_dtype(&[DType::F32, DType::F64]), ignore_case = true, conflicts_with = "memory_limit")]
    pub dtype: Option<DType>,
    /// Load a Python module, and let the custom ops that it defines run; may be repeated
    #[arg(long = "import", value_name = "MODULE")]
    pub imports: Vec<String>,
    #[command(flatten)]
    pub which: Which,
    #[command(flatten)]
    pub python: Python,
}

#[derive(Args)]
pub struct Info {
    #[command(flatten)]
    pub source: Source,
    /// Check every checksum and decode every record, however large the trace
    #[arg(long)]
    pub verify: bool,
}
