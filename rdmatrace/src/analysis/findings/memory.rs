//! Holds a failed request against the region that its key names.

use super::completions::Case;
use super::describe::{hex, moment};
use super::store::FindingBuilder;
use crate::model::*;

/// One of the `ibv_access_flags`.
#[derive(Clone, Copy)]
pub struct Right {
    pub bit: u32,
    pub name: &'static str,
}

const LOCAL_WRITE: Right = Right { bit: 1, name: "IBV_ACCESS_LOCAL_WRITE" };
pub const REMOTE_WRITE: Right = Right { bit: 2, name: "IBV_ACCESS_REMOTE_WRITE" };
pub const REMOTE_READ: Right = Right { bit: 4, name: "IBV_ACCESS_REMOTE_READ" };
pub const REMOTE_ATOMIC: Right = Right { bit: 8, name: "IBV_ACCESS_REMOTE_ATOMIC" };

pub const STALE_KEY_ADVICE: &str = "Check that the key is the one that this region has now, on this device, and that the region outlives its requests.";

/// The right that a request needs at its target.
pub fn right_for(opcode: Opcode) -> Option<Right> {
    match opcode {
        Opcode::Write | Opcode::WriteImm | Opcode::AtomicWrite => Some(REMOTE_WRITE),
        Opcode::Read => Some(REMOTE_READ),
        Opcode::CmpSwap | Opcode::FetchAdd => Some(REMOTE_ATOMIC),
        _ => None,
    }
}

/// Those of `rights` that `access` has, such as "LOCAL_WRITE|REMOTE_READ".
pub fn names(access: u32, rights: &[Right]) -> String {
    let held = rights.iter().filter(|right| access & right.bit != 0);
    let names: Vec<&str> = held.map(|right| right.name.trim_start_matches("IBV_ACCESS_")).collect();
    if names.is_empty() { "none".to_owned() } else { names.join("|") }
}

/// What a request asks of one end's memory.
struct Claim {
    ia: Id,
    is_remote: bool,
    key: u32,
    address: u64,
    /// Zero where only the first byte's place is known.
    length: u32,
    right: Option<Right>,
}

impl Claim {
    fn key_name(&self) -> String {
        format!("{} {}", if self.is_remote { "rkey" } else { "lkey" }, hex(self.key))
    }

    /// The latest region to bear the key before the failure.
    fn region<'a>(&self, case: &Case<'a>) -> Option<&'a Mr> {
        let bears = |it: &Mr| it.ia == self.ia && self.key == if self.is_remote { it.rkey } else { it.lkey };
        let regions = case.context.world.regions.values().map(|region| &**region);
        regions.filter(|it| bears(it)).rfind(|it| it.life.created_ns <= Some(case.error.time_ns))
    }

    /// What is wrong with it, if we can see anything.
    fn fault(&self, case: &Case) -> Option<FindingBuilder> {
        let (opening, key) = (case.opening(), self.key_name());
        let whose = if self.is_remote { "the peer's" } else { "its" };
        let Some(region) = self.region(case) else {
            let saw_all = case.context.world.ias.get(&self.ia).is_some_and(|ia| !ia.late && !ia.devx);
            let summary = format!(
                "{opening}: {key} is of no region that we saw registered, so likely it is wrong or stale."
            );
            return saw_all.then(|| FindingBuilder::new(summary, STALE_KEY_ADVICE).proven(false));
        };
        let end = |address: u64, length: u64| u128::from(address) + u128::from(length);
        let over = end(self.address, self.length.into()).saturating_sub(end(region.address, region.length));
        let bounds = "Check the offset and the length against the region, and that both ends agree on its size and base address.";
        let note = if let Some(gone_ns) = region.life.destroyed_ns.filter(|ns| *ns <= case.error.time_ns) {
            FindingBuilder::new(
                format!("{opening}: the region of {key} was deregistered at {}.", moment(gone_ns)),
                STALE_KEY_ADVICE,
            )
        } else if let Some(right) = self.right.filter(|right| region.access & right.bit == 0) {
            let advice = format!("Add {} where that region is registered.", right.name);
            FindingBuilder::new(format!("{opening}: {whose} region lacks {}.", right.name), advice)
                .with("missing_right", right.name)
        } else if self.address < region.address {
            let before = region.address - self.address;
            FindingBuilder::new(format!("{opening}: it starts {before} bytes before {whose} region."), bounds)
                .with("before_bytes", before)
        } else if over > 0 {
            let summary = format!(
                "{opening}: it ends {over} bytes past the end of {whose} region of {} bytes.",
                region.length
            );
            FindingBuilder::new(summary, bounds).with("overshoot_bytes", u64::try_from(over).ok())
        } else {
            return None;
        };
        Some(with_region(note, Some(region)))
    }
}

