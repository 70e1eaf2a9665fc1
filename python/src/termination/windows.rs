//! The handlers of crashes, which go by the names of the signals that they would be elsewhere.
//!
//! Windows has no SIGTERM, and ends a process with no warning. Then `gradtape record` adds the exit status afterwards.

use super::tell;
use libloading::Library;
use std::ffi::c_int;
use std::sync::OnceLock;

/// The pointers lead to an exception's record, which begins with its code.
type Filter = unsafe extern "system" fn(*const *const u32) -> i32;
/// The C runtime's `signal`, with its handlers as addresses.
type Signal = unsafe extern "C" fn(c_int, usize) -> usize;
type Abort = unsafe extern "C" fn() -> !;

const SIGABRT: c_int = 22;
const SIG_DFL: usize = 0;
const CONTINUE_SEARCH: i32 = 0;
const CRASHES: [(u32, &str); 4] =
    [(0xC000_0005, "SIGSEGV"), (0xC000_0006, "SIGBUS"), (0xC000_001D, "SIGILL"), (0xC000_0094, "SIGFPE")];

static EARLIER_FILTER: OnceLock<Option<Filter>> = OnceLock::new();
static ABORT: OnceLock<Abort> = OnceLock::new();

#[link(name = "kernel32")]
unsafe extern "system" {
    fn SetUnhandledExceptionFilter(filter: Option<Filter>) -> Option<Filter>;
}

unsafe extern "system" fn on_exception(pointers: *const *const u32) -> i32 {
    // SAFETY: the system's pointers are valid for as long as a filter runs.
    let code = unsafe { **pointers };
    CRASHES.iter().filter(|(known, _)| *known == code).for_each(|(_, signal)| tell(signal));
    // SAFETY: the system would have called it with the same.
    EARLIER_FILTER.get().copied().flatten().map_or(CONTINUE_SEARCH, |earlier| unsafe { earlier(pointers) })
}

/// The runtime has put the default back before it calls this.
extern "C" fn on_abort(_: c_int) {
    tell("SIGABRT");
    // SAFETY: the call has no preconditions.
    ABORT.get().into_iter().for_each(|abort| unsafe { abort() });
}

/// It leaves an abort to the program's own handler, if that has one.
pub(super) fn install() -> std::io::Result<()> {
    // SAFETY: the filter is fit to be one, and Python never unloads its module.
    EARLIER_FILTER.get_or_init(|| unsafe { SetUnhandledExceptionFilter(Some(on_exception)) });
    // SAFETY: Python has loaded this library for good, and the functions have these types.
    unsafe {
        // By name, since a build by MinGW links another C runtime than Python's.
        let runtime = Library::new("ucrtbase.dll").map_err(std::io::Error::other)?;
        let _ = ABORT.set(*runtime.get::<Abort>("abort").map_err(std::io::Error::other)?);
        let signal = *runtime.get::<Signal>("signal").map_err(std::io::Error::other)?;
        match signal(SIGABRT, on_abort as extern "C" fn(c_int) as usize) {
            SIG_DFL => {}
            own => _ = signal(SIGABRT, own),
        }
    }
    Ok(())
}
