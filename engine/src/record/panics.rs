//! Telling the trace of a panic that ends the run.

use super::Recorder;
use gradtape_recorder::format::{Name, Raised};
use std::cell::Cell;
use std::sync::Once;

struct Panic {
    message: Option<String>,
    place: Option<(String, u32)>,
}

thread_local! {
    static LATEST: Cell<Option<Panic>> = const { Cell::new(None) };
}

/// A destructor can tell that its thread is panicking, but only a hook learns why and where.
pub fn watch() {
    static HOOK: Once = Once::new();
    if std::thread::panicking() {
        return;
    }
    HOOK.call_once(|| {
        let earlier = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |info| {
            let message = info.payload_as_str().map(str::to_owned);
            let place = info.location().map(|place| (place.file().to_owned(), place.line()));
            let _ = LATEST.try_with(|latest| latest.set(Some(Panic { message, place })));
            earlier(info);
        }));
    });
}

impl Recorder {
    /// The panic that this thread is unwinding from, if any.
    pub(super) fn panic(&mut self) -> Option<Raised> {
        if !std::thread::panicking() {
            return None;
        }
        let latest = LATEST.try_with(Cell::take).ok().flatten();
        let Panic { message, place } = latest.unwrap_or(Panic { message: None, place: None });
        let frame = place.map(|(file, line)| self.frame(&file, line));
        Some(Raised {
            before: self.recording.next_event(),
            class: "Panic".to_owned(),
            message: message.unwrap_or_default(),
            stack: frame.map(|frame| self.recording.intern(Name::Stack(vec![frame]))),
            ..Raised::default()
        })
    }
}
