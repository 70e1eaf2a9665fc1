//! Memory that piles up, and the tensor that the program keeps.

use super::history::{History, Life, Pile};
use super::shares::{Holder, Weights, by_line};
use super::timeline::{Span, peak};
use super::{Kind, pins, total};
use crate::node::dense_bytes;
use crate::{Node, Place};
use gradtape_ops::aten::base_name;
use gradtape_recorder::format::{Effect, EventId, NameId, Phase, Summary, Variable};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use std::collections::BTreeMap;

/// Two are usual: a variable holds the last pass's tensor until this pass's replaces it.
const LEAST_PASSES: usize = 3;
const LEAST_ROUNDS_IN_PASS: usize = 4;
const MOST_PINS: usize = 4;

/// How the kept tensor comes to hold so much.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    /// Its graph holds activations.
    Graph,
    /// It is a small view of a large storage.
    View,
    /// A custom function keeps its own result on its context, so that each holds the other.
    Context,
    /// The program keeps one each time.
    Collection,
    /// It is replaced by a larger copy of itself.
    Concatenation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Period {
    Step,
    /// It grows within one step.
    Batch,
}

#[derive(Clone, Debug, Serialize)]
pub struct Leak {
    /// The tensor that the program keeps. Its `bytes` are all that have leaked.
    pub kept: Holder,
    pub way: Way,
    /// As in `metric.scores`.
    pub variable: Option<String>,
    pub since_step: u64,
    pub per: Period,
    pub growth_bytes: u64,
    /// The lines that made the leaked memory.
    pub pins: Vec<Holder>,
    /// An estimate of how many more of `per` the capacity allows. Given for a run that did not fail.
    pub steps_left: Option<u64>,
}

pub(super) struct Finding {
    pub leak: Leak,
    /// The window's lifetimes as they would be without it.
    pub mended: Vec<Span>,
    /// How much more the end needs than what came before, the leak aside.
    pub jump_bytes: u64,
    /// It has grown lately, from pass to pass, and beyond any size at which it was cleared before.
    pub is_ongoing: bool,
}

/// The live storages of a site that has too many, oldest first.
struct Heap<'h> {
    site: NameId,
    members: Vec<&'h Life>,
    since: EventId,
    /// How many times it has grown.
    rounds: u64,
    spans_passes: bool,
    is_rising: bool,
    is_concatenation: bool,
}

impl Heap<'_> {
    fn bytes(&self) -> u64 {
        total(self.members.iter().map(|life| life.bytes))
    }
}

/// The place at which a heap's memory is kept.
#[derive(Clone, Copy)]
struct Keeper {
    site: NameId,
    op: EventId,
    storage: EventId,
}

fn distinct<T: std::hash::Hash + Eq>(items: impl Iterator<Item = T>) -> usize {
    items.collect::<FxHashSet<_>>().len()
}

fn pass_number(history: &History, event: EventId) -> Option<(u64, u32)> {
    history.rank.steps.pass_of(event).map(|numbered| (numbered.step, numbered.number))
}

