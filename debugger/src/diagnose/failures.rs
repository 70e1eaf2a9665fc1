//! Turning a rank's harms, skips and errors into failures: one for each cause.

use super::absence::{Absence, Waiting, blame_absent};
use super::spread::{Spread, blame_senders};
use super::walk::{Birth, Cause, Value, Walker};
use super::{Verdict, device_errors, exceptions};
use crate::{Node, Run};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::*;
use gradtape_recorder::read::Rank;
use rustc_hash::{FxHashMap, FxHashSet};

/// Skips in a row that count as a stall when their cause is one that no loss scale can cure.
const STALLED_IF_INCURABLE: u32 = 2;

/// How a failure showed.
#[derive(Clone, Copy)]
pub(super) enum Symptom<'r> {
    Harm(&'r Harm),
    /// The first and the last of a run of skipped updates.
    Stall(&'r Skip, &'r Skip),
    Error(&'r Raised),
    /// This input of this collective did harm on another rank.
    Sent(EventId, usize),
    /// From here on, the rank waited for another.
    Waits(EventId),
}

impl Symptom<'_> {
    pub fn is(&self, kind: HarmKind) -> bool {
        matches!(self, Symptom::Harm(harm) if harm.kind == kind)
    }

    pub fn event(&self) -> EventId {
        match self {
            Symptom::Harm(harm) => harm.op,
            Symptom::Stall(first, _) => first.op,
            Symptom::Error(raised) => raised.before,
            Symptom::Sent(event, _) | Symptom::Waits(event) => *event,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Gravity {
    /// The program read a bad number, or caught an error, and training went on unharmed.
    Passing,
    Harmful,
    Fatal,
}

pub(super) struct Found<'r> {
    pub rank: &'r Rank,
    /// `None` for an error that no non-finite value caused.
    pub cause: Option<Cause>,
    pub gravity: Gravity,
    /// The one that `cause` leads to, and then the others with the same cause.
    pub symptom: Symptom<'r>,
    pub later: Vec<Symptom<'r>>,
    pub spread: Option<Spread>,
    pub waiting: Option<Waiting>,
    /// Then `rank` is one of those that it affected.
    pub absence: Option<Absence>,
}

impl<'r> Found<'r> {
    pub fn new(rank: &'r Rank, cause: Option<Cause>, gravity: Gravity, symptom: Symptom<'r>) -> Found<'r> {
        Found { rank, cause, gravity, symptom, later: Vec::new(), spread: None, waiting: None, absence: None }
    }

    pub fn guilty_rank(&self) -> u32 {
        self.absence.as_ref().map_or(self.rank.number, |absence| absence.rank)
    }

    /// Whether a cause on its rank began at the same line and module as its own.
    pub fn begins_like(&self, other: &Cause) -> bool {
        let line = |cause: &Cause| {
            let site = Node::get(self.rank, cause.origin.value.op)?.site;
            Some((self.rank.names.user_frame(site), self.rank.names.site_module(site)))
        };
        self.cause.as_ref().is_some_and(|own| line(own) == line(other))
    }

    pub fn verdict(&self) -> Verdict {
        match self.symptom {
            _ if self.cause.is_some() => Verdict::Nonfinite,
            Symptom::Error(raised) if raised.memory.is_some() => Verdict::Oom,
            _ => Verdict::Error,
        }
    }

    /// Within a step, a rank that computed a value goes before those that it merely reached.
    pub fn order(&self) -> impl Ord + use<> {
        let is_second_hand = match self.cause.as_ref().map(|cause| cause.origin.birth) {
            Some(Birth::Opaque | Birth::Received) => true,
            // As the result of a sparse all-reduce does.
            Some(Birth::Arrived) => self.rank.start.world_size > 1,
            _ => false,
        };
        let event = self.symptom.event();
        (self.rank.steps.step_of(event), is_second_hand, self.rank.number, event)
    }
}

/// Harm to a parameter counts, whatever was declared harmless.
pub(super) fn is_parameter(rank: &Rank, tensor: &Tensor) -> bool {
    tensor.label.and_then(|label| rank.names.label(label)).is_some_and(|label| label.role == Role::Parameter)
}

struct Finder<'r> {
    rank: &'r Rank,
    walker: Walker<'r>,
    found: Vec<Found<'r>>,
    /// Failures from here on belong to the latest optimizer's trial.
    trial: usize,
    has_optimizer: bool,
}

