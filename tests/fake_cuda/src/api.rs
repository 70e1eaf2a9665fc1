//! The library's entry points, as `cuda.h` declares them. Handles are numbers of a pointer's size, and a pointer to
//! one result is an optional reference, which has the same ABI.

use crate::capture::THREAD_MODE;
use crate::device::Command;
use crate::driver::Driver;
use crate::errors::{INVALID_VALUE, NOT_INITIALIZED, Result, forbid, words_for};
use crate::fork::{IS_CHILD, pthread_atfork};
use crate::settings::{SETTINGS, log};
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

const MULTIPROCESSOR_COUNT: u32 = 16;
const CAPABILITY_MAJOR: u32 = 75;
const CAPABILITY_MINOR: u32 = 76;

static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
static CALLS: AtomicU64 = AtomicU64::new(0);

fn status(result: Result) -> u32 {
    result.err().unwrap_or(0)
}

fn call(work: impl FnOnce(&mut Driver) -> Result) -> u32 {
    CALLS.fetch_add(1, Relaxed);
    if IS_CHILD.load(Relaxed) {
        return NOT_INITIALIZED;
    }
    status(DRIVER.lock().expect("a panic aborts").as_mut().ok_or(NOT_INITIALIZED).and_then(work))
}

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(INVALID_VALUE).map(|out| _ = out.write(value))
}

/// # Safety
/// The text must be null, or end in a 0 and outlive its use.
unsafe fn text<'a>(start: *const c_char) -> Result<&'a str> {
    if start.is_null() {
        return Err(INVALID_VALUE);
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(start) }.to_str().or(Err(INVALID_VALUE))
}

/// No part of CUDA: how many calls there have been.
#[unsafe(no_mangle)]
extern "C" fn fakeCallCount() -> u64 {
    CALLS.load(Relaxed)
}

extern "C" fn before_a_fork() {
    if !IS_CHILD.load(Relaxed) {
        DRIVER.lock().expect("a panic aborts").iter().for_each(Driver::before_a_fork);
    }
}

