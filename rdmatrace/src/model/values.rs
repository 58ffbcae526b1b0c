//! The values of all the counters of one object, each known or unknown.

use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;

use rdmatrace_common::catalogue::{Class, Counter, EpCounter, EvdCounter, IaCounter, SrqCounter};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The counters of an IA.
pub type IaValues = Values<IaCounter, { IaCounter::COUNT }>;
/// The counters of a queue pair.
pub type EpValues = Values<EpCounter, { EpCounter::COUNT }>;
/// The counters of a shared receive queue.
pub type SrqValues = Values<SrqCounter, { SrqCounter::COUNT }>;
/// The counters of a completion queue.
pub type EvdValues = Values<EvdCounter, { EvdCounter::COUNT }>;

/// What a total that starts from zero when it is first known gained between two moments.
pub fn gained(now: Option<u64>, then: Option<u64>) -> Option<u64> {
    Some(now?.saturating_sub(then.unwrap_or(0)))
}

/// One value per counter of scope `C`. As JSON it is a map without the zeros, where unknown is null.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Values<C, const N: usize> {
    /// Zero where unknown, so that equal values compare equal.
    values: [u64; N],
    unknown: u128,
    scope: PhantomData<C>,
}

impl<C: Counter, const N: usize> Values<C, N> {
    /// Every counter known to be zero.
    pub const ZERO: Self = Self { values: [0; N], unknown: 0, scope: PhantomData };
    /// No counter known.
    pub const UNKNOWN: Self = Self { unknown: u128::MAX >> (128 - N), ..Self::ZERO };

    /// The value of `counter`, if it is known.
    pub fn get(&self, counter: C) -> Option<u64> {
        (self.unknown >> counter.index() & 1 == 0).then_some(self.values[counter.index()])
    }

    /// Sets `counter`, or makes it unknown.
    pub fn set(&mut self, counter: C, value: Option<u64>) {
        let index = counter.index();
        self.values[index] = value.unwrap_or(0);
        self.unknown = self.unknown & !(1 << index) | u128::from(value.is_none()) << index;
    }

    /// Adds to `counter`. An unknown counter stays unknown.
    pub fn add(&mut self, counter: C, amount: u64) {
        self.set(counter, self.get(counter).map(|value| value.saturating_add(amount)));
    }

    /// The sum of `counters`, if all are known.
    pub fn sum(&self, counters: &[C]) -> Option<u64> {
        counters.iter().try_fold(0, |sum: u64, &counter| Some(sum.saturating_add(self.get(counter)?)))
    }

    /// Every counter with its value, in catalogue order.
    pub fn iter(&self) -> impl Iterator<Item = (C, Option<u64>)> + '_ {
        C::ALL.iter().map(|&counter| (counter, self.get(counter)))
    }

    /// Takes in another object's values: counters and levels add up, and high-water marks take the greater.
    pub fn absorb(&mut self, other: &Self) {
        self.combine(other, other.unknown, |class, ours, theirs| match class {
            Class::Counter | Class::Level => ours.saturating_add(theirs),
            Class::HighWater => ours.max(theirs),
        });
    }

    /// What the counters gained since `earlier`. Levels and high-water marks stay as they are.
    pub fn since(&self, earlier: &Self) -> Self {
        let counters = C::DEFINITIONS.iter().enumerate().filter(|(_, row)| row.class == Class::Counter);
        let unknown = match earlier.unknown {
            0 => 0,
            some => some & counters.fold(0, |mask, (index, _)| mask | 1 << index),
        };
        let mut gained = *self;
        gained.combine(earlier, unknown, |class, now, then| match class {
            Class::Counter => now.saturating_sub(then),
            Class::Level | Class::HighWater => now,
        });
        gained
    }

    fn combine(&mut self, other: &Self, unknown: u128, join: impl Fn(Class, u64, u64) -> u64) {
        for ((ours, theirs), row) in self.values.iter_mut().zip(other.values).zip(C::DEFINITIONS) {
            *ours = join(row.class, *ours, theirs);
        }
        self.unknown |= unknown;
        let mut rest = self.unknown;
        while rest != 0 {
            self.values[rest.trailing_zeros() as usize] = 0;
            rest &= rest - 1;
        }
    }

    /// Serializes every counter, the zeros too, as a report does.
    pub fn serialize_all<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(counter, value)| (counter.definition().name, value)))
    }
}

