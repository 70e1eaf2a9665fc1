//! Code or hardware? Replaying a step several times, on one device or more, and weighing what comes out.

mod alternatives;
mod judgement;
mod watch;

use super::{Backend, Fidelity, Replay, Request, replay};
use crate::diagnose::{Verdict as Finding, diagnose};
use crate::{Error, Framework, Place, Run, unanswerable};
use alternatives::Alternative;
use serde::Serialize;
use watch::{Sighting, Watch};

const CPU: &str = "cpu";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Nothing went wrong in the ops that ran.
    NoFault,
    /// The failure happens wherever the step runs.
    Program,
    /// The same inputs have given different results.
    Transient,
    /// One device always disagrees with the CPU.
    Persistent,
    /// The failure goes away with another of PyTorch's kernels.
    Kernel,
    Undetermined,
}

#[derive(Debug, Serialize)]
pub struct Judgement {
    pub verdict: Verdict,
    /// The op that the verdict is about.
    pub suspect: Option<Place>,
    #[serde(skip)]
    pub suspect_id: Option<u64>,
    pub suspect_device: Option<String>,
    /// For a kernel, the Python that avoids it.
    pub switch: Option<&'static str>,
    pub evidence: Vec<String>,
}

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

/// One replay, and what was seen during it.
struct Trial {
    replay: Replay,
    seen: Sighting,
}

impl Trial {
    fn run(
        run: &Run,
        request: &Request,
        backend: &mut dyn Backend,
        alternative: Option<&'static Alternative>,
        progress: &mut impl FnMut(u64, u64),
    ) -> Result<Trial, Error> {
        let mut watch = Watch::new(backend, alternative);
        let replay = replay(run, request, &mut watch, progress)?;
        Ok(Trial { replay, seen: watch.seen })
    }

    fn repetition(&self, alternative: Option<&Alternative>) -> Repetition {
        let Replay { device, result, reproduced, digest, .. } = &self.replay;
        let alternative = alternative.map(|alternative| alternative.name);
        Repetition {
            device: device.clone(),
            alternative,
            result: *result,
            reproduced: *reproduced,
            digest: digest.clone(),
        }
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
    let diagnosis = diagnose(run, &request.question).ok();
    let is_oom = diagnosis.as_ref().is_some_and(|diagnosis| diagnosis.verdict == Finding::Oom);
    let failure = diagnosis.and_then(|diagnosis| diagnosis.failure);
    let rank = run.rank(request.rank.or(failure.as_ref().map(|failure| failure.rank)))?;
    let is_engine = [Framework::of(rank), first.framework()] == [Framework::Engine; 2];
    let mut search = None;
    if is_engine && request.step.is_none() && !is_oom {
        let found = watch::search(rank, failure.as_ref().map(|it| it.place.step), &mut **first, &mut progress)?;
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
        for alternative in alternatives::applying_to(&by_device[at][0].seen) {
            others
                .push((alternative, Trial::run(run, &request, &mut *backends[at], Some(alternative), &mut progress)?));
        }
    }

    let failure = failure.map(|failure| failure.place);
    let case = judgement::Case { rank, is_engine, failure, search, by_device: &by_device, alternatives: &others };
    let judgement = case.judge();
    let originals = by_device.iter().flatten().map(|trial| trial.repetition(None));
    let runs = originals.chain(others.iter().map(|(other, trial)| trial.repetition(Some(other)))).collect();
    Ok(Repeated { replay: by_device.swap_remove(0).swap_remove(0).replay, judgement, runs })
}
