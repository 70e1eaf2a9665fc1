//! All that is known of the run, as of the last op whose statistics have arrived.

use super::{Closed, Host, Options, census, harm, keyframes, passes, signal, sites, spikes, storages, usage};
use crate::Harmless;
use crate::format::*;
use crate::write::{Space, Worth, Writer};
use gradtape_kernels::DIGEST_VERSION;
use rustc_hash::FxHashMap;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

pub(super) struct Ledger {
    pub writer: Writer,
    /// As of the start of the window, or later.
    pub space: Space,
    pub censuses: census::Censuses,
    pub notices: keyframes::Notices,
    pub signal: signal::Signal,
    pub spikes: spikes::Spikes,
    /// Where the failure that is never rotated out showed.
    pub first_failure: Option<EventId>,
    pub harmless: Vec<Harmless>,
    pub started: Instant,
    pub names: Names,
    pub name_ids: FxHashMap<Name, NameId>,
    /// By the id of an op's definition.
    pub traits: FxHashMap<NameId, &'static gradtape_ops::Traits>,
    pub sites: FxHashMap<NameId, sites::SiteFacts>,
    pub storages: storages::Storages,
    pub gauges: usage::Gauges,
    pub addresses: usage::Addresses,
    /// Being recorded may keep the front end from adding gradients in place.
    pub joins_out_of_place: bool,
    pub runs_on: bool,
    pub window: keyframes::Window,
    pub kept: keyframes::Kept,
    pub feed: keyframes::Feed,
    pub store: keyframes::Store,
    pub pass: passes::OpenPass,
    pub history: passes::History,
    pub harms: harm::Harms,
    pub near_misses: FxHashMap<(NameId, NearMissKind), f64>,
    pub ops: u64,
    pub op_ids: super::recording::OpIds,
    /// The last op of which a device gave statistics.
    pub last_finished: Option<EventId>,
    /// Ids from here on are written as distances.
    pub horizon: EventId,
}

impl Ledger {
    pub fn new(mut writer: Writer, options: Options) -> Ledger {
        let Options { source, world_size, job, restarts, harmless, budgets, runs_on, joins_out_of_place, tells_all } =
            options;
        writer.append(&Summary::Start(Start {
            unix_seconds: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            gradtape: env!("CARGO_PKG_VERSION").to_owned(),
            source,
            digest_version: DIGEST_VERSION,
            world_size,
            harmless: harmless.iter().map(Harmless::to_string).collect(),
            job,
            restarts,
            pid: std::process::id(),
            private_names: crate::secrets::names_here(),
        }));
        let space = writer.space();
        Ledger {
            space,
            writer,
            censuses: census::Censuses::default(),
            notices: keyframes::Notices::new(tells_all),
            signal: signal::Signal::listen(),
            spikes: spikes::Spikes::default(),
            first_failure: None,
            harmless,
            started: Instant::now(),
            names: Names::default(),
            name_ids: FxHashMap::default(),
            traits: FxHashMap::default(),
            sites: FxHashMap::default(),
            storages: storages::Storages::default(),
            gauges: usage::Gauges::default(),
            addresses: usage::Addresses::default(),
            joins_out_of_place,
            runs_on,
            window: keyframes::Window::new(budgets, space.keyframe_bytes),
            kept: keyframes::Kept::default(),
            feed: keyframes::Feed::default(),
            store: keyframes::Store::default(),
            pass: passes::OpenPass::default(),
            history: passes::History::default(),
            harms: harm::Harms::default(),
            near_misses: FxHashMap::default(),
            ops: 0,
            op_ids: Default::default(),
            last_finished: None,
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

    pub fn text(&mut self, text: &str) -> NameId {
        self.intern(Name::Text(text.to_owned()))
    }

    pub fn next_event(&self) -> EventId {
        EventId(self.writer.next_id(Stream::Events))
    }

    pub fn summarise(&mut self, record: Summary) {
        self.hold_evidence(&record);
        self.writer.append(&record);
    }

    pub fn emit(&mut self, event: &mut Event) -> EventId {
        let id = self.next_event();
        event.make_relative(id, self.horizon);
        self.writer.append(event);
        event.make_absolute(id);
        id
    }

    /// Ends the recording. `gave_up` says why, if the program goes on without it.
    pub fn close(mut self, gave_up: Option<String>, host: &mut dyn Host) -> Closed {
        if gave_up.is_none() {
            self.keep_if_due(host);
        }
        self.end_last_pass(host);
        if self.may_have_stalled() {
            self.writer.hold_all_wanted();
            self.hold_from(self.next_event(), Worth::Failure);
        }
        // Only what is on the disk has made room for itself.
        self.writer.flush();
        self.cut();
        Closed { notices: self.notices.waiting, failure: self.writer.close(gave_up).err() }
    }
}
