//! The files that the viewer writes. Each function says what it did.

use crate::widgets::file_name;
use crate::widgets::size;
use gradtape_debugger::diagnose::Question;
use gradtape_debugger::inspect::Values;
use gradtape_debugger::replay::{Backend, EngineBackend, TorchBackend};
use gradtape_debugger::{Error, Framework, Output, Run, export, report};
use std::ffi::OsString;
use std::path::Path;

pub fn report(
    run: &Run,
    failure: Option<usize>,
    python: Option<OsString>,
    path: &Path,
    replaces: bool,
) -> Result<String, Error> {
    let (output, mut engine) = (Output::new(path, replaces)?, EngineBackend::new(None)?);
    let python = python.filter(|_| run.framework() == Framework::Torch);
    let mut torch = python.map(|python| TorchBackend::new(python, Vec::new(), None));
    let mut backends: Vec<&mut dyn Backend> = vec![&mut engine];
    backends.extend(torch.as_mut().map(|torch| torch as &mut dyn Backend));
    let options = report::Options { question: Question { failure, ..Question::default() }, ..Default::default() };
    let made = report::report(run, &options, &mut backends, &output)?;
    let proof = match made.reproduced {
        Some(true) => "A replay of it fails the same way.",
        Some(false) => "A replay of it does not show the failure.",
        None => "It has no failing op to replay.",
    };
    let saved = format!("Saved {}, {}. {proof} It discloses:", file_name(path), size(made.bytes));
    let items = made.disclosures().into_iter().map(|item| format!("- {item}"));
    let shown = "`gradtape report` prints all of its text, as Markdown for an issue.".to_owned();
    Ok([saved].into_iter().chain(items).chain([shown]).chain(made.notes).collect::<Vec<_>>().join("\n"))
}

pub fn tensor(run: &Run, values: &Values, path: &Path, replaces: bool) -> Result<String, Error> {
    run.spare(path)?;
    let bytes = export::one_tensor(values)?;
    Output::new(path, replaces)?.write(|file| file.write_all(&bytes))?;
    Ok(format!("Saved {} as \"tensor\" in {}. It discloses those real values.", values.layout, file_name(path)))
}
