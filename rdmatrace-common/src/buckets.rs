//! The log-linear buckets of the latency and size histograms.

use core::ops::RangeInclusive;

/// A division of values into buckets. The last bucket has no upper end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scale {
    /// Low bits of a value that are dropped first.
    unit_bits: u32,
    /// Each power of two is cut into `1 << grouping_bits` buckets.
    grouping_bits: u32,
    /// The number of buckets.
    pub len: usize,
}

/// Nanoseconds: four buckets per power of two, from 128 ns to 17 s.
pub const LATENCY: Scale = Scale { unit_bits: 7, grouping_bits: 2, len: 104 };

/// Bytes: one bucket for empty messages, then one per power of two.
pub const SIZE: Scale = Scale { unit_bits: 0, grouping_bits: 0, len: 33 };

impl Scale {
    /// The bucket that holds `value`.
    #[inline(always)]
    pub fn index(self, value: u64) -> usize {
        let units = value >> self.unit_bits;
        if self.grouping_bits == 0 {
            return (units.min(u32::MAX.into()) << 1 | 1).ilog2() as usize;
        }
        let shift = (units | 1 << self.grouping_bits).ilog2() - self.grouping_bits;
        let index = ((shift as usize) << self.grouping_bits) + (units >> shift) as usize;
        index.min(self.len - 1)
    }

    /// The values that bucket `index` holds.
    pub fn range(self, index: usize) -> RangeInclusive<u64> {
        let start = |index: usize| {
            let shift = (index >> self.grouping_bits).saturating_sub(1);
            ((index - (shift << self.grouping_bits)) as u64) << shift << self.unit_bits
        };
        let index = index.min(self.len - 1);
        start(index)..=if index + 1 == self.len { u64::MAX } else { start(index + 1) - 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_those_of_the_histogram_crate() {
        for (scale, max_power) in [(LATENCY, 27), (SIZE, 32)] {
            let oracle = histogram::Histogram::new(scale.grouping_bits as u8, max_power).unwrap();
            assert_eq!(oracle.as_slice().len(), scale.len);
            for (index, bucket) in oracle.iter().enumerate() {
                let start = bucket.start() << scale.unit_bits;
                let end = ((bucket.end() + 1) << scale.unit_bits) - 1;
                assert_eq!((scale.index(start), scale.index(end)), (index, index));
                assert_eq!(scale.range(index), start..=if index + 1 < scale.len { end } else { u64::MAX });
            }
            assert_eq!(scale.index(u64::MAX), scale.len - 1);
        }
    }
}
