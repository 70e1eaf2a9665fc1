//! Whether an op's results are as close to the recorded ones as rounding allows.
//!
//! Most are within a tolerance that follows the dtype. But an op may rightly magnify rounding errors: a sum whose terms
//! cancel, Adam dividing one rounding error by another, a comparison of nearly equal values. So an op that is further off
//! runs again with as much noise on its inputs as they show themselves, and is close if that moves it about as far.

use super::{Backend, Noise};
use crate::Node;
use gradtape_kernels::{DType, Stats};
use gradtape_ops::{Dependence, Product};
use gradtape_recorder::format::{Effect, EventId, Output, Tensor};
use gradtape_recorder::semantics::inputs_of;
use rustc_hash::FxHashMap;

const TRIALS: u64 = 4;
/// How much further than the widest trial a result may lie.
const MARGIN: f64 = 8.0;
/// A backend that cannot run such trials gets this many times the tolerance instead, up to the loosest.
const SLACK_WITHOUT_TRIALS: f64 = 10.0;
const LOOSEST: f64 = 5e-2;
/// Rounding errors that an input with other bits is taken to hold at least.
const ROUNDINGS: f64 = 4.0;

/// What can be said of an output with other bits than the recorded ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    Close,
    /// It is further off, but rounding has changed its inputs by a leap, so it may rightly be.
    Unknown,
    Far,
}

/// How coarsely values were rounded.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
struct Grain {
    epsilon: f64,
    /// As a share of the values' size.
    tolerance: f64,
}

impl Grain {
    fn of(tensor: &Tensor, may_use_tf32: bool) -> Grain {
        let (bits, tolerance) = match tensor.layout.dtype {
            DType::F64 | DType::C128 => (52, 1e-9),
            // TF32 has the precision of f16.
            DType::F32 | DType::C64 if !may_use_tf32 => (23, 1e-4),
            DType::F16 | DType::C32 | DType::F32 | DType::C64 => (10, 5e-3),
            dtype if dtype.is_float() => (7, 2e-2),
            _ => return Grain::default(),
        };
        Grain { epsilon: 1.0 / (1u64 << bits) as f64, tolerance }
    }

    fn coarser(self, other: Grain) -> Grain {
        if other > self { other } else { self }
    }
}

/// The gap between 1 and the next value of a tensor's dtype, or 0 if that is no float.
pub(super) fn epsilon_of(tensor: &Tensor) -> f64 {
    Grain::of(tensor, false).epsilon
}

/// The least error in its input can move an 8-bit float to its neighbour, which is up to this share away.
fn widest_step(dtype: DType) -> f64 {
    match dtype {
        DType::F8E4M3Fn | DType::F8E4M3Fnuz => 1.0 / 9.0,
        DType::F8E5M2 | DType::F8E5M2Fnuz => 1.0 / 5.0,
        DType::F8E8M0Fnu => 1.0 / 2.0,
        _ => 0.0,
    }
}

/// Whether it is the order of their terms that decides which of an op's sums overflow.
fn overflows_by_order(node: &Node) -> bool {
    let is_reduction = node.traits().rows == Some(Dependence::Reduced);
    let overflows = |output: &Output| {
        let dtype = output.tensor.layout.dtype;
        // XLA may add up in half precision. Everything else has at least the range of f32.
        let is_narrow = dtype == DType::F16 && is_reduction && node.def().lowered.is_some();
        let huge = dtype.largest().max(DType::F32.largest()).sqrt();
        is_narrow || node.inputs.iter().any(|input| input.stats.is_some_and(|stats| stats.peak() >= huge))
    };
    (is_reduction || node.traits().product.is_some())
        && node.outputs.iter().any(|it| it.is_non_finite() && overflows(it))
}

/// The worst that can be said of an op's outputs. A solver or a transform that fails leaves what its library likes.
fn worst_likeness(node: &Node, replayed: &[Option<Stats>]) -> Likeness {
    let has_non_finite_input = node.inputs.iter().any(|input| input.is_non_finite());
    // One library multiplies the zeros of padding by a NaN, and another leaves them out.
    let convolves_non_finite = node.traits().product == Some(Product::Convolution) && has_non_finite_input;
    if overflows_by_order(node) || convolves_non_finite {
        return Likeness::Unknown;
    } else if !node.traits().fails_by_library {
        return Likeness::Far;
    }
    let has_status = node.def().parameters.iter().any(|name| name == "check_errors");
    let has_failed = |all: &[Option<Stats>]| {
        let status = all.last().copied().flatten().filter(|_| has_status);
        status.is_some_and(|status| status.peak() > 0.0) || all.iter().flatten().any(|stats| !stats.is_finite())
    };
    if has_failed(replayed) && has_failed(&node.outputs.iter().map(|output| output.stats).collect::<Vec<_>>()) {
        Likeness::Close
    } else if has_non_finite_input {
        Likeness::Unknown
    } else {
        Likeness::Far
    }
}

