//! The files that the viewer writes. Each function says what it did.

use crate::app::file_name;
use crate::widgets::size;
use gradtape_debugger::diagnose::Question;
use gradtape_debugger::inspect::Values;
use gradtape_debugger::replay::{Backend, EngineBackend, TorchBackend};
use gradtape_debugger::words::counted;
use gradtape_debugger::{Error, Framework, Run, export, report};
use std::ffi::OsString;
use std::path::Path;

pub fn report(run: &Run, failure: Option<usize>, python: Option<OsString>, path: &Path) -> Result<String, Error> {
    let mut engine = EngineBackend::new(None)?;
    let python = python.filter(|_| run.framework() == Framework::Torch);
    let mut torch = python.map(|python| TorchBackend::new(python, Vec::new(), None));
    let mut backends: Vec<&mut dyn Backend> = vec![&mut engine];
    backends.extend(torch.as_mut().map(|torch| torch as &mut dyn Backend));
    let options = report::Options { question: Question { failure, ..Question::default() }, ..Default::default() };
    let made = report::report(run, &options, &mut backends, path)?;
    let proof = match made.reproduced {
        Some(true) => "A replay of it fails the same way.",
        Some(false) => "A replay of it does not show the failure.",
        None => "It has no failing op to replay.",
    };
    let values = match made.values {
        report::Values::Recorded => format!("{} of real values", size(made.value_bytes)),
        report::Values::Synthetic | report::Values::None => "no real values".to_owned(),
    };
    let (lines, ops) = (counted(made.source_lines, "line"), counted(made.ops, "op"));
    let saved = format!(
        "Saved {}, {}. {proof} It discloses {values}, {lines} of your source, the statistics of {ops}, the run's \
         history and its environment.",
        file_name(path),
        size(made.bytes)
    );
    Ok([saved].into_iter().chain(made.notes).collect::<Vec<_>>().join("\n"))
}

pub fn tensor(run: &Run, values: &Values, path: &Path) -> Result<String, Error> {
    let refused = |why: String| Error::Unanswerable(format!("cannot write {}: {why}", path.display()));
    if run.is_at(path) {
        return Err(refused("it is the trace itself".to_owned()));
    }
    std::fs::write(path, export::one_tensor(values)?).map_err(|error| refused(error.to_string()))?;
    Ok(format!("Saved {} as \"tensor\" in {}.", values.layout, file_name(path)))
}
