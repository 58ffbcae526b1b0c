//! rdma_cm: identifiers, and waiting for their events.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use rdma_sys::{self as sys, rdma_cm_event_type::*};

use super::{Device, created, is_readable, status, text};

const RESOLVE_TIMEOUT_MS: i32 = 5000;

/// An event channel. Its connections are set up and torn down one at a time, so events come in a known order.
pub struct CmChannel {
    raw: NonNull<sys::rdma_event_channel>,
    timeout: Duration,
    device: Arc<Device>,
}

impl CmChannel {
    /// Opens a channel whose waits end after `timeout`.
    pub fn new(device: &Arc<Device>, timeout: Duration) -> Result<Rc<Self>> {
        // SAFETY: it has no preconditions.
        let raw = created("rdma_create_event_channel", unsafe { sys::rdma_create_event_channel() })
            .context("rdma_cm is not available (modprobe rdma_ucm)")?;
        Ok(Rc::new(Self { raw, timeout, device: device.clone() }))
    }

    /// Takes a port at `address`, which the kernel picks.
    pub fn bind(self: &Rc<Self>, address: SocketAddr) -> Result<CmId> {
        let id = self.create_id()?;
        let raw_address = SockaddrStorage::from(address);
        // SAFETY: the identifier is alive, and the address is only read.
        status("rdma_bind_addr", unsafe {
            sys::rdma_bind_addr(id.raw.as_ptr(), raw_address.as_ptr().cast_mut())
        })
        .with_context(|| format!("{} is not an address of an RDMA port; give --cm-address", address.ip()))?;
        Ok(id)
    }

    /// Finds the route to `address`.
    pub fn resolve(self: &Rc<Self>, address: SocketAddr) -> Result<CmId> {
        let id = self.create_id()?;
        let (raw, target) = (id.raw.as_ptr(), SockaddrStorage::from(address));
        // SAFETY: the identifier is alive, and the address is only read.
        status("rdma_resolve_addr", unsafe {
            sys::rdma_resolve_addr(raw, ptr::null_mut(), target.as_ptr().cast_mut(), RESOLVE_TIMEOUT_MS)
        })?;
        self.expect(RDMA_CM_EVENT_ADDR_RESOLVED)
            .with_context(|| format!("no RDMA route to {}", address.ip()))?;
        // SAFETY: the identifier is alive.
        status("rdma_resolve_route", unsafe { sys::rdma_resolve_route(raw, RESOLVE_TIMEOUT_MS) })?;
        self.expect(RDMA_CM_EVENT_ROUTE_RESOLVED)?;
        Ok(id)
    }

    /// Waits for a connection request at a listener.
    pub fn request(self: &Rc<Self>) -> Result<CmId> {
        let raw = created("rdma_get_cm_event", self.expect(RDMA_CM_EVENT_CONNECT_REQUEST)?)?;
        self.device.account.count(|ia| ia.conn_requests += 1);
        Ok(CmId { raw, is_listening: false, channel: self.clone() })
    }

    /// Waits until the connection under way is up.
    pub fn established(&self) -> Result<()> {
        self.expect(RDMA_CM_EVENT_ESTABLISHED).map(drop)
    }

    /// Waits until the connection that is being closed is down.
    pub fn disconnected(&self) -> Result<()> {
        self.expect(RDMA_CM_EVENT_DISCONNECTED).map(drop)
    }

    fn create_id(self: &Rc<Self>) -> Result<CmId> {
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is alive, and the identifier will hold it.
        status("rdma_create_id", unsafe {
            sys::rdma_create_id(
                self.raw.as_ptr(),
                &mut raw,
                ptr::null_mut(),
                sys::rdma_port_space::RDMA_PS_TCP,
            )
        })?;
        Ok(CmId { raw: created("rdma_create_id", raw)?, is_listening: false, channel: self.clone() })
    }

