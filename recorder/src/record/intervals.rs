use std::collections::BTreeMap;
use std::ops::Range;

/// A set of byte offsets, as ranges that do not touch. Most have one range, which takes no allocation.
#[derive(Clone, Debug, Default)]
pub struct Intervals {
    /// Empty if there are several.
    only: Range<u64>,
    /// Their ends by their starts.
    several: BTreeMap<u64, u64>,
}

impl Intervals {
    pub fn clear(&mut self) {
        *self = Intervals::default();
    }

    pub fn is_empty(&self) -> bool {
        self.only.is_empty() && self.several.is_empty()
    }

    pub fn insert(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let only = std::mem::take(&mut self.only);
        if !only.is_empty() && only.start <= range.end && range.start <= only.end {
            range = range.start.min(only.start)..range.end.max(only.end);
        } else if !only.is_empty() {
            self.several.insert(only.start, only.end);
        }
        while let Some((&start, &end)) =
            self.several.range(..=range.end).next_back().filter(|(_, end)| **end >= range.start)
        {
            self.several.remove(&start);
            range = range.start.min(start)..range.end.max(end);
        }
        match self.several.is_empty() {
            true => self.only = range,
            false => _ = self.several.insert(range.start, range.end),
        }
    }

    /// The lowest part of `range` that the set lacks.
    pub fn first_gap(&self, range: Range<u64>) -> Option<Range<u64>> {
        let only = Some(&self.only).filter(|only| !only.is_empty());
        let before = self.several.range(..=range.start).next_back().map(|(_, &end)| end);
        let start = before.or(only.filter(|it| it.start <= range.start).map(|it| it.end)).unwrap_or(0).max(range.start);
        let after = self.several.range(start..).next().map(|(&start, _)| start);
        let end = after.or(only.map(|it| it.start).filter(|&it| it >= start)).unwrap_or(u64::MAX).min(range.end);
        (start < end).then_some(start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn agrees_with_a_bitmap(ranges in prop::collection::vec((0..40u64, 0..8u64), 0..10), start in 0..40u64, size in 0..20u64) {
            let (mut set, mut bitmap) = (Intervals::default(), [false; 64]);
            for (start, size) in ranges {
                set.insert(start..start + size);
                bitmap[start as usize..(start + size) as usize].fill(true);
            }
            let lacks = |offset: &u64| !bitmap[*offset as usize];
            let expected: Vec<_> = (start..start + size).skip_while(|offset| !lacks(offset)).take_while(lacks).collect();
            prop_assert_eq!(set.first_gap(start..start + size).into_iter().flatten().collect::<Vec<_>>(), expected);
        }
    }
}
