//! What follows from a site alone, worked out once.

use crate::Harmless;
use crate::format::{NameId, Names, Site};
use crate::semantics::{Flow, joins_gradients};
use gradtape_ops::{Hazard, Traits};
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SiteFacts {
    pub id: NameId,
    pub site: Site,
    pub flow: Flow,
    /// It is one of the recorder's own ops, for something that happened outside the framework's.
    pub is_observation: bool,
    /// It may be autograd adding up two gradients of one tensor.
    pub joins_gradients: bool,
    /// Which of the op's parameters it divides by.
    pub divisor: Option<usize>,
    /// It is compiled code that can be run again op by op, which is how a replay gets its results.
    pub opens: bool,
    pub is_region: bool,
    pub harmless: bool,
    pub spells_infinity: bool,
}

#[derive(Default)]
pub(super) struct Sites {
    harmless: Vec<Harmless>,
    /// By the id of an op's definition.
    traits: FxHashMap<NameId, &'static Traits>,
    stacks_with_infinity: FxHashSet<NameId>,
    facts: FxHashMap<NameId, SiteFacts>,
}

impl Sites {
    pub fn new(harmless: Vec<Harmless>) -> Sites {
        Sites { harmless, ..Sites::default() }
    }

    pub fn define_op(&mut self, op: NameId, traits: &'static Traits) {
        self.traits.insert(op, traits);
    }

    pub fn spells_infinity(&mut self, stack: NameId) {
        self.stacks_with_infinity.insert(stack);
    }

    pub fn facts(&mut self, id: NameId, names: &Names) -> SiteFacts {
        *self.facts.entry(id).or_insert_with(|| {
            let (Some(&site), Some(def)) = (names.site(id), names.site_op(id)) else {
                return SiteFacts { id, ..SiteFacts::default() };
            };
            let traits = self.traits.get(&site.op).copied().unwrap_or(&Traits::CUSTOM);
            SiteFacts {
                id,
                site,
                flow: Flow::of(def, traits),
                is_observation: def.is_observation(),
                joins_gradients: joins_gradients(names, &site, traits),
                divisor: match traits.hazard {
                    Some(Hazard::Divides { divisor, .. }) => def.parameters.iter().position(|it| it == divisor),
                    _ => None,
                },
                opens: def.graph.and_then(|graph| names.graph(graph)).is_some_and(|graph| graph.closed.is_none()),
                is_region: def.graph.is_some(),
                harmless: self.harmless.iter().any(|place| place.covers(names, id)),
                spells_infinity: self.stacks_with_infinity.contains(&site.stack),
            }
        })
    }
}
