//! What is alive just after one op: by line, by module, and block by block.

use super::{Allocation, Device, Inventory, Kind, Levels, StepMemory, total};
use crate::Place;
use gradtape_recorder::format::{Event, EventId};
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::hash::Hash;

const MOST_TALLIES: usize = 200;
/// Smaller pieces than these are left out.
const MOST_PIECES: usize = 5000;

/// The live memory of one line or one module.
#[derive(Debug)]
pub struct Tally {
    pub name: String,
    pub bytes: u64,
    pub levels: Levels,
    pub tensors: u64,
    /// Where the largest of them was made.
    pub place: Place,
}

/// A block of a segment, or a storage.
#[derive(Debug)]
pub struct Piece {
    /// From the start of its strip.
    pub offset: u64,
    pub bytes: u64,
    pub kind: Kind,
    pub shape: Option<String>,
    pub place: Place,
}

/// A segment of the allocator. What no piece covers is a hole.
#[derive(Debug)]
pub struct Strip {
    pub bytes: u64,
    pub free_bytes: u64,
    pub largest_hole: u64,
    pub pieces: Vec<Piece>,
}

#[derive(Debug)]
pub struct Snapshot {
    pub levels: Levels,
    /// Largest first, as are the modules.
    pub lines: Vec<Tally>,
    pub modules: Vec<Tally>,
    /// Where the trace lacks the device's allocator, one strip has the storages side by side, largest first.
    pub strips: Vec<Strip>,
    pub has_allocator: bool,
}

type Kinded<'a> = (&'a Allocation, Kind);

fn levels(members: &[Kinded]) -> Levels {
    Kind::ALL.map(|kind| total(members.iter().filter(|member| member.1 == kind).map(|member| member.0.bytes)))
}

/// `alive` has the largest first.
fn tallies<K: Hash + Eq>(
    rank: &Rank,
    alive: &[Kinded],
    key: impl Fn(&Allocation) -> K,
    name: impl Fn(K, &Place) -> String,
) -> Vec<Tally> {
    let mut groups: FxHashMap<K, Vec<Kinded>> = FxHashMap::default();
    alive.iter().for_each(|&member| groups.entry(key(member.0)).or_default().push(member));
    let tally = |(key, members): (K, Vec<Kinded>)| {
        let (place, levels) = (members[0].0.place(rank), levels(&members));
        Tally { name: name(key, &place), bytes: total(levels), levels, tensors: members.len() as u64, place }
    };
    let mut tallies: Vec<_> = groups.into_iter().map(tally).collect();
    tallies.sort_by_key(|tally| (Reverse(tally.bytes), tally.place.event));
    tallies.truncate(MOST_TALLIES);
    tallies
}

impl StepMemory {
    pub fn after(&self, rank: &Rank, op: EventId, device: Device) -> Snapshot {
        // An op's blocks follow it.
        let next = EventId(op.0.saturating_add(1));
        let blocks = rank.events(next..rank.end_event()).take_while(|(_, it)| matches!(**it, Event::Allocator(_)));
        let mut inventory = Inventory::starting_from(rank, Some(&self.start));
        inventory.advance(blocks.last().map_or(next, |(id, _)| EventId(id.0 + 1)), |_, _, _| {});

        let names = &rank.names;
        let kind = |it: &Allocation| self.kinds.get(&it.id).copied().unwrap_or_else(|| it.kind(rank));
        let here = inventory.live().filter(|alive| alive.device == device && alive.bytes > 0);
        let mut alive: Vec<_> = here.map(|alive| (alive, kind(alive))).collect();
        alive.sort_by_key(|(alive, _)| (Reverse(alive.bytes), alive.id));
        let least = alive.get(MOST_PIECES).map_or(0, |(first_left_out, _)| first_left_out.bytes);
        let piece = |alive: &Allocation, offset, bytes| Piece {
            offset,
            bytes,
            kind: kind(alive),
            shape: alive.shape_text(),
            place: alive.place(rank),
        };
        let mut strips = Vec::new();
        for segment in inventory.segments(device) {
            let owned = segment.blocks.iter().filter_map(|block| Some((block, inventory.get(block.owner)?)));
            let shown = owned.filter(|(_, alive)| alive.bytes >= least);
            strips.push(Strip {
                bytes: segment.bytes,
                free_bytes: segment.free_bytes(),
                largest_hole: segment.holes().map(|hole| hole.end - hole.start).max().unwrap_or(0),
                pieces: shown.map(|(block, it)| piece(it, block.address - segment.address, block.bytes)).collect(),
            });
        }
        let has_allocator = !strips.is_empty();
        if !has_allocator {
            let side_by_side = alive.iter().take(MOST_PIECES).scan(0u64, |end, (alive, _)| {
                let offset = std::mem::replace(end, end.saturating_add(alive.bytes));
                Some(piece(alive, offset, alive.bytes))
            });
            let (bytes, pieces) = (inventory.live_bytes(device), side_by_side.collect());
            strips.push(Strip { bytes, free_bytes: 0, largest_hole: 0, pieces });
        }
        let line = |alive: &Allocation| alive.site.and_then(|site| names.user_frame(site));
        let module = |alive: &Allocation| match alive.label.and_then(|label| names.label(label)) {
            Some(label) => super::shares::owner_of(&label.name),
            None => alive.site.and_then(|site| names.site_module(site)).map_or("", |module| &module.path),
        };
        let module_name = |path: &str, _: &Place| if path.is_empty() { "in no submodule" } else { path }.to_owned();
        Snapshot {
            levels: levels(&alive),
            lines: tallies(rank, &alive, line, |_, place| place.short_line()),
            modules: tallies(rank, &alive, module, module_name),
            strips,
            has_allocator,
        }
    }
}
