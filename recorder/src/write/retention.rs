//! Which of a trace's files go when it is full.
//!
//! Events and values are kept in *segments*, which are deleted whole. Whatever is worth keeping has a *claim* on the
//! segments that it needs: a keyframe, the ops behind a failure, and each range of ordinary ops. To make room, the
//! claim of lowest priority is dropped, and with it every segment that no other claim needs. So keyframes can share the
//! segments of frozen weights, and none is left with half of its values.

use super::earlier::{Earlier, Group};
use super::{Priority, Share};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::PathBuf;

/// The claims of earlier attempts are numbered below this, and so count as older.
const FIRST_OWN_CLAIM: u64 = 1 << 32;
/// A keyframe shares no segment with more values than this, so that those can go while it stays.
const MOST_SHARED_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Events,
    Values,
}

pub(super) type SegmentId = u64;

#[derive(Default)]
struct Segment {
    path: PathBuf,
    /// Of its events, or of its blocks.
    ids: Range<u64>,
    bytes: u64,
    is_earlier: bool,
    /// Each chunk on its way there counts as one too.
    claims: u32,
    unwritten_chunks: u32,
    is_synced: bool,
    /// The highest that any claim on it has had.
    priority: Priority,
}

#[derive(Default)]
struct Claim {
    priority: Priority,
    segments: BTreeSet<SegmentId>,
    /// The events that it replays, if it is a keyframe's.
    keyframe: Option<Range<u64>>,
    /// The bytes of the blocks that it has stored or reused.
    value_bytes: u64,
    /// Of the older segments that it has taken for some of their blocks, the bytes that it has not used.
    unused_bytes: u64,
    /// The attempt that it belongs to, if that is an earlier one.
    attempt: Option<u32>,
}

/// The segments of one kind.
#[derive(Default)]
struct Series {
    by_first_id: BTreeMap<u64, SegmentId>,
    begun: u32,
    /// The one that new records go to. It counts as claimed.
    latest: Option<SegmentId>,
}

/// What is to be done on the disk.
#[derive(Default)]
pub(super) struct Chores {
    pub to_mark: Vec<(PathBuf, Priority)>,
    pub to_delete: Vec<PathBuf>,
}

#[derive(Default)]
pub(super) struct Retention {
    folder: PathBuf,
    pub share: Share,
    segments: BTreeMap<SegmentId, Segment>,
    segments_made: u64,
    series: [Series; 2],
    /// In the latest segment of values, before compression.
    latest_value_bytes: u64,
    claims: BTreeMap<u64, Claim>,
    claims_made: u64,
    /// The claims of the latest two segments of events, the latest last, and of the keyframe that is being written.
    routine: [Option<u64>; 2],
    keyframe: Option<u64>,
    /// All of this rank's files, and all of the earlier attempts'.
    own_bytes: u64,
    earlier_bytes: u64,
    /// The summaries among them.
    own_lasting_bytes: u64,
    earlier_lasting_bytes: u64,
    chores: Chores,
    /// Earlier attempts whose failures have lost their values, for the user to be told.
    pub unreplayable: Vec<u32>,
}

impl Retention {
    pub fn new(folder: PathBuf, share: Share) -> Retention {
        let mut retention = Retention { folder, share, ..Retention::default() };
        retention.begin_events(0);
        retention.begin_segment(Kind::Values, 0);
        retention
    }

    pub fn inherit(&mut self, earlier: Earlier) {
        (self.earlier_bytes, self.earlier_lasting_bytes) = (earlier.lasting_bytes, earlier.lasting_bytes);
        for (number, Group { attempt, priority, segments }) in (0..).zip(earlier.groups) {
            let add = |(path, bytes)| {
                self.earlier_bytes += bytes;
                self.add_segment(Segment { path, bytes, is_earlier: true, claims: 1, ..Segment::default() })
            };
            let segments = segments.into_iter().map(add).collect();
            self.claims.insert(number, Claim { priority, segments, attempt: Some(attempt), ..Claim::default() });
        }
    }

    fn add_segment(&mut self, segment: Segment) -> SegmentId {
        self.segments_made += 1;
        self.segments.insert(self.segments_made, segment);
        self.segments_made
    }

    fn add_claim(&mut self, claim: Claim) -> u64 {
        let number = FIRST_OWN_CLAIM + self.claims_made;
        self.claims_made += 1;
        self.claims.insert(number, claim);
        number
    }

