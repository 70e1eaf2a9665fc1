//! What follows from a site alone, worked out once.

use super::Ledger;
use crate::format::{Name, NameId, OpDef, Phase, Site};
use crate::semantics::{Flow, base_name, listed};

/// Ops that the recorder does more with than record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Duty {
    #[default]
    None,
    Observation,
    ReadsOut,
    /// Between a tensor and itself or a number, it is a way to test for NaN and Inf.
    Equates,
    Multiplies,
    ScalesLoss,
    ChecksGradients,
    UpdatesScale,
}

/// Where an op stops being finite, beyond plain overflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Singular {
    #[default]
    Nowhere,
    ZeroDivisor,
    Negative,
    NotPositive,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SiteFacts {
    pub site: Site,
    pub flow: Flow,
    pub duty: Duty,
    pub singular: Singular,
    /// A trace cannot count on being able to run it.
    pub custom: bool,
    pub is_log: bool,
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
            let name = base_name(&def.name);
            let duty = match name {
                _ if def.is_observation() => Duty::Observation,
                "local_scalar_dense" | "item" => Duty::ReadsOut,
                "mul" if site.scaler && site.phase == Phase::Forward => Duty::ScalesLoss,
                "mul" => Duty::Multiplies,
                "eq" | "ne" => Duty::Equates,
                "amp_foreach_non_finite_check_and_unscale" => Duty::ChecksGradients,
                "amp_update_scale" => Duty::UpdatesScale,
                _ => Duty::None,
            };
            let singular = match name {
                "div" | "addcdiv" => Singular::ZeroDivisor,
                _ if listed("sqrt pow log1p acos asin acosh atanh logit", name) => Singular::Negative,
                _ if listed("log log2 log10 rsqrt reciprocal", name) => Singular::NotPositive,
                _ => Singular::Nowhere,
            };
            SiteFacts {
                site,
                flow: Flow::of(def),
                duty,
                singular,
                custom: !def.name.starts_with("aten."),
                is_log: name == "log",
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
