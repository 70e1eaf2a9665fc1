//! Batches and updates that were given up for a non-finite value. That is routine now and then, and harm when it keeps
//! much of the run from learning.

use super::lineage::Lineage;
use crate::Node;
use crate::diagnose::origin::cause::{Cause, Origin};
use crate::diagnose::origin::reason::{Reason, blame};
use crate::diagnose::origin::walk::Walker;
use gradtape_recorder::format::{EventId, Pass, Phase, Skip, Summary};
use gradtape_recorder::read::Rank;
use itertools::Itertools;
use rustc_hash::FxHashMap;

/// Skips in a row at the end that count when their cause is one that no loss scale can cure.
const STALLED_IF_INCURABLE: u32 = 2;
/// The run is kept from learning if more than one batch in this many is lost.
const BATCHES_TO_A_LOST_ONE: u64 = 3;
/// Each costs a walk.
const MOST_SKIPS_EXAMINED: usize = 16;

/// Skips in a row at one check.
pub struct Streak<'r> {
    pub skips: Vec<&'r Skip>,
    /// The run ends in it.
    lasted: bool,
    /// An update of this check came before it.
    follows_update: bool,
}

/// Skips that did harm.
#[derive(Clone, Copy)]
pub struct Stall<'r> {
    pub first: &'r Skip,
    pub last: &'r Skip,
    /// If they were not all in a row: how many batches were lost, and of how many.
    pub lost: Option<(u64, u64)>,
}

fn pass_of<'r>(rank: &'r Rank, skip: &Skip) -> Option<&'r Pass> {
    rank.steps.pass_of(skip.op).map(|numbered| &numbered.pass)
}

fn has_bad_loss(pass: &Pass) -> bool {
    pass.loss.is_some_and(|loss| !loss.is_finite())
}

/// Whether a lower loss scale could prevent it.
fn is_scaled_overflow(node: &Node, origin: &Origin) -> bool {
    use Reason::{BeforeRecording, Compiled, CustomOp, OpaqueWrite, Overflow, Received, Unexplained};
    let site = node.site_facts();
    let is_scaled = (site.phase == Phase::Backward && !site.recomputed) || site.scaler;
    let (reason, _) = blame(node, origin);
    is_scaled
        && matches!(
            reason,
            Overflow(_) | Compiled(_) | Unexplained | CustomOp | BeforeRecording | OpaqueWrite | Received
        )
}

/// In the order in which they began. Micro-batches that went into an update after all are left out.
pub fn streaks(rank: &Rank) -> Vec<Streak<'_>> {
    let first_update = rank.steps.passes().iter().find(|numbered| numbered.ends_step).map(|it| it.pass.end_event);
    let (mut all, mut open) = (Vec::<Streak>::new(), FxHashMap::<Option<EventId>, usize>::default());
    for record in &rank.summary {
        match record {
            // A program may also test a term of its loss, and go on without that.
            Summary::Skip(skip)
                if skip.before_backward
                    && pass_of(rank, skip).is_some_and(|it| it.backward && !has_bad_loss(it))
                    && rank.report.is_none() => {}
            Summary::Skip(skip) => {
                let at = *open.entry(skip.check).or_insert_with(|| {
                    let follows_update = first_update.is_some_and(|update| update <= skip.op);
                    all.push(Streak { skips: Vec::new(), lasted: true, follows_update });
                    all.len() - 1
                });
                all[at].skips.push(skip);
            }
            Summary::Recovered { check, accumulated } => {
                if let Some(at) = open.remove(check) {
                    all[at].lasted = false;
                    all[at].skips.retain(|skip| skip.before_backward || !accumulated);
                }
            }
            _ => {}
        }
    }
    all.retain(|streak| !streak.skips.is_empty());
    all
}

pub struct Judge<'a, 'r> {
    pub rank: &'r Rank,
    pub walker: &'a Walker<'r>,
    pub lineage: &'a Lineage<'r>,
}

