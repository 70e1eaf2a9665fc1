//! `gradtape replay --repeat`.

use crate::args::{Backend as Choice, Replay};
use crate::output::{FINDING, answer, moving, progress_bar};
use crate::render;
use anyhow::Result;
use gradtape_debugger::replay::{Backend, EngineBackend, Request, TorchBackend, Verdict, repeat};
use gradtape_debugger::{Error, Framework, Run};
use std::ffi::OsString;

pub fn run(options: &Replay, run: &Run, request: Request, times: u32, python: OsString) -> Result<i32> {
    // Only what recorded a trace can be held to its bits.
    let open = |device: Option<&str>| -> Result<Box<dyn Backend>, Error> {
        let device = device.map(str::to_owned);
        Ok(match (options.backend, run.framework().replayer()) {
            (Some(Choice::Engine), _) | (None, Framework::Engine) => Box::new(EngineBackend::new(device)?),
            _ => Box::new(TorchBackend::new(python.clone(), options.imports.clone(), device)),
        })
    };
    let recorded = run.ranks.first().and_then(|rank| rank.environment.get("device"));
    let mut note = None;
    let backends = match &options.device {
        Some(devices) => devices.split(',').map(|device| open(Some(device))).collect::<Result<_, _>>()?,
        None => vec![open(recorded.map(String::as_str)).or_else(|why| {
            note = Some(format!("The recording's device took no part: {why}."));
            open(None)
        })?],
    };
    let bar = progress_bar("Replaying");
    let repeated = repeat(run, request, times, backends, || open(Some("cpu")), moving(&bar));
    bar.finish_and_clear();
    let mut repeated = repeated?;
    repeated.replay.notes.extend(note);
    answer(options.source.json, &repeated, || render::repeated(&repeated))?;
    let is_sound = matches!(repeated.judgement.verdict, Verdict::NoFault | Verdict::Program);
    Ok(if is_sound && repeated.replay.is_whole() { 0 } else { FINDING })
}
