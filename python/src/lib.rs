//! `gradtape._native`. It reaches PyTorch only through Python objects, so one wheel serves every PyTorch build.

mod adapter;
mod reader;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;
    use std::ffi::OsString;
    use std::path::PathBuf;

    #[pymodule_export]
    use crate::adapter::{Recorder, Threads, measure};
    #[pymodule_export]
    use crate::reader::{Reader, TraceError};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `gradtape` command, and returns its exit code.
    #[pyfunction]
    fn main(py: Python<'_>, arguments: Vec<OsString>, python: OsString) -> i32 {
        py.detach(|| gradtape_cli::run(arguments, Some(python)))
    }

    #[pyfunction]
    fn parse_size(text: &str) -> PyResult<u64> {
        gradtape_cli::parse_size(text).map_err(pyo3::exceptions::PyValueError::new_err)
    }

    #[pyfunction]
    fn parse_max_size(text: &str) -> PyResult<u64> {
        gradtape_cli::parse_max_size(text).map_err(pyo3::exceptions::PyValueError::new_err)
    }

    /// What NVML says of a GPU, with its errors since the first call.
    #[pyfunction]
    fn gpu_health(py: Python<'_>, uuid: &str) -> Vec<(&'static str, String)> {
        py.detach(|| gradtape_gpu::health(uuid))
    }

    #[pyfunction]
    fn diagnosis_text(py: Python<'_>, trace: PathBuf, attempt: u32) -> PyResult<String> {
        py.detach(|| gradtape_cli::diagnosis_text(&trace, attempt)).map_err(crate::reader::raise)
    }
}
