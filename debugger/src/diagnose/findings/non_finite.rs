//! A NaN or an Inf that did harm: where it began, why, and its path from there.

use crate::diagnose::failure::Hop;
use crate::diagnose::origin::ancestry::Ancestry;
use crate::diagnose::origin::cause::{Cause, place_on_path};
use crate::diagnose::origin::reason::{Reason, blame, vanished_epsilon};
use crate::diagnose::origin::rows::{self, Rows};
use crate::diagnose::origin::trend::{self, TrendPoint};
use crate::diagnose::search::incident::{Incident, Symptom};
use crate::replay::Witness;
use crate::{Node, Place, Run};
use gradtape_kernels::{DType, Stats};
use gradtape_recorder::format::{EventId, HarmKind, Label, Phase, Role};
use gradtape_recorder::read::Rank;

pub struct NonFinite<'r> {
    pub cause: Cause,
    /// `None` if the trace has lost the op.
    pub origin: Option<AtOrigin<'r>>,
    pub place: Place,
    /// The first op that computed with it, or else the last that had it.
    pub first_use: EventId,
    pub path: Vec<Hop<Option<Stats>>>,
    pub witness: Option<Witness>,
    /// The forward pass left it out of the loss, and only backward read it.
    pub was_discarded: bool,
    /// It came in with the model's state.
    pub was_loaded: bool,
    /// Another origin that it may have been mixed up with.
    pub rival: Option<Place>,
}

pub struct AtOrigin<'r> {
    pub node: Node<'r>,
    pub reason: Reason,
    pub vanished_epsilon: Option<(f64, DType)>,
    /// Of an overflow, with the point from which the values grew, if they did.
    pub trend: Vec<TrendPoint>,
    pub growing_since: Option<TrendPoint>,
    /// What grew is computed from the parameters, and not from data alone.
    pub is_of_the_model: bool,
    pub rows: Option<Rows>,
    /// Of a collective, the members whose part the trace lacks. `None` if it does not say who they are.
    pub absent: Option<Vec<u32>>,
}

/// One for each line and module of the path, and one wherever the value changes or may have.
pub fn hops(rank: &Rank, cause: &Cause) -> Vec<Hop<Option<Stats>>> {
    let mut hops: Vec<Hop<_>> = Vec::new();
    let key = |place: &Place| (place.step, place.phase, place.module.clone(), place.file.clone(), place.line);
    for (index, &(value, guess)) in cause.path.iter().enumerate() {
        let Some(node) = Node::get(rank, value.op) else { continue };
        let place = place_on_path(&node);
        let changes_kind = index > 0 && cause.path[index - 1].0.kind.is_inf() != value.kind.is_inf();
        let has_moved = hops.last().is_none_or(|last| key(&last.place) != key(&place));
        if guess || node.collective.is_some() || changes_kind || has_moved || index + 1 == cause.path.len() {
            hops.push(Hop { place, holds: node.outputs.get(value.output).and_then(|output| output.stats), guess });
        }
    }
    hops
}

pub fn witness(incident: &Incident, cause: &Cause) -> Option<Witness> {
    let value = cause.origin.witness.unwrap_or(cause.last());
    let witness = Witness::new(&Node::get(incident.rank, value.op)?, Some(value.kind));
    Some(Witness { recurs: matches!(incident.symptom, Symptom::Stall(_)), ..witness })
}

/// The gradient that carried the value into an update.
pub fn applied_gradient<'r>(rank: &'r Rank, cause: &Cause) -> Option<&'r Label> {
    cause.path.windows(2).rev().find_map(|pair| {
        let (from, to) = (Node::get(rank, pair[0].0.op)?, Node::get(rank, pair[1].0.op)?);
        let storage = from.outputs.get(pair[0].0.output)?.tensor.storage;
        let input = to.inputs.iter().find(|input| input.tensor.storage == storage)?;
        to.label(&input.tensor).filter(|label| label.role == Role::Gradient)
    })
}

fn absent_members(run: &Run, received: &Node) -> Option<Vec<u32>> {
    let members = received.group().map(|(group, _)| &group.ranks).filter(|members| !members.is_empty())?;
    let present: Vec<_> = received.participants(run).map(|node| node.rank.number).collect();
    Some(members.iter().copied().filter(|member| !present.contains(member)).collect())
}

impl<'r> AtOrigin<'r> {
    fn find(run: &'r Run, rank: &'r Rank, cause: &Cause) -> Option<AtOrigin<'r>> {
        let (node, index) = (cause.node(rank)?, cause.origin.value.output);
        let output = node.outputs.get(index)?;
        let (reason, culprit) = blame(&node, &cause.origin);
        let overflows = matches!(reason, Reason::Overflow(_));
        let trend = if overflows { trend::trend(&node, index) } else { Vec::new() };
        let growing_since = trend::growing_since(&trend, output.tensor.layout.dtype.largest());
        let has_parameters = || Ancestry::in_pass(&node).0.last().is_some_and(|own| own.is_of_the_model);
        let is_of_the_model = growing_since.is_some() && (node.phase() != Phase::Forward || has_parameters());
        let rows = growing_since.is_none().then(|| rows::behind(&node, index, culprit, cause)).flatten();
        let rows = rows.filter(|rows| rows.sample.is_some() || cause.place(rank).op.is_some());
        let vanished_epsilon = culprit.filter(|_| !overflows).and_then(|input| vanished_epsilon(&node, input));
        let absent = (reason == Reason::Received).then(|| absent_members(run, &node)).flatten();
        Some(AtOrigin { node, reason, vanished_epsilon, trend, growing_since, is_of_the_model, rows, absent })
    }

    /// Whether a replay cannot stand in for what made the value, as it can for data, a constant and unwritten memory.
    fn is_unseen(&self) -> bool {
        match self.reason {
            Reason::Received => self.absent.as_ref().is_none_or(|absent| !absent.is_empty()),
            Reason::Compiled(_) => true,
            _ => matches!(self.reason, Reason::CustomOp | Reason::BeforeRecording | Reason::OpaqueWrite),
        }
    }
}

pub fn find<'r>(run: &'r Run, incident: &Incident<'r>) -> Option<NonFinite<'r>> {
    let (rank, cause) = (incident.rank, incident.cause.clone()?);
    let (place, origin) = (cause.place(rank), AtOrigin::find(run, rank, &cause));
    let is_unseen = origin.as_ref().is_none_or(AtOrigin::is_unseen);
    let first_use = cause.origin.witness.unwrap_or(cause.last()).op;
    let spared_the_loss = rank.steps.pass_of(first_use).and_then(|it| it.pass.loss).is_none_or(f64::is_finite)
        && !incident.symptom.is(HarmKind::Loss)
        && !incident.symptom.is(HarmKind::Result);
    let is_in_data = origin.as_ref().is_some_and(|origin| origin.reason == Reason::InData);
    Some(NonFinite {
        path: hops(rank, &cause),
        witness: witness(incident, &cause).map(|it| if is_unseen { it.after(&place) } else { it }),
        was_discarded: spared_the_loss && place.phase == Phase::Forward.name() && cause.passes_backward(rank),
        was_loaded: is_in_data && incident.symptom.is(HarmKind::State) && cause.origin.witness.is_none(),
        rival: origin.as_ref().and(cause.origin.rival).and_then(|op| Some(Node::get(rank, op)?.place())),
        first_use,
        place,
        origin,
        cause,
    })
}
