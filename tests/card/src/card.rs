//! Everything that is on the card, and the life of its QPs and memory regions.

use std::collections::BTreeSet;
use std::env;

use nix::errno::Errno;

use crate::abi::*;
use crate::events::Channels;
use crate::fabric::{Fabric, Member};
use crate::memory::{Memory, Span};
use crate::queues::{Cq, Qp, Region, Rq};
use crate::request::Buffer;
use crate::table::{MAX_OBJECTS, Table};

/// On a fabric, a key is its region's handle, shifted by a byte, plus this. `MLX5_INVALID_LKEY` lies below.
const FIRST_KEY: u32 = 0x1000;

/// The card as one process sees it.
pub struct Card {
    pub cqs: Table<Cq>,
    pub rqs: Table<Rq>,
    pub qps: Table<Qp>,
    /// They are kept only on a fabric.
    regions: Table<Region>,
    /// Where each stretch of memory that was registered for DEVX begins.
    pub devx_memory: Table<u64>,
    pub channels: Channels,
    pub fabric: Option<Fabric>,
    pub us: Member,
    /// The handles of this process's QPs, on a fabric.
    pub our_qps: BTreeSet<u32>,
    /// The number of the QP with handle 0.
    first_qp_num: u32,
    last_serial: u32,
}

impl Card {
    /// An empty card. It is on the fabric that the environment names, if any.
    pub fn new() -> Self {
        let private = Self {
            cqs: Table::new(),
            rqs: Table::new(),
            qps: Table::new(),
            regions: Table::new(),
            devx_memory: Table::new(),
            channels: Channels::new(),
            fabric: None,
            us: Member::default(),
            our_qps: BTreeSet::new(),
            // Each process numbers its QPs in a range of its own, which tells a remote peer from a local one.
            first_qp_num: (std::process::id() % 127 + 1) * MAX_OBJECTS,
            last_serial: 0,
        };
        let Some(path) = env::var_os("STANDIN_CARD_FABRIC") else { return private };
        let (fabric, us, tables) = Fabric::join(path.as_ref())
            .unwrap_or_else(|error| panic!("cannot join the fabric {}: {error}", path.display()));
        Self {
            cqs: Table::Shared(&mut tables.cqs),
            rqs: Table::Shared(&mut tables.rqs),
            qps: Table::Shared(&mut tables.qps),
            regions: Table::Shared(&mut tables.regions),
            fabric: Some(fabric),
            us,
            first_qp_num: 0x100,
            ..private
        }
    }

    /// Runs `action` while no other process uses the card.
    pub fn exclusively<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> T {
        match self.fabric {
            Some(fabric) => fabric.exclusively(|| action(self)),
            None => action(self),
        }
    }

    /// A number that this process has not been given before.
    pub fn serial(&mut self) -> u32 {
        self.last_serial += 1;
        self.last_serial
    }

    /// The handle that the QP with this number would have.
    pub fn handle_of(&self, qp_num: u32) -> u32 {
        qp_num.wrapping_sub(self.first_qp_num)
    }

    /// Where the queues of `owner` are.
    pub fn memory_of(&self, owner: Member) -> Memory {
        if owner == self.us { Memory::Ours } else { Memory::Of(owner.pid) }
    }

    /// The QP that a command names.
    pub fn qp(&mut self, handle: u32) -> Result<&mut Qp, Errno> {
        self.qps.get(handle).ok_or(Errno::EINVAL)
    }

    /// Gives the new QP's handle and number.
    pub fn add_qp(&mut self, qp: Qp) -> Result<(u32, u32), Errno> {
        let handle = self.qps.insert(Qp { owner: self.us, ..qp }).ok_or(Errno::ENOMEM)?;
        let number = self.first_qp_num + handle;
        self.qp(handle)?.number = number;
        self.our_qps.extend(self.fabric.map(|_| handle));
        Ok((handle, number))
    }

    /// Moves a QP to `state`, whatever state it is in.
    pub fn set_state(&mut self, handle: u32, state: ibv_qp_state) -> Result<(), Errno> {
        let qp = self.qps.get(handle).ok_or(Errno::EINVAL)?;
        qp.state = state;
        if state == IBV_QPS_RESET {
            (qp.blocks_consumed, qp.unanswered_since) = (0, None);
        }
        match (state, qp.rq.and_then(|rq| self.rqs.get(rq)), &mut qp.events) {
            (IBV_QPS_RESET, Some(rq), _) if !rq.is_shared => (rq.consumed, rq.next) = (0, 0),
            (IBV_QPS_ERR, Some(rq), Some(events)) if rq.is_shared => self.channels.last_wqe_reached(events),
            _ => (),
        }
        Ok(())
    }

    /// Destroys a QP, and its receive queue unless that is shared.
    pub fn remove_qp(&mut self, handle: u32) -> Result<Qp, Errno> {
        let qp = self.qps.remove(handle).ok_or(Errno::EINVAL)?;
        self.our_qps.remove(&handle);
        if let Some(rq) = qp.rq.filter(|&rq| self.rqs.get(rq).is_some_and(|rq| !rq.is_shared)) {
            self.rqs.remove(rq);
        }
        Ok(qp)
    }

    /// Gives the new region's key.
    pub fn register(&mut self, region: Region) -> Result<u32, Errno> {
        match self.fabric {
            Some(_) => Ok(FIRST_KEY + (self.regions.insert(region).ok_or(Errno::ENOMEM)? << 8)),
            None => Ok(self.serial()),
        }
    }

    /// Makes a key invalid.
    pub fn deregister(&mut self, key: u32) {
        self.regions.remove(key.wrapping_sub(FIRST_KEY) >> 8);
    }

    /// Where `buffer` is in the memory of `owner`, if its key covers it and grants `access`.
    pub fn resolve(&mut self, owner: Member, buffer: Buffer, access: ibv_access_flags) -> Option<Span> {
        if buffer.bytes == 0 {
            return Some(Span { start: 0, bytes: 0 });
        }
        let region = self.regions.get(buffer.key.checked_sub(FIRST_KEY)? >> 8)?;
        let offset = buffer.address.checked_sub(region.io_address)?;
        let is_granted = buffer.key & 0xff == 0 && region.owner == owner && region.access & access == access;
        (is_granted && u64::from(buffer.bytes) <= region.bytes.checked_sub(offset)?)
            .then(|| Span { start: region.start + offset, bytes: buffer.bytes })
    }
}
