//! Recording a signal that is about to kill the process, and getting the latest ops to the disk before it does.
//!
//! Without this, a crash would look like a run that is still going. And when one rank dies, its launcher ends the others
//! with SIGTERM, so they would look just as dead.

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod handlers;

use std::sync::{Mutex, PoisonError, mpsc};

/// What to do before dying, given the signal's name. A later recording replaces an earlier one's.
type Callback = Box<dyn FnOnce(&'static str) + Send>;

static CALLBACK: Mutex<Option<Callback>> = Mutex::new(None);

/// The longest that a dying process is held up.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);

/// On a thread of its own, since the callback may wait for a lock that the thread which crashed has.
fn tell(signal: &'static str) {
    let (running, done) = mpsc::channel::<()>();
    let callback = CALLBACK.lock().unwrap_or_else(PoisonError::into_inner).take();
    let _ = std::thread::Builder::new().spawn(move || {
        callback.into_iter().for_each(|run| run(signal));
        drop(running);
    });
    let _ = done.recv_timeout(PATIENCE);
}

pub fn before_a_signal_kills(callback: Callback) -> std::io::Result<()> {
    *CALLBACK.lock().unwrap_or_else(PoisonError::into_inner) = Some(callback);
    handlers::install()
}
