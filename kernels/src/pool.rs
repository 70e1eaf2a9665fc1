//! Threads that join a job if they get to it in time.
//!
//! Rayon can't serve here. A caller from outside its pool sleeps until the pool has done the job, and so pays two
//! wake-ups, which is more than most kernels take. Here the caller works too, and never waits for a helper to start.

use std::any::Any;
use std::hint::spin_loop;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::Workers;

/// Takes the number of its thread. The caller's is 0.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// The state's low bits count the helpers that are in the job.
const INSIDE: u64 = OPEN - 1;
/// Helpers may still join.
const OPEN: u64 = 1 << 20;
/// The high bits number the jobs, so that no helper joins one twice.
const ROUND: u64 = OPEN << 1;

/// How long the caller watches for the last helper before it sleeps.
const CALLER_PATIENCE: Duration = Duration::from_micros(500);

/// The calling thread and some helpers of its own.
#[derive(Debug)]
pub struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<Thread>,
    /// Set while a caller has the helpers. Other callers work alone.
    taken: AtomicBool,
}

#[derive(Debug, Default)]
struct Shared {
    state: AtomicU64,
    /// Points to a `Round` on the caller's stack, which lives while the job is open or has a helper inside.
    round: AtomicPtr<()>,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closing: AtomicBool,
}

struct Round<'a> {
    job: Job<'a>,
    caller: Thread,
}

impl Pool {
    /// A pool of `threads` threads, the caller among them. It has fewer if the system refuses to start them.
    pub fn new(threads: usize) -> Pool {
        Pool::with_patience(threads, Duration::ZERO)
    }

    /// A pool whose helpers watch for the next job for a while before they sleep.
    pub(crate) fn with_patience(threads: usize, patience: Duration) -> Pool {
        let shared = Arc::new(Shared::default());
        let spawn = |number| {
            let shared = Arc::clone(&shared);
            let builder = thread::Builder::new().name(format!("gradtape-{number}"));
            Some(builder.spawn(move || shared.help(number, patience)).ok()?.thread().clone())
        };
        let helpers = (1..threads.min(INSIDE as usize)).map_while(spawn).collect();
        Pool { shared, helpers, taken: AtomicBool::new(false) }
    }

    /// How many it has, the caller among them.
    pub fn threads(&self) -> usize {
        1 + self.helpers.len()
    }

    /// Runs `job` here, and on the first `threads - 1` helpers and any others that are awake, if they come in time.
    pub(crate) fn run_numbered(&self, threads: usize, job: Job) {
        if self.helpers.is_empty() || self.taken.swap(true, Ordering::Acquire) {
            return job(0);
        }
        let shared = &*self.shared;
        let round = Round { job, caller: thread::current() };
        shared.round.store((&raw const round).cast_mut().cast(), Ordering::Relaxed);
        shared.state.fetch_add(ROUND | OPEN, Ordering::Release);
        self.helpers.iter().take(threads.saturating_sub(1)).for_each(Thread::unpark);

        let outcome = panic::catch_unwind(AssertUnwindSafe(|| job(0)));
        shared.state.fetch_and(!OPEN, Ordering::Relaxed);
        wait_until(CALLER_PATIENCE, || shared.state.load(Ordering::Acquire) & INSIDE == 0);
        let helper_panic = shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.taken.store(false, Ordering::Release);
        if let Some(payload) = outcome.err().or(helper_panic) {
            panic::resume_unwind(payload);
        }
    }
}

impl Shared {
    fn help(&self, number: usize, patience: Duration) {
        let mut seen = 0;
        loop {
            let closing = || self.closing.load(Ordering::Relaxed);
            wait_until(patience, || self.state.load(Ordering::Relaxed) / ROUND != seen || closing());
            if closing() {
                return;
            }
            let enter = |state| (state & OPEN != 0).then_some(state + 1);
            let entry = self.state.fetch_update(Ordering::Acquire, Ordering::Relaxed, enter);
            seen = entry.unwrap_or_else(|state| state) / ROUND;
            if entry.is_err() {
                continue;
            }
            // SAFETY: this helper is counted as inside, so the caller keeps the round alive.
            let round = unsafe { &*self.round.load(Ordering::Relaxed).cast::<Round>() };
            if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| (round.job)(number))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
            }
            let caller = round.caller.clone();
            if self.state.fetch_sub(1, Ordering::Release) & (OPEN | INSIDE) == 1 {
                caller.unpark();
            }
        }
    }
}

/// Whoever makes `done` true must unpark this thread.
fn wait_until(patience: Duration, done: impl Fn() -> bool) {
    let mut start = None;
    while !done() {
        if start.get_or_insert_with(Instant::now).elapsed() >= patience {
            thread::park();
            continue;
        }
        for _ in 0..256 {
            if done() {
                return;
            }
            spin_loop();
        }
        // The thread that this one waits for may need its core.
        thread::yield_now();
    }
}

impl Workers for Pool {
    fn run(&self, job: &(dyn Fn() + Sync)) {
        self.run_numbered(self.threads(), &|_| job());
    }
}

impl Drop for Pool {
    /// Does not join the helpers, since a forked process has none.
    fn drop(&mut self) {
        self.shared.closing.store(true, Ordering::Relaxed);
        self.helpers.iter().for_each(Thread::unpark);
    }
}
