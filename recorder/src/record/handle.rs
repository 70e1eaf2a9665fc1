use std::ops::{Index, IndexMut};

/// A live storage. Handles are small, and are reused once freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Handle(pub(super) u32);

impl Handle {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What one stage knows of each storage.
#[derive(Default)]
pub(super) struct PerStorage<T>(Vec<T>);

impl<T: Default> PerStorage<T> {
    /// Call for each new storage.
    pub fn set(&mut self, handle: Handle, value: T) {
        if self.0.len() <= handle.index() {
            self.0.resize_with(handle.index() + 1, T::default);
        }
        self[handle] = value;
    }

    /// One that no storage has had yet.
    pub fn unused(&self) -> Handle {
        Handle(self.0.len() as u32)
    }

    /// With those that have been freed.
    pub fn iter(&self) -> impl Iterator<Item = (Handle, &T)> {
        (0..).map(Handle).zip(&self.0)
    }

    pub fn values_mut(&mut self) -> &mut [T] {
        &mut self.0
    }
}

impl<T> Index<Handle> for PerStorage<T> {
    type Output = T;

    fn index(&self, handle: Handle) -> &T {
        &self.0[handle.index()]
    }
}

impl<T> IndexMut<Handle> for PerStorage<T> {
    fn index_mut(&mut self, handle: Handle) -> &mut T {
        &mut self.0[handle.index()]
    }
}
