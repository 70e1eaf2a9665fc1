//! Deciding that a non-finite value has reached something that matters, and saying so once.

use super::taint::{Class, Taint, Taints};
use super::{Flag, Reason};
use crate::format::{Harm, HarmKind, NameId, Phase, Role, Summary};
use crate::record::sites::SiteFacts;
use rustc_hash::FxHashSet;

/// Whether a value with this history does such harm at a site, in a storage with this role.
pub fn counts(kind: HarmKind, taint: &Taint, facts: &SiteFacts, role: Option<Role>) -> bool {
    match (kind, taint.class) {
        // Nobody means to train a parameter into NaN, whatever they declared.
        (HarmKind::State, Class::Excused) => role == Some(Role::Parameter),
        (HarmKind::State, Class::Deliberate) => facts.site.phase == Phase::Optimizer,
        (HarmKind::State, _) => !facts.harmless || role == Some(Role::Parameter),
        (HarmKind::Loss, class) => !matches!(class, Class::Excused | Class::Scaled) && !facts.harmless,
        // Data may have gaps, and be kept or compared with them.
        (HarmKind::Carried | HarmKind::Saved | HarmKind::Decided, Class::Data) => taint.in_model && !facts.harmless,
        (_, class) => class >= Class::Data && !facts.harmless,
    }
}

/// A loss that backward began from, until its update is either applied or skipped.
struct BadLoss {
    harm: Harm,
    taint: Taint,
    /// Its pass has ended with non-finite gradients, so an update that ruins nothing is not this one's.
    must_ruin: bool,
}

/// What makes a harm the same as an earlier one.
#[derive(PartialEq, Eq, Hash)]
struct Cause {
    kind: HarmKind,
    began_at: NameId,
    used_at: Option<NameId>,
    /// A declaration made afterwards may excuse any other state, but not a parameter.
    ruins_parameter: bool,
}

#[derive(Default)]
pub struct Harms {
    /// In this trial.
    causes: FxHashSet<Cause>,
    /// The sites where values began that the program has read, and has not been seen to leave out.
    read: FxHashSet<NameId>,
    bad_loss: Option<BadLoss>,
    has_ruined: bool,
    has_news: bool,
}

impl Harms {
    /// Whether the model of this trial is ruined.
    pub fn has_ruined(&self) -> bool {
        self.has_ruined
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.has_news)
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

    pub fn update_is_applied(&mut self, taints: &mut Taints, flags: &mut Vec<Flag>) {
        if let Some(BadLoss { harm, taint, .. }) = self.bad_loss.take() {
            self.report(harm, None, taint, taints, flags);
        }
    }

    /// The program has left out the values that began at a site.
    pub fn is_handled(&mut self, site: NameId, flags: &mut Vec<Flag>) {
        flags.extend(self.read.remove(&site).then_some(Flag::Found(Summary::Handled { site })));
    }

    /// Returns false for a loss that only repeats an earlier harm.
    pub fn add(
        &mut self,
        harm: Harm,
        role: Option<Role>,
        taint: Taint,
        taints: &mut Taints,
        flags: &mut Vec<Flag>,
    ) -> bool {
        match harm.kind {
            HarmKind::Loss if taints.is_reported(&taint) => return false,
            HarmKind::Loss => _ = self.bad_loss.get_or_insert(BadLoss { harm, taint, must_ruin: false }),
            HarmKind::State => {
                self.update_is_applied(taints, flags);
                self.has_ruined = true;
                self.report(harm, role, taint, taints, flags);
            }
            _ => self.report(harm, role, taint, taints, flags),
        }
        true
    }

    fn report(&mut self, harm: Harm, role: Option<Role>, taint: Taint, taints: &mut Taints, flags: &mut Vec<Flag>) {
        let (kind, is_old) = (harm.kind, taints.is_reported(&taint));
        let used_at = Some(harm.site).filter(|_| !kind.is_certain() && kind != HarmKind::Carried);
        let ruins_parameter = kind == HarmKind::State && role == Some(Role::Parameter);
        let cause = Cause { kind, began_at: taint.site, used_at, ruins_parameter };
        // A bad loss is followed by the parameters that it ruins, which is worth knowing. The reverse is not.
        if (is_old && kind != HarmKind::State) || !self.causes.insert(cause) {
            return;
        }
        if kind.is_certain() {
            taints.report(&taint);
        } else if kind == HarmKind::Result {
            self.read.insert(taint.site);
        }
        self.has_news |= kind.is_certain() || (taint.in_model && !taint.in_graph);
        flags.push(Flag::Found(Summary::Harm(harm)));
        flags.extend((!is_old).then_some(Flag::Keep(Reason::Harm)));
        flags.push(Flag::Harmed);
    }
}
