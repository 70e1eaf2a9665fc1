//! What would fit: the recorded lifetimes, changed as a remedy would change them.

use super::history::{History, Life};
use super::shares::{Weights, ancestors};
use super::timeline::{Span, peak};
use super::{Kind, total, totals};
use crate::Place;
use gradtape_recorder::format::{EventId, NameId, Phase};
use itertools::Itertools;
use std::cmp::Reverse;

const MOST_MODULES_TRIED: usize = 12;
const DIVISORS_OF_BATCH: [u64; 4] = [2, 4, 8, 16];

#[derive(Clone, Debug)]
pub(crate) enum Remedy {
    /// To the tensor that is made there.
    DropReference(Place),
    /// A module's path, or a family's, as in `layers.*`.
    Checkpoint(String),
    DivideBatch(u64),
}

/// A remedy, and the peak with it.
pub(crate) type Estimate = (Remedy, u64);

/// One call of a module that would be checkpointed.
struct Visit<'h> {
    module: &'h str,
    first: EventId,
    last: EventId,
    recomputed_at: Option<EventId>,
}

/// `layers.*` for `layers.3`, since the layers of a stack are checkpointed all alike.
fn family(path: &str) -> String {
    let stem = path.trim_end_matches(|letter: char| letter.is_ascii_digit());
    if stem.len() < path.len() && (stem.is_empty() || stem.ends_with('.')) {
        format!("{stem}*")
    } else {
        path.to_owned()
    }
}

fn module_of<'h>(history: &'h History, site: NameId) -> &'h str {
    history.rank.names.site_module(site).map_or("", |module| &module.path)
}

fn visit_at(visits: &[Visit], op: EventId) -> Option<usize> {
    let at = visits.partition_point(|visit| visit.last < op);
    visits.get(at).is_some_and(|visit| visit.first <= op).then_some(at)
}

fn visits<'h>(history: &'h History, wanted: &str) -> Vec<Visit<'h>> {
    let (mut visits, mut is_inside) = (Vec::<Visit>::new(), false);
    let mut members = rustc_hash::FxHashMap::default();
    for call in &history.calls {
        if call.phase != Phase::Forward {
            if let Some(at) = call.forward.and_then(|forward| visit_at(&visits, forward)) {
                visits[at].recomputed_at.get_or_insert(call.id);
            }
            is_inside = false;
            continue;
        }
        let find = || ancestors(module_of(history, call.site)).find(|above| family(above) == wanted);
        let module = *members.entry(call.site).or_insert_with(find);
        match (module, visits.last_mut()) {
            (Some(module), Some(visit)) if is_inside && visit.module == module => visit.last = call.id,
            (Some(module), _) => visits.push(Visit { module, first: call.id, last: call.id, recomputed_at: None }),
            (None, _) => {}
        }
        is_inside = module.is_some();
    }
    visits
}

/// What a call makes and uses only for itself is freed after its last use, and made again when backward gets there.
fn checkpointed(history: &History, request: Option<&Life>, module: &str) -> u64 {
    let visits = visits(history, module);
    let (mut spans, mut unvisited) = (Vec::new(), vec![0u64; visits.len()]);
    for life in history.lives.iter().chain(request) {
        let span = Span::of(life);
        let inside = life.op.and_then(|op| visit_at(&visits, op)).zip(life.last_use).filter(|&(at, (used, _))| {
            life.kind == Kind::Activation && used <= visits[at].last && used < history.calls[history.calls.len() - 1].id
        });
        let Some((at, (used, _))) = inside else {
            spans.push(span);
            continue;
        };
        spans.push(span.ending_by(Some(EventId(used.max(life.born).0.saturating_add(1)))));
        match visits[at].recomputed_at {
            Some(again) => spans.push(Span { born: again, ..span }),
            None if span.outlasts_trace() => unvisited[at] = unvisited[at].saturating_add(life.bytes),
            None => {}
        }
    }
    // A backward pass that never came would have had to make each call's tensors in turn.
    spans.extend(unvisited.into_iter().max().map(|bytes| Span { born: history.end, freed: EventId(u64::MAX), bytes }));
    peak(spans)
}

fn checkpointing(history: &History, request: Option<&Life>) -> Option<Estimate> {
    let activations = history.lives.iter().filter(|life| life.kind == Kind::Activation);
    let by_site = totals(activations.filter_map(|life| Some((life.site?, life.bytes))));
    let by_family = totals(by_site.into_iter().flat_map(|(site, bytes)| {
        ancestors(module_of(history, site)).filter(|path| !path.is_empty()).map(move |path| (family(path), bytes))
    }));
    let largest = by_family.into_iter().sorted_by_key(|(_, bytes)| Reverse(*bytes)).take(MOST_MODULES_TRIED);
    let tried = largest.map(|(module, _)| (checkpointed(history, request, &module), module));
    let (peak, module) = tried.min_by_key(|(peak, module)| (*peak, Reverse(module.len())))?;
    Some((Remedy::Checkpoint(module), peak))
}

