//! The files that the viewer writes. Each function gives the work, which says what it did.

use crate::session::Session;
use gradtape_debugger::replay::Operand;
use std::path::PathBuf;

pub fn report(_: &Session, _: PathBuf) -> impl FnOnce() -> Result<String, String> + use<> {
    || Err(String::new())
}

pub fn tensor(_: &Session, _: Operand, _: PathBuf) -> impl FnOnce() -> Result<String, String> + use<> {
    || Err(String::new())
}