/// How a storage's values differ from the recording's.
#[derive(Clone, Copy, Default)]
struct Doubt {
    /// The coarsest of all that it was computed from with other bits.
    grain: Grain,
    /// The likely error of an element.
    error: f64,
    /// An index, a flag, or which values are finite came out otherwise, so there is no telling what follows.
    has_jumped: bool,
    /// It has non-finite values, and the recording's has none.
    is_stray: bool,
}

impl Doubt {
    fn with(self, other: Doubt) -> Doubt {
        Doubt {
            grain: self.grain.coarser(other.grain),
            error: self.error.max(other.error),
            has_jumped: self.has_jumped || other.has_jumped,
            is_stray: self.is_stray || other.is_stray,
        }
    }
}

/// How far two sets of statistics lie apart.
#[derive(Clone, Copy, Default)]
struct Gap {
    extremes: f64,
    averages: f64,
    counts: f64,
}

impl Gap {
    /// Once an op is given non-finite values, the order of its terms decides between NaN and Inf.
    fn between(a: &Stats, b: &Stats, tells_kinds: bool) -> Gap {
        let kinds = [a.nan.abs_diff(b.nan), a.pos_inf.abs_diff(b.pos_inf), a.neg_inf.abs_diff(b.neg_inf)];
        Gap {
            extremes: (a.min - b.min).abs().max((a.max - b.max).abs()),
            averages: (a.mean - b.mean).abs().max((a.rms - b.rms).abs()),
            counts: if tells_kinds { kinds.iter().sum() } else { a.non_finite().abs_diff(b.non_finite()) } as f64,
        }
    }

    fn widest(self, other: Gap) -> Gap {
        Gap {
            extremes: self.extremes.max(other.extremes),
            averages: self.averages.max(other.averages),
            counts: self.counts.max(other.counts),
        }
    }
}

/// One output with other bits than the recorded ones.
struct Comparison {
    recorded: Stats,
    replayed: Stats,
    dtype: DType,
    /// Of its own dtype and of its inputs.
    doubt: Doubt,
    tells_kinds: bool,
}

impl Comparison {
    fn gap_to(&self, other: &Stats) -> Gap {
        Gap::between(&self.replayed, other, self.tells_kinds)
    }

    /// `spread` is how far noise on the inputs moves it.
    fn is_within(&self, slack: f64, spread: Gap) -> bool {
        let (gap, tolerance) = (self.gap_to(&self.recorded), (self.doubt.grain.tolerance * slack).min(LOOSEST));
        let floor = if self.dtype.is_float() { self.dtype.smallest_normal() * tolerance.max(1e-2) } else { 0.0 };
        let (peak, rms) = (self.recorded.peak().max(self.replayed.peak()), self.recorded.rms.max(self.replayed.rms));
        // An element that overflows in only one of the two is missing from the other's figures.
        let has_other_elements = gap.counts > 0.0;
        let figures_agree = gap.extremes
            <= tolerance.max(widest_step(self.dtype)) * peak + floor + MARGIN * spread.extremes
            && gap.averages <= tolerance * rms + floor + MARGIN * spread.averages;
        gap.counts <= MARGIN * spread.counts && (has_other_elements || figures_agree)
    }

    fn doubt_after(&self, elements: u64) -> Doubt {
        let gap = self.gap_to(&self.recorded);
        // Independent errors mostly cancel in an average.
        let seen = gap.extremes.max(gap.averages * (elements as f64).sqrt());
        // As many non-finite values as were recorded may still be in other places.
        let may_have_moved = self.doubt.has_jumped && !self.recorded.is_finite();
        Doubt {
            grain: self.doubt.grain,
            error: seen.max(ROUNDINGS * self.doubt.grain.epsilon * self.replayed.rms),
            has_jumped: gap.counts > 0.0 || !self.dtype.is_float() || may_have_moved,
            is_stray: self.recorded.is_finite() && !self.replayed.is_finite(),
        }
    }
}

/// How far a replay has drifted from its recording, storage by storage.
#[derive(Default)]
pub(super) struct Drift(FxHashMap<EventId, Doubt>);

impl Drift {
    fn doubt(&self, tensor: &Tensor) -> Doubt {
        self.0.get(&tensor.storage).copied().unwrap_or_default()
    }

    pub fn feeds_stray_values_to(&self, node: &Node) -> bool {
        node.inputs.iter().any(|input| input.access.reads() && self.doubt(&input.tensor).is_stray)
    }

