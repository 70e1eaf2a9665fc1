use crate::record::journal::Journal;
use crate::record::measure::{Moment, Storages};

/// What this stage reads and writes.
pub struct Context<'a> {
    pub(super) storages: &'a Storages,
    pub(super) memory: Moment<'a>,
    pub(super) journal: &'a mut Journal,
}

impl<'a> Context<'a> {
    pub fn new(storages: &'a Storages, memory: Moment<'a>, journal: &'a mut Journal) -> Context<'a> {
        Context { storages, memory, journal }
    }
}
