//! Recording a run. A front end describes each op before and after it runs, and this decides what the trace holds.
//!
//! ```text
//! call.begin(site)  add_input()...  before()   the op runs   add_output()...  after()
//! ```

mod call;
mod guard;
mod harm;
mod intervals;
mod keyframes;
mod near_miss;
mod observe;
mod ops;
mod passes;
mod sites;
mod storages;
mod taint;

pub use call::{Call, Operand, Produced};
pub use intervals::Intervals;
pub use keyframes::Budgets;
pub use observe::Route;
pub use storages::Handle;

use crate::Harmless;
use crate::format::*;
use crate::write::Writer;
use gradtape_kernels::{DIGEST_VERSION, Layout, Stats};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

/// The front end's memory. Each method fails softly, since a storage can be gone or unreadable.
pub trait Host {
    /// The whole storage, if it is in main memory.
    fn bytes(&mut self, storage: Handle) -> Option<&[u8]>;
    fn measure(&mut self, storage: Handle, layout: &Layout) -> Option<Stats>;
    /// Appends a range of the storage's bytes, from any device.
    fn copy(&mut self, storage: Handle, range: Range<u64>, into: &mut Vec<u8>) -> bool;
    /// The settings that change results, as they stand.
    fn settings(&mut self) -> Facts;
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// `torch` or `engine`.
    pub source: String,
    pub world_size: u32,
    pub harmless: Vec<Harmless>,
    pub budgets: Budgets,
    /// The front end gives the same bits every time, so a replay can run on from a keyframe through later steps.
    pub runs_on: bool,
}

pub struct Recording {
    writer: Writer,
    harmless: Vec<Harmless>,
    started: Instant,
    names: Names,
    name_ids: FxHashMap<Name, NameId>,
    sites: FxHashMap<NameId, sites::SiteFacts>,
    storages: storages::Storages,
    runs_on: bool,
    window: keyframes::Window,
    kept: keyframes::Kept,
    feed: keyframes::Feed,
    store: keyframes::Store,
    pass: passes::OpenPass,
    history: passes::History,
    harms: harm::Harms,
    near_misses: FxHashMap<(NameId, NearMissKind), f64>,
    ops: u64,
    /// Ids from here on are written as distances.
    horizon: EventId,
}

impl Recording {
    pub fn new(mut writer: Writer, options: Options) -> Recording {
        let Options { source, world_size, harmless, budgets, runs_on } = options;
        writer.append(&Summary::Start(Start {
            unix_seconds: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            gradtape: env!("CARGO_PKG_VERSION").to_owned(),
            source,
            digest_version: DIGEST_VERSION,
            world_size,
            harmless: harmless.iter().map(Harmless::to_string).collect(),
        }));
        Recording {
            writer,
            harmless,
            started: Instant::now(),
            names: Names::default(),
            name_ids: FxHashMap::default(),
            sites: FxHashMap::default(),
            storages: storages::Storages::default(),
            runs_on,
            window: keyframes::Window::new(budgets),
            kept: keyframes::Kept::default(),
            feed: keyframes::Feed::default(),
            store: keyframes::Store::default(),
            pass: passes::OpenPass::default(),
            history: passes::History::default(),
            harms: harm::Harms::default(),
            near_misses: FxHashMap::default(),
            ops: 0,
            horizon: EventId(0),
        }
    }

    /// The id of a name, which is written the first time only.
    pub fn intern(&mut self, name: Name) -> NameId {
        if let Some(&id) = self.name_ids.get(&name) {
            return id;
        }
        let id = NameId(self.writer.append(&name) as u32);
        self.names.insert(id, name.clone());
        self.name_ids.insert(name, id);
        id
    }

    pub fn names(&self) -> &Names {
        &self.names
    }

    pub fn text(&mut self, text: &str) -> NameId {
        self.intern(Name::Text(text.to_owned()))
    }

    pub fn next_event(&self) -> EventId {
        EventId(self.writer.next_id(Stream::Events))
    }

    /// Adds a record that needs no bookkeeping, such as the environment, a note or a mark.
    pub fn summarise(&mut self, record: Summary) {
        self.writer.append(&record);
    }

    fn emit(&mut self, event: &mut Event) -> EventId {
        let id = self.next_event();
        event.make_relative(id, self.horizon);
        self.writer.append(event);
        event.make_absolute(id);
        id
    }

    /// Call once the op that the event names has been recorded.
    pub fn allocator_event(&mut self, event: AllocatorEvent) {
        self.emit(&mut Event::Allocator(event));
    }

    /// Keeps what led up to an error that the program may yet catch.
    pub fn keep_for_error(&mut self, host: &mut dyn Host) {
        self.keep(keyframes::Reason::Error, host);
    }

    /// Records an error, and keeps what led up to it.
    pub fn raised(&mut self, raised: Raised, host: &mut dyn Host) {
        self.keep_for_error(host);
        self.summarise(Summary::Error(Raised { before: self.next_event(), ..raised }));
    }

    /// Why nothing more is being written.
    pub fn failure(&self) -> Option<&str> {
        self.writer.failure()
    }

    pub fn flush(&self) {
        self.writer.flush();
    }

    /// Ends the recording. `gave_up` says why, if the program goes on without it.
    pub fn close(mut self, gave_up: Option<String>, host: &mut dyn Host) -> Result<(), String> {
        if gave_up.is_none() {
            self.keep_if_due(host);
        }
        self.end_last_pass(host);
        self.cut();
        self.writer.close(gave_up)
    }
}
