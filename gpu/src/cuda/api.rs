//! The entry points of the CUDA driver, from the library that cudarc loads.
//!
//! cudarc's own wrappers return an enum, which is undefined behaviour for a code that a newer driver adds, and they
//! panic where a symbol is missing. So these return the number.

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdeviceptr, CUfunction, CUmodule, CUstream};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

macro_rules! entry_points {
    ($($field:ident = $symbol:ident($($argument:ty),*);)*) => {
        pub struct Api {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> u32,)*
        }

        fn resolve() -> Result<Api, String> {
            // SAFETY: the library is there, it is never unloaded, and these are the signatures of `cuda.h`.
            unsafe {
                let lacks = |symbol| format!("NVIDIA's driver is too old: it has no {symbol}");
                Ok(Api {
                    $($field: *sys::culib().get(stringify!($symbol).as_bytes()).map_err(|_| lacks(stringify!($symbol)))?,)*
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
    device = cuDeviceGet(*mut CUdevice, c_int);
    device_name = cuDeviceGetName(*mut c_char, c_int, CUdevice);
    device_uuid = cuDeviceGetUuid(*mut [u8; 16], CUdevice);
    device_attribute = cuDeviceGetAttribute(*mut c_int, u32, CUdevice);
    device_memory = cuDeviceTotalMem_v2(*mut usize, CUdevice);
    retain_context = cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    release_context = cuDevicePrimaryCtxRelease_v2(CUdevice);
    push_context = cuCtxPushCurrent_v2(CUcontext);
    pop_context = cuCtxPopCurrent_v2(*mut CUcontext);
    load_module = cuModuleLoadData(*mut CUmodule, *const c_void);
    unload_module = cuModuleUnload(CUmodule);
    function = cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    launch = cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream, *mut *mut c_void, *mut *mut c_void
    );
    allocate = cuMemAlloc_v2(*mut CUdeviceptr, usize);
    free = cuMemFree_v2(CUdeviceptr);
    pin = cuMemHostRegister_v2(*mut c_void, usize, c_uint);
    unpin = cuMemHostUnregister(*mut c_void);
    upload = cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    download = cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    create_stream = cuStreamCreate(*mut CUstream, c_uint);
    destroy_stream = cuStreamDestroy_v2(CUstream);
    wait = cuStreamSynchronize(CUstream);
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
    if !unsafe { sys::is_culib_present() } {
        return Err("NVIDIA's driver is not installed".to_owned());
    }
    let api = resolve()?;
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
