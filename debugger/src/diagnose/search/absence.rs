//! A rank that died, hung or left, and the collective in which the others wait for it.
//!
//! The ranks of a job that is running, or was killed whole, end at different points for no reason. So a rank counts as
//! kept waiting only if it raised an error of communication, showed itself idle, or was stopped after another's death.

use super::incident::{Absence, Incident, RankState, Severity, Symptom, Waiting};
use crate::{Node, Place, Run};
use gradtape_ops::Collective;
use gradtape_recorder::format::{Effect, EventId, Group, Quiet, Raised, Summary};
use gradtape_recorder::read::Rank;
use rustc_hash::{FxHashMap, FxHashSet};

/// A shorter wait, with no error, is any slow step.
const LEAST_SECONDS_OF_A_HANG: f64 = 4.0;
const MOST_EVENTS_READ: u64 = 1 << 18;
const MOST_OPEN_COLLECTIVES: usize = 16;

/// How a rank's trace ends.
struct Tail<'r> {
    rank: &'r Rank,
    last_op: Option<Node<'r>>,
    /// Its last collectives that are not seen to have finished, latest first.
    open: Vec<Node<'r>>,
    /// Its latest sign of life since its last collective.
    quiet: Option<&'r Quiet>,
    error: Option<&'r Raised>,
    is_terminated: bool,
}

/// Whether an error only says that another rank did not answer.
fn is_of_communication(raised: &Raised) -> bool {
    let message = raised.message.to_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| message.contains(word));
    // Gloo closes its pairs at a timeout, and whichever of its threads raises then may not name it.
    let is_of_backend = raised.class.starts_with("Dist") || says(&["gloo", "nccl", "pair closure"]);
    let is_of_silence = is_timeout(raised) || says(&["connection", "broken pipe", "socket", "remote process"]);
    (is_of_backend && is_of_silence) || says(&["monitoredbarrier"])
}

fn is_timeout(raised: &Raised) -> bool {
    let message = raised.message.to_lowercase();
    message.contains("timed out") || message.contains("timeout")
}

