//! Writing the chosen parts of a rank as one file.

use super::privacy::Scrubber;
use super::reduce::Reduced;
use crate::memory::Inventory;
use gradtape_recorder::format::*;
use gradtape_recorder::read::{Keyframe, Rank};
use gradtape_recorder::write::Pack;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::collections::hash_map::Entry;
use std::io::{self, Write};
use std::ops::Range;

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
    pub no_values: bool,
}

/// What went into a report, for telling its user.
#[derive(Default)]
pub(super) struct Written {
    pub ops: u64,
    pub source_lines: u64,
    pub marks: u64,
    pub value_bytes: u64,
}

/// The file name of a command's first word, which is in quotes if it has a space.
fn program_of(command: &str) -> &str {
    let first = command.strip_prefix('\'').map_or(command.split(' ').next(), |quoted| quoted.split("' ").next());
    first.and_then(|path| path.trim_end_matches('\'').rsplit(['/', '\\']).next()).unwrap_or_default()
}

struct Packer<'a, W> {
    rank: &'a Rank,
    contents: &'a Contents<'a>,
    pack: Pack<W>,
    scrubber: Scrubber,
    /// Sites, stacks and labels that some record names.
    named: FxHashSet<NameId>,
    steps: FxHashSet<u64>,
    written: Written,
}

