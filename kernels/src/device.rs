//! The primitives that a device offers. `docs/internals/kernels.md` defines their results to the bit.

use crate::{Later, Layout, Program, Stats};

/// Changes whenever any primitive gives other bits than before.
pub const KERNELS_VERSION: u32 = 1;

/// A piece of a device's memory, as its driver gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Segment(pub u64);

/// A place in a device's memory. As the start of a tensor's storage, it is a multiple of 64 bytes into its segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The segment that holds it.
    pub segment: Segment,
    /// In bytes.
    pub offset: u64,
}

/// A tensor that a kernel reads or writes. A stride of 0 broadcasts an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Where the storage begins.
    pub address: Address,
    /// Where the elements lie from there.
    pub layout: Layout,
}

/// How many values become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fold {
    /// Of no values it is 0.
    Sum,
    /// Of no values it is 1.
    Product,
    /// A NaN wins, and -0 is below +0. Of no values it is the greatest of the class.
    Min,
    /// Likewise. Of no values it is the least of the class.
    Max,
    /// The row-major position of the first NaN, or else of the first least value, with -0 equal to +0.
    ArgMin,
    /// Likewise for the greatest.
    ArgMax,
}

/// What a scatter does to the element that it reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    /// The last one stays.
    Replace,
    /// Each addition rounds to the dtype. For `bool` it is "or".
    Add,
}

/// Why a device did not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceError {
    /// The driver has no segment of that size to give.
    #[error("the system refused {0} bytes")]
    OutOfMemory(u64),
    /// The first such index in row-major order. Nothing was written.
    #[error("index {index} is out of bounds for size {size}")]
    IndexOutOfBounds {
        /// The value that was found.
        index: i64,
        /// The size of the dimension that it was meant for.
        size: u64,
    },
    /// The call breaks a rule of [`Device`]. Nothing was written.
    #[error("{0}")]
    Invalid(String),
    /// The driver reported an error. Work is queued, so an earlier call may be its cause.
    #[error("{0}")]
    Fault(Box<Fault>),
}

/// An error from a device's driver.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{library} error {code}: {message}")]
pub struct Fault {
    /// Whose code it is: `CUDA` or `OpenCL`.
    pub library: &'static str,
    /// As the driver gave it.
    pub code: i64,
    /// The driver's words for it.
    pub message: String,
    /// Every later call fails too, and the device's memory is lost.
    pub sticky: bool,
    /// A wait reported it, so it is not the refusal of the call that was being made.
    pub is_late: bool,
}

/// What a device sends back with no wait. Each request takes its turn behind the kernels so far.
///
/// A [`wait`](Device::wait) settles them all. After a fault, the first that is lost was queued behind its cause.
pub trait Outbox {
    /// Statistics and digest, and if the tensor is not finite an inspection of it and of `inputs`. Their own non-finite
    /// values are counted if it has a kind that is `suspect`.
    fn measure_later(
        &mut self,
        tensor: &Operand,
        inputs: &[Operand],
        suspect: [bool; 3],
    ) -> Result<Later<crate::Measurement>, DeviceError>;

    /// A copy of `bytes` bytes.
    fn read_later(&mut self, from: Address, bytes: u64) -> Result<Later<Vec<u8>>, DeviceError>;

    /// Settles those that have arrived. This asks nothing of the driver.
    fn collect(&mut self);
}

/// Memory, and the kernels that all ops are built from. Every device gives the same bits, those of NaNs aside.
///
/// Operands must lie inside their segments. An output must not reach any element twice. Its span may overlap another
/// operand's only where a method says so.
pub trait Device: Send {
    /// As the user names it: `cpu`.
    fn name(&self) -> String;

    /// What a maintainer would ask about it, such as its model.
    fn facts(&self) -> Vec<(&'static str, String)>;

    /// The size of its memory, unless that is main memory.
    fn memory_bytes(&self) -> Option<u64> {
        None
    }

    /// Returns when all queued work is done.
    fn wait(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// `None` if it queues no work, so that [`measure`](Device::measure) costs no waiting.
    fn outbox(&mut self) -> Option<&mut dyn Outbox> {
        None
    }

    /// Its contents are arbitrary.
    fn allocate(&mut self, bytes: u64) -> Result<Segment, DeviceError>;

    /// Gives a segment back to the driver.
    fn release(&mut self, segment: Segment);

    /// Copies from main memory.
    fn write(&mut self, to: Address, bytes: &[u8]) -> Result<(), DeviceError>;

    /// Appends a copy of `bytes` bytes to `into`.
    fn read(&mut self, from: Address, bytes: u64, into: &mut Vec<u8>) -> Result<(), DeviceError>;

    /// The bytes themselves, if the device's memory is main memory.
    fn peek(&self, from: Address, bytes: u64) -> Option<&[u8]>;

    /// Statistics and digest, for any dtype.
    fn measure(&mut self, tensor: &Operand) -> Result<Stats, DeviceError>;

    /// Runs a program for each element, and stores each result in its output, cast to that dtype.
    ///
    /// All operands have one shape. An output may be the very same view as an input.
    fn map(&mut self, program: &Program, inputs: &[Operand], outputs: &[Operand]) -> Result<(), DeviceError>;

    /// Runs a program for each element of `shape`, and folds each result over the trailing dimensions.
    ///
    /// Inputs have that shape, and outputs have its leading dimensions. A result folds in its own class, or in `I64`
    /// if it is `Bool`, and is then cast. The order depends only on the number of values.
    fn reduce(
        &mut self,
        program: &Program,
        shape: &[u64],
        inputs: &[Operand],
        outputs: &[(Fold, Operand)],
    ) -> Result<(), DeviceError>;

    /// The running `Sum`, `Product`, `Min` or `Max` along the last dimension, from first to last, in the class of the
    /// dtype that both have.
    fn scan(&mut self, fold: Fold, input: &Operand, output: &Operand) -> Result<(), DeviceError>;

    /// `[batch, m, k]` times `[batch, k, n]` of one float dtype, plus `addend`, into `[batch, m, n]`.
    ///
    /// Each output is a chain of fused multiply-adds in the order of k, begun anew from +0 every 1024 terms. The
    /// pieces are added in order, and the addend last. The output has the operands' dtype, or `f32` if theirs is
    /// narrower. The addend has the output's shape and dtype.
    fn matmul(
        &mut self,
        left: &Operand,
        right: &Operand,
        addend: Option<&Operand>,
        output: &Operand,
    ) -> Result<(), DeviceError>;

    /// `output[.., j] = source[.., index[.., j]]`. The index is `i64`, and the leading dimensions of all three agree.
    fn gather(&mut self, source: &Operand, index: &Operand, output: &Operand) -> Result<(), DeviceError>;

    /// Combines `source[.., j]` into `output[.., index[.., j]]`, in the order of j. Shapes are as for a gather, with
    /// source and output exchanged.
    fn scatter(
        &mut self,
        combine: Combine,
        source: &Operand,
        index: &Operand,
        output: &Operand,
    ) -> Result<(), DeviceError>;

    /// The `i64` positions that sort the last dimension. It is stable, NaN is the greatest, and -0 equals +0.
    fn sort(&mut self, descending: bool, input: &Operand, positions: &Operand) -> Result<(), DeviceError>;
}
