//! Running the program that is to be recorded.
//!
//! It runs exactly as it would alone, with `GRADTAPE_RECORD` set. The package's start-up hook does the rest, in
//! whichever Python process first runs an op.

use crate::args::Record;
use crate::output::complain;
use crate::{Watcher, ending, killed};
use anyhow::{Context, Result, bail};
use gradtape_recorder::format::{Exit, Start};
use gradtape_recorder::write::{FolderError, Launch, Process, begin_attempt};
use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};

pub fn python_on_path() -> OsString {
    if cfg!(windows) { "python" } else { "python3" }.into()
}

fn is_script(program: &Path) -> bool {
    let extension = program.extension().map(|extension| extension.to_ascii_lowercase());
    extension.is_some_and(|extension| ["py", "pyw", "pyz"].iter().any(|known| extension == *known))
}

/// Better to find out now than after a day's training.
fn check_python(python: &OsString) -> Result<()> {
    let mut probe = Command::new(python);
    probe.args(["-c", "import sys; sys.exit('gradtape._boot' not in sys.modules)"]).env("GRADTAPE_RECORD", "probe");
    let status = probe.stdin(Stdio::null()).stdout(Stdio::null()).status();
    if !status.with_context(|| format!("cannot run {}; name a Python with --python", python.display()))?.success() {
        bail!(
            "{} does not have the gradtape package; install it there with pip, or name another with --python",
            python.display()
        );
    }
    Ok(())
}

/// Returns the program's exit code, and its job unless the trace cannot be written.
pub fn record(options: &Record, python: &OsString) -> Result<(i32, Option<String>)> {
    let (program, arguments) = options.program.split_first().context("there is no program to record")?;
    let path = Path::new(program);
    if path.extension().is_some_and(|extension| extension == "ipynb") {
        bail!("a notebook records itself: put `with gradtape.record():` around the training in its cell");
    }
    let in_python = options.module || is_script(path);
    if in_python && !options.module && !path.exists() {
        bail!("there is no script at {}", path.display());
    }
    let mut command = Command::new(if in_python { python } else { program });
    if in_python {
        check_python(python)?;
        command.args(options.module.then_some("-m")).arg(program);
    }
    command.args(arguments);
    let cannot_run = |error| anyhow::Error::new(error).context(format!("cannot run {}", path.display()));
    let job = Launch::new_job();
    let launch = Some(Launch::from_environment(Process::default())).filter(|launch| launch.world_size > 1);
    let (_, folder) = match begin_attempt(&options.output, &launch.unwrap_or_default()) {
        Err(error @ FolderError::Io { .. }) => {
            complain(&anyhow::Error::new(error).context("the program runs without being recorded"));
            return Ok((supervise(&mut command).map_err(cannot_run)?.code, None));
        }
        begun => begun?,
    };
    command.env("GRADTAPE_RECORD", std::path::absolute(&options.output)?);
    command.env(Launch::JOB_VARIABLE, &job).env_remove(Launch::PARENT_PLACE_VARIABLE);
    command.env("GRADTAPE_QUIET", if options.quiet { "1" } else { "diagnosis" });
    command.envs(options.max_size.map(|bytes| ("GRADTAPE_MAX_SIZE", bytes.to_string())));
    command.envs(options.stop_on_harm.then_some(("GRADTAPE_STOP_ON_HARM", "1")));
    command.envs(options.recheck.map(|share| ("GRADTAPE_RECHECK", share.to_string())));
    command.envs(options.memory_limit.map(|bytes| ("GRADTAPE_MEMORY_LIMIT", bytes.to_string())));
    command.envs(options.eager.then_some(("GRADTAPE_EAGER", "1")));
    command.envs(
        (!options.declared.harmless.is_empty()).then(|| ("GRADTAPE_HARMLESS", options.declared.harmless.join(","))),
    );
    let steps = Vec::from_iter(options.keep.iter().map(u64::to_string));
    command.envs((!steps.is_empty()).then(|| ("GRADTAPE_KEEP", steps.join(","))));

    let own_job = job.clone();
    let watcher =
        (!options.quiet).then(|| Watcher::printing(options.output.clone(), move |start| start.job == own_job));
    let (outcome, saw_kill) = killed::watch(|| supervise(&mut command));
    drop(watcher);
    let Ended { code, signal, pid } = outcome.map_err(|error| {
        // Left behind, the empty attempt would hide the one before it.
        let _ = std::fs::remove_dir(folder);
        cannot_run(error)
    })?;
    let is_own = |start: &Start| start.job == job;
    if code != 0 {
        let exit = Exit { code: Some(code.into()), signal: signal.map(str::to_owned), ..Exit::default() };
        let is_told = if saw_kill { killed::tell(&options.output, is_own) } else { Ok(false) };
        let told =
            is_told.and_then(|is_told| if is_told { Ok(()) } else { ending::tell(&options.output, is_own, pid, exit) });
        told.unwrap_or_else(|error| complain(&error.context("the trace cannot be told how the program ended")));
    }
    Ok((code, Some(job)))
}

