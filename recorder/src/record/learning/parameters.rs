//! The table of parameters, with their counts.

use super::gradient::{Applied, Gradient};
use super::history::{Labels, Row, UNKNOWN, rms};
use super::update_size::{Before, is_sampled};
use crate::format::{Effect, NameId, Parameter, Phase, Role};
use crate::record::handle::PerStorage;
use crate::record::journal::Journal;
use crate::record::measure::{Moment, Storages};
use crate::record::{Call, Handle, Operand};
use gradtape_kernels::Stats;
use slab::Slab;
use smallvec::SmallVec;

const MOST_PARAMETERS: usize = 1 << 14;

struct Entry {
    counts: Parameter,
    /// `None` once it is freed.
    view: Option<Operand>,
    gradient: Gradient,
    /// Its label in the history.
    label: Option<NameId>,
    rms: f32,
    /// Since the last row.
    gradient_norm: f32,
    /// Now, and after the update before.
    digests: [Option<u64>; 2],
    /// The count of the last update that wrote to it.
    update: u64,
    sample: Option<Before>,
}

/// The entries that a storage holds, and those whose gradients it has held.
#[derive(Default)]
struct Links {
    parameters: SmallVec<[usize; 1]>,
    gradients: SmallVec<[usize; 1]>,
}

#[derive(Default)]
pub struct Table {
    entries: Slab<Entry>,
    storages: PerStorage<Links>,
    labels: Labels,
    has_run_backward: bool,
    /// The gradients that the latest op of backward read.
    read: SmallVec<[Handle; 2]>,
    /// The latest site to clear gradients, since backward.
    clearing: Option<NameId>,
}

fn name_of(label: Option<NameId>, journal: &Journal) -> Option<&str> {
    Some(journal.names().label(label?)?.name.as_str()).filter(|name| !name.is_empty())
}

/// Storages.
impl Table {
    pub fn add(&mut self, storage: Handle) {
        self.storages.set(storage, Links::default());
    }

    /// An input that wanted its gradient once, or a weight that has moved to a device, is forgotten.
    pub fn free(&mut self, storage: Handle) {
        self.clear_gradients(storage);
        for number in std::mem::take(&mut self.storages[storage].parameters) {
            let Some(entry) = self.entries.get_mut(number) else { continue };
            (entry.view, entry.sample) = (None, None);
            if entry.counts.gradients <= 1 && entry.counts.holder.is_none() {
                entry.label.into_iter().for_each(|label| self.labels.give_back(label));
                self.entries.remove(number);
            }
        }
    }

    fn number_of(&self, storage: Handle, offset: u64) -> Option<usize> {
        let begins_there = |&number: &usize| {
            self.entries.get(number).and_then(|it| it.view.as_ref()).is_some_and(|it| it.layout.offset == offset)
        };
        let own = &self.storages[storage].parameters;
        if let [only] = own[..]
            && offset == 0
        {
            Some(only)
        } else {
            own.iter().copied().find(begins_there)
        }
    }

    fn entry(&mut self, view: &Operand, is_bare: bool, storages: &Storages) -> Option<(usize, &mut Entry)> {
        let number = self.number_of(view.storage, view.layout.offset).or_else(|| {
            let storage = (self.entries.len() < MOST_PARAMETERS).then(|| &storages[view.storage])?;
            let stats = storage.latest.as_ref().filter(|(known, _)| *known == view.layout).map(|(_, stats)| stats);
            let dtype = view.layout.dtype.name().to_owned();
            let entry = Entry {
                counts: Parameter { storage: storage.id, dtype, bare: is_bare, ..Parameter::default() },
                view: Some(view.clone()),
                gradient: Gradient::default(),
                label: None,
                rms: stats.map_or(UNKNOWN, rms),
                gradient_norm: UNKNOWN,
                digests: [stats.map(|stats| stats.digest); 2],
                update: 0,
                sample: None,
            };
            let number = self.entries.insert(entry);
            self.storages[view.storage].parameters.push(number);
            Some(number)
        })?;
        Some((number, self.entries.get_mut(number)?))
    }

    pub fn declare(&mut self, view: &Operand, is_bare: bool, storages: &Storages) {
        let label = storages[view.storage].label_of(&view.layout);
        let renamed = self.entry(view, is_bare, storages).filter(|(_, entry)| entry.counts.label != label);
        let old = renamed.and_then(|(_, entry)| {
            entry.counts.label = label;
            entry.label.take()
        });
        old.into_iter().for_each(|label| self.labels.give_back(label));
    }

