//! A failure as the search finds it, before any rule explains it.

use super::skips::Stall;
use crate::diagnose::origin::cause::{Cause, Source};
use crate::diagnose::origin::reason::{Reason, blame};
use crate::{Node, Place};
use gradtape_recorder::format::{EventId, Exit, Harm, HarmKind, Raised, Role, Tensor};
use gradtape_recorder::read::Rank;
use serde::Serialize;
use std::collections::BTreeSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Healthy,
    Nonfinite,
    Oom,
    Error,
    /// An op gave another result when the recording ran it again.
    Corrupt,
    /// Nothing failed, and the trace shows why the model does not learn as it should.
    Suspect,
}

/// How a failure showed.
#[derive(Clone, Copy)]
pub enum Symptom<'r> {
    Harm(&'r Harm),
    Stall(Stall<'r>),
    Error(&'r Raised),
    Exit(&'r Exit),
    /// This input of this collective did harm on another rank.
    Sent(EventId, usize),
    /// From here on, the rank waited for another.
    Waits(EventId),
    /// This op gave another result when the recording ran it again.
    Recheck(EventId),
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
            Symptom::Sent(event, _) | Symptom::Waits(event) | Symptom::Recheck(event) => *event,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The program read a bad number, or caught an error, and training went on unharmed.
    Minor,
    Harmful,
    Fatal,
}

/// What an incident did to other ranks than its own.
pub struct Spread<'r> {
    /// The collective by which it left.
    pub through: EventId,
    pub harmed: BTreeSet<u32>,
    /// As the first of those ranks had it.
    pub first: Box<Incident<'r>>,
}

/// The collective that a rank failed to join, as the first of those that wait in it began it.
#[derive(Clone, Debug, Serialize)]
pub struct Waiting {
    pub ranks: Vec<u32>,
    #[serde(flatten)]
    pub place: Place,
    /// At least, if the trace shows it.
    pub seconds: Option<f64>,
}

/// The failure of a rank that recorded none itself.
#[derive(Clone)]
pub struct Absence {
    pub rank: u32,
    pub place: Place,
    /// The steps that it completed.
    pub steps: u64,
    pub last_op: Option<Place>,
    pub state: RankState,
}

#[derive(Clone)]
pub enum RankState {
    Unrecorded,
    InOtherCollective(Place),
    /// With the seconds since its last collective after which it was seen alive, and where.
    Hung(Option<(f64, Place)>),
    Terminated,
    /// By this signal.
    Crashed(String),
    /// With this exit status.
    Failed(i64),
    /// Its trace just stops.
    Vanished,
    /// Its program ended well.
    Left,
}

pub struct Incident<'r> {
    pub rank: &'r Rank,
    /// `None` for an error that no non-finite value caused.
    pub cause: Option<Cause>,
    pub severity: Severity,
    /// The one that `cause` leads to, and then the others with the same cause.
    pub symptom: Symptom<'r>,
    pub later: Vec<Symptom<'r>>,
    pub spread: Option<Spread<'r>>,
    pub waiting: Option<Waiting>,
    /// Then `rank` is one of those that it affected.
    pub absence: Option<Absence>,
}

impl<'r> Incident<'r> {
    pub fn new(rank: &'r Rank, cause: Option<Cause>, severity: Severity, symptom: Symptom<'r>) -> Incident<'r> {
        Incident { rank, cause, severity, symptom, later: Vec::new(), spread: None, waiting: None, absence: None }
    }

    /// Another symptom of the same cause.
    pub fn add(&mut self, symptom: Symptom<'r>, severity: Severity) {
        self.severity = self.severity.max(severity);
        self.later.push(symptom);
    }

    pub fn error(&self) -> Option<&'r Raised> {
        if let Symptom::Error(raised) = self.symptom { Some(raised) } else { None }
    }

    pub fn step(&self) -> u64 {
        self.rank.steps.step_of(self.symptom.event())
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

    /// Whether a cause ends at compiled code that was not run again, in the result that carried its own out of there.
    pub fn leaves_region_like(&self, other: &Cause) -> bool {
        let result = other.origin.value;
        let call = Node::get(self.rank, result.op).filter(|call| call.is_region() && call.run_again().is_none());
        call.zip(self.cause.as_ref()).is_some_and(|(call, own)| {
            let same_results = own.path.iter().filter(|(value, _)| value.output == result.output);
            same_results.filter_map(|(value, _)| Node::get(self.rank, value.op)).any(|it| it.site == call.site)
        })
    }

    /// Whether the same op and line gave both with no update between, as when batches overflow at different layers.
    pub fn is_retried_in(&self, other: &Cause) -> bool {
        let Rank { names, steps, .. } = self.rank;
        let place = |cause: &Cause| {
            let op = cause.origin.value.op;
            let site = Node::get(self.rank, op)?.site;
            Some((steps.step_of(op), names.site(site)?.op, names.user_frame(site)))
        };
        self.cause.as_ref().and_then(place).is_some_and(|own| Some(own) == place(other))
    }

    /// Whether both are overflows of one dtype in one pass. A range that is too narrow is so for many layers at once.
    pub fn overflows_with(&self, other: &Cause) -> bool {
        let overflow = |cause: &Cause| {
            let node =
                cause.node(self.rank).filter(|node| matches!(blame(node, &cause.origin).0, Reason::Overflow(_)))?;
            let dtype = node.outputs.get(cause.origin.value.output)?.tensor.layout.dtype;
            Some((self.rank.steps.pass_of(node.id)?.pass.first_event, dtype))
        };
        self.cause.as_ref().and_then(overflow).is_some_and(|own| Some(own) == overflow(other))
    }

    pub fn verdict(&self) -> Verdict {
        match self.symptom {
            _ if self.cause.is_some() => Verdict::Nonfinite,
            Symptom::Error(raised) if raised.memory.is_some() => Verdict::Oom,
            Symptom::Recheck(_) => Verdict::Corrupt,
            _ => Verdict::Error,
        }
    }

    /// Within a step, a rank that computed a value goes before those that it merely reached.
    pub fn order(&self) -> impl Ord + use<> {
        let is_second_hand = match self.cause.as_ref().map(|cause| cause.origin.source) {
            Some(Source::Opaque | Source::Received) => true,
            // As the result of a sparse all-reduce does.
            Some(Source::Arrived) => self.rank.start.world_size > 1,
            _ => false,
        };
        (self.step(), is_second_hand, self.rank.number, self.symptom.event())
    }
}

/// A suspected harm is looked at only when the trace breaks off at it, and is then taken for certain.
pub fn harms_training(harm: &Harm) -> bool {
    harm.kind.is_certain() || harm.kind == HarmKind::Suspected
}

/// Harm to a parameter counts, whatever was declared harmless.
pub fn is_parameter(rank: &Rank, tensor: &Tensor) -> bool {
    tensor.label.and_then(|label| rank.names.label(label)).is_some_and(|label| label.role == Role::Parameter)
}