fn heap_of<'h>(history: &History, site: NameId, pile: &Pile, members: Vec<&'h Life>) -> Option<Heap<'h>> {
    let (first, last) = (*members.first()?, *members.last()?);
    let is_lately = |event: EventId, period: u64| history.end.0.saturating_sub(event.0) / 2 <= period;
    if let Some(growth) = last.lineage.growth.filter(|growth| growth.times >= LEAST_PASSES as u64) {
        let spans_passes = pass_number(history, growth.since) != pass_number(history, last.born);
        let is_rising = is_lately(last.born, last.born.0.saturating_sub(growth.since.0) / growth.times);
        let (site, since, rounds) = (growth.site, growth.since, growth.times + 1);
        let heap = Heap { site, members, since, rounds, spans_passes, is_rising, is_concatenation: true };
        // A dense block also concatenates again and again, but within one graph.
        return (spans_passes || !last.in_graph).then_some(heap);
    }
    let passes = distinct(members.iter().map(|life| pass_number(history, life.born)));
    let graphs = distinct(members.iter().map(|life| life.lineage.graph.or(life.op)));
    let is_forward = history.rank.names.site(site)?.phase == Phase::Forward;
    let loops_in_pass = graphs >= LEAST_ROUNDS_IN_PASS
        && is_forward
        && last.kind != Kind::Parameter
        && !last.lineage.from_weights
        && members.len() as u64 > pile.usual_count.saturating_mul(2);
    let spans_passes = passes >= LEAST_PASSES;
    let longest_pause = members.windows(2).map(|pair| pair[1].born.0 - pair[0].born.0).max()?;
    if !spans_passes && !loops_in_pass {
        return None;
    }
    let (rounds, is_rising) =
        (if spans_passes { passes } else { graphs } as u64, is_lately(pile.last_rise, longest_pause));
    let runs_model = |events: std::ops::Range<EventId>| {
        let calls = &history.calls[history.calls.partition_point(|call| call.id < events.start)..];
        calls.iter().take_while(|call| call.id < events.end).any(|it| history.rank.names.site_module(it.site).is_some())
    };
    // Loading a data set is over once the model runs.
    let is_rising =
        is_rising && (spans_passes || runs_model(first.born..last.born) || !runs_model(last.born..history.end));
    Some(Heap { site, members, since: first.born, rounds, spans_passes, is_rising, is_concatenation: false })
}

fn heaps<'h>(history: &'h History) -> Vec<Heap<'h>> {
    let optimizers = records!(history.rank, Summary::Optimizer).count();
    // One optimizer's state grows as more parameters get gradients, and no further.
    let can_leak =
        |life: &&Life| !life.is_workspace && (life.kind != Kind::OptimizerState || optimizers >= LEAST_PASSES);
    let mut by_site: BTreeMap<NameId, Vec<&Life>> = BTreeMap::new();
    for life in history.alive().filter(can_leak) {
        life.site.into_iter().for_each(|site| by_site.entry(site).or_default().push(life));
    }
    by_site
        .into_iter()
        .filter_map(|(site, members)| heap_of(history, site, history.piles.get(&site)?, members))
        .collect()
}

fn keeper_of(history: &History, heap: &Heap, roots: &FxHashMap<EventId, pins::Root>) -> Option<Keeper> {
    let ids: FxHashSet<_> = heap.members.iter().map(|life| life.id).collect();
    let is_in_container = records!(history.rank, Summary::Variable).any(|variable| {
        distinct(variable.sample.iter().map(|tensor| tensor.storage).filter(|id| ids.contains(id))) >= LEAST_PASSES
    });
    let mut votes: BTreeMap<NameId, (usize, Keeper)> = BTreeMap::new();
    let mut recent: Vec<_> = heap.members.iter().filter(|life| life.born >= history.start).collect();
    if recent.len() < LEAST_PASSES {
        recent = heap.members.iter().collect();
    }
    for life in recent {
        let root = roots.get(&life.id).filter(|_| !is_in_container && !heap.is_concatenation);
        let own = Keeper { site: heap.site, op: life.op.unwrap_or(life.born), storage: life.id };
        let keeper = root.map_or(own, |root| Keeper { site: root.site, op: root.op, storage: root.storage });
        votes.entry(keeper.site).or_insert((0, keeper)).0 += 1;
    }
    votes.into_values().max_by_key(|(count, _)| *count).map(|(_, keeper)| keeper)
}

/// A view that no op has read since was made to be kept.
fn last_view<'r>(history: &History<'r>, storage: EventId) -> Option<Node<'r>> {
    let (op, _) = history.alive().find(|life| life.id == storage)?.last_use?;
    Node::get(history.rank, op)
        .filter(|node| !node.outputs.is_empty() && node.outputs.iter().all(|output| output.effect == Effect::Alias))
}

fn variable_of(history: &History, keeper: Keeper, main: &Heap) -> Option<String> {
    let copy = main.members.last().and_then(|latest| latest.site).filter(|_| main.is_concatenation);
    let own: FxHashSet<_> =
        history.lives.iter().filter(|life| life.site == copy.or(Some(keeper.site))).map(|it| it.id).collect();
    let holds_it = |variable: &&Variable| {
        variable.sample.iter().any(|tensor| {
            let writer = || Node::get(history.rank, tensor.writer?).map(|node| node.site);
            own.contains(&tensor.storage) || writer() == Some(keeper.site)
        })
    };
    let likelihood = |variable: &&Variable| (variable.tensors, variable.before, std::cmp::Reverse(variable.name.len()));
    records!(history.rank, Summary::Variable)
        .filter(holds_it)
        .max_by_key(likelihood)
        .map(|variable| variable.name.clone())
}