    fn expect(&self, wanted: Type) -> Result<*mut sys::rdma_cm_id> {
        // SAFETY: the library has a static name for any value.
        let name = |kind| unsafe { text(sys::rdma_event_str(kind)) };
        // SAFETY: the descriptor is open as long as the channel.
        let fd = unsafe { BorrowedFd::borrow_raw(self.raw.as_ref().fd) };
        loop {
            ensure!(is_readable(fd, self.timeout)?, "no {} within {:?}", name(wanted), self.timeout);
            let mut event = ptr::null_mut();
            // SAFETY: the event is read before it is acknowledged, once.
            let (kind, reason, id) = unsafe {
                status("rdma_get_cm_event", sys::rdma_get_cm_event(self.raw.as_ptr(), &mut event))?;
                let fields = ((*event).event, (*event).status, (*event).id);
                sys::rdma_ack_cm_event(event);
                fields
            };
            match kind {
                _ if kind == wanted => return Ok(id),
                RDMA_CM_EVENT_TIMEWAIT_EXIT | RDMA_CM_EVENT_ADDR_CHANGE => {}
                _ => bail!("{} (status {reason})", name(kind)),
            }
        }
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        // SAFETY: each of its identifiers holds it.
        unsafe { sys::rdma_destroy_event_channel(self.raw.as_ptr()) };
    }
}

/// One end of a connection, or a listener.
pub struct CmId {
    raw: NonNull<sys::rdma_cm_id>,
    is_listening: bool,
    channel: Rc<CmChannel>,
}

impl CmId {
    /// The port that it is bound to.
    pub fn port(&self) -> u16 {
        // SAFETY: the identifier is alive.
        u16::from_be(unsafe { sys::rdma_get_src_port(self.raw.as_ptr()) })
    }

    /// Starts to take requests.
    pub fn listen(&mut self) -> Result<()> {
        // SAFETY: the identifier is alive.
        status("rdma_listen", unsafe { sys::rdma_listen(self.raw.as_ptr(), 1) })?;
        self.is_listening = true;
        self.channel.device.account.count(|ia| ia.listen_any += 1);
        Ok(())
    }

    /// Turns down the request that this identifier came with.
    pub fn reject(self) -> Result<()> {
        // SAFETY: the identifier is alive.
        status("rdma_reject", unsafe { sys::rdma_reject(self.raw.as_ptr(), ptr::null(), 0) })?;
        self.channel.device.account.count(|ia| ia.conn_rejected += 1);
        Ok(())
    }

    pub(super) fn create_qp(
        &self,
        device: &Device,
        wanted: &mut sys::ibv_qp_init_attr_ex,
    ) -> Result<NonNull<sys::ibv_qp>> {
        let id = self.raw.as_ptr();
        // SAFETY: the identifier is alive, and the attributes name only live objects.
        unsafe {
            ensure!(
                (*id).verbs == device.context(),
                "rdma_cm's route is not through {}; give --device",
                device.name
            );
            status("rdma_create_qp", sys::rdma_create_qp_ex(id, wanted))?;
            created("rdma_create_qp", (*id).qp)
        }
    }

    pub(super) fn connect(&self, parameters: &mut sys::rdma_conn_param) -> Result<()> {
        // SAFETY: the identifier is alive, and so is the QP that holds it.
        status("rdma_connect", unsafe { sys::rdma_connect(self.raw.as_ptr(), parameters) })
    }

    pub(super) fn accept(&self, parameters: &mut sys::rdma_conn_param) -> Result<()> {
        // SAFETY: the identifier is alive, and so is the QP that holds it.
        status("rdma_accept", unsafe { sys::rdma_accept(self.raw.as_ptr(), parameters) })
    }

    pub(super) fn disconnect(&self) -> Result<()> {
        // SAFETY: the identifier is alive, and so is the QP that holds it.
        status("rdma_disconnect", unsafe { sys::rdma_disconnect(self.raw.as_ptr()) })
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: its QP is gone, and each event was acknowledged.
        unsafe { sys::rdma_destroy_id(self.raw.as_ptr()) };
        self.channel.device.account.count(|ia| ia.listen_free += u64::from(self.is_listening));
    }
}
