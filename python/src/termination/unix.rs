//! The handlers of signals.

use super::{PATIENCE, tell};
use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTERM, c_int};
use signal_hook::low_level::{emulate_default_handler, signal_name};
use std::io::Read;
use std::os::fd::IntoRawFd;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};
use std::{process, thread};

/// The process whose thread listens at the pipe. A forked child has the handler and no such thread.
static LISTENER: AtomicU32 = AtomicU32::new(0);
static PIPE: AtomicI32 = AtomicI32::new(-1);
static DONE: AtomicU32 = AtomicU32::new(0);

/// Python does not know of a handler that was set from C, so the system is asked.
fn action_for(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action
    }
}

fn own_handler() -> libc::sighandler_t {
    handle as extern "C" fn(c_int) as libc::sighandler_t
}

/// Every call in here is safe in a signal handler.
extern "C" fn handle(signal: c_int) {
    // Another handler has only passed it on, and the program means to outlive it.
    if signal == SIGTERM && action_for(signal).sa_sigaction != own_handler() {
        return;
    }
    // SAFETY: the pipe is never closed, and the byte outlives the call.
    let wake = || unsafe { libc::write(PIPE.load(SeqCst), [signal as u8].as_ptr().cast(), 1) } == 1;
    if LISTENER.load(SeqCst) == process::id() && wake() {
        // The thread that SIGTERM interrupted may have the recording, and must go on until it lets go of that.
        if signal == SIGTERM {
            return;
        }
        let began = std::time::Instant::now();
        while DONE.load(SeqCst) == 0 && began.elapsed() < PATIENCE {
            thread::sleep(PATIENCE / 400);
        }
    }
    // The signal is blocked until this returns, so a core dump shows the place of the crash.
    // SAFETY: neither call has preconditions.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}

/// It leaves alone each signal that the program has a handler for, and one that the program sets later replaces this one.
pub(super) fn install() -> std::io::Result<()> {
    if LISTENER.load(SeqCst) != process::id() {
        let (mut reader, writer) = std::io::pipe()?;
        // The thread comes first, since a handler with nobody behind it would swallow the signal.
        thread::Builder::new().name("gradtape-signals".into()).spawn(move || {
            let mut signal = [0];
            if reader.read_exact(&mut signal).is_ok() {
                let signal = c_int::from(signal[0]);
                tell(signal_name(signal).unwrap_or_default());
                DONE.store(1, SeqCst);
                if signal == SIGTERM {
                    let _ = emulate_default_handler(SIGTERM);
                }
            }
        })?;
        PIPE.store(writer.into_raw_fd(), SeqCst);
        LISTENER.store(process::id(), SeqCst);
    }
    // SIGTERM does not kill a container's first process.
    let deadly = [SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV].into_iter().chain((process::id() != 1).then_some(SIGTERM));
    for signal in deadly.filter(|&signal| action_for(signal).sa_sigaction == libc::SIG_DFL) {
        let action = libc::sigaction { sa_sigaction: own_handler(), sa_flags: libc::SA_RESTART, ..action_for(signal) };
        // SAFETY: the action outlives the call, and its handler is fit to be one.
        unsafe { libc::sigaction(signal, &action, std::ptr::null_mut()) };
    }
    Ok(())
}
