//! The early warning of a recording that no `gradtape record` watches.

use pyo3::prelude::*;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

#[pyclass(frozen, module = "gradtape._native")]
pub struct Watcher(Mutex<Option<gradtape_cli::Watcher>>);

impl Watcher {
    fn take(&self) -> Option<gradtape_cli::Watcher> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

#[pymethods]
impl Watcher {
    /// It reads what this process records from now on.
    #[new]
    fn new(trace: PathBuf, since: f64, say: Py<PyAny>) -> Watcher {
        let is_own = move |start: &gradtape_recorder::format::Start| {
            start.pid == std::process::id() && start.unix_seconds >= since
        };
        let tell = move |text: &str| _ = Python::try_attach(|py| say.call1(py, (text,)).is_ok());
        Watcher(Mutex::new(Some(gradtape_cli::Watcher::start(trace, is_own, tell))))
    }

    fn stop(&self, py: Python<'_>) {
        let running = self.take();
        py.detach(|| drop(running));
    }

    /// In a forked child, which does not have the thread.
    fn abandon(&self) {
        std::mem::forget(self.take());
    }
}
