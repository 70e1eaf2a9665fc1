//! Deciding, as it happens, that a non-finite value has reached something that matters.

use super::keyframes::Reason;
use super::sites::SiteFacts;
use super::taint::{Class, Taint};
use super::{Call, Handle, Host, Ledger, Operand};
use crate::format::{EventId, Harm, HarmKind, NameId, Phase, Role, Summary, Tensor};
use crate::semantics::holds_garbage;
use gradtape_kernels::{DType, Stats};
use gradtape_ops::{Decision, Special};
use rustc_hash::FxHashSet;

/// A loss that backward began from, until its update is either applied or skipped.
struct BadLoss {
    harm: Harm,
    taint: Taint,
    /// Its pass has ended with non-finite gradients, so an update that ruins nothing is not this one's.
    must_ruin: bool,
}

#[derive(Default)]
pub(super) struct Harms {
    /// Kind of harm, the site where it began, and for a use the site of that. A new optimizer clears this, so that
    /// each trial can fail anew.
    causes: FxHashSet<(HarmKind, NameId, Option<NameId>)>,
    /// Origins of harm to the training itself. All that they go on to poison is old news.
    origins: FxHashSet<EventId>,
    /// The sites where values began that the program has read, and has not been seen to leave out.
    read: FxHashSet<NameId>,
    bad_loss: Option<BadLoss>,
    /// The model of this trial is ruined.
    pub has_ruined: bool,
    /// Set by each harm that is worth stopping a run for, for the front end to take.
    pub fresh: bool,
}

impl Harms {
    pub fn is_reported(&self, taint: &Taint) -> bool {
        self.origins.contains(&taint.origin)
    }

    pub fn new_trial(&mut self) {
        self.causes.clear();
        self.has_ruined = false;
    }

    pub fn awaits_update(&self) -> bool {
        self.bad_loss.as_ref().is_some_and(|loss| !loss.must_ruin)
    }

    pub fn update_is_skipped(&mut self) {
        self.bad_loss = None;
    }

    pub fn bad_gradients_are_left(&mut self) {
        self.bad_loss.iter_mut().for_each(|loss| loss.must_ruin = true);
    }
}

impl Ledger {
    /// Reports a non-finite `value`, unless its history makes it routine in this place. Returns whether it counts.
    pub(super) fn harm(
        &mut self,
        kind: HarmKind,
        op: EventId,
        site: NameId,
        handle: Handle,
        value: &Tensor,
        host: &mut dyn Host,
    ) -> bool {
        let facts = *self.facts(site);
        let storage = &mut self.storages[handle];
        let mut taint = storage.taint.unwrap_or(Taint::new(Class::Data, op, site));
        let is_harm = match (kind, taint.class) {
            // Nobody means to train a parameter into NaN, whatever they declared.
            (HarmKind::State, Class::Excused) => storage.role == Some(Role::Parameter),
            (HarmKind::State, Class::Deliberate) => facts.site.phase == Phase::Optimizer,
            (HarmKind::State, _) => !facts.harmless || storage.role == Some(Role::Parameter),
            (HarmKind::Loss, class) => !matches!(class, Class::Excused | Class::Scaled) && !facts.harmless,
            // Data may have gaps, and be kept or compared with them.
            (HarmKind::Carried | HarmKind::Saved | HarmKind::Decided, Class::Data) => taint.in_model && !facts.harmless,
            (_, class) => class >= Class::Data && !facts.harmless,
        };
        let harm = Harm { kind, op, site, value: value.clone(), origin: Some(taint.origin) };
        match kind {
            _ if !is_harm => {}
            HarmKind::Loss if self.harms.is_reported(&taint) => return false,
            HarmKind::Loss => _ = self.harms.bad_loss.get_or_insert(BadLoss { harm, taint, must_ruin: false }),
            HarmKind::State => {
                taint.class = Class::Computed;
                storage.taint = Some(taint);
                self.update_is_applied(host);
                self.harms.has_ruined = true;
                self.report(harm, taint, host);
            }
            _ => self.report(harm, taint, host),
        }
        is_harm
    }

