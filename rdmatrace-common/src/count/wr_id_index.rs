//! Finds the QP of a completion from its wr_id alone, where only one QP has that wr_id outstanding on the CQ.
//!
//! A claim is one word: 18 bits of the hash, a count, whether owners were mixed, and the owner.

use super::{Engine, bounded_get};
use crate::tables::{CLAIM_BUCKETS, Claims};

const WAYS: u64 = 8;
const OWNER: u64 = (1 << 31) - 1;
const MIXED: u64 = 1 << 31;
const ONE: u64 = 1 << 32;
const COUNT: u64 = 0x3fff << 32;
const TAG: u64 = !0 << 46;

/// The QP and the queue of it that a request was posted to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// The id of the QP's slot.
    pub qp: u64,
    pub receive: bool,
}

#[inline(always)]
fn bucket<'a, E: Engine>(engine: E, cq: u64, wr_id: u64) -> Option<(&'a Claims, u64)> {
    let mix = |value: u64| (value ^ value >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hash = mix(mix(wr_id).wrapping_add(cq));
    Some((engine.claims((hash >> 30) as u32 % CLAIM_BUCKETS)?, hash & TAG))
}

/// The way that holds `tag`, or else a free one, or else `WAYS`.
#[inline(always)]
fn way<E: Engine>(engine: E, claims: &Claims, tag: u64) -> usize {
    let [way] = engine.repeat(WAYS, [WAYS], move |index, [way]| {
        let Some(claim) = bounded_get(claims, index as usize).map(|claim| claim.get()) else { return false };
        let found = claim != 0 && claim & TAG == tag;
        if found || (claim == 0 && *way == WAYS) {
            *way = index;
        }
        !found
    });
    way as usize
}

/// The claim `old`, or zero for none, with one more of `owner`; or with one less, if that is zero.
#[inline(always)]
fn changed(old: u64, tag: u64, owner: u64) -> u64 {
    match old {
        _ if owner == 0 && old & COUNT > ONE => old - ONE,
        _ if owner == 0 => 0,
        0 => tag | ONE | owner,
        _ if old & COUNT == COUNT => old | MIXED,
        _ if old & OWNER != owner => (old + ONE) | MIXED,
        _ => old + ONE,
    }
}

/// Adds a claim of `owner` on `wr_id`, or takes one away if that is zero. Returns the word as it was.
#[inline(always)]
pub fn update<E: Engine>(engine: E, cq: u64, wr_id: u64, owner: u64) -> u64 {
    let Some((claims, tag)) = bucket(engine, cq, wr_id) else { return 0 };
    let Some(claim) = bounded_get(claims, way(engine, claims, tag)) else { return 0 };
    let [before] = engine.repeat(WAYS, [0], move |_, [before]| {
        let old = claim.get();
        let ours = old == 0 || old & TAG == tag;
        let done = ours && engine.replace_shared(claim, old, changed(old, tag, owner));
        *before = if done { old } else { 0 };
        ours && !done
    });
    before
}

/// Notes that `owner` expects a completion with `wr_id` on the CQ whose id is `cq`.
#[inline(always)]
pub(super) fn stake<E: Engine>(engine: E, cq: u64, wr_id: u64, owner: Owner) {
    engine.update_claim(cq, wr_id, (owner.qp << 1 | u64::from(owner.receive)) & OWNER);
}

/// The claims on one wr_id.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Claim(u64);

impl Claim {
    pub const NONE: Self = Self(0);

    /// Whose they are, if that is certain.
    #[inline(always)]
    pub fn owner(self) -> Option<Owner> {
        (self.0 != 0 && self.0 & MIXED == 0)
            .then_some(Owner { qp: (self.0 & OWNER) >> 1, receive: self.0 & 1 == 1 })
    }
}

/// Takes one claim on `wr_id` away, and returns them as they were.
#[inline(always)]
pub(super) fn take<E: Engine>(engine: E, cq: u64, wr_id: u64) -> Claim {
    Claim(engine.update_claim(cq, wr_id, 0))
}