    /// Compiled code rounds otherwise than its ops do, whose results the replay goes on with.
    pub fn opens(&mut self, call: &Node) {
        let grains = call.ops_inside().flat_map(|node| {
            let may_use_tf32 = |tensor: &Tensor| node.traits().product.is_some() && tensor.device.is_some();
            Vec::from_iter(node.tensors().map(|tensor| Grain::of(tensor, may_use_tf32(tensor))))
        });
        let own = Doubt { grain: grains.fold(Grain::default(), Grain::coarser), ..Doubt::default() };
        let Doubt { grain, has_jumped, .. } =
            call.inputs.iter().fold(own, |it, input| it.with(self.doubt(&input.tensor)));
        for (tensor, stats) in call.outputs.iter().filter_map(|output| Some((&output.tensor, output.stats?))) {
            let (error, has_jumped) =
                (ROUNDINGS * grain.epsilon * stats.rms, has_jumped || !tensor.layout.dtype.is_float());
            self.0.insert(tensor.storage, Doubt { grain, error, has_jumped, is_stray: false });
        }
    }

    fn compare(&self, node: &Node, output: &Output, replayed: Stats) -> Option<Comparison> {
        let recorded = output.stats.filter(|recorded| recorded.digest != replayed.digest)?;
        let may_use_tf32 = node.traits().product.is_some() && output.tensor.device.is_some();
        let own = Doubt { grain: Grain::of(&output.tensor, may_use_tf32), ..Doubt::default() };
        let inputs = || inputs_of(node, output).map(|(_, input)| input);
        let doubt = inputs().fold(own, |doubt, input| doubt.with(self.doubt(&input.tensor)));
        // An index that is computed from floats, as by argmax, is as doubtful as they are.
        let is_discrete = !output.tensor.layout.dtype.is_float();
        let sources = inputs().filter(|_| is_discrete).map(|input| Grain::of(&input.tensor, false));
        let doubt = Doubt { grain: sources.fold(doubt.grain, Grain::coarser), ..doubt };
        let tells_kinds = inputs().all(|input| input.stats.is_none_or(|stats| stats.is_finite()));
        Some(Comparison { recorded, replayed, dtype: output.tensor.layout.dtype, doubt, tells_kinds })
    }

    /// For each output of an op that has just run. Without a backend none is close.
    pub fn judge(
        &mut self,
        node: &Node,
        replayed: &[Option<Stats>],
        backend: Option<&mut dyn Backend>,
    ) -> Vec<Likeness> {
        let compare = |(index, output)| self.compare(node, output, replayed.get(index).copied().flatten()?);
        let all: Vec<Option<Comparison>> = node.outputs.iter().enumerate().map(compare).collect();
        let likeness = match backend.map(|backend| (backend, worst_likeness(node, replayed))) {
            None => vec![Likeness::Far; all.len()],
            Some((_, Likeness::Close)) => vec![Likeness::Close; all.len()],
            Some((backend, worst)) => {
                let each = self.closeness(node, &all, backend).into_iter().zip(&all);
                each.map(|(likeness, differs)| if differs.is_some() { likeness.min(worst) } else { likeness }).collect()
            }
        };
        for (output, comparison) in node.outputs.iter().zip(&all) {
            if let Some(comparison) = comparison {
                let doubt = self.0.entry(output.tensor.storage).or_default();
                *doubt = doubt.with(comparison.doubt_after(output.tensor.layout.numel()));
            } else if output.effect == Effect::New {
                self.0.remove(&output.tensor.storage);
            }
        }
        likeness
    }

    fn closeness(&self, node: &Node, all: &[Option<Comparison>], backend: &mut dyn Backend) -> Vec<Likeness> {
        let noise_on = |tensor| Noise { absolute: self.doubt(tensor).error, relative: 2.0 * epsilon_of(tensor) };
        let (mut spreads, mut slack) = (vec![Gap::default(); all.len()], 1.0);
        let verdicts = |spreads: &[Gap], slack| -> Vec<Option<Likeness>> {
            let likeness = |it: &Comparison, spread| match (it.is_within(slack, spread), it.doubt.has_jumped) {
                (true, _) => Likeness::Close,
                (false, true) => Likeness::Unknown,
                (false, false) => Likeness::Far,
            };
            all.iter().zip(spreads).map(|(it, &spread)| Some(likeness(it.as_ref()?, spread))).collect()
        };
        for trial in 0..TRIALS {
            if verdicts(&spreads, slack).into_iter().flatten().all(|verdict| verdict == Likeness::Close) {
                break;
            }
            let noise: Vec<Noise> = node.inputs.iter().map(|input| noise_on(&input.tensor)).collect();
            let Some(moved) = backend.probe(node, &noise, trial) else {
                slack = SLACK_WITHOUT_TRIALS;
                break;
            };
            for ((spread, comparison), moved) in spreads.iter_mut().zip(all).zip(moved) {
                if let (Some(comparison), Some(moved)) = (comparison, moved) {
                    *spread = spread.widest(comparison.gap_to(&moved));
                }
            }
        }
        verdicts(&spreads, slack).into_iter().map(|verdict| verdict.unwrap_or(Likeness::Far)).collect()
    }
}
