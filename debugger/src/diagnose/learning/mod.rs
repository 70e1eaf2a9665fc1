//! Why a run with no failure does not learn: the typed facts of the rules that fit.
//!
//! A false alarm is worse than a miss, so what may be meant is only a doubt.

pub mod activations;
pub mod broadcast;
pub mod cut;
pub mod divergence;
mod evidence;
mod passes;
pub mod updates;

use crate::Run;
pub use evidence::counts;
use evidence::{Evidence, LEAST_TIMES, Suspected};
use gradtape_recorder::Harmless;
use gradtape_recorder::read::Rank;
pub(crate) use passes::sampled_events;

pub enum Sign<'r> {
    CutGraph(cut::Cut),
    NotUpdated(updates::Unchanged),
    StaleGradients(updates::Stale),
    BroadcastLoss(broadcast::Broadcast<'r>),
    DoubleActivation(activations::Double<'r>),
    DeadUnits(activations::Dead<'r>),
    LossDiverged(divergence::Divergence),
}

pub type Suspicion<'r> = Suspected<'r, Sign<'r>>;

impl Suspicion<'_> {
    /// Whether no later step could show it to be wrong, so that it is worth telling while the run goes on.
    pub fn is_certain(&self) -> bool {
        match &self.sign {
            Sign::NotUpdated(unchanged) => unchanged.is_certain(),
            Sign::DeadUnits(_) | Sign::LossDiverged(_) => false,
            _ => true,
        }
    }

    fn is_silenced(&self, harmless: &[Harmless]) -> bool {
        let covers = |site| harmless.iter().any(|place| place.covers(&self.rank.names, site));
        let are_declared = !self.parameters.is_empty() && self.parameters.iter().all(|it| it.used.is_some_and(covers));
        are_declared || self.sites.iter().copied().any(covers)
    }
}

fn all<'r, Facts>(found: Vec<Suspected<'r, Facts>>, kind: fn(Facts) -> Sign<'r>) -> Vec<Suspicion<'r>> {
    let widened = |Suspected { rank, sign, place, parameters, sites, is_doubt }| Suspected {
        rank,
        sign: kind(sign),
        place,
        parameters,
        sites,
        is_doubt,
    };
    found.into_iter().map(widened).collect()
}

/// Causes come before what they may lead to.
fn on_rank<'r>(rank: &'r Rank, added: &[Harmless]) -> Vec<Suspicion<'r>> {
    if (rank.steps.passes().iter().filter(|numbered| numbered.pass.backward).count() as u64) < LEAST_TIMES {
        return Vec::new();
    }
    let evidence = &Evidence::of(rank);
    let found = [
        all(cut::find(evidence), Sign::CutGraph),
        all(updates::left_out(evidence), Sign::NotUpdated),
        all(updates::never_applied(evidence), Sign::NotUpdated),
        all(updates::stale(evidence), Sign::StaleGradients),
        all(broadcast::find(evidence), Sign::BroadcastLoss),
        all(activations::double(evidence), Sign::DoubleActivation),
        all(divergence::find(evidence), Sign::LossDiverged),
        all(activations::dead(evidence), Sign::DeadUnits),
        all(updates::without_effect(evidence), Sign::NotUpdated),
    ];
    let recorded = rank.start.harmless.iter().map(|place| Harmless::parse(place));
    let harmless = Vec::from_iter(recorded.chain(added.iter().cloned()));
    found.into_iter().flatten().filter(|it| !it.is_silenced(&harmless)).collect()
}

/// The one to give, and the doubts. Ranks run one program, so the first and the last stand for them all.
pub fn find<'r>(run: &'r Run, harmless: &[Harmless]) -> (Option<Suspicion<'r>>, Vec<Suspicion<'r>>) {
    let (doubts, mut sure): (Vec<_>, Vec<_>) =
        run.ranks.iter().take(1).flat_map(|rank| on_rank(rank, harmless)).partition(|it| it.is_doubt);
    if let ([], [_, .., last]) = (&sure[..], &run.ranks[..]) {
        sure.extend(on_rank(last, harmless).into_iter().filter(|it| !it.is_doubt));
    }
    (sure.into_iter().next(), doubts)
}
