//! The threads that kernels borrow.

/// A set of threads. Kernels split their work themselves, so a host program can lend a pool that it already has.
pub trait Workers: Sync {
    /// How many threads [`run`](Self::run) may use.
    fn threads(&self) -> usize;

    /// Calls `job` once on each of up to [`threads`](Self::threads) threads, and returns when all are done.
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
    fn threads(&self) -> usize {
        1
    }

    fn run(&self, job: &(dyn Fn() + Sync)) {
        job();
    }

    fn worthwhile_bytes(&self) -> usize {
        usize::MAX
    }
}

/// The calling thread and some helpers of its own.
#[derive(Debug)]
pub struct Pool {
    helpers: Option<rayon::ThreadPool>,
}

impl Pool {
    /// A pool of `threads` threads, the caller among them. It is serial if the system refuses to start any.
    pub fn new(threads: usize) -> Pool {
        let build = || {
            let builder = rayon::ThreadPoolBuilder::new().thread_name(|index| format!("gradtape-{index}"));
            builder.num_threads(threads - 1).build().ok()
        };
        Pool { helpers: (threads > 1).then(build).flatten() }
    }
}

impl Workers for Pool {
    fn threads(&self) -> usize {
        1 + self.helpers.as_ref().map_or(0, rayon::ThreadPool::current_num_threads)
    }

    fn run(&self, job: &(dyn Fn() + Sync)) {
        let Some(helpers) = &self.helpers else { return job() };
        helpers.in_place_scope(|scope| {
            scope.spawn_broadcast(|_, _| job());
            job();
        });
    }
}
