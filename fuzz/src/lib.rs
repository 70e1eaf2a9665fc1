//! No trace may make gradtape panic, hang or take all memory.
//!
//! Checksums and compression turn away nearly all random bytes. So [`forge`] takes its input as edits to the records of
//! a real trace, and frames the result properly. [`read`] and [`replay`] then ask a trace all that the commands can.

mod edits;
mod questions;
mod records;
mod remote;

pub use questions::{read, replay};
pub use remote::Server;

use arbitrary::Unstructured;
use records::Records;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The traces that forgeries begin from, in order.
pub fn seeds() -> Vec<PathBuf> {
    let entries = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds")).unwrap();
    let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
}

static SEEDS: LazyLock<Vec<Records>> =
    LazyLock::new(|| seeds().iter().map(|path| Records::unpack(&std::fs::read(path).unwrap())).collect());

/// A packed trace.
pub fn forge(choices: &[u8]) -> Vec<u8> {
    let mut choices = Unstructured::new(choices);
    let mut records = choices.choose(&SEEDS).unwrap().clone();
    while !choices.is_empty() && edits::apply(&mut records, &mut choices).is_ok() {}
    records.pack()
}

/// The file is left behind if `ask` panics or never returns, to be made into a test.
pub fn with_file<T>(trace: &[u8], ask: impl FnOnce(&Path) -> T) -> T {
    let file = tempfile::Builder::new().prefix("forged-").suffix(".tape").disable_cleanup(true).tempfile().unwrap();
    std::fs::write(&file, trace).unwrap();
    let answer = ask(file.path());
    std::fs::remove_file(file).unwrap();
    answer
}
