use crate::format::VERSION;
use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("there is no trace at {}", .0.display())]
    NotFound(PathBuf),
    #[error("cannot read {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is not a gradtape trace", .0.display())]
    NotATrace(PathBuf),
    #[error("{} is {kind}, and no trace. If it holds one, unpack it first, as with `{tool}`", path.display())]
    Archive { path: PathBuf, kind: &'static str, tool: &'static str },
    #[error("{} is refused: its summary would unpack to far more than any recording's does", .0.display())]
    Forged(PathBuf),
    #[error(
        "{} has format version {version}, and this gradtape reads up to version {VERSION}; upgrade gradtape",
        path.display()
    )]
    Newer { path: PathBuf, version: u16 },
    #[error("cannot read from {host}: {reason}")]
    Unreachable { host: String, reason: String },
    #[error("on {host}, {reason}")]
    Refused { host: String, reason: String },
    #[error("the connection to {host} dropped: {reason}. Try again: what has arrived is kept")]
    Dropped { host: String, reason: String },
}
