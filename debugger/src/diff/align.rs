//! Pairing the ops of one step of two runs, whose sequences may differ.

use super::feed::Feed;
use crate::Node;
use gradtape_recorder::format::Phase;
use gradtape_recorder::read::Rank;
use rustc_hash::{FxBuildHasher, FxHashSet};
use similar::{Algorithm, DiffOp, capture_diff_slices};
use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::ops::Range;

/// Ops of each run that are aligned at once. A step can be as long as a whole validation loop.
const WINDOW: usize = 1 << 15;

pub(super) enum Aligned<'r> {
    /// With the inputs that were delivered to both.
    Pair([Node<'r>; 2], Vec<usize>),
    /// The number of the run that has it, and the op.
    Only(usize, Node<'r>),
}

/// Views, `detach` and `empty` leave nothing to compare, and their number varies between versions.
pub(super) fn has_result(node: &Node) -> bool {
    node.error.is_some() || node.outputs.iter().any(|output| output.stats.is_some())
}

pub(super) fn is_copy(node: &Node) -> bool {
    node.traits().copies
}

/// It works on lists of tensors, one by one.
pub(super) fn has_lists(node: &Node) -> bool {
    node.inputs.iter().any(|input| input.list_index.is_some())
}

/// Whether two ops belong to one derivative.
pub(super) fn share_formula(a: &Node, b: &Node) -> bool {
    let facts = |node: &Node| (node.phase(), node.site_facts().node, node.forward);
    a.phase() == Phase::Backward && facts(a) == facts(b)
}

/// The names of a derivative's ops. Casts and copies are no part of a formula.
pub(super) fn formula<'r>(ops: &[Node<'r>]) -> Vec<&'r str> {
    ops.iter().filter(|node| !is_copy(node)).map(Node::base_name).collect()
}

/// For each op, what its partner should have too: first with the text of its line, then without.
fn keys(ops: &[Node]) -> [Vec<u64>; 2] {
    let mut keys = [Vec::new(), Vec::new()];
    for derivative in ops.chunk_by(share_formula) {
        // Ops of different formulas have nothing to do with each other, whatever their names.
        let formula = FxBuildHasher.hash_one(formula(derivative));
        for node in derivative {
            let (names, phase) = (&node.rank.names, node.phase());
            let module = names.site_module(node.site).map(|module| &module.path);
            let made = node.outputs.first().map(|output| &output.tensor.layout);
            let copied = made.filter(|_| is_copy(node)).map(|layout| (layout.dtype.name(), layout.shape.as_slice()));
            // An optimizer runs the same few ops for each parameter.
            let updated = made.filter(|_| phase == Phase::Optimizer).map(|layout| layout.shape.as_slice());
            let is_training = phase == Phase::Forward && module.is_some() && node.grad;
            let coarse = FxBuildHasher.hash_one((
                node.base_name(),
                has_lists(node),
                phase,
                module,
                copied,
                updated,
                formula,
                is_training,
            ));
            keys[0]
                .push(FxBuildHasher.hash_one((coarse, names.user_frame(node.site).map(|frame| frame.source.trim()))));
            keys[1].push(coarse);
        }
    }
    keys
}

/// A longest common subsequence of two ranges, as pairs of positions.
fn common(keys: [&[u64]; 2], ranges: [Range<usize>; 2]) -> Vec<[usize; 2]> {
    // Leaving out what has no chance keeps the search short where the runs have little in common.
    let hopeful = [0, 1].map(|side| {
        let others: FxHashSet<_> = keys[1 - side][ranges[1 - side].clone()].iter().collect();
        ranges[side].clone().filter(|&at| others.contains(&keys[side][at])).collect::<Vec<_>>()
    });
    let [a, b] = [0, 1].map(|side| hopeful[side].iter().map(|&at| keys[side][at]).collect::<Vec<_>>());
    let mut pairs = Vec::new();
    for range in capture_diff_slices(Algorithm::Myers, &a, &b) {
        if let DiffOp::Equal { old_index, new_index, len } = range {
            pairs.extend((0..len).map(|at| [hopeful[0][old_index + at], hopeful[1][new_index + at]]));
        }
    }
    pairs
}

fn pairs(ops: [&[Node]; 2]) -> Vec<[usize; 2]> {
    let [[fine_a, coarse_a], [fine_b, coarse_b]] = ops.map(keys);
    let ends = ops.map(<[Node]>::len);
    let (mut pairs, mut next) = (Vec::new(), [0, 0]);
    for anchor in common([&fine_a, &fine_b], ends.map(|end| 0..end)).into_iter().chain([ends]) {
        if next[0] < anchor[0] && next[1] < anchor[1] {
            pairs.extend(common([&coarse_a, &coarse_b], [0, 1].map(|side| next[side]..anchor[side])));
        }
        pairs.push(anchor);
        next = anchor.map(|at| at + 1);
    }
    pairs.pop();
    pairs
}

pub(super) struct Aligner<'r, 'f> {
    unread: [Box<dyn Iterator<Item = Node<'r>> + 'r>; 2],
    feeds: &'f mut [Feed; 2],
    windows: [Vec<Node<'r>>; 2],
    ready: VecDeque<Aligned<'r>>,
}

impl<'r, 'f> Aligner<'r, 'f> {
    pub fn new(ranks: [&'r Rank; 2], step: u64, feeds: &'f mut [Feed; 2]) -> Aligner<'r, 'f> {
        let ops = |rank: &'r Rank| -> Box<dyn Iterator<Item = Node<'r>>> {
            Box::new(Node::all_in(rank, rank.steps.events_in(step).unwrap_or_default()).filter(has_result))
        };
        Aligner { unread: ranks.map(ops), feeds, windows: Default::default(), ready: VecDeque::new() }
    }

    fn align_window(&mut self) {
        for ((window, unread), feed) in self.windows.iter_mut().zip(&mut self.unread).zip(self.feeds.iter_mut()) {
            window.extend(unread.filter(|node| !feed.takes(node)).take(WINDOW - window.len()));
        }
        let pairs = pairs([&self.windows[0], &self.windows[1]]);
        let is_full = self.windows.each_ref().map(|window| window.len() == WINDOW);
        // What follows the last pair may yet find its partner in the next window.
        let ends = [0, 1].map(|side| match pairs.last() {
            Some(last) if is_full.contains(&true) => last[side] + 1,
            None if is_full[1 - side] && !is_full[side] => 0,
            _ => self.windows[side].len(),
        });
        let mut next = [0, 0];
        for pair in pairs.into_iter().map(Some).chain([None]) {
            for (side, window) in self.windows.iter().enumerate() {
                let lone = &window[next[side]..pair.unwrap_or(ends)[side]];
                self.ready.extend(lone.iter().map(|node| Aligned::Only(side, node.clone())));
            }
            if let Some(pair) = pair {
                let ops = [0, 1].map(|side| self.windows[side][pair[side]].clone());
                let [mut fed, of_other] = [0, 1].map(|side| self.feeds[side].first_read_by(&ops[side]));
                fed.retain(|input| of_other.contains(input));
                self.ready.push_back(Aligned::Pair(ops, fed));
                next = pair.map(|at| at + 1);
            }
        }
        self.windows.iter_mut().zip(ends).for_each(|(window, end)| drop(window.drain(..end)));
    }
}

impl<'r> Iterator for Aligner<'r, '_> {
    type Item = Aligned<'r>;

    fn next(&mut self) -> Option<Aligned<'r>> {
        if self.ready.is_empty() {
            self.align_window();
        }
        self.ready.pop_front()
    }
}
