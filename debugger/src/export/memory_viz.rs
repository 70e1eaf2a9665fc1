//! The snapshot that PyTorch's memory viewer reads.

use super::Excerpt;
use super::pickle::{Object, dump};
use crate::memory::{Allocation, Block, Change, Device, Inventory, Kind, Segment, total};
use crate::{Node, STAMP};
use gradtape_recorder::format::{AllocatorAction, AllocatorEvent, Event, EventId, NameId, Summary};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::io::{self, Write};
use std::rc::Rc;

const SMALL_SEGMENT_BYTES: u64 = 2 << 20;
const MOST_GPUS: usize = 64;

/// One entry of a device's trace.
#[derive(Clone, Copy)]
struct Entry {
    action: &'static str,
    /// For `oom`, the bytes that were free.
    address: u64,
    bytes: u64,
    stream: u64,
    owner: Option<EventId>,
    site: Option<NameId>,
}

impl Entry {
    fn new(action: &'static str, address: u64, bytes: u64) -> Entry {
        Entry { action, address, bytes, stream: 0, owner: None, site: None }
    }
}

/// A history in which each address is allocated and then freed.
#[derive(Default)]
struct History {
    entries: Vec<Entry>,
    live: BTreeMap<u64, Entry>,
}

impl History {
    fn allocate(&mut self, entry: Entry) {
        self.free(entry.address);
        self.live.insert(entry.address, entry);
        self.entries.push(entry);
    }

    fn free(&mut self, address: u64) {
        let freed = self.live.remove(&address).into_iter();
        self.entries
            .extend(freed.flat_map(|it| ["free_requested", "free_completed"].map(|action| Entry { action, ..it })));
    }
}

/// One device, seen both ways, since only the end shows whether the trace has its allocator.
#[derive(Default)]
struct Histories {
    of_blocks: History,
    /// With made-up addresses, none of them used twice.
    of_storages: History,
    addresses: FxHashMap<EventId, u64>,
    next_address: u64,
}

impl Histories {
    fn allocated(&mut self, new: &Allocation) {
        if new.bytes > 0 {
            let entry = Entry::new("alloc", self.next_address, new.bytes);
            self.of_storages.allocate(Entry { owner: Some(new.id), site: new.site, ..entry });
            self.addresses.insert(new.id, self.next_address);
            self.next_address = self.next_address.saturating_add(new.bytes);
        }
    }

    fn allocator_step(&mut self, inventory: &Inventory, rank: &Rank, event: EventId, step: &AllocatorEvent) {
        let owner = step.storage.unwrap_or(event);
        let of_op = || Some(Node::get(rank, step.op?)?.site);
        let site = inventory.get(owner).and_then(|allocation| allocation.site).or_else(of_op);
        let entry = |action| Entry { stream: step.stream, site, ..Entry::new(action, step.address, step.bytes) };
        let bytes = step.requested_bytes.unwrap_or(step.bytes);
        let history = &mut self.of_blocks;
        match step.action {
            AllocatorAction::BlockAlloc => history.allocate(Entry { bytes, owner: Some(owner), ..entry("alloc") }),
            AllocatorAction::BlockFree => history.free(step.address),
            AllocatorAction::SegmentAlloc => history.entries.push(entry("segment_alloc")),
            AllocatorAction::SegmentFree => history.entries.push(entry("segment_free")),
            AllocatorAction::SegmentMap => history.entries.push(entry("segment_map")),
            AllocatorAction::SegmentUnmap => history.entries.push(entry("segment_unmap")),
            AllocatorAction::Refused => {
                let reserved = inventory.reserved_bytes(step.device).unwrap_or(0);
                let free = step.capacity_bytes.unwrap_or(0).saturating_sub(reserved);
                history.entries.push(Entry { address: free, bytes, ..entry("oom") });
            }
            _ => {}
        }
    }

    /// What was there before the first step that is shown.
    fn starting_with(inventory: &Inventory, device: Device) -> Histories {
        let mut histories = Histories::default();
        let mut live: Vec<_> = inventory.live().filter(|allocation| allocation.device == device).collect();
        live.sort_by_key(|allocation| allocation.id);
        live.into_iter().for_each(|allocation| histories.allocated(allocation));
        for Segment { address, bytes, stream, is_expandable, blocks } in inventory.segments(device) {
            let action = if is_expandable { "segment_map" } else { "segment_alloc" };
            histories.of_blocks.entries.push(Entry { stream, ..Entry::new(action, address, bytes) });
            for Block { address, requested_bytes, owner, .. } in blocks {
                let site = inventory.get(owner).and_then(|allocation| allocation.site);
                let entry = Entry::new("alloc", address, requested_bytes);
                histories.of_blocks.allocate(Entry { stream, owner: Some(owner), site, ..entry });
            }
        }
        histories
    }
}

