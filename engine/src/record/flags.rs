//! The command-line flags that any training program can take.

use super::{environment, exits};
use crate::device::say;
use crate::error::error;
use crate::{DType, Device, Result};
use bytesize::ByteSize;
use clap::builder::{OsStringValueParser, PossibleValue, PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, Parser};
use gradtape_kernels::Simd;
use gradtape_recorder::format::Summary;
use gradtape_recorder::record::{Budgets, Options, Recording};
use gradtape_recorder::write::{FolderError, LEAST_MAX_BYTES, Launch, RankFolder, Share, Writer, watch_exit_status};
use std::path::{Path, PathBuf};

const MOST_THREADS: u64 = 1024;

/// `--record`, `--device`, `--memory-limit` and `--threads`, to flatten into a program's own `clap` parser.
///
/// ```no_run
/// use clap::Parser;
///
/// #[derive(Parser)]
/// struct Cli {
///     #[arg(long, default_value_t = 100)]
///     steps: usize,
///     #[command(flatten)]
///     gradtape: gradtape_engine::Flags,
/// }
///
/// let device = Cli::parse().gradtape.open()?;
/// # Ok::<(), gradtape_engine::Error>(())
/// ```
///
/// A program with no flags of its own needs only [`Device::from_args`], and one with no command line can fill in
/// `Flags::default()`.
#[derive(Args, Clone, Debug, Default)]
#[command(about = None, long_about = None)]
#[group(id = "gradtape")]
#[non_exhaustive]
pub struct Flags {
    /// Record the run into this trace. One that exists gains an attempt
    #[arg(long, value_name = "TRACE", env = "GRADTAPE_RECORD", hide_env = true, value_parser = typed_path())]
    pub record: Option<PathBuf>,
    /// The most that the trace may take. The oldest ops make room for new ones [default: 16GiB, or less on a small disk]
    #[arg(long, value_name = "SIZE", env = "GRADTAPE_MAX_SIZE", hide_env = true, value_parser = parse_max_size)]
    pub max_size: Option<u64>,
    /// Room in the trace for batches. Any step replays for as long as they fit [default: 512MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, hide_short_help = true)]
    pub keep_batches: Option<u64>,
    /// Keep the values of these steps, such as 100,200, even once the batches have outgrown their room
    #[arg(long, value_name = "STEPS", env = "GRADTAPE_KEEP", hide_env = true, value_delimiter = ',', value_parser = parse_step, hide_short_help = true)]
    pub keep: Vec<u64>,
    /// While recording, run this share of ops twice and compare the bits, to catch faulty hardware
    #[arg(long, value_name = "SHARE", value_parser = parse_share, requires = "record", hide_short_help = true)]
    pub recheck: Option<f64>,
    /// Where to compute: cpu, gpu, cuda:N or opencl:N [default: cpu]
    #[arg(long)]
    pub device: Option<String>,
    /// Fail as a device of this size would, such as 8GiB or 500MB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub memory_limit: Option<u64>,
    /// Threads to compute with, which changes no result [default: one for each core]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_THREADS))]
    pub threads: Option<usize>,
    /// The instruction set to compute with, which changes no result: portable, avx2 or avx512 [default: the best]
    #[arg(long, value_name = "LEVEL")]
    pub simd: Option<String>,
    /// A program that takes these from its user tells that user what the trace will allow.
    #[arg(skip = true)]
    tells_all: bool,
}

/// A path with its `~` expanded, which shells leave alone after `=`, and on Windows always.
pub fn typed_path() -> impl TypedValueParser<Value = PathBuf> {
    OsStringValueParser::new().map(|path| gradtape_recorder::expand_home(path.as_ref()))
}

/// Bytes, or a number with a unit. A letter alone is a power of 1024, as it is to Docker and Slurm.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let mut text = text.trim().replace('_', "").to_lowercase();
    if text.ends_with(['k', 'm', 'g', 't', 'p']) {
        text += "ib";
    }
    let with_exponent = || text.parse::<f64>().ok().filter(|bytes| (0.0..u64::MAX as f64).contains(bytes));
    let size = text.parse::<ByteSize>().ok().map(|size| size.0).or_else(|| Some(with_exponent()? as u64));
    size.ok_or_else(|| "expected bytes, or a number with a unit such as 8GiB or 500MB".to_owned())
}