    /// Whether it is a plain tensor, and no module's.
    pub fn is_bare(&self, view: &Operand) -> bool {
        let entry = self.number_of(view.storage, view.layout.offset).and_then(|number| self.entries.get(number));
        entry.is_some_and(|entry| entry.counts.bare)
    }

    pub fn hold(&mut self, view: &Operand, holder: u32, learning_rate: Option<f64>, storages: &Storages) {
        if let Some((_, Entry { counts, .. })) = self.entry(view, true, storages) {
            (counts.holder, counts.learning_rate) = (Some(holder), learning_rate);
        }
    }
}

/// Ops and gradients.
impl Table {
    pub fn will_clear(&mut self, site: NameId) {
        self.clearing = Some(site);
    }

    pub fn backward_begins(&mut self) {
        (self.has_run_backward, self.clearing) = (true, None);
    }

    fn for_gradients_in(&mut self, storage: Handle, mut visit: impl FnMut(&mut Entry)) {
        for &number in &self.storages[storage].gradients {
            let own = self.entries.get_mut(number).filter(|it| it.gradient.storage() == Some(storage));
            own.into_iter().for_each(&mut visit);
        }
    }

    fn clear_gradients(&mut self, storage: Handle) {
        let site = self.clearing;
        self.for_gradients_in(storage, |Entry { counts, gradient, .. }| {
            if gradient.is_cleared() {
                (counts.dropped, counts.cleared) = (counts.dropped + 1, site);
            }
        });
    }

    #[inline]
    pub fn op_ends(&mut self, call: &Call, model: Option<u32>, storages: &Storages) {
        let site = &call.facts.site;
        self.read.clear();
        for (input, storage) in call.reads().filter(|(input, _)| input.tensor.label.is_some()) {
            match (storages[storage].role, site.phase) {
                (Some(Role::Gradient), Phase::Backward) => self.read.push(storage),
                (Some(Role::Parameter), Phase::Forward) if !input.access.writes() => {
                    let entry =
                        self.number_of(storage, input.tensor.layout.offset).and_then(|it| self.entries.get_mut(it));
                    if let Some(Entry { counts, .. }) = entry.filter(|it| it.counts.used.is_none()) {
                        (counts.used, counts.model) = (Some(call.op.site), site.module.and(model));
                    }
                }
                _ => {}
            }
        }
        for (output, storage, _) in call.results().filter(|(output, ..)| output.effect == Effect::Written) {
            let layout = &output.tensor.layout;
            if !self.storages[storage].parameters.is_empty() {
                self.is_written(storage, layout.offset, layout.numel(), output.stats.as_ref());
            } else if site.phase == Phase::Forward && storages[storage].role == Some(Role::Gradient) {
                match output.stats.is_some_and(|stats| stats.zeros == layout.numel()) {
                    true => self.clear_gradients(storage),
                    false => self.for_gradients_in(storage, |entry| entry.gradient.is_changed()),
                }
            }
        }
    }

    /// A write to anything but just one parameter may have changed any in its storage.
    fn is_written(&mut self, storage: Handle, offset: u64, elements: u64, stats: Option<&Stats>) {
        let is_whole = |entry: &Entry| entry.view.as_ref().is_some_and(|view| view.layout.numel() == elements);
        let only = self.number_of(storage, offset).filter(|&number| self.entries.get(number).is_some_and(is_whole));
        let stats = stats.filter(|_| only.is_some());
        for &number in if only.is_some() { only.as_slice() } else { &self.storages[storage].parameters } {
            let Some(entry) = self.entries.get_mut(number) else { continue };
            (entry.rms, entry.digests[0]) = (stats.map_or(entry.rms, rms), stats.map(|stats| stats.digest));
            entry.counts.writes += u64::from(self.has_run_backward);
            entry.gradient.parameter_is_written();
            if !self.has_run_backward {
                entry.digests[1] = entry.digests[0];
            }
        }
    }