    fn begin_segment(&mut self, kind: Kind, first_id: u64) -> SegmentId {
        let stem = if kind == Kind::Events { "events" } else { "keyframes" };
        let path = self.folder.join(format!("{stem}.{:06}.chunks", self.series[kind as usize].begun));
        let id = self.add_segment(Segment { path, ids: first_id..u64::MAX, claims: 1, ..Segment::default() });
        let series = &mut self.series[kind as usize];
        series.begun += 1;
        series.by_first_id.insert(first_id, id);
        if let Some(ended) = series.latest.replace(id) {
            self.segments.entry(ended).and_modify(|segment| segment.ids.end = first_id);
            self.release(ended);
        }
        id
    }

    fn take(&mut self, claim: u64, id: SegmentId) {
        let (Some(claim), Some(segment)) = (self.claims.get_mut(&claim), self.segments.get_mut(&id)) else { return };
        segment.claims += u32::from(claim.segments.insert(id));
        if claim.priority > segment.priority {
            segment.priority = claim.priority;
            self.chores.to_mark.push((segment.path.clone(), claim.priority));
        }
    }

    fn release(&mut self, id: SegmentId) {
        self.segments.entry(id).and_modify(|segment| segment.claims -= 1);
        if self.segments.get(&id).is_some_and(|segment| segment.claims == 0)
            && let Some(segment) = self.segments.remove(&id)
        {
            *if segment.is_earlier { &mut self.earlier_bytes } else { &mut self.own_bytes } -= segment.bytes;
            for series in self.series.iter_mut().filter(|it| it.by_first_id.get(&segment.ids.start) == Some(&id)) {
                series.by_first_id.remove(&segment.ids.start);
            }
            self.chores.to_delete.push(segment.path);
        }
    }

    /// Those that are left, latest first.
    fn holding(&self, kind: Kind, ids: Range<u64>) -> impl Iterator<Item = SegmentId> {
        let begun = self.series[kind as usize].by_first_id.range(..ids.end).rev().map(|(_, &id)| id);
        begun.take_while(move |id| self.segments[id].ids.end > ids.start)
    }

    fn bytes_of<'a>(&self, segments: impl IntoIterator<Item = &'a SegmentId>) -> u64 {
        segments.into_iter().map(|id| self.segments[id].bytes).sum()
    }
}

/// What the recording thread tells.
impl Retention {
    pub fn begin_events(&mut self, first_event: u64) {
        let (segment, claim) = (self.begin_segment(Kind::Events, first_event), self.add_claim(Claim::default()));
        self.routine = [self.routine[1], Some(claim)];
        [claim].into_iter().chain(self.keyframe).for_each(|claim| self.take(claim, segment));
    }

    pub fn begin_values(&mut self, first_block: u64) {
        self.begin_segment(Kind::Values, first_block);
        self.latest_value_bytes = 0;
    }

    pub fn values_are_full(&self) -> bool {
        self.latest_value_bytes >= self.share.segment_bytes()
    }

    /// The bytes of the values that go with the latest segment of events, and with no keyframe.
    pub fn fed_bytes(&self) -> u64 {
        self.routine[1].map_or(0, |claim| self.claims[&claim].value_bytes)
    }

    fn use_values(&mut self, segment: SegmentId, bytes: u64) {
        if let Some(claim) = self.keyframe.or(self.routine[1]) {
            self.take(claim, segment);
            self.claims.entry(claim).and_modify(|claim| claim.value_bytes += bytes);
        }
    }

    pub fn add_values(&mut self, bytes: u64) {
        self.latest_value_bytes += bytes;
        self.series[Kind::Values as usize].latest.into_iter().for_each(|segment| self.use_values(segment, bytes));
    }

    /// Claims an old block, unless it is gone or would hold on to too much else.
    pub fn reuse_block(&mut self, block: u64, bytes: u64) -> bool {
        let segment = self.holding(Kind::Values, block..block + 1).next();
        let claim = self.keyframe.or(self.routine[1]).and_then(|claim| self.claims.get_mut(&claim));
        let (Some(segment), Some(claim)) = (segment, claim) else { return false };
        if !claim.segments.contains(&segment) {
            if claim.unused_bytes > self.share.unused_bytes() {
                return false;
            }
            claim.unused_bytes += self.segments[&segment].bytes;
        }
        claim.unused_bytes = claim.unused_bytes.saturating_sub(bytes);
        self.use_values(segment, bytes);
        true
    }

