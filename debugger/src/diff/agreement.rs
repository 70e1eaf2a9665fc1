//! Whether two results count as the same.

use crate::Node;
use gradtape_kernels::{DType, Stats};
use gradtape_recorder::format::{Output, Phase};

/// How far the statistics of two results may lie apart, as a share of their largest magnitude.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tolerance {
    /// What rounding explains in the narrowest dtype that either run has computed in so far.
    Auto,
    Share(f64),
}

/// A sum whose terms cancel is all rounding error. It may differ by this part of what its inputs may.
const CANCELLED: f64 = 0.01;

pub(super) struct Judge {
    /// `None` asks for the same bits.
    share: Option<f64>,
    follows_dtypes: bool,
}

/// What a gradient scaler has multiplied an op's results by.
fn loss_scale(node: &Node) -> f64 {
    let pass = node.rank.steps.pass_of(node.id).filter(|_| node.phase() == Phase::Backward);
    pass.and_then(|numbered| numbered.pass.loss_scale).filter(|&scale| scale > 0.0).unwrap_or(1.0)
}

impl Judge {
    pub const EXACT: Judge = Judge { share: None, follows_dtypes: false };

    pub fn new(tolerance: Option<Tolerance>) -> Judge {
        let share = tolerance.map(|tolerance| if let Tolerance::Share(share) = tolerance { share } else { 1e-8 });
        Judge { share, follows_dtypes: tolerance == Some(Tolerance::Auto) }
    }

    pub fn is_exact(&self) -> bool {
        self.share.is_none()
    }

    /// A narrow dtype's error lives on in the wide results that follow it.
    pub fn notice_dtypes(&mut self, nodes: &[Node]) {
        for output in nodes.iter().flat_map(|node| &node.outputs).filter(|_| self.follows_dtypes) {
            let needed: f64 = match output.tensor.layout.dtype {
                DType::F64 | DType::C128 => continue,
                DType::F32 | DType::C64 => 1e-3,
                narrow if narrow.is_float() => 5e-2,
                _ => continue,
            };
            self.share = self.share.map(|share| needed.max(share));
        }
    }

    pub fn same_number(&self, a: f64, b: f64) -> bool {
        let is_close = |share: f64| (a - b).is_finite() && (a - b).abs() <= share * a.abs().max(b.abs());
        a.to_bits() == b.to_bits() || self.share.is_some_and(is_close)
    }

    /// Results without statistics cannot be told apart.
    pub fn same_result(&self, nodes: [&Node; 2], [a, b]: [&Output; 2]) -> bool {
        let (Some(left), Some(right)) = (a.stats, b.stats) else { return true };
        let (a, b) = (&a.tensor.layout, &b.tensor.layout);
        if a.numel() == b.numel() && a.dtype == b.dtype && left.digest == right.digest {
            return true;
        }
        let non_finite = |stats: &Stats| (stats.nan, stats.pos_inf, stats.neg_inf);
        let Some(share) = self.share.filter(|_| a.numel() == b.numel() && non_finite(&left) == non_finite(&right))
        else {
            return false;
        };
        // A mask made of the dtype's lowest number swamps every figure, and differs with the dtype.
        if a.dtype != b.dtype && left.min <= -a.dtype.largest() / 2.0 && right.min <= -b.dtype.largest() / 2.0 {
            return true;
        }
        let scales = nodes.map(loss_scale);
        let figures = |stats: Stats, scale: f64| [stats.min, stats.max, stats.mean, stats.rms].map(|it| it / scale);
        let pairs = figures(left, scales[0]).into_iter().zip(figures(right, scales[1]));
        let gap = pairs.map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
        let largest_input = || {
            let peaks =
                (0..nodes[0].inputs.len()).filter(|&input| nodes[0].inputs[input].tensor.layout.dtype.is_float());
            peaks.filter_map(|input| nodes[0].input_stats(input)).map(|stats| stats.peak()).fold(0.0, f64::max)
        };
        gap <= share * (left.peak() / scales[0]).max(right.peak() / scales[1])
            || (!nodes[0].def().pointwise && gap <= share * CANCELLED * largest_input() / scales[0])
    }

    /// The first output that differs, or 0 if only one of the ops raised.
    pub fn differing_output(&self, [a, b]: &[Node; 2]) -> Option<usize> {
        if a.error.is_some() != b.error.is_some() {
            return Some(0);
        }
        a.outputs.iter().zip(&b.outputs).position(|(left, right)| !self.same_result([a, b], [left, right]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_infinity_is_close_only_to_itself() {
        let (judge, inf) = (Judge::new(Some(Tolerance::Share(0.01))), f64::INFINITY);
        let pairs = [(-inf, -inf), (1.0, 1.001), (-inf, -1e9), (inf, -inf)];
        assert_eq!(pairs.map(|(a, b)| judge.same_number(a, b)), [true, true, false, false]);
    }
}
