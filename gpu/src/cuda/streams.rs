//! Measuring and copying on whichever stream the work is on.
//!
//! A program's stream may be destroyed, or be captured into a graph, once its op is over. So nothing names it later:
//! an event of ours follows each launch there, and a wait is for that. The default stream and our own need no event.

use super::api::Handle;
use super::context::Context;
use crate::batch::CUDA_BATCHES;
use crate::driver::{Buffer, Head, Measuring, PARTS_BYTES, Reader, Result};
use std::ffi::c_void;

const PTX: &str = concat!(include_str!("../../measure.ptx"), "\0");
const DEFAULT_STREAM: Handle = 0;
const NO_TIMING: u32 = 2;
const MAPPED: u32 = 2;

/// Each has parts of its own, since streams run side by side.
struct Stream {
    handle: Handle,
    event: Handle,
    /// It has had work since the last wait.
    is_busy: bool,
}

pub struct Streams {
    kernels: Vec<Handle>,
    streams: Vec<Stream>,
    current: usize,
    parts: u64,
    /// Its address here, and on the device.
    pinned: Option<(usize, u64)>,
    pub(super) context: Context,
}

impl Streams {
    /// With room for so many to be busy at once. All that waits for the device is done here, and never later, when it
    /// might be waiting for another rank. It begins on the context's own stream.
    pub fn open(number: usize, count: usize) -> Result<Streams, String> {
        let mut context = Context::open(number)?;
        let (api, own, kernels) =
            (context.api, context.stream, context.load(PTX, &CUDA_BATCHES.map(|(name, _)| name))?);
        let mut opened = Streams { kernels, streams: Vec::new(), current: 0, parts: 0, pinned: None, context };
        let (Streams { context, parts, streams, .. }, bytes) = (&mut opened, count * PARTS_BYTES as usize);
        // SAFETY: each call writes only to the variable that it is given, and to the memory that was just allocated.
        unsafe {
            api.check(context.within(|| (api.allocate)(parts, bytes)))?;
            api.check(context.within(|| (api.fill)(*parts, 0, bytes, own)))?;
            api.check(context.within(|| (api.wait)(own)))?;
            for _ in 0..count {
                let mut event = 0;
                api.check(context.within(|| (api.create_event)(&mut event, NO_TIMING)))?;
                streams.push(Stream { handle: own, event, is_busy: false });
            }
        }
        Ok(opened)
    }

    pub fn has_a_rival_context(&self) -> bool {
        self.context.has_a_rival()
    }

    pub fn current(&self) -> Handle {
        self.streams[self.current].handle
    }

    /// Whether work on it goes into a graph, and does not run.
    ///
    /// # Safety
    /// The stream must be live.
    pub unsafe fn is_capturing(&self, stream: Handle) -> Result<bool> {
        let mut status = 0;
        if stream != DEFAULT_STREAM {
            // SAFETY: it writes only the status, and the caller vouches for the stream.
            self.context.call_directly(|| unsafe { (self.context.api.is_capturing)(stream, &mut status) })?;
        }
        Ok(status != 0)
    }

    /// Returns false if too many others are busy.
    ///
    /// # Safety
    /// The stream must be live, and not being captured, whenever work is queued while it is the current one.
    pub unsafe fn switch_to(&mut self, stream: Handle) -> bool {
        let known = self.streams.iter().position(|it| it.handle == stream);
        let Some(place) = known.or_else(|| self.streams.iter().position(|it| !it.is_busy)) else { return false };
        (self.streams[place].handle, self.current) = (stream, place);
        true
    }

    /// For work that is queued with no report to follow it. Returns the stream.
    pub(super) fn busy_stream(&mut self) -> Handle {
        self.streams[self.current].is_busy = true;
        self.current()
    }

    fn lasts(&self, stream: Handle) -> bool {
        stream == DEFAULT_STREAM || stream == self.context.stream
    }

    /// Call after work is queued.
    fn mark_end(&mut self) -> Result {
        let (stream, event) = (self.busy_stream(), self.streams[self.current].event);
        match self.lasts(stream) {
            true => Ok(()),
            // SAFETY: the event is ours, and the current stream is live.
            false => self.context.call_directly(|| unsafe { (self.context.api.record_event)(event, stream) }),
        }
    }
}

impl Reader for Streams {
    unsafe fn pin(&mut self, start: *mut u8, bytes: usize) -> Result<Option<u64>> {
        let (Context { api, .. }, mut address) = (&self.context, 0);
        // SAFETY: the caller keeps the memory until this is dropped, which unpins it, unless this call fails.
        unsafe {
            self.context.call(|| (api.pin)(start.cast(), bytes, MAPPED))?;
            let mapped = self.context.call(|| (api.mapped_address)(&mut address, start.cast(), 0));
            mapped.inspect_err(|_| _ = self.context.within(|| (api.unpin)(start.cast())))?;
        }
        self.pinned = Some((start.expose_provenance(), address));
        Ok(Some(address))
    }

    unsafe fn download(&mut self, from: Buffer, offset: u64, to: *mut u8, bytes: usize) -> Result {
        let (api, stream) = (self.context.api, self.current());
        // SAFETY: the caller vouches for both ranges.
        self.context.call(|| unsafe { (api.download)(to.cast(), from.0 + offset, bytes, stream) })?;
        self.mark_end()
    }

    unsafe fn measure(&mut self, Measuring { words, length, groups, reports, .. }: Measuring) -> Result {
        let ((here, there), mut origin) = (self.pinned.unwrap_or_default(), 0u64);
        words[Head::ReportsAt as usize] = there + (reports.addr() - here) as u64;
        words[Head::PartsAt as usize] = self.parts + self.current as u64 * PARTS_BYTES;
        let kernel = self.kernels[CUDA_BATCHES.partition_point(|&(_, most)| most < length)];
        let mut arguments = [words.as_mut_ptr().cast::<c_void>(), (&raw mut origin).cast()];
        // SAFETY: no kernel takes more words than there are, and the caller vouches for the batch.
        unsafe { self.context.launch(kernel, groups, self.current(), &mut arguments) }?;
        self.mark_end()
    }

    fn wait(&mut self) -> Result {
        let (api, mut outcome) = (self.context.api, Ok(()));
        for place in 0..self.streams.len() {
            let Stream { handle, event, ref mut is_busy } = self.streams[place];
            if std::mem::take(is_busy) {
                let (wait, on) = if self.lasts(handle) { (api.wait, handle) } else { (api.wait_for_event, event) };
                // SAFETY: the event is ours, and such a stream is always there.
                outcome = outcome.and(self.context.call(|| unsafe { wait(on) }));
            }
        }
        outcome
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        _ = self.wait();
        let Streams { context, parts, pinned, streams, .. } = &*self;
        // SAFETY: each thing is given back once, if it was made, and after the device is done with it.
        unsafe {
            streams.iter().for_each(|stream| _ = context.within(|| (context.api.destroy_event)(stream.event)));
            context.within(|| if *parts == 0 { 0 } else { (context.api.free)(*parts) });
            pinned
                .map(|(start, _)| context.within(|| (context.api.unpin)(std::ptr::with_exposed_provenance_mut(start))));
        }
    }
}
