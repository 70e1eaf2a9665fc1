//! The threads that kernels borrow.

/// A set of threads. Kernels split their work themselves, so a host program can lend a pool that it already has.
pub trait Workers: Sync {
    /// Calls `job` once on each of some threads, and returns when all are done.
    ///
    /// The caller may be one of them. The job takes its work from a shared counter, so one call is enough to finish.
    fn run(&self, job: &(dyn Fn() + Sync));

    /// The size of tensor from which threads repay waking them. Smaller ones stay on the calling thread.
    ///
    /// A narrow value counts as four bytes, since it costs as much. The default suits threads that sleep between
    /// jobs. Tensors of up to 16,384 values never use threads.
    fn worthwhile_bytes(&self) -> usize {
        2 << 20
    }
}

/// Only the calling thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Serial;

impl Workers for Serial {
    fn run(&self, job: &(dyn Fn() + Sync)) {
        job();
    }

    fn worthwhile_bytes(&self) -> usize {
        usize::MAX
    }
}
