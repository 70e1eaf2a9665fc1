//! A place in a keyframe, up to which a backend has run.

use super::plan::{computes, keyframe_holding, no_keyframe};
use super::{Backend, EngineBackend, Outcome, Ready};
use crate::describe::{StatsFacts, device_name};
use crate::{Error, Framework, Node, unanswerable};
use gradtape_kernels::{Class, Layout, View};
use gradtape_ops::Special;
use gradtape_recorder::format::*;
use gradtape_recorder::read::{Keyframe, Rank};
use gradtape_recorder::record::Intervals;
use rustc_hash::{FxHashMap, FxHashSet};

/// Ops to look at when finding out which device a keyframe is on.
const OPS_SAMPLED: usize = 256;
const MOST_GENERATOR_BLOCKS: usize = 8;

const RECEIVED: &str = "the trace has what the other ranks sent";

/// What became of an op that computes something.
pub(super) enum Execution {
    /// Its outputs' statistics, or the error that it raised.
    Ran(Result<Vec<Option<StatsFacts>>, String>),
    /// Another framework drew its random numbers, and the trace has them.
    Drawn,
    /// It is a call of compiled code, or puts its outputs in place, and the ops that it was run again as gave those.
    Opened,
    /// It did not run, for this reason, and the trace has its outputs.
    Substituted(String),
    Skipped(String),
}

/// One tensor of an op, by its place among the inputs or the outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Input(usize),
    Output(usize),
}

pub struct Cursor {
    events: std::ops::Range<EventId>,
    next: EventId,
    /// Latest first, so that the next to load is last.
    values: Vec<Value>,
    /// When each storage that has any is last loaded.
    last_loaded: FxHashMap<EventId, EventId>,
    generators: FxHashMap<EventId, Vec<u64>>,
    masks: FxHashMap<EventId, Vec<u64>>,
    /// The bytes of each storage that the backend has.
    known: FxHashMap<EventId, Intervals>,
    /// Each rank that an all-gather has needed, and how far its keyframe has run.
    senders: FxHashMap<u32, (Option<Cursor>, EngineBackend)>,
    /// It is a sender's, whose shards are only copied and cast on their way.
    only_copies: bool,
    /// The results of all-gathers that lack a rank's part.
    ungathered: FxHashSet<EventId>,
}

impl Cursor {
    pub(super) fn begin(rank: &Rank, keyframe: &Keyframe, backend: &mut dyn Backend) -> Result<(Cursor, Ready), Error> {
        let (mut values, mut generators, mut masks) = (Vec::new(), FxHashMap::default(), FxHashMap::default());
        for record in rank.keyframe_records(keyframe) {
            match record {
                KeyframeRecord::Value(value) => values.push(value),
                KeyframeRecord::Generator { op, blocks } => _ = generators.insert(op, blocks),
                KeyframeRecord::Mask { op, blocks } => _ = masks.insert(op, blocks),
            }
        }
        values.sort_by_key(|value| value.before);
        let last_loaded = values.iter().map(|value| (value.storage, value.before)).collect();
        values.reverse();
        let mut ops = Node::all_in(rank, keyframe.events.clone()).take(OPS_SAMPLED);
        let device = ops.find_map(|node| node.outputs.iter().find_map(|output| output.tensor.device));
        let mut ready = backend.begin(&rank.environment, &keyframe.settings, device_name(rank, device))?;
        ready.is_other_framework = Framework::behind(rank, keyframe.events.start) != backend.framework();
        let events = keyframe.events.clone();
        let (next, (known, senders, only_copies, ungathered)) = (events.start, Default::default());
        let cursor =
            Cursor { next, events, values, last_loaded, generators, masks, known, senders, only_copies, ungathered };
        Ok((cursor, ready))
    }

