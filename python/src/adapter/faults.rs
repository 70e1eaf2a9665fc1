//! A device's sticky errors, which come to the recorder first because it waits for each op.

use super::State;
use gradtape_recorder::cuda_errors::sticky_code;
use gradtape_recorder::format::{DeviceFault, EventId, Raised, Summary};
use pyo3::prelude::*;

impl State {
    /// If reading memory met such an error, records it in place of giving up. The program meets it at its own next
    /// call. `running` is the op that was waited for.
    pub fn notice_device_fault(&mut self, py: Python<'_>, running: Option<EventId>) -> PyResult<()> {
        let Some(error) = &self.memory.error else { return Ok(()) };
        let (class, message) =
            (error.get_type(py).name()?.to_string(), error.value(py).str()?.to_string_lossy().into_owned());
        let Some(code) = sticky_code(&message) else { return Ok(()) };
        self.memory.error = None;
        if !std::mem::replace(&mut self.memory.has_lost_device, true) {
            let device = Some(DeviceFault { library: "cuda".to_owned(), code, sticky: true, ..DeviceFault::default() });
            let before = self.recording.next_event();
            self.recording.summarise(Summary::Error(Raised {
                before,
                class,
                message,
                op: running,
                device,
                ..Raised::default()
            }));
            self.recording.flush();
        }
        Ok(())
    }
}