struct Snapshot<'r> {
    rank: &'r Rank,
    kinds: FxHashMap<EventId, Kind>,
    stacks: FxHashMap<Option<NameId>, Rc<Object>>,
}

impl Snapshot<'_> {
    /// The op and its module stand above the frames, as if they were the innermost.
    fn frames(&mut self, site: Option<NameId>) -> Object {
        let names = &self.rank.names;
        let frame = |file: &str, line: u32, name: &str| {
            let (file, name) = (Object::Text(file.to_owned()), Object::Text(name.to_owned()));
            Object::Dict(vec![("filename", file), ("line", Object::Number(line.into())), ("name", name)])
        };
        let stack = |site: NameId| {
            let phase = names.site(site).map(|site| site.phase).unwrap_or_default().name();
            let module = names.site_module(site).filter(|module| !module.path.is_empty());
            let place = module.map_or(format!("<{phase}>"), |module| format!("<{phase} of {}>", module.path));
            let op = names.site_op(site).map(|def| frame(&place, 0, &def.name));
            op.into_iter().chain(names.site_frames(site).map(|it| frame(&it.file, it.line, &it.function))).collect()
        };
        let shared = self.stacks.entry(site).or_insert_with(|| Rc::new(Object::List(site.map_or(Vec::new(), stack))));
        Object::Shared(Rc::clone(shared))
    }

    fn category(&self, owner: Option<EventId>) -> Option<(&'static str, Object)> {
        Some(("category", Object::Word(self.kinds.get(&owner?)?.name())))
    }

    fn entry(&mut self, entry: &Entry) -> Object {
        let mut fields = vec![
            ("action", Object::Word(entry.action)),
            (if entry.action == "oom" { "device_free" } else { "addr" }, Object::Number(entry.address)),
            ("size", Object::Number(entry.bytes)),
            ("stream", Object::Number(entry.stream)),
            ("frames", self.frames(entry.site)),
        ];
        fields.extend(self.category(entry.owner));
        Object::Dict(fields)
    }

    fn segment(&mut self, device: usize, segment: &Segment, history: &History) -> Object {
        let holes = segment.holes().map(|hole| (hole.start, hole.end - hole.start, None));
        let used = segment.blocks.iter().map(|block| (block.address, block.bytes, Some(block)));
        let mut tiles: Vec<_> = holes.chain(used).collect();
        tiles.sort_by_key(|&(address, ..)| address);
        let tile = |(address, bytes, block): (u64, u64, Option<&Block>)| {
            let mut fields = vec![
                ("address", Object::Number(address)),
                ("size", Object::Number(bytes)),
                ("requested_size", Object::Number(block.map_or(0, |block| block.requested_bytes))),
                ("state", Object::Word(if block.is_some() { "active_allocated" } else { "inactive" })),
                ("frames", self.frames(history.live.get(&address).and_then(|entry| entry.site))),
            ];
            fields.extend(self.category(block.map(|block| block.owner)));
            Object::Dict(fields)
        };
        let blocks = Object::List(tiles.into_iter().map(tile).collect());
        let allocated = Object::Number(total(segment.blocks.iter().map(|block| block.bytes)));
        Object::Dict(vec![
            ("device", Object::Number(device as u64)),
            ("address", Object::Number(segment.address)),
            ("total_size", Object::Number(segment.bytes)),
            ("allocated_size", allocated.clone()),
            ("active_size", allocated),
            ("requested_size", Object::Number(total(segment.blocks.iter().map(|block| block.requested_bytes)))),
            ("stream", Object::Number(segment.stream)),
            ("segment_type", Object::Word(if segment.bytes <= SMALL_SEGMENT_BYTES { "small" } else { "large" })),
            ("is_expandable", Object::Bool(segment.is_expandable)),
            ("frames", self.frames(None)),
            ("blocks", blocks),
        ])
    }
}

