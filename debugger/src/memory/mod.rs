//! Where a run's memory went.
//!
//! An [`Inventory`] goes through a rank's events in order, and holds only what is alive, so its size does not grow
//! with the run. At any event it gives the live [`Allocation`]s, their bytes, and the allocator's [`Segment`]s.
//!
//! ```no_run
//! # use gradtape_debugger::{Run, memory::{Change, Inventory}};
//! # let run = Run::open("run.tape", None).unwrap();
//! # let rank = &run.ranks[0];
//! Inventory::new(rank).advance(rank.end_event(), |inventory, event, change| {
//!     if let Change::Allocated(new) = change {
//!         println!("{event:?}: {} at {}", inventory.live_bytes(new.device), new.place(rank).short_line());
//!     }
//! });
//! ```
//!
//! A trace that is cut down to the events from `first` on keeps its memory whole if its summary gains
//! `Summary::Census(Inventory::at(rank, first).census())`.

mod account;
mod allocation;
mod chart;
mod fragmentation;
mod history;
mod inventory;
mod leak;
mod peak;
mod pins;
mod refusal;
mod remedies;
mod review;
mod shares;
mod shortage;
mod snapshot;
mod timeline;

pub use account::{Account, Cause};
pub use allocation::{Allocation, Kind};
pub use chart::{Chart, Column, Levels, StepMemory};
pub use fragmentation::Fragmentation;
pub use gradtape_recorder::pool::{Block, Segment};
pub use inventory::{Change, Inventory};
pub use leak::{Leak, Period, Way};
pub(crate) use peak::{Contributor, Outgrown, Peak};
pub(crate) use refusal::Refusal;
pub(crate) use remedies::Remedy;
pub(crate) use review::review;
pub(crate) use shares::ancestors;
pub use shares::{Holder, Share};
pub(crate) use shortage::Shortage;
pub use snapshot::{Piece, Snapshot, Strip, Tally};

use gradtape_recorder::format::NameId;
use std::collections::BTreeMap;

/// A device by its name in the trace. `None` is the CPU.
pub type Device = Option<NameId>;

/// A sum that no forged size can overflow.
pub(crate) fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}

/// Such a sum for each key.
pub(crate) fn totals<Key: Ord>(sizes: impl IntoIterator<Item = (Key, u64)>) -> BTreeMap<Key, u64> {
    let mut sums = BTreeMap::new();
    for (key, bytes) in sizes {
        sums.entry(key).and_modify(|sum: &mut u64| *sum = sum.saturating_add(bytes)).or_insert(bytes);
    }
    sums
}
