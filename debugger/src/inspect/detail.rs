//! One op in full, with the ways that lead on from it.

use super::history::counterpart;
use crate::describe::TensorFacts;
use crate::graph::Sheet;
use crate::node::is_torch;
use crate::{Node, Place, Run, replay};
use gradtape_kernels::Stats;
use gradtape_recorder::format::{Effect, Event, EventId, Frame};
use std::collections::BTreeMap;

const MOST_NEIGHBOURS: usize = 24;
/// An op over lists may have thousands.
const MOST_OPERANDS: usize = 64;
const SOURCE_REACH: u32 = 3;
/// How far to look for a reader in a later step.
const MOST_EVENTS_AHEAD: u64 = 1 << 20;

#[derive(Debug)]
pub struct Operand {
    pub which: replay::Operand,
    pub facts: TensorFacts,
    /// For an input, the op that last wrote it, in whatever step.
    pub writer: Option<Place>,
    /// It has a writer that the trace no longer holds.
    pub writer_is_lost: bool,
}

#[derive(Debug)]
pub struct SourceLine {
    pub number: u32,
    pub text: String,
}

#[derive(Debug)]
pub struct Detail {
    pub rank: u32,
    /// With its namespace and overload.
    pub name: String,
    pub place: Place,
    pub error: Option<String>,
    /// Those that are no tensors, by name.
    pub arguments: Vec<(String, String)>,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    /// The number of its tensors that are not listed.
    pub unlisted: usize,
    /// Innermost first. A backward op's own frames are followed by its forward op's.
    pub stack: Vec<Frame>,
    /// Of the frame to show first: the innermost outside PyTorch.
    pub innermost: usize,
    /// For each frame, the lines around it that the trace knows. No file is read.
    pub sources: Vec<Vec<SourceLine>>,
    pub forward: Option<Place>,
    pub backward: Vec<Place>,
    pub readers: Vec<Place>,
    /// The same op in the same step of each other rank. For a collective or its result, that very collective.
    pub other_ranks: Vec<(u32, Place)>,
    /// For a collective's result, the collective on a rank that put in a NaN or an Inf, or else on this one.
    sender: Option<(u32, Place)>,
}

fn is_bad(stats: Option<Stats>) -> bool {
    stats.is_some_and(|stats| !stats.is_finite())
}

/// The indices of at most `most` tensors. Among more than that, those that went bad are the ones to list.
pub fn listed(stats: impl Iterator<Item = Option<Stats>>, most: usize) -> impl Iterator<Item = usize> {
    let mut indices = Vec::from_iter(stats.map(is_bad).enumerate());
    let is_long = indices.len() > most;
    indices.sort_by_key(|&(_, is_bad)| is_long && !is_bad);
    indices.into_iter().take(most).map(|(index, _)| index)
}

/// An input's parameter, or `result`.
pub fn operand_name(which: replay::Operand, facts: &TensorFacts) -> String {
    match (which, &facts.argument) {
        (replay::Operand::Input(_), Some(name)) if !name.is_empty() => name.clone(),
        (replay::Operand::Input(index), _) => format!("input {index}"),
        (replay::Operand::Output(0), _) => "result".to_owned(),
        (replay::Operand::Output(index), _) => format!("result {index}"),
    }
}

/// The first op after the sheet that computes with one of this op's results.
fn later_reader(node: &Node, sheet: &Sheet, is_wanted: &dyn Fn() -> bool) -> Option<Place> {
    let written = node.writes();
    let mut alive: Vec<_> = written.map(|output| output.tensor.storage).collect();
    let ahead = EventId(node.id.0.saturating_add(1))..EventId(node.id.0.saturating_add(MOST_EVENTS_AHEAD));
    for (id, event) in node.rank.events(ahead) {
        match &*event {
            _ if alive.is_empty() || !is_wanted() => break,
            Event::Free { storage } => alive.retain(|own| own != storage),
            Event::Op(op) => {
                let reads = op.inputs.iter().any(|it| it.access.reads() && it.tensor.writer == Some(node.id));
                if reads && id >= sheet.events.end {
                    return Some(Place::of_site(node.rank, id, op.site));
                }
                let written = op.outputs.iter().filter(|output| output.effect == Effect::Written);
                written.for_each(|output| alive.retain(|&own| own != output.tensor.storage));
            }
            _ => {}
        }
    }
    None
}

