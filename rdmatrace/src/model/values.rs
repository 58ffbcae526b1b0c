//! The values of all the counters of one object, each with how well it is known.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use rdmatrace_common::catalogue::{Class, Counter, EpCounter, EvdCounter, IaCounter, SrqCounter};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Certainty, Known};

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

/// One value per counter of scope `C`. As JSON it is a map without the exact zeros: see [`Stored`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Values<C, const N: usize> {
    values: [u64; N],
    /// A bit for each counter that is not exact.
    inexact: u128,
    /// A bit for each of those that is an estimate, rather than a lower bound.
    estimated: u128,
    scope: PhantomData<C>,
}

/// The counters of an object that are known, but not exactly. They are null among the exact ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Inexact {
    /// Those that are worked out from samples.
    pub estimates: BTreeMap<&'static str, u64>,
    /// Those of which a part was not seen.
    pub at_least: BTreeMap<&'static str, u64>,
}

impl Inexact {
    /// Lists `known` under `name`, if it is neither exact nor unknown.
    pub fn add(&mut self, name: &'static str, known: Known) {
        match (known.certainty, known.best()) {
            (Certainty::Estimated, Some(value)) => _ = self.estimates.insert(name, value),
            (Certainty::AtLeast, Some(value)) => _ = self.at_least.insert(name, value),
            _ => {}
        }
    }
}

/// A value as a recording has it. An unknown one is null.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Exact(u64),
    AtLeast { at_least: u64 },
    Estimated { estimate: u64 },
}

impl<C: Counter, const N: usize> Values<C, N> {
    /// Every counter known to be zero.
    pub const ZERO: Self = Self { values: [0; N], inexact: 0, estimated: 0, scope: PhantomData };
    /// No counter known.
    pub const UNKNOWN: Self = Self { inexact: u128::MAX >> (128 - N), ..Self::ZERO };

    /// The value of `counter`, if it is exact.
    pub fn get(&self, counter: C) -> Option<u64> {
        (self.inexact >> counter.index() & 1 == 0).then_some(self.values[counter.index()])
    }

    /// All that is known of `counter`.
    pub fn known(&self, counter: C) -> Known {
        let certainty = match [self.inexact, self.estimated].map(|bits| bits >> counter.index() & 1) {
            [0, _] => Certainty::Exact,
            [_, 0] => Certainty::AtLeast,
            _ => Certainty::Estimated,
        };
        Known { value: self.values[counter.index()], certainty }
    }

    /// Sets `counter`. An `Option` is exact or unknown.
    pub fn set(&mut self, counter: C, known: impl Into<Known>) {
        let (index, Known { value, certainty }) = (counter.index(), known.into());
        self.values[index] = value;
        self.inexact = self.inexact & !(1 << index) | u128::from(certainty != Certainty::Exact) << index;
        self.estimated =
            self.estimated & !(1 << index) | u128::from(certainty == Certainty::Estimated) << index;
    }

    /// Adds to `counter`. An unknown counter stays unknown.
    pub fn add(&mut self, counter: C, amount: u64) {
        if self.known(counter) != Known::UNKNOWN {
            self.set(counter, self.known(counter) + Known::exactly(amount));
        }
    }

    /// The sum of `counters`.
    pub fn sum(&self, counters: &[C]) -> Known {
        counters.iter().map(|counter| self.known(*counter)).sum()
    }

    /// Every counter with its value, in catalogue order.
    pub fn iter(&self) -> impl Iterator<Item = (C, Known)> + '_ {
        C::ALL.iter().map(|&counter| (counter, self.known(counter)))
    }

    /// Those that are known, but not exactly.
    pub fn inexact(&self) -> Inexact {
        let mut inexact = Inexact::default();
        for (counter, known) in self.iter() {
            inexact.add(counter.definition().name, known);
        }
        inexact
    }

    /// Some of what moves `counters` was missed: a count is then a lower bound, and a level says nothing.
    pub fn doubt(&mut self, counters: &[C]) {
        for &counter in counters {
            let is_count = counter.definition().class == Class::Counter;
            self.set(counter, if is_count { self.known(counter).whole_if(false) } else { Known::UNKNOWN });
        }
    }

    /// Takes in another object's values: counters and levels add up, and high-water marks take the greater.
    pub fn absorb(&mut self, other: &Self) {
        for ((ours, theirs), row) in self.values.iter_mut().zip(other.values).zip(C::DEFINITIONS) {
            *ours =
                if row.class == Class::HighWater { theirs.max(*ours) } else { ours.saturating_add(theirs) };
        }
        self.inexact |= other.inexact;
        self.estimated |= other.estimated;
    }

    /// What the counters gained since `earlier`. Levels and high-water marks stay as they are.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut gained = *self;
        for (index, _) in C::DEFINITIONS.iter().enumerate().filter(|(_, row)| row.class == Class::Counter) {
            // What is exact only now may have gained any part of its value before.
            let has_become_exact = (earlier.inexact & !self.inexact) >> index & 1 == 1;
            gained.values[index] =
                if has_become_exact { 0 } else { self.values[index].saturating_sub(earlier.values[index]) };
            gained.inexact |= u128::from(has_become_exact) << index;
        }
        gained
    }

    /// Serializes every counter, the zeros too, as a report does. One that is not exact is null.
    pub fn serialize_all<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter().map(|(counter, known)| (counter.definition().name, known.exact())))
    }
}

