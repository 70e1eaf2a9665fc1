//! The layers' history, which thins with age.
//!
//! The summary only grows. So ever fewer rows are written as the run goes on, and the recent ones between them wait in
//! memory for its end.

use super::update_size::Moved;
use crate::format::{EventId, Label, Layers, Name, NameId, Role, Summary};
use crate::record::journal::Journal;
use crate::record::measure::Moment;
use gradtape_kernels::Stats;
use rustc_hash::FxHashMap;

/// Rows for each doubling of the run's length, and of their age, if the trace has room.
const MOST_ROWS_IN_DOUBLING: u64 = 32;
/// Such a number of rows takes at most this part of the trace.
const PARTS_OF_THE_TRACE: u64 = 1000;
/// Whatever its size, since every reader of a trace loads the summary.
const MOST_BYTES_IN_DOUBLING: u64 = 512 << 10;
const BYTES_OF_A_LAYER: u64 = 16;

pub const UNKNOWN: f32 = f32::NAN;

/// As the format has it.
pub fn rms(stats: &Stats) -> f32 {
    if stats.is_finite() { stats.rms as f32 } else { f32::INFINITY }
}

/// Two models may have layers of one name. The second is then `name #2`.
#[derive(Default)]
pub struct Labels {
    /// For the first label of each name: how many have been made, and those that are free again.
    twins: FxHashMap<NameId, (u32, Vec<NameId>)>,
    firsts: FxHashMap<NameId, NameId>,
}

impl Labels {
    pub fn take(&mut self, role: Role, name: &str, journal: &mut Journal) -> NameId {
        let mut intern = |name| journal.intern(Name::Label(Label { role, name }));
        let first = intern(name.to_owned());
        let (made, free) = self.twins.entry(first).or_default();
        let label = free.pop().unwrap_or_else(|| {
            *made += 1;
            if *made == 1 { first } else { intern(format!("{name} #{made}")) }
        });
        self.firsts.insert(label, first);
        label
    }

    pub fn give_back(&mut self, label: NameId) {
        if let Some(first) = self.firsts.remove(&label) {
            self.twins.entry(first).or_default().1.push(label);
        }
    }
}

pub struct Row {
    /// Of its update.
    count: u64,
    before: EventId,
    layers: Vec<(NameId, [f32; 3])>,
    /// By their places among the layers.
    moved: Vec<(usize, Moved)>,
}

impl Row {
    pub fn new(before: EventId, count: u64) -> Row {
        Row { count, before, layers: Vec::new(), moved: Vec::new() }
    }

    pub fn push(&mut self, label: NameId, values: [f32; 3], moved: Option<Moved>) {
        self.moved.extend(moved.map(|moved| (self.layers.len(), moved)));
        self.layers.push((label, values));
    }

    fn has_arrived(&self) -> bool {
        self.moved.iter().all(|(_, moved)| moved.has_arrived())
    }

    fn write(mut self, journal: &mut Journal) {
        for (at, moved) in &self.moved {
            let [weight, _, update] = &mut self.layers[*at].1;
            *update = moved.rms().map_or(UNKNOWN, |rms| if rms == 0.0 { 0.0 } else { rms as f32 / *weight });
        }
        let mut record = Layers { before: self.before, ..Layers::default() };
        self.layers.into_iter().for_each(|(label, values)| record.push(label, values));
        journal.summarise(Summary::Layers(record));
    }
}

#[derive(Default)]
pub struct History {
    /// To be written once a device has sent their blocks.
    due: Vec<Row>,
    recent: Vec<(u64, Row)>,
    rows: u64,
}

fn spacing(distance: u64, rows_in_doubling: u64) -> u64 {
    distance.div_ceil(2 * rows_in_doubling).next_power_of_two()
}

impl History {
    pub fn push(&mut self, row: Row, journal: &mut Journal) {
        let room = MOST_BYTES_IN_DOUBLING.min(journal.space().share.max_bytes() / PARTS_OF_THE_TRACE);
        let rows_in_doubling =
            (room / (BYTES_OF_A_LAYER * row.layers.len().max(1) as u64)).clamp(2, MOST_ROWS_IN_DOUBLING);
        // By all rows, since each trial of a sweep counts from 1.
        self.rows += 1;
        let (rows, is_first) = (self.rows, row.count == 1 && self.rows <= 2 * MOST_ROWS_IN_DOUBLING);
        if is_first || row.count.is_multiple_of(spacing(rows, rows_in_doubling)) {
            self.due.push(row);
        } else {
            self.recent.push((rows, row));
        }
        if rows.is_multiple_of(rows_in_doubling) {
            self.recent
                .retain(|(number, row)| row.count.is_multiple_of(spacing(2 * (rows - number), rows_in_doubling)));
        }
        self.due.extract_if(.., |row| row.has_arrived()).for_each(|row| row.write(journal));
    }

    pub fn finish(&mut self, memory: &mut Moment, journal: &mut Journal) {
        let rows = Vec::from_iter(self.due.drain(..).chain(self.recent.drain(..).map(|(_, row)| row)));
        if !rows.iter().all(Row::has_arrived) {
            memory.wait();
        }
        rows.into_iter().for_each(|row| row.write(journal));
    }
}
