//! Following what becomes of each parameter and its gradient, and keeping the layers' history.
//!
//! This only counts. The debugger tells from the counts and the ops why a run does not learn.

mod gradient;
mod history;
mod modules;
mod parameters;
#[cfg(test)]
mod tests;
mod update_size;

use super::journal::Journal;
use super::measure::{Moment, Storages};
use super::steps::Boundary;
use super::{Call, Handle, Operand};
use crate::format::{EventId, Holder, NameId, Parameters, Summary};
use gradtape_kernels::Stats;
use history::{History, Row};
use modules::Modules;
use parameters::Table;

/// The counts are written after so many backward passes, and then whenever that number has doubled.
const FIRST_COUNTED_PASS: u64 = 16;
/// Likewise compiled code is run again op by op, which then takes ever less of the run's time.
const FIRST_UPDATE_LOOKED_INTO: u64 = 64;
/// It is also run again, a few times, when a gradient has been 0 for so long.
const ZERO_STREAK_LOOKED_INTO: u64 = 16;
const MOST_STREAKS_LOOKED_INTO: u32 = 3;

/// What a front end says of its optimizers.
pub enum Optimizing {
    Made(Option<NameId>),
    /// With the learning rate of each.
    Holds(u32, Vec<(Operand, Option<f64>)>),
    /// The program is about to clear gradients, at this site.
    Clears(NameId),
    Stepped {
        holder: u32,
        site: NameId,
        learning_rate: Option<f64>,
    },
}

#[derive(Default)]
pub(super) struct Learning {
    parameters: Table,
    holders: Vec<Holder>,
    modules: Modules,
    history: History,
    learning_rate: Option<f64>,
    backward_passes: u64,
    /// The count of the latest update, and of the one before which compiled code was last run again.
    update: u64,
    update_looked_into: u64,
    streaks_looked_into: u32,
    wants_regions: bool,
}

impl Learning {
    pub fn add(&mut self, storage: Handle) {
        self.parameters.add(storage);
    }

    pub fn free(&mut self, storage: Handle) {
        self.parameters.free(storage);
    }

    /// Call once the view has its label.
    pub fn is_parameter(&mut self, view: &Operand, is_bare: bool, storages: &Storages) {
        self.parameters.declare(view, is_bare, storages);
    }

    pub fn is_bare(&self, view: &Operand) -> bool {
        self.parameters.is_bare(view)
    }

    pub fn model_called(&mut self, model: usize) {
        self.modules.model_called(model);
    }

    pub fn optimizing(&mut self, what: Optimizing, now: EventId, storages: &Storages) {
        match what {
            Optimizing::Made(made) => self.holders.push(Holder { made, since: now, ..Holder::default() }),
            Optimizing::Holds(holder, all) => {
                all.iter().for_each(|(view, rate)| self.parameters.hold(view, holder, *rate, storages));
            }
            Optimizing::Clears(site) => self.parameters.will_clear(site),
            Optimizing::Stepped { holder, site, learning_rate } => {
                if let Some(own) = self.holders.get_mut(holder as usize) {
                    (own.step, own.steps) = (Some(site), own.steps + 1);
                }
                self.learning_rate = learning_rate;
                self.parameters.holder_stepped(holder);
            }
        }
    }

    pub fn backward_begins(&mut self) {
        self.parameters.backward_begins();
    }

    #[inline]
    pub fn op_ends(&mut self, call: &Call, id: EventId, storages: &Storages, journal: &Journal) {
        self.modules.op_ends(call, id, journal.names());
        if !call.facts.site.again {
            self.parameters.op_ends(call, self.modules.model(), storages);
        }
    }

    pub fn gradient(&mut self, parameter: &Operand, gradient: &Operand, stats: &Stats, storages: &Storages) {
        self.parameters.gradient(parameter, gradient, stats, storages);
    }

    pub fn take_learning_rate(&mut self) -> Option<f64> {
        self.learning_rate.take()
    }

    /// Whether the calls of compiled code in this pass should be run again, to show their layers.
    pub fn take_wish_for_regions(&mut self) -> bool {
        std::mem::take(&mut self.wants_regions)
    }

    pub fn boundary(&mut self, boundary: &Boundary, memory: &mut Moment, journal: &mut Journal) {
        match boundary {
            Boundary::BackwardEnded { .. } => self.backward_ended(memory, journal),
            Boundary::PassEnded(pass) => {
                let Some(update) = pass.record.update else { return };
                let has_optimizer = self.holders.iter().any(|holder| holder.steps > 0);
                let mut row = Row::new(pass.record.end_event, update.count);
                self.modules.fill(&mut row, journal);
                self.parameters.fill(&mut row, pass.record.loss_scale.unwrap_or(1.0), memory, journal);
                self.parameters.updated(update.count, update.optimizer.is_some() || !has_optimizer);
                self.history.push(row, journal);
                self.update = update.count;
            }
            _ => {}
        }
    }

    fn backward_ended(&mut self, memory: &mut Moment, journal: &mut Journal) {
        self.backward_passes += 1;
        self.parameters.before_update(memory);
        if self.backward_passes >= FIRST_COUNTED_PASS && self.backward_passes.is_power_of_two() {
            self.write_counts(journal);
        }
        let next = self.update + 1;
        let is_due = next >= FIRST_UPDATE_LOOKED_INTO && next.is_power_of_two();
        let has_stopped = self.streaks_looked_into < MOST_STREAKS_LOOKED_INTO
            && self.parameters.has_zero_streak_of(ZERO_STREAK_LOOKED_INTO);
        self.streaks_looked_into += u32::from(has_stopped);
        if (is_due || has_stopped) && self.update_looked_into != next {
            (self.wants_regions, self.update_looked_into) = (true, next);
        }
    }

    fn write_counts(&self, journal: &mut Journal) {
        let (before, parameters, holders) = (journal.next_event(), self.parameters.counts(), self.holders.clone());
        journal.summarise(Summary::Parameters(Parameters { before, parameters, holders }));
    }

    pub fn run_ends(&mut self, memory: &mut Moment, journal: &mut Journal) {
        if self.backward_passes == 0 {
            return;
        }
        if self.update == 0 {
            let mut row = Row::new(journal.next_event(), 0);
            self.modules.fill(&mut row, journal);
            self.parameters.fill(&mut row, 1.0, memory, journal);
            self.history.push(row, journal);
        }
        self.history.finish(memory, journal);
        self.write_counts(journal);
    }
}
