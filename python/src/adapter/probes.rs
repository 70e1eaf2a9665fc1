//! gradtape's kernels on PyTorch's CUDA streams.

use super::bridge::Bridge;
use super::threads::{StatsTuple, from_tuple};
use gradtape_gpu::Probe;
use gradtape_kernels::{DeviceError, Layout, Stats};
use gradtape_recorder::cuda_errors::sticky_code;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

/// Each has 9 MiB of pinned memory. PyTorch's own pool has 32 streams of each priority.
const MOST_STREAMS: usize = 40;

/// What PyTorch's thread is doing with a device.
pub(super) enum Route<'a> {
    Probe(&'a mut Probe),
    /// PyTorch's own ops have to do, with a wait for each tensor.
    Torch,
    /// Ops are going into a CUDA graph, and do not run.
    Capturing,
}

#[derive(Default)]
pub(super) struct Probes {
    /// By device and stream. `None` where the kernels cannot be used.
    streams: FxHashMap<(usize, usize), Option<Probe>>,
    /// Whether each device has passed the check.
    trusted: FxHashMap<usize, bool>,
    /// The code and words of a sticky error that is not in the trace yet.
    pub fault: Option<(i64, String)>,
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
        let asked = unsafe { probe.measure_later(found.address..found.address + layout.span().end, &layout) };
        match asked.and_then(|stats| probe.wait().map(|()| stats.get().copied())) {
            Ok(Some(stats)) if agree(stats, from_tuple(expected)) => {}
            Ok(_) => return Ok(Err(format!("they disagree with PyTorch about a sample of {layout}"))),
            Err(error) => return Ok(Err(error.to_string())),
        }
    }
    Ok(Ok(()))
}

impl Probes {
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

    pub fn route(&mut self, device: usize, py: Python<'_>, bridge: &Bridge) -> PyResult<Route<'_>> {
        if bridge.is_capturing.bind(py).call0()?.is_truthy()? {
            return Ok(Route::Capturing);
        }
        let key = (device, bridge.current_stream.bind(py).call1((device,))?.extract()?);
        if !self.streams.contains_key(&key) {
            let probe = self.open(key.0, key.1, py, bridge)?;
            self.streams.insert(key, probe);
        }
        Ok(self.streams.get_mut(&key).and_then(Option::as_mut).map_or(Route::Torch, Route::Probe))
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