    pub fn gradient(&mut self, parameter: &Operand, view: &Operand, stats: &Stats, storages: &Storages) {
        let read = std::mem::take(&mut self.read);
        let Some((number, Entry { counts, gradient, gradient_norm, .. })) = self.entry(parameter, true, storages)
        else {
            return;
        };
        let (elements, is_added) = (view.layout.numel(), gradient.storage().is_some_and(|old| read.contains(&old)));
        let is_useful = stats.zeros < elements;
        gradient.delivered(view.storage, is_added, is_useful);
        (counts.gradients, counts.gradient_rms) = (counts.gradients + 1, stats.rms);
        counts.useful_gradients += u64::from(is_useful);
        counts.zero_streak = if is_useful { 0 } else { counts.zero_streak + 1 };
        *gradient_norm = rms(stats) * (elements as f32).sqrt();
        if !self.storages[view.storage].gradients.contains(&number) {
            self.storages[view.storage].gradients.push(number);
        }
    }

    pub fn has_zero_streak_of(&self, length: u64) -> bool {
        self.entries.iter().any(|(_, entry)| entry.counts.zero_streak == length)
    }
}

/// Updates.
impl Table {
    pub fn before_update(&mut self, memory: &mut Moment) {
        for entry in self
            .entries
            .iter_mut()
            .map(|(_, entry)| entry)
            .filter(|it| it.sample.is_none() && is_sampled(it.update + 1))
        {
            // Compiled code may update a parameter and never show its gradient.
            let is_due = entry.gradient.storage().is_some() || (entry.counts.gradients == 0 && entry.counts.writes > 0);
            let view = entry.view.as_ref().filter(|_| is_due && !entry.gradient.is_taken());
            entry.sample = view.and_then(|view| Before::take(view.storage, &view.layout, entry.update, memory));
        }
    }

    pub fn holder_stepped(&mut self, holder: u32) {
        for entry in self.entries.iter_mut().map(|(_, entry)| entry).filter(|entry| entry.counts.holder == Some(holder))
        {
            entry.counts.emptied += u64::from(entry.gradient.take_loss());
        }
    }

    /// Call before [`Table::updated`].
    pub fn fill(&mut self, row: &mut Row, loss_scale: f64, memory: &mut Moment, journal: &mut Journal) {
        for entry in self.entries.iter_mut().map(|(_, entry)| entry) {
            let (is_taken, norm) = (entry.gradient.is_taken(), std::mem::replace(&mut entry.gradient_norm, UNKNOWN));
            let Parameter { bare, gradients, writes, holder, label, used, .. } = entry.counts;
            // Another optimizer's turn will show it.
            let is_anothers = !is_taken && writes > 0;
            let is_stray = bare && holder.is_none() && gradients <= 1;
            // Only an optimizer still has it, as after its layer was replaced.
            let is_orphan = used.is_none() && gradients == 0 && writes == 0 && name_of(label, journal).is_none();
            if is_anothers || is_stray || is_orphan || (entry.view.is_none() && norm.is_nan()) {
                continue;
            }
            let label = *entry.label.get_or_insert_with(|| {
                let name = name_of(label, journal).unwrap_or("unnamed").to_owned();
                self.labels.take(Role::Parameter, &name, journal)
            });
            let is_still = writes == 0 || entry.is_unchanged();
            let moved = entry.sample.take_if(|_| is_taken).filter(|_| !is_still).and_then(|it| it.and_now(memory));
            row.push(label, [entry.rms, norm / loss_scale as f32, if is_still { 0.0 } else { UNKNOWN }], moved);
        }
    }

    /// `counts` is as for [`Gradient::updated`].
    pub fn updated(&mut self, count: u64, counts: bool) {
        for entry in self.entries.iter_mut().map(|(_, entry)| entry).filter(|entry| entry.gradient.is_taken()) {
            let (is_unchanged, applied) = (entry.is_unchanged(), entry.gradient.updated(counts));
            (entry.update, entry.digests[1]) = (count, entry.digests[0]);
            let own = &mut entry.counts;
            own.applied += u64::from(applied != Applied::Nothing);
            own.stale += u64::from(applied == Applied::Stale);
            own.idle_streak = if is_unchanged { own.idle_streak + u64::from(applied != Applied::Nothing) } else { 0 };
        }
    }

    pub fn counts(&self) -> Vec<Parameter> {
        self.entries.iter().map(|(_, entry)| entry.counts.clone()).collect()
    }
}

impl Entry {
    fn is_unchanged(&self) -> bool {
        self.digests[0].is_some() && self.digests[0] == self.digests[1]
    }
}
