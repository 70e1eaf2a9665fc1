//! The walk from a non-finite value back to where it began.
//!
//! First every op that could have contributed is found, latest first. Then, earliest first, each takes the likeliest
//! of the origins that reach it. So an op that turns an Inf into a NaN is blamed only if all its Infs were meant.

use super::cause::{Cause, Origin, Source, Value};
use crate::Node;
use crate::node::{Writers, covers};
use gradtape_kernels::Layout;
use gradtape_recorder::Harmless;
use gradtape_recorder::format::{Effect, EventId, NameId, OpDef, Summary, Tensor};
use gradtape_recorder::read::Rank;
use gradtape_recorder::semantics::{Kind, inputs_of};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

const MOST_VALUES: usize = 300_000;
const MOST_WRITERS: usize = 100_000;
const MOST_ELEMENTS_COMPARED: u64 = 1 << 16;
/// How far back an exit may lie for a value from outside to be taken for its return.
const MOST_EVENTS_AWAY: u64 = 100_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Link {
    Carries,
    /// The source is an infinity, and the op made a NaN of it or put it in a loss.
    Converts,
    Guess,
}

#[derive(Default)]
struct Visit {
    site: NameId,
    computes: bool,
    selects: bool,
    own: Option<Origin>,
    sources: Vec<(Value, Link)>,
}

#[derive(Clone, Copy)]
struct Best {
    origin: Origin,
    through: Option<(Value, Link)>,
    length: u32,
}

fn overlap(a: &Layout, b: &Layout) -> bool {
    let (small, large) = if a.numel() <= b.numel() { (a, b) } else { (b, a) };
    let (ours, theirs) = (small.span(), large.span());
    let comparable = a.dtype == b.dtype && small.numel() <= MOST_ELEMENTS_COMPARED;
    let shares = |flat| large.coordinates_of(small.element_at(&small.unravel(flat))).is_some();
    ours.start < theirs.end && theirs.start < ours.end && (!comparable || (0..small.numel()).any(shares))
}

pub struct Walker<'r> {
    rank: &'r Rank,
    harmless: Vec<Harmless>,
    sightings: FxHashMap<NameId, EventId>,
}

