//! The engine's driver: all of its work goes on the context's own stream.

use super::api::Handle;
use super::streams::Streams;
use crate::driver::{Buffer, Driver, Kernel, MOST_BUFFERS, Measuring, Reader, Result};
use gradtape_kernels::DeviceError;
use std::ffi::c_void;

const PTX: &str = concat!(include_str!("../../kernels.ptx"), "\0");
const OUT_OF_MEMORY: u32 = 2;

pub struct Cuda {
    streams: Streams,
    kernels: Vec<Handle>,
    /// An error that came at a release, which cannot report one. The next wait does.
    unreported: Result,
}

impl Cuda {
    pub fn open(number: usize) -> Result<Cuda, String> {
        let mut streams = Streams::open(number, 1)?;
        Ok(Cuda { kernels: streams.context.load(PTX, &Kernel::NAMES)?, streams, unreported: Ok(()) })
    }
}

impl Reader for Cuda {
    unsafe fn pin(&mut self, start: *mut u8, bytes: usize) -> Result<Option<u64>> {
        // SAFETY: the caller vouches for it, here and in the next two.
        unsafe { self.streams.pin(start, bytes) }
    }

    unsafe fn download(&mut self, from: Buffer, offset: u64, to: *mut u8, bytes: usize) -> Result {
        // SAFETY: as above.
        unsafe { self.streams.download(from, offset, to, bytes) }
    }

    unsafe fn measure(&mut self, batch: Measuring) -> Result {
        // SAFETY: as above.
        unsafe { self.streams.measure(batch) }
    }

    fn wait(&mut self) -> Result {
        self.streams.busy_stream();
        std::mem::replace(&mut self.unreported, Ok(())).and(self.streams.wait())
    }
}

impl Driver for Cuda {
    fn allocate(&mut self, bytes: u64) -> Result<Buffer> {
        let (context, mut address) = (&self.streams.context, 0);
        // SAFETY: it writes only the address.
        match context.within(|| unsafe { (context.api.allocate)(&mut address, bytes as usize) }) {
            0 => Ok(Buffer(address)),
            OUT_OF_MEMORY => Err(DeviceError::OutOfMemory(bytes)),
            code => Err(context.fault(code)),
        }
    }

    fn release(&mut self, buffer: Buffer) {
        self.unreported = self.wait();
        let context = &self.streams.context;
        // SAFETY: each buffer is released once, after the queue is done with it.
        context.within(|| unsafe { (context.api.free)(buffer.0) });
    }

    unsafe fn upload(&mut self, from: *const u8, to: Buffer, offset: u64, bytes: usize) -> Result {
        let (stream, context) = (self.streams.busy_stream(), &self.streams.context);
        // SAFETY: the caller vouches for both ranges.
        context.call(|| unsafe { (context.api.upload)(to.0 + offset, from.cast(), bytes, stream) })
    }

    unsafe fn launch(&mut self, kernel: Kernel, groups: u32, arguments: &[Buffer; 1 + MOST_BUFFERS]) -> Result {
        let mut pointers = arguments.each_ref().map(|buffer| (&raw const buffer.0).cast_mut().cast::<c_void>());
        let stream = self.streams.busy_stream();
        // SAFETY: every argument of these kernels is an address, which the driver only reads, and the caller vouches
        // for the job.
        unsafe { self.streams.context.launch(self.kernels[kernel as usize], groups, stream, &mut pointers) }
    }
}