fn with_region(note: FindingBuilder, region: Option<&Mr>) -> FindingBuilder {
    let Some(region) = region else { return note };
    note.with("region_address", hex(region.address))
        .with("region_bytes", region.length)
        .with("region_access", names(region.access, &[LOCAL_WRITE, REMOTE_WRITE, REMOTE_READ, REMOTE_ATOMIC]))
        .with("region_dmabuf", region.dmabuf.then_some(true))
}

/// The note for status 10.
pub fn remote(case: &Case) -> FindingBuilder {
    let claim = case.peer.zip(case.error.request).map(|(peer, request)| Claim {
        ia: peer.ep.ia,
        is_remote: true,
        key: request.rkey,
        address: request.remote_address,
        length: request.length,
        right: right_for(request.opcode),
    });
    if let Some(note) = claim.as_ref().and_then(|claim| claim.fault(case)).or_else(|| case.closed_to_it()) {
        return note;
    }
    let (opening, region) = (case.opening(), claim.and_then(|claim| claim.region(case)));
    let note = match region {
        Some(_) => FindingBuilder::new(
            format!(
                "{opening}, although the peer's region covers it and allows it: likely that is in another PD than the peer's QP."
            ),
            "Register the region in the protection domain of the QP. If it is GPU memory, check that it is still allocated.",
        ),
        None => FindingBuilder::new(
            format!(
                "{opening}: the peer refused its rkey, its range or its access right. We did not see that region, so we cannot tell which."
            ),
            "Hold this address, length and rkey against the peer's ibv_reg_mr and its access flags, or launch both ends under one rdmatrace.",
        ),
    };
    with_region(note, region).proven(false)
}

/// Only the first SGE is remembered, so of a list only the start can be checked.
fn local_claim(case: &Case) -> Option<Claim> {
    let request = case.error.request.filter(|request| !request.inline && request.sges > 0)?;
    Some(Claim {
        ia: case.qp.ep.ia,
        is_remote: false,
        key: request.lkey,
        address: request.address,
        length: if request.sges == 1 { request.length } else { 0 },
        right: matches!(request.opcode, Opcode::Read | Opcode::CmpSwap | Opcode::FetchAdd)
            .then_some(LOCAL_WRITE),
    })
}

/// The note for a request whose own buffer is at fault, whatever its status.
pub fn bad_buffer(case: &Case) -> Option<FindingBuilder> {
    let claim = local_claim(case).filter(|_| case.error.status.0 < 9)?;
    Some(claim.fault(case)?.with("address", hex(claim.address)).with("lkey", hex(claim.key)))
}

/// The note for status 4.
pub fn local(case: &Case) -> FindingBuilder {
    if let Some(note) = bad_buffer(case) {
        return note;
    }
    let (opening, claim) = (case.opening(), local_claim(case));
    let region = claim.as_ref().and_then(|claim| claim.region(case));
    let bus = "If it is GPU memory, turn off PCIe ACS on the switches between the GPU and the card, and set the IOMMU to \
               pass through (iommu=pt) or, in a virtual machine, enable ATS.";
    let note = match (region, &claim) {
        (Some(_), Some(Claim { length: 1.., .. })) => FindingBuilder::new(
            format!(
                "{opening}, although its lkey is known and covers the buffer: likely the card cannot reach that memory."
            ),
            format!("{bus} Otherwise check that the region and the QP are in one PD."),
        ),
        _ => FindingBuilder::new(
            format!(
                "{opening}: a buffer lies outside the region of its lkey, or the card cannot reach it. We did not see enough to tell which."
            ),
            format!(
                "Check each SGE against its region, which for a receive or a read needs {}. {bus}",
                LOCAL_WRITE.name
            ),
        ),
    };
    with_region(note, region)
        .proven(false)
        .with("address", claim.as_ref().map(|claim| hex(claim.address)))
        .with("lkey", claim.map(|claim| hex(claim.key)))
}