/// In the earlier pass most like a forward pass that failed: what it began with, and by what factor all that it had
/// added at the same op went on to grow.
fn later_growth(history: &History, request: &Life) -> Option<(u64, f64)> {
    let is_forward = request.phase(history.rank)? == Phase::Forward;
    let twins = history.lives.iter().filter(|life| life.site == request.site && life.born < history.last_pass);
    let twin = twins.max_by_key(|life| life.bytes).filter(|twin| is_forward && twin.bytes < request.bytes)?;
    let pass = &history.rank.steps.pass_of(twin.born)?.pass;
    let own = history.lives.iter().filter(|life| (pass.first_event..pass.end_event).contains(&life.born));
    let own = own.filter(|life| matches!(life.kind, Kind::Activation | Kind::Temporary));
    // What the optimizer takes does not grow with the batch.
    let own = own.filter(|life| life.phase(history.rank) != Some(Phase::Optimizer));
    let then = total(own.clone().filter(|life| life.spans(twin.born)).map(|life| life.bytes));
    let floor = total(history.alive().filter(|life| life.born < history.last_pass).map(|life| life.bytes));
    (then > 0).then(|| (floor, (peak(own.map(|life| Span::of(life))) as f64 / then as f64).max(1.0)))
}

/// What all of a forward pass that failed would take, if the earlier ones went on to grow.
pub(super) fn whole_pass(history: &History, request: &Life) -> Option<u64> {
    let (floor, factor) = later_growth(history, request).filter(|(_, factor)| *factor > 1.0)?;
    let added = history.live_bytes.saturating_add(request.bytes).saturating_sub(floor);
    Some(floor.saturating_add((added as f64 * factor) as u64))
}

/// The largest share that fits. All that a pass computes from more than weights is taken to shrink with the batch.
fn smaller_batch(history: &History, weights: &Weights, request: Option<&Life>, capacity: u64) -> Option<Estimate> {
    if !history.has_batches {
        return None;
    }
    let first_graph = history.calls.iter().find(|call| !call.outputs.is_empty()).map_or(history.start, |call| call.id);
    let shrinks = |life: &Life| {
        let is_data_set = life.freed.is_none() && life.born < first_graph && life.kind != Kind::Temporary;
        matches!(life.kind, Kind::Activation | Kind::Temporary | Kind::Data)
            && life.phase(history.rank).is_some_and(|phase| phase != Phase::Optimizer)
            && !(is_data_set || life.lineage.from_weights || weights.behind(life).is_some())
    };
    let spans: Vec<_> = history.lives.iter().chain(request).map(|life| (Span::of(life), shrinks(life))).collect();
    let mut remedies = DIVISORS_OF_BATCH.into_iter().map(|divisor| {
        let shrunk =
            |&(span, shrinks): &(Span, bool)| Span { bytes: span.bytes / if shrinks { divisor } else { 1 }, ..span };
        (Remedy::DivideBatch(divisor), peak(spans.iter().map(shrunk)))
    });
    // The rest of a pass that failed needs room too.
    let fixed = peak(spans.iter().filter(|(span, shrinks)| span.outlasts_trace() && !shrinks).map(|(span, _)| *span));
    let growth = request.and_then(|request| later_growth(history, request)).map_or(1.0, |(_, factor)| factor);
    let capacity = fixed.saturating_add((capacity.saturating_sub(fixed) as f64 / growth) as u64);
    remedies
        .clone()
        .find(|(_, peak)| *peak <= capacity)
        .or_else(|| if growth > 1.0 { remedies.next_back() } else { remedies.next() })
}

/// Those that lower the peak by a tenth, or far enough to fit.
pub(super) fn for_peak(history: &History, weights: &Weights, request: Option<&Life>, capacity: u64) -> Vec<Estimate> {
    let now = peak(history.lives.iter().chain(request).map(|life| Span::of(life)));
    let enough = if now > capacity { capacity.max(now / 10 * 9) } else { now / 10 * 9 };
    let remedies =
        checkpointing(history, request).into_iter().chain(smaller_batch(history, weights, request, capacity));
    remedies.filter(|(_, peak)| *peak <= enough).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbered_layers_are_one_family() {
        assert_eq!(["h.11", "0", "conv2", "h.1.mlp"].map(family), ["h.*", "*", "conv2", "h.1.mlp"]);
    }
}
