//! What the host needs of CUDA or OpenCL: one queue that does its work in order.

use gradtape_kernels::DeviceError;

pub type Result<T = (), E = DeviceError> = std::result::Result<T, E>;
pub type Facts = Vec<(&'static str, String)>;

/// Threads in a group.
pub const GROUP: u64 = 256;
/// How many buffers every kernel takes, after its job.
pub const MOST_BUFFERS: usize = 16;

/// Device memory: an address in CUDA, and a handle in OpenCL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    Map,
    Reduce,
    Scan,
    Gather,
    Scatter,
    Merge,
    Measure,
    SmallProduct,
    LargeProduct,
    DoubleProduct,
}

impl Kernel {
    /// Their names in the source, in their order here. The last exists only with `f64`.
    pub const NAMES: [&str; 10] = [
        "map",
        "reduce",
        "scan",
        "gather",
        "scatter",
        "merge",
        "measure",
        "small_product",
        "large_product",
        "double_product",
    ];
}

/// A device, as its driver describes it.
#[derive(Clone, Debug)]
pub struct Description {
    /// As in `cuda:0`.
    pub name: String,
    /// Its maker's name for it.
    pub model: String,
    /// The driver and its version.
    pub driver: String,
    /// The size of its memory.
    pub memory_bytes: u64,
    /// Whether it computes with `f64`.
    pub has_f64: bool,
    /// How many groups it can run at once, roughly.
    pub units: u64,
    /// Whatever else a maintainer would ask.
    pub facts: Facts,
}

pub trait Driver: Send {
    fn allocate(&mut self, bytes: u64) -> Result<Buffer>;

    /// The queue may still be using it.
    fn release(&mut self, buffer: Buffer);

    /// Prepares main memory for copies that the host does not wait for.
    ///
    /// # Safety
    /// The memory must outlive the driver.
    unsafe fn pin(&mut self, start: *mut u8, bytes: usize) -> Result;

    /// Queues a copy to the device.
    ///
    /// # Safety
    /// The source must be pinned, and stay unchanged until the next wait. The target must lie in its buffer.
    unsafe fn upload(&mut self, from: *const u8, to: Buffer, offset: u64, bytes: usize) -> Result;

    /// Queues a copy from the device.
    ///
    /// # Safety
    /// The target must be pinned, and have no reference to it until the next wait. The source must lie in its buffer.
    unsafe fn download(&mut self, from: Buffer, offset: u64, to: *mut u8, bytes: usize) -> Result;

    /// Queues a kernel. The first argument holds its job.
    ///
    /// # Safety
    /// All that the job reaches must lie in the buffers.
    unsafe fn launch(&mut self, kernel: Kernel, groups: u32, arguments: &[Buffer; 1 + MOST_BUFFERS]) -> Result;

    fn wait(&mut self) -> Result;
}
