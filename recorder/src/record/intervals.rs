use smallvec::SmallVec;
use std::ops::Range;

/// A set of byte offsets, as sorted ranges that do not touch.
#[derive(Clone, Debug, Default)]
pub struct Intervals(SmallVec<[Range<u64>; 1]>);

impl Intervals {
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        let first = self.0.partition_point(|held| held.end < range.start);
        let end = self.0.partition_point(|held| held.start <= range.end);
        for merged in self.0.drain(first..end) {
            range = range.start.min(merged.start)..range.end.max(merged.end);
        }
        self.0.insert(first, range);
    }

    /// The lowest stretch of `range` that the set lacks.
    pub fn first_gap(&self, range: Range<u64>) -> Option<Range<u64>> {
        let mut later = self.0[self.0.partition_point(|held| held.end <= range.start)..].iter().peekable();
        let start = later.next_if(|held| held.start <= range.start).map_or(range.start, |held| held.end);
        let end = later.next().map_or(range.end, |held| held.start.min(range.end));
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
