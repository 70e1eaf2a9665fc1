//! OpenCL 1.2, which compiles the source when a device is opened.

use crate::batch::OPENCL_BATCH;
use crate::driver::{
    Buffer, Description, Driver, GROUP, Head, Kernel, MOST_BUFFERS, Measuring, PARTS_BYTES, Reader, Result,
};
use crate::report::REPORT_BYTES;
use crate::source::opencl_source;
use gradtape_kernels::{DeviceError, Fault};
use opencl3::command_queue::{CommandQueue, enqueue_nd_range_kernel, enqueue_read_buffer, enqueue_write_buffer};
use opencl3::context::Context;
use opencl3::device::{self, CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_GPU, Device};
use opencl3::error_codes::{self as codes, ClError};
use opencl3::event::Event;
use opencl3::memory::{self, CL_MEM_READ_WRITE};
use opencl3::program::Program;
use opencl3::types::{CL_NON_BLOCKING, cl_mem};
use std::ptr::{null, null_mut};
use std::sync::Mutex;

const OPTIONS: &str = "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt -w";

fn fault(code: i32) -> DeviceError {
    let message = codes::error_text(code).to_owned();
    DeviceError::Fault(Box::new(Fault { library: "OpenCL", code: code.into(), message, sticky: false, is_late: false }))
}

fn failed(error: ClError) -> DeviceError {
    fault(error.0)
}

/// All devices of all platforms, the GPUs first.
fn devices() -> Result<Vec<(String, Device)>, String> {
    // A driver that is still starting for one thread may show another no devices.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let platforms = opencl3::platform::get_platforms().map_err(|error| match error.0 {
        -1001 => "no OpenCL driver is installed".to_owned(),
        codes::DLOPEN_RUNTIME_LOAD_FAILED => "the OpenCL library is not installed".to_owned(),
        code => fault(code).to_string(),
    })?;
    let mut all = Vec::new();
    for platform in platforms {
        let ids = platform.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default();
        all.extend(ids.into_iter().map(|id| (platform.name().unwrap_or_default(), Device::new(id))));
    }
    all.sort_by_key(|(_, device)| device.dev_type().unwrap_or(0) & CL_DEVICE_TYPE_GPU == 0);
    Ok(all)
}

pub fn describe_all() -> Result<Vec<Description>, String> {
    let describe = |(number, (platform, device)): (usize, &(String, Device))| Description {
        name: format!("opencl:{number}"),
        model: device.name().unwrap_or_default().trim().to_owned(),
        driver: format!("{platform} {}", device.driver_version().unwrap_or_default()),
        memory_bytes: device.global_mem_size().unwrap_or(0),
        has_f64: device.double_fp_config().unwrap_or(0) != 0
            && std::env::var_os("GRADTAPE_OPENCL_WITHOUT_F64").is_none(),
        units: device.max_compute_units().unwrap_or(1).into(),
        facts: vec![("version", device.version().unwrap_or_default())],
    };
    Ok(devices()?.iter().enumerate().map(describe).collect())
}

/// What the device admits that it lacks. Claims prove nothing, so this only explains a failed self-test.
pub fn admitted_gaps(number: usize) -> Vec<&'static str> {
    let claims = devices().ok().and_then(|all| all.get(number)?.1.single_fp_config().ok()).unwrap_or(u64::MAX);
    let needs = [
        (device::CL_FP_DENORM, "subnormal numbers"),
        (device::CL_FP_FMA, "a fused multiply-add"),
        (device::CL_FP_INF_NAN, "Inf and NaN"),
        (device::CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, "correctly rounded division"),
    ];
    needs.into_iter().filter(|(flag, _)| claims & flag == 0).map(|(_, what)| what).collect()
}

pub struct OpenCl {
    kernels: Vec<opencl3::kernel::Kernel>,
    measuring: opencl3::kernel::Kernel,
    /// The report of the latest launch that measures, and then its parts.
    results: Buffer,
    queue: CommandQueue,
    context: Context,
}

pub fn open(number: usize, has_f64: bool) -> Result<OpenCl, String> {
    let (_, device) = devices()?.into_iter().nth(number).ok_or("it has gone")?;
    let refuse = |error| failed(error).to_string();
    let largest_group = device.max_work_group_size().map_err(refuse)?;
    if largest_group < GROUP as usize {
        return Err(format!("it runs groups of at most {largest_group} threads, and the kernels need {GROUP}"));
    }
    let context = Context::from_device(&device).map_err(refuse)?;
    let program = Program::create_and_build_from_source(&context, &opencl_source(has_f64), OPTIONS).map_err(|log| {
        format!("its compiler refuses the kernels: {}", log.lines().take(8).collect::<Vec<_>>().join(" "))
    })?;
    let names = &Kernel::NAMES[..Kernel::NAMES.len() - usize::from(!has_f64)];
    let kernels = names
        .iter()
        .map(|name| opencl3::kernel::Kernel::create(&program, name).map_err(refuse))
        .collect::<Result<_, _>>()?;
    let measuring = opencl3::kernel::Kernel::create(&program, OPENCL_BATCH.0).map_err(refuse)?;
    let queue = CommandQueue::create_default(&context, 0).map_err(refuse)?;
    let results = allocate(&context, REPORT_BYTES as u64 + PARTS_BYTES).map_err(|error| error.to_string())?;
    Ok(OpenCl { kernels, measuring, results, queue, context })
}

