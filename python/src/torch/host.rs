//! PyTorch's memory, as the recording reads it.

use super::bridge::Bridge;
use super::devices::{Devices, Route};
use super::draws;
use super::storages::Storages;
use crate::statistics::{StatsTuple, from_tuple};
use gradtape_gpu::{Located, Probe};
use gradtape_kernels::{DeviceError, Later, Layout, MOST_INSPECTED_INPUTS, Measurement, Stats, View};
use gradtape_recorder::format::{Facts, Names, Op};
use gradtape_recorder::record::{Handle, Host, ViewOf};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use std::ops::Range;

pub(super) struct TorchHost<'a> {
    py: Python<'a>,
    bridge: &'a Bridge,
    storages: &'a mut Storages,
    devices: &'a mut Devices,
}

impl<'a> TorchHost<'a> {
    pub fn new(py: Python<'a>, bridge: &'a Bridge, storages: &'a mut Storages, devices: &'a mut Devices) -> Self {
        TorchHost { py, bridge, storages, devices }
    }

    fn addresses(&mut self, storage: Handle) -> Option<Range<u64>> {
        self.storages.addresses(storage, self.py, self.bridge)
    }

    fn main_memory(&mut self, storage: Handle) -> Option<&'a [u8]> {
        let Range { start, end } = self.storages.device(storage).is_none().then(|| self.addresses(storage))??;
        Some(match start {
            0 => &[],
            // SAFETY: the storage has reported these addresses since it was pinned, and stays pinned beyond `'a`. Only
            // a thread that resizes it while this one uses it could move it, and that would break the op being
            // recorded as well. Any bytes are valid, and nothing depends on their staying the same.
            _ => unsafe { std::slice::from_raw_parts(start as *const u8, (end - start) as usize) },
        })
    }

    /// `None` unless the view lies in its storage.
    fn locate<'l>(&mut self, (storage, layout): ViewOf<'l>) -> Option<Located<'l>> {
        let (Range { start, end }, span) = (self.addresses(storage)?, layout.span());
        (span.is_empty() || span.end <= end - start).then_some(Located { address: start, layout })
    }

    /// `None` if PyTorch's own ops, or the CPU, must do it. `request` gives `None` if it cannot be made.
    fn by_probe<T>(
        &mut self,
        storage: Handle,
        request: impl FnOnce(&mut Probe) -> Option<Result<Later<T>, DeviceError>>,
    ) -> Option<Later<T>> {
        let asked = match self.devices.route(self.storages.device(storage)?.cuda?, self.py, self.bridge) {
            Route::Probe(probe) => request(probe),
            Route::Closed => None,
            Route::Torch => return None,
        };
        Some(asked.and_then(|asked| self.devices.answer(asked)).unwrap_or_else(|| Later::settled(None)))
    }

    fn awaited<'l, T>(&mut self, later: &'l Later<T>) -> Option<&'l T> {
        if !later.is_settled() {
            self.wait();
        }
        later.get()
    }

    /// A storage that PyTorch's own ops can read.
    fn on_device(&self, storage: Handle) -> Option<Bound<'a, PyAny>> {
        self.storages.device(storage).filter(|_| !self.devices.is_lost())?;
        self.storages.object(self.py, storage)
    }

    fn ask(&mut self, method: &str, args: impl pyo3::call::PyCallArgs<'a>) -> Option<Bound<'a, PyAny>> {
        self.devices.set_aside(self.bridge.ask(self.py, method, args))
    }
}

