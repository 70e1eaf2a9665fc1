//! SIGUSR1 as a request to keep a step, in a program that has no use of its own for that signal.
//!
//! The handler is set below any language's runtime, so Python still shows the signal as free, and a trainer that wants
//! it for preemption takes it over.

use crate::lock::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

static ARRIVED: AtomicU64 = AtomicU64::new(0);
static LISTENERS: Mutex<usize> = Mutex::new(0);

#[cfg(unix)]
fn listen(is_on: bool) {
    extern "C" fn count(_: libc::c_int) {
        ARRIVED.fetch_add(1, Ordering::Relaxed);
    }
    let ours = count as extern "C" fn(libc::c_int) as libc::sighandler_t;
    let (from, to) = if is_on { (libc::SIG_DFL, ours) } else { (ours, libc::SIG_DFL) };
    // SAFETY: zeros are a valid `sigaction`, both pointers outlive the calls, and the handler only adds to an atomic.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        if libc::sigaction(libc::SIGUSR1, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == from {
            (action.sa_sigaction, action.sa_flags) = (to, libc::SA_RESTART);
            libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
        }
    }
}

/// Windows has no such signal. The trace's `keep` file does the same on every system.
#[cfg(not(unix))]
fn listen(_: bool) {}

pub(super) struct Signal {
    seen: u64,
}

impl Signal {
    pub fn listen() -> Signal {
        let mut listeners = LISTENERS.lock();
        *listeners += 1;
        listen(true);
        Signal { seen: ARRIVED.load(Ordering::Relaxed) }
    }

    /// Whether it has come since this was last asked.
    pub fn take(&mut self) -> bool {
        let arrived = ARRIVED.load(Ordering::Relaxed);
        std::mem::replace(&mut self.seen, arrived) != arrived
    }
}

impl Drop for Signal {
    fn drop(&mut self) {
        let mut listeners = LISTENERS.lock();
        *listeners -= 1;
        if *listeners == 0 {
            listen(false);
        }
    }
}
