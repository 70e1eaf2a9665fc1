//! What is alive, event by event.

use super::{Allocation, Device, Segment};
use crate::{Framework, Node};
use gradtape_ops::aten;
use gradtape_recorder::format::*;
use gradtape_recorder::pool::Pool;
use gradtape_recorder::read::Rank;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

/// One thing that happened. The inventory already shows it.
#[derive(Clone, Copy)]
pub enum Change<'a> {
    /// It comes before the allocations that it made.
    Op(&'a Node<'a>),
    Allocated(&'a Allocation),
    Freed(&'a Allocation),
    /// A caching allocator's own step. PyTorch's come in batches, some time after their ops.
    Allocator(&'a AllocatorEvent),
}

type Visitor<'v, 'r> = dyn FnMut(&Inventory<'r>, EventId, Change<'_>) + 'v;

/// What the announced storages wait for before they count.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    TheirOp,
    /// The blocks of an op and its workspaces follow it, in their true order.
    TheirBlocks,
    /// Unrecorded, PyTorch would have added these two gradients in place, so their sum counts once they are gone.
    Frees,
}

/// The memory of one rank just before an event.
pub struct Inventory<'r> {
    rank: &'r Rank,
    next: EventId,
    known: FxHashMap<EventId, Allocation>,
    /// Those of `known` that do not count yet, in order.
    announced: Vec<EventId>,
    wait: Wait,
    live_bytes: BTreeMap<Device, u64>,
    pools: BTreeMap<Device, Pool>,
    latest_op: Option<(EventId, NameId)>,
    latest_backward: Option<EventId>,
    is_whole: bool,
    /// The event before `next` is not in the trace.
    is_in_gap: bool,
}

fn latest_census(rank: &Rank, event: EventId) -> Option<Census> {
    rank.censuses(EventId(0)..EventId(event.0.saturating_add(1))).next_back()
}

