//! Devices other than the CPU: gradtape's kernels on PyTorch's CUDA streams, and the errors that come of reading them.

use super::allocator::Allocator;
use super::bridge::Bridge;
use super::storages::Device;
use super::threads::{StatsTuple, from_tuple};
use gradtape_gpu::Probe;
use gradtape_gpu::sticky_code;
use gradtape_kernels::{DeviceError, Layout, Stats};
use gradtape_recorder::format::NameId;
use gradtape_recorder::record::Recording;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

/// Each has 12 MiB of pinned memory. PyTorch's own pool has 32 streams of each priority.
const MOST_STREAMS: usize = 40;

/// What PyTorch's thread is doing with a device.
pub(super) enum Route<'a> {
    Probe(&'a mut Probe),
    /// PyTorch's own ops have to do, with a wait for each tensor.
    Torch,
    /// Ops are going into a CUDA graph and do not run, or the device is lost.
    Closed,
}

#[derive(Default)]
pub(super) struct Devices {
    known: FxHashMap<NameId, Device>,
    allocator: Allocator,
    /// By device and stream. `None` where the kernels cannot be used.
    streams: FxHashMap<(usize, usize), Option<Probe>>,
    /// Whether each device has passed the check.
    trusted: FxHashMap<usize, bool>,
    /// The code and words of a sticky error that is not in the trace yet.
    fault: Option<(i64, String)>,
    /// One is, so nothing on a device can be read any more.
    has_recorded_fault: bool,
    /// The first that came where it could not be raised.
    error: Option<PyErr>,
}

fn agree(ours: Stats, theirs: Stats) -> bool {
    let is_near = |a: f64, b: f64| (a - b).abs() <= 1e-6 * theirs.rms;
    let exact = Stats { mean: theirs.mean, rms: theirs.rms, ..ours };
    exact == theirs && is_near(ours.mean, theirs.mean) && is_near(ours.rms, theirs.rms)
}

/// Compares the kernels with PyTorch's ops, on tensors that PyTorch has made on this stream.
fn check(probe: &mut Probe, device: usize, py: Python<'_>, bridge: &Bridge) -> PyResult<Result<(), String>> {
    let samples: Vec<(Bound<'_, PyAny>, StatsTuple)> = bridge.ask(py, "check_samples", (device,))?.extract()?;
    for (tensor, expected) in samples {
        let Some(found) = bridge.exchange.describe(&tensor) else {
            return Ok(Err("a sample is unreadable".to_owned()));
        };
        let layout = Layout { dtype: found.dtype, shape: found.shape, strides: found.strides, offset: 0 };
        // SAFETY: the tensor's elements lie there, and it lives until the wait is over.
        let asked = unsafe {
            probe.measure_later((found.address..found.address + layout.span().end, &layout), &[], [false; 3])
        };
        match asked.and_then(|later| probe.wait().map(|()| later.get().map(|it| it.stats))) {
            Ok(Some(stats)) if agree(stats, from_tuple(expected)) => {}
            Ok(_) => return Ok(Err(format!("they disagree with PyTorch about a sample of {layout}"))),
            Err(error) => return Ok(Err(error.to_string())),
        }
    }
    Ok(Ok(()))
}

impl Devices {
    /// The device of a storage that is not in main memory.
    pub fn of(&mut self, storage: &Bound<'_, PyAny>, bridge: &Bridge, recording: &mut Recording) -> PyResult<Device> {
        let device = storage.getattr(pyo3::intern!(storage.py(), "device"))?;
        let name = recording.text(device.str()?.to_str()?);
        if let Some(&known) = self.known.get(&name) {
            return Ok(known);
        }
        let cuda = bridge.ask(storage.py(), "cuda_number", (&device,))?.extract()?;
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

    fn open(&mut self, device: usize, stream: usize, py: Python<'_>, bridge: &Bridge) -> PyResult<Option<Probe>> {
        if self.trusted.get(&device) == Some(&false) {
            return Ok(None);
        }
        let opened = match self.streams.len() {
            // SAFETY: PyTorch uses the primary context, and never destroys a stream of its own.
            ..MOST_STREAMS => unsafe { Probe::on_stream(device, stream) },
            _ => Err(format!("the program uses more than {MOST_STREAMS} streams")),
        };
        let checked = match opened {
            Ok(mut probe) if !self.trusted.contains_key(&device) => {
                check(&mut probe, device, py, bridge)?.map(|()| probe)
            }
            other => other,
        };
        self.trusted.insert(device, checked.is_ok());
        if let Err(reason) = &checked {
            bridge.ask(py, "falls_back", (device, reason))?;
        }
        Ok(checked.ok())
    }

    /// The thread's stream on a device, opened. `None` if nothing can be read there now.
    fn stream(&mut self, device: usize, py: Python<'_>, bridge: &Bridge) -> PyResult<Option<(usize, usize)>> {
        if self.is_lost() || bridge.is_capturing.bind(py).call0()?.is_truthy()? {
            return Ok(None);
        }
        let key = (device, bridge.current_stream.bind(py).call1((device,))?.extract()?);
        if !self.streams.contains_key(&key) {
            let probe = self.open(key.0, key.1, py, bridge)?;
            self.streams.insert(key, probe);
        }
        Ok(Some(key))
    }

    pub fn route(&mut self, device: usize, py: Python<'_>, bridge: &Bridge) -> Route<'_> {
        let stream = self.stream(device, py, bridge);
        let Some(key) = self.set_aside(stream).flatten() else { return Route::Closed };
        self.streams.get_mut(&key).and_then(Option::as_mut).map_or(Route::Torch, Route::Probe)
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

    pub fn collect(&mut self) {
        self.streams.values_mut().flatten().for_each(Probe::collect);
    }

    pub fn wait(&mut self, py: Python<'_>, bridge: &Bridge) -> bool {
        // Even the question fails once the device is lost, and the wait then shows where that happened.
        let may_be_capturing = || {
            let answer = bridge.is_capturing.bind(py).call0().and_then(|is| is.is_truthy());
            answer.unwrap_or_else(|error| sticky_code(&error.to_string()).is_none())
        };
        // A wait would spoil the graph. PyTorch has waited before it began, so little is lost.
        if self.streams.is_empty() || may_be_capturing() {
            self.collect();
            return true;
        }
        let waits: Vec<_> = py.detach(|| self.streams.values_mut().flatten().map(Probe::wait).collect());
        waits.into_iter().filter_map(|waited| self.answer(waited)).count() == self.streams.values().flatten().count()
    }
}
