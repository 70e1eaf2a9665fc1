//! Running the program that is to be recorded.
//!
//! It runs exactly as it would alone, with `GRADTAPE_RECORD` set. The package's start-up hook does the rest, in
//! whichever Python process first runs an op.

use crate::args::Record;
use crate::{complain, killed};
use anyhow::{Context, Result, bail};
use gradtape_recorder::write::{FolderError, Launch, begin_attempt};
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

/// Returns the program's exit code, and the attempt that it began unless the trace cannot be written.
pub fn record(options: &Record, python: &OsString) -> Result<(i32, Option<u32>)> {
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
    let (attempt, folder) = match begin_attempt(&options.output, &Launch::from_environment(None)) {
        Err(error @ FolderError::Io { .. }) => {
            complain(&anyhow::Error::new(error).context("the program runs without being recorded"));
            return Ok((supervise(&mut command).map_err(cannot_run)?, None));
        }
        begun => begun?,
    };
    command.env("GRADTAPE_RECORD", std::path::absolute(&options.output)?);
    command.env("GRADTAPE_QUIET", if options.quiet { "1" } else { "diagnosis" });
    command.envs(options.max_size.map(|bytes| ("GRADTAPE_MAX_SIZE", bytes.to_string())));
    command.envs(options.stop_on_harm.then_some(("GRADTAPE_STOP_ON_HARM", "1")));
    command.envs(options.recheck.map(|share| ("GRADTAPE_RECHECK", share.to_string())));
    command.envs(options.memory_limit.map(|bytes| ("GRADTAPE_MEMORY_LIMIT", bytes.to_string())));
    command.envs(options.eager.then_some(("GRADTAPE_EAGER", "1")));
    command.envs(
        (!options.declared.harmless.is_empty()).then(|| ("GRADTAPE_HARMLESS", options.declared.harmless.join(","))),
    );

    let (outcome, saw_kill) = killed::watch(|| supervise(&mut command));
    if saw_kill && outcome.as_ref().is_ok_and(|&code| code != 0) {
        killed::tell(&options.output).unwrap_or_else(|error| complain(&error));
    }
    outcome.map(|code| (code, Some(attempt))).map_err(|error| {
        // Left behind, the empty attempt would hide the one before it.
        let _ = std::fs::remove_dir(folder);
        cannot_run(error)
    })
}

/// Outlives the signals that are meant for the program, so that there is still a diagnosis afterwards.
///
/// `kill` signals this process alone, and then the signal must be passed on. A terminal or a scheduler signals the
/// program too, and a second one could abort its checkpoint. An idle bystander process tells the two apart.
#[cfg(unix)]
fn supervise(command: &mut Command) -> io::Result<i32> {
    use rustix::process::{Pid, Signal, kill_process};
    use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    use std::os::unix::process::ExitStatusExt;
    const TIME_TO_DIE: std::time::Duration = std::time::Duration::from_millis(200);

    let new_bystander = || Command::new("sh").args(["-c", "ulimit -c 0; read line"]).stdin(Stdio::piped()).spawn().ok();
    // The child goes first, so that it inherits signals that are ignored, as under nohup.
    let mut child = command.spawn()?;
    let mut signals = signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    let (listening, pid) = (signals.handle(), Pid::from_child(&child));
    let status = std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut bystander = new_bystander();
            for signal in signals.forever().filter_map(Signal::from_named_raw) {
                std::thread::sleep(TIME_TO_DIE);
                match bystander.as_mut().map(std::process::Child::try_wait) {
                    Some(Ok(Some(_))) => bystander = new_bystander(),
                    _ => _ = kill_process(pid, signal),
                }
            }
            bystander.map(|mut idle| idle.wait())
        });
        let status = child.wait();
        listening.close();
        status
    })?;
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
}

/// The console sends Ctrl-C to both processes, and only the program should act on it.
#[cfg(not(unix))]
fn supervise(command: &mut Command) -> io::Result<i32> {
    signal_hook::flag::register(signal_hook::consts::SIGINT, std::sync::Arc::default())?;
    Ok(command.status()?.code().unwrap_or(1))
}