fn handle(buffer: Buffer) -> cl_mem {
    std::ptr::with_exposed_provenance_mut(buffer.0 as usize)
}

/// Releases a command's event, which nothing waits for.
fn queued(outcome: Result<opencl3::types::cl_event, i32>) -> Result {
    outcome.map(|event| drop(Event::new(event))).map_err(fault)
}

fn allocate(context: &Context, bytes: u64) -> Result<Buffer> {
    // SAFETY: the context is live, and no host memory is named.
    match unsafe { memory::create_buffer(context.get(), CL_MEM_READ_WRITE, bytes as usize, null_mut()) } {
        Ok(buffer) => Ok(Buffer(buffer.expose_provenance() as u64)),
        Err(codes::CL_INVALID_BUFFER_SIZE | codes::CL_MEM_OBJECT_ALLOCATION_FAILURE | codes::CL_OUT_OF_HOST_MEMORY) => {
            Err(DeviceError::OutOfMemory(bytes))
        }
        Err(code) => Err(fault(code)),
    }
}

impl OpenCl {
    /// # Safety
    /// The arguments before `first` must be set, the rest must be these buffers, and all that it reaches must lie in them.
    unsafe fn run(&self, kernel: &opencl3::kernel::Kernel, groups: u32, first: u32, buffers: &[Buffer]) -> Result {
        let (queue, threads) = (self.queue.get(), [groups as usize * GROUP as usize, GROUP as usize]);
        // SAFETY: the caller vouches for it.
        unsafe {
            (first..).zip(buffers).try_for_each(|(at, &buffer)| kernel.set_arg(at, &handle(buffer))).map_err(failed)?;
            queued(enqueue_nd_range_kernel(queue, kernel.get(), 1, null(), &threads[0], &threads[1], 0, null()))
        }
    }
}

impl Reader for OpenCl {
    unsafe fn pin(&mut self, _: *mut u8, _: usize) -> Result<Option<u64>> {
        Ok(None)
    }

    unsafe fn download(&mut self, from: Buffer, offset: u64, to: *mut u8, bytes: usize) -> Result {
        // SAFETY: the caller vouches for both ranges.
        queued(unsafe {
            enqueue_read_buffer(
                self.queue.get(),
                handle(from),
                CL_NON_BLOCKING,
                offset as usize,
                bytes,
                to.cast(),
                0,
                null(),
            )
        })?;
        // A driver may hold its commands back until it is told to begin.
        self.queue.flush().map_err(failed)
    }

    unsafe fn measure(&mut self, Measuring { words, groups, buffers, reports, .. }: Measuring) -> Result {
        let mut memory = [self.results; 2 + gradtape_kernels::MOST_INSPECTED_INPUTS];
        memory[..buffers.len()].copy_from_slice(buffers);
        (words[Head::ReportsAt as usize], words[Head::PartsAt as usize]) = (0, REPORT_BYTES as u64);
        // Groups cannot see each other's work, so a second launch merges it.
        for (merges, groups) in [(0, groups), (1, 1)].into_iter().take(groups.min(2) as usize) {
            words[Head::Merges as usize] = merges;
            let batch: [u64; OPENCL_BATCH.1] = std::array::from_fn(|at| words[at]);
            // SAFETY: those are the kernel's arguments, and the caller vouches for the batch.
            unsafe {
                self.measuring.set_arg(0, &batch).map_err(failed)?;
                self.run(&self.measuring, groups, 1, &memory)?;
            }
        }
        // SAFETY: the caller vouches for the slot.
        unsafe { self.download(self.results, 0, reports, REPORT_BYTES) }
    }

    fn wait(&mut self) -> Result {
        self.queue.finish().map_err(failed)
    }
}

impl Driver for OpenCl {
    fn allocate(&mut self, bytes: u64) -> Result<Buffer> {
        allocate(&self.context, bytes)
    }

    fn release(&mut self, buffer: Buffer) {
        // Some drivers do not keep a buffer for the kernels that are queued on it.
        let _ = self.wait();
        // SAFETY: each buffer is released once.
        let _ = unsafe { memory::release_mem_object(handle(buffer)) };
    }

    unsafe fn upload(&mut self, from: *const u8, to: Buffer, offset: u64, bytes: usize) -> Result {
        // SAFETY: the caller vouches for both ranges.
        queued(unsafe {
            enqueue_write_buffer(
                self.queue.get(),
                handle(to),
                CL_NON_BLOCKING,
                offset as usize,
                bytes,
                from.cast(),
                0,
                null(),
            )
        })
    }

    unsafe fn launch(&mut self, kernel: Kernel, groups: u32, arguments: &[Buffer; 1 + MOST_BUFFERS]) -> Result {
        // SAFETY: every argument of these kernels is a buffer, and the caller vouches for the job.
        unsafe { self.run(&self.kernels[kernel as usize], groups, 0, arguments) }
    }
}

impl Drop for OpenCl {
    fn drop(&mut self) {
        self.release(self.results);
    }
}
