//! `gradtape diagnose`, and the diagnosis that follows a recording.

use crate::output::{FINDING, answer};
use crate::{args, render};
use anyhow::Result;
use gradtape_debugger::diagnose::{Diagnosis, Question, Verdict, diagnose};
use gradtape_debugger::{Run, attempts};
use gradtape_recorder::format::Start;
use std::path::Path;

/// The attempt that tells most of a job, or else the one that is named.
pub fn own_run(trace: &Path, attempt: u32, job: Option<&str>) -> Result<Run, gradtape_debugger::Error> {
    match job {
        Some(job) => attempts::open_own(trace, |start| start.job == job),
        None => Run::open(trace, Some(attempt)),
    }
}

/// Without colour, for a notebook or a log.
pub fn plain_diagnosis(run: &Run, question: &Question) -> Result<String, gradtape_debugger::Error> {
    Ok(render::diagnosis(&diagnose(run, question)?, run).plain())
}

pub fn diagnosis_text(trace: &Path, attempt: u32, job: Option<&str>) -> Result<String, gradtape_debugger::Error> {
    plain_diagnosis(&own_run(trace, attempt, job)?, &Question::default())
}

pub fn judged(trace: &Path, is_own: impl Fn(&Start) -> bool) -> Result<(Diagnosis, Run), gradtape_debugger::Error> {
    let run = attempts::open_own(trace, is_own)?;
    Ok((diagnose(&run, &Question::default())?, run))
}

pub fn run(options: &args::Diagnose) -> Result<i32> {
    let run = attempts::open(&options.source.trace, options.source.attempt)?;
    let question = Question { memory_limit: options.memory_limit, ..options.which.question() };
    let diagnosis = attempts::diagnose_among_others(&run, &question)?;
    answer(options.source.json, &diagnosis, || render::diagnosis(&diagnosis, &run))?;
    Ok(if diagnosis.verdict == Verdict::Healthy { 0 } else { FINDING })
}
