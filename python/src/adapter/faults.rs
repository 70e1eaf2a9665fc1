//! A device's sticky errors, which may come to the recorder before they come to the program.

use super::State;
use gradtape_recorder::cuda_errors::sticky_code;
use gradtape_recorder::format::{DeviceFault, Raised, Summary};
use pyo3::prelude::*;

impl State {
    /// If this turn met such an error, records it in place of giving up. The program meets it at its own next
    /// call.
    pub fn notice_device_fault(&mut self, py: Python<'_>) -> PyResult<()> {
        if let Some(error) = &self.memory.error
            && let message = error.value(py).str()?.to_string_lossy().into_owned()
            && let Some(code) = sticky_code(&message)
        {
            self.memory.error = None;
            self.memory.probes.fault.get_or_insert((code, message));
        }
        let Some((code, message)) = self.memory.probes.fault.take() else { return Ok(()) };
        if std::mem::replace(&mut self.memory.has_lost_device, true) {
            return Ok(());
        }
        self.recording.catch_up(&mut self.memory.host(py, &self.bridge));
        let (library, last_finished) = ("cuda".to_owned(), self.recording.last_finished(true));
        let device = Some(DeviceFault { library, code, sticky: true, last_finished, ..DeviceFault::default() });
        let (before, class) = (self.recording.next_event(), "AcceleratorError".to_owned());
        self.recording.summarise(Summary::Error(Raised { before, class, message, device, ..Raised::default() }));
        self.recording.flush();
        Ok(())
    }
}
