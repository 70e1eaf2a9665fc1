//! What can go wrong.

use crate::context::{Context, Line};
use gradtape_kernels::{DeviceError, Fault};
use std::cell::Cell;
use std::fmt;
use std::mem::ManuallyDrop;
use std::panic::Location;

/// The result of anything that the engine does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, dtype or other argument does not fit.
    Invalid,
    /// An index or a label lies outside its dimension.
    Index,
    /// The device has no room for a tensor. The program may free some and go on.
    OutOfMemory,
    /// A gradient cannot be computed.
    Autograd,
    /// A file cannot be read or written.
    File,
    /// The device is missing or refused, or its driver reported an error.
    Device,
}

/// An error, with the op that raised it and the line that called that op.
pub struct Error(Box<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    /// The line that called the op, once an op has put its name to the message.
    place: Option<Line>,
    /// Where it was made, for an error that no op has put its line to.
    origin: Option<Line>,
    requested_bytes: Option<u64>,
    fault: Option<Box<Fault>>,
}

/// An error that was made outside any op. If no op follows it, a recording takes it for what ended the run.
///
/// `Error::new` knows no device, so this keeps no values. `Device::blame` does, and its error wins over this one.
pub(crate) struct Stray {
    pub kind: ErrorKind,
    pub message: String,
    pub context: Context,
    pub line: Line,
}

impl Stray {
    /// This thread's.
    pub fn replace_latest(latest: Option<Stray>) -> Option<Stray> {
        thread_local! {
            // With no destructor, it can still be read while the process exits.
            static LATEST: Cell<ManuallyDrop<Option<Stray>>> = const { Cell::new(ManuallyDrop::new(None)) };
        }
        ManuallyDrop::into_inner(LATEST.replace(ManuallyDrop::new(latest)))
    }
}

impl ErrorKind {
    /// Its name in a trace.
    pub(crate) fn class(self) -> String {
        if self == ErrorKind::Invalid { "Error".to_owned() } else { format!("{self:?}Error") }
    }
}

impl Error {
    /// An error of the program's own, as from a hook or a custom function. If no op follows it on this thread, a
    /// recording takes it for what ended the run.
    #[track_caller]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        let (message, context, line) = (message.into(), Context::current(), Location::caller());
        if !context.lowering {
            Stray::replace_latest(Some(Stray { kind, message: message.clone(), context, line }));
        }
        let origin = context.lines(line).next();
        Error(Box::new(Details { kind, message, place: None, origin, requested_bytes: None, fault: None }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    pub(crate) fn out_of_memory(requested_bytes: u64, message: String) -> Error {
        let mut error = Error::new(ErrorKind::OutOfMemory, message);
        error.0.requested_bytes = Some(requested_bytes);
        error
    }

    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    pub(crate) fn requested_bytes(&self) -> Option<u64> {
        self.0.requested_bytes
    }

    pub(crate) fn fault(&self) -> Option<&Fault> {
        self.0.fault.as_deref()
    }

    pub(crate) fn within(mut self, what: impl fmt::Display) -> Error {
        self.0.message = format!("{what}: {}", self.0.message);
        self
    }

    /// Adds the line, unless it has one.
    pub(crate) fn at(mut self, line: Option<Line>) -> Error {
        self.0.place = self.0.place.or(line);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.0.place.or(self.0.origin).map_or(Ok(()), |line| write!(f, " (at {}:{})", line.file(), line.line()))
    }
}

// This is what a `main` that returns the error prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Error {
        match error {
            DeviceError::OutOfMemory(bytes) => Error::out_of_memory(bytes, format!("out of memory: {error}")),
            DeviceError::IndexOutOfBounds { .. } => Error::new(ErrorKind::Index, error.to_string()),
            DeviceError::Fault(fault) => {
                let sequel =
                    if fault.sticky { ". Every later call will fail too, so the process must restart" } else { "" };
                let mut error = Error::new(ErrorKind::Device, format!("{fault}{sequel}"));
                error.0.fault = Some(fault);
                error
            }
            DeviceError::Invalid(message) => Error::new(ErrorKind::Invalid, message),
        }
    }
}

/// An error of kind `Invalid`, or of the named one, from a format string.
macro_rules! error {
    ($kind:ident: $($text:tt)+) => { $crate::Error::new($crate::ErrorKind::$kind, format!($($text)+)) };
    ($($text:tt)+) => { $crate::error::error!(Invalid: $($text)+) };
}

/// Returns that error unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};
