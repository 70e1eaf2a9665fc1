//! Writing the chosen parts of a rank as one file.

use super::privacy::{Scrubber, shown_frames, without_tensors};
use super::reduce::Reduced;
use super::rounding::{Rounding, round_pass};
use crate::Node;
use crate::diagnose::parameter_counts;
use crate::memory::Inventory;
use crate::words::{SHARED_DIGITS, nearest};
use gradtape_recorder::format::*;
use gradtape_recorder::read::{Keyframe, Rank};
use gradtape_recorder::write::Pack;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;

/// A longer history keeps this many of its latest passes, and as many from all over.
const PASSES_KEPT: usize = 1000;
const MOST_REMARKS: usize = 200;
const BLOCK_BYTES: usize = 4 << 20;

/// What a report takes from its trace.
#[derive(Clone, Default)]
pub(super) struct Contents<'a> {
    pub symptoms: &'a [Summary],
    pub events: BTreeSet<EventId>,
    pub ranges: Vec<Range<EventId>>,
    /// The ranges are there for their allocations: they get a census, and no statistics.
    pub is_for_memory: bool,
    pub keyframes: &'a [Keyframe],
    pub reduced: Option<&'a Reduced>,
    /// The op where the failure began.
    pub guilty: Option<EventId>,
    /// The run's own numbers may go in.
    pub has_values: bool,
    /// It is about a run that does not learn, and has the counts of its parameters.
    pub has_counts: bool,
    /// The last event of the spike that it is about.
    pub spike: Option<EventId>,
}

/// What went into a report, for telling its user.
#[derive(Default)]
pub(super) struct Written {
    pub ops: u64,
    pub source_lines: u64,
    pub marks: u64,
    pub value_bytes: u64,
}

fn names_of(tensor: &Tensor) -> impl Iterator<Item = NameId> + use<> {
    tensor.label.into_iter().chain(tensor.device)
}

struct Packer<'a, W> {
    rank: &'a Rank,
    contents: &'a Contents<'a>,
    pack: Pack<W>,
    scrubber: &'a Scrubber,
    /// `None` if the run's own numbers may go in.
    rounding: Option<Rounding>,
    /// Those that some record names.
    named: FxHashSet<NameId>,
    steps: FxHashSet<u64>,
    written: Written,
}

