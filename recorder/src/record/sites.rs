//! What follows from a site alone, worked out once.

use super::Ledger;
use crate::format::{Name, NameId, OpDef, Site};
use crate::semantics::{Flow, joins_gradients};
use gradtape_ops::Traits;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SiteFacts {
    pub site: Site,
    pub flow: Flow,
    pub is_observation: bool,
    /// It may be autograd adding up two gradients of one tensor.
    pub joins_gradients: bool,
    pub harmless: bool,
    /// Its line has a list that spells out an infinity.
    pub names_inf: bool,
    /// One bit for each kind of non-finite value that it has given.
    pub kinds_seen: u8,
    /// The last window in which one began here, and how many times that has happened.
    pub last_began: u64,
    pub times_began: u32,
    /// The last pass in which it took a parameter into a graph.
    pub last_pass: Option<u64>,
}

fn names_inf(source: &str) -> bool {
    let lists = source.split_once("([").map_or("", |(_, lists)| lists);
    lists.split(|letter: char| !letter.is_alphanumeric()).any(|word| word.eq_ignore_ascii_case("inf"))
}

impl Ledger {
    pub(super) fn facts(&mut self, id: NameId) -> &mut SiteFacts {
        self.sites.entry(id).or_insert_with(|| {
            let (Some(&site), Some(def)) = (self.names.site(id), self.names.site_op(id)) else {
                return SiteFacts::default();
            };
            let traits = self.traits.get(&site.op).copied().unwrap_or(&Traits::CUSTOM);
            SiteFacts {
                site,
                flow: Flow::of(def, traits),
                is_observation: def.is_observation(),
                joins_gradients: joins_gradients(&self.names, &site, traits),
                harmless: self.harmless.iter().any(|place| place.covers(&self.names, id)),
                names_inf: self.names.site_frames(id).next().is_some_and(|frame| names_inf(&frame.source)),
                ..SiteFacts::default()
            }
        })
    }

    /// The same place in the program, for one of the recorder's own observations.
    pub(super) fn observation_site(&mut self, place: NameId, name: &str) -> NameId {
        let op = self.intern(Name::Op(OpDef { name: name.to_owned(), ..OpDef::default() }));
        let site = Site { op, ..self.facts(place).site };
        self.intern(Name::Site(site))
    }
}
