//! Telling the trace of a panic that ends the run.

use std::cell::Cell;
use std::sync::Once;

#[derive(Default)]
pub struct Panic {
    pub message: String,
    pub place: Option<(String, u32)>,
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
            let message = info.payload_as_str().unwrap_or_default().to_owned();
            let place = info.location().map(|place| (place.file().to_owned(), place.line()));
            let _ = LATEST.try_with(|latest| latest.set(Some(Panic { message, place })));
            earlier(info);
        }));
    });
}

/// The panic that this thread is unwinding from, if any.
pub fn unwinding() -> Option<Panic> {
    std::thread::panicking().then(|| LATEST.try_with(Cell::take).ok().flatten().unwrap_or_default())
}
