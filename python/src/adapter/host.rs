//! PyTorch's memory, as the recording reads it.

use super::bridge::Bridge;
use super::memory::{Memory, Slot, extent};
use super::probes::Route;
use super::threads::{StatsTuple, from_tuple};
use gradtape_gpu::Probe;
use gradtape_kernels::{DeviceError, Later, Layout, Stats, View};
use gradtape_recorder::format::{Facts, Names, Op};
use gradtape_recorder::record::{Handle, Host};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyWeakrefMethods};
use std::ops::Range;

pub(super) struct TorchHost<'a> {
    pub py: Python<'a>,
    pub bridge: &'a Bridge,
    pub memory: &'a mut Memory,
}

impl<'a> TorchHost<'a> {
    /// The slot, with its address brought up to date and its storage kept alive for the turn.
    fn current(&mut self, handle: Handle, is_wanted: impl Fn(&Slot) -> bool) -> Option<&Slot> {
        let slot = self.memory.slots.get_mut(handle.index())?.as_mut().filter(|slot| is_wanted(slot))?;
        if slot.turn != self.memory.turn {
            let storage = slot.reference.bind(self.py).upgrade()?;
            (slot.data, slot.bytes) = extent(self.bridge, &storage).ok()?;
            slot.turn = self.memory.turn;
            self.memory.pinned.push(storage.unbind());
        }
        Some(slot)
    }

    /// The way to a storage that is not in main memory, and its addresses.
    fn route(&mut self, handle: Handle) -> Option<(Route<'_>, Range<u64>)> {
        let is_lost = self.memory.has_lost_device || self.memory.probes.fault.is_some();
        let slot = self.current(handle, |slot| slot.device.is_some() && !is_lost)?;
        let (addresses, Some(number)) = (slot.data..slot.data + slot.bytes, slot.cuda) else {
            return Some((Route::Torch, 0..0));
        };
        let Memory { probes, error, .. } = self.memory;
        let route = probes.route(number, self.py, self.bridge).map_err(|raised| _ = error.get_or_insert(raised));
        Some((route.ok()?, addresses))
    }

    /// `None` if PyTorch's own ops, or the CPU, must do it.
    fn by_probe<T>(
        &mut self,
        handle: Handle,
        request: impl FnOnce(&mut Probe, Range<u64>) -> Result<Later<T>, DeviceError>,
    ) -> Option<Later<T>> {
        let asked = match self.route(handle)? {
            (Route::Probe(probe), addresses) => request(probe, addresses),
            (Route::Capturing, _) => return Some(Later::settled(None)),
            (Route::Torch, _) => return None,
        };
        Some(self.memory.probes.answer(asked).unwrap_or_else(|| Later::settled(None)))
    }

    fn measure_by_probe(&mut self, storage: Handle, layout: &Layout) -> Option<Later<Stats>> {
        // SAFETY: the storage is there now, and PyTorch reuses memory only in the order of the stream that used it.
        self.by_probe(storage, |probe, addresses| unsafe { probe.measure_later(addresses, layout) })
    }

    fn copy_by_probe(&mut self, storage: Handle, range: Range<u64>) -> Option<Later<Vec<u8>>> {
        // SAFETY: as above.
        self.by_probe(storage, |probe, addresses| unsafe { probe.read_later(addresses, range) })
    }

    fn awaited<'l, T>(&mut self, later: &'l Later<T>) -> Option<&'l T> {
        if !later.is_settled() {
            self.wait();
        }
        later.get()
    }

    fn main_memory(&mut self, handle: Handle) -> Option<&'a [u8]> {
        let slot = self.current(handle, |slot| slot.device.is_none())?;
        Some(match slot.data {
            0 => &[],
            // SAFETY: the storage reported this extent during the current turn, which outlasts `'a`, and is pinned
            // until the turn ends. Only a thread that resizes it while this one uses it could move it, and that would
            // break the op being recorded as well. Any bytes are valid, and nothing depends on their staying the same.
            data => unsafe { std::slice::from_raw_parts(data as *const u8, slot.bytes as usize) },
        })
    }

    fn on_device(&self, handle: Handle) -> Option<Bound<'a, PyAny>> {
        let slot = self.memory.slots.get(handle.index())?.as_ref().filter(|slot| slot.device.is_some())?;
        (!self.memory.has_lost_device && self.memory.probes.fault.is_none()).then_some(())?;
        slot.reference.bind(self.py).upgrade()
    }

    /// `Host` cannot fail, so an error waits for the end of the turn.
    pub(super) fn ask(&mut self, method: &str, args: impl pyo3::call::PyCallArgs<'a>) -> Option<Bound<'a, PyAny>> {
        self.bridge.ask(self.py, method, args).map_err(|error| _ = self.memory.error.get_or_insert(error)).ok()
    }
}

impl Host for TorchHost<'_> {
    fn bytes(&mut self, storage: Handle) -> Option<&[u8]> {
        self.main_memory(storage)
    }

    fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats> {
        if let Some(bytes) = self.main_memory(storage) {
            return Some(View::new(bytes, layout).ok()?.stats(&*self.memory.workers));
        }
        if let Some(stats) = self.measure_by_probe(storage, layout) {
            return self.awaited(&stats).copied();
        }
        let view =
            (self.on_device(storage)?, layout.dtype.name(), &layout.shape[..], &layout.strides[..], layout.offset);
        self.ask("measure", view)?.extract::<StatsTuple>().ok().map(from_tuple)
    }

    fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        if let Some(bytes) = self.main_memory(storage) {
            return bytes
                .get(range.start as usize..range.end as usize)
                .map(|part| into.extend_from_slice(part))
                .is_some();
        }
        if let Some(bytes) = self.copy_by_probe(storage, range.clone()) {
            return self.awaited(&bytes).map(|bytes| into.extend_from_slice(bytes)).is_some();
        }
        let fetched = self.on_device(storage).and_then(|storage| self.ask("fetch", (storage, range.start, range.end)));
        let bytes = fetched.as_ref().and_then(|fetched| fetched.cast::<PyBytes>().ok()).map(|bytes| bytes.as_bytes());
        bytes
            .filter(|bytes| bytes.len() as u64 == range.end - range.start)
            .map(|bytes| into.extend_from_slice(bytes))
            .is_some()
    }

    fn redraw(&mut self, op: &Op, names: &Names, output: usize, generator: &[u8]) -> Option<Vec<u8>> {
        self.draw_again(op, names, output, generator)
    }

    fn settings(&mut self) -> Facts {
        self.ask("settings", ()).and_then(|settings| settings.extract().ok()).unwrap_or_default()
    }

    fn queues(&mut self, storage: Handle) -> bool {
        matches!(self.route(storage), Some((Route::Probe(_), _)))
    }

    fn measure_later(&mut self, storage: Handle, layout: &Layout) -> Later<Stats> {
        self.measure_by_probe(storage, layout).unwrap_or_else(|| Later::settled(self.measure(storage, layout)))
    }

    fn copy_later(&mut self, storage: Handle, range: Range<u64>) -> Later<Vec<u8>> {
        self.copy_by_probe(storage, range.clone()).unwrap_or_else(|| {
            let mut copy = Vec::new();
            Later::settled(self.copy(storage, range, &mut copy).then_some(copy))
        })
    }

    fn collect(&mut self) {
        self.memory.probes.collect();
    }

    fn wait(&mut self) -> bool {
        self.memory.probes.wait(self.py, self.bridge)
    }
}
