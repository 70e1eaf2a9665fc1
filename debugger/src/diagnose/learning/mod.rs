//! Why a run with no failure does not learn: the typed facts of the rules that fit.
//!
//! A false alarm is worse than a miss, so what may be meant is only a `Doubt`.

pub mod activations;
pub mod broadcast;
pub mod cut;
pub mod divergence;
mod passes;
pub mod updates;

use crate::{Place, Run};
use gradtape_recorder::Harmless;
use gradtape_recorder::format::{EventId, NameId, Parameter, Parameters, Summary};
use gradtape_recorder::read::Rank;
use passes::Pass;
pub(crate) use passes::sampled_events;

/// What has happened fewer times may be a test, or a start.
const LEAST_TIMES: u64 = 8;

pub enum Sign<'r> {
    CutGraph(cut::Cut),
    NotUpdated(updates::Unchanged),
    StaleGradients(updates::Stale),
    BroadcastLoss(broadcast::Broadcast<'r>),
    DoubleActivation(activations::Double<'r>),
    DeadUnits(activations::Dead<'r>),
    LossDiverged(divergence::Divergence),
}

pub struct Suspicion<'r> {
    pub rank: &'r Rank,
    pub sign: Sign<'r>,
    /// The line to change.
    pub place: Place,
    pub parameters: Vec<&'r Parameter>,
    /// Declaring any of these harmless silences it.
    pub sites: Vec<NameId>,
    /// It is only odd.
    pub is_doubt: bool,
}

/// A place, with its site if it has one.
type Line = (Place, Option<NameId>);

/// What the rules look at.
pub struct Evidence<'r> {
    rank: &'r Rank,
    counts: Option<&'r Parameters>,
    /// A few of the latest, and one from the middle of the run. The latest is first.
    passes: Vec<Pass<'r>>,
}

/// The latest counts.
pub fn counts(rank: &Rank) -> Option<&Parameters> {
    records!(rank, Summary::Parameters).next_back()
}

impl<'r> Evidence<'r> {
    fn parameters(&self) -> impl Iterator<Item = &'r Parameter> + Clone + use<'r> {
        self.counts.into_iter().flat_map(|counts| &counts.parameters)
    }

    /// Of something that the program does which is no op, as it last did it.
    fn place_of(&self, site: Option<NameId>) -> Place {
        let last = self.rank.steps.passes().iter().rfind(|numbered| numbered.pass.backward);
        let event = last.map_or(EventId(0), |last| EventId(last.pass.end_event.0.saturating_sub(1)));
        site.map_or_else(|| Place::at(self.rank, event, None), |site| Place::of_site(self.rank, event, site))
    }

    fn suspect(&self, sign: Sign<'r>, (place, site): Line, parameters: Vec<&'r Parameter>) -> Suspicion<'r> {
        Suspicion { rank: self.rank, sign, place, parameters, sites: site.into_iter().collect(), is_doubt: false }
    }
}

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

/// Causes come before what they may lead to.
fn on_rank<'r>(rank: &'r Rank, added: &[Harmless]) -> Vec<Suspicion<'r>> {
    if (rank.steps.passes().iter().filter(|numbered| numbered.pass.backward).count() as u64) < LEAST_TIMES {
        return Vec::new();
    }
    let evidence = &Evidence { rank, counts: counts(rank), passes: passes::sampled(rank) };
    let rules = [
        cut::find,
        updates::left_out,
        updates::never_applied,
        updates::stale,
        broadcast::find,
        activations::double,
        divergence::find,
        activations::dead,
        updates::without_effect,
    ];
    let recorded = rank.start.harmless.iter().map(|place| Harmless::parse(place));
    let harmless = Vec::from_iter(recorded.chain(added.iter().cloned()));
    rules.into_iter().flat_map(|rule| rule(evidence)).filter(|it| !it.is_silenced(&harmless)).collect()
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
