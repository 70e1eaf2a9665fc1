//! What the rules look at, and what each gives.

use super::passes::{Pass, sampled};
use crate::Place;
use gradtape_recorder::format::{EventId, Holder, NameId, Parameter, Parameters, Summary};
use gradtape_recorder::read::Rank;

/// What has happened fewer times may be a test, or a start.
pub const LEAST_TIMES: u64 = 8;

pub struct Suspected<'r, Sign> {
    pub rank: &'r Rank,
    pub sign: Sign,
    /// The line to change.
    pub place: Place,
    pub parameters: Vec<&'r Parameter>,
    /// Declaring any of these harmless silences it.
    pub sites: Vec<NameId>,
    /// It is only odd.
    pub is_doubt: bool,
}

/// A place, with its site if it has one.
pub type Line = (Place, Option<NameId>);

/// What the rules look at.
pub struct Evidence<'r> {
    pub rank: &'r Rank,
    pub counts: Option<&'r Parameters>,
    /// A few of the latest. The latest is first.
    pub passes: Vec<Pass<'r>>,
}

/// The latest counts.
pub fn counts(rank: &Rank) -> Option<&Parameters> {
    records!(rank, Summary::Parameters).next_back()
}

impl<'r> Evidence<'r> {
    pub fn of(rank: &'r Rank) -> Evidence<'r> {
        Evidence { rank, counts: counts(rank), passes: sampled(rank) }
    }

    pub fn parameters(&self) -> impl Iterator<Item = &'r Parameter> + Clone + use<'r> {
        self.counts.into_iter().flat_map(|counts| &counts.parameters)
    }

    /// Of something that the program does which is no op, as it last did it.
    pub fn place_of(&self, site: Option<NameId>) -> Place {
        let last = self.rank.steps.passes().iter().rfind(|numbered| numbered.pass.backward);
        let event = last.map_or(EventId(0), |last| EventId(last.pass.end_event.0.saturating_sub(1)));
        site.map_or_else(|| Place::at(self.rank, event, None), |site| Place::of_site(self.rank, event, site))
    }

    pub fn holder_of(&self, parameter: &Parameter) -> Option<&'r Holder> {
        self.counts?.holders.get(parameter.holder? as usize)
    }

    pub fn at_optimizer(&self, holder: &Holder) -> Line {
        let site = holder.made.or(holder.step);
        (self.place_of(site), site)
    }

    pub fn suspect<Sign>(
        &self,
        sign: Sign,
        (place, site): Line,
        parameters: Vec<&'r Parameter>,
    ) -> Suspected<'r, Sign> {
        Suspected { rank: self.rank, sign, place, parameters, sites: site.into_iter().collect(), is_doubt: false }
    }
}