    /// It leaves out these storages, and with `only_copies` every op that does arithmetic.
    pub(super) fn without(mut self, storages: &FxHashSet<EventId>, only_copies: bool) -> Cursor {
        self.values.retain(|value| !storages.contains(&value.storage));
        Cursor { only_copies, ..self }
    }

    fn load(&mut self, rank: &Rank, value: &Value, backend: &mut dyn Backend) -> Result<(), Error> {
        let mut loaded = 0;
        for bytes in value.blocks.iter().map_while(|&block| rank.block(block)) {
            backend.write(rank, value.storage, value.offset.saturating_add(loaded), &bytes)?;
            loaded += bytes.len() as u64;
        }
        if loaded == value.bytes {
            self.known.entry(value.storage).or_default().insert(value.offset..value.offset.saturating_add(loaded));
        }
        Ok(())
    }

    fn has(&self, tensor: &Tensor) -> bool {
        let span = tensor.layout.span();
        span.is_empty() || self.known.get(&tensor.storage).is_some_and(|known| known.first_gap(span).is_none())
    }

    fn load_up_to(&mut self, rank: &Rank, event: EventId, backend: &mut dyn Backend) -> Result<(), Error> {
        while let Some(value) = self.values.pop_if(|value| value.before <= event) {
            self.load(rank, &value, backend)?;
        }
        Ok(())
    }

    /// Once [`Cursor::advance`] has no more ops to run.
    pub(super) fn has_stopped_early(&self) -> bool {
        self.next < self.events.end
    }

