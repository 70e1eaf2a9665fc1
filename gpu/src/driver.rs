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
    SmallProduct,
    LargeProduct,
    DoubleProduct,
}

impl Kernel {
    /// Their names in the source, in their order here. The last exists only with `f64`.
    pub const NAMES: [&str; 9] =
        ["map", "reduce", "scan", "gather", "scatter", "merge", "small_product", "large_product", "double_product"];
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

/// A batch of tensors to measure, as `batch.h` has it.
pub struct Measuring<'a> {
    /// The driver fills in where reports and parts go.
    pub words: &'a mut [u64; MOST_BATCH_WORDS],
    pub length: usize,
    pub groups: u32,
    /// Those of the last item's tensor and inputs. A driver that needs them takes one item at a time.
    pub buffers: &'a [Buffer],
    /// The pinned slot of the first report.
    pub reports: *mut u8,
}

/// The places in a batch's first words.
pub enum Head {
    Items,
    FirstTicket,
    ReportsAt,
    PartsAt,
    Merges,
    Words,
}

/// CUDA's limit on a kernel's arguments, less the one that follows the batch.
pub const MOST_BATCH_WORDS: usize = 511;
pub const MOST_MEASURING_GROUPS: u64 = 2304;
/// For what each group leaves to the one that merges. They must begin as zeros.
pub const PARTS_BYTES: u64 = MOST_MEASURING_GROUPS * 128;

/// How a device's memory is looked at.
pub trait Reader: Send {
    /// Prepares main memory for copies that the host does not wait for. Returns its address on the device, if buffers
    /// are addresses and kernels can write there.
    ///
    /// # Safety
    /// The memory must outlive the driver.
    unsafe fn pin(&mut self, start: *mut u8, bytes: usize) -> Result<Option<u64>>;

    /// Queues a copy from the device.
    ///
    /// # Safety
    /// The target must be pinned, and have no reference to it until the next wait. The source must lie in its buffer.
    unsafe fn download(&mut self, from: Buffer, offset: u64, to: *mut u8, bytes: usize) -> Result;

    /// # Safety
    /// All that the batch reaches must be the device's or pinned, and so must the slots of its reports.
    unsafe fn measure(&mut self, batch: Measuring) -> Result;

    fn wait(&mut self) -> Result;
}

/// How it is computed with.
pub trait Driver: Reader {
    fn allocate(&mut self, bytes: u64) -> Result<Buffer>;

    /// The queue may still be using it.
    fn release(&mut self, buffer: Buffer);

    /// Queues a copy to the device.
    ///
    /// # Safety
    /// The source must be pinned, and stay unchanged until the next wait. The target must lie in its buffer.
    unsafe fn upload(&mut self, from: *const u8, to: Buffer, offset: u64, bytes: usize) -> Result;

    /// Queues a kernel. The first argument holds its job.
    ///
    /// # Safety
    /// All that the job reaches must lie in the buffers.
    unsafe fn launch(&mut self, kernel: Kernel, groups: u32, arguments: &[Buffer; 1 + MOST_BUFFERS]) -> Result;
}