impl<'r> Tail<'r> {
    fn of(rank: &'r Rank) -> Tail<'r> {
        let end = rank.end_event();
        let start = rank.steps.passes().iter().nth_back(1).map_or(0, |numbered| numbered.pass.first_event.0);
        let (mut last_op, mut last_collective, mut open) = (None, None, Vec::new());
        let (mut received, mut went_on) = (FxHashSet::default(), false);
        let latest = Node::all_in(rank, EventId(start.max(end.0.saturating_sub(MOST_EVENTS_READ)))..end).rev();
        for node in latest.filter(|node| !node.is_beside_the_program()) {
            if node.is_collective() {
                last_collective.get_or_insert(node.id);
                let fills = node.inputs.iter().any(|input| input.access.writes())
                    || node.outputs.iter().any(|output| output.effect == Effect::Unset);
                if !received.contains(&node.collective) && (fills || !went_on) && open.len() < MOST_OPEN_COLLECTIVES {
                    open.push(node.clone());
                }
            } else if node.collective.is_some() {
                received.insert(node.collective);
            }
            went_on |= node.outputs.iter().any(|output| output.effect != Effect::Alias);
            last_op = last_op.or(Some(node).filter(|node| !node.def().is_observation()));
        }
        let quiet = records!(rank, Summary::Quiet).rfind(|quiet| Some(quiet.before) > last_collective);
        let error = records!(rank, Summary::Error).rfind(|raised| !raised.caught);
        let is_terminated = rank.summary.iter().any(|record| matches!(record, Summary::Terminated { .. }));
        Tail { rank, last_op, open, quiet, error, is_terminated }
    }

    /// How long it had been quiet, if it ran no op after that was noted.
    fn idle_seconds(&self) -> Option<f64> {
        self.quiet.filter(|quiet| Some(quiet.before) > self.last_op.as_ref().map(|op| op.id)).map(|it| it.seconds)
    }

    fn lost_contact(&self) -> bool {
        self.error.is_some_and(is_of_communication)
    }

    fn has_timed_out(&self) -> bool {
        self.error.is_some_and(is_timeout)
    }

    fn has_own_error(&self) -> bool {
        self.error.is_some() && !self.lost_contact()
    }

    /// Whether the trace just stops, as that of a running rank does too.
    fn is_cut(&self) -> bool {
        self.rank.end.is_none() && !self.is_terminated && self.error.is_none()
    }

    fn is_kept_waiting(&self) -> bool {
        let is_idle = self.idle_seconds().is_some_and(|seconds| seconds >= LEAST_SECONDS_OF_A_HANG);
        self.lost_contact() || (is_idle && !self.open.is_empty() && self.error.is_none() && self.rank.end.is_none())
    }

    /// A result that is never read, or a barrier, leaves no sign of having finished. So with no error to go by, an idle
    /// rank waits only in what some other rank has not begun.
    fn forget_what_was_met(&mut self, roll: &mut RollCall<'r>) {
        let Some(quiet) = self.quiet.filter(|_| !self.lost_contact()) else { return };
        let names = &self.rank.names;
        let line = names.frames(quiet.stack).find(|frame| !frame.library);
        self.open.retain(|collective| {
            let may_lack_unrecorded =
                roll.unrecorded(collective).is_some() && names.user_frame(collective.site) == line;
            may_lack_unrecorded || !roll.missing_from(collective).is_empty()
        });
    }

    /// The first rank without which this one's collective cannot finish, and that collective.
    fn lacks(&self, tails: &[Tail], roll: &mut RollCall<'r>) -> Option<(u32, Option<Node<'r>>)> {
        let tail_of = |number| tails.iter().find(|tail| tail.rank.number == number);
        let is_gone = |tail: &Tail| tail.has_own_error() || (tail.is_cut() && !tail.is_kept_waiting());
        // One that is itself waiting for another comes last, and one that was only stopped before that.
        let blame = |&number: &u32| tail_of(number).map(|it| (it.is_kept_waiting(), !is_gone(it), it.quiet.is_none()));
        let is_waiting = self.is_kept_waiting();
        let counts = |&number: &u32| is_waiting || tail_of(number).is_some_and(is_gone);
        let unmet = self.open.iter().find_map(|collective| {
            let missing = roll.missing_from(collective).iter().copied().filter(counts).min_by_key(blame)?;
            Some((missing, Some(collective.clone())))
        });
        unmet.or_else(|| {
            // All that are in the trace began it, so one ended in the middle of it, or is not in the trace.
            let latest = self.open.first();
            let is_peer = |tail: &&Tail| tail.rank.is_launched_with(self.rank);
            let has_ended = |tail: &&Tail| is_gone(tail) && (self.lost_contact() || !is_waiting);
            let gone = tails.iter().filter(is_peer).filter(has_ended).min_by_key(|tail| !tail.has_own_error());
            let unrecorded = latest.filter(|_| is_waiting).and_then(|collective| roll.unrecorded(collective));
            Some((gone.map(|tail| tail.rank.number).or(unrecorded)?, latest.filter(|_| is_waiting).cloned()))
        })
    }
}

/// Who did not begin each collective. Most ranks ask about the same one.
struct RollCall<'r> {
    run: &'r Run,
    known: FxHashMap<(&'r Group, u64, &'r str), Vec<u32>>,
}

impl<'r> RollCall<'r> {
    fn missing_from(&mut self, collective: &Node<'r>) -> &[u32] {
        let (Some((group, number)), name) = (collective.group(), collective.def().name.as_str()) else { return &[] };
        // A send matches a receive.
        let is_message = matches!(collective.traits().collective, Some(Collective::Send | Collective::Receive));
        let is_missing = |rank: &&Rank| {
            let gave_up = rank.end.as_ref().is_some_and(|end| end.gave_up.is_some());
            let differs = |other: Node| other.def().name != name && !is_message;
            collective.involves(rank) && !gave_up && collective.collective_on(rank).is_none_or(differs)
        };
        let ranks = &self.run.ranks;
        let missing = || ranks.iter().filter(is_missing).map(|rank| rank.number).collect();
        self.known.entry((group, number, name)).or_insert_with(missing)
    }

    /// A member that the trace does not have at all.
    fn unrecorded(&self, collective: &Node) -> Option<u32> {
        let is_here = |member: &u32| self.run.ranks.binary_search_by_key(member, |rank| rank.number).is_ok();
        collective.group()?.0.ranks.iter().copied().find(|member| !is_here(member))
    }
}

impl Tail<'_> {
    /// What became of a rank that `waiter` waits for.
    fn state(&self, waiter: &Tail) -> RankState {
        // One that is alive has been quiet for as long as the others have waited, give or take a report.
        let waited = waiter.idle_seconds();
        let alive = self.quiet.filter(|quiet| waited.is_some_and(|waited| quiet.seconds >= waited / 2.0));
        // A timeout may be too short for either to have reported.
        let hangs = alive.is_some() || (waiter.has_timed_out() && (self.is_terminated || waited.is_none()));
        let seen = |quiet: &Quiet| (quiet.seconds, Place::in_stack(self.rank, quiet.before, Some(quiet.stack)));
        let (signal, code) = self.rank.exit().map(|exit| (exit.signal(), exit.code)).unwrap_or_default();
        match (self.open.first(), signal, code) {
            (Some(own), ..) if self.is_kept_waiting() => RankState::InOtherCollective(own.place()),
            _ if hangs => RankState::Hung(alive.map(seen)),
            _ if self.is_terminated => RankState::Terminated,
            (_, Some(signal), _) => RankState::Crashed(signal.to_owned()),
            (.., Some(code)) if code != 0 => RankState::Failed(code),
            _ if self.is_cut() => RankState::Vanished,
            _ => RankState::Left,
        }
    }
}

