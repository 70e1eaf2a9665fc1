//! The entry points of the CUDA driver. They return a number and no enum, since a newer driver adds codes.

use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

/// A context, module, function, stream or event: a pointer that only the driver follows.
pub type Handle = usize;

/// The name with a version is the driver's. A toolkit's stub has only the one without.
const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

macro_rules! entry_points {
    ($($field:ident = $symbol:ident($($argument:ty),*);)*) => {
        pub struct Api {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> u32,)*
        }

        fn resolve(library: &'static Library) -> Result<Api, String> {
            // SAFETY: the library is never unloaded, and these are the signatures of `cuda.h`.
            unsafe {
                let lacks = |symbol| format!("NVIDIA's driver is too old: it has no {symbol}");
                Ok(Api {
                    $($field: *library.get(stringify!($symbol).as_bytes()).map_err(|_| lacks(stringify!($symbol)))?,)*
                })
            }
        }
    };
}

entry_points! {
    init = cuInit(c_uint);
    driver_version = cuDriverGetVersion(*mut c_int);
    error_string = cuGetErrorString(u32, *mut *const c_char);
    device_count = cuDeviceGetCount(*mut c_int);
    device = cuDeviceGet(*mut c_int, c_int);
    device_name = cuDeviceGetName(*mut c_char, c_int, c_int);
    device_uuid = cuDeviceGetUuid(*mut [u8; 16], c_int);
    device_attribute = cuDeviceGetAttribute(*mut c_int, u32, c_int);
    device_memory = cuDeviceTotalMem_v2(*mut usize, c_int);
    retain_context = cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    release_context = cuDevicePrimaryCtxRelease_v2(c_int);
    current_context = cuCtxGetCurrent(*mut Handle);
    current_device = cuCtxGetDevice(*mut c_int);
    exchange_capture_mode = cuThreadExchangeStreamCaptureMode(*mut c_uint);
    push_context = cuCtxPushCurrent_v2(Handle);
    pop_context = cuCtxPopCurrent_v2(*mut Handle);
    load_module = cuModuleLoadData(*mut Handle, *const c_void);
    unload_module = cuModuleUnload(Handle);
    function = cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    launch = cuLaunchKernel(
        Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void
    );
    allocate = cuMemAlloc_v2(*mut u64, usize);
    free = cuMemFree_v2(u64);
    fill = cuMemsetD8Async(u64, u8, usize, Handle);
    mapped_address = cuMemHostGetDevicePointer_v2(*mut u64, *mut c_void, c_uint);
    pin = cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    unpin = cuMemHostUnregister(*mut c_void);
    upload = cuMemcpyHtoDAsync_v2(u64, *const c_void, usize, Handle);
    download = cuMemcpyDtoHAsync_v2(*mut c_void, u64, usize, Handle);
    create_stream = cuStreamCreate(*mut Handle, c_uint);
    destroy_stream = cuStreamDestroy_v2(Handle);
    wait = cuStreamSynchronize(Handle);
    is_capturing = cuStreamIsCapturing(Handle, *mut c_uint);
    create_event = cuEventCreate(*mut Handle, c_uint);
    destroy_event = cuEventDestroy_v2(Handle);
    record_event = cuEventRecord(Handle, Handle);
    wait_for_event = cuEventSynchronize(Handle);
}

impl Api {
    /// The started driver, or why there is none.
    pub fn get() -> Result<&'static Api, String> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        API.get_or_init(start).as_ref().map_err(String::clone)
    }

    pub fn words_for(&self, code: u32) -> String {
        let mut text = std::ptr::null();
        // SAFETY: on success the driver points to a static string.
        unsafe {
            let is_known = (self.error_string)(code, &mut text) == 0 && !text.is_null();
            if is_known { CStr::from_ptr(text).to_string_lossy().into_owned() } else { "an unknown error".to_owned() }
        }
    }

    pub fn check(&self, code: u32) -> Result<(), String> {
        if code == 0 { Ok(()) } else { Err(format!("CUDA error {code}: {}", self.words_for(code))) }
    }
}

fn start() -> Result<Api, String> {
    // SAFETY: loading the driver runs only its own initialisers.
    let library = unsafe { Library::new(LIBRARY) }.or(Err("NVIDIA's driver is not installed"))?;
    let api = resolve(Box::leak(Box::new(library)))?;
    // SAFETY: it takes no pointers.
    match unsafe { (api.init)(0) } {
        100 => Err("NVIDIA's driver finds no GPU; CUDA_VISIBLE_DEVICES may hide it".to_owned()),
        34 => Err("the CUDA library that was found is the toolkit's stub, and no driver".to_owned()),
        803 | 804 => {
            Err("NVIDIA's library does not match its kernel module; after an update, restart the machine".to_owned())
        }
        code => api.check(code).map(|()| api),
    }
}
