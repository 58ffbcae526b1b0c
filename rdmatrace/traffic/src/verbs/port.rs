//! A port, its GID, and the path from it to another.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv6Addr};
use std::ptr::NonNull;

use anyhow::{Context, Result, ensure};
use rdma_sys as sys;
use serde::{Deserialize, Serialize};

use super::{Blank, Selector, status};

const LINK_LAYER_ETHERNET: u8 = 2;
const HOP_LIMIT: u8 = 64;

unsafe extern "C" {
    /// What the inline `ibv_query_gid_ex` calls. rdma-sys binds neither.
    fn _ibv_query_gid_ex(
        context: *mut sys::ibv_context,
        port: u32,
        index: u32,
        entry: *mut sys::ibv_gid_entry,
        flags: u32,
        entry_size: usize,
    ) -> c_int;
}

/// What a peer needs to reach a port.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Address {
    pub lid: u16,
    pub gid: Ipv6Addr,
    pub mtu_bytes: u32,
}

/// An active port, and the GID that we send from.
#[derive(Clone, Debug)]
pub struct Port {
    pub number: u8,
    pub gid_index: u8,
    pub address: Address,
    pub max_message_bytes: u32,
    /// The last index of the GID table that holds nothing.
    pub empty_gid_index: Option<u8>,
    is_ethernet: bool,
}

impl Port {
    pub(super) fn query(context: NonNull<sys::ibv_context>, number: u8, selector: &Selector) -> Result<Self> {
        let mut port = sys::ibv_port_attr::blank();
        // SAFETY: the context is open.
        status("ibv_query_port", unsafe { sys::___ibv_query_port(context.as_ptr(), number, &mut port) })?;
        ensure!(port.state == sys::ibv_port_state::IBV_PORT_ACTIVE, "port {number} is not active");
        let is_ethernet = port.link_layer == LINK_LAYER_ETHERNET;

        let indexes = (0..port.gid_tbl_len).map_while(|index| u8::try_from(index).ok());
        let table: Vec<_> = indexes.map(|index| (index, Gid::query(context, number, index))).collect();
        let (gid_index, gid) = table
            .iter()
            .filter(|(index, _)| selector.gid_index.is_none_or(|wanted| wanted == *index))
            .filter_map(|&(index, gid)| Some((index, gid?)))
            .min_by_key(|(_, gid)| is_ethernet.then(|| gid.rank(selector.near)))
            .with_context(|| match selector.gid_index {
                Some(index) => format!("port {number} has no GID at index {index}; leave out --gid-index"),
                None => format!("port {number} has no GID; give its network interface an address"),
            })?;
        Ok(Self {
            number,
            gid_index,
            address: Address { lid: port.lid, gid: gid.address, mtu_bytes: 128 << port.active_mtu },
            max_message_bytes: port.max_msg_sz,
            empty_gid_index: table.iter().rfind(|(_, gid)| gid.is_none()).map(|(index, _)| *index),
            is_ethernet,
        })
    }

    /// The IP address that a RoCE port's GID stands for.
    pub fn ip(&self) -> Option<IpAddr> {
        self.is_ethernet.then(|| self.address.gid.to_canonical())
    }

    pub(super) fn path_to(&self, peer: &Address, gid_index: u8) -> sys::ibv_ah_attr {
        let mut path = sys::ibv_ah_attr::blank();
        path.port_num = self.number;
        path.dlid = peer.lid;
        if self.is_ethernet || gid_index != 0 {
            path.is_global = 1;
            path.grh.dgid.raw = peer.gid.octets();
            path.grh.sgid_index = gid_index;
            path.grh.hop_limit = HOP_LIMIT;
        }
        path
    }
}

#[derive(Clone, Copy)]
struct Gid {
    address: Ipv6Addr,
    is_roce_v2: bool,
}

impl Gid {
    fn query(context: NonNull<sys::ibv_context>, port: u8, index: u8) -> Option<Self> {
        let mut entry = sys::ibv_gid_entry::blank();
        let size = size_of_val(&entry);
        // SAFETY: the context is open, `size` is the entry's, and any bytes are a GID.
        let (failed, raw) = unsafe {
            (
                _ibv_query_gid_ex(context.as_ptr(), port.into(), index.into(), &mut entry, 0, size),
                entry.gid.raw,
            )
        };
        (failed == 0)
            .then(|| Self { address: raw.into(), is_roce_v2: entry.gid_type == sys::IBV_GID_TYPE_ROCE_V2 })
    }

    /// Lower is better: routable RoCE v2 before all else, then the address that we already talk from, then IPv4.
    fn rank(&self, near: Option<IpAddr>) -> [bool; 4] {
        let ip = self.address.to_canonical();
        [!self.is_roce_v2, self.address.is_unicast_link_local(), Some(ip) != near, ip.is_ipv6()]
    }
}
