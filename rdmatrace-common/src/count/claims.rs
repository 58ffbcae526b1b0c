//! Finds the QP of a completion from its wr_id alone, where only one QP has that wr_id outstanding on the CQ.
//!
//! A claim is one word: 18 bits of the hash, a count, whether owners were mixed, and the owner.

use super::{Engine, within};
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
    let [way] = engine.repeat(WAYS, [WAYS], |index, [way]| {
        let Some(claim) = within(claims, index as usize).map(|claim| claim.get()) else { return false };
        let found = claim != 0 && claim & TAG == tag;
        if found || (claim == 0 && *way == WAYS) {
            *way = index;
        }
        !found
    });
    way as usize
}

/// Replaces the claim on `wr_id`, or zero if there is none, by what `change` makes of it, and returns the old one.
#[inline(always)]
fn update<E: Engine>(engine: E, cq: u64, wr_id: u64, change: impl Fn(u64, u64) -> u64) -> u64 {
    let Some((claims, tag)) = bucket(engine, cq, wr_id) else { return 0 };
    let Some(claim) = within(claims, way(engine, claims, tag)) else { return 0 };
    let [before] = engine.repeat(WAYS, [0], |_, [before]| {
        let old = claim.get();
        let ours = old == 0 || old & TAG == tag;
        let done = ours && engine.replace_shared(claim, old, change(old, tag));
        *before = if done { old } else { 0 };
        ours && !done
    });
    before
}

/// Notes that `owner` expects a completion with `wr_id` on the CQ whose id is `cq`.
#[inline(always)]
pub(super) fn stake<E: Engine>(engine: E, cq: u64, wr_id: u64, owner: Owner) {
    let owner = (owner.qp << 1 | u64::from(owner.receive)) & OWNER;
    update(engine, cq, wr_id, |old, tag| match old {
        0 => tag | ONE | owner,
        _ if old & COUNT == COUNT => old | MIXED,
        _ if old & OWNER != owner => (old + ONE) | MIXED,
        _ => old + ONE,
    });
}

/// Takes one claim on `wr_id` away, and returns its owner if that is certain.
#[inline(always)]
pub(super) fn take<E: Engine>(engine: E, cq: u64, wr_id: u64) -> Option<Owner> {
    let old = update(engine, cq, wr_id, |old, _| if old & COUNT > ONE { old - ONE } else { 0 });
    (old != 0 && old & MIXED == 0).then_some(Owner { qp: (old & OWNER) >> 1, receive: old & 1 == 1 })
}