impl Host for TorchHost<'_> {
    fn bytes(&mut self, storage: Handle) -> Option<&[u8]> {
        self.main_memory(storage)
    }

    fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats> {
        if let Some(bytes) = self.main_memory(storage) {
            return Some(View::new(bytes, layout).ok()?.stats(self.storages.workers()));
        }
        if let Some(later) = self.measure_later((storage, layout), &[], [false; 3]) {
            return self.awaited(&later).map(|measurement| measurement.stats);
        }
        let view =
            (self.on_device(storage)?, layout.dtype.name(), &layout.shape[..], &layout.strides[..], layout.offset);
        self.ask("measure", view)?.extract::<StatsTuple>().ok().map(from_tuple)
    }

    fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        let mut append = |bytes: Option<&[u8]>| bytes.map(|bytes| into.extend_from_slice(bytes)).is_some();
        if let Some(bytes) = self.main_memory(storage) {
            return append(bytes.get(range.start as usize..range.end as usize));
        }
        if let Some(later) = self.copy_later(storage, range.clone()) {
            return append(self.awaited(&later).map(Vec::as_slice));
        }
        let fetched = self.on_device(storage).and_then(|storage| self.ask("fetch", (storage, range.start, range.end)));
        let bytes = fetched.as_ref().and_then(|fetched| fetched.cast::<PyBytes>().ok()).map(|bytes| bytes.as_bytes());
        append(bytes.filter(|bytes| bytes.len() as u64 == range.end - range.start))
    }

    /// `None` unless what comes out has the recorded digest.
    fn redraw(&mut self, op: &Op, names: &Names, output: usize, generator: &[u8]) -> Option<Vec<u8>> {
        let drawn = op.outputs.get(output).filter(|drawn| drawn.tensor.device.is_none() || !self.devices.is_lost())?;
        let (name, arguments) = (&names.site_op(op.site)?.name, draws::arguments(self.py, op, names).ok()?);
        let answer = self.ask("redraw", (name, arguments, output, PyBytes::new(self.py, generator)))?;
        let (bytes, layout) =
            (answer.cast::<PyBytes>().ok()?.as_bytes(), Layout { offset: 0, ..drawn.tensor.layout.clone() });
        let digest = View::new(bytes, &layout).ok()?.stats(self.storages.workers()).digest;
        (digest == drawn.stats?.digest).then(|| bytes.to_vec())
    }

    fn redraw_mask(&mut self, op: &Op, names: &Names, generator: &[u8], most_bytes: u64) -> Option<Vec<u8>> {
        let name = &names.site_op(op.site).filter(|_| !self.devices.is_lost())?.name;
        let (arguments, state) = (draws::arguments(self.py, op, names).ok()?, PyBytes::new(self.py, generator));
        Some(self.ask("redraw_mask", (name, arguments, state, most_bytes))?.cast::<PyBytes>().ok()?.as_bytes().to_vec())
    }

    fn settings(&mut self) -> Facts {
        self.ask("settings", ()).and_then(|settings| settings.extract().ok()).unwrap_or_default()
    }

    fn queues(&mut self, storage: Handle) -> bool {
        let number = self.storages.device(storage).and_then(|device| device.cuda);
        number.is_some_and(|number| matches!(self.devices.route(number, self.py, self.bridge), Route::Probe(_)))
    }

    fn measure_later(&mut self, view: ViewOf, inputs: &[ViewOf], suspect: [bool; 3]) -> Option<Later<Measurement>> {
        let device = self.storages.device(view.0)?.name;
        let tensor = self.locate(view);
        let inputs: [_; MOST_INSPECTED_INPUTS] = std::array::from_fn(|at| {
            let &input =
                inputs.get(at).filter(|it| self.storages.device(it.0).is_some_and(|its| its.name == device))?;
            self.locate(input)
        });
        // SAFETY: each view lies in a storage that stays pinned until the request is submitted, and PyTorch reuses
        // memory only in the order of the stream that used it.
        self.by_probe(view.0, |probe| Some(unsafe { probe.measure_later(tensor?, &inputs, suspect) }))
    }

    fn copy_later(&mut self, storage: Handle, range: Range<u64>) -> Option<Later<Vec<u8>>> {
        let whole = self.addresses(storage).filter(|whole| range.is_empty() || range.end <= whole.end - whole.start);
        self.by_probe(storage, |probe| {
            // SAFETY: as above.
            Some(unsafe { probe.read_later(whole?.start + range.start, range.end - range.start) })
        })
    }

    fn collect(&mut self) {
        self.devices.collect();
    }

    fn wait(&mut self) -> bool {
        self.devices.wait(self.py)
    }
}

/// All that is left as the process dies: the results that have arrived, which takes no call to Python or a driver.
pub(super) struct Arrived<'a>(pub &'a mut Devices);

impl Host for Arrived<'_> {
    fn bytes(&mut self, _: Handle) -> Option<&[u8]> {
        None
    }

    fn measure(&mut self, _: Handle, _: &Layout) -> Option<Stats> {
        None
    }

    fn copy(&mut self, _: Handle, _: Range<u64>, _: &mut Vec<u8>) -> bool {
        false
    }

    fn wait(&mut self) -> bool {
        self.0.collect();
        false
    }
}
