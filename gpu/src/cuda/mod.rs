//! CUDA, through the driver alone. It compiles the embedded PTX for whichever GPU is there.

mod api;
mod errors;
mod health;

pub use errors::sticky_code;
pub use health::health;

use crate::driver::{Buffer, Description, Driver, GROUP, Kernel, MOST_BUFFERS, Result};
use api::Api;
use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute as Attribute, CUfunction, CUmodule, CUstream, CUstream_flags,
};
use gradtape_kernels::{DeviceError, Fault};
use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;

const PTX: &str = concat!(include_str!("../../kernels.ptx"), "\0");
const OUT_OF_MEMORY: u32 = 2;

fn describe(api: &Api, number: i32) -> Result<Description, String> {
    let (mut device, mut name, mut uuid, mut memory, mut version) = (0, [0u8; 256], [0; 16], 0, 0);
    // SAFETY: each call writes only to the variable that it is given, and the name keeps its last 0.
    unsafe {
        api.check((api.device)(&mut device, number))?;
        api.check((api.device_name)(name.as_mut_ptr().cast(), 255, device))?;
        api.check((api.device_uuid)(&mut uuid, device))?;
        api.check((api.device_memory)(&mut memory, device))?;
        api.check((api.driver_version)(&mut version))?;
    }
    let attribute = |which: Attribute| {
        let mut value = 0;
        // SAFETY: likewise.
        api.check(unsafe { (api.device_attribute)(&mut value, which as u32, device) }).map(|()| value)
    };
    let major = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let digits = uuid.map(|byte| format!("{byte:02x}"));
    let uuid = [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| digits[part].concat()).join("-");
    Ok(Description {
        name: format!("cuda:{number}"),
        model: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        driver: format!("CUDA {}.{}", version / 1000, version % 1000 / 10),
        memory_bytes: memory as u64,
        has_f64: true,
        units: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u64,
        facts: vec![("capability", format!("{major}.{minor}")), ("uuid", format!("GPU-{uuid}"))],
    })
}

pub fn describe_all() -> Result<Vec<Description>, String> {
    let (api, mut count) = (Api::get()?, 0);
    // SAFETY: it writes only the count.
    api.check(unsafe { (api.device_count)(&mut count) })?;
    (0..count).map(|number| describe(api, number)).collect()
}

/// A stream in the primary context, which is the one that PyTorch uses too.
pub struct Cuda {
    api: &'static Api,
    device: CUdevice,
    context: CUcontext,
    stream: CUstream,
    owns_stream: bool,
    module: CUmodule,
    functions: Vec<CUfunction>,
    pinned: *mut c_void,
    /// An error that came at a release, which cannot report one. The next wait does.
    unreported: u32,
}

// SAFETY: the driver's handles may be used on any thread, and each call makes the context current there.
unsafe impl Send for Cuda {}

/// It makes a stream of its own, unless it is lent one.
pub fn open(number: usize, lent: Option<CUstream>) -> Result<Cuda, String> {
    let (api, mut device, mut context) = (Api::get()?, 0, null_mut());
    // SAFETY: each call writes only to the variable that it is given.
    unsafe {
        api.check((api.device)(&mut device, number as i32))?;
        api.check((api.retain_context)(&mut context, device))?;
    }
    let mut cuda = Cuda {
        api,
        device,
        context,
        stream: lent.unwrap_or(null_mut()),
        owns_stream: false,
        module: null_mut(),
        functions: Vec::new(),
        pinned: null_mut(),
        unreported: 0,
    };
    let (mut stream, mut module) = (null_mut(), null_mut());
    let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    if lent.is_none() {
        // SAFETY: likewise.
        api.check(cuda.within(|| unsafe { (api.create_stream)(&mut stream, flags) }))?;
        (cuda.stream, cuda.owns_stream) = (stream, true);
    }
    // SAFETY: likewise, and the text ends in a 0.
    let loaded = api.check(cuda.within(|| unsafe { (api.load_module)(&mut module, PTX.as_ptr().cast()) }));
    loaded.map_err(|cause| format!("its driver cannot load the kernels, which need CUDA 11.8 or newer ({cause})"))?;
    cuda.module = module;
    for name in Kernel::NAMES.map(|name| CString::new(name).unwrap_or_default()) {
        let mut function = null_mut();
        // SAFETY: likewise.
        api.check(cuda.within(|| unsafe { (api.function)(&mut function, module, name.as_ptr()) }))?;
        cuda.functions.push(function);
    }
    Ok(cuda)
}