impl<'r> Walker<'r> {
    pub fn new(rank: &'r Rank, harmless: &[Harmless]) -> Walker<'r> {
        let sightings = records!(rank, Summary::Sighting).map(|sighting| (sighting.site, sighting.op));
        let recorded = rank.start.harmless.iter().map(|place| Harmless::parse(place));
        Walker { rank, harmless: recorded.chain(harmless.iter().cloned()).collect(), sightings: sightings.collect() }
    }

    pub fn is_harmless(&self, site: NameId) -> bool {
        self.harmless.iter().any(|place| place.covers(&self.rank.names, site))
    }

    fn is_habitual(&self, site: NameId, op: EventId) -> bool {
        let pass = self.rank.steps.pass_of(op).map(|numbered| numbered.pass.first_event);
        self.sightings.get(&site).is_some_and(|&first| Some(first) < pass)
    }

    /// The writes that put `kind` into a view. With none, the allocation or lost op that must account for it, if any.
    fn producers(&self, tensor: &Tensor, kind: Kind, reader: EventId) -> (Vec<Value>, Option<Value>) {
        let mut writers = Writers::new(self.rank, tensor, reader);
        let (mut written, mut oldest) = (Vec::new(), None);
        for (node, index) in writers.by_ref().take(MOST_WRITERS) {
            let (output, value) = (&node.outputs[index], Value { op: node.id, output: index, kind });
            if kind.count(output.stats.as_ref()) > 0 && overlap(&output.tensor.layout, &tensor.layout) {
                written.push(value);
            }
            if output.stats.is_some() && covers(&output.tensor.layout, &tensor.layout) {
                return (written, None);
            }
            oldest = Some(value);
        }
        let lost = writers.next_writer.filter(|&op| op < reader).map(|op| Value { op, output: usize::MAX, kind });
        (written, lost.or(oldest))
    }

    fn sources(&self, tensor: &Tensor, kind: Kind, reader: EventId) -> Vec<Value> {
        let (written, fallback) = self.producers(tensor, kind, reader);
        if written.is_empty() { fallback.into_iter().collect() } else { written }
    }

    /// The cause of whatever is non-finite in a tensor.
    pub fn cause_of(&self, tensor: &Tensor) -> Option<Cause> {
        let [nan, up, down] = Kind::ALL.map(|kind| self.producers(tensor, kind, EventId(u64::MAX)));
        let infinities = [up.0, down.0].concat();
        let roots = [nan.0, infinities, nan.1.into_iter().collect()].into_iter().find(|roots| !roots.is_empty())?;
        let mut cause = self.walk(&roots)?;
        if cause.origin.source == Source::Computed
            && let Some(allocation) = super::garbage::behind(self.rank, cause.origin.value)
        {
            (cause.origin.value, cause.origin.source) = (allocation, Source::Unwritten);
            cause.path.insert(0, (allocation, false));
        }
        Some(cause)
    }

    fn walk(&self, roots: &[Value]) -> Option<Cause> {
        let in_order = |value: &Value| (self.rank.regions.order_of(value.op), *value);
        let mut waiting: BTreeSet<_> = roots.iter().map(in_order).collect();
        let mut visits = BTreeMap::new();
        while let Some(place @ (_, value)) = waiting.pop_last() {
            let mut visit = self.visit(value, visits.len() < MOST_VALUES);
            visit.sources.retain(|(source, _)| in_order(source) < place);
            waiting.extend(visit.sources.iter().map(|(source, _)| in_order(source)));
            visits.insert(place, visit);
        }
        let mut best: BTreeMap<Value, Best> = BTreeMap::new();
        for (&(_, value), visit) in &visits {
            let inherited = visit
                .sources
                .iter()
                .filter_map(|&(source, link)| Some(self.extend(*best.get(&source)?, source, link, value, visit)));
            let own = visit.own.map(|origin| Best { origin, through: None, length: 0 });
            let candidates: Vec<_> = inherited.chain(own).collect();
            if let Some(mut likeliest) =
                candidates.iter().copied().min_by_key(|best| (best.origin.doubt(), best.length))
            {
                let origin = &mut likeliest.origin;
                let others =
                    candidates.iter().map(|other| other.origin).filter(|other| !other.deliberate && !visit.computes);
                origin.neighbour =
                    others.map(|other| other.value.op).rfind(|&op| op != origin.value.op).or(origin.neighbour);
                origin.rival = origin.neighbour.filter(|_| visit.selects).or(origin.rival);
                best.insert(value, likeliest);
            }
        }
        let (mut value, found) = roots
            .iter()
            .filter_map(|root| Some((*root, best.get(root)?)))
            .min_by_key(|(_, best)| best.origin.doubt())?;
        let mut path = Vec::new();
        loop {
            let through = best.get(&value)?.through;
            path.push((value, through.is_some_and(|(_, link)| link == Link::Guess)));
            let Some((source, _)) = through else { break };
            value = source;
        }
        path.reverse();
        Some(Cause { origin: found.origin, path })
    }

    /// What a source's origin means for a value that it reaches.
    fn extend(&self, from: Best, source: Value, link: Link, value: Value, visit: &Visit) -> Best {
        let mut origin = from.origin;
        if link == Link::Converts && origin.deliberate {
            let origin = self.origin(value, visit.site, Source::FromMask(origin.value.op), false);
            return Best { origin, through: None, length: 0 };
        }
        if origin.witness.is_none() && visit.computes {
            origin.witness = Some(value);
            origin.habitual |= self.is_habitual(visit.site, value.op);
            // A placeholder stops being one when it is computed with.
            origin.deliberate &= value.kind.is_inf();
        }
        Best { origin, through: Some((source, link)), length: from.length + 1 }
    }

    fn origin(&self, value: Value, site: NameId, source: Source, deliberate: bool) -> Origin {
        let (harmless, habitual) = (self.is_harmless(site), self.is_habitual(site, value.op));
        Origin { harmless, deliberate, habitual, ..Origin::new(value, source) }
    }

    /// A call of compiled code only hands on what its ops gave when they were run again, if that is not finite either.
    fn visit_inside(&self, call: &Node, value: Value) -> Option<Visit> {
        let (result, end) = (call.result_again(value.output)?, call.run_again()?.end_event);
        let mut written = [value.kind].into_iter().chain(Kind::ALL).map(|kind| self.producers(result, kind, end).0);
        let sources = written.find(|it| !it.is_empty())?.into_iter().map(|source| (source, Link::Carries));
        Some(Visit { site: call.site, sources: sources.collect(), ..Visit::default() })
    }

    fn visit(&self, value: Value, may_go_on: bool) -> Visit {
        let node = Node::get(self.rank, value.op).filter(|node| may_go_on && value.output < node.outputs.len());
        let Some(node) = node else { return Visit { own: Some(Origin::new(value, Source::Lost)), ..Visit::default() } };
        if let Some(inside) = self.visit_inside(&node, value) {
            return inside;
        }
        let (output, kind, flow) = (&node.outputs[value.output], value.kind, node.flow());
        let mut sources = Vec::new();
        let mut follow = |input: usize, kind: Kind, link: Link| {
            let found = self.sources(&node.inputs[input].tensor, kind, node.id);
            sources.extend(found.into_iter().map(|source| (source, link)));
        };
        let source = match node.def().name.as_str() {
            OpDef::ARRIVAL => Some(Source::Arrived),
            OpDef::OPAQUE => Some(Source::Opaque),
            OpDef::RECEIVED => Some(Source::Received),
            _ if output.effect == Effect::Unset => Some(Source::Unwritten),
            _ => {
                let link = if kind.is_inf() && flow.is_loss { Link::Converts } else { Link::Carries };
                flow.carriers(&node, output, kind).for_each(|(input, kind)| follow(input, kind, link));
                let begins = flow.begins(&node, output, kind);
                let is_given = flow.is_given(&node, kind) || output.deliberate;
                let mut converts = false;
                if begins && kind == Kind::Nan && !is_given {
                    // Where the element is known, an infinity elsewhere in the input is beside the point.
                    let is_involved =
                        |sample: Option<f64>| !node.def().pointwise || sample.is_none_or(f64::is_infinite);
                    for (index, input) in inputs_of(&node, output).filter(|(_, input)| is_involved(input.sample)) {
                        for infinity in Kind::among(input.stats.as_ref()).filter(|kind| kind.is_inf()) {
                            follow(index, infinity, Link::Converts);
                            converts = true;
                        }
                    }
                }
                if begins && let Some((replacer, tensor)) = super::stand_in::behind(&node) {
                    let found = self.sources(&tensor, Kind::Nan, replacer.id);
                    sources.extend(found.into_iter().map(|source| (source, Link::Carries)));
                    converts = true;
                }
                let is_own = (begins && !converts) || sources.is_empty();
                is_own.then_some(if is_given { Source::Constant } else { Source::Computed })
            }
        };
        // What this rank put in may be what came back.
        if let Some(sent) = node.collective_on(self.rank).filter(|sent| sent.id < node.id) {
            for input in &sent.inputs {
                for from in Kind::among(input.stats.as_ref()).filter(|&from| from == kind || from.is_inf()) {
                    let found = self.sources(&input.tensor, from, sent.id);
                    sources.extend(found.into_iter().map(|source| (source, Link::Carries)));
                }
            }
        }
        let deliberate = output.deliberate || (source == Some(Source::Constant) && kind.is_inf());
        if matches!(source, Some(Source::Arrived | Source::Opaque | Source::Constant)) && !(deliberate && kind.is_inf())
        {
            sources.extend(self.last_exit(node.id).into_iter().map(|source| (source, Link::Guess)));
        }
        let computes = !flow.moves && !node.def().is_observation();
        let mut own = source.map(|source| self.origin(value, node.site, source, deliberate));
        if let Some(own) = own.as_mut().filter(|_| computes && source == Some(Source::Constant)) {
            own.witness = Some(value);
        }
        Visit { site: node.site, computes, selects: flow.selects, own, sources }
    }

    /// The non-finite values that most recently left, in this pass or the one before.
    fn last_exit(&self, before: EventId) -> Vec<Value> {
        let start_of = |event| self.rank.steps.pass_of(event).map_or(0, |numbered| numbered.pass.first_event.0);
        let earliest =
            start_of(EventId(start_of(before).saturating_sub(1))).max(before.0.saturating_sub(MOST_EVENTS_AWAY));
        let exits = Node::all_in(self.rank, EventId(earliest)..before).rev().filter(Node::reads_out);
        let mut leaving = exits.filter_map(|exit| {
            let input = exit.inputs.first()?;
            Some(self.sources(&input.tensor, Kind::among(input.stats.as_ref()).next()?, exit.id))
        });
        leaving.next().unwrap_or_default()
    }
}