struct Ended {
    /// As a shell gives it.
    code: i32,
    /// The one that killed the program, or else one that had asked it to stop.
    signal: Option<&'static str>,
    pid: u32,
}

/// Outlives the signals that are meant for the program, so that there is still a diagnosis afterwards.
///
/// `kill` signals this process alone, and then the signal must be passed on. A terminal or a scheduler signals the
/// program too, and a second one could abort its checkpoint. An idle bystander process tells the two apart.
#[cfg(unix)]
fn supervise(command: &mut Command) -> io::Result<Ended> {
    use rustix::process::{Pid, Signal, kill_process};
    use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    use std::os::unix::process::ExitStatusExt;
    use std::time::{Duration, Instant};
    const TIME_TO_DIE: Duration = Duration::from_millis(200);
    /// A program that goes on for longer than this has shrugged the signal off.
    const TIME_TO_STOP: Duration = Duration::from_secs(600);

    let new_bystander = || Command::new("sh").args(["-c", "ulimit -c 0; read line"]).stdin(Stdio::piped()).spawn().ok();
    // The child goes first, so that it inherits signals that are ignored, as under nohup.
    let mut child = command.spawn()?;
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let (listening, pid) = (signals.handle(), Pid::from_child(&child));
    let (status, stop) = std::thread::scope(|scope| {
        let listener = scope.spawn(move || {
            let (mut bystander, mut latest) = (new_bystander(), None);
            for signal in signals.forever().filter_map(Signal::from_named_raw) {
                latest =
                    Some((signal.as_raw(), Instant::now())).filter(|(it, _)| [SIGINT, SIGTERM].contains(it)).or(latest);
                std::thread::sleep(TIME_TO_DIE);
                match bystander.as_mut().map(std::process::Child::try_wait) {
                    Some(Ok(Some(_))) => bystander = new_bystander(),
                    _ => _ = kill_process(pid, signal),
                }
            }
            bystander.map(|mut idle| idle.wait());
            latest.filter(|(_, when)| when.elapsed() < TIME_TO_STOP).map(|(signal, _)| signal)
        });
        let status = child.wait();
        listening.close();
        status.map(|status| (status, listener.join().ok().flatten()))
    })?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1);
    Ok(Ended { code, signal: status.signal().or(stop).and_then(signal_hook::low_level::signal_name), pid: child.id() })
}

/// The console sends Ctrl-C to both processes, and only the program should act on it.
#[cfg(not(unix))]
fn supervise(command: &mut Command) -> io::Result<Ended> {
    let interrupted = std::sync::Arc::default();
    signal_hook::flag::register(signal_hook::consts::SIGINT, std::sync::Arc::clone(&interrupted))?;
    let mut child = command.spawn()?;
    let code = child.wait()?.code().unwrap_or(1);
    Ok(Ended {
        code,
        signal: interrupted.load(std::sync::atomic::Ordering::Relaxed).then_some("SIGINT"),
        pid: child.id(),
    })
}