    /// Runs the next op before `end` that computes anything. Stops for good at an event that the trace lacks.
    pub(super) fn advance<'r>(
        &mut self,
        rank: &'r Rank,
        end: EventId,
        backend: &mut dyn Backend,
    ) -> Result<Option<(Node<'r>, Execution)>, Error> {
        while self.next < end {
            let id = self.next;
            let Some(event) = rank.event(id) else {
                if !rank.is_unknown(id) {
                    return Ok(None);
                }
                self.next.0 += 1;
                continue;
            };
            self.load_up_to(rank, id, backend)?;
            self.next.0 += 1;
            if let Event::Free { storage } = *event {
                self.known.remove(&storage);
                backend.free(storage);
            }
            if let Some(node) = Node::new(rank, id, event)
                && let Some(execution) = self.run(&node, backend)?
            {
                return Ok(Some((node, execution)));
            }
        }
        Ok(None)
    }

    /// A keyframe has the results of all ops on 8-bit floats and complex numbers, in case the backend lacks one. After
    /// one that ran, the replay goes on from its own, unless only the recording's library could give the same.
    fn drop_substitutes(&mut self, node: &Node) {
        let mut tensors = node.inputs.iter().map(|input| &input.tensor).chain(node.writes().map(|it| &it.tensor));
        let has_failed = || node.writes().any(|output| output.is_non_finite());
        let has_substitutes = tensors.any(|tensor| Class::of(tensor.layout.dtype).is_none());
        if !has_substitutes || node.draws() || (node.traits().fails_by_library && has_failed()) {
            return;
        }
        let is_result = |value: &mut Value| {
            node.writes().filter(|output| output.tensor.storage == value.storage).any(|output| {
                let (layout, end) = (&output.tensor.layout, value.offset.saturating_add(value.bytes));
                layout.is_dense() && layout.span().start <= value.offset && end <= layout.span().end
            })
        };
        let first_due = self.values.partition_point(|value| value.before > self.next);
        self.values.extract_if(first_due.., is_result).for_each(drop);
    }

    /// The dropout mask inside a fused kernel.
    fn hidden_mask(&self, node: &Node) -> Option<Vec<u8>> {
        let blocks = node.mask_makers().find_map(|op| self.masks.get(&op))?;
        Some(blocks.iter().map(|&block| node.rank.block(block)).collect::<Option<Vec<_>>>()?.concat())
    }

    /// What a rank put into a collective, from its own keyframe.
    fn part_of(&mut self, sent: &Node) -> Option<Vec<u8>> {
        if !self.senders.contains_key(&sent.rank.number) {
            let engine = self.senders.values().next().map(|(_, engine)| engine.another());
            self.senders.insert(sent.rank.number, (None, engine.or_else(|| EngineBackend::new(None).ok())?));
        }
        let (cursor, engine) = self.senders.get_mut(&sent.rank.number)?;
        let keyframe = keyframe_holding(sent.rank, sent.id)?;
        if cursor.as_ref().is_none_or(|cursor| cursor.events != keyframe.events || cursor.next > sent.id) {
            *cursor = Some(Cursor { only_copies: true, ..Cursor::begin(sent.rank, &keyframe, engine).ok()?.0 });
        }
        let input = sent.inputs.iter().position(|input| input.access == Access::Read)?;
        Cursor::values(cursor, sent, Operand::Input(input), engine).ok()
    }

    /// A keyframe leaves out large weights that its rank gathered, since each rank's has its own shard of them.
    fn receive(&mut self, node: &Node, is_stored: bool, backend: &mut dyn Backend) -> Result<Option<Execution>, Error> {
        if let Some(Output { tensor, .. }) = node.outputs.first().filter(|_| !self.only_copies)
            && let Some(senders) = node.gathered_from().filter(|_| tensor.layout.is_dense())
        {
            let parts: Option<Vec<_>> = senders.map(|sent| self.part_of(&sent?)).collect();
            let span = tensor.layout.span();
            if let Some(whole) = parts.map(|it| it.concat()).filter(|it| it.len() as u64 == span.end - span.start) {
                backend.write(node.rank, tensor.storage, span.start, &whole)?;
                self.known.entry(tensor.storage).or_default().insert(span);
                return Ok(Some(Execution::Substituted(RECEIVED.to_owned())));
            }
            self.ungathered.insert(tensor.storage);
        }
        node.writes().for_each(|output| _ = self.known.remove(&output.tensor.storage));
        // A result that nothing went on to read is not stored, and no loss.
        Ok(is_stored.then(|| Execution::Substituted(RECEIVED.to_owned())))
    }

    /// The ops lie later in the trace than what reads the call's outputs. So they run here, and again in their turn.
    fn open(&mut self, call: &Node, run: &RunAgain, backend: &mut dyn Backend) -> Result<(), Error> {
        let (rank, events) = (call.rank, run.first_event..run.end_event);
        let is_theirs = |value: &&Value| (events.start..=events.end).contains(&value.before);
        let mut values = Vec::from_iter(self.values.iter().filter(is_theirs).cloned());
        for (id, event) in rank.events(events.clone()) {
            while let Some(value) = values.pop_if(|value| value.before <= id) {
                self.load(rank, &value, backend)?;
            }
            if let Event::Free { storage } = *event
                && events.contains(&storage)
            {
                self.known.remove(&storage);
                backend.free(storage);
            }
            if let Some(node) = Node::new(rank, id, event).filter(|node| node.site_facts().again && !node.is_region()) {
                self.run(&node, backend)?;
            }
        }
        values.iter().rev().try_for_each(|value| self.load(rank, value, backend))?;
        for (at, Output { tensor, .. }) in call.outputs.iter().enumerate().filter(|(_, it)| it.stats.is_some()) {
            let Some(result) = call.result_again(at).filter(|result| self.has(result)) else {
                self.known.remove(&tensor.storage);
                continue;
            };
            super::limit::check_tensors(call)?;
            let bytes = backend.read(rank, result)?;
            super::placing::write(backend, rank, tensor, &bytes)?;
            self.known.entry(tensor.storage).or_default().insert(tensor.layout.span());
        }
        Ok(())
    }

    fn run(&mut self, node: &Node, backend: &mut dyn Backend) -> Result<Option<Execution>, Error> {
        let changed = || node.writes().map(|output| output.tensor.storage);
        if !computes(node) {
            return Ok(None);
        }
        let lacks = |input: &Input| input.access.reads() && !self.has(&input.tensor);
        let blocks = self.generators.get(&node.id).into_iter().flatten().take(MOST_GENERATOR_BLOCKS);
        let generator: Vec<u8> = blocks.filter_map(|&block| node.rank.block(block)).flatten().collect();
        let is_stored = |storage| self.last_loaded.get(&storage).is_some_and(|&before| before > node.id);
        let (recorded, has_outputs) = (Framework::behind(node.rank, node.id), changed().any(is_stored));
        if node.def().name == OpDef::RECEIVED {
            return self.receive(node, has_outputs, backend);
        } else if let Some(run) = node.run_again().filter(|run| run.end_event <= self.events.end && !self.only_copies) {
            return self.open(node, run, backend).map(|()| Some(Execution::Opened));
        } else if self.only_copies && !node.traits().moves {
            changed().for_each(|storage| _ = self.known.remove(&storage));
            return Ok(None);
        }
        let is_own = recorded == backend.framework();
        // An op that raised drew nothing, and dropout needs no generator once its mask is there.
        let hidden_mask = (!is_own).then(|| self.hidden_mask(node)).flatten();
        let has_mask = hidden_mask.is_some()
            || node.traits().is(Special::Dropout) && node.outputs.get(1).is_some_and(|mask| self.has(&mask.tensor));
        let is_foreign_draw = !is_own && node.draws() && node.error.is_none() && !has_mask;
        let outcome = if node.def().name == OpDef::OPAQUE {
            Outcome::Refused("code that gradtape cannot see wrote to a tensor".to_owned())
        } else if node.is_region() {
            Outcome::Refused("compiled code was not run again op by op".to_owned())
        } else if is_foreign_draw {
            Outcome::Refused(format!("only {recorded} can draw the same random numbers"))
        } else if node.inputs.iter().any(|input| lacks(input) && self.ungathered.contains(&input.tensor.storage)) {
            Outcome::Refused("gathered weights need this step's keyframe from every rank".to_owned())
        } else if node.inputs.iter().any(lacks) || (is_own && node.draws() && generator.is_empty()) {
            Outcome::Refused("an input is not in the trace".to_owned())
        } else {
            super::limit::check_tensors(node)?;
            backend.run(node, if is_own { &generator } else { hidden_mask.as_deref().unwrap_or_default() })?
        };
        let mut up_next = self.values.iter().rev().take_while(|value| value.before <= self.next);
        if is_foreign_draw && up_next.any(|value| changed().any(|storage| storage == value.storage)) {
            return Ok(Some(Execution::Drawn));
        }
        if matches!(outcome, Outcome::Ran(_)) {
            self.drop_substitutes(node);
            for output in node.writes() {
                let span = if output.effect == Effect::Written { output.tensor.layout.span() } else { 0..u64::MAX };
                self.known.entry(output.tensor.storage).or_default().insert(span);
            }
        } else {
            changed().for_each(|storage| _ = self.known.remove(&storage));
        }
        Ok(Some(match outcome {
            Outcome::Ran(_) if node.takes_results_of_region() => Execution::Opened,
            Outcome::Ran(stats) => Execution::Ran(Ok(stats)),
            Outcome::Raised(error) => Execution::Ran(Err(error)),
            Outcome::Refused(reason) if has_outputs => Execution::Substituted(reason),
            Outcome::Refused(reason) => Execution::Skipped(reason),
        }))
    }

    /// The elements of one tensor of an op, in row-major order. `cursor` lets the next call go on from here.
    pub fn values(
        cursor: &mut Option<Cursor>,
        node: &Node,
        operand: Operand,
        backend: &mut dyn Backend,
    ) -> Result<Vec<u8>, Error> {
        Cursor::values_while(cursor, node, operand, backend, &|_| true)
    }

    /// `progress` gets the share of the way from the keyframe that is done, and says whether to go on.
    pub(crate) fn values_while(
        cursor: &mut Option<Cursor>,
        node: &Node,
        operand: Operand,
        backend: &mut dyn Backend,
        progress: &dyn Fn(f32) -> bool,
    ) -> Result<Vec<u8>, Error> {
        let rank = node.rank;
        let (tensor, stop) = match operand {
            Operand::Input(index) => (node.inputs.get(index).map(|input| &input.tensor), node.id),
            Operand::Output(index) => (node.outputs.get(index).map(|output| &output.tensor), EventId(node.id.0 + 1)),
        };
        let Some(tensor) = tensor else { return unanswerable("the op has no such tensor") };
        let Some(keyframe) = &keyframe_holding(rank, node.id) else {
            let step = node.step();
            return match super::replayable_steps(rank).contains(&step) {
                true => unanswerable(format!("this op lies outside the part of step {step} that has a keyframe")),
                false => no_keyframe(rank, step),
            };
        };
        let cursor = match cursor.take().filter(|cursor| cursor.events == keyframe.events && cursor.next <= stop) {
            Some(ahead) => cursor.insert(ahead),
            None => cursor.insert(Cursor::begin(rank, keyframe, backend)?.0),
        };
        let way = |to: EventId| (to.0 - keyframe.events.start.0) as f32;
        while cursor.advance(rank, stop, backend)?.is_some() {
            if !progress(way(cursor.next) / way(stop)) {
                return unanswerable("the replay was called off");
            }
        }
        cursor.load_up_to(rank, stop, backend)?;
        // A view is made before anything reads it, and only the read loads its values.
        let later = stored_values(node, tensor).into_iter().filter(|value| value.before > stop).collect::<Vec<_>>();
        later.iter().try_for_each(|value| cursor.load(rank, value, backend))?;
        if cursor.next != stop || !cursor.has(tensor) {
            return unanswerable("the trace does not have what it takes to compute this tensor");
        }
        backend.read(rank, tensor)
    }
}