impl<'r> Judge<'_, 'r> {
    /// `None` if the skip is no loss to the training, or was declared harmless.
    pub fn cause_of(&self, skip: &Skip) -> Option<Cause> {
        let counts = |cause: &Cause| {
            let is_test = skip.before_backward && pass_of(self.rank, skip).is_none_or(|pass| !pass.backward);
            !is_test || self.rank.report.is_some() || self.lineage.is_on_the_way_to_backward(cause)
        };
        self.walker.cause_of(&skip.value).filter(|cause| !cause.origin.harmless && counts(cause))
    }

    /// Whether it is an overflow that only the loss scale causes, for all that the trace shows.
    fn is_curable(&self, skip: &Skip, cause: &Cause) -> bool {
        let fits_unscaled = |node: &Node| {
            let largest =
                node.outputs.get(cause.origin.value.output).map(|output| output.tensor.layout.dtype.largest());
            let mut peaks = node.inputs.iter().filter_map(|input| Some(input.stats?.peak()));
            peaks.all(|peak| Some(peak / skip.loss_scale.unwrap_or(1.0)) <= largest)
        };
        skip.check.is_some()
            && skip.loss_scale.is_none_or(|scale| scale > 1.0)
            && Node::get(self.rank, cause.origin.value.op)
                .is_none_or(|node| is_scaled_overflow(&node, &cause.origin) && fits_unscaled(&node))
    }

    /// The last skip has the lowest scale, so routine overflow is least likely to hide its cause.
    fn stall(&self, streak: &Streak<'r>, has_skipped_before: bool) -> Option<(Cause, Stall<'r>)> {
        let (first, last) = (*streak.skips.first()?, *streak.skips.last()?);
        let stall = Stall { first, last, lost: last.lost };
        let has_optimizer = || self.rank.summary.iter().any(|record| matches!(record, Summary::Optimizer(_)));
        // With no optimizer, nothing shows that an update was skipped.
        let is_unchecked =
            || last.check.is_none() && pass_of(self.rank, last).is_some_and(|it| it.backward) && !has_optimizer();
        let has_bad_loss = || pass_of(self.rank, last).is_some_and(has_bad_loss);
        if last.streak >= Skip::STALLED
            || self.rank.report.is_some()
            || ((streak.lasted || has_bad_loss()) && is_unchecked())
        {
            return Some((self.cause_of(last)?, stall));
        }
        let cause = streak.lasted.then(|| self.cause_of(last))??;
        let has_given_up = self.rank.exit().is_some_and(|exit| !exit.is_stop());
        // Nothing came after it that could show the program to skip such batches and go on.
        let is_final = has_given_up || (last.before_backward && !has_skipped_before);
        let needed = match last.check {
            Some(_) if !self.is_curable(last, &cause) => STALLED_IF_INCURABLE,
            // The scaler is still warming up.
            Some(_) if !streak.follows_update => Skip::STALLED,
            Some(_) => Skip::STALLED_AT_END,
            None if is_final => 1,
            None => Skip::STALLED_AT_END,
        };
        (last.streak >= needed).then_some((cause, stall))
    }

    fn many_lost(&self, streaks: &[Streak<'r>]) -> Option<(Cause, Stall<'r>)> {
        let skips = streaks.iter().flat_map(|streak| &streak.skips).copied().sorted_by_key(|skip| skip.op);
        // A batch can be refused twice: for its loss, and for its gradients.
        let pass = |skip: &Skip| pass_of(self.rank, skip).map(|pass| pass.first_event);
        let skips = Vec::from_iter(skips.dedup_by(|a, b| pass(a) == pass(b)));
        let untried = skips.iter().filter(|skip| pass_of(self.rank, skip).is_some_and(|pass| !pass.backward)).count();
        let batches = (untried + self.rank.steps.passes().iter().filter(|it| it.pass.backward).count()) as u64;
        let is_much = |lost: u64| lost >= Skip::STALLED_AT_END.into() && lost * BATCHES_TO_A_LOST_ONE > batches;
        is_much(skips.len() as u64).then_some(())?;
        let examined = Vec::from_iter(skips.iter().step_by(skips.len().div_ceil(MOST_SKIPS_EXAMINED)));
        let incurable =
            |&&skip: &&&'r Skip| Some((self.cause_of(skip).filter(|cause| !self.is_curable(skip, cause))?, skip));
        let mut counted = Vec::from_iter(examined.iter().filter_map(incurable));
        is_much((skips.len() * counted.len() / examined.len()) as u64).then_some(())?;
        let (cause, first) =
            counted.swap_remove(counted.iter().position_min_by_key(|(it, _)| it.origin.unlikeliness())?);
        Some((cause, Stall { first, last: first, lost: Some((skips.len() as u64, batches)) }))
    }

    pub fn stalls(&self) -> Vec<(Cause, Stall<'r>)> {
        let streaks = streaks(self.rank);
        let first_survived = streaks.iter().position(|streak| !streak.lasted && streak.skips[0].check.is_none());
        let has_skipped_before = |index| first_survived.is_some_and(|first| first < index);
        let in_a_row = streaks.iter().enumerate().filter_map(|(index, it)| self.stall(it, has_skipped_before(index)));
        let stalls = Vec::from_iter(in_a_row);
        if stalls.is_empty() { self.many_lost(&streaks).into_iter().collect() } else { stalls }
    }
}
