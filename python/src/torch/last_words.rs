//! Running Python after a generated kernel has aborted.
//!
//! A check that fails on one of OpenMP's threads aborts the process. The thread that called the kernel has Python's lock
//! and will never return, so it is made to lend that.

use pyo3::prelude::*;

#[cfg(unix)]
static CALLER: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);

/// This thread is about to call compiled code.
pub(super) fn note_caller() {
    // SAFETY: the call has no preconditions.
    #[cfg(unix)]
    CALLER.store(unsafe { libc::pthread_self() } as usize, std::sync::atomic::Ordering::SeqCst);
}

/// Call only while the process is dying and that thread is still in the compiled code.
#[cfg(unix)]
pub(super) fn say(words: impl FnOnce(Python<'_>)) {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::time::{Duration, Instant};
    static SAID: AtomicBool = AtomicBool::new(false);

    extern "C" fn lend(_: libc::c_int) {
        let began = Instant::now();
        Python::try_attach(|py| {
            py.detach(|| {
                while !SAID.load(SeqCst) && began.elapsed() < crate::termination::PATIENCE {
                    std::thread::sleep(Duration::from_millis(5));
                }
                // Taking the lock back could wait for ever.
                // SAFETY: the call has no preconditions.
                unsafe { libc::signal(libc::SIGABRT, libc::SIG_DFL) };
                std::process::abort()
            })
        });
    }

    // SAFETY: the thread is alive, since its call has not ended. It is in a kernel and not in the interpreter, so the
    // handler may give up the lock. The program has no more use for the signal.
    unsafe {
        libc::signal(libc::SIGUSR2, lend as extern "C" fn(libc::c_int) as libc::sighandler_t);
        libc::pthread_kill(CALLER.load(SeqCst) as libc::pthread_t, libc::SIGUSR2);
    }
    Python::try_attach(words);
    SAID.store(true, SeqCst);
}

#[cfg(not(unix))]
pub(super) fn say(_: impl FnOnce(Python<'_>)) {}
