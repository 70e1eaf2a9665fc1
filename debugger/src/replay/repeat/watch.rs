//! A backend that passes everything on to another, and notes where its results leave the recording's.

use super::alternatives::Alternative;
use crate::describe::StatsFacts;
use crate::replay::{Backend, Cursor, Noise, Outcome, Ready, Replay, Request, replay};
use crate::{Error, Framework, Node, Run};
use gradtape_kernels::Stats;
use gradtape_ops::Product;
use gradtape_recorder::format::{EventId, Facts, Tensor};
use gradtape_recorder::read::Rank;
use std::collections::{BTreeMap, BTreeSet};

/// All that follows a wrong result is wrong too, and says nothing more.
const MOST_DEVIATIONS: usize = 64;

/// The statistics of an op's outputs, or `None` if it raised.
#[derive(Clone)]
pub(super) struct Results(pub Option<Vec<Stats>>);

impl Results {
    pub fn recorded(node: &Node) -> Results {
        Results(node.error.is_none().then(|| node.outputs.iter().filter_map(|output| output.stats).collect()))
    }

    pub fn digests(&self) -> Option<Vec<u64>> {
        self.0.as_ref().map(|all| all.iter().map(|stats| stats.digest).collect())
    }
}

impl PartialEq for Results {
    fn eq(&self, other: &Results) -> bool {
        self.digests() == other.digests()
    }
}

#[derive(Default)]
pub(super) struct Sighting {
    pub device: String,
    pub settings: Facts,
    /// Something differs from the recording's environment, so other bits prove nothing.
    pub is_elsewhere: bool,
    pub products: BTreeSet<Product>,
    pub ops: u64,
    /// The first ops with other results than the recorded ones.
    pub deviations: BTreeMap<EventId, Results>,
    /// Some op raised, or gave a NaN or an Inf that no mask is made of.
    pub went_wrong: bool,
}

struct Watch<'b> {
    backend: &'b mut dyn Backend,
    alternative: Option<&'static Alternative>,
    seen: Sighting,
}

impl Backend for Watch<'_> {
    fn framework(&self) -> Framework {
        self.backend.framework()
    }

    fn begin(&mut self, environment: &Facts, settings: &Facts, device: &str) -> Result<Ready, Error> {
        let settings = self.alternative.map_or_else(|| settings.clone(), |other| other.applied_to(settings));
        let mut ready = self.backend.begin(environment, &settings, device)?;
        ready.differences.extend(self.alternative.map(|other| format!("This ran with {}.", other.name)));
        self.seen.is_elsewhere |= ready.may_give_other_bits();
        (self.seen.device, self.seen.settings) = (ready.device.clone(), settings);
        Ok(ready)
    }

    fn write(&mut self, rank: &Rank, storage: EventId, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.backend.write(rank, storage, offset, bytes)
    }

    fn run(&mut self, node: &Node, randomness: &[u8]) -> Result<Outcome, Error> {
        let outcome = self.backend.run(node, randomness)?;
        let results = Results(match &outcome {
            Outcome::Ran(all) => Some(all.iter().flatten().map(StatsFacts::to_stats).collect()),
            Outcome::Raised(_) => None,
            Outcome::Refused(_) => return Ok(outcome),
        });
        let seen = &mut self.seen;
        seen.ops += 1;
        seen.is_elsewhere |= Framework::of(node.rank) != self.backend.framework();
        seen.products.extend(node.traits().product);
        let is_meant = node.outputs.iter().any(|output| output.deliberate);
        let is_bad = |stats: &Stats| !is_meant && (stats.nan > 0 || stats.pos_inf > 0);
        seen.went_wrong |= results.0.as_ref().is_none_or(|all| all.iter().any(is_bad));
        if seen.deviations.len() < MOST_DEVIATIONS && results != Results::recorded(node) {
            seen.deviations.insert(node.id, results);
        }
        Ok(outcome)
    }

    fn probe(&mut self, node: &Node, noise: &[Noise], trial: u64) -> Option<Vec<Option<Stats>>> {
        self.backend.probe(node, noise, trial)
    }

    fn free(&mut self, storage: EventId) {
        self.backend.free(storage);
    }

    fn read(&mut self, rank: &Rank, tensor: &Tensor) -> Result<Vec<u8>, Error> {
        self.backend.read(rank, tensor)
    }
}

/// One replay, and what was seen during it.
pub(super) struct Trial {
    pub replay: Replay,
    pub seen: Sighting,
}

impl Trial {
    pub fn run(
        run: &Run,
        request: &Request,
        backend: &mut dyn Backend,
        alternative: Option<&'static Alternative>,
        progress: &mut impl FnMut(u64, u64),
    ) -> Result<Trial, Error> {
        let mut watch = Watch { backend, alternative, seen: Sighting::default() };
        let replay = replay(run, request, &mut watch, progress)?;
        Ok(Trial { replay, seen: watch.seen })
    }
}

/// Runs all that the trace can replay, up to the end of `last_step` or to the first op with other results.
pub(super) fn search(
    rank: &Rank,
    last_step: Option<u64>,
    backend: &mut dyn Backend,
    progress: &mut impl FnMut(u64, u64),
) -> Result<Sighting, Error> {
    let end = last_step.and_then(|step| rank.steps.events_in(step)).map_or(rank.end_event(), |events| events.end);
    let (mut watch, mut reached) = (Watch { backend, alternative: None, seen: Sighting::default() }, EventId(0));
    for keyframe in rank.keyframes.iter().filter(|keyframe| keyframe.events.start < end) {
        let far = keyframe.runs_on_to.unwrap_or(keyframe.events.end).min(end);
        if far <= reached {
            continue;
        }
        let running_on = keyframe.runs_on_to.and_then(|_| rank.running_on_through(keyframe.events.start..far));
        let (mut cursor, _) = Cursor::begin(rank, running_on.as_ref().unwrap_or(keyframe), &mut watch)?;
        if watch.seen.is_elsewhere {
            break;
        }
        while let Some((node, _)) = cursor.advance(rank, far, &mut watch)? {
            progress(node.id.0, end.0);
            reached = reached.max(EventId(node.id.0.saturating_add(1)));
            if !watch.seen.deviations.is_empty() {
                return Ok(watch.seen);
            }
        }
        // A replay stops at an event that the trace lacks, and a later keyframe takes over.
        if running_on.is_some_and(|keyframe| !rank.lacks_part_of(&keyframe)) {
            reached = far;
        }
    }
    Ok(watch.seen)
}
