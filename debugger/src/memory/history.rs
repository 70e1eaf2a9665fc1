//! One device's memory up to a moment: every lifetime of the last range, and a few figures for each site before it.

use super::{Allocation, Change, Device, Inventory, Kind, Segment};
use crate::Node;
use gradtape_kernels::Layout;
use gradtape_recorder::format::{EventId, NameId, Phase, Role, Tensor};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;

/// Bounds the memory that a diagnosis takes, and spans several steps of a large model.
const WINDOW_EVENTS: u64 = 400_000;

/// A tensor that is replaced again and again by a larger copy of itself.
#[derive(Clone, Copy)]
pub(super) struct Growth {
    pub site: NameId,
    pub times: u64,
    pub since: EventId,
    pub bytes: u64,
}

/// What data flow says of a storage.
#[derive(Clone, Copy, Default)]
pub(super) struct Lineage {
    /// It is a weight, or was computed from weights alone.
    pub from_weights: bool,
    /// The earliest op of the graph that computed it.
    origin: Option<EventId>,
    /// The same for the graph that computed or last read it. Independent passes differ in this, and one chain does not.
    pub graph: Option<EventId>,
    pub growth: Option<Growth>,
}

pub(super) struct Life {
    pub allocation: Allocation,
    pub kind: Kind,
    pub lineage: Lineage,
}

impl std::ops::Deref for Life {
    type Target = Allocation;

    fn deref(&self) -> &Allocation {
        &self.allocation
    }
}

impl Life {
    pub fn spans(&self, event: EventId) -> bool {
        self.born <= event && self.freed.is_none_or(|freed| event < freed)
    }
}

/// An op of the window.
pub(super) struct Call {
    pub id: EventId,
    pub site: NameId,
    pub phase: Phase,
    pub forward: Option<EventId>,
    /// What it read, each with its writer, and what it wrote. Both are empty unless it computed part of a graph.
    pub inputs: Vec<(EventId, Option<EventId>)>,
    pub outputs: Vec<EventId>,
}

/// The live storages of one site.
#[derive(Default)]
pub(super) struct Pile {
    count: u64,
    bytes: u64,
    /// Since it was last cleared.
    most: u64,
    most_bytes: u64,
    /// When it last reached a new `most`.
    pub last_rise: EventId,
    /// The most bytes that it ever had and then gave up.
    pub cleared_bytes: u64,
    /// Before the last pass: the most that lived to see a backward pass, and the largest tensor.
    pub usual_count: u64,
    pub largest: Option<(u64, Option<Layout>)>,
}

impl Pile {
    fn add(&mut self, new: &Allocation, is_earlier: bool) {
        (self.count, self.bytes) = (self.count + 1, self.bytes.saturating_add(new.bytes));
        self.most_bytes = self.most_bytes.max(self.bytes);
        if self.count > self.most {
            (self.most, self.last_rise) = (self.count, new.born);
        }
        if is_earlier && !new.is_workspace && self.largest.as_ref().is_none_or(|(bytes, _)| *bytes < new.bytes) {
            self.largest = Some((new.bytes, new.layout.clone()));
        }
    }

    fn remove(&mut self, old: &Allocation, is_earlier: bool) {
        if is_earlier && old.met_backward {
            self.usual_count = self.usual_count.max(self.count);
        }
        (self.count, self.bytes) = (self.count.saturating_sub(1), self.bytes.saturating_sub(old.bytes));
        if self.bytes <= self.most_bytes / 4 {
            self.cleared_bytes = self.cleared_bytes.max(self.most_bytes);
            (self.most, self.most_bytes) = (self.count, self.bytes);
        }
    }
}

