//! How an op's results grew in the steps before it overflowed.

use crate::Node;
use serde::Serialize;

const RECENT_STEPS: u64 = 6;
/// Growth by this much is divergence however large the last leap. Less is, if it was more than that leap.
const EXPLOSIVE_GROWTH: f64 = 1000.0;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct TrendPoint {
    pub step: u64,
    pub peak: f64,
}

/// Oldest first: every recent step, and ever fewer of the earlier ones.
pub fn trend(node: &Node, output: usize) -> Vec<TrendPoint> {
    let step = node.step();
    let sparse = std::iter::successors(Some(RECENT_STEPS * 2), |back| back.checked_mul(4));
    let earlier = (1..=RECENT_STEPS).chain(sparse).map_while(|back| step.checked_sub(back));
    let mut steps: Vec<_> = earlier.chain((step > 0).then_some(0)).collect();
    steps.dedup();
    let peak_in = |step| {
        let same = Node::all_in(node.rank, node.rank.steps.events_in(step)?).filter(|other| other.site == node.site);
        let peak =
            same.filter_map(|other| other.outputs.get(output)?.stats).map(|stats| stats.peak()).reduce(f64::max)?;
        Some(TrendPoint { step, peak })
    };
    steps.into_iter().rev().filter_map(peak_in).collect()
}

/// The point from which the values grew, if they did so over several steps and not in one jump.
pub fn growing_since(trend: &[TrendPoint], limit: f64) -> Option<TrendPoint> {
    let (last, earlier) = trend.split_last()?;
    let low = earlier.iter().copied().filter(|point| point.peak > 0.0).min_by(|a, b| a.peak.total_cmp(&b.peak))?;
    let (growth, leap) = (last.peak / low.peak, limit / last.peak);
    let is_gradual = growth >= 2.0 && leap.ln() <= growth.ln();
    // One low point makes no rise. Nor does an early one that has long since levelled off.
    let exceeds = |points: &[TrendPoint]| points.iter().all(|point| last.peak >= 2.0 * point.peak);
    let recent = &earlier[earlier.len().saturating_sub(RECENT_STEPS as usize - 1)..];
    let is_rising = recent.iter().any(|point| last.peak >= 2.0 * point.peak)
        && recent.iter().all(|point| last.peak >= point.peak / 2.0);
    let has_risen = exceeds(&earlier[..earlier.len().div_ceil(3)]);
    let has_grown = has_risen && (is_gradual || (growth >= EXPLOSIVE_GROWTH && is_rising));
    has_grown.then_some(low)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_peaks_that_rise_have_grown() {
        let has_grown = |peaks: &[f64]| {
            let trend = Vec::from_iter((0..).zip(peaks).map(|(step, &peak)| TrendPoint { step, peak }));
            growing_since(&trend, 65504.0).is_some()
        };
        assert!(has_grown(&[1.0, 10.0, 100.0, 1e3, 1e4]) && has_grown(&[9e3, 1e4, 2e4, 3e4, 5e4]));
        assert!(!has_grown(&[4e4, 3e4, 9e3, 5e4, 3e4, 4e4]));
        assert!(!has_grown(&[0.001, 5.0, 5.0, 5.0, 5.0, 5.0, 5.0, 5.0, 5.0]));
    }
}