impl<C: Counter, const N: usize> Default for Values<C, N> {
    fn default() -> Self {
        Self::UNKNOWN
    }
}

impl<C: Counter, const N: usize> Serialize for Values<C, N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let stored = |known: Known| {
            known.best().map(|value| match known.certainty {
                Certainty::Exact => Stored::Exact(value),
                Certainty::AtLeast => Stored::AtLeast { at_least: value },
                Certainty::Estimated => Stored::Estimated { estimate: value },
            })
        };
        let moved = self.iter().filter(|(_, known)| known.exact() != Some(0));
        serializer.collect_map(moved.map(|(counter, known)| (counter.definition().name, stored(known))))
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
        while let Some((name, value)) = map.next_entry::<&str, Option<Stored>>()? {
            let known = match value {
                Some(Stored::Exact(value)) => Known::exactly(value),
                Some(Stored::AtLeast { at_least }) => Known::at_least(at_least),
                Some(Stored::Estimated { estimate }) => Known::about(estimate),
                None => Known::UNKNOWN,
            };
            if let Some(counter) = C::named(name) {
                self.set(counter, known);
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
            |help| json_schema!({ "type": ["integer", "null", "object"], "minimum": 0, "description": help });
        let properties: serde_json::Map<_, _> =
            C::DEFINITIONS.iter().map(|row| (row.name.to_owned(), describe(row.help).to_value())).collect();
        json_schema!({ "type": "object", "properties": properties })
    }
}

impl EpValues {
    /// Requests of every kind that the send queue accepted.
    pub fn posts(&self) -> Known {
        // A recording of version 1 has only the kinds.
        let posts = self.known(EpCounter::Posts);
        if posts == Known::UNKNOWN { self.posts_of_all_kinds() } else { posts }
    }

    /// The sum of the requests of each kind.
    pub fn posts_of_all_kinds(&self) -> Known {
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
    pub fn tx_bytes(&self) -> Known {
        use EpCounter::*;
        self.sum(&[PostSendBytes, PostSendUdBytes, PostWriteBytes, PostWriteImmBytes])
    }

    /// Payload that flows inwards with this side's knowledge: receives and reads.
    ///
    /// A write with immediate data tells of plain writes before it, as NCCL's does, and nothing counts those here.
    /// A read is counted when it is posted, so one that failed brought less.
    pub fn rx_bytes(&self) -> Known {
        use EpCounter::*;
        let seen = self.sum(&[RecvBytes, RecvImmBytes, RecvRdmaImmBytes, RecvUdBytes, PostReadBytes]);
        let may_have_failed =
            self.known(PostRead).value > 0 && self.sum(&[CompletionErrors, Flushes]).value > 0;
        let certainty = if may_have_failed { Certainty::Estimated } else { Certainty::Exact };
        seen.whole_if(self.known(RecvRdmaImm).value == 0).no_better_than(certainty)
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
    fn a_read_that_may_have_failed_is_not_counted_as_received() {
        let read = |errors| {
            values(&[(PostRead, Some(2)), (PostReadBytes, Some(128)), (CompletionErrors, Some(errors))])
                .rx_bytes()
        };
        assert_eq!([read(0), read(1)], [Known::exactly(128), Known::about(128)]);
    }

    #[test]
    fn a_total_is_as_well_known_as_its_worst_part() {
        let mut total =
            values(&[(PostSend, Some(3)), (Recv, Some(1)), (PostRead, None), (SendWindowMax, Some(9))]);
        let mut more = values(&[(PostSend, Some(4)), (Recv, None), (SendWindowMax, Some(2))]);
        more.set(PostWrite, Known::about(5));
        total.absorb(&more);
        assert_eq!(
            [PostSend, Recv, PostRead, PostWrite, SendWindowMax].map(|counter| total.known(counter)),
            [Known::exactly(7), Known::at_least(1), Known::UNKNOWN, Known::about(5), Known::exactly(9)]
        );
        assert_eq!([PostSend, Recv, PostWrite].map(|counter| total.get(counter)), [Some(7), None, None]);
    }

    #[test]
    fn a_window_subtracts_counters_and_keeps_levels() {
        let now = values(&[(PostSend, Some(10)), (Recv, Some(5)), (SendWindow, Some(2))]);
        let then = values(&[(PostSend, Some(4)), (Recv, None), (SendWindow, None)]);
        assert_eq!(now.since(&then), values(&[(PostSend, Some(6)), (Recv, None), (SendWindow, Some(2))]));
    }

    #[test]
    fn json_leaves_out_zeros_and_keeps_nulls() {
        let mut original = values(&[(PostSend, Some(1)), (Recv, None)]);
        original.set(PostWrite, Known::about(5));
        original.set(PostRead, Known::at_least(6));
        let text = serde_json::to_string(&original).unwrap();
        assert_eq!(
            text,
            r#"{"post_send":1,"post_write":{"estimate":5},"post_read":{"at_least":6},"recv":null}"#
        );
        assert_eq!(serde_json::from_str::<EpValues>(&text).unwrap(), original);
    }
}