/// Each round's tensors would live until the next round's took their variables.
fn mend(history: &History, keeper: Keeper, heaps: &[Heap], request: Option<&Life>) -> Vec<Span> {
    let names = &history.rank.names;
    // `total += loss` is another op the first time, when `total` is still a number.
    let deed = |site| Some((names.site(site)?.stack, names.site(site)?.module, base_name(&names.site_op(site)?.name)));
    let alike: FxHashSet<_> = names.sites().map(|(id, _)| id).filter(|&id| deed(id) == deed(keeper.site)).collect();
    let rounds: Vec<_> = history.calls.iter().filter(|call| alike.contains(&call.site)).collect();
    let freed: FxHashMap<_, _> = history.lives.iter().filter_map(|life| Some((life.id, life.freed?))).collect();
    let is_sum = rounds.windows(2).any(|pair| pair[1].inputs.iter().any(|(_, writer)| *writer == Some(pair[0].id)));
    // A running sum takes each round's term, and the trace shows when the program let go of that.
    let term_freed = |round: usize| {
        let &(term, _) = rounds.get(round).filter(|_| is_sum)?.inputs.iter().max_by_key(|(_, writer)| *writer)?;
        freed.get(&term).copied()
    };
    let sites = |concatenated| {
        let heaps = heaps.iter().filter(move |heap| heap.is_concatenation == concatenated);
        heaps
            .flat_map(|heap| heap.members.iter().filter_map(|life| life.site).chain([heap.site]))
            .collect::<FxHashSet<_>>()
    };
    let (collected, concatenated) = (sites(false), sites(true));
    // A graph that backward was told to retain lives as long as any of its results, such as the loss.
    let mut last_result_freed = FxHashMap::<_, EventId>::default();
    for (life, freed) in history.lives.iter().filter(|life| life.in_graph).filter_map(|it| Some((it, it.freed?))) {
        let latest = last_result_freed.entry(pass_number(history, life.born)).or_default();
        *latest = freed.max(*latest);
    }
    let retained_until = |life: &Life| {
        last_result_freed.get(&pass_number(history, life.born)).copied().filter(|_| life.is_read_by_backward)
    };
    let mended = |life: &Life| match life.site {
        Some(site) if concatenated.contains(&site) => None,
        Some(site) if collected.contains(&site) && life.born < history.start => None,
        Some(site) if collected.contains(&site) => {
            let own_round = rounds.partition_point(|round| round.id < life.op.unwrap_or(life.born));
            let replaced = || rounds.get(own_round + 1).map(|round| EventId(round.id.0.saturating_add(1)));
            let end = term_freed(own_round).or_else(replaced);
            Some(Span::of(life).ending_by(end.map(|end| retained_until(life).map_or(end, |until| until.max(end)))))
        }
        _ => Some(Span::of(life)),
    };
    history.lives.iter().chain(request).filter_map(mended).collect()
}

