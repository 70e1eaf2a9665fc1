//! Deciding, as it happens, that a non-finite value has reached something that matters.

use super::keyframes::Reason;
use super::taint::{Class, Taint};
use super::{Handle, Host, Operand, Recording};
use crate::format::{EventId, Harm, HarmKind, NameId, Phase, Role, Summary, Tensor};
use rustc_hash::FxHashSet;

#[derive(Default)]
pub(super) struct Harms {
    /// Kind of harm and the site where it began. A new optimizer clears this, so that each trial can fail anew.
    causes: FxHashSet<(HarmKind, NameId)>,
    /// Origins of harm to the training itself. All that they go on to poison is old news.
    origins: FxHashSet<EventId>,
    /// Set by each harm that is written, for the front end to take.
    pub fresh: bool,
}

impl Harms {
    pub fn is_reported(&self, taint: &Taint) -> bool {
        self.origins.contains(&taint.origin)
    }

    pub fn new_trial(&mut self) {
        self.causes.clear();
    }
}

impl Recording {
    /// Whether the run has been harmed since this was last asked.
    pub fn take_harm(&mut self) -> bool {
        std::mem::take(&mut self.harms.fresh)
    }

    /// Reports a non-finite `value`, unless its history makes it routine in this place.
    pub(super) fn harm(
        &mut self,
        kind: HarmKind,
        op: EventId,
        site: NameId,
        handle: Handle,
        value: &Tensor,
        host: &mut dyn Host,
    ) {
        let facts = *self.facts(site);
        let storage = &mut self.storages[handle];
        let mut taint = storage.taint.unwrap_or(Taint { class: Class::Data, origin: op, site });
        let is_harm = match (kind, taint.class) {
            // Nobody means to train a parameter into NaN, whatever they declared.
            (HarmKind::State, Class::Excused) => storage.role == Some(Role::Parameter),
            (HarmKind::State, Class::Deliberate) => facts.site.phase == Phase::Optimizer,
            (HarmKind::State, _) => !facts.harmless || storage.role == Some(Role::Parameter),
            (HarmKind::Loss, class) => !matches!(class, Class::Excused | Class::Scaled) && !facts.harmless,
            (HarmKind::Result, class) => class >= Class::Data && !facts.harmless,
        };
        if !is_harm {
            return;
        }
        if kind == HarmKind::State {
            taint.class = Class::Computed;
            storage.taint = Some(taint);
        }
        let is_old = self.harms.is_reported(&taint);
        // A bad loss is followed by the parameters that it ruins, which is worth knowing. The reverse is not.
        if (is_old && kind != HarmKind::State) || !self.harms.causes.insert((kind, taint.site)) {
            return;
        }
        if !is_old {
            self.keep(Reason::Harm, host);
        }
        if kind != HarmKind::Result {
            self.harms.origins.insert(taint.origin);
        }
        self.harms.fresh = true;
        self.summarise(Summary::Harm(Harm { kind, op, site, value: value.clone() }));
    }

    /// Labels a tensor that an optimizer has just made, and checks that it did not start out ruined.
    pub fn optimizer_state(&mut self, operand: Operand, name: &str, host: &mut dyn Host) {
        let handle = operand.storage;
        if self.role(handle).is_some() {
            return;
        }
        self.label(handle, Role::OptimizerState, name);
        let storage = &self.storages[handle];
        if let (Some(writer), Some(taint)) =
            (storage.writer, storage.taint.filter(|taint| taint.class > Class::Excused))
        {
            self.harm(HarmKind::State, writer, taint.site, handle, &self.tensor(operand), host);
        }
    }
}
