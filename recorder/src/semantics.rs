//! How non-finite values travel through ops. The recorder follows them forwards, and diagnosis backwards.

use crate::format::{Arg, Input, Names, Op, OpDef, Output, Phase, Site};
use gradtape_kernels::{Layout, Stats};
use gradtape_ops::{Signs, Special, Traits};

/// Kept apart, since an overflow can pass through an op that also adds a mask of the other sign.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Nan,
    PosInf,
    NegInf,
}

impl Kind {
    pub const ALL: [Kind; 3] = [Kind::Nan, Kind::PosInf, Kind::NegInf];

    pub fn of(value: f64) -> Option<Kind> {
        match value {
            f64::INFINITY => Some(Kind::PosInf),
            f64::NEG_INFINITY => Some(Kind::NegInf),
            _ => value.is_nan().then_some(Kind::Nan),
        }
    }

    pub fn count(self, stats: Option<&Stats>) -> u64 {
        stats.map_or(0, |stats| match self {
            Kind::Nan => stats.nan,
            Kind::PosInf => stats.pos_inf,
            Kind::NegInf => stats.neg_inf,
        })
    }

    /// The kinds that are present, NaN first.
    pub fn among(stats: Option<&Stats>) -> impl Iterator<Item = Kind> {
        Kind::ALL.into_iter().filter(move |kind| kind.count(stats) > 0)
    }

    pub fn is_inf(self) -> bool {
        self != Kind::Nan
    }

    pub fn name(self) -> &'static str {
        match self {
            Kind::Nan => "NaN",
            Kind::PosInf => "Inf",
            Kind::NegInf => "-Inf",
        }
    }
}

/// An op's row, with what its definition adds. An unknown op may pass on anything.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    traits: &'static Traits,
    pointwise: bool,
}

impl Default for Flow {
    fn default() -> Flow {
        Flow { traits: &Traits::CUSTOM, pointwise: false }
    }
}

impl std::ops::Deref for Flow {
    type Target = Traits;

    fn deref(&self) -> &Traits {
        self.traits
    }
}

impl Flow {
    pub fn of(def: &OpDef, traits: &'static Traits) -> Flow {
        Flow { traits, pointwise: def.pointwise }
    }

    /// Whether `from` in an input (`None` for a scalar argument) can come out as `to` without anything going wrong.
    fn carries(&self, op: &Op, input: Option<usize>, from: Kind, to: Kind) -> bool {
        if !(from.is_inf() && to.is_inf()) {
            return from == to && !self.drops_nan;
        }
        let is_negative = |arg: &Arg| matches!(*arg, Arg::Float(..0.0) | Arg::Int(..0));
        from == to
            || match self.signs {
                Signs::MayFlip => true,
                Signs::Kept => false,
                Signs::KeptForFirstInput => input != Some(0),
                Signs::KeptUnlessScaled => op.args.iter().any(is_negative),
            }
    }

    /// The inputs, and the kinds in them, that can account for `kind` in an output.
    pub fn carriers<'a>(
        &'a self,
        op: &'a Op,
        output: &'a Output,
        kind: Kind,
    ) -> impl Iterator<Item = (usize, Kind)> + 'a {
        inputs_of(op, output).flat_map(move |(index, input)| {
            let kinds = Kind::among(input.stats.as_ref());
            kinds.filter(move |&from| self.carries(op, Some(index), from, kind)).map(move |from| (index, from))
        })
    }

    /// Whether an output holds more of `kind` than its inputs can account for.
    pub fn begins(&self, op: &Op, output: &Output, kind: Kind) -> bool {
        let found = kind.count(output.stats.as_ref());
        let spread = |(index, from): (usize, Kind)| {
            let input = &op.inputs[index];
            let broadcast = output.tensor.layout.numel().div_ceil(input.tensor.layout.numel().max(1));
            if self.pointwise { from.count(input.stats.as_ref()).saturating_mul(broadcast) } else { u64::MAX }
        };
        found > self.carriers(op, output, kind).map(spread).fold(0, u64::saturating_add)
    }

    /// Whether one of the op's scalar arguments is itself such a value.
    pub fn is_given(&self, op: &Op, kind: Kind) -> bool {
        op.args.iter().any(|arg| match *arg {
            Arg::Float(value) => Kind::of(value).is_some_and(|from| self.carries(op, None, from, kind)),
            _ => false,
        })
    }
}

