//! Histograms that keep only the buckets in use.

use std::ops::RangeInclusive;

use rdmatrace_common::buckets::Scale;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Pairs of a bucket's index and its count, by rising index. The field that holds it names the scale.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Histogram(pub Vec<(u8, u64)>);

impl Histogram {
    /// The histogram with these counts, from bucket 0 on.
    pub fn of(counts: impl IntoIterator<Item = u64>) -> Self {
        Self((0..=u8::MAX).zip(counts).filter(|&(_, count)| count > 0).collect())
    }

    /// Whether it holds no value.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The number of values in it.
    pub fn total(&self) -> u64 {
        self.0.iter().fold(0, |sum, &(_, count)| sum.saturating_add(count))
    }

    /// The count of bucket `index`.
    pub fn count(&self, index: u8) -> u64 {
        self.0.binary_search_by_key(&index, |&(index, _)| index).map_or(0, |at| self.0[at].1)
    }

    /// The values that came after `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let gained = self.0.iter().map(|&(index, count)| (index, count.saturating_sub(earlier.count(index))));
        Self(gained.filter(|&(_, count)| count > 0).collect())
    }

    /// Each bucket in use, as its range of values and its count.
    pub fn buckets(&self, scale: Scale) -> impl DoubleEndedIterator<Item = (RangeInclusive<u64>, u64)> + '_ {
        self.0.iter().map(move |&(index, count)| (scale.range(index.into()), count))
    }

    /// The value below which `fraction` of all lie, interpolated within the part of its bucket that is in `extremes`.
    pub fn quantile(&self, scale: Scale, fraction: f64, extremes: &RangeInclusive<u64>) -> Option<u64> {
        let mut rank = self.total() as f64 * fraction;
        self.buckets(scale).find_map(|(range, count)| {
            let within = rank / count as f64;
            rank -= count as f64;
            let [low, high] =
                [range.start(), range.end()].map(|end| *end.max(extremes.start()).min(extremes.end()));
            (rank <= 0.0).then(|| low.saturating_add(((high - low) as f64 * within) as u64))
        })
    }
}

#[cfg(test)]
mod tests {
    use rdmatrace_common::buckets::LATENCY;

    use super::*;

    #[test]
    fn quantiles_of_an_even_spread_are_close() {
        let mut counts = [0; LATENCY.len];
        (1..=1000).for_each(|micros| counts[LATENCY.index(micros * 1000)] += 1);
        let histogram = Histogram::of(counts);
        for (fraction, expected) in [(0.5, 500_000), (0.99, 990_000)] {
            let found = histogram.quantile(LATENCY, fraction, &(1000..=1_000_000)).unwrap();
            assert!(found.abs_diff(expected) < 2000, "{fraction}: {found}");
        }
        assert_eq!(Histogram::default().quantile(LATENCY, 0.5, &(0..=1)), None);
    }
}
