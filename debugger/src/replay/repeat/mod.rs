//! Code or hardware? Replaying a step several times, on one device or more, and weighing what comes out.

mod alternatives;
mod judgement;
mod watch;

pub use judgement::{Judgement, Verdict};

use super::{Backend, Fidelity, Replay, Request};
use crate::{Error, Framework, Run, unanswerable};
use alternatives::Alternative;
use judgement::CPU;
use serde::Serialize;
use watch::Trial;

#[derive(Debug, Serialize)]
pub struct Repetition {
    pub device: String,
    /// What was changed, as in `oneDNN off`.
    pub alternative: Option<&'static str>,
    pub result: Fidelity,
    pub reproduced: Option<bool>,
    pub digest: String,
}

#[derive(Debug, Serialize)]
pub struct Repeated {
    /// The first of `runs`, in full.
    #[serde(flatten)]
    pub replay: Replay,
    #[serde(flatten)]
    pub judgement: Judgement,
    pub runs: Vec<Repetition>,
}

impl Repetition {
    fn of(Trial { replay, .. }: &Trial, alternative: Option<&Alternative>) -> Repetition {
        let (device, digest) = (replay.device.clone(), replay.digest.clone());
        let alternative = alternative.map(|alternative| alternative.name);
        Repetition { device, alternative, result: replay.result, reproduced: replay.reproduced, digest }
    }
}

/// Replays `times` on each of `backends`, and on the CPU, which `on_cpu` opens if it is not among them.
///
/// With no step named, an engine's trace is first replayed from its start up to the failure, since a wrong result may
/// lie long before the harm, or do none. The step with the first one is then the one repeated.
pub fn repeat(
    run: &Run,
    mut request: Request,
    times: u32,
    mut backends: Vec<Box<dyn Backend>>,
    on_cpu: impl FnOnce() -> Result<Box<dyn Backend>, Error>,
    mut progress: impl FnMut(u64, u64),
) -> Result<Repeated, Error> {
    let Some(first) = backends.first_mut().filter(|_| times > 0) else {
        return unanswerable("there is nothing to repeat on");
    };
    let (rank, _) = request.subject(run)?;
    let is_oom = request.target.as_ref().is_some_and(|target| target.shortage.is_some());
    let failure = request.target.as_ref().map(|target| target.place.clone());
    let is_engine = [Framework::of(rank), first.framework()] == [Framework::Engine; 2];
    let mut search = None;
    if is_engine && request.step.is_none() && !is_oom {
        let found = watch::search(rank, failure.as_ref().map(|place| place.step), &mut **first, &mut progress)?;
        request.step = found.deviations.keys().next().map(|&op| rank.steps.step_of(op));
        search = Some(found);
    }

    let (mut by_device, mut on_cpu) = (Vec::<Vec<Trial>>::new(), Some(on_cpu));
    while let Some(backend) = backends.get_mut(by_device.len()) {
        let trials = (0..times).map(|_| Trial::run(run, &request, &mut **backend, None, &mut progress));
        by_device.push(trials.collect::<Result<_, _>>()?);
        if by_device.len() == backends.len() && by_device.iter().all(|trials| trials[0].replay.device != CPU) {
            backends.extend(on_cpu.take().map(|open| open()).transpose()?);
        }
    }
    let mut others = Vec::new();
    let failing = by_device.iter().position(|trials| judgement::always_fails(trials));
    if let Some(at) = failing.filter(|&at| backends[at].framework() == Framework::Torch) {
        let seen = &by_device[at][0].seen;
        for alternative in alternatives::applying_to(&seen.products, &seen.settings, seen.device == CPU) {
            others
                .push((alternative, Trial::run(run, &request, &mut *backends[at], Some(alternative), &mut progress)?));
        }
    }

    let case = judgement::Case { rank, is_engine, failure, search, by_device: &by_device, alternatives: &others };
    let judgement = case.judge();
    let originals = by_device.iter().flatten().map(|trial| Repetition::of(trial, None));
    let runs = originals.chain(others.iter().map(|(other, trial)| Repetition::of(trial, Some(other)))).collect();
    Ok(Repeated { replay: by_device.swap_remove(0).swap_remove(0).replay, judgement, runs })
}
