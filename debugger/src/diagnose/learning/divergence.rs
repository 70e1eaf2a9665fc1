//! A loss that went far above where it began, and stayed.

use super::evidence::{Evidence, LEAST_TIMES, Suspected};
use super::passes::Pass;
use gradtape_recorder::format::{Role, Summary};
use gradtape_recorder::read::NumberedPass;

/// A smaller first loss may be luck, or a model that begins as its own target.
const LEAST_START: f64 = 0.5;
/// Times the start: what counts as up, what the losses must come to after a quick rise, and after any.
const STAYS: f64 = 2.0;
const FAR: f64 = 4.0;
const VERY_FAR: f64 = 1000.0;
/// A quick rise goes from the start to this many times that within so many steps.
const LEAP: f64 = 10.0;
const MOST_STEPS_IN_LEAP: usize = 20;
const MOST_LAST_STEPS: usize = 50;
/// Targets that are so large account for the loss, as values do that grow in reinforcement learning.
const TIMES_TARGETS: f64 = 10.0;
/// An update of this part of a weight is large.
const LARGE_UPDATE: f32 = 0.1;

pub struct Divergence {
    pub first: f64,
    /// The mean of the last few.
    pub last: f64,
    /// The step from which it has been far up.
    pub since: u64,
    pub learning_rate: Option<f64>,
    /// The median size of an update relative to its weight, in the step where that was largest, if it is large.
    pub update_ratio: Option<f32>,
}

/// The RMS of the largest plain value that enters the graph outside any layer.
fn targets(pass: &Pass) -> f64 {
    let outside = pass
        .graph
        .0
        .iter()
        .filter(|it| it.is_tracked() && (it.node.called_traits().is_loss || it.node.def().pointwise));
    let sizes = outside.flat_map(|vertex| {
        let is_plain = move |&input: &usize| {
            let tensor = &vertex.node.inputs[input].tensor;
            let is_tracked = vertex.source_of(input).is_some_and(|source| pass.graph.0[source].is_tracked());
            !is_tracked && tensor.label.is_none() && tensor.layout.dtype.is_float() && tensor.layout.numel() > 1
        };
        (0..vertex.node.inputs.len()).filter(is_plain).filter_map(|input| vertex.node.stats_around_input(input))
    });
    // A mask made of the dtype's lowest value is no target.
    sizes.filter(|stats| stats.max > 0.0 || stats.min > -1e4).map(|stats| stats.rms).fold(0.0, f64::max)
}

fn large_update(evidence: &Evidence) -> Option<f32> {
    let is_parameter = |label| evidence.rank.names.label(label).is_some_and(|label| label.role == Role::Parameter);
    let medians = records!(evidence.rank, Summary::Layers).filter_map(|row| {
        let ratios = row.iter().filter(|&(label, [.., update])| is_parameter(label) && update > 0.0);
        let mut ratios = Vec::from_iter(ratios.map(|(_, [.., update])| update));
        ratios.sort_by(f32::total_cmp);
        ratios.get(ratios.len() / 2).copied()
    });
    medians.filter(|median| median.is_finite()).max_by(f32::total_cmp).filter(|&median| median >= LARGE_UPDATE)
}

/// From where most of the losses have been far up, and the mean of the last. Huge weights get some batches wholly right.
fn risen(losses: &[f64], start: f64, has_rival: bool) -> Option<(usize, f64)> {
    let is_up = |loss: &f64| *loss > STAYS * start;
    let counts = losses.iter().enumerate().rev().scan(0, |up, (at, loss)| {
        *up += usize::from(is_up(loss));
        Some((at, *up))
    });
    let (since, up) = counts.filter(|&(at, up)| is_up(&losses[at]) && 3 * up >= 2 * (losses.len() - at)).last()?;
    let tail = (losses.len() / 4).clamp(LEAST_TIMES as usize, MOST_LAST_STEPS);
    let tail = &losses[losses.len().saturating_sub(tail)..];
    let mean = tail.iter().sum::<f64>() / tail.len() as f64;
    let leaps = |at: usize| {
        !is_up(&losses[at]) && losses[at + 1..].iter().take(MOST_STEPS_IN_LEAP).any(|&it| it >= LEAP * start)
    };
    let has_leapt = (since.saturating_sub(1)..losses.len()).any(leaps);
    let needed = start * if has_leapt && !has_rival { FAR } else { VERY_FAR };
    let far = |losses: &[f64]| losses.iter().filter(|&&loss| loss >= needed).count();
    let stays = 4 * far(tail) >= tail.len() && 2 * far(&losses[since..]) >= up;
    (up as u64 >= LEAST_TIMES && stays && mean >= needed && mean.is_finite()).then_some((since, mean))
}

pub fn find<'r>(evidence: &Evidence<'r>) -> Vec<Suspected<'r, Divergence>> {
    let updates =
        || evidence.rank.steps.passes().iter().filter(|it| it.pass.update.is_some() && it.pass.loss.is_some());
    let optimizer_of = |it: &NumberedPass| it.pass.update.and_then(|update| update.optimizer);
    let Some(latest) = updates().next_back() else { return Vec::new() };
    let own = Vec::from_iter(updates().filter(|it| optimizer_of(it) == optimizer_of(latest)));
    let losses = Vec::from_iter(own.iter().filter_map(|it| it.pass.loss));
    // One of two adversaries may lose by far.
    let has_rival =
        updates().any(|it| optimizer_of(it) != optimizer_of(latest) && it.pass.first_event > own[0].pass.first_event);
    let (first, start) = (losses[0], losses[0].abs().max(LEAST_START));
    let Some((since, last)) = risen(&losses, start, has_rival) else { return Vec::new() };
    let targets = evidence.passes.iter().map(targets).fold(0.0, f64::max);
    if last <= TIMES_TARGETS * targets.max(targets * targets) {
        return Vec::new();
    }
    let trained = evidence.parameters().filter(|it| it.applied > 0).filter_map(|it| evidence.holder_of(it));
    let by_hand =
        || evidence.passes.first().and_then(|it| it.graph.0.last()).map(|it| (it.node.place(), Some(it.node.site)));
    let at = trained
        .last()
        .map(|holder| evidence.at_optimizer(holder))
        .or_else(by_hand)
        .unwrap_or((evidence.place_of(None), None));
    let (since, learning_rate) = (own[since].step, own[since.saturating_sub(1)].pass.learning_rate);
    let divergence = Divergence { first, last, since, learning_rate, update_ratio: large_update(evidence) };
    vec![evidence.suspect(divergence, at, Vec::new())]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn since(loss_at: impl Fn(usize) -> f64) -> Option<usize> {
        risen(&Vec::from_iter((0..80).map(|step| if step == 0 { 2.0 } else { loss_at(step) })), 2.0, false)
            .map(|it| it.0)
    }

    #[test]
    fn a_loss_that_leaps_and_stays_has_diverged() {
        assert_eq!(since(|_| 500.0), Some(1));
        assert_eq!(since(|step| if step < 60 { 1.0 } else { 90.0 }), Some(60));
        assert_eq!(since(|step| if step > 50 && step % 2 == 0 { 0.0 } else { 500.0 }), Some(1));
    }

    #[test]
    fn spikes_a_recovery_and_a_slow_rise_have_not() {
        assert_eq!(since(|step| if step % 3 == 0 { 1e6 } else { 1.0 }), None);
        assert_eq!(since(|step| if step < 62 { 500.0 } else { 1.0 }), None);
        assert_eq!(since(|step| 2.0 + step as f64 / 2.0), None);
    }
}