    pub(super) fn update_is_applied(&mut self, host: &mut dyn Host) {
        if let Some(BadLoss { harm, taint, .. }) = self.harms.bad_loss.take() {
            self.report(harm, taint, host);
        }
    }

    fn report(&mut self, harm: Harm, taint: Taint, host: &mut dyn Host) {
        let (kind, is_old) = (harm.kind, self.harms.is_reported(&taint));
        let used_at = Some(harm.site).filter(|_| !kind.is_certain() && kind != HarmKind::Carried);
        // A bad loss is followed by the parameters that it ruins, which is worth knowing. The reverse is not.
        if (is_old && kind != HarmKind::State) || !self.harms.causes.insert((kind, taint.site, used_at)) {
            return;
        }
        if kind.is_certain() {
            self.harms.origins.insert(taint.origin);
        } else if kind == HarmKind::Result {
            self.harms.read.insert(taint.site);
        }
        self.harms.fresh |= kind.is_certain() || (taint.in_model && !taint.in_graph);
        self.summarise(Summary::Harm(harm));
        if !is_old {
            self.keep(Reason::Harm, host);
        }
        // The program may now end in a way that runs no exit function.
        self.writer.flush();
    }

    /// Looks at what an op has made of a non-finite input, where its outputs do not show that.
    pub(super) fn look_at_use(&mut self, call: &Call, facts: &SiteFacts, id: EventId, host: &mut dyn Host) {
        let dtypes = || call.op.outputs.iter().map(|output| output.tensor.layout.dtype);
        let is_discrete = |dtype: DType| !dtype.is_float();
        if !facts.flow.is(Special::Item) && !facts.flow.drops_nan && !dtypes().any(is_discrete) {
            return;
        }
        for (input, &handle) in call.op.inputs.iter().zip(&call.inputs).filter(|(input, _)| input.access.reads()) {
            let Some(taint) = self.storages[handle].taint.filter(|taint| taint.class >= Class::Data) else { continue };
            if facts.flow.drops_nan {
                if self.harms.read.remove(&taint.site) {
                    self.summarise(Summary::Handled { site: taint.site });
                }
                continue;
            }
            let value = &input.tensor;
            let is_lone = value.layout.numel() == 1;
            if self.harms.is_reported(&taint) || !(is_lone || taint.in_model || taint.class == Class::Computed) {
                continue;
            }
            let Some(stats) = self.non_finite_stats(handle, &value.layout, host) else { continue };
            let is_test =
                facts.flow.decides == Some(Decision::Equality) && call.inputs.iter().all(|&other| other == handle);
            // Inside a model, a comparison guards a branch, and the values beside a choice carry the NaN on.
            let is_final = facts.site.module.is_none() || dtypes().all(|it| is_discrete(it) && it != DType::Bool);
            if facts.flow.is(Special::Item) {
                self.harm(HarmKind::Result, id, call.op.site, handle, value, host);
            } else if facts.flow.decides.is_some() && !is_test && is_final && holds_garbage(&stats) {
                self.harm(HarmKind::Decided, id, call.op.site, handle, value, host);
            }
            if facts.flow.is(Special::Item) || dtypes().all(|dtype| dtype == DType::Bool) {
                self.program_looked(id, taint, value);
            }
        }
    }

    /// Whether a loss is infinite only by its last step, a product in half precision, as when it is scaled by hand.
    pub(super) fn overflowed_by_scaling(&mut self, loss: &Operand, stats: &Stats) -> bool {
        let storage = &self.storages[loss.storage];
        let last_step =
            storage.taint.filter(|taint| Some(taint.origin) == storage.writer && loss.layout.dtype == DType::F16);
        stats.pos_inf + stats.neg_inf > 0
            && last_step
                .map(|taint| self.facts(taint.site))
                .is_some_and(|it| it.flow.is(Special::Multiply) && !it.site.scaler)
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
