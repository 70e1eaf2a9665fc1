//! Turning one rank's harms, skips and errors into incidents: one for each cause.

use super::exceptions;
use super::incident::{Incident, Severity, Symptom, harms_training, is_parameter};
use super::lineage::Lineage;
use super::skips::{Judge, Stall};
use crate::Node;
use crate::diagnose::origin::cause::{Cause, Source, Value};
use crate::diagnose::origin::walk::Walker;
use gradtape_recorder::Harmless;
use gradtape_recorder::format::*;
use gradtape_recorder::read::Rank;
use rustc_hash::FxHashSet;

struct Finder<'r> {
    rank: &'r Rank,
    walker: Walker<'r>,
    lineage: Lineage<'r>,
    /// The sites whose NaNs the program left out, after it had read them.
    handled: FxHashSet<NameId>,
    incidents: Vec<Incident<'r>>,
    /// Failures from here on belong to the latest optimizer's trial.
    trial: usize,
}

impl<'r> Finder<'r> {
    /// The incident that a failure repeats, or only follows from.
    fn continued(&self, cause: &Cause, symptom: Symptom) -> Option<usize> {
        let step = |symptom: Symptom| self.rank.steps.step_of(symptom.event());
        let on_path = |cause: &Cause| FxHashSet::from_iter(cause.path.iter().map(|(value, _)| value.op));
        self.incidents.iter().enumerate().position(|(index, earlier)| {
            let Some(first) = &earlier.cause else { return false };
            let follows_bad_loss = earlier.symptom.is(HarmKind::Loss) && symptom.is(HarmKind::State);
            let in_trial = index >= self.trial;
            first.origin.value.op == cause.origin.value.op
                || !on_path(first).is_disjoint(&on_path(cause))
                || (follows_bad_loss && step(earlier.symptom) == step(symptom))
                || earlier.overflows_with(cause)
                || (in_trial && (earlier.is_retried_in(cause) || earlier.leaves_region_like(cause)))
                || (in_trial && (cause.origin.source == Source::Lost || earlier.begins_like(cause)))
        })
    }

    fn add(&mut self, cause: Option<Cause>, severity: Severity, symptom: Symptom<'r>) {
        let same = cause.as_ref().and_then(|cause| self.continued(cause, symptom));
        let fresh = Incident::new(self.rank, cause, severity, symptom);
        match same.map(|index| &mut self.incidents[index]) {
            Some(earlier) if earlier.severity == Severity::Minor && severity > Severity::Minor => *earlier = fresh,
            Some(earlier) => earlier.add(symptom, severity),
            None => self.incidents.push(fresh),
        }
    }

    /// Each skipped batch may go wrong at another layer. The failure of the first is the failure of them all.
    fn stall(&mut self, cause: Cause, stall: Stall<'r>) {
        let (of_first, stall) = (self.walker.cause_of(&stall.first.value), Symptom::Stall(stall));
        let continued = |cause: &Cause| self.continued(cause, stall);
        let first = of_first.filter(|_| continued(&cause).is_none()).and_then(|cause| continued(&cause));
        match first.map(|index| &mut self.incidents[index]) {
            Some(first) => first.add(stall, Severity::Harmful),
            None => self.add(Some(cause), Severity::Harmful, stall),
        }
    }

    /// An error may be recorded as caught, and again if it turns out to end the program.
    fn error(&mut self, raised: &'r Raised) {
        let has_same_source = |earlier: &Raised| match raised.op {
            Some(op) => earlier.op == Some(op),
            None => !raised.caught && earlier.message == raised.message,
        };
        let is_same = |earlier: &Raised| earlier.caught && has_same_source(earlier);
        if let Some(at) = self.incidents.iter().rposition(|it| it.error().is_some_and(is_same)) {
            self.incidents.remove(at);
            self.trial -= usize::from(at < self.trial);
        }
        let cause = raised.memory.is_none().then(|| exceptions::cause(&self.walker, self.rank, raised)).flatten();
        self.add(cause, if raised.caught { Severity::Minor } else { Severity::Fatal }, Symptom::Error(raised));
    }

    /// Then the device's further errors only repeat the first.
    fn has_lost_device(&self) -> bool {
        let mut symptoms = self.incidents.iter().flat_map(|incident| incident.later.iter().chain([&incident.symptom]));
        symptoms.any(|symptom| matches!(symptom, Symptom::Error(raised) if exceptions::is_sticky(raised)))
    }

