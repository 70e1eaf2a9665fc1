//! The device's memory, as the recording reads it.

use gradtape_kernels::{self as kernels, Address, DeviceError, Fault, Later, Layout, Stats};
use gradtape_recorder::format::Facts;
use gradtape_recorder::record::{Handle, Host};
use std::ops::Range;

pub struct DeviceMemory<'a> {
    /// The address and size of each storage, by handle.
    pub extents: &'a [(Address, u64)],
    pub kernels: &'a mut dyn kernels::Device,
    /// The first fault that came to the recording, and so has not reached the program.
    pub unreported: &'a mut Option<Box<Fault>>,
}

impl DeviceMemory<'_> {
    fn operand(&self, storage: Handle, layout: &Layout) -> kernels::Operand {
        kernels::Operand { address: self.extents[storage.index()].0, layout: layout.clone() }
    }

    fn address(&self, storage: Handle, offset: u64) -> Address {
        let (start, _) = self.extents[storage.index()];
        Address { offset: start.offset + offset, ..start }
    }

    fn ask<T>(&mut self, request: impl FnOnce(&mut dyn kernels::Device) -> Result<T, DeviceError>) -> Option<T> {
        match request(self.kernels) {
            Ok(answer) => return Some(answer),
            Err(DeviceError::Fault(fault)) => _ = self.unreported.get_or_insert(fault),
            Err(_) => {}
        }
        None
    }
}

impl Host for DeviceMemory<'_> {
    fn bytes(&mut self, storage: Handle) -> Option<&[u8]> {
        let (address, bytes) = self.extents[storage.index()];
        self.kernels.peek(address, bytes)
    }

    fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats> {
        let tensor = self.operand(storage, layout);
        self.ask(|device| device.measure(&tensor))
    }

    fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool {
        let from = self.address(storage, range.start);
        range.is_empty() || self.ask(|device| device.read(from, range.end - range.start, into)).is_some()
    }

    fn settings(&mut self) -> Facts {
        Facts::new()
    }

    fn queues(&mut self, _: Handle) -> bool {
        self.kernels.outbox().is_some()
    }

    fn measure_later(&mut self, storage: Handle, layout: &Layout) -> Later<Stats> {
        let tensor = self.operand(storage, layout);
        let asked = self.ask(|device| device.outbox().map(|outbox| outbox.measure_later(&tensor)).transpose());
        asked.flatten().unwrap_or_else(|| Later::settled(None))
    }

    fn copy_later(&mut self, storage: Handle, range: Range<u64>) -> Later<Vec<u8>> {
        let (from, bytes) = (self.address(storage, range.start), range.end - range.start);
        let asked = self.ask(|device| device.outbox().map(|outbox| outbox.read_later(from, bytes)).transpose());
        asked.flatten().unwrap_or_else(|| Later::settled(None))
    }

    fn collect(&mut self) {
        self.kernels.outbox().into_iter().for_each(|outbox| outbox.collect());
    }

    fn wait(&mut self) -> bool {
        self.ask(|device| device.wait()).is_some() && self.unreported.is_none()
    }
}