impl<C: Counter, const N: usize> Default for Values<C, N> {
    fn default() -> Self {
        Self::UNKNOWN
    }
}

impl<C: Counter, const N: usize> Serialize for Values<C, N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let moved = self.iter().filter(|(_, value)| *value != Some(0));
        serializer.collect_map(moved.map(|(counter, value)| (counter.definition().name, value)))
    }
}

impl<'de, C: Counter, const N: usize> Deserialize<'de> for Values<C, N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::ZERO)
    }
}

impl<'de, C: Counter, const N: usize> Visitor<'de> for Values<C, N> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map of counter names to values")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = map.next_entry::<&str, Option<u64>>()? {
            if let Some(counter) = C::named(name) {
                self.set(counter, value);
            }
        }
        Ok(self)
    }
}

impl<C: Counter, const N: usize> JsonSchema for Values<C, N> {
    fn schema_name() -> Cow<'static, str> {
        format!("{:?}Counters", C::DEFINITIONS[0].scope).into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let describe =
            |help| json_schema!({ "type": ["integer", "null"], "minimum": 0, "description": help });
        let properties: serde_json::Map<_, _> =
            C::DEFINITIONS.iter().map(|row| (row.name.to_owned(), describe(row.help).to_value())).collect();
        json_schema!({ "type": "object", "properties": properties })
    }
}

impl EpValues {
    /// Requests of every kind that the send queue accepted.
    pub fn posts(&self) -> Option<u64> {
        use EpCounter::*;
        self.sum(&[
            PostSend,
            PostSendUd,
            PostWrite,
            PostWriteImm,
            PostRead,
            PostCmpSwap,
            PostFetchAdd,
            PostOther,
        ])
    }

    /// Payload posted to flow outwards: sends and writes.
    pub fn tx_bytes(&self) -> Option<u64> {
        use EpCounter::*;
        self.sum(&[PostSendBytes, PostSendUdBytes, PostWriteBytes, PostWriteImmBytes])
    }

    /// Payload that flows inwards with this side's knowledge: receives and reads.
    pub fn rx_bytes(&self) -> Option<u64> {
        use EpCounter::*;
        self.sum(&[RecvBytes, RecvImmBytes, RecvRdmaImmBytes, RecvUdBytes, PostReadBytes])
    }
}

#[cfg(test)]
mod tests {
    use super::EpCounter::*;
    use super::*;

    fn values(pairs: &[(EpCounter, Option<u64>)]) -> EpValues {
        let mut values = EpValues::ZERO;
        pairs.iter().for_each(|&(counter, value)| values.set(counter, value));
        values
    }

    #[test]
    fn a_total_with_an_unknown_part_is_unknown() {
        let mut total = values(&[(PostSend, Some(3)), (Recv, Some(1)), (SendWindowMax, Some(9))]);
        total.absorb(&values(&[(PostSend, Some(4)), (Recv, None), (SendWindowMax, Some(2))]));
        assert_eq!(total, values(&[(PostSend, Some(7)), (Recv, None), (SendWindowMax, Some(9))]));
    }

    #[test]
    fn a_window_subtracts_counters_and_keeps_levels() {
        let now = values(&[(PostSend, Some(10)), (Recv, Some(5)), (SendWindow, Some(2))]);
        let then = values(&[(PostSend, Some(4)), (Recv, None), (SendWindow, None)]);
        assert_eq!(now.since(&then), values(&[(PostSend, Some(6)), (Recv, None), (SendWindow, Some(2))]));
    }

    #[test]
    fn json_leaves_out_zeros_and_keeps_nulls() {
        let original = values(&[(PostSend, Some(1)), (Recv, None)]);
        let text = serde_json::to_string(&original).unwrap();
        assert_eq!(text, r#"{"post_send":1,"recv":null}"#);
        assert_eq!(serde_json::from_str::<EpValues>(&text).unwrap(), original);
    }
}