impl<W: Write> Packer<'_, W> {
    fn event(&mut self, id: EventId, mut event: Event) -> io::Result<()> {
        if let Event::Op(op) = &mut event {
            let inputs = op.inputs.iter().map(|input| input.tensor.label);
            self.named
                .extend(inputs.chain(op.outputs.iter().map(|output| output.tensor.label)).flatten().chain([op.site]));
            self.named.extend(op.collective.map(|collective| collective.group));
            op.error.iter_mut().for_each(|error| self.scrubber.scrub(error));
            if self.contents.no_values || self.contents.is_for_memory {
                op.inputs.iter_mut().for_each(|input| input.sample = None);
            }
            if self.contents.is_for_memory {
                op.result = op.result.and(Some(Arg::None));
                op.inputs.iter_mut().for_each(|input| input.stats = None);
                op.outputs.iter_mut().for_each(|output| output.stats = None);
            }
            self.written.ops += 1;
        }
        self.steps.insert(self.rank.steps.step_of(id));
        self.pack.add_event(id, event)
    }

    fn events(&mut self) -> io::Result<()> {
        let (rank, contents) = (self.rank, self.contents);
        let ranged = contents.ranges.iter().map(|range| rank.events(range.clone())).kmerge_by(|a, b| a.0 < b.0);
        let single = contents.events.iter().filter_map(|&id| Some((id, rank.event(id)?)));
        let mut all = ranged.merge_by(single, |a, b| a.0 < b.0).dedup_by(|a, b| a.0 == b.0);
        all.try_for_each(|(id, event)| self.event(id, (*event).clone()))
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
                    let (KeyframeRecord::Value(Value { blocks, .. }) | KeyframeRecord::Generator { blocks, .. }) =
                        &mut record;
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

    fn specimen(&mut self, reduced: &Reduced, step: u64) -> io::Result<Specimen> {
        let specimen = &reduced.specimen;
        let (first_event, end_event) = (specimen.first_event, specimen.end_event());
        for (id, event) in (first_event.0..).zip(&specimen.events) {
            self.event(EventId(id), event.clone())?;
        }
        self.keyframe(first_event..end_event, &reduced.settings, |this| {
            for (storage, before, bytes) in specimen.values.iter().cloned() {
                let blocks = bytes.chunks(BLOCK_BYTES).map(|block| this.block(block.to_vec())).try_collect()?;
                let value = Value { before, storage, offset: 0, bytes: bytes.len() as u64, blocks };
                this.pack.append(&KeyframeRecord::Value(value))?;
            }
            Ok(())
        })?;
        let (source, synthetic) = (reduced.prover.name().to_owned(), reduced.is_synthetic);
        Ok(Specimen { first_event, witness: EventId(end_event.0 - 1), step, source, synthetic })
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
                self.pack.append(&Summary::Pass(Pass { first_event, ops_so_far, ..numbered.pass.clone() }))?;
                (first_event, latest) = (end_event, index);
            }
        }
        Ok(())
    }

    fn record(&mut self, mut record: Summary) -> io::Result<()> {
        let (scrubber, named) = (&self.scrubber, &mut self.named);
        match &mut record {
            Summary::Start(start) => start.harmless.iter_mut().for_each(|place| scrubber.scrub(place)),
            Summary::Environment(facts) => {
                // Arguments are where paths, hosts and tokens usually are.
                facts.entry("command".to_owned()).and_modify(|command| *command = program_of(command).to_owned());
                facts.retain(|name, _| !name.ends_with(".uuid"));
                facts.values_mut().for_each(|value| scrubber.scrub(value));
            }
            Summary::Note { text } => scrubber.scrub(text),
            Summary::Mark { text, .. } => {
                scrubber.scrub(text);
                self.written.marks += 1;
            }
            Summary::Error(raised) => {
                scrubber.scrub(&mut raised.message);
                named.extend(raised.stack);
            }
            Summary::Harm(Harm { site, value, .. }) => named.extend(value.label.into_iter().chain([*site])),
            Summary::Skip(skip) => named.extend(skip.value.label),
            Summary::NearMiss(near) => _ = named.insert(near.site),
            Summary::Census(census) => {
                named.extend(
                    census.alive.iter().flat_map(|it| [it.site, it.tensor.as_ref().and_then(|it| it.label)]).flatten(),
                );
            }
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
                Summary::Variable(_) => contents.is_for_memory,
                _ => false,
            };
            if is_kept {
                self.record(record.clone())?;
            }
        }
        contents.symptoms.iter().try_for_each(|symptom| self.record(symptom.clone()))?;
        self.passes()
    }

    fn names(&mut self) -> io::Result<()> {
        let names = &self.rank.names;
        let mut waiting: Vec<_> = self.named.iter().copied().collect();
        while let Some(id) = waiting.pop() {
            let more = match names.get(id) {
                Some(Name::Site(site)) => {
                    [Some(site.op), Some(site.stack), site.module, site.forward].into_iter().flatten().collect()
                }
                Some(Name::Stack(frames)) => frames.clone(),
                _ => Vec::new(),
            };
            waiting.extend(more.into_iter().filter(|&id| self.named.insert(id)));
        }
        let kept = names.all().filter(|(id, name)| self.named.contains(id) || matches!(name, Name::Text(_)));
        for (id, mut name) in kept.map(|(id, name)| (id, name.clone())).sorted_by_key(|(id, _)| *id) {
            match &mut name {
                Name::Text(text) => self.scrubber.scrub(text),
                Name::Frame(frame) => {
                    self.scrubber.scrub_frame(frame);
                    self.written.source_lines += u64::from(!frame.library);
                }
                _ => {}
            }
            self.pack.add(id.0.into(), &name)?;
        }
        Ok(())
    }
}

impl Contents<'_> {
    /// `step` is where the failure began.
    pub fn write(&self, rank: &Rank, step: u64, file: impl Write) -> io::Result<Written> {
        let (pack, scrubber) = (Pack::new(file, 0, rank.number)?, Scrubber::new(rank));
        let (named, steps, written) = Default::default();
        let mut packer = Packer { rank, contents: self, pack, scrubber, named, steps, written };
        packer.events()?;
        packer.recorded_keyframes()?;
        let specimen = self.reduced.map(|reduced| packer.specimen(reduced, step)).transpose()?;
        packer.summary()?;
        packer.record(Summary::Report(Report { specimen }))?;
        packer.names()?;
        let mut gave_up =
            rank.end.as_ref().map_or(Some("it was killed, or is still going".to_owned()), |end| end.gave_up.clone());
        gave_up.iter_mut().for_each(|reason| packer.scrubber.scrub(reason));
        packer.pack.finish(rank.end_event(), gave_up).map(|_| packer.written)
    }
}
