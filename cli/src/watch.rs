//! Telling the user why a run does not learn while it still goes on.

use gradtape_debugger::diagnose::early_finding;
use gradtape_debugger::words::as_text;
use gradtape_debugger::{Run, attempts};
use gradtape_recorder::format::Start;
use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

/// Each wait is half as long again as the last, so that a long run is read only a few dozen times.
const FIRST_WAIT: Duration = Duration::from_secs(2);

/// Reads a growing trace now and then, until it has told one finding or is dropped.
pub struct Watcher(Option<(Sender<()>, JoinHandle<()>)>);

fn warning(run: &Run) -> Option<String> {
    let found = early_finding(run)?;
    let advice = found.advice.map(|advice| format!(" Try: {advice}.")).unwrap_or_default();
    Some(as_text(&format!(
        "this run is suspect, at {}. {} {}{advice}",
        found.place.short_line(),
        found.harm,
        found.explanation
    )))
}

impl Watcher {
    pub fn start(
        trace: PathBuf,
        is_own: impl Fn(&Start) -> bool + Send + 'static,
        tell: impl FnOnce(&str) + Send + 'static,
    ) -> Watcher {
        let (stop, stopped) = channel();
        let watch = move || {
            let waits = std::iter::successors(Some(FIRST_WAIT), |wait| Some(*wait * 3 / 2));
            let mut looks = waits.take_while(|&wait| stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout));
            if let Some(text) = looks.find_map(|_| warning(&attempts::open_own(&trace, &is_own).ok()?)) {
                tell(&text);
            }
        };
        Watcher(
            std::thread::Builder::new().name("gradtape watcher".into()).spawn(watch).ok().map(|thread| (stop, thread)),
        )
    }

    pub(crate) fn printing(trace: PathBuf, is_own: impl Fn(&Start) -> bool + Send + 'static) -> Watcher {
        Watcher::start(trace, is_own, |text| _ = crate::render::error(text).write_to(std::io::stderr()))
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.0.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
