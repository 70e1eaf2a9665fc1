use std::sync::{Arc, OnceLock};

/// A result that a device sends back in its own time. Clones are the same result.
#[derive(Debug)]
pub struct Later<T>(Arc<OnceLock<Option<T>>>);

impl<T> Clone for Later<T> {
    fn clone(&self) -> Later<T> {
        Later(Arc::clone(&self.0))
    }
}

impl<T> Later<T> {
    /// One that is on its way.
    pub fn pending() -> Later<T> {
        Later(Arc::default())
    }

    /// One that is here already, or with `None` will never come.
    pub fn settled(value: Option<T>) -> Later<T> {
        Later(Arc::new(value.into()))
    }

    /// Only the first call counts.
    pub fn settle(&self, value: Option<T>) {
        _ = self.0.set(value);
    }

    /// Whether it has arrived, or is known to be lost.
    pub fn is_settled(&self) -> bool {
        self.0.get().is_some()
    }

    /// The result, if it has arrived.
    pub fn get(&self) -> Option<&T> {
        self.0.get()?.as_ref()
    }
}