    /// Until [`Retention::end_keyframe`], new segments and reused blocks are this keyframe's.
    pub fn begin_keyframe(&mut self, first_event: u64, priority: Priority) {
        let claim = self.add_claim(Claim { priority, keyframe: Some(first_event..u64::MAX), ..Claim::default() });
        self.keyframe = Some(claim);
        if self.latest_value_bytes > MOST_SHARED_BYTES {
            self.latest_value_bytes = self.latest_value_bytes.max(self.share.segment_bytes());
        }
        Vec::from_iter(self.holding(Kind::Events, first_event..u64::MAX))
            .into_iter()
            .for_each(|segment| self.take(claim, segment));
    }

    pub fn end_keyframe(&mut self, end_event: u64) {
        let claim = self.keyframe.take().and_then(|claim| self.claims.get_mut(&claim));
        claim.and_then(|claim| claim.keyframe.as_mut()).into_iter().for_each(|events| events.end = end_event);
    }

    fn raise(&mut self, number: u64, priority: Priority) {
        if let Some(claim) = self.claims.get_mut(&number).filter(|claim| claim.priority < priority) {
            claim.priority = priority;
            claim.segments.clone().into_iter().for_each(|segment| self.take(number, segment));
        }
    }

    /// Raises the priority of the keyframe that has this event.
    pub fn hold_keyframe(&mut self, event: u64, priority: Priority) {
        let found =
            self.claims.iter().rfind(|(_, claim)| claim.keyframe.as_ref().is_some_and(|it| it.contains(&event)));
        found.map(|(&number, _)| number).into_iter().for_each(|number| self.raise(number, priority));
    }

    /// Makes a failure's of all that may explain one.
    pub fn hold_all_wanted(&mut self) {
        let wanted = self.claims.range(FIRST_OWN_CLAIM..).filter(|(_, claim)| claim.priority == Priority::Wanted);
        Vec::from_iter(wanted.map(|(&number, _)| number))
            .into_iter()
            .for_each(|number| self.raise(number, Priority::Failure));
    }

    /// Claims as many of these events as is fair, from the last one back.
    pub fn hold_events(&mut self, events: Range<u64>, priority: Priority) {
        let mut bytes = 0;
        let fits = |id: &SegmentId| {
            bytes += self.segments[id].bytes;
            bytes - self.segments[id].bytes < self.share.evidence_bytes()
        };
        let segments: BTreeSet<_> = self.holding(Kind::Events, events).take_while(fits).collect();
        let latest = self.claims.values().next_back();
        if !latest.is_some_and(|latest| latest.priority >= priority && latest.segments.is_superset(&segments)) {
            let claim = self.add_claim(Claim { priority, ..Claim::default() });
            segments.into_iter().for_each(|segment| self.take(claim, segment));
        }
    }

    /// The segment that a chunk which has just been sealed goes to.
    pub fn assign(&mut self, kind: Kind) -> SegmentId {
        let latest = self.series[kind as usize].latest.unwrap_or_default();
        self.segments.entry(latest).and_modify(|segment| {
            segment.claims += 1;
            segment.unwritten_chunks += 1;
        });
        latest
    }
}

/// What the writing thread tells.
impl Retention {
    /// Counts a chunk that is about to be written, and gives its file.
    pub fn add_chunk(&mut self, id: SegmentId, bytes: u64) -> PathBuf {
        let segment = self.segments.entry(id).or_default();
        (segment.bytes, segment.is_synced) = (segment.bytes + bytes, false);
        self.own_bytes += bytes;
        segment.path.clone()
    }

    pub fn chunk_is_written(&mut self, id: SegmentId) {
        self.segments.entry(id).and_modify(|segment| segment.unwritten_chunks -= 1);
        self.release(id);
    }

    /// A segment's path and size, if it is still there.
    pub fn file(&self, id: SegmentId) -> Option<(PathBuf, u64)> {
        self.segments.get(&id).map(|segment| (segment.path.clone(), segment.bytes))
    }

    /// Makes room for a second copy of a segment, and holds on to it until [`Retention::end_replacing`].
    pub fn begin_replacing(&mut self, id: SegmentId, bytes: u64) -> Chores {
        self.add_chunk(id, bytes);
        self.segments.entry(id).and_modify(|segment| segment.claims += 1);
        self.make_room()
    }

