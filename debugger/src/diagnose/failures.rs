//! Turning a rank's harms, skips and errors into failures: one for each cause.

use super::absence::{Absence, Waiting, blame_absent};
use super::lineage::Lineage;
use super::skips::{Judge, Stall};
use super::spread::{Spread, blame_senders};
use super::walk::{Birth, Cause, Value, Walker};
use super::{Verdict, device_errors, exceptions, exits};
use crate::{Node, Run};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::*;
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashSet;

/// How a failure showed.
#[derive(Clone, Copy)]
pub(super) enum Symptom<'r> {
    Harm(&'r Harm),
    Stall(Stall<'r>),
    Error(&'r Raised),
    Exit(&'r Exit),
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
            Symptom::Stall(stall) => stall.first.op,
            Symptom::Exit(exit) => exit.before,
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
    lineage: Lineage<'r>,
    /// The sites whose NaNs the program left out, after it had read them.
    handled: FxHashSet<NameId>,
    found: Vec<Found<'r>>,
    /// Failures from here on belong to the latest optimizer's trial.
    trial: usize,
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
        let on_path = |cause: &Cause| FxHashSet::from_iter(cause.path.iter().map(|(value, _)| value.op));
        first.origin.value.op == cause.origin.value.op
            || !on_path(first).is_disjoint(&on_path(cause))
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

    /// Each skipped batch may go wrong at another layer. The failure of the first is the failure of them all.
    fn stall(&mut self, cause: Cause, stall: Symptom<'r>) {
        let step = |symptom: Symptom| self.rank.steps.step_of(symptom.event());
        let is_new = !(0..self.found.len()).any(|index| self.continues(index, &cause, stall));
        match self.found.iter_mut().find(|it| is_new && it.cause.is_some() && step(it.symptom) == step(stall)) {
            Some(first) => {
                first.gravity = first.gravity.max(Gravity::Harmful);
                first.later.push(stall);
            }
            None => self.add(Some(cause), Gravity::Harmful, stall),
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
            if !harm.kind.is_certain() {
                return;
            }
            self.blame_selection(&mut cause);
        }
        // A report has only what was found to count, and too little of the run to tell that again.
        if self.rank.report.is_some() || self.counts(harm, &cause) {
            let gravity = if harm.kind.is_certain() { Gravity::Harmful } else { Gravity::Passing };
            self.add(Some(cause), gravity, Symptom::Harm(harm));
        }
    }

    /// The recorder flags each value that may last or decide. Only hindsight tells whose it was.
    fn counts(&self, harm: &Harm, cause: &Cause) -> bool {
        let is_handled =
            || Node::get(self.rank, cause.origin.value.op).is_some_and(|it| self.handled.contains(&it.site));
        match harm.kind {
            HarmKind::Loss | HarmKind::State | HarmKind::Sent | HarmKind::Suspected | HarmKind::Saved => true,
            HarmKind::Carried => self.lineage.is_of_the_model(&harm.value),
            HarmKind::Decided => self.lineage.is_decided_on(&harm.value, cause),
            HarmKind::Result => self.lineage.is_result(&harm.value, cause) && !is_handled(),
        }
    }

    /// What went wrong after the last update is why the program then exited with an error.
    fn explain_exit(&mut self) {
        let rank = self.rank;
        let is_fatal = |found: &Found| found.gravity == Gravity::Fatal;
        let Some(exit) = exits::bad_exit(rank).filter(|_| !self.found.iter().any(is_fatal)) else { return };
        let last_update = rank.steps.passes().iter().rfind(|numbered| numbered.ends_step).map(|it| it.pass.end_event);
        let caught =
            rank.summary.iter().rev().find_map(|it| if let Summary::Caught(it) = it { Some(it) } else { None });
        let is_it = |found: &&mut Found| match (found.symptom, caught) {
            (Symptom::Error(raised), Some(caught)) => raised.op == caught.op,
            (symptom, None) => exit.signal().is_none() && Some(symptom.event()) >= last_update,
            _ => false,
        };
        match (self.found.iter_mut().rfind(is_it), caught) {
            (Some(found), _) => found.gravity = found.gravity.max(Gravity::Harmful),
            (None, Some(caught)) => self.error(caught),
            (None, None) => {}
        }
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
}

/// The failures of all ranks, in order.
pub(super) fn find<'r>(run: &'r Run, harmless: &[Harmless]) -> Vec<Found<'r>> {
    let found = run.ranks.iter().flat_map(|rank| find_on(rank, harmless)).collect();
    let mut found = blame_senders(run, harmless, found);
    blame_absent(run, &mut found);
    exits::blame_exit(run, &mut found);
    found.sort_by_key(Found::order);
    found
}

fn find_on<'r>(rank: &'r Rank, harmless: &[Harmless]) -> Vec<Found<'r>> {
    let handled =
        rank.summary.iter().filter_map(|it| if let Summary::Handled { site } = it { Some(*site) } else { None });
    let (walker, lineage) = (Walker::new(rank, harmless), Lineage::of(rank));
    let mut finder = Finder { rank, walker, lineage, handled: handled.collect(), found: Vec::new(), trial: 0 };
    let mut suspected = None;
    for record in &rank.summary {
        match record {
            Summary::Harm(harm) if harm.kind == HarmKind::Suspected => suspected = Some(harm),
            Summary::Harm(harm) => finder.harm(harm),
            Summary::Error(raised)
                if raised.memory.is_none() && device_errors::is_from_device(raised) && finder.has_lost_device() => {}
            Summary::Error(raised) => finder.error(raised),
            Summary::Optimizer(optimizer) if optimizer.id > 0 => finder.trial = finder.found.len(),
            _ => {}
        }
    }
    // A stall may belong to any trial.
    finder.trial = 0;
    for (cause, stall) in (Judge { rank, walker: &finder.walker, lineage: &finder.lineage }).stalls() {
        finder.stall(cause, Symptom::Stall(stall));
    }
    let is_latest = |harm: &Harm| finder.found.iter().all(|found| found.symptom.event() < harm.op);
    if let Some(harm) = suspected.filter(|harm| finder.was_cut_short(harm.op) && is_latest(harm)) {
        finder.harm(harm);
    }
    finder.explain_exit();
    finder.found
}