/// With no allocator to show, each storage is a segment of its own.
fn own_segment(entry: &Entry) -> Segment {
    let Entry { address, bytes, stream, owner, .. } = *entry;
    let blocks = vec![Block { address, bytes, requested_bytes: bytes, owner: owner.unwrap_or_default() }];
    Segment { address, bytes, stream, is_expandable: false, blocks }
}

/// A GPU keeps its number, and other devices follow the last.
fn numbered(rank: &Rank, devices: impl Iterator<Item = Device>) -> Vec<Option<Device>> {
    let (mut gpus, mut others) = (Vec::new(), Vec::new());
    for device in devices {
        let number = device.and_then(|name| rank.names.text(name)?.strip_prefix("cuda:")?.parse::<usize>().ok());
        match number.filter(|&number| number < MOST_GPUS) {
            Some(number) => {
                gpus.resize(gpus.len().max(number + 1), None);
                gpus[number] = Some(device);
            }
            None => others.push(Some(device)),
        }
    }
    [gpus, others].concat()
}

/// Of the excerpt's first rank.
pub fn memory_viz(excerpt: &Excerpt, out: &mut dyn Write) -> io::Result<()> {
    let rank = excerpt.ranks[0];
    let events = excerpt.events(rank);
    let mut snapshot = Snapshot { rank, kinds: FxHashMap::default(), stacks: FxHashMap::default() };
    let mut inventory = Inventory::at(rank, events.start);
    let mut devices: BTreeMap<_, _> =
        inventory.devices().map(|it| (it, Histories::starting_with(&inventory, it))).collect();
    let errors = records!(rank, Summary::Error);
    let refusals = errors.filter(|it| it.memory.is_some() && events.start < it.before && it.before <= events.end);
    // The state at the end is the one to look at, so it is not that of a program which has freed everything.
    let last_op = Node::all_in(rank, events.clone()).next_back().map_or(events.end, |node| node.id);
    let first_free = rank.events(last_op..events.end).find(|(_, event)| matches!(**event, Event::Free { .. }));
    let end = first_free.map_or(events.end, |(id, _)| id);
    for refusal in refusals.map(Some).chain([None]) {
        let until = refusal.map_or(end, |raised| raised.before.min(end));
        inventory.advance(until, |inventory, event, change| match change {
            Change::Allocated(new) => devices.entry(new.device).or_default().allocated(new),
            Change::Freed(old) => {
                snapshot.kinds.insert(old.id, old.kind(rank));
                let histories = devices.entry(old.device).or_default();
                if let Some(address) = histories.addresses.remove(&old.id) {
                    histories.of_storages.free(address);
                }
            }
            Change::Allocator(step) => {
                devices.entry(step.device).or_default().allocator_step(inventory, rank, event, step)
            }
            Change::Op(_) => {}
        });
        if let Some((raised, fault)) = refusal.and_then(|raised| Some((raised, raised.memory.as_ref()?))) {
            let site = raised.op.and_then(|op| Node::get(rank, op)).map(|node| node.site);
            let entry = Entry { site, ..Entry::new("oom", fault.free_bytes.unwrap_or(0), fault.requested_bytes) };
            devices.entry(fault.device).or_default().of_storages.entries.push(entry);
        }
    }
    snapshot.kinds.extend(inventory.live().map(|allocation| (allocation.id, allocation.kind(rank))));

    let (mut traces, mut segments) = (Vec::new(), Vec::new());
    for (number, device) in numbered(rank, devices.keys().copied()).into_iter().enumerate() {
        let Histories { of_blocks, of_storages, .. } = device.and_then(|it| devices.remove(&it)).unwrap_or_default();
        let (own, history) = match device.filter(|&device| inventory.reserved_bytes(device).is_some()) {
            Some(device) => (inventory.segments(device), of_blocks),
            None => (of_storages.live.values().map(own_segment).collect(), of_storages),
        };
        segments.extend(own.iter().map(|segment| snapshot.segment(number, segment, &history)));
        traces.push(Object::List(history.entries.iter().map(|entry| snapshot.entry(entry)).collect()));
    }
    let parts = [("segments", Object::List(segments)), ("device_traces", Object::List(traces))];
    dump(&Object::Dict(parts.into()), out)?;
    // A pickle's readers stop at its end.
    out.write_all(STAMP.as_bytes())
}
