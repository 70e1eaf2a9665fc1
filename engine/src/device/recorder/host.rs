//! The device's memory, as the recording reads it.

use gradtape_kernels::{self as kernels, Address, DeviceError, Fault, Later, Layout, Measurement, Outbox, Stats};
use gradtape_recorder::record::{Handle, Host, ViewOf};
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

    fn ask_later<T>(
        &mut self,
        request: impl FnOnce(&mut dyn Outbox) -> Result<Later<T>, DeviceError>,
    ) -> Option<Later<T>> {
        let asked = self.ask(|device| device.outbox().map(request).transpose());
        asked.unwrap_or_else(|| Some(Later::settled(None)))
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

    fn queues(&mut self, _: Handle) -> bool {
        self.kernels.outbox().is_some()
    }

    fn measure_later(&mut self, view: ViewOf, inputs: &[ViewOf], suspect: [bool; 3]) -> Option<Later<Measurement>> {
        let tensor = self.operand(view.0, view.1);
        let inputs = Vec::from_iter(inputs.iter().map(|&(storage, layout)| self.operand(storage, layout)));
        self.ask_later(|outbox| outbox.measure_later(&tensor, &inputs, suspect))
    }

    fn copy_later(&mut self, storage: Handle, range: Range<u64>) -> Option<Later<Vec<u8>>> {
        let from = self.address(storage, range.start);
        self.ask_later(|outbox| outbox.read_later(from, range.end - range.start))
    }

    fn collect(&mut self) {
        self.kernels.outbox().into_iter().for_each(|outbox| outbox.collect());
    }

    fn wait(&mut self) -> bool {
        self.ask(|device| device.wait()).is_some() && self.unreported.is_none()
    }
}
