//! Devices other than the CPU: gradtape's kernels on PyTorch's CUDA streams, and the errors that come of reading them.

use super::allocator::Allocator;
use super::bridge::Bridge;
use super::storages::Device;
use gradtape_gpu::{Probe, sticky_code};
use gradtape_kernels::DeviceError;
use gradtape_recorder::format::NameId;
use gradtape_recorder::record::Recording;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

/// What PyTorch's thread is doing with a device.
pub(super) enum Route<'a> {
    Probe(&'a mut Probe),
    /// PyTorch's own ops have to do, with a wait for each tensor.
    Torch,
    /// Ops are going into a CUDA graph and do not run, or the device is lost.
    Closed,
}

struct Cuda {
    number: usize,
    /// `None` until the kernels have been tried, and then `Some(None)` if they cannot be used.
    probe: Option<Option<Probe>>,
    /// Whether the thread's stream takes requests. It is asked once each time that a thread has the recording.
    is_open: Option<bool>,
}

#[derive(Default)]
pub(super) struct Devices {
    known: FxHashMap<NameId, Device>,
    allocator: Allocator,
    cuda: Vec<Cuda>,
    /// The code and words of a sticky error that is not in the trace yet.
    fault: Option<(i64, String)>,
    /// One is, so nothing on a device can be read any more.
    has_recorded_fault: bool,
    /// The first that came where it could not be raised.
    error: Option<PyErr>,
}

impl Devices {
    /// The device of a storage that is not in main memory. Loading kernels waits for the whole device, which could be
    /// waiting for another rank. So that is done at the first sight of it, before any collective can have its tensors.
    pub fn of(&mut self, storage: &Bound<'_, PyAny>, bridge: &Bridge, recording: &mut Recording) -> PyResult<Device> {
        let device = storage.getattr(pyo3::intern!(storage.py(), "device"))?;
        let name = recording.text(device.str()?.to_str()?);
        if let Some(&known) = self.known.get(&name) {
            return Ok(known);
        }
        let number: Option<usize> = bridge.ask(storage.py(), "cuda_number", (&device,))?.extract()?;
        let cuda = number.map(|_| self.cuda.len());
        if let Some(number) = number {
            self.cuda.push(Cuda { number, probe: None, is_open: None });
            self.load_kernels(self.cuda.len() - 1, storage.py(), bridge)?;
        }
        let has_blocks = self.allocator.watch(&device, bridge)?;
        Ok(*self.known.entry(name).or_insert(Device { name, cuda, has_blocks }))
    }

    pub fn allocator(&mut self) -> &mut Allocator {
        &mut self.allocator
    }

    pub fn is_lost(&self) -> bool {
        self.has_recorded_fault || self.fault.is_some()
    }

    /// Any call may be the one that meets a device's fault, so its error is looked at before it is raised.
    #[inline]
    pub fn set_aside<T>(&mut self, outcome: PyResult<T>) -> Option<T> {
        outcome.map_err(|error| _ = self.error.get_or_insert(error)).ok()
    }

    pub fn take_error(&mut self) -> PyResult<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// The code and words of the first sticky error, once.
    pub fn take_fault(&mut self, py: Python<'_>) -> PyResult<Option<(i64, String)>> {
        if let Some(error) = &self.error
            && let message = error.value(py).str()?.to_string_lossy().into_owned()
            && let Some(code) = sticky_code(&message)
        {
            self.error = None;
            self.fault.get_or_insert((code, message));
        }
        let fault = self.fault.take().filter(|_| !std::mem::replace(&mut self.has_recorded_fault, true));
        Ok(fault.inspect(|_| self.allocator.give_up()))
    }

    /// During a capture it has to be put off.
    fn load_kernels(&mut self, device: usize, py: Python<'_>, bridge: &Bridge) -> PyResult<()> {
        let Cuda { number, ref mut probe, .. } = self.cuda[device];
        if probe.is_none() && !bridge.ask(py, "is_capturing", ())?.is_truthy()? {
            let (opened, reason) =
                py.detach(|| Probe::open(number)).map_or_else(|it| (None, Some(it)), |it| (Some(it), None));
            *probe = Some(opened);
            reason.map(|reason| bridge.ask(py, "falls_back", (number, reason))).transpose()?;
        }
        Ok(())
    }

    /// Has the probe follow the thread's stream. Returns whether it takes requests there.
    fn follow_stream(&mut self, device: usize, py: Python<'_>, bridge: &Bridge) -> Option<bool> {
        let loaded = self.load_kernels(device, py, bridge);
        self.set_aside(loaded)?;
        let stream = bridge.current_stream.bind(py).call1((self.cuda[device].number,)).and_then(|it| it.extract());
        let stream = self.set_aside(stream)?;
        // SAFETY: it is this thread's current stream, and stays so until the thread lets go of the recording, which
        // submits the requests. The probe has checked that PyTorch is in the primary context.
        let is_open = unsafe { self.cuda[device].probe.as_mut()?.as_mut()?.use_stream(stream) };
        self.answer(is_open)
    }

    /// `device` is as [`Device::cuda`] has it.
    pub fn route(&mut self, device: usize, py: Python<'_>, bridge: &Bridge) -> Route<'_> {
        if self.cuda[device].is_open.is_none() {
            self.cuda[device].is_open = Some(!self.is_lost() && self.follow_stream(device, py, bridge) == Some(true));
        }
        match (self.is_lost(), &mut self.cuda[device]) {
            (false, Cuda { probe: Some(None), .. }) => Route::Torch,
            (false, Cuda { probe: Some(Some(probe)), is_open: Some(true), .. }) => Route::Probe(probe),
            _ => Route::Closed,
        }
    }

    /// Any other error only loses that result.
    pub fn answer<T>(&mut self, answer: Result<T, DeviceError>) -> Option<T> {
        if let Err(DeviceError::Fault(fault)) = &answer
            && fault.sticky
        {
            self.fault.get_or_insert((fault.code, format!("CUDA error: {}", fault.message)));
        }
        answer.ok()
    }

    fn probes(&mut self) -> impl Iterator<Item = &mut Probe> {
        self.cuda.iter_mut().filter_map(|cuda| cuda.probe.as_mut()?.as_mut())
    }

    /// Call before the program runs on. All that was asked since the last call shares its launches.
    #[inline]
    pub fn submit(&mut self) {
        for device in 0..self.cuda.len() {
            if let (Some(true), Some(Some(probe))) = (self.cuda[device].is_open.take(), &mut self.cuda[device].probe) {
                let submitted = probe.submit();
                self.answer(submitted);
            }
        }
    }

    pub fn collect(&mut self) {
        self.probes().for_each(|probe| _ = probe.collect());
    }

    pub fn wait(&mut self, py: Python<'_>) -> bool {
        self.submit();
        // Letting go of Python's lock may mean waiting long to get it back.
        let is_idle = self.probes().all(Probe::collect);
        let mut wait = || self.probes().map(Probe::wait).collect::<Vec<_>>();
        let waits = if is_idle { wait() } else { py.detach(wait) };
        waits.len() == waits.into_iter().filter_map(|waited| self.answer(waited)).count()
    }
}