/// For each frame, the known lines near it.
fn sources(node: &Node, stack: &[Frame]) -> Vec<Vec<SourceLine>> {
    let mut near = vec![BTreeMap::new(); stack.len()];
    for known in node.rank.names.all_frames() {
        let is_near = |frame: &Frame| frame.line.abs_diff(known.line) <= SOURCE_REACH && frame.file == known.file;
        for (_, lines) in stack.iter().zip(&mut near).filter(|(frame, _)| is_near(frame)) {
            lines.insert(known.line, &known.source);
        }
    }
    let line = |(number, text): (u32, &String)| SourceLine { number, text: text.clone() };
    near.into_iter().map(|lines| lines.into_iter().map(line).collect()).collect()
}

impl Operand {
    pub fn name(&self) -> String {
        operand_name(self.which, &self.facts)
    }

    pub fn is_bad(&self) -> bool {
        self.facts.stats.as_ref().is_some_and(|stats| !stats.to_stats().is_finite())
    }
}

impl Detail {
    /// The tensor to show first: a result that is bad, or else the first result, or else the first input.
    pub fn main_operand(&self) -> Option<&Operand> {
        self.outputs.iter().find(|output| output.is_bad()).or(self.outputs.first()).or(self.inputs.first())
    }

    /// The op to follow backwards, with its rank: a collective's sender, or the writer of an input which is bad, or else
    /// of the first that is no parameter.
    pub fn likeliest_writer(&self) -> Option<(u32, &Place)> {
        let written = self.inputs.iter().filter(|input| input.writer.is_some());
        let own = || written.min_by_key(|input| (!input.is_bad(), input.facts.label.is_some()))?.writer.as_ref();
        self.sender.as_ref().map(|(rank, place)| (*rank, place)).or_else(|| Some((self.rank, own()?)))
    }

    /// `None` if the trace has no such op. The search for readers ends when `is_wanted` says so.
    pub fn of(run: &Run, sheet: &Sheet, op: EventId, is_wanted: &dyn Fn() -> bool) -> Option<Detail> {
        let rank = run.rank(Some(sheet.rank)).ok()?;
        let (node, row) = (Node::get(rank, op)?, sheet.row_of(op)?);
        let place_of_row = |row: u32| Place { event: sheet.row(row).id, ..sheet.site(row).place.clone() };
        let place_of = |op| sheet.row_of(op).map(place_of_row).or_else(|| Some(Node::get(rank, op)?.place()));
        let input = |index: usize| {
            let named = node.inputs[index].tensor.writer;
            let writer = named.and_then(place_of);
            let writer_is_lost = named.is_some() && writer.is_none();
            Operand { which: replay::Operand::Input(index), facts: node.input_facts(index), writer, writer_is_lost }
        };
        let output = |index| {
            let (which, facts) = (replay::Operand::Output(index), node.output_facts(index));
            Operand { which, facts, writer: None, writer_is_lost: false }
        };
        let inputs = Vec::from_iter(listed(node.inputs.iter().map(|it| it.stats), MOST_OPERANDS).map(input));
        let outputs = Vec::from_iter(listed(node.outputs.iter().map(|it| it.stats), MOST_OPERANDS).map(output));
        let mut readers: Vec<_> = sheet.consumers(row).take(MOST_NEIGHBOURS).map(place_of_row).collect();
        if readers.is_empty() || node.outputs.iter().any(|output| output.tensor.label.is_some()) {
            readers.extend(later_reader(&node, sheet, is_wanted));
        }
        let stack: Vec<_> = rank.names.site_frames(node.site).cloned().collect();
        let others = run.ranks.iter().filter(|other| other.number != rank.number).take(MOST_NEIGHBOURS);
        let place = node.place();
        let twins: Vec<_> = match node.collective {
            Some(_) => node
                .participants(run)
                .filter(|it| it.rank.number != rank.number || it.id != op)
                .take(MOST_NEIGHBOURS)
                .collect(),
            None => others.filter_map(|other| counterpart(&node, other, place.step)).collect(),
        };
        let senders = node.participants(run).filter(|_| !node.is_collective());
        let sender =
            senders.min_by_key(|it| (!it.inputs.iter().any(|it| is_bad(it.stats)), it.rank.number != rank.number));
        Some(Detail {
            rank: rank.number,
            name: node.def().name.clone(),
            error: node.error.clone(),
            arguments: node.plain_arguments(),
            unlisted: node.inputs.len() + node.outputs.len() - inputs.len() - outputs.len(),
            inputs,
            outputs,
            innermost: stack.iter().position(|frame| !is_torch(frame)).unwrap_or(0),
            sources: sources(&node, &stack),
            stack,
            forward: node.forward.and_then(place_of),
            backward: sheet.derivatives(row).into_iter().take(MOST_NEIGHBOURS).map(place_of_row).collect(),
            readers,
            other_ranks: twins.iter().map(|twin| (twin.rank.number, twin.place())).collect(),
            sender: sender.map(|sender| (sender.rank.number, sender.place())),
            place,
        })
    }
}