extern "C" fn in_the_child() {
    IS_CHILD.store(true, Relaxed);
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> u32 {
    if IS_CHILD.load(Relaxed) {
        return NOT_INITIALIZED;
    }
    match &mut *DRIVER.lock().expect("a panic aborts") {
        _ if flags != 0 => INVALID_VALUE,
        Some(_) => 0,
        slot => status(Driver::start().map(|driver| {
            pthread_atfork(before_a_fork, None, in_the_child);
            *slot = Some(driver)
        })),
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<i32>) -> u32 {
    status(put(version, 12080))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, words: Out<*const c_char>) -> u32 {
    let known = words_for(code);
    status(put(words, known.map_or(std::ptr::null(), CStr::as_ptr)).and(known.map(drop).ok_or(INVALID_VALUE)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> u32 {
    call(|driver| put(count, driver.devices.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, number: i32) -> u32 {
    call(|driver| driver.device(number).and_then(|_| put(device, number)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) -> u32 {
    call(|driver| {
        driver.device(device)?;
        if name.is_null() || room < 1 {
            return Err(INVALID_VALUE);
        }
        let bytes: Vec<u8> = "Fake CUDA device".bytes().take(room as usize - 1).chain([0]).collect();
        // SAFETY: the caller has room for this many.
        unsafe { name.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, device: i32) -> u32 {
    call(|driver| driver.device(device).and_then(|_| put(uuid, (0xfa4e << 112 | device as u128).to_be_bytes())))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) -> u32 {
    call(|driver| {
        driver.device(device)?;
        match attribute {
            MULTIPROCESSOR_COUNT => put(value, 2),
            CAPABILITY_MAJOR => put(value, 9),
            CAPABILITY_MINOR => put(value, 0),
            _ => forbid(&format!("attribute {attribute} is not imitated")),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) -> u32 {
    call(|driver| driver.device(device).and_then(|_| put(bytes, SETTINGS.memory)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) -> u32 {
    call(|driver| put(context, driver.retain_context(device)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> u32 {
    call(|driver| driver.release_context(device))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> u32 {
    call(|driver| driver.push_context(context))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<usize>) -> u32 {
    // The caller need not ask which it was.
    call(|driver| driver.pop_context().map(|popped| _ = put(context, popped)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<usize>, image: *const c_char) -> u32 {
    // SAFETY: PTX is passed as a C string.
    call(|driver| put(module, driver.load_module(unsafe { text(image) }?)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: usize) -> u32 {
    call(|driver| driver.unload_module(module))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<usize>, module: usize, name: *const c_char) -> u32 {
    // SAFETY: the name is passed as a C string.
    call(|driver| put(function, driver.find_function(module, unsafe { text(name) }?)?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: usize,
    groups: u32,
    groups_y: u32,
    groups_z: u32,
    threads: u32,
    threads_y: u32,
    threads_z: u32,
    shared_bytes: u32,
    stream: usize,
    arguments: *const *const u8,
    extra: usize,
) -> u32 {
    if [groups_y, groups_z, threads_y, threads_z] != [1; 4] || shared_bytes != 0 || extra != 0 {
        forbid("only one-dimensional launches are imitated, with no dynamic shared memory or packed arguments");
    }
    let argument = |index, into: &mut [u8]| {
        // SAFETY: the caller passes a pointer to each of the kernel's parameters.
        let copy = || unsafe { into.as_mut_ptr().copy_from_nonoverlapping(*arguments.add(index), into.len()) };
        (!arguments.is_null()).then(copy).ok_or(INVALID_VALUE)
    };
    call(|driver| driver.launch(function, [groups, threads], stream, argument))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) -> u32 {
    call(|driver| put(address, driver.outside_captures()?.memory.allocate(bytes, SETTINGS.memory)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> u32 {
    call(|driver| driver.outside_captures()?.free(address))
}

fn host_range(start: *const u8, bytes: usize) -> std::ops::Range<usize> {
    start.expose_provenance()..start.addr().saturating_add(bytes)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemHostRegister_v2(start: *mut u8, bytes: usize, _flags: u32) -> u32 {
    call(|driver| driver.register(host_range(start, bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(start: *mut u8) -> u32 {
    call(|driver| driver.unregister(start.addr()))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: usize) -> u32 {
    call(|driver| driver.copy(stream, host_range(from, bytes), to, true))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: usize) -> u32 {
    call(|driver| driver.copy(stream, host_range(to, bytes), from, false))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<usize>, _flags: u32) -> u32 {
    call(|driver| put(stream, driver.create_stream()?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: usize) -> u32 {
    call(|driver| driver.destroy_stream(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> u32 {
    call(|driver| {
        log(format_args!("wait"));
        driver.wait(stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<usize>) -> u32 {
    call(|driver| put(context, driver.current_number().map_or(0, |number| number + 1)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<i32>) -> u32 {
    call(|driver| put(device, driver.current_number()? as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(address: Out<u64>, start: *mut u8, _flags: u32) -> u32 {
    call(|driver| put(address, driver.map(start.addr())?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(device: u64, value: u8, bytes: usize, stream: usize) -> u32 {
    call(|driver| driver.enqueue(stream, Command::Fill { device, value, bytes }))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<usize>, _flags: u32) -> u32 {
    call(|driver| put(event, driver.create_event()?))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> u32 {
    call(|driver| driver.destroy_event(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, stream: usize) -> u32 {
    call(|driver| driver.record_event(event, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> u32 {
    log(format_args!("wait"));
    call(|driver| driver.wait_for_event(event))
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> u32 {
    call(|_| mode.map(|mode| *mode = THREAD_MODE.replace(*mode)).ok_or(INVALID_VALUE))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: usize, mode: u32) -> u32 {
    call(|driver| driver.with_stream(stream)?.captures.begin(stream, mode))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: usize, graph: Out<usize>) -> u32 {
    call(|driver| driver.with_stream(stream)?.captures.end(stream).and(put(graph, 0)))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: usize, status: Out<u32>) -> u32 {
    call(|driver| put(status, driver.with_stream(stream)?.captures.has(stream).into()))
}
