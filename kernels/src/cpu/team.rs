//! The device's threads, each with its scratch memory, and how they share tasks.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::memory::{HUGE_PAGE_BYTES, Pages};
use crate::float_mode::with_ieee_mode;
use crate::{DeviceError, Pool, Simd, Workers};

/// Longer than most gaps between the kernels of a training step.
const PATIENCE: Duration = Duration::from_micros(300);
/// A thread repays its start and its cache misses from about this much work.
const CYCLES_PER_THREAD: usize = 8000;
/// Enough tasks to even out the threads, and few enough that each is a long run of memory.
pub const TASKS_PER_THREAD: usize = 8;

pub struct Team {
    /// A level that the processor has.
    simd: Simd,
    pool: Pool,
    members: Vec<Member>,
}

/// On cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Member {
    /// The next task of this thread's share.
    next: AtomicUsize,
    scratch: Option<Pages>,
}

/// The tasks that one thread gets: its own share, which its cache may remember, and then what others have left.
struct Tasks<'a> {
    members: &'a [Member],
    count: usize,
    share: usize,
    shares_left: usize,
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.shares_left > 0 {
            let task = self.members[self.share].next.fetch_add(1, Ordering::Relaxed);
            if task < share_start(self.count, self.members.len(), self.share + 1) {
                return Some(task);
            }
            self.shares_left -= 1;
            self.share = if self.share + 1 == self.members.len() { 0 } else { self.share + 1 };
        }
        None
    }
}

/// Where part `number` begins if `count` things are cut into `parts` that differ by one at most.
#[inline]
pub fn share_start(count: usize, parts: usize, number: usize) -> usize {
    count / parts * number + number.min(count % parts)
}

/// One thread's part in a kernel. It gets that thread's scratch memory, aligned to a page, and runs of units to do.
pub type Work<'a> = &'a (dyn Fn(*mut u8, &mut dyn Iterator<Item = Range<usize>>) + Sync);

impl Team {
    pub fn new(threads: usize, simd: Simd) -> Team {
        let pool = Pool::with_patience(threads, PATIENCE);
        let members = (0..pool.threads()).map(|_| Member::default()).collect();
        Team { simd: simd.min(Simd::best()), pool, members }
    }

    pub fn simd(&self) -> Simd {
        self.simd
    }

    pub fn threads(&self) -> usize {
        self.members.len()
    }

    /// How many threads are worth using for work that takes one about this long.
    pub fn threads_for(&self, cycles: usize) -> usize {
        (cycles / CYCLES_PER_THREAD).clamp(1, self.members.len())
    }

    /// Has each of the units `0..units` done once, on up to `threads` threads in IEEE mode.
    pub fn share(&mut self, threads: usize, units: usize, scratch_bytes: usize, work: Work) -> Result<(), DeviceError> {
        let threads = threads.min(units).clamp(1, self.members.len());
        for member in &mut self.members[..threads] {
            if member.scratch.as_ref().map_or(0, Pages::len) < scratch_bytes {
                member.scratch = Some(Pages::new(scratch_bytes.max(HUGE_PAGE_BYTES) as u64)?);
            }
        }
        let members = &self.members[..threads];
        let scratch = |number: usize| members[number].scratch.as_ref().map_or(std::ptr::null_mut(), Pages::start);
        if threads == 1 {
            with_ieee_mode(|| work(scratch(0), &mut std::iter::once(0..units)));
            return Ok(());
        }
        let count = units.min(threads * TASKS_PER_THREAD);
        let run = |task| share_start(units, count, task)..share_start(units, count, task + 1);
        for (number, member) in members.iter().enumerate() {
            member.next.store(share_start(count, threads, number), Ordering::Relaxed);
        }
        self.pool.run_numbered(threads, &|number| {
            if number < threads {
                let tasks = Tasks { members, count, share: number, shares_left: threads };
                with_ieee_mode(|| work(scratch(number), &mut tasks.map(run)));
            }
        });
        Ok(())
    }
}

impl Workers for Team {
    fn run(&self, job: &(dyn Fn() + Sync)) {
        self.pool.run(job);
    }

    fn worthwhile_bytes(&self) -> usize {
        128 << 10
    }
}
