use super::bridge::Bridge;
use super::devices::Devices;
use super::host::TorchHost;
use super::storages::Storages;
use gradtape_recorder::record::{Host, Recording};
use pyo3::call::PyCallArgs;
use pyo3::prelude::*;

/// What every part of the front end works with, while one thread has the recording.
pub(super) struct Context<'a, 'py> {
    pub py: Python<'py>,
    pub bridge: &'a Bridge,
    pub recording: &'a mut Recording,
    pub storages: &'a mut Storages,
    pub devices: &'a mut Devices,
}

impl<'py> Context<'_, 'py> {
    pub fn ask(&self, method: &str, args: impl PyCallArgs<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.bridge.ask(self.py, method, args)
    }

    pub fn with_host<T>(&mut self, work: impl FnOnce(&mut Recording, &mut dyn Host) -> T) -> T {
        work(self.recording, &mut TorchHost::new(self.py, self.bridge, self.storages, self.devices))
    }

    /// Waits for the devices, so that the trace has all that the program has done.
    pub fn catch_up(&mut self) {
        self.with_host(|recording, host| recording.catch_up(host));
    }
}