fn absence(rank: u32, tail: Option<&Tail>, waiter: &Tail, collective: Option<&Node>) -> Absence {
    let last_op = tail.and_then(|tail| tail.last_op.as_ref()).map(Node::place);
    let place = collective.map(Node::place).or(last_op.clone()).unwrap_or_default();
    let Some(tail) = tail else { return Absence { rank, place, steps: 0, last_op, state: RankState::Unrecorded } };
    let place = Place { event: last_op.as_ref().map_or(EventId(0), |last| last.event), ..place };
    Absence { rank, place, steps: tail.rank.steps.completed(), last_op, state: tail.state(waiter) }
}

/// Replaces the errors of ranks that were kept waiting with the failure of the rank that they waited for.
pub fn blame_absent<'r>(run: &'r Run, incidents: &mut Vec<Incident<'r>>) {
    let has_ended_well = |rank: &Rank| rank.end.is_some() && !incidents.iter().any(|it| it.rank.number == rank.number);
    let has_peers = |rank: &Rank| rank.start.world_size > 1 || rank.names.has_groups();
    if run.is_report() || !run.ranks.iter().any(has_peers) || run.ranks.iter().all(has_ended_well) {
        return;
    }
    let mut tails: Vec<_> = run.ranks.iter().map(Tail::of).collect();
    let roll = &mut RollCall { run, known: FxHashMap::default() };
    tails.iter_mut().for_each(|tail| tail.forget_what_was_met(roll));
    let waiters = || tails.iter().filter(|tail| tail.is_kept_waiting() || (tail.is_terminated && tail.error.is_none()));
    // Ranks that end in the same collective lack the same rank.
    let mut claims: Vec<(Vec<&Tail>, u32, Option<Node>)> = Vec::new();
    for tail in waiters() {
        let key = |tail: &Tail<'r>| Some((tail.open.first()?.group()?, tail.open[0].def(), tail.is_kept_waiting()));
        match claims.iter_mut().find(|(same, ..)| key(tail).is_some() && key(same[0]) == key(tail)) {
            Some((same, ..)) => same.push(tail),
            None => claims.extend(tail.lacks(&tails, roll).map(|(rank, collective)| (vec![tail], rank, collective))),
        }
    }
    let tail_of = |number| tails.iter().find(|tail| tail.rank.number == number);
    let strength = |(same, rank, collective): &&(Vec<&Tail>, u32, Option<Node>)| {
        (tail_of(*rank).is_none_or(|tail| !tail.is_kept_waiting()), collective.is_some(), same.len(), *rank)
    };
    let Some((same, culprit, collective)) = claims.iter().max_by_key(strength) else { return };
    // In a job that is cancelled whole, the last to go may yet notice the first.
    let is_cancelled = tails.iter().all(|tail| tail.is_terminated && !tail.has_own_error())
        && tails.iter().all(|tail| tail.quiet.is_none() && !tail.has_timed_out());
    incidents.retain(|it| !it.error().is_some_and(is_of_communication));
    if is_cancelled {
        return;
    }
    let waiting = collective.as_ref().map(|collective| Waiting {
        ranks: same.iter().map(|tail| tail.rank.number).collect(),
        place: collective.place(),
        seconds: same[0].idle_seconds(),
    });
    let ends_culprit = |it: &&mut Incident| it.rank.number == *culprit && it.severity == Severity::Fatal;
    if let Some(own) = incidents.iter_mut().rfind(ends_culprit) {
        own.waiting = waiting;
        return;
    }
    let absence = absence(*culprit, tail_of(*culprit), same[0], collective.as_ref());
    // A run that is still going may be merely slow, and that must not hide a real failure.
    let has_ended = same[0].lost_contact() || same[0].is_terminated;
    let severity = if has_ended { Severity::Fatal } else { Severity::Harmful };
    let symptom = Symptom::Waits(same[0].rank.end_event());
    incidents.push(Incident {
        waiting,
        absence: Some(absence),
        ..Incident::new(same[0].rank, None, severity, symptom)
    });
}