impl<'r> Finder<'r> {
    /// Whether a failure is an earlier one again, or only follows from it.
    fn continues(&self, index: usize, cause: &Cause, symptom: Symptom) -> bool {
        let earlier = &self.found[index];
        let Some(first) = &earlier.cause else { return false };
        let step = |symptom: Symptom| self.rank.steps.step_of(symptom.event());
        let follows_bad_loss =
            earlier.symptom.is(HarmKind::Loss) && symptom.is(HarmKind::State) && step(earlier.symptom) == step(symptom);
        let in_trial = index >= self.trial;
        first.origin.value.op == cause.origin.value.op
            || follows_bad_loss
            || (in_trial && (cause.origin.birth == Birth::Lost || earlier.begins_like(cause)))
    }

    fn add(&mut self, cause: Option<Cause>, gravity: Gravity, symptom: Symptom<'r>) {
        let same =
            cause.as_ref().and_then(|cause| (0..self.found.len()).find(|&index| self.continues(index, cause, symptom)));
        let fresh = Found::new(self.rank, cause, gravity, symptom);
        match same.map(|index| &mut self.found[index]) {
            Some(earlier) if earlier.gravity == Gravity::Passing && gravity > Gravity::Passing => *earlier = fresh,
            Some(earlier) => {
                earlier.gravity = earlier.gravity.max(gravity);
                earlier.later.push(symptom);
            }
            None => self.found.push(fresh),
        }
    }

    /// An error may be recorded as caught, and again if it turns out to end the program.
    fn error(&mut self, raised: &'r Raised) {
        let has_same_source = |earlier: &Raised| match raised.op {
            Some(op) => earlier.op == Some(op),
            None => !raised.caught && earlier.message == raised.message,
        };
        let is_same = |earlier: &Raised| earlier.caught && has_same_source(earlier);
        if let Some(at) = self.found.iter().rposition(|it| matches!(it.symptom, Symptom::Error(it) if is_same(it))) {
            self.found.remove(at);
            self.trial -= usize::from(at < self.trial);
        }
        let cause = raised.memory.is_none().then(|| exceptions::cause(&self.walker, self.rank, raised)).flatten();
        self.add(cause, if raised.caught { Gravity::Passing } else { Gravity::Fatal }, Symptom::Error(raised));
    }

    /// Then the device's further errors only repeat the first.
    fn has_lost_device(&self) -> bool {
        let mut symptoms = self.found.iter().flat_map(|found| found.later.iter().chain([&found.symptom]));
        symptoms.any(|symptom| matches!(symptom, Symptom::Error(raised) if device_errors::is_sticky(raised)))
    }

    /// The cause of what an op gave, for a trail that rotation has cut.
    fn cause_at(&self, op: EventId) -> Option<Cause> {
        let node = Node::get(self.rank, op)?;
        let bad = node.outputs.iter().find(|output| output.stats.is_some_and(|stats| !stats.is_finite()))?;
        self.walker.cause_of(&Tensor { writer: Some(op), ..bad.tensor.clone() })
    }

    /// Whether the trace breaks off in the keyframe of this op.
    fn was_cut_short(&self, op: EventId) -> bool {
        let last = self.rank.keyframes.last().filter(|last| last.is_unfinished() && last.events.contains(&op));
        self.rank.report.is_some() || (self.rank.end.is_none() && last.is_some())
    }

    fn harm(&mut self, harm: &'r Harm) {
        let Some(mut cause) = self.walker.cause_of(&harm.value) else { return };
        if cause.origin.birth == Birth::Lost
            && let Some(earlier) = harm.origin.and_then(|origin| self.cause_at(origin))
        {
            cause = Cause { path: [earlier.path, cause.path].concat(), ..earlier };
        }
        if !is_parameter(self.rank, &harm.value) && (cause.origin.harmless || self.walker.is_harmless(harm.site)) {
            return;
        }
        if cause.origin.deliberate && cause.origin.value.kind.is_inf() {
            if harm.kind == HarmKind::Result {
                return;
            }
            self.blame_selection(&mut cause);
        }
        if harm.kind == HarmKind::Result && self.is_side_statistic(harm, &cause) {
            return;
        }
        let gravity = if harm.kind == HarmKind::Result { Gravity::Passing } else { Gravity::Harmful };
        self.add(Some(cause), gravity, Symptom::Harm(harm));
    }