pub(super) struct History<'r> {
    pub rank: &'r Rank,
    pub device: Device,
    /// The window, and where its last pass begins.
    pub start: EventId,
    pub end: EventId,
    pub last_pass: EventId,
    /// Oldest first. Those that are alive at the end have no `freed`.
    pub lives: Vec<Life>,
    pub calls: Vec<Call>,
    pub piles: FxHashMap<NameId, Pile>,
    /// The most that was alive before the last pass, and within it with its event.
    pub earlier_peak: u64,
    pub last_peak: (u64, EventId),
    pub live_bytes: u64,
    pub segments: Vec<Segment>,
    pub is_whole: bool,
    /// The model is fed something other than a whole data set that is older than it.
    pub has_batches: bool,
    first_weight: Option<EventId>,
    lineages: FxHashMap<EventId, Lineage>,
    /// A custom function has one node, at its first op, and runs the rest with gradients off.
    in_function: bool,
}

impl<'r> History<'r> {
    /// Reads the events before `end`. The last pass is the one that holds `moment`.
    pub fn up_to(rank: &'r Rank, device: Device, moment: EventId, end: EventId) -> History<'r> {
        let start = EventId(end.0.saturating_sub(WINDOW_EVENTS));
        let mut inventory = Inventory::leading_to(rank, start..end);
        let last_pass = rank.steps.pass_of(moment).map_or(EventId(0), |numbered| numbered.pass.first_event);
        let mut history = History {
            rank,
            device,
            start: start.max(inventory.position()).min(end),
            end,
            last_pass,
            lives: Vec::new(),
            calls: Vec::new(),
            piles: FxHashMap::default(),
            earlier_peak: 0,
            last_peak: (0, moment),
            live_bytes: 0,
            segments: Vec::new(),
            is_whole: true,
            has_batches: false,
            first_weight: None,
            lineages: FxHashMap::default(),
            in_function: false,
        };
        let mut inherited: Vec<_> = inventory.live().filter(|old| old.device == device).collect();
        inherited.sort_by_key(|old| old.born);
        inherited.into_iter().for_each(|old| history.allocated(old, 0));
        inventory.advance(end, |inventory, _, change| match change {
            Change::Op(node) => history.op(node, inventory),
            Change::Allocated(new) if new.device == device => history.allocated(new, inventory.live_bytes(device)),
            Change::Freed(old) => history.freed(old),
            _ => {}
        });
        inventory.live().filter(|alive| alive.device == device).for_each(|alive| history.keep(alive));
        history.lives.sort_by_key(|life| (life.born, life.id));
        (history.live_bytes, history.segments) = (inventory.live_bytes(device), inventory.segments(device));
        history.is_whole = inventory.is_whole();
        history
    }

    pub fn alive(&self) -> impl Iterator<Item = &Life> {
        self.lives.iter().filter(|life| life.freed.is_none())
    }

    pub fn life_of(&self, allocation: Allocation) -> Life {
        let lineage = self.lineages.get(&allocation.id).copied().unwrap_or_default();
        let names = &self.rank.names;
        let is_lone_result =
            |site| names.site_module(site).is_some() && self.piles.get(&site).is_none_or(|pile| pile.count <= 2);
        let kind = match allocation.kind(self.rank) {
            // The pass that is under way has had no time to free it.
            Kind::Data if allocation.born >= self.last_pass && allocation.site.is_some_and(is_lone_result) => {
                Kind::Temporary
            }
            kind => kind,
        };
        Life { kind, lineage, allocation }
    }

    fn keep(&mut self, allocation: &Allocation) {
        self.lives.push(self.life_of(allocation.clone()));
    }

    fn allocated(&mut self, new: &Allocation, live_bytes: u64) {
        let is_earlier = new.born < self.last_pass;
        if let Some(site) = new.site {
            self.piles.entry(site).or_default().add(new, is_earlier);
        }
        if is_earlier {
            self.earlier_peak = self.earlier_peak.max(live_bytes);
        } else if live_bytes > self.last_peak.0 {
            self.last_peak = (live_bytes, new.born);
        }
    }

    fn freed(&mut self, old: &Allocation) {
        if old.device == self.device {
            if let Some(pile) = old.site.and_then(|site| self.piles.get_mut(&site)) {
                pile.remove(old, old.freed < Some(self.last_pass));
            }
            if old.freed >= Some(self.start) {
                self.keep(old);
            }
        }
        self.lineages.remove(&old.id);
    }

    fn op(&mut self, node: &Node, inventory: &Inventory) {
        let phase = node.phase();
        self.in_function = phase == Phase::Forward && !node.grad && (node.node || self.in_function);
        let written = || node.writes();
        let builds_graph = (node.node || self.in_function) && written().next().is_some();
        if node.id >= self.start {
            let inputs = node.inputs.iter().map(|input| (input.tensor.storage, input.tensor.writer));
            self.calls.push(Call {
                id: node.id,
                site: node.site,
                phase,
                forward: node.forward,
                inputs: inputs.filter(|_| builds_graph).collect(),
                outputs: written().map(|output| output.tensor.storage).filter(|_| builds_graph).collect(),
            });
        }
        if phase == Phase::Optimizer || written().next().is_none() {
            return;
        }
        let (mut from_weights, mut origin) = (!node.inputs.is_empty(), node.id);
        for input in &node.inputs {
            let known = self.lineages.get(&input.tensor.storage).copied().unwrap_or_default();
            let is_weight = node.label(&input.tensor).is_some_and(|label| label.role != Role::Gradient);
            from_weights &= is_weight || known.from_weights;
            origin = origin.min(known.origin.unwrap_or(origin));
        }
        if !self.has_batches && phase == Phase::Forward {
            self.look_for_batch(node, inventory);
        }
        let origin = Some(origin).filter(|_| builds_graph && !from_weights);
        for input in
            node.inputs.iter().filter(|input| origin.is_some() && inventory.get(input.tensor.storage).is_some())
        {
            self.lineages.entry(input.tensor.storage).or_default().graph = origin;
        }
        for made in written().filter_map(|output| inventory.get(output.tensor.storage)) {
            let growth = self.growth_of(made, node, inventory);
            let lineage = self.lineages.entry(made.id).or_default();
            *lineage = Lineage { from_weights, origin, graph: origin, growth: growth.or(lineage.growth) };
        }
    }

    fn look_for_batch(&mut self, node: &Node, inventory: &Inventory) {
        let (weights, others): (Vec<_>, Vec<_>) =
            node.inputs.iter().map(|input| &input.tensor).partition(|tensor| tensor.label.is_some());
        self.first_weight = weights.iter().map(|weight| weight.storage).chain(self.first_weight).min();
        let is_batch = |tensor: &&Tensor| {
            let known = self.lineages.get(&tensor.storage).copied().unwrap_or_default();
            let Some(data) = inventory.get(tensor.storage).filter(|_| known.origin.is_none() && !known.from_weights)
            else {
                return false;
            };
            let is_from_outside = data.site.is_none_or(|site| self.rank.names.site_module(site).is_none());
            let is_slice = tensor.layout.numel() <= data.bytes / 4 / tensor.layout.dtype.size_bytes() as u64;
            is_from_outside && (is_slice || self.first_weight.is_some_and(|first| first < data.id))
        };
        self.has_batches = (node.site_facts().module.is_some() || !weights.is_empty()) && others.iter().any(is_batch);
    }

    fn growth_of(&self, made: &Allocation, node: &Node, inventory: &Inventory) -> Option<Growth> {
        let site = made.site?;
        let others = node.inputs.iter().filter(|input| input.tensor.storage != made.id);
        let sources = others.filter_map(|input| inventory.get(input.tensor.storage));
        let growths = sources.clone().filter_map(|source| self.lineages.get(&source.id)?.growth);
        let largest = sources.map(|source| source.bytes).max().filter(|&bytes| bytes <= made.bytes)?;
        if (largest == made.bytes && growths.clone().next().is_none()) || !node.flow().moves {
            return None;
        }
        match growths.clone().filter(|growth| growth.site == site).max_by_key(|growth| growth.bytes) {
            Some(earlier) if earlier.bytes < made.bytes => {
                Some(Growth { times: earlier.times + 1, bytes: made.bytes, ..earlier })
            }
            None if largest == made.bytes => growths.max_by_key(|growth| growth.bytes),
            _ => Some(Growth { site, times: 0, since: node.id, bytes: made.bytes }),
        }
    }
}
