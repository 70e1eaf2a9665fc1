//! A lock that is safe to use in a forked child, and that a panic does not poison.
//!
//! `parking_lot` won't do. It keeps all waiting threads in one table, where a child finds those of its parent, and
//! hangs or crashes.

use std::sync::{MutexGuard, PoisonError};

#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Mutex<T> {
        Mutex(std::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
