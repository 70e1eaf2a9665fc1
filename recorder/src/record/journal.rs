//! The way into the trace: it names things, numbers events, and holds on to what a summary record points to, so that
//! rotation takes other things first.

use super::Options;
use super::sites::{SiteFacts, Sites};
use crate::Harmless;
use crate::format::*;
use crate::write::{Priority, Space, Writer};
use gradtape_kernels::DIGEST_VERSION;
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

/// How many windows before a failure are held with it. A diagnosis compares an op with its earlier steps.
const EARLIER_WINDOWS: u64 = 8;
/// A memory diagnosis reads about this many events.
const EVENTS_BEFORE_AN_ERROR: u64 = 400_000;

pub(super) struct Journal {
    writer: Writer,
    /// As of the start of the window, or later.
    space: Space,
    started: Instant,
    names: Names,
    name_ids: FxHashMap<Name, NameId>,
    sites: Sites,
    /// By the label of their parameter.
    gradient_labels: FxHashMap<Option<NameId>, NameId>,
    /// Where the failure that is never rotated out showed.
    first_failure: Option<EventId>,
    /// Ids from the previous window on are written as distances.
    previous_window: EventId,
    window: EventId,
}

impl Journal {
    pub fn new(mut writer: Writer, options: &Options) -> Journal {
        writer.append(&Summary::Start(Start {
            unix_seconds: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            gradtape: env!("CARGO_PKG_VERSION").to_owned(),
            source: options.source.clone(),
            digest_version: DIGEST_VERSION,
            world_size: options.world_size,
            harmless: options.harmless.iter().map(Harmless::to_string).collect(),
            job: options.job.clone(),
            restarts: options.restarts,
            pid: std::process::id(),
            private_names: crate::secrets::names_here(),
        }));
        Journal {
            space: writer.space(),
            writer,
            started: Instant::now(),
            names: Names::default(),
            name_ids: FxHashMap::default(),
            sites: Sites::new(options.harmless.clone()),
            gradient_labels: FxHashMap::default(),
            first_failure: None,
            previous_window: EventId(0),
            window: EventId(0),
        }
    }

    pub fn writer(&mut self) -> &mut Writer {
        &mut self.writer
    }

    pub fn close(self, gave_up: Option<String>) -> Result<(), String> {
        self.writer.close(gave_up)
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn space(&self) -> Space {
        self.space
    }

    pub fn check_space(&mut self) -> Space {
        self.space = self.writer.space();
        self.space
    }

    pub fn names(&self) -> &Names {
        &self.names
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

    pub fn sites(&mut self) -> &mut Sites {
        &mut self.sites
    }

    pub fn facts(&mut self, site: NameId) -> SiteFacts {
        self.sites.facts(site, &self.names)
    }

    /// The same place in the program, for one of the recorder's own ops.
    pub fn observation_site(&mut self, place: NameId, name: &str) -> NameId {
        let op = self.intern(Name::Op(OpDef { name: name.to_owned(), ..OpDef::default() }));
        let site = Site { op, ..self.facts(place).site };
        self.intern(Name::Site(site))
    }

    pub fn gradient_label(&mut self, parameter: Option<NameId>) -> NameId {
        if let Some(&label) = self.gradient_labels.get(&parameter) {
            return label;
        }
        let name = parameter.and_then(|label| self.names.label(label)).map(|label| label.name.clone());
        let label = self.intern(Name::Label(Label { role: Role::Gradient, name: name.unwrap_or_default() }));
        *self.gradient_labels.entry(parameter).or_insert(label)
    }

    pub fn next_event(&self) -> EventId {
        EventId(self.writer.next_id(Stream::Events))
    }

    pub fn emit(&mut self, event: &mut Event) -> EventId {
        let id = self.next_event();
        event.make_relative(id, self.previous_window);
        self.writer.append(event);
        event.make_absolute(id);
        id
    }

    pub fn emit_op(&mut self, op: &mut Op) {
        let mut event = Event::Op(std::mem::take(op));
        self.emit(&mut event);
        if let Event::Op(written) = event {
            *op = written;
        }
    }

    pub fn begin_window(&mut self) {
        (self.previous_window, self.window) = (self.window, self.next_event());
    }

    pub fn first_failure(&self) -> Option<EventId> {
        self.first_failure
    }

    pub fn summarise(&mut self, record: Summary) {
        let now = self.next_event();
        match &record {
            Summary::Sighting(Sighting { op, .. }) => self.writer.hold(op.0..op.0 + 1, Priority::Wanted),
            Summary::Spike(_) => self.hold_from(now, Priority::Notable),
            // It counts only if the trace breaks off, and the run may well shrug it off.
            Summary::Harm(harm) if harm.kind == HarmKind::Suspected => {}
            Summary::Harm(harm) if harm.kind.is_certain() => self.hold_failure(harm.origin.unwrap_or(harm.op)),
            Summary::Harm(harm) => self.hold_from(harm.origin.unwrap_or(harm.op), Priority::Failure),
            Summary::Skip(skip) if skip.streak == Skip::STALLED => self.hold_failure(skip.op),
            Summary::Mismatch { .. } => self.hold_failure(now),
            Summary::Exit(_) => self.hold_from(now, Priority::Failure),
            Summary::Error(raised) => {
                let op = raised.op.unwrap_or(now);
                self.writer.hold(op.0.saturating_sub(EVENTS_BEFORE_AN_ERROR)..op.0 + 1, Priority::Failure);
                self.hold_from(op, Priority::Failure);
            }
            _ => {}
        }
        self.writer.append(&record);
    }

    /// For one that the run cannot shrug off. Only such a one counts as the first.
    fn hold_failure(&mut self, origin: EventId) {
        let priority = if self.first_failure.is_some() { Priority::Failure } else { Priority::FirstFailure };
        let latest = EventId(self.next_event().0.saturating_sub(1));
        self.first_failure.get_or_insert(latest);
        self.hold_from(origin, priority);
    }

    /// Holds the events from `origin` on, with a few steps before, and the keyframes at both ends.
    pub fn hold_from(&mut self, origin: EventId, priority: Priority) {
        let now = self.next_event().0;
        let window_events = (self.window.0 - self.previous_window.0).max(now - self.window.0);
        let earlier = origin.0.saturating_sub(window_events * EARLIER_WINDOWS);
        for event in [origin.0, now] {
            self.writer.hold(earlier..event + 1, priority);
        }
        self.check_space();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write::{Launch, RankFolder};
    use gradtape_kernels::{DType, Layout};

    #[test]
    fn a_suspected_harm_is_not_the_first_failure() {
        let folder = tempfile::tempdir().unwrap();
        let writer = Writer::create(&RankFolder::claim(folder.path(), &Launch::default()).unwrap()).unwrap();
        let mut journal = Journal::new(writer, &Options::default());
        let has_failed = [HarmKind::Suspected, HarmKind::Loss].map(|kind| {
            let value = Tensor::unplaced(Layout::contiguous(DType::F32, &[1]));
            journal.summarise(Summary::Harm(Harm { kind, op: EventId(0), site: NameId(0), value, origin: None }));
            journal.first_failure().is_some()
        });
        assert_eq!(has_failed, [false, true]);
    }
}
