//! Gradients that change nothing, and gradients that are applied twice.

use super::evidence::{Evidence, LEAST_TIMES, Line, Suspected};
use crate::{Node, Place};
use gradtape_kernels::DType;
use gradtape_recorder::format::{EventId, Holder, Parameter};

/// An optimizer that has not stepped after so many backward passes is not accumulating.
const MOST_ACCUMULATED: u64 = 48;
/// A smaller gradient, beside the largest, may be no more than rounding, as that of a bias before a norm is.
const LEAST_REAL_GRADIENT: f64 = 1e-3;
const MOST_EVENTS_TO_MAKER: u64 = 64;

pub enum Unchanged {
    /// With where an optimizer of the model was made.
    MadeLater(Place),
    /// They are used inside the model and are no part of it, as layers in a plain list are.
    Unregistered,
    /// The optimizer that was made here holds only parameters that never get a gradient.
    HoldsOthers(Place),
    /// No optimizer has them, which may be meant.
    Unheld,
    NoStep {
        passes: u64,
        were_dropped: bool,
    },
    /// With the step that then finds no gradient.
    ZeroedTooLate(Place),
    ZeroRate {
        updates: u64,
    },
    RoundsAway {
        updates: u64,
        dtype: DType,
        rate: Option<f64>,
    },
}

pub struct Stale {
    pub updates: u64,
}

impl Unchanged {
    /// An accumulation may be long, and a rate may yet warm up.
    pub fn is_certain(&self) -> bool {
        !matches!(self, Self::NoStep { were_dropped: false, .. } | Self::ZeroRate { .. } | Self::RoundsAway { .. })
    }
}

impl<'r> Evidence<'r> {
    /// Each with the parameters that it holds and that get gradients.
    fn holders(&self) -> impl Iterator<Item = (&'r Holder, Vec<&'r Parameter>)> {
        let holders = self.counts.into_iter().flat_map(|counts| (0..).zip(&counts.holders));
        let held = |number| self.parameters().filter(move |it| it.holder == Some(number) && it.useful_gradients > 0);
        holders.map(move |(number, holder)| (holder, held(number).collect()))
    }

    /// Where a parameter was made, if the trace still has that, and else where it is used.
    fn at_maker(&self, parameter: &Parameter) -> Line {
        let events = parameter.storage..EventId(parameter.storage.0.saturating_add(MOST_EVENTS_TO_MAKER));
        let maker =
            Node::all_in(self.rank, events).find(|it| it.writes().any(|it| it.tensor.storage == parameter.storage));
        let site = maker.filter(|it| !it.def().is_observation()).map(|it| it.site).or(parameter.used);
        (Place { op: None, ..self.place_of(site) }, site)
    }

    fn unchanged(&self, why: Unchanged, at: Line, all: Vec<&'r Parameter>) -> Suspected<'r, Unchanged> {
        self.suspect(why, at, all)
    }
}

/// Parameters that get gradients, and are in no optimizer.
pub fn left_out<'r>(evidence: &Evidence<'r>) -> Vec<Suspected<'r, Unchanged>> {
    let is_idle =
        |it: &&Parameter| !it.bare && it.holder.is_none() && it.writes == 0 && it.useful_gradients >= LEAST_TIMES;
    let mut idle = Vec::from_iter(evidence.parameters().filter(is_idle));
    let Some(first) = idle.first().copied() else { return Vec::new() };
    let mut found = Vec::new();
    let siblings = |own: &Parameter| {
        let model = own.model;
        evidence.parameters().filter(move |it| model.is_some() && it.model == model && it.holder.is_some())
    };
    // Moving a model to a device gives all of its parameters new storages.
    let earlier_holder = |own: &Parameter| {
        let holder = evidence.holder_of(siblings(own).next()?).filter(|holder| holder.made.is_some())?;
        (own.storage >= holder.since && siblings(own).all(|it| it.storage < holder.since)).then_some(holder)
    };
    let later = Vec::from_iter(idle.extract_if(.., |it| earlier_holder(it).is_some()));
    if let Some((first, holder)) = later.first().and_then(|first| Some((first, earlier_holder(first)?))) {
        let why = Unchanged::MadeLater(evidence.at_optimizer(holder).0);
        found.push(evidence.unchanged(why, evidence.at_maker(first), later));
    }
    let has_name = |it: &Parameter| {
        it.label.and_then(|label| evidence.rank.names.label(label)).is_some_and(|it| !it.name.is_empty())
    };
    let strays = Vec::from_iter(idle.extract_if(.., |it| !has_name(it) && siblings(it).next().is_some()));
    if let Some(first) = strays.first() {
        found.push(evidence.unchanged(Unchanged::Unregistered, evidence.at_maker(first), strays));
    }
    let has_nothing = |(holder, held): &(&Holder, Vec<_>)| holder.steps >= LEAST_TIMES && held.is_empty();
    let is_still = evidence.parameters().all(|it| it.writes == 0 && (it.holder.is_none() || it.gradients == 0));
    if let Some((holder, _)) = evidence.holders().find(has_nothing).filter(|_| is_still && !idle.is_empty()) {
        let at = evidence.at_optimizer(holder);
        found.push(evidence.unchanged(Unchanged::HoldsOthers(evidence.at_maker(first).0), at, idle));
    } else if let Some(first) = idle.first() {
        found.push(Suspected {
            is_doubt: true,
            ..evidence.unchanged(Unchanged::Unheld, evidence.at_maker(first), idle)
        });
    }
    found
}

