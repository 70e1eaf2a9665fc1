//! Reading a trace from Python. Answers cross as JSON, in the shapes that the command prints.

use gradtape_debugger::describe::float_json;
use gradtape_debugger::diagnose::Question;
use gradtape_debugger::diff::{Tolerance, diff};
use gradtape_debugger::layers::Layers;
use gradtape_debugger::replay::{Backend, Cursor, EngineBackend, Operand, TorchBackend};
use gradtape_debugger::{Error, Framework, Node, Run, attempts, info::info};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::EventId;
use gradtape_recorder::read::{NumberedPass, OpenError, Rank};
use pyo3::exceptions::{PyConnectionError, PyFileNotFoundError, PyValueError};
use pyo3::prelude::*;
use serde_json::{Value, json};
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

pyo3::create_exception!(gradtape, TraceError, PyValueError, "A trace cannot be read, or cannot answer what was asked.");

pub fn raise(error: Error) -> PyErr {
    match error {
        Error::Open(OpenError::NotFound(_)) => PyFileNotFoundError::new_err(error.to_string()),
        Error::Open(OpenError::Unreachable { .. } | OpenError::Dropped { .. }) => {
            PyConnectionError::new_err(error.to_string())
        }
        _ => TraceError::new_err(error.to_string()),
    }
}

type LayerRow = (u64, String, bool, HashMap<&'static str, f32>);

#[pyclass(frozen, module = "gradtape._native")]
pub struct Reader {
    run: Run,
    rank: Option<u32>,
    replay: Mutex<(Box<dyn Backend>, Option<Cursor>)>,
}

/// The failure, the places that are harmless, and a limit on memory.
type Asked = (Option<usize>, Vec<String>, Option<u64>);

fn question((failure, harmless, memory_limit): Asked) -> Question {
    Question { failure, harmless: harmless.iter().map(|place| Harmless::parse(place)).collect(), memory_limit }
}

impl Reader {
    fn rank(&self) -> PyResult<&Rank> {
        self.run.rank(self.rank).map_err(raise)
    }

    /// Without Python's lock. A dropped connection goes before whatever the work made of the missing chunks.
    fn asked<T: Send>(&self, py: Python<'_>, work: impl FnOnce() -> Result<T, Error> + Send) -> PyResult<T> {
        let answer = py.detach(work);
        self.run.trace.check_connection().map_err(Error::from).and(answer).map_err(raise)
    }
}

#[pymethods]
impl Reader {
    #[new]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        attempt: Option<u32>,
        rank: Option<u32>,
        python: OsString,
        imports: Vec<String>,
    ) -> PyResult<Reader> {
        let run = py.detach(|| attempts::open(path, attempt)).map_err(raise)?;
        if rank.is_some() {
            run.rank(rank).map_err(raise)?;
        }
        let backend: Box<dyn Backend> = match run.framework() {
            Framework::Torch => Box::new(TorchBackend::new(python, imports, None)),
            _ => Box::new(EngineBackend::new(None).map_err(raise)?),
        };
        Ok(Reader { run, rank, replay: Mutex::new((backend, None)) })
    }

    #[getter]
    fn path(&self) -> String {
        self.run.trace.path.display().to_string()
    }

    #[getter]
    fn framework(&self) -> &'static str {
        self.run.framework().name()
    }

    fn info(&self) -> String {
        json!(info(&self.run)).to_string()
    }

    fn diagnose(&self, py: Python<'_>, asked: Asked) -> PyResult<String> {
        self.asked(py, || Ok(json!(attempts::diagnose_among_others(&self.run, &question(asked))?).to_string()))
    }

    fn text(&self, py: Python<'_>, asked: Asked) -> PyResult<String> {
        self.asked(py, || gradtape_cli::plain_diagnosis(&self.run, &question(asked)))
    }

    fn page(&self, py: Python<'_>, asked: Asked) -> PyResult<String> {
        let options = gradtape_page::Options { question: question(asked), rank: self.rank, ..Default::default() };
        self.asked(py, || gradtape_page::page(&self.run, &options))
    }

    fn passes(&self) -> String {
        let describe = |NumberedPass { step, number, pass, .. }: &NumberedPass| {
            let [loss, gradient_norm, loss_scale, learning_rate] =
                [pass.loss, pass.gradient_norm, pass.loss_scale, pass.learning_rate].map(|value| value.map(float_json));
            let events = [pass.first_event.0, pass.end_event.0];
            json!({"step": step, "number": number, "events": events, "loss": loss, "gradient_norm": gradient_norm, "loss_scale": loss_scale, "learning_rate": learning_rate, "skipped": pass.skipped})
        };
        let Ok(rank) = self.rank() else { return json!([]).to_string() };
        let passes = match rank.steps.passes() {
            // After the last op come only the storages that the program freed as it ended.
            [.., before, last]
                if rank.end.is_some()
                    && before.pass.ops_so_far == last.pass.ops_so_far
                    && last.pass.update.is_none() =>
            {
                &rank.steps.passes()[..rank.steps.passes().len() - 1]
            }
            all => all,
        };
        passes.iter().map(describe).collect::<Value>().to_string()
    }

    /// A row for each layer and step that has a value: the step, the layer's name, whether it is a parameter, and its measures.
    fn layers(&self, py: Python<'_>, parts: Vec<String>) -> PyResult<Vec<LayerRow>> {
        let rank = self.rank()?;
        let layers = self.asked(py, || Layers::asked(rank, &parts))?;
        let rows = layers.steps.iter().enumerate().flat_map(|(column, &step)| {
            layers.all().map(move |layer| {
                let known = layer.measures().filter(|(_, series)| !series[column].is_nan());
                let known = known.map(|(measure, series)| (measure.names()[0], series[column])).collect();
                (step, layer.name.clone(), layer.is_parameter, known)
            })
        });
        Ok(rows.filter(|row: &LayerRow| !row.3.is_empty()).collect())
    }

    fn diff(&self, py: Python<'_>, other: &Reader, is_tolerant: bool, share: Option<f64>) -> PyResult<String> {
        let tolerance = is_tolerant.then(|| share.map_or(Tolerance::Auto, Tolerance::Share));
        self.asked(py, || {
            let found = diff(&self.run, &other.run, tolerance, |_, _| {});
            other.run.trace.check_connection()?;
            Ok(json!(found?).to_string())
        })
    }

    /// The ops among a range of events.
    fn ops(&self, py: Python<'_>, first: u64, end: u64) -> PyResult<String> {
        let rank = self.rank()?;
        self.asked(py, || {
            Ok(Node::all_in(rank, EventId(first)..EventId(end))
                .map(|node| node.to_json())
                .collect::<Value>()
                .to_string())
        })
    }

    fn values(&self, py: Python<'_>, op: u64, is_output: bool, index: usize) -> PyResult<Vec<u8>> {
        let (rank, missing) = (self.rank()?, || Error::Unanswerable(format!("the trace has no op {op}")));
        let operand = if is_output { Operand::Output(index) } else { Operand::Input(index) };
        self.asked(py, || {
            let node = Node::get(rank, EventId(op)).ok_or_else(missing)?;
            let (backend, cursor) = &mut *self.replay.lock().unwrap_or_else(PoisonError::into_inner);
            // The backend may have been interrupted, and then has none of what the cursor counts on.
            Cursor::values(cursor, &node, operand, &mut **backend).inspect_err(|_| *cursor = None)
        })
    }
}