/// Whether a site, whose op has these traits, may be autograd adding up two gradients of one tensor.
pub fn joins_gradients(names: &Names, site: &Site, traits: &Traits) -> bool {
    traits.is(Special::Accumulate)
        && site.phase == Phase::Backward
        && names.stack(site.stack).is_none_or(<[_]>::is_empty)
}

/// Whether a tensor holds what no program has a use for. -Inf is how a probability of 0 is written.
pub(crate) fn holds_garbage(stats: &Stats) -> bool {
    stats.nan > 0 || stats.pos_inf > 0
}

/// Whether two views of one storage have the same statistics, the digest aside.
pub fn same_elements(a: &Layout, b: &Layout) -> bool {
    a == b || (a.dtype == b.dtype && a.span() == b.span() && a.is_dense() && b.is_dense())
}

/// The inputs whose values an output can depend on.
pub fn inputs_of<'a>(op: &'a Op, output: &'a Output) -> impl Iterator<Item = (usize, &'a Input)> {
    let at_index = |input: &Input| {
        input.list_index.is_none() || output.list_index.is_none() || input.list_index == output.list_index
    };
    op.inputs.iter().enumerate().filter(move |(_, input)| input.access.reads() && at_index(input))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::{Access, Effect, Tensor};
    use gradtape_kernels::DType;

    fn tensor(size: u64) -> Tensor {
        Tensor::unplaced(Layout::contiguous(DType::F32, &[size]))
    }

    fn counts([nan, pos_inf, neg_inf]: [u64; 3]) -> Option<Stats> {
        Some(Stats { nan, pos_inf, neg_inf, ..Stats::default() })
    }

    fn beginning(name: &str, args: &[Arg], inputs: &[(u64, [u64; 3])], output: [u64; 3]) -> Vec<Kind> {
        let input = |&(size, kinds)| Input {
            tensor: tensor(size),
            access: Access::Read,
            list_index: None,
            stats: counts(kinds),
            sample: None,
        };
        let op = Op { args: args.to_vec(), inputs: inputs.iter().map(input).collect(), ..Op::default() };
        let output = Output {
            tensor: tensor(8),
            effect: Effect::New,
            list_index: None,
            stats: counts(output),
            deliberate: false,
            bad: vec![],
        };
        let flow = Flow::of(
            &OpDef { name: name.into(), pointwise: true, ..OpDef::default() },
            gradtape_ops::aten::traits(name),
        );
        Kind::ALL.into_iter().filter(|&kind| flow.begins(&op, &output, kind)).collect()
    }

    #[test]
    fn an_overflow_beside_a_mask_begins_at_the_add() {
        let inputs = [(8, [0, 0, 0]), (4, [0, 0, 1])];
        assert_eq!(beginning("aten.add.Tensor", &[], &inputs, [0, 0, 2]), []);
        assert_eq!(beginning("aten.add.Tensor", &[], &inputs, [0, 1, 2]), [Kind::PosInf]);
        assert_eq!(beginning("aten.add.Tensor", &[], &inputs, [0, 0, 3]), [Kind::NegInf]);
    }

    #[test]
    fn a_negative_alpha_flips_the_sign() {
        let inputs = [(8, [0, 0, 0]), (8, [0, 1, 0])];
        assert_eq!(beginning("aten._foreach_add_.List", &[Arg::Float(-0.1)], &inputs, [0, 0, 1]), []);
    }

    #[test]
    fn an_infinity_does_not_account_for_a_nan() {
        assert_eq!(beginning("aten.mul.Tensor", &[], &[(8, [0, 1, 0])], [1, 0, 0]), [Kind::Nan]);
    }
}