    /// The cause of what an op gave, for a trail that rotation has cut.
    fn cause_at(&self, op: EventId) -> Option<Cause> {
        let node = Node::get(self.rank, op)?;
        let bad = node.outputs.iter().find(|output| output.is_non_finite())?;
        self.walker.cause_of(&Tensor { writer: Some(op), ..bad.tensor.clone() })
    }

    /// Whether the trace breaks off in the keyframe of this op.
    fn was_cut_short(&self, op: EventId) -> bool {
        let last = self.rank.keyframes.last().filter(|last| last.is_unfinished() && last.events.contains(&op));
        self.rank.report.is_some() || (self.rank.end.is_none() && last.is_some())
    }

    fn harm(&mut self, harm: &'r Harm) {
        let Some(mut cause) = self.walker.cause_of(&harm.value) else { return };
        if cause.origin.source == Source::Lost
            && let Some(earlier) = harm.origin.and_then(|origin| self.cause_at(origin))
        {
            cause = Cause { path: [earlier.path, cause.path].concat(), ..earlier };
        }
        if !is_parameter(self.rank, &harm.value) && (cause.origin.harmless || self.walker.is_harmless(harm.site)) {
            return;
        }
        if cause.origin.deliberate && cause.origin.value.kind.is_inf() {
            if !harms_training(harm) {
                return;
            }
            self.blame_selection(&mut cause);
        }
        // A report has only what was found to count, and too little of the run to tell that again.
        if self.rank.report.is_some() || self.counts(harm, &cause) {
            let severity = if harms_training(harm) { Severity::Harmful } else { Severity::Minor };
            self.add(Some(cause), severity, Symptom::Harm(harm));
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
        let is_fatal = |incident: &Incident| incident.severity == Severity::Fatal;
        let Some(exit) = rank.exit().filter(|exit| !exit.is_stop() && !self.incidents.iter().any(is_fatal)) else {
            return;
        };
        let last_update = rank.steps.passes().iter().rfind(|numbered| numbered.ends_step).map(|it| it.pass.end_event);
        let caught = records!(rank, Summary::Caught).next_back();
        let is_it = |incident: &&mut Incident| match (incident.symptom, caught) {
            (Symptom::Error(raised), Some(caught)) => raised.op == caught.op,
            (symptom, None) => exit.signal().is_none() && Some(symptom.event()) >= last_update,
            _ => false,
        };
        match (self.incidents.iter_mut().rfind(is_it), caught) {
            (Some(incident), _) => incident.severity = incident.severity.max(Severity::Harmful),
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
            (origin.source, origin.value, origin.witness) =
                (Source::FromMask(origin.value.op), cause.path[0].0, Some(cause.path[0].0));
        }
    }
}

pub fn incidents<'r>(rank: &'r Rank, harmless: &[Harmless]) -> Vec<Incident<'r>> {
    let handled = records!(rank, Summary::Handled { site } => *site);
    let (walker, lineage) = (Walker::new(rank, harmless), Lineage::of(rank));
    let mut finder = Finder { rank, walker, lineage, handled: handled.collect(), incidents: Vec::new(), trial: 0 };
    let mut suspected = None;
    for record in &rank.summary {
        match record {
            Summary::Harm(harm) if harm.kind == HarmKind::Suspected => suspected = Some(harm),
            Summary::Harm(harm) => finder.harm(harm),
            Summary::Error(raised)
                if raised.memory.is_none() && exceptions::is_from_device(raised) && finder.has_lost_device() => {}
            Summary::Error(raised) => finder.error(raised),
            Summary::Optimizer(optimizer) if optimizer.id > 0 => finder.trial = finder.incidents.len(),
            _ => {}
        }
    }
    // A stall may belong to any trial.
    finder.trial = 0;
    for (cause, stall) in (Judge { rank, walker: &finder.walker, lineage: &finder.lineage }).stalls() {
        finder.stall(cause, stall);
    }
    let is_latest = |harm: &Harm| finder.incidents.iter().all(|incident| incident.symptom.event() < harm.op);
    if let Some(harm) = suspected.filter(|harm| finder.was_cut_short(harm.op) && is_latest(harm)) {
        finder.harm(harm);
    }
    finder.explain_exit();
    finder.incidents
}
