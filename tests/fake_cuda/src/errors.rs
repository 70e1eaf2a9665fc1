//! The driver's error codes.

use std::ffi::CStr;

pub type Result<T = ()> = std::result::Result<T, u32>;

pub const INVALID_VALUE: u32 = 1;
pub const OUT_OF_MEMORY: u32 = 2;
pub const NOT_INITIALIZED: u32 = 3;
pub const NO_DEVICE: u32 = 100;
pub const INVALID_DEVICE: u32 = 101;
pub const INVALID_CONTEXT: u32 = 201;
pub const INVALID_PTX: u32 = 218;
pub const INVALID_HANDLE: u32 = 400;
pub const NOT_FOUND: u32 = 500;
pub const ILLEGAL_ADDRESS: u32 = 700;
pub const CONTEXT_IS_DESTROYED: u32 = 709;
pub const ALREADY_REGISTERED: u32 = 712;
pub const NOT_REGISTERED: u32 = 713;
pub const MISALIGNED_ADDRESS: u32 = 716;
pub const CAPTURE_UNSUPPORTED: u32 = 900;
pub const CAPTURE_INVALIDATED: u32 = 901;
pub const CAPTURE_UNMATCHED: u32 = 903;
pub const CAPTURED_EVENT: u32 = 907;

/// Whether the context is lost.
pub fn is_sticky(code: u32) -> bool {
    matches!(code, 214 | 220 | 226 | 700 | 702 | 710 | 714..=719 | 721 | 810 | 911)
}

pub fn words_for(code: u32) -> Option<&'static CStr> {
    Some(match code {
        0 => c"no error",
        INVALID_VALUE => c"invalid argument",
        OUT_OF_MEMORY => c"out of memory",
        NOT_INITIALIZED => c"initialization error",
        NO_DEVICE => c"no CUDA-capable device is detected",
        INVALID_DEVICE => c"invalid device ordinal",
        INVALID_CONTEXT => c"invalid device context",
        214 => c"uncorrectable ECC error encountered",
        INVALID_PTX => c"a PTX JIT compilation failed",
        220 => c"uncorrectable NVLink error detected during the execution",
        INVALID_HANDLE => c"invalid resource handle",
        NOT_FOUND => c"named symbol not found",
        ILLEGAL_ADDRESS => c"an illegal memory access was encountered",
        701 => c"too many resources requested for launch",
        702 => c"the launch timed out and was terminated",
        CONTEXT_IS_DESTROYED => c"context is destroyed",
        710 => c"device-side assert triggered",
        ALREADY_REGISTERED => c"part or all of the requested memory range is already mapped",
        NOT_REGISTERED => c"pointer does not correspond to a registered memory region",
        714 => c"hardware stack error",
        715 => c"an illegal instruction was encountered",
        MISALIGNED_ADDRESS => c"misaligned address",
        717 => c"operation not supported on global/shared address space",
        718 => c"invalid program counter",
        719 => c"unspecified launch failure",
        CAPTURE_UNSUPPORTED => c"operation not permitted when stream is capturing",
        CAPTURE_INVALIDATED => c"operation failed due to a previous error during capture",
        999 => c"unknown error",
        _ => return None,
    })
}

/// For what must fail a test even if the caller ignores the result.
pub fn forbid(what: &str) -> ! {
    eprintln!("fake CUDA: {what}");
    std::process::abort()
}