impl<'r> Inventory<'r> {
    pub(super) fn starting_from(rank: &'r Rank, census: Option<&Census>) -> Inventory<'r> {
        let mut inventory = Inventory {
            rank,
            next: census.map_or(EventId(0), |census| census.before),
            known: FxHashMap::default(),
            announced: Vec::new(),
            wait: Wait::TheirOp,
            live_bytes: BTreeMap::new(),
            pools: BTreeMap::new(),
            latest_op: None,
            latest_backward: None,
            is_whole: true,
            is_in_gap: false,
        };
        census.into_iter().for_each(|census| inventory.adopt(census, &mut |_, _, _| {}));
        inventory
    }

    /// Makes what is alive agree with a census.
    fn adopt(&mut self, census: &Census, visit: &mut Visitor<'_, 'r>) {
        let alive: FxHashSet<_> = census.alive.iter().map(|alive| (alive.id, alive.bytes)).collect();
        let gone = self.known.values().filter(|known| !alive.contains(&(known.id, known.bytes))).map(|known| known.id);
        for id in gone.sorted().collect_vec() {
            self.free(id, census.before, visit);
        }
        for alive in &census.alive {
            let Alive { id, bytes, device, op, site, workspace, in_graph, .. } = *alive;
            if let Entry::Vacant(unknown) = self.known.entry(id) {
                unknown.insert(Allocation {
                    layout: alive.tensor.as_ref().map(|tensor| tensor.layout.clone()),
                    label: alive.tensor.as_ref().and_then(|tensor| tensor.label),
                    is_workspace: workspace,
                    ..Allocation { id, bytes, device, op, site, in_graph, ..Allocation::default() }
                });
                self.count(id, id, &mut |inventory, _, change| visit(inventory, census.before, change));
            }
        }
        self.pools.clear();
        for step in &census.allocator {
            self.lay_out(step, step.storage.unwrap_or_default());
        }
    }

    /// As early as the trace allows: before event 0, or where a trace that was cut down begins.
    pub fn new(rank: &'r Rank) -> Inventory<'r> {
        let first = || rank.censuses(EventId(0)..EventId(u64::MAX)).next();
        Inventory::starting_from(rank, rank.event(EventId(0)).is_none().then(first).flatten().as_ref())
    }

    /// Where to begin reading `events`: at a census before them, or else after the last ops that were rotated out.
    pub(crate) fn leading_to(rank: &'r Rank, events: Range<EventId>) -> Inventory<'r> {
        let resumes = rank.rotated_events().map(|gone| gone.end).rfind(|&end| end < events.end);
        match latest_census(rank, events.start.max(resumes.unwrap_or_default())) {
            Some(census) => Inventory::starting_from(rank, Some(&census)),
            None => Inventory::new(rank),
        }
    }

    /// Just before an event. This reads all the events since the latest census, or since the start.
    pub fn at(rank: &'r Rank, event: EventId) -> Inventory<'r> {
        let mut inventory = Inventory::starting_from(rank, latest_census(rank, event).as_ref());
        inventory.advance(event, |_, _, _| {});
        inventory
    }

    /// The first event that it has not read.
    pub fn position(&self) -> EventId {
        self.next
    }

    /// Whether no event was missing on the way here.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Those that have held anything so far.
    pub fn devices(&self) -> impl Iterator<Item = Device> {
        self.live_bytes.keys().copied()
    }

    /// In no order.
    pub fn live(&self) -> impl Iterator<Item = &Allocation> {
        self.known.values().filter(|allocation| self.announced.binary_search(&allocation.id).is_err())
    }

    pub fn get(&self, id: EventId) -> Option<&Allocation> {
        self.known.get(&id)
    }

    pub fn live_bytes(&self, device: Device) -> u64 {
        self.live_bytes.get(&device).copied().unwrap_or(0)
    }

    /// The bytes of its segments, if the trace has this device's allocator.
    pub(crate) fn reserved_bytes(&self, device: Device) -> Option<u64> {
        self.pools.get(&device).map(|pool| pool.reserved_bytes)
    }

    /// By address. There are none unless the trace has this device's allocator.
    pub fn segments(&self, device: Device) -> Vec<Segment> {
        self.pools.get(&device).map(Pool::segments).unwrap_or_default()
    }

    /// What a trace needs in place of all the events before this point.
    pub fn census(&self) -> Census {
        let describe = |allocation: &Allocation| {
            let Allocation { id, bytes, device, op, site, label, in_graph, .. } = *allocation;
            let tensor = allocation.layout.clone().map(|layout| Tensor { label, ..Tensor::unplaced(layout) });
            Alive { id, bytes, device, op, site, tensor, in_graph, workspace: allocation.is_workspace }
        };
        let mut alive: Vec<_> = self.known.values().map(describe).collect();
        alive.sort_by_key(|alive| alive.id);
        let allocator = self.pools.iter().flat_map(|(&device, pool)| pool.steps(device)).collect();
        Census { before: self.next, alive, allocator }
    }

    /// Reads on to just before `end`, and tells `visit` of each change and the event at which it came.
    pub fn advance(&mut self, end: EventId, mut visit: impl FnMut(&Inventory<'r>, EventId, Change<'_>)) {
        let rank = self.rank;
        rank.for_each_event(self.next..end.max(self.next), |id, event| {
            if std::mem::take(&mut self.is_in_gap) || id != self.next {
                self.is_whole = false;
                self.settle(id, &mut visit);
                rank.censuses(id..EventId(id.0.saturating_add(1))).for_each(|census| self.adopt(&census, &mut visit));
            }
            self.next = EventId(id.0.saturating_add(1));
            match (&*event, self.wait) {
                (_, Wait::TheirOp) | (Event::Allocator(_), _) | (Event::Free { .. }, Wait::Frees) => {}
                _ => self.settle(EventId(id.0.saturating_sub(1)), &mut visit),
            }
            match *event {
                Event::Storage { bytes, device } => {
                    self.known.insert(id, Allocation { id, bytes, device, born: id, ..Allocation::default() });
                    self.announced.push(id);
                }
                Event::Resize { storage, bytes } => {
                    if let Some(old) = self.free(storage, id, &mut visit) {
                        self.known.insert(storage, Allocation { bytes, freed: None, ..old });
                        self.count(storage, id, &mut visit);
                    }
                }
                Event::Free { storage } => _ = self.free(storage, id, &mut visit),
                Event::Allocator(ref step) => self.allocator_step(step, id, &mut visit),
                Event::Op(_) => Node::new(rank, id, event).iter().for_each(|node| self.op(node, &mut visit)),
                Event::Samples(_) => {}
            }
        });
        let end = end.min(rank.end_event());
        self.is_in_gap |= self.next < end;
        self.is_whole &= !self.is_in_gap;
        self.next = self.next.max(end);
        if self.wait != Wait::TheirOp {
            self.settle(EventId(self.next.0.saturating_sub(1)), &mut visit);
        }
    }

    fn count(&mut self, id: EventId, now: EventId, visit: &mut Visitor<'_, 'r>) {
        let Some(allocation) = self.known.get_mut(&id) else { return };
        allocation.born = now;
        let live = self.live_bytes.entry(allocation.device).or_default();
        *live = live.saturating_add(allocation.bytes);
        visit(self, now, Change::Allocated(&self.known[&id]));
    }

    fn count_if_announced(&mut self, id: EventId, now: EventId, visit: &mut Visitor<'_, 'r>) {
        if let Ok(at) = self.announced.binary_search(&id) {
            self.announced.remove(at);
            self.count(id, now, visit);
        }
    }

    fn settle(&mut self, now: EventId, visit: &mut Visitor<'_, 'r>) {
        for id in std::mem::take(&mut self.announced) {
            self.count(id, now, visit);
        }
        self.wait = Wait::TheirOp;
    }

    fn free(&mut self, id: EventId, now: EventId, visit: &mut Visitor<'_, 'r>) -> Option<Allocation> {
        self.count_if_announced(id, now, visit);
        let mut allocation = self.known.remove(&id)?;
        (allocation.freed, allocation.met_backward) = (Some(now), self.latest_backward > Some(allocation.born));
        let live = self.live_bytes.entry(allocation.device).or_default();
        *live = live.saturating_sub(allocation.bytes);
        visit(self, now, Change::Freed(&allocation));
        Some(allocation)
    }

    /// Returns the owner of a block that the step ends.
    fn lay_out(&mut self, step: &AllocatorEvent, owner: EventId) -> Option<EventId> {
        if step.action == AllocatorAction::Refused {
            return None;
        }
        self.pools.entry(step.device).or_default().apply(step, owner).map(|block| block.owner)
    }

    fn allocator_step(&mut self, step: &AllocatorEvent, now: EventId, visit: &mut Visitor<'_, 'r>) {
        let allocates = step.action == AllocatorAction::BlockAlloc;
        if allocates && step.storage.is_none() {
            let site = step.op.and_then(|op| match self.latest_op {
                Some((latest, site)) if latest == op => Some(site),
                _ => Node::get(self.rank, op).map(|node| node.site),
            });
            let (bytes, device, op) = (step.requested_bytes.unwrap_or(step.bytes), step.device, step.op);
            let workspace =
                Allocation { id: now, is_workspace: true, bytes, device, op, site, ..Allocation::default() };
            self.known.insert(now, workspace);
            self.announced.push(now);
        }
        let owner = step.storage.unwrap_or(now);
        if let Some(ended) = self.lay_out(step, owner)
            && self.known.get(&ended).is_some_and(|allocation| allocation.is_workspace)
        {
            self.free(ended, now, visit);
        }
        if allocates {
            self.count_if_announced(owner, now, visit);
        }
        visit(self, now, Change::Allocator(step));
    }

    fn op(&mut self, node: &Node, visit: &mut Visitor<'_, 'r>) {
        let site = node.site_facts();
        let accumulates = node.is_built_in_backward() && node.autograd_node().is_some_and(aten::is_accumulator);
        let inputs = node.inputs.iter().map(|input| (&input.tensor, None));
        for (tensor, output) in node.outputs.iter().enumerate().map(|(at, it)| (&it.tensor, Some(at))).chain(inputs) {
            let is_output = output.is_some();
            let Some(allocation) = self.known.get_mut(&tensor.storage) else { continue };
            if allocation.op.is_none() {
                (allocation.op, allocation.site) =
                    (Some(node.id), Some(output.map_or(node.site, |at| node.site_of_output(at))));
                allocation.layout = Some(tensor.layout.clone());
            }
            allocation.label = tensor.label.or(allocation.label);
            allocation.in_graph |= node.node;
            allocation.is_read_by_backward |= site.phase == Phase::Backward && !is_output;
            allocation.is_accumulated_gradient |= accumulates && is_output;
            if site.phase == Phase::Forward {
                allocation.last_use = Some((node.id, node.site));
            }
        }
        if site.phase == Phase::Backward {
            self.latest_backward = Some(node.id);
        }
        self.latest_op = Some((node.id, node.site));
        let joins_gradients = crate::node::joins_gradients(self.rank, node.site)
            && !node.grad
            && Framework::of(self.rank) == Framework::Torch;
        self.wait = if joins_gradients { Wait::Frees } else { Wait::TheirBlocks };
        visit(self, node.id, Change::Op(node));
    }
}