fn describe(
    history: &History,
    weights: &Weights,
    keeper: Keeper,
    heaps: &[Heap],
    main: &Heap,
    pinned_bytes: u64,
) -> Leak {
    let (rank, bytes) = (history.rank, total(heaps.iter().map(Heap::bytes)));
    let is_by_graph = pinned_bytes >= bytes / 2;
    let view = last_view(history, keeper.storage).filter(|_| !is_by_graph && !main.is_concatenation);
    let maker = view.clone().or_else(|| Node::get(rank, keeper.op));
    let outputs = maker.iter().flat_map(|node| &node.outputs);
    let layout = outputs.map(|output| &output.tensor).find(|it| it.storage == keeper.storage).map(|it| &it.layout);
    let storage = history.alive().find(|life| life.id == keeper.storage);
    let is_sliver = |life: &Life| layout.is_some_and(|it| dense_bytes(it) <= life.bytes / 2);
    let variable = variable_of(history, keeper, main);
    // Gradients are off in a custom function, whose ops still build a graph. What it saves properly, backward frees.
    let builds_graph = history.calls.iter().any(|call| call.id == keeper.op && !call.outputs.is_empty());
    let is_in_function = builds_graph && Node::get(rank, keeper.op).is_some_and(|op| !op.grad && !op.is_region());
    let is_on_context = is_in_function
        && variable.as_ref().is_none_or(|name| name.starts_with("ctx."))
        && storage.is_some_and(|life| life.is_read_by_backward);
    let way = match main.is_concatenation {
        true => Way::Concatenation,
        false if is_on_context => Way::Context,
        false if is_by_graph => Way::Graph,
        false if view.is_some() && storage.is_some_and(is_sliver) => Way::View,
        false => Way::Collection,
    };
    let since_step = rank.steps.step_of(main.since);
    let steps = rank.steps.step_of(history.end).saturating_sub(since_step);
    let per_step = main.spans_passes && steps >= 2;
    let piled = if main.is_concatenation { main.members.last().map_or(0, |latest| latest.bytes) } else { bytes };
    let members = heaps.iter().flat_map(|heap| &heap.members).map(|life| (*life, life.bytes));
    Leak {
        kept: Holder {
            place: view.map_or_else(|| Place::of_site(rank, keeper.op, keeper.site), |view| view.place()),
            bytes,
            tensors: heaps.iter().map(|heap| heap.members.len() as u64).sum(),
            kind: storage.map_or(Kind::Activation, |life| life.kind),
            shape: layout.map(ToString::to_string).or_else(|| storage?.shape_text()),
        },
        way,
        variable,
        since_step,
        per: if per_step { Period::Step } else { Period::Batch },
        growth_bytes: piled / if per_step { steps } else { main.rounds.max(1) },
        pins: by_line(history, weights, members).into_iter().take(MOST_PINS).collect(),
        steps_left: None,
    }
}

/// The largest leak at the end of a history. `request` is one that was refused there.
pub(super) fn find(history: &History, weights: &Weights, request: Option<&Life>) -> Option<Finding> {
    let heaps = heaps(history);
    let piling: FxHashSet<_> = heaps.iter().map(|heap| heap.site).collect();
    let roots = pins::roots(history, |site| piling.contains(&site));
    let mut lines: FxHashMap<_, Vec<(Keeper, Heap)>> = FxHashMap::default();
    for heap in heaps {
        // A data set or a full buffer has stopped growing for a reason. A heap of old graphs has none.
        if let Some(keeper) = keeper_of(history, &heap, &roots).filter(|it| heap.is_rising || it.site != heap.site) {
            lines.entry(history.rank.names.user_frame(keeper.site)).or_default().push((keeper, heap));
        }
    }
    let size = |line: &Vec<(Keeper, Heap)>| (total(line.iter().map(|(_, heap)| heap.bytes())), line[0].1.site);
    let (keepers, heaps): (Vec<_>, Vec<_>) = lines.into_values().max_by_key(size)?.into_iter().unzip();
    let (keeper, main) = keepers.iter().copied().zip(&heaps).max_by_key(|(_, heap)| heap.bytes())?;
    let is_pinned = |(keeper, heap): &(&Keeper, &Heap)| keeper.site != heap.site;
    let pinned_bytes = total(keepers.iter().zip(&heaps).filter(is_pinned).map(|(_, heap)| heap.bytes()));
    let mended = mend(history, keeper, &heaps, request);

    let third = main.members.get(2).map_or(history.end, |life| life.born);
    let settled = if main.spans_passes { history.last_pass } else { third }.max(history.start);
    let usual = peak(mended.iter().filter(|span| span.born <= settled).copied());
    let needed = total(mended.iter().filter(|span| span.outlasts_trace()).map(|span| span.bytes));
    let cleared = history.piles.get(&main.site).map_or(0, |pile| pile.cleared_bytes);
    Some(Finding {
        leak: describe(history, weights, keeper, &heaps, main, pinned_bytes),
        jump_bytes: needed.saturating_sub(usual),
        is_ongoing: main.spans_passes && main.is_rising && main.bytes() / 5 * 4 > cleared,
        mended,
    })
}
