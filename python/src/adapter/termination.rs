//! Leaving word of a SIGTERM that is about to kill the process.
//!
//! When one rank dies, its launcher ends the others with that signal. Without this they would look just as dead.

/// What to do before dying. A later recording replaces an earlier one's.
type LastWords = Box<dyn FnOnce() + Send>;

/// Python does not know of a handler that was set from C.
#[cfg(unix)]
fn sigterm_kills() -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills in the old one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGTERM, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_DFL
    }
}

/// It does nothing if the program has a handler, and one that the program sets later replaces this one.
#[cfg(unix)]
pub(super) fn before_sigterm_kills(last_words: LastWords) -> std::io::Result<()> {
    use signal_hook::consts::SIGTERM;
    use signal_hook::low_level::{emulate_default_handler, register};
    use std::sync::{Mutex, PoisonError, mpsc};
    use std::{process, thread};
    const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);
    static LAST_WORDS: Mutex<Option<LastWords>> = Mutex::new(None);

    let own = process::id();
    *LAST_WORDS.lock().unwrap_or_else(PoisonError::into_inner) = Some(last_words);
    // The signal does not kill a container's first process.
    if own == 1 || !sigterm_kills() {
        return Ok(());
    }
    // The thread comes first, since a handler with nobody behind it would swallow the signal.
    let mut signals = signal_hook::iterator::Signals::new([0; 0])?;
    let handle = signals.handle();
    thread::Builder::new().name("gradtape-sigterm".into()).spawn(move || {
        if signals.forever().next().is_some() {
            let (speaking, done) = mpsc::channel::<()>();
            let last_words = LAST_WORDS.lock().unwrap_or_else(PoisonError::into_inner).take();
            let _ = thread::Builder::new().spawn(move || {
                last_words.into_iter().for_each(|speak| speak());
                drop(speaking);
            });
            let _ = done.recv_timeout(PATIENCE);
            let _ = emulate_default_handler(SIGTERM);
        }
    })?;
    handle.add_signal(SIGTERM)?;
    // A forked child has the handler and no such thread.
    let in_a_child = move || {
        if process::id() != own {
            let _ = emulate_default_handler(SIGTERM);
        }
    };
    // SAFETY: both calls in the closure are safe in a signal handler, and neither panics.
    unsafe { register(SIGTERM, in_a_child) }.map(drop)
}

/// Windows ends a process with no warning.
#[cfg(not(unix))]
pub(super) fn before_sigterm_kills(_: LastWords) -> std::io::Result<()> {
    Ok(())
}