impl Cuda {
    /// Makes a call in the context, and leaves the thread's own as it was.
    fn within(&self, call: impl FnOnce() -> u32) -> u32 {
        // SAFETY: the context is retained, and what is pushed is popped.
        unsafe {
            match (self.api.push_context)(self.context) {
                0 => (call(), (self.api.pop_context)(&mut null_mut())).0,
                code => code,
            }
        }
    }

    fn fault(&self, code: u32) -> DeviceError {
        // SAFETY: the stream is live. Only an error that sticks comes again.
        let sticky = self.within(|| unsafe { (self.api.wait)(self.stream) }) != 0;
        DeviceError::Fault(Box::new(Fault {
            library: "CUDA",
            code: code.into(),
            message: self.api.words_for(code),
            sticky,
            is_late: sticky,
        }))
    }

    fn call(&self, call: impl FnOnce() -> u32) -> Result {
        match self.within(call) {
            0 => Ok(()),
            code => Err(self.fault(code)),
        }
    }
}

impl Driver for Cuda {
    fn allocate(&mut self, bytes: u64) -> Result<Buffer> {
        let mut address = 0;
        // SAFETY: it writes only the address.
        match self.within(|| unsafe { (self.api.allocate)(&mut address, bytes as usize) }) {
            0 => Ok(Buffer(address)),
            OUT_OF_MEMORY => Err(DeviceError::OutOfMemory(bytes)),
            code => Err(self.fault(code)),
        }
    }

    fn release(&mut self, buffer: Buffer) {
        // SAFETY: the stream is live.
        let waited = self.within(|| unsafe { (self.api.wait)(self.stream) });
        self.unreported = if self.unreported == 0 { waited } else { self.unreported };
        // SAFETY: each buffer is released once, after the queue is done with it.
        self.within(|| unsafe { (self.api.free)(buffer.0) });
    }

    unsafe fn pin(&mut self, start: *mut u8, bytes: usize) -> Result {
        // SAFETY: the caller keeps the memory until this driver is dropped, which unpins it.
        self.call(|| unsafe { (self.api.pin)(start.cast(), bytes, 0) }).map(|()| self.pinned = start.cast())
    }

    unsafe fn upload(&mut self, from: *const u8, to: Buffer, offset: u64, bytes: usize) -> Result {
        // SAFETY: the caller vouches for both ranges.
        self.call(|| unsafe { (self.api.upload)(to.0 + offset, from.cast(), bytes, self.stream) })
    }

    unsafe fn download(&mut self, from: Buffer, offset: u64, to: *mut u8, bytes: usize) -> Result {
        // SAFETY: the caller vouches for both ranges.
        self.call(|| unsafe { (self.api.download)(to.cast(), from.0 + offset, bytes, self.stream) })
    }

    unsafe fn launch(&mut self, kernel: Kernel, groups: u32, arguments: &[Buffer; 1 + MOST_BUFFERS]) -> Result {
        let function = self.functions[kernel as usize];
        let mut pointers = arguments.each_ref().map(|buffer| (&raw const buffer.0).cast_mut().cast::<c_void>());
        // SAFETY: every argument of every kernel is an address, which the driver only reads, and the caller vouches
        // for the job.
        self.call(|| unsafe {
            (self.api.launch)(
                function,
                groups,
                1,
                1,
                GROUP as u32,
                1,
                1,
                0,
                self.stream,
                pointers.as_mut_ptr(),
                null_mut(),
            )
        })
    }

    fn wait(&mut self) -> Result {
        let earlier = std::mem::take(&mut self.unreported);
        // SAFETY: the stream is live.
        self.call(|| if earlier != 0 { earlier } else { unsafe { (self.api.wait)(self.stream) } })
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let Cuda { api, stream, owns_stream, module, pinned, .. } = *self;
        // SAFETY: each thing is given back once, if it was made, and after the queue is done with it.
        unsafe {
            self.within(|| if module.is_null() { 0 } else { (api.wait)(stream) });
            self.within(|| if owns_stream { (api.destroy_stream)(stream) } else { 0 });
            self.within(|| if pinned.is_null() { 0 } else { (api.unpin)(pinned) });
            self.within(|| if module.is_null() { 0 } else { (api.unload_module)(module) });
            (api.release_context)(self.device);
        }
    }
}
