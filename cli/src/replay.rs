//! `gradtape replay`.

use crate::args::{self, Backend};
use crate::output::{FINDING, answer, moving, progress_bar};
use crate::{render, repeat};
use anyhow::{Result, bail};
use gradtape_debugger::diagnose::replay_request;
use gradtape_debugger::replay::{self, EngineBackend, Request, TorchBackend, replay};
use gradtape_debugger::{Framework, Run, attempts};
use std::ffi::OsString;

/// The backend that was asked for or else the default, and a note if that is not what a user would expect.
fn backend_for(
    options: &args::Replay,
    run: &Run,
    request: &Request,
    python: OsString,
) -> Result<(Box<dyn replay::Backend>, Option<String>)> {
    let mut torch = TorchBackend::new(python, options.imports.clone(), options.device.clone());
    let note = match options.backend {
        Some(Backend::Torch) if matches!(run.framework(), Framework::Jax | Framework::TensorFlow) => {
            bail!("{} recorded this trace, so only the engine can replay it", run.framework())
        }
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

pub fn run(options: &args::Replay, python: OsString) -> Result<i32> {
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