/// An optimizer that never steps, or only when its gradients are gone.
pub fn never_applied<'r>(evidence: &Evidence<'r>) -> Vec<Suspected<'r, Unchanged>> {
    // A scaler that is warming up throws gradients away too.
    let skipped = evidence.rank.steps.passes().iter().filter(|numbered| numbered.pass.skipped).count() as u64;
    let of_holder = |(holder, held): (&Holder, Vec<&'r Parameter>)| {
        let most = |count: fn(&Parameter) -> u64| held.iter().map(|it| count(it)).max().unwrap_or(0);
        let (passes, were_dropped) = (most(|it| it.useful_gradients), most(|it| it.dropped) >= LEAST_TIMES + skipped);
        if holder.steps == 0
            && most(|it| it.writes) == 0
            && (were_dropped || passes >= MOST_ACCUMULATED * (skipped + 1))
        {
            return Some(evidence.unchanged(
                Unchanged::NoStep { passes, were_dropped },
                evidence.at_optimizer(holder),
                held,
            ));
        }
        // Gradients that are moved elsewhere are freed too, and then the parameters change all the same.
        let is_too_late = most(|it| it.emptied) >= LEAST_TIMES + skipped && most(|it| it.applied) == 0;
        let site = held.iter().find_map(|it| it.cleared).or(holder.step.filter(|_| most(|it| it.writes) == 0));
        let why = Unchanged::ZeroedTooLate(evidence.place_of(holder.step));
        (is_too_late && site.is_some()).then(|| evidence.unchanged(why, (evidence.place_of(site), site), held))
    };
    evidence.holders().filter_map(of_holder).collect()
}

pub fn stale<'r>(evidence: &Evidence<'r>) -> Vec<Suspected<'r, Stale>> {
    let stale =
        Vec::from_iter(evidence.parameters().filter(|it| it.stale >= LEAST_TIMES && it.stale >= it.applied / 2));
    let Some(first) = stale.first() else { return Vec::new() };
    let by_hand = || {
        let last = evidence.passes.first()?;
        let writes = |node: &Node| node.writes().any(|output| output.tensor.storage == first.storage);
        Some(Node::all_in(evidence.rank, last.events.clone()).rfind(writes)?.site)
    };
    let (site, updates) = (evidence.holder_of(first).and_then(|holder| holder.step).or_else(by_hand), first.stale);
    vec![evidence.suspect(Stale { updates }, (evidence.place_of(site), site), stale)]
}

/// Updates that leave every bit as it was.
pub fn without_effect<'r>(evidence: &Evidence<'r>) -> Vec<Suspected<'r, Unchanged>> {
    let largest = evidence.parameters().map(|it| it.gradient_rms).fold(0.0, f64::max);
    let of_holder = |(holder, held): (&Holder, Vec<&'r Parameter>)| {
        let is_idle = |it: &&Parameter| it.idle_streak >= LEAST_TIMES && it.idle_streak >= it.applied / 2;
        let mut idle = Vec::from_iter(held.iter().copied().filter(is_idle));
        let (updates, are_all) = (idle.iter().map(|it| it.idle_streak).max()?, idle.len() == held.len());
        let mut steps = evidence.rank.steps.passes().iter().rev().map(|numbered| &numbered.pass);
        let rate =
            steps.find(|pass| pass.update.is_some_and(|it| it.count == holder.steps)).and_then(|it| it.learning_rate);
        if are_all && rate == Some(0.0) {
            return Some(evidence.unchanged(Unchanged::ZeroRate { updates }, evidence.at_optimizer(holder), idle));
        }
        // A rate of 0 for one group is a way to freeze it, and a model that has converged in f32 stands still too.
        let is_narrow = |it: &Parameter| DType::from_name(&it.dtype).is_some_and(|dtype| dtype.size_bytes() <= 2);
        idle.retain(|it| {
            let is_real = it.gradient_rms >= largest * LEAST_REAL_GRADIENT && it.gradient_rms > 0.0;
            let never_moved = it.idle_streak + 1 >= it.applied;
            it.learning_rate != Some(0.0) && is_real && never_moved && (is_narrow(it) || are_all)
        });
        let why = Unchanged::RoundsAway { updates, dtype: DType::from_name(&idle.first()?.dtype)?, rate };
        Some(evidence.unchanged(why, evidence.at_optimizer(holder), idle))
    };
    evidence.holders().filter_map(of_holder).collect()
}
