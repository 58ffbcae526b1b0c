//! A number, and how well it is known.

use std::iter::Sum;
use std::ops::Add;

/// How well a number is known, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    Exact,
    AtLeast,
    Estimated,
}

impl Certainty {
    /// What follows the name of a series of such numbers, so that nobody takes them for exact.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Exact => "",
            Self::AtLeast => "_at_least",
            Self::Estimated => "_estimated",
        }
    }
}

/// A count that is exact, a lower bound or an estimate. All that is known of an unknown one is that it is at least zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Known {
    pub value: u64,
    pub certainty: Certainty,
}

impl Known {
    pub const UNKNOWN: Self = Self::at_least(0);

    /// Exactly `value`.
    pub const fn exactly(value: u64) -> Self {
        Self { value, certainty: Certainty::Exact }
    }

    /// `value` or more.
    pub const fn at_least(value: u64) -> Self {
        Self { value, certainty: Certainty::AtLeast }
    }

    /// About `value`.
    pub const fn about(value: u64) -> Self {
        Self { value, certainty: Certainty::Estimated }
    }

    /// The number, if it is exact.
    pub fn exact(self) -> Option<u64> {
        (self.certainty == Certainty::Exact).then_some(self.value)
    }

    /// The number, unless it is unknown.
    pub fn best(self) -> Option<u64> {
        (self != Self::UNKNOWN).then_some(self.value)
    }

    /// The same number, known no better than `certainty`.
    pub fn no_better_than(self, certainty: Certainty) -> Self {
        Self { certainty: self.certainty.max(certainty), ..self }
    }

    /// The same, as a lower bound unless it `is_whole`.
    pub fn whole_if(self, is_whole: bool) -> Self {
        if is_whole { self } else { self.no_better_than(Certainty::AtLeast) }
    }
}

impl From<Option<u64>> for Known {
    fn from(exact: Option<u64>) -> Self {
        exact.map_or(Self::UNKNOWN, Self::exactly)
    }
}

/// A sum is as well known as its worst part.
impl Add for Known {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { value: self.value.saturating_add(other.value), certainty: self.certainty.max(other.certainty) }
    }
}

impl Sum for Known {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::exactly(0), Add::add)
    }
}