/// What a keyframe has stored, of any storage.
pub(crate) fn values_in(rank: &Rank, keyframe: &Keyframe) -> impl Iterator<Item = Value> {
    rank.keyframe_records(keyframe)
        .filter_map(|record| if let KeyframeRecord::Value(it) = record { Some(it) } else { None })
}

/// The stored pieces of a tensor's storage that show it as it was at this op.
fn stored_values(node: &Node, tensor: &Tensor) -> Vec<Value> {
    let Some(keyframe) = &keyframe_holding(node.rank, node.id) else { return Vec::new() };
    let rewrites = |other: &Node| other.writes().any(|output| output.tensor.storage == tensor.storage);
    let writer = Node::all_in(node.rank, node.id..keyframe.events.end).find(rewrites);
    let end = writer.map_or(keyframe.events.end, |writer| writer.id);
    let is_current =
        |value: &Value| value.storage == tensor.storage && Some(value.before) > tensor.writer && value.before <= end;
    values_in(node.rank, keyframe).filter(is_current).collect()
}

/// One element of an op's input, if a keyframe has it without any replay.
pub(crate) fn stored_element(node: &Node, tensor: &Tensor, flat: u64) -> Option<f64> {
    let layout = &tensor.layout;
    let element = Layout::contiguous(layout.dtype, &[]);
    let start = layout.element_at(&layout.unravel(flat)).checked_mul(layout.dtype.size_bytes() as u64)?;
    stored_values(node, tensor).iter().find_map(|value| {
        let mut offset = start.checked_sub(value.offset).filter(|&offset| offset < value.bytes)? as usize;
        for &block in &value.blocks {
            let bytes = node.rank.block(block)?;
            match offset.checked_sub(bytes.len()) {
                Some(further) => offset = further,
                None => return View::new(&bytes[offset..], &element).ok()?.get(0),
            }
        }
        None
    })
}
