//! The life of one parameter's gradient: it is delivered, and then applied, thrown away or added to.

use crate::record::Handle;

#[derive(Default)]
pub struct Gradient {
    storage: Option<Handle>,
    /// It has something that no update has applied yet.
    is_fresh: bool,
    /// It has something that an update did apply.
    has_applied_part: bool,
    /// The parameter has been written since it was delivered.
    is_taken: bool,
    /// It was thrown away fresh, and no other has come since.
    is_lost: bool,
}

/// What an update made of a gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Applied {
    Nothing,
    Fresh,
    Stale,
}

impl Gradient {
    pub fn storage(&self) -> Option<Handle> {
        self.storage
    }

    pub fn is_taken(&self) -> bool {
        self.is_taken
    }

    pub fn delivered(&mut self, storage: Handle, is_added_to_the_last: bool, is_useful: bool) {
        let has_applied_part = self.has_applied_part && is_added_to_the_last;
        *self = Gradient { storage: Some(storage), is_fresh: is_useful, has_applied_part, ..Gradient::default() };
    }

    pub fn parameter_is_written(&mut self) {
        self.is_taken = true;
    }

    /// A program that scales a gradient after the update means to carry it on. Before the update, that is clipping.
    pub fn is_changed(&mut self) {
        self.has_applied_part &= self.is_fresh;
    }

    /// It is zeroed or freed. Returns whether that has lost anything.
    pub fn is_cleared(&mut self) -> bool {
        let loses = self.is_fresh && !self.is_taken;
        self.is_lost |= loses;
        self.is_fresh &= self.is_taken;
        (self.storage, self.has_applied_part) = (None, false);
        loses
    }

    pub fn take_loss(&mut self) -> bool {
        std::mem::take(&mut self.is_lost)
    }

    /// Some programs move their weights by hand between two backward passes, and that `counts` for nothing.
    pub fn updated(&mut self, counts: bool) -> Applied {
        if !std::mem::take(&mut self.is_taken) || !self.is_fresh || !counts {
            return Applied::Nothing;
        }
        self.is_fresh = false;
        match std::mem::replace(&mut self.has_applied_part, self.storage.is_some()) {
            true => Applied::Stale,
            false => Applied::Fresh,
        }
    }
}
