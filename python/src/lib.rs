//! `gradtape._native`. It reaches a framework only through Python objects, so one wheel serves every build of each.

mod arrays;
mod naming;
mod opening;
mod reader;
mod statistics;
mod termination;
mod torch;
mod watcher;

use pyo3::prelude::*;

// The recorder leans on Python's lock, so a free-threaded Python must turn it on.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;
    use std::path::PathBuf;

    #[pymodule_export]
    use crate::arrays::{ArrayRecorder, ArrayStorage, ArrayView, RecordedOp};
    #[pymodule_export]
    use crate::reader::{Reader, TraceError};
    #[pymodule_export]
    use crate::torch::{Recorder, RegionCall, Threads, measure};
    #[pymodule_export]
    use crate::watcher::Watcher;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn parse_size(text: &str) -> PyResult<u64> {
        gradtape_cli::parse_size(text).map_err(pyo3::exceptions::PyValueError::new_err)
    }

    #[pyfunction]
    fn parse_max_size(text: &str) -> PyResult<u64> {
        gradtape_cli::parse_max_size(text).map_err(pyo3::exceptions::PyValueError::new_err)
    }

    #[pyfunction]
    fn parse_step(text: &str) -> PyResult<u64> {
        gradtape_cli::parse_step(text).map_err(pyo3::exceptions::PyValueError::new_err)
    }

    /// What NVML says of a GPU, with its errors since the first call.
    #[pyfunction]
    fn gpu_health(py: Python<'_>, uuid: &str) -> Vec<(&'static str, String)> {
        py.detach(|| gradtape_gpu::health(uuid))
    }

    /// An op's row in the table, as JSON.
    #[pyfunction]
    fn op_traits(name: &str) -> String {
        serde_json::json!(gradtape_ops::aten::traits(name)).to_string()
    }

    /// The names of the table's rows.
    #[pyfunction]
    fn op_rows() -> Vec<&'static str> {
        gradtape_ops::rows().map(|(name, _)| name).collect()
    }

    #[pyfunction]
    fn new_job() -> String {
        gradtape_recorder::write::Launch::new_job()
    }

    /// Of an attempt, or with `job` of all that job's.
    #[pyfunction]
    fn diagnosis_text(py: Python<'_>, trace: PathBuf, attempt: u32, job: Option<&str>) -> PyResult<String> {
        py.detach(|| gradtape_cli::diagnosis_text(&trace, attempt, job)).map_err(crate::reader::raise)
    }

    /// The page of the same.
    #[pyfunction]
    fn diagnosis_page(py: Python<'_>, trace: PathBuf, attempt: u32, job: Option<&str>) -> PyResult<String> {
        py.detach(|| gradtape_page::page(&gradtape_cli::own_run(&trace, attempt, job)?, &Default::default()))
            .map_err(crate::reader::raise)
    }

    /// Has the trace say so if the process exits with an error, and then prints the diagnosis if asked to. Returns
    /// false, and does neither, where the system cannot.
    #[pyfunction]
    fn watch_exit_status(trace: PathBuf, attempt: u32, rank: u32, job: Option<String>, prints: bool) -> bool {
        use gradtape_recorder::write::{RankFolder, watch_exit_status};
        use std::io::Write;
        watch_exit_status(RankFolder::of(&trace, attempt, rank), move || {
            if prints {
                let text = gradtape_cli::diagnosis_text(&trace, attempt, job.as_deref());
                let _ = write!(std::io::stderr(), "{}", text.unwrap_or_else(|reason| format!("gradtape: {reason}\n")));
            }
        })
    }
}