/// One of these float dtypes, by any of its usual names. The flag needs `ignore_case`.
pub fn typed_dtype(allowed: &'static [DType]) -> impl TypedValueParser<Value = DType> {
    let value = |dtype: &DType| {
        let others: &[_] = match dtype {
            DType::F64 => &["fp64", "float64", "double", "64", "torch.float64", "torch.double"],
            DType::F32 => &["fp32", "float32", "float", "32", "torch.float32", "torch.float"],
            DType::F16 => &["fp16", "float16", "half", "16", "torch.float16", "torch.half"],
            DType::BF16 => &["bfloat16", "torch.bfloat16"],
            _ => &[],
        };
        PossibleValue::new(dtype.name()).aliases(others)
    };
    let named = move |typed: String| allowed.iter().copied().find(|dtype| value(dtype).matches(&typed, true));
    PossibleValuesParser::new(allowed.iter().map(value)).try_map(move |typed| named(typed).ok_or("it is no dtype"))
}

/// One of a list, as in `100, 200`.
pub fn parse_step(text: &str) -> Result<u64, &'static str> {
    text.trim().replace('_', "").parse().map_err(|_| "give steps as whole numbers with commas between, such as 100,200")
}

/// A share of ops, as `--recheck` takes it.
pub fn parse_share(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|share| (0.0..=1.0).contains(share))
        .ok_or("expected a share from 0 to 1, such as 0.01")
}

/// A size that a trace can keep to.
pub fn parse_max_size(text: &str) -> Result<u64, String> {
    let too_small = || format!("a trace needs at least {}", ByteSize(LEAST_MAX_BYTES).display().si());
    Some(parse_size(text)?).filter(|&bytes| bytes >= LEAST_MAX_BYTES).ok_or_else(too_small)
}

fn simd_named(name: &str) -> Result<Simd> {
    let name = if name.eq_ignore_ascii_case("scalar") { "portable" } else { name };
    let names = || Simd::available().into_iter().map(|level| (format!("{level:?}").to_lowercase(), level));
    let found = names().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
    found.map(|(_, level)| level).ok_or_else(|| {
        error!("this processor has no {name}; it has {}", names().map(|(name, _)| name).collect::<Vec<_>>().join(", "))
    })
}

impl Flags {
    /// The device that the flags describe, with its recording begun.
    pub fn open(&self) -> Result<Device> {
        let simd = self.simd.as_deref().map_or(Ok(Simd::best()), simd_named)?;
        let device = match self.device.as_deref().unwrap_or("cpu") {
            name if gradtape_gpu::plain_name(name) == "cpu" => Device::cpu_with(self.threads, simd),
            name => Device::open(name)?,
        };
        self.set_up(device)
    }

    pub(crate) fn set_up(&self, device: Device) -> Result<Device> {
        if let Some(bytes) = self.memory_limit {
            device.set_memory_limit(bytes);
        }
        if let Some(trace) = self.record.as_ref().filter(|trace| !trace.as_os_str().is_empty()) {
            self.start_recording(&device, trace)?;
        }
        Ok(device)
    }

    fn start_recording(&self, device: &Device, trace: &Path) -> Result<()> {
        let cannot = |cause: &dyn std::fmt::Display| error!(File: "{cause}");
        let folder = match RankFolder::claim(trace, &Launch::default()) {
            Err(cause @ FolderError::Io { .. }) => {
                say(format_args!("the program runs without being recorded: {cause}"));
                return Ok(());
            }
            claimed => claimed.map_err(|cause| cannot(&cause))?,
        };
        let (usual, source, tells_all) = (Budgets::default(), "engine".to_owned(), self.tells_all);
        let budgets = Budgets { batches: self.keep_batches.unwrap_or(usual.batches), ..usual };
        let job = std::env::var(Launch::JOB_VARIABLE).unwrap_or_else(|_| Launch::new_job());
        let options = Options {
            source,
            world_size: 1,
            job,
            budgets,
            keep: self.keep.clone(),
            runs_on: true,
            tells_all,
            ..Options::default()
        };
        let share = Share::new(self.max_size, 1);
        let mut recording = Recording::new(Writer::within(&folder, share).map_err(|cause| cannot(&cause))?, options);
        // Exit functions run last first, and the status is added to a trace that is complete.
        watch_exit_status(folder, || {});
        exits::watch(device);
        recording.summarise(Summary::Environment(environment::describe(&device.lock())));
        device.begin_recording(recording, self.recheck.unwrap_or(0.0));
        Ok(())
    }
}

impl Device {
    /// The device that the command line asks for with [`Flags`]. For `--help` or any other flag, the process exits.
    pub fn from_args() -> Result<Device> {
        #[derive(Parser)]
        #[command(about = None)]
        struct CommandLine {
            #[command(flatten)]
            flags: Flags,
        }
        CommandLine::parse().flags.open()
    }
}