    pub fn end_replacing(&mut self, id: SegmentId, freed_bytes: u64) {
        self.segments.entry(id).and_modify(|segment| segment.bytes -= freed_bytes);
        self.own_bytes -= freed_bytes;
        self.release(id);
    }

    /// The files of failures that have changed since this was last asked.
    pub fn take_unsynced(&mut self) -> Vec<PathBuf> {
        let of_failures = self.segments.values_mut().filter(|it| it.priority >= Priority::Failure && it.bytes > 0);
        of_failures.filter_map(|it| (!std::mem::replace(&mut it.is_synced, true)).then(|| it.path.clone())).collect()
    }

    /// Takes each other rank to have written as much as this one.
    pub fn disk_has_free(&mut self, bytes: u64) {
        let trace_bytes = self.own_bytes.saturating_mul(self.share.ranks).saturating_add(self.earlier_bytes);
        self.share.room_bytes = bytes.saturating_add(trace_bytes);
    }

    /// This rank's part of what only a failure of its own, or the latest ops, may take the place of.
    pub fn earlier_failure_bytes(&self) -> u64 {
        let claims =
            self.claims.range(..FIRST_OWN_CLAIM).filter(|(_, claim)| claim.priority == Priority::EarlierFailure);
        self.bytes_of(claims.flat_map(|(_, claim)| &claim.segments)) / self.share.ranks
    }

    /// Counts bytes that are never deleted.
    pub fn add_lasting(&mut self, bytes: u64) {
        self.own_bytes += bytes;
        self.own_lasting_bytes += bytes;
    }

    /// What no rotation can take from this rank's share.
    pub fn lasting_bytes(&self) -> u64 {
        let kept = self.claims.values().filter(|claim| claim.priority == Priority::FirstFailure);
        let segments: BTreeSet<_> = kept.flat_map(|claim| &claim.segments).collect();
        self.own_lasting_bytes + self.earlier_lasting_bytes / self.share.ranks + self.bytes_of(segments)
    }

    /// Every rank answers for an equal part of the earlier attempts, and deletes their files in the same order. So
    /// the whole trace is within its size though no rank knows what the others have written.
    pub fn is_overfull(&self) -> bool {
        self.own_bytes + self.earlier_bytes / self.share.ranks > self.share.usable_bytes()
    }

    fn first_recent_claim(&self) -> u64 {
        let routine =
            self.claims.range(FIRST_OWN_CLAIM..).rev().filter(|(_, claim)| claim.priority == Priority::Routine);
        let (mut seen, mut bytes) = (BTreeSet::new(), 0);
        let recent = routine.take_while(|(_, claim)| {
            bytes += self.bytes_of(claim.segments.iter().filter(|&&id| seen.insert(id)));
            bytes <= self.share.recent_bytes()
        });
        recent.last().map_or(u64::MAX, |(&number, _)| number)
    }

    fn lowest_first(&self) -> Vec<u64> {
        let first_recent = self.first_recent_claim();
        let ranked = self.claims.iter().map(|(&number, claim)| match claim.priority {
            Priority::Routine if number >= first_recent => (Priority::Recent, number),
            priority => (priority, number),
        });
        let mut ranked: Vec<_> = ranked.filter(|&(priority, _)| priority < Priority::FirstFailure).collect();
        ranked.sort_unstable();
        ranked.into_iter().map(|(_, number)| number).collect()
    }

    fn can_go(&self, claim: u64) -> bool {
        // Dropping a claim on what is not written yet would free nothing.
        let is_awaited =
            |segment: &Segment| segment.unwritten_chunks > 0 && segment.claims == segment.unwritten_chunks + 1;
        !self.routine.contains(&Some(claim))
            && self.keyframe != Some(claim)
            && !self.claims[&claim].segments.iter().any(|id| is_awaited(&self.segments[id]))
    }

    pub fn make_room(&mut self) -> Chores {
        for number in if self.is_overfull() { self.lowest_first() } else { Vec::new() } {
            if self.is_overfull()
                && self.can_go(number)
                && let Some(claim) = self.claims.remove(&number)
            {
                self.unreplayable.extend(claim.attempt.filter(|_| claim.priority == Priority::EarlierFailure));
                claim.segments.into_iter().for_each(|segment| self.release(segment));
            }
        }
        std::mem::take(&mut self.chores)
    }
}
