//! How two runs differ in the terms of training: their learning rates, and which parameters get gradients.

use super::{Kind, Parting};
use crate::diagnose::parameter_counts;
use crate::words::{counted, series};
use gradtape_recorder::format::Phase;
use gradtape_recorder::read::Rank;
use std::collections::BTreeSet;

const MOST_NAMED: usize = 3;

/// In the first step that has two, up to where the runs part.
fn learning_rates(ranks: [&Rank; 2], last: u64) -> Option<String> {
    let updates = ranks
        .map(|rank| rank.steps.passes().iter().take_while(|it| it.step <= last).filter(|it| it.pass.update.is_some()));
    let [a, b] = updates;
    let rates = a.zip(b).filter_map(|(a, b)| Some((a.step, a.pass.learning_rate?, b.pass.learning_rate?)));
    let (step, a, b) = rates.into_iter().find(|(_, a, b)| a != b)?;
    Some(format!("lr is {a} in A and {b} in B{}.", if step > 0 { format!(", at step {step}") } else { String::new() }))
}

/// The names of the parameters that have had a gradient, or else of those that have not.
fn names(rank: &Rank, with_gradient: bool) -> BTreeSet<&str> {
    let own = parameter_counts(rank)
        .into_iter()
        .flat_map(|it| &it.parameters)
        .filter(|it| (it.gradients > 0) == with_gradient);
    own.filter_map(|it| Some(rank.names.label(it.label?)?.name.as_str())).filter(|name| !name.is_empty()).collect()
}

fn starved(ranks: [&Rank; 2], side: usize) -> Option<String> {
    let lacking = &names(ranks[side], false) - &names(ranks[side], true);
    let starved = Vec::from_iter(&lacking & &names(ranks[1 - side], true));
    let more = starved
        .len()
        .checked_sub(MOST_NAMED)
        .filter(|&more| more > 0)
        .map(|more| counted(more as u64, "more parameter"));
    let named = series(starved.iter().take(MOST_NAMED).map(|name| name.to_string()).chain(more));
    let verb = if starved.len() == 1 { "gets" } else { "get" };
    (!starved.is_empty()).then(|| format!("{named} {verb} no gradient in {}.", ["A", "B"][side]))
}

/// Such words go first. They take the place of an optimizer's argument, which is only a function of the rate.
pub(super) fn explain(ranks: [&Rank; 2], parting: &mut Parting) {
    let rates = learning_rates(ranks, parting.place.step);
    let is_only_the_rate =
        rates.is_some() && parting.kind == Kind::Argument && parting.place.phase == Phase::Optimizer.name();
    let own = (!is_only_the_rate).then(|| parting.explanation.clone());
    parting.explanation =
        Vec::from_iter([rates, starved(ranks, 0), starved(ranks, 1), own].into_iter().flatten()).join(" ");
}
