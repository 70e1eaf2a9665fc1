//! From the op where a failure began to the least that still fails.

use super::array::Array;
use super::piece::Piece;
use super::reproducer::{Bench, Ending, Reproducer};
use super::{shrink, synthetic, upstream};
use crate::describe::device_name;
use crate::replay::{Backend, Cursor, Operand, Witness, check_tensors, keyframe_holding};
use crate::{Error, Framework, Node};
use gradtape_kernels::Stats;
use gradtape_ops::Special;
use gradtape_recorder::format::Facts;
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::{Kind, inputs_of};

/// Values beyond this are worth a cut that changes what the op computes.
const ROOMY_BYTES: u64 = 128 << 10;
/// Then they are cut as far as they go, and so are an error's.
const TIDY_BYTES: u64 = 16;

pub(super) struct Reduced {
    pub reproducer: Reproducer,
    pub prover: Framework,
    pub settings: Facts,
    pub is_synthetic: bool,
}

pub(super) enum Reduction {
    Fails(Reduced),
    /// The op fails alone, but on no made-up values.
    NeedsValues,
    /// The op does not fail alone, or cannot be run.
    Impossible,
}

/// The op to cut out, and its output that went wrong. Of one that goes wrong in every pass, any that can be replayed.
fn guilty<'r>(rank: &'r Rank, witness: &Witness) -> Option<(Node<'r>, usize)> {
    let bad = |node: &Node| {
        node.outputs.iter().position(|output| witness.kind.is_some_and(|kind| kind.count(output.stats.as_ref()) > 0))
    };
    let kept = rank.keyframes.iter().rev().flat_map(|keyframe| Node::all_in(rank, keyframe.events.clone()));
    let others = kept.filter(|node| node.site == witness.site && bad(node).is_some());
    let stands_in = witness.recurs && keyframe_holding(rank, witness.op).is_none();
    let node = others.take(stands_in.into()).next().or_else(|| Node::get(rank, witness.op))?;
    let output = bad(&node).unwrap_or(0);
    Some((node, output))
}

/// The ops with their inputs' values, by one replay. Those whose values cannot be had are left out.
fn fetch<'r>(mut nodes: Vec<Node<'r>>, last_output: usize, backend: &mut dyn Backend) -> Vec<Piece<'r>> {
    nodes.sort_by_key(|node| node.id);
    let (mut cursor, last) = (None, nodes.last().map(|node| node.id));
    let piece = |node: Node<'r>| {
        let output = node.outputs.get(last_output).filter(|_| Some(node.id) == last);
        let is_needed = |index| output.is_none_or(|output| inputs_of(&node, output).any(|(own, _)| own == index));
        let mut values = Vec::new();
        for (index, input) in node.inputs.iter().enumerate() {
            let layout = &input.tensor.layout;
            values.push(match input.access.reads() && is_needed(index) {
                true => {
                    let bytes = Cursor::values(&mut cursor, &node, Operand::Input(index), backend).ok()?;
                    Some(Array::new(layout.dtype, &layout.shape, bytes)?)
                }
                false => None,
            });
        }
        Some(Piece::new(node, values))
    };
    nodes.into_iter().filter_map(piece).collect()
}

struct Reducer<'r> {
    witness: Witness,
    node: Node<'r>,
    output: usize,
    /// Replace the values, or make do without them.
    makes_up: bool,
}

/// An error's words without the shapes, which every cut changes.
fn gist(error: &str) -> impl Iterator<Item = &str> {
    error.split(['[', ']']).step_by(2)
}

fn without_numbers(error: &str) -> String {
    error.replace(|letter: char| letter.is_ascii_digit() || letter == '-', "")
}