impl<W: Write> Packer<'_, W> {
    fn message(&self, text: &mut String) {
        if self.rounding.is_some() {
            *text = without_tensors(text);
        }
        self.scrubber.scrub(text);
    }

    fn event(&mut self, id: EventId, mut event: Event) -> io::Result<()> {
        match &mut event {
            Event::Op(op) => {
                let tensors = op.inputs.iter().map(|input| &input.tensor).chain(op.outputs.iter().map(|it| &it.tensor));
                self.named.extend(tensors.flat_map(names_of).chain([op.site]));
                self.named.extend(op.args.iter().filter_map(Arg::name).chain(op.collective.map(|it| it.group)));
                op.error.iter_mut().for_each(|error| self.message(error));
                self.written.ops += 1;
            }
            Event::Storage { device, .. } | Event::Allocator(AllocatorEvent { device, .. }) => {
                self.named.extend(*device)
            }
            Event::Resize { .. } | Event::Free { .. } => {}
            // Which samples a run has seen is the user's.
            Event::Samples(_) => return Ok(()),
        }
        self.steps.insert(self.rank.steps.step_of(id));
        self.pack.add_event(id, event)
    }

    fn recorded_event(&mut self, id: EventId, event: Arc<Event>) -> io::Result<()> {
        let Some(node) = Node::new(self.rank, id, Arc::clone(&event)) else { return self.event(id, (*event).clone()) };
        let (mut op, is_guilty) = ((*node).clone(), self.contents.guilty == Some(id));
        if self.contents.is_for_memory {
            op.result = op.result.and(Some(Arg::None));
            op.inputs.iter_mut().for_each(|input| (input.stats, input.sample) = (None, None));
            op.outputs.iter_mut().for_each(|output| output.stats = None);
        } else if is_guilty {
            op.inputs.iter_mut().enumerate().for_each(|(index, input)| input.stats = node.input_stats(index));
        }
        self.rounding.iter_mut().for_each(|rounding| rounding.op(&mut op, &self.rank.names, is_guilty));
        self.event(id, Event::Op(op))
    }

    fn events(&mut self) -> io::Result<()> {
        let (rank, contents) = (self.rank, self.contents);
        let ranged = contents.ranges.iter().map(|range| rank.events(range.clone())).kmerge_by(|a, b| a.0 < b.0);
        let single = contents.events.iter().filter_map(|&id| Some((id, rank.event(id)?)));
        let mut all = ranged.merge_by(single, |a, b| a.0 < b.0).dedup_by(|a, b| a.0 == b.0);
        all.try_for_each(|(id, event)| self.recorded_event(id, event))
    }

    fn keyframe(
        &mut self,
        events: Range<EventId>,
        settings: &Facts,
        write_records: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        let (first_record, reason, settings) =
            (self.pack.next_id(Stream::Keyframes), "report".to_owned(), settings.clone());
        write_records(self)?;
        let start = KeyframeStart { first_event: events.start, first_record, reason, settings, spare: false };
        self.pack.append(&Summary::KeyframeStart(start))?;
        let end_record = self.pack.next_id(Stream::Keyframes);
        self.pack.append(&Summary::KeyframeEnd { end_event: events.end, end_record, runs_on: false }).map(drop)
    }

    fn block(&mut self, bytes: Vec<u8>) -> io::Result<u64> {
        self.written.value_bytes += bytes.len() as u64;
        self.pack.append(&Block(bytes))
    }

    fn recorded_keyframes(&mut self) -> io::Result<()> {
        let (rank, mut moved) = (self.rank, FxHashMap::default());
        for keyframe in self.contents.keyframes {
            self.keyframe(keyframe.events.clone(), &keyframe.settings, |this| {
                for mut record in rank.keyframe_records(keyframe) {
                    let blocks = record.blocks_mut();
                    for old in std::mem::take(blocks) {
                        blocks.push(match moved.entry(old) {
                            Entry::Occupied(known) => *known.get(),
                            Entry::Vacant(new) => {
                                let Some(bytes) = rank.block(old) else { break };
                                *new.insert(this.block(bytes)?)
                            }
                        });
                    }
                    this.pack.append(&record)?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn reproducer(&mut self, reduced: &Reduced, step: u64) -> io::Result<Reproducer> {
        let reproducer = &reduced.reproducer;
        let (first_event, end_event) = (reproducer.first_event, reproducer.end_event());
        for (id, event) in (first_event.0..).zip(&reproducer.events) {
            self.event(EventId(id), event.clone())?;
        }
        self.keyframe(first_event..end_event, &reduced.settings, |this| {
            for (storage, before, bytes) in reproducer.values.iter().cloned() {
                let blocks = bytes.chunks(BLOCK_BYTES).map(|block| this.block(block.to_vec())).try_collect()?;
                let value = Value { before, storage, offset: 0, bytes: bytes.len() as u64, blocks };
                this.pack.append(&KeyframeRecord::Value(value))?;
            }
            Ok(())
        })?;
        let (source, synthetic) = (reduced.prover.name().to_owned(), reduced.is_synthetic);
        Ok(Reproducer { first_event, witness: EventId(end_event.0 - 1), step, source, synthetic })
    }

    /// Steps keep their numbers, since each update has its count.
    fn passes(&mut self) -> io::Result<()> {
        let passes = self.rank.steps.passes();
        let (recent, stride) = (passes.len().saturating_sub(PASSES_KEPT), passes.len().div_ceil(PASSES_KEPT).max(1));
        let (mut first_event, mut latest) = (EventId(0), 0);
        for (index, numbered) in passes.iter().enumerate() {
            let is_near = [0, 1].iter().any(|ahead| self.steps.contains(&numbered.step.saturating_add(*ahead)));
            if index >= recent || is_near || index == 0 || (numbered.ends_step && index >= latest + stride) {
                let (end_event, ops_so_far) = (numbered.pass.end_event, numbered.pass.ops_so_far);
                let ops_so_far = if index + 1 == passes.len() { self.rank.op_count() } else { ops_so_far };
                self.record(Summary::Pass(Pass { first_event, ops_so_far, ..numbered.pass.clone() }))?;
                (first_event, latest) = (end_event, index);
            }
        }
        Ok(())
    }

    fn record(&mut self, mut record: Summary) -> io::Result<()> {
        let scrubber = self.scrubber;
        match &mut record {
            Summary::Start(start) => {
                (start.job, start.pid, start.private_names) = Default::default();
                start.harmless.iter_mut().for_each(|place| scrubber.scrub(place));
            }
            Summary::Environment(facts) => scrubber.scrub_environment(facts),
            Summary::Note { text } => scrubber.scrub(text),
            Summary::Mark { text, .. } => {
                self.message(text);
                self.written.marks += 1;
            }
            Summary::Error(raised) => {
                self.message(&mut raised.message);
                let devices = [raised.memory.as_ref().map(|it| it.device), raised.device.as_ref().map(|it| it.device)];
                self.named.extend(devices.into_iter().flatten().flatten().chain(raised.stack));
            }
            Summary::Exit(exit) => self.named.extend(exit.stack.into_iter().chain(exit.running)),
            Summary::Harm(Harm { site, value, .. }) => self.named.extend(names_of(value).chain([*site])),
            Summary::Skip(skip) => self.named.extend(names_of(&skip.value)),
            Summary::RunAgain(run) => {
                self.named.extend(run.results.iter().flatten().flat_map(names_of));
                self.named.extend(run.repeat.iter().flat_map(|repeat| &repeat.sites));
            }
            Summary::Parameters(counts) => {
                self.named.extend(counts.parameters.iter().flat_map(|it| [it.label, it.used, it.cleared]).flatten());
                self.named.extend(counts.holders.iter().flat_map(|it| [it.made, it.step]).flatten());
            }
            Summary::NearMiss(near) => _ = self.named.insert(near.site),
            Summary::Pass(pass) => self.named.extend(pass.memory.iter().flat_map(|usage| usage.device)),
            Summary::Census(census) => {
                self.named.extend(census.alive.iter().flat_map(|alive| [alive.site, alive.device]).flatten());
                self.named.extend(census.alive.iter().flat_map(|alive| &alive.tensor).flat_map(names_of));
                self.named.extend(census.allocator.iter().flat_map(|step| step.device));
            }
            _ => {}
        }
        match (&mut self.rounding, &mut record) {
            (Some(_), Summary::Pass(pass)) => round_pass(pass),
            (Some(_), Summary::Parameters(it)) => {
                it.parameters.iter_mut().for_each(|it| it.gradient_rms = nearest(it.gradient_rms))
            }
            (Some(_), Summary::Spike(spike)) => {
                for Leap { value, usual } in spike.loss.iter_mut().chain(&mut spike.gradient_norm) {
                    (*value, *usual) = (nearest(*value), nearest(*usual));
                }
            }
            (Some(_), Summary::NearMiss(near)) => near.share = nearest(near.share),
            (Some(rounding), Summary::Mismatch { digest, .. }) => *digest = rounding.digest(*digest),
            _ => {}
        }
        self.pack.append(&record).map(drop)
    }

    fn summary(&mut self) -> io::Result<()> {
        let (rank, contents) = (self.rank, self.contents);
        self.record(Summary::Start(rank.start.clone()))?;
        self.record(Summary::Environment(rank.environment.clone()))?;
        if let Some(range) = contents.ranges.first().filter(|range| contents.is_for_memory && range.start.0 > 0) {
            self.record(Summary::Census(Inventory::at(rank, range.start).census()))?;
        }
        let is_remark = |record: &Summary| matches!(record, Summary::Mark { .. } | Summary::NearMiss(_));
        let mut too_many = rank.summary.iter().filter(|record| is_remark(record)).count().saturating_sub(MOST_REMARKS);
        for record in &rank.summary {
            let is_kept = match record {
                Summary::Mark { .. } | Summary::NearMiss(_) if too_many > 0 => {
                    too_many -= 1;
                    false
                }
                Summary::Optimizer(optimizer) => (optimizer.id as usize) < MOST_REMARKS,
                Summary::Mark { .. } | Summary::NearMiss(_) | Summary::Note { .. } => true,
                Summary::Sighting(sighting) => self.named.contains(&sighting.site),
                Summary::RunAgain(run) => contents.has(run.call),
                Summary::Spike(spike) => {
                    contents.spike.is_some_and(|last| spike.before.0.checked_sub(1) == Some(last.0))
                }
                Summary::Variable(_) => contents.is_for_memory,
                _ => false,
            };
            if is_kept {
                self.record(record.clone())?;
            }
        }
        if let Some(counts) = parameter_counts(rank).filter(|_| contents.has_counts) {
            self.record(Summary::Parameters(counts.clone()))?;
        }
        contents.symptoms.iter().try_for_each(|symptom| self.record(symptom.clone()))?;
        self.passes()
    }

    fn shown_frames(&self) -> FxHashSet<&Frame> {
        let names = &self.rank.names;
        let stacks =
            self.named.iter().flat_map(|&id| [Vec::from_iter(names.site_frames(id)), names.frames(id).collect()]);
        stacks.flat_map(|frames| shown_frames(&frames)).flatten().collect()
    }

    fn names(&mut self) -> io::Result<()> {
        let names = &self.rank.names;
        let shown = FxHashSet::from_iter(self.shown_frames().into_iter().cloned());
        let mut waiting: Vec<_> = self.named.iter().copied().collect();
        while let Some(id) = waiting.pop() {
            let more = match names.get(id) {
                Some(Name::Site(site)) => {
                    [Some(site.op), Some(site.stack), site.module, site.node, site.forward, site.called]
                        .into_iter()
                        .flatten()
                        .collect()
                }
                Some(Name::Stack(frames)) => frames.clone(),
                Some(Name::Op(def)) => def.graph.into_iter().collect(),
                Some(Name::Graph(graph)) if self.contents.is_for_memory => {
                    graph.results.iter().filter_map(|&at| Some(graph.nodes.get(at? as usize)?.site)).collect()
                }
                _ => Vec::new(),
            };
            waiting.extend(more.into_iter().filter(|&id| self.named.insert(id)));
        }
        for (id, mut name) in self.named.iter().sorted().filter_map(|&id| Some((id, names.get(id)?.clone()))) {
            match &mut name {
                Name::Text(text) => self.message(text),
                // Only an account of memory asks where each of its results was made.
                Name::Graph(graph) if !self.contents.is_for_memory => (graph.nodes, graph.results) = Default::default(),
                Name::Frame(frame) => {
                    if !shown.contains(frame) {
                        frame.source.clear();
                    }
                    self.scrubber.scrub_frame(frame);
                    self.written.source_lines += u64::from(!frame.library && !frame.source.is_empty());
                }
                _ => {}
            }
            self.pack.add(id.0.into(), &name)?;
        }
        Ok(())
    }
}

impl Contents<'_> {
    fn has(&self, event: EventId) -> bool {
        self.events.contains(&event) || self.ranges.iter().any(|range| range.contains(&event))
    }

    /// `step` is where the failure began.
    pub fn write(&self, rank: &Rank, scrubber: &Scrubber, step: u64, file: impl Write) -> io::Result<Written> {
        let (pack, rounding) = (Pack::new(file, 0, rank.number)?, (!self.has_values).then(Rounding::default));
        let (named, steps, written) = Default::default();
        let mut packer = Packer { rank, contents: self, pack, scrubber, rounding, named, steps, written };
        packer.events()?;
        packer.recorded_keyframes()?;
        let reproducer = self.reduced.map(|reduced| packer.reproducer(reduced, step)).transpose()?;
        packer.summary()?;
        packer.record(Summary::Report(Report { reproducer, digits: (!self.has_values).then_some(SHARED_DIGITS) }))?;
        packer.names()?;
        let mut gave_up = match &rank.end {
            None if rank.exit().is_none() => Some("it was killed, or is still going".to_owned()),
            end => end.as_ref().and_then(|end| end.gave_up.clone()),
        };
        gave_up.iter_mut().for_each(|reason| scrubber.scrub(reason));
        packer.pack.finish(rank.end_event(), gave_up).map(|_| packer.written)
    }
}
