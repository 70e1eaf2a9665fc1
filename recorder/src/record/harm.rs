//! Deciding, as it happens, that a non-finite value has reached something that matters.

use super::keyframes::Reason;
use super::sites::{Duty, SiteFacts};
use super::taint::{Class, Taint};
use super::{Call, Handle, Host, Ledger, Operand};
use crate::format::{EventId, Harm, HarmKind, NameId, Phase, Role, Summary, Tensor};
use gradtape_kernels::{DType, Stats};
use rustc_hash::FxHashSet;

#[derive(Default)]
pub(super) struct Harms {
    /// Kind of harm and the site where it began. A new optimizer clears this, so that each trial can fail anew.
    causes: FxHashSet<(HarmKind, NameId)>,
    /// Origins of harm to the training itself. All that they go on to poison is old news.
    origins: FxHashSet<EventId>,
    /// Set by each harm that is worth stopping a run for, for the front end to take.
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

impl Ledger {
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
        let mut taint = storage.taint.unwrap_or(Taint::new(Class::Data, op, site));
        let is_harm = match (kind, taint.class) {
            // Nobody means to train a parameter into NaN, whatever they declared.
            (HarmKind::State, Class::Excused) => storage.role == Some(Role::Parameter),
            (HarmKind::State, Class::Deliberate) => facts.site.phase == Phase::Optimizer,
            (HarmKind::State, _) => !facts.harmless || storage.role == Some(Role::Parameter),
            (HarmKind::Loss, class) => !matches!(class, Class::Excused | Class::Scaled) && !facts.harmless,
            (HarmKind::Result | HarmKind::Sent | HarmKind::Suspected, class) => class >= Class::Data && !facts.harmless,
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
        if kind != HarmKind::Result {
            self.harms.origins.insert(taint.origin);
        }
        self.harms.fresh |= kind != HarmKind::Result || taint.in_model;
        self.summarise(Summary::Harm(Harm { kind, op, site, value: value.clone(), origin: Some(taint.origin) }));
        if !is_old {
            self.keep(Reason::Harm, host);
        }
        // The program may now end in a way that runs no exit function.
        self.writer.flush();
    }

    /// Looks at what an op that gives no floats has made of a non-finite input.
    pub(super) fn look_at_use(&mut self, call: &Call, facts: &SiteFacts, id: EventId, host: &mut dyn Host) {
        let tests = || call.op.outputs.first().is_some_and(|output| output.tensor.layout.dtype == DType::Bool);
        let (Some(input), Some(&handle)) = (call.op.inputs.first(), call.inputs.first()) else { return };
        let (value, taint) = (&input.tensor, self.storages[handle].taint);
        let in_model = taint.is_some_and(|taint| taint.in_model);
        // A model that tests its input for gaps is about to fill them.
        let is_worth_checking = |taint: Taint| match value.layout.numel() {
            1 => taint.class >= Class::Data,
            _ => taint.class == Class::Computed && in_model,
        };
        match facts.duty {
            Duty::ReadsOut if input.stats.is_some_and(|stats| !stats.is_finite()) => {
                self.harm(HarmKind::Result, id, call.op.site, handle, value, host);
            }
            // A few bad rows may be padding, whose choices nobody reads.
            Duty::Chooses
                if in_model
                    && self
                        .non_finite_stats(handle, &value.layout, host)
                        .is_some_and(|stats| stats.nan == value.layout.numel()) =>
            {
                self.harm(HarmKind::Result, id, call.op.site, handle, value, host);
            }
            _ if taint.is_some_and(is_worth_checking) && tests() => {
                self.program_checked(id, handle, value, host);
            }
            _ => {}
        }
    }

    /// Whether a loss is infinite only by its last step, a product in half precision, as when it is scaled by hand.
    pub(super) fn overflowed_by_scaling(&mut self, loss: &Operand, stats: &Stats) -> bool {
        let storage = &self.storages[loss.storage];
        let last_step =
            storage.taint.filter(|taint| Some(taint.origin) == storage.writer && loss.layout.dtype == DType::F16);
        stats.pos_inf + stats.neg_inf > 0
            && last_step.is_some_and(|taint| self.facts(taint.site).duty == Duty::Multiplies)
    }

    /// Labels a tensor that has taken the place of some state, and checks that it is not ruined from the start.
    pub fn new_state(&mut self, operand: Operand, role: Role, label: NameId, host: &mut dyn Host) {
        let handle = operand.storage;
        self.label(handle, role, label);
        let storage = &self.storages[handle];
        if let (Some(writer), Some(taint)) =
            (storage.writer, storage.taint.filter(|taint| taint.class > Class::Excused))
            && self.non_finite_stats(handle, &operand.layout, host).is_some()
        {
            self.harm(HarmKind::State, writer, taint.site, handle, &self.tensor(operand), host);
        }
    }
}