impl<'r> Reducer<'r> {
    /// Any error will do until one has been seen, and from then on only that one.
    fn fails(&self, output: usize, seen: Option<&str>, ending: &Ending) -> bool {
        match (ending, self.witness.kind) {
            (Some(Ok(all)), Some(kind)) => kind.count(all.get(output).and_then(Option::as_ref)) > 0,
            (Some(Ok(_)), None) => self.witness.saved_by.is_some(),
            (Some(Err(error)), None) => {
                self.witness.saved_by.is_none() && seen.is_none_or(|seen| gist(seen).eq(gist(error)))
            }
            _ => false,
        }
    }

    fn shrink(&self, bench: &mut Bench, piece: Piece<'r>, output: usize) -> Result<Option<Piece<'r>>, Error> {
        let Some(kind) = self.witness.kind else {
            let ending = bench.try_out(&piece)?;
            if !self.fails(output, None, &ending) {
                return Ok(None);
            }
            let seen = ending.and_then(Result::err);
            let fails = |ending: &Ending| self.fails(output, seen.as_deref(), ending);
            let piece = shrink::blank(bench, piece, &fails)?;
            return shrink::squeeze(bench, piece, TIDY_BYTES, &fails).map(Some);
        };
        let Some(mut result) = bench.result_of(&piece, output)? else { return Ok(None) };
        let Some(view) = result.view() else { return Ok(None) };
        let is_bad = |value| Kind::of(value) == Some(kind);
        // The recording lists those that began here, and were not merely passed on.
        let recorded = piece.op.outputs[output].bad.iter().copied().find(|&flat| view.get(flat).is_some_and(is_bad));
        let Some(flat) = recorded.or_else(|| view.find(1, is_bad).pop()) else { return Ok(None) };
        let wanted: Vec<_> = result.layout.unravel(flat).iter().map(|&at| at..at + 1).collect();
        let piece = shrink::restrict(bench, piece, output, &mut result, &wanted)?;
        let most_bytes = if piece.bytes() > ROOMY_BYTES { TIDY_BYTES } else { ROOMY_BYTES };
        shrink::squeeze(bench, piece, most_bytes, &|ending| self.fails(output, None, ending)).map(Some)
    }

    /// `pieces` end with the guilty op.
    fn reduce(&self, bench: &mut Bench, mut pieces: Vec<Piece<'r>>) -> Result<Reduction, Error> {
        let Some(mut piece) = pieces.pop().filter(|piece| piece.node.id == self.node.id) else {
            return Ok(Reduction::Impossible);
        };
        let entry = self.node.outputs.get(self.output).and_then(|output| output.list_index);
        let is_of_entry = |&index: &usize| {
            self.node.inputs[index].list_index.is_none_or(|own| entry.is_none_or(|entry| own == entry))
        };
        let recorded: Vec<_> =
            (0..self.node.inputs.len()).filter(is_of_entry).map(|at| self.node.input_stats(at)).collect();
        let output = piece.keep_entry_of(self.output);
        let fails = |ending: &Ending| self.fails(output, None, ending);
        let has_values =
            piece.op.inputs.iter().zip(&piece.values).all(|(it, values)| values.is_some() == it.access.reads());
        if !has_values && !synthetic::make_up(bench, &mut piece, &recorded, &fails)? {
            return Ok(Reduction::Impossible);
        }
        let whole =
            piece.values.iter().zip(recorded).map(|(values, stats)| stats.or(values.as_ref().map(Array::stats)));
        let whole: Vec<_> = whole.collect();
        let uncut = piece.clone();
        let Some(mut piece) = self.shrink(bench, piece, output)? else { return Ok(Reduction::Impossible) };
        let mut is_synthetic = !has_values;
        if has_values && (self.makes_up || piece.bytes() > ROOMY_BYTES) {
            match self.made_up(bench, [piece.clone(), uncut], &whole, output)? {
                Some(made_up) => (piece, pieces, is_synthetic) = (made_up, Vec::new(), true),
                None if self.makes_up => return Ok(Reduction::NeedsValues),
                None => {}
            }
        }
        let mut reproducer = Reproducer::after(bench.rank);
        upstream::add_with_its_past(bench, &mut reproducer, &piece, &mut pieces)?;
        if !fails(&bench.run(&mut reproducer)?) {
            reproducer = Reproducer::after(bench.rank);
            reproducer.add(&piece, &[]);
            bench.run(&mut reproducer)?;
        }
        let (prover, settings) = (bench.backend.framework(), bench.settings.clone());
        Ok(Reduction::Fails(Reduced { reproducer, prover, settings, is_synthetic }))
    }

    /// The first of these that fails on made-up values. What was cut for the real ones may leave too few.
    fn made_up(
        &self,
        bench: &mut Bench,
        [cut, uncut]: [Piece<'r>; 2],
        stats: &[Option<Stats>],
        output: usize,
    ) -> Result<Option<Piece<'r>>, Error> {
        let seen = bench.try_out(&cut)?.and_then(Result::err).map(|error| without_numbers(&error));
        let fails = |ending: &Ending| {
            let is_same_error = |error: &String| Some(without_numbers(error)) == seen;
            self.fails(output, None, ending) && ending.iter().flat_map(|it| it.as_ref().err()).all(is_same_error)
        };
        let is_worth_trying = uncut.bytes() > cut.bytes() && uncut.bytes() <= 8 * ROOMY_BYTES;
        for (mut piece, is_cut) in [(cut, true)].into_iter().chain(is_worth_trying.then_some((uncut, false))) {
            if synthetic::make_up(bench, &mut piece, stats, &fails)? {
                return if is_cut { Ok(Some(piece)) } else { self.shrink(bench, piece, output) };
            }
        }
        Ok(None)
    }
}

/// Each backend in turn gives the values, and the first on which they fail shrinks them. If none has the values,
/// they are made up.
pub(super) fn reduce(
    rank: &Rank,
    witness: Witness,
    backends: &mut [&mut dyn Backend],
    keeps_values: bool,
) -> Reduction {
    // Made-up values come by no replay, so nothing else would hold them to its limit.
    let Some((node, output)) = guilty(rank, &witness).filter(|(node, _)| check_tensors(node).is_ok()) else {
        return Reduction::Impossible;
    };
    let settings = keyframe_holding(rank, node.id).map(|keyframe| keyframe.settings).unwrap_or_default();
    let device =
        node.tensors().map(|tensor| device_name(rank, tensor.device)).find(|&name| name != "cpu").unwrap_or("cpu");
    let (mut had_values, mut outcome) = (false, Reduction::Impossible);
    for source in (0..backends.len()).map(Some).chain([None]) {
        let reducer = Reducer { witness, node: node.clone(), output, makes_up: !keeps_values || source.is_none() };
        // The check of a solver's status says nothing without the solver.
        let has_past = !reducer.makes_up && (witness.kind.is_some() || node.traits().is(Special::CheckSolver));
        let nodes =
            [node.clone()].into_iter().chain(has_past.then(|| upstream::nearest(&node, output)).into_iter().flatten());
        let pieces = match source {
            Some(source) => fetch(nodes.collect(), output, backends[source]),
            // If the real values do not fail, made-up ones that did would tell a false story.
            None if had_values => break,
            None => vec![Piece::new(node.clone(), vec![None; node.inputs.len()])],
        };
        had_values |= pieces.last().is_some_and(|piece| piece.node.id == node.id);
        for backend in backends.iter_mut().take(source.map_or(usize::MAX, |source| source + 1)) {
            let mut bench = Bench { rank, backend: *backend, settings: &settings, device };
            // A backend may be unable to start, as where there is no Python.
            match reducer.reduce(&mut bench, pieces.clone()) {
                Ok(fails @ Reduction::Fails(_)) => return fails,
                Ok(Reduction::NeedsValues) => outcome = Reduction::NeedsValues,
                Ok(Reduction::Impossible) | Err(_) => {}
            }
        }
    }
    outcome
}
