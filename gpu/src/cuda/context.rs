//! A device's primary context, which is the one that PyTorch uses too, and what is ours in it.

use super::api::{Api, Handle};
use crate::driver::{GROUP, Result};
use gradtape_kernels::{DeviceError, Fault};
use std::ffi::{CString, c_void};
use std::ptr::null_mut;

const NON_BLOCKING: u32 = 1;
const RELAXED_CAPTURE: u32 = 2;
/// What a call gives, having done nothing, on a thread that has no context or another one.
const WRONG_CONTEXT: [u32; 3] = [201, 400, 709];

pub struct Context {
    pub api: &'static Api,
    device: i32,
    handle: Handle,
    /// One that nothing else uses or waits for.
    pub stream: Handle,
    modules: Vec<Handle>,
}

impl Context {
    pub fn open(number: usize) -> Result<Context, String> {
        let (api, mut device, mut handle, mut stream) = (Api::get()?, 0, 0, 0);
        // SAFETY: each call writes only to the variable that it is given.
        unsafe {
            api.check((api.device)(&mut device, number as i32))?;
            api.check((api.retain_context)(&mut handle, device))?;
            let mut context = Context { api, device, handle, stream, modules: Vec::new() };
            api.check(context.within(|| (api.create_stream)(&mut stream, NON_BLOCKING)))?;
            context.stream = stream;
            Ok(context)
        }
    }

    /// Whether this thread works on the same device in another context, whose memory is out of reach.
    pub fn has_a_rival(&self) -> bool {
        let (mut handle, mut device) = (0, 0);
        // SAFETY: each call writes only to the variable that it is given.
        let is_known =
            unsafe { (self.api.current_context)(&mut handle) == 0 && (self.api.current_device)(&mut device) == 0 };
        is_known && device == self.device && handle != self.handle
    }

    /// The named kernels of some PTX that ends in a 0. This waits for the whole device.
    pub fn load(&mut self, ptx: &str, names: &[&str]) -> Result<Vec<Handle>, String> {
        let (api, mut module) = (self.api, 0);
        assert!(ptx.ends_with('\0'));
        // SAFETY: it writes only the handle, and the text ends in a 0.
        let loaded = api.check(self.within(|| unsafe { (api.load_module)(&mut module, ptx.as_ptr().cast()) }));
        loaded
            .map_err(|cause| format!("its driver cannot load the kernels, which need CUDA 11.8 or newer ({cause})"))?;
        self.modules.push(module);
        let find = |&name: &&str| {
            let (name, mut function) = (CString::new(name).unwrap_or_default(), 0);
            // SAFETY: likewise.
            api.check(self.within(|| unsafe { (api.function)(&mut function, module, name.as_ptr()) }))
                .map(|()| function)
        };
        names.iter().map(find).collect()
    }

    /// Makes a call in the context, and leaves the thread as it was. The call may wait or allocate while a graph is
    /// being captured elsewhere, which would otherwise end that capture.
    pub fn within(&self, call: impl FnOnce() -> u32) -> u32 {
        let (api, mut mode) = (self.api, RELAXED_CAPTURE);
        // SAFETY: the context is retained, what is pushed is popped, and the mode is exchanged back.
        unsafe {
            let pushed = (api.push_context)(self.handle);
            if pushed != 0 {
                return pushed;
            }
            let is_relaxed = (api.exchange_capture_mode)(&mut mode) == 0;
            let code = call();
            if is_relaxed {
                (api.exchange_capture_mode)(&mut mode);
            }
            (api.pop_context)(&mut 0);
            code
        }
    }

    pub fn fault(&self, code: u32) -> DeviceError {
        // SAFETY: the stream is live. Only an error that sticks comes again.
        let sticky = self.within(|| unsafe { (self.api.wait)(self.stream) }) != 0;
        let message = self.api.words_for(code);
        DeviceError::Fault(Box::new(Fault { library: "CUDA", code: code.into(), message, sticky, is_late: sticky }))
    }

    pub fn call(&self, call: impl FnOnce() -> u32) -> Result {
        match self.within(call) {
            0 => Ok(()),
            code => Err(self.fault(code)),
        }
    }

    /// For a call that names a kernel or an event, and so is refused in any other context. The thread that runs a
    /// program's op has the right one nearly always, and then this is the only call.
    pub fn call_directly(&self, mut call: impl FnMut() -> u32) -> Result {
        match call() {
            0 => Ok(()),
            code if WRONG_CONTEXT.contains(&code) => self.call(call),
            code => Err(self.fault(code)),
        }
    }

    /// # Safety
    /// There must be a pointer to each of the kernel's arguments, and all that it reaches must be the device's.
    pub unsafe fn launch(
        &self,
        function: Handle,
        groups: u32,
        stream: Handle,
        arguments: &mut [*mut c_void],
    ) -> Result {
        // SAFETY: the caller vouches for it.
        self.call_directly(|| unsafe {
            (self.api.launch)(function, groups, 1, 1, GROUP as u32, 1, 1, 0, stream, arguments.as_mut_ptr(), null_mut())
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let api = self.api;
        // SAFETY: each thing is given back once, and whoever used it has waited for its work.
        unsafe {
            self.within(|| if self.stream == 0 { 0 } else { (api.destroy_stream)(self.stream) });
            self.modules.iter().for_each(|&module| _ = self.within(|| (api.unload_module)(module)));
            (api.release_context)(self.device);
        }
    }
}