    /// Whether a value that was read out had no part in any module or loss, and training went on after it.
    fn is_side_statistic(&self, harm: &Harm, cause: &Cause) -> bool {
        let names = &self.rank.names;
        let went_on = self
            .rank
            .steps
            .passes()
            .iter()
            .rfind(|numbered| numbered.pass.backward)
            .is_some_and(|last| harm.op < last.pass.end_event);
        let mut nodes = cause.path.iter().filter_map(|(value, _)| Node::get(self.rank, value.op));
        let differentiated: FxHashSet<_> =
            names.sites().filter_map(|(_, site)| names.user_frame(site.forward?)).collect();
        went_on
            && !nodes.any(|node| {
                node.site_facts().module.is_some()
                    || node.flow().is_loss
                    || names.user_frame(node.site).is_some_and(|line| differentiated.contains(line))
            })
    }

    /// A mask is there so that its entries are left out. If one gets through, the op that took it in is at fault.
    fn blame_selection(&self, cause: &mut Cause) {
        let selects =
            |(value, _): &(Value, bool)| Node::get(self.rank, value.op).is_some_and(|node| node.flow().selects);
        let reduces = |(value, _): &(Value, bool)| {
            Node::get(self.rank, value.op).is_some_and(|node| {
                let size = node.outputs.get(value.output).map(|output| output.tensor.layout.numel());
                node.inputs.first().is_some_and(|input| Some(input.tensor.layout.numel()) > size)
            })
        };
        if let Some(at) = cause.path.iter().rposition(selects).or_else(|| cause.path.iter().position(reduces)) {
            cause.path.drain(..at);
            let origin = &mut cause.origin;
            (origin.birth, origin.value, origin.witness) =
                (Birth::FromMask(origin.value.op), cause.path[0].0, Some(cause.path[0].0));
        }
    }

    /// The last skip has the lowest scale, so routine overflow is least likely to hide its cause.
    fn stall(&mut self, first: &'r Skip, last: &'r Skip, lasted: bool) {
        // Nothing came after it that could show it to be routine.
        let is_final = last.before_backward || (last.check.is_none() && !self.has_optimizer);
        if !(last.streak >= Skip::STALLED || (lasted && (is_final || last.streak >= STALLED_IF_INCURABLE))) {
            return;
        }
        let Some(cause) = self.walker.cause_of(&last.value).filter(|cause| !cause.origin.harmless) else { return };
        let may_pass = last.check.is_none() || super::explain::is_scaled_overflow(self.rank, &cause.origin);
        if is_final || last.streak >= Skip::STALLED_AT_END || !may_pass {
            self.add(Some(cause), Gravity::Harmful, Symptom::Stall(first, last));
        }
    }
}

/// The failures of all ranks, in order.
pub(super) fn find<'r>(run: &'r Run, harmless: &[Harmless]) -> Vec<Found<'r>> {
    let found = run.ranks.iter().flat_map(|rank| find_on(rank, harmless)).collect();
    let mut found = blame_senders(run, harmless, found);
    blame_absent(run, &mut found);
    found.sort_by_key(Found::order);
    found
}

fn find_on<'r>(rank: &'r Rank, harmless: &[Harmless]) -> Vec<Found<'r>> {
    let has_optimizer = rank.summary.iter().any(|record| matches!(record, Summary::Optimizer(_)));
    let mut finder = Finder { rank, walker: Walker::new(rank, harmless), found: Vec::new(), trial: 0, has_optimizer };
    let mut streaks: FxHashMap<Option<EventId>, (&Skip, &Skip)> = FxHashMap::default();
    let mut suspected = None;
    for record in &rank.summary {
        match record {
            Summary::Harm(harm) if harm.kind == HarmKind::Suspected => suspected = Some(harm),
            Summary::Harm(harm) => finder.harm(harm),
            Summary::Skip(skip) => streaks.entry(skip.check).or_insert((skip, skip)).1 = skip,
            Summary::Recovered { check } => {
                if let Some((first, last)) = streaks.remove(check) {
                    finder.stall(first, last, false);
                }
            }
            Summary::Error(raised)
                if raised.memory.is_none() && device_errors::is_from_device(raised) && finder.has_lost_device() => {}
            Summary::Error(raised) => finder.error(raised),
            Summary::Optimizer(optimizer) if optimizer.id > 0 => finder.trial = finder.found.len(),
            _ => {}
        }
    }
    for (first, last) in streaks.into_values() {
        finder.stall(first, last, true);
    }
    let is_latest = |harm: &Harm| finder.found.iter().all(|found| found.symptom.event() < harm.op);
    if let Some(harm) = suspected.filter(|harm| finder.was_cut_short(harm.op) && is_latest(harm)) {
        finder.harm(harm);
    }
    finder.found
}
