//! Choosing and opening a device.

use std::mem::offset_of;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context as _, Result, anyhow, bail};

use rdma_sys as sys;

use super::port::Port;
use super::{Blank, created, is_readable, status, text};
use crate::ledger::{Account, Ledger};

const SOFT_ROCE_VENDOR: u32 = 0x00ff_ffff;

/// Which port to use. What is left out is chosen.
#[derive(Clone, Debug, Default)]
pub struct Selector {
    pub device: Option<String>,
    pub port: Option<u8>,
    pub gid_index: Option<u8>,
    /// A port with a GID of this address is taken before any other.
    pub near: Option<IpAddr>,
    /// A device and port not to take.
    pub except: Option<(String, u8)>,
    /// Use librdmacm's context, as its connections must.
    pub cm: bool,
}

struct Context {
    raw: NonNull<sys::ibv_context>,
    /// False for librdmacm's contexts, which it never gives up.
    owned: bool,
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: we opened it, and whatever was made on it holds the `Device` that holds us.
            unsafe { sys::ibv_close_device(self.raw.as_ptr()) };
        }
    }
}

/// An open device with one active port and a protection domain.
pub struct Device {
    pub name: String,
    pub port: Port,
    pub limits: sys::ibv_device_attr,
    pub(super) account: Account,
    pub(super) pd: NonNull<sys::ibv_pd>,
    context: Context,
}

// SAFETY: libibverbs lets any thread use a context and a protection domain.
unsafe impl Send for Device {}
// SAFETY: as above, and at the same time.
unsafe impl Sync for Device {}

impl Device {
    /// Opens the first active port that `selector` allows.
    pub fn open(selector: &Selector, ledger: &Ledger) -> Result<Arc<Self>> {
        let mut candidates = Vec::new();
        let mut refusals = Vec::new();
        for (name, context) in contexts(selector)? {
            match context.and_then(|context| Ok((survey(&name, &context, selector)?, context))) {
                Ok(((limits, port), context)) => {
                    let is_near = selector.near.is_none() || port.ip() == selector.near;
                    candidates
                        .insert(if is_near { 0 } else { candidates.len() }, (name, context, limits, port));
                    if is_near {
                        break;
                    }
                }
                Err(error) => refusals.push(format!("{name}: {error:#}")),
            }
        }
        let Some((name, context, limits, port)) = candidates.into_iter().next() else {
            bail!("no usable RDMA port ({}); `rdma link` shows the ports", refusals.join("; "));
        };
        // SAFETY: the context is open.
        let pd = created("ibv_alloc_pd", unsafe { sys::ibv_alloc_pd(context.raw.as_ptr()) })?;
        let account = ledger.open(&name);
        account.count(|ia| ia.pd_alloc += 1);
        Ok(Arc::new(Self { name, port, limits, account, pd, context }))
    }

    /// Fails unless a device that `selector` allows exists. Opens none.
    pub fn require(selector: &Selector) -> Result<()> {
        contexts(selector).map(drop)
    }

    /// Whether it can carry atomic operations.
    pub fn has_atomics(&self) -> bool {
        self.limits.atomic_cap != sys::ibv_atomic_cap::IBV_ATOMIC_NONE
    }

    pub(super) fn is_soft_roce(&self) -> bool {
        self.limits.vendor_id == SOFT_ROCE_VENDOR
    }

    pub(super) fn context(&self) -> *mut sys::ibv_context {
        self.context.raw.as_ptr()
    }

    /// The provider's extended operations. rdma-sys's own lookup compares a pointer with a 32-bit mark, so its
    /// `ibv_create_cq_ex` and `ibv_create_qp_ex` always fail.
    pub(super) fn extended(&self) -> *const sys::verbs_context {
        self.context().wrapping_byte_sub(offset_of!(sys::verbs_context, context)).cast()
    }

    /// Reads asynchronous events until one is a CQ's error, and names it.
    pub fn await_cq_error(&self, timeout: Duration) -> Result<String> {
        // SAFETY: the descriptor is open as long as the context.
        let fd = unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) };
        let mut event = sys::ibv_async_event::blank();
        while is_readable(fd, timeout)? {
            // SAFETY: the context is open, the event is acknowledged once, and its name is static.
            unsafe {
                status("ibv_get_async_event", sys::ibv_get_async_event(self.context(), &mut event))?;
                sys::ibv_ack_async_event(&mut event);
                if event.event_type == sys::ibv_event_type::IBV_EVENT_CQ_ERR {
                    return Ok(text(sys::ibv_event_type_str(event.event_type)));
                }
            }
        }
        bail!("no asynchronous event within {timeout:?}")
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Port { number, gid_index, address, .. } = &self.port;
        match self.port.ip() {
            Some(ip) => write!(out, "{} port {number}, GID {gid_index} ({ip})", self.name),
            None => write!(out, "{} port {number}, LID {}", self.name, address.lid),
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever was made in the domain holds this `Device`.
        if unsafe { sys::ibv_dealloc_pd(self.pd.as_ptr()) } == 0 {
            self.account.count(|ia| ia.pd_free += 1);
        }
    }
}

/// Lets mlx5 leave out its locks, unless the user has chosen otherwise. No two threads may then be in a verbs call.
///
/// # Safety
/// The process must have only this thread so far.
pub unsafe fn promise_one_thread() {
    const SETTING: &str = "MLX5_SINGLE_THREADED";
    if env::var_os(SETTING).is_none() {
        // SAFETY: no other thread can be reading the environment.
        unsafe { env::set_var(SETTING, "1") };
    }
}

/// The devices that `selector` allows, each opened when the iterator reaches it.
fn contexts(selector: &Selector) -> Result<impl Iterator<Item = (String, Result<Context>)>> {
    let mut devices = Vec::new();
    let mut count = 0;
    // SAFETY: the list holds `count` devices. It is never freed, so that they stay valid for the iterator.
    unsafe {
        let list = sys::ibv_get_device_list(&mut count);
        for index in 0..if list.is_null() { 0 } else { count as usize } {
            let device = *list.add(index);
            devices.push((text(sys::ibv_get_device_name(device)), device));
        }
    }
    if devices.is_empty() {
        bail!(
            "no RDMA device found; load its driver, or make a software one: rdma link add rxe0 type rxe netdev NIC"
        );
    }
    if let Some(wanted) = &selector.device {
        let names = devices.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", ");
        devices.retain(|(name, _)| name == wanted);
        if devices.is_empty() {
            bail!("no RDMA device is named {wanted:?}; --device may be: {names}");
        }
    }
    let cm = selector.cm;
    Ok(devices.into_iter().map(move |(name, device)| {
        let context = if cm {
            cm_context(&name)
        } else {
            // SAFETY: the device is from the list above.
            created("ibv_open_device", unsafe { sys::ibv_open_device(device) })
                .map(|raw| Context { raw, owned: true })
        };
        (name, context)
    }))
}

fn cm_context(name: &str) -> Result<Context> {
    // SAFETY: the list ends in null, and its contexts outlive it.
    unsafe {
        let list = created("rdma_get_devices", sys::rdma_get_devices(ptr::null_mut()))
            .context("rdma_cm is not available (modprobe rdma_ucm)")?;
        let found = (0..)
            .map_while(|index| NonNull::new(*list.as_ptr().add(index)))
            .find(|context| text(sys::ibv_get_device_name(context.as_ref().device)) == name);
        sys::rdma_free_devices(list.as_ptr());
        found.map(|raw| Context { raw, owned: false }).context("rdma_cm does not know this device")
    }
}

/// A device's limits and its best port.
fn survey(name: &str, context: &Context, selector: &Selector) -> Result<(sys::ibv_device_attr, Port)> {
    let mut limits = sys::ibv_device_attr::blank();
    // SAFETY: the context is open.
    status("ibv_query_device", unsafe { sys::ibv_query_device(context.raw.as_ptr(), &mut limits) })?;
    let mut best = Err(match selector.port {
        Some(port) => anyhow!("there is no port {port}"),
        None => anyhow!("there is no other port"),
    });
    for number in 1..=limits.phys_port_cnt {
        let excepted =
            selector.except.as_ref().is_some_and(|(device, port)| device == name && *port == number);
        if excepted || selector.port.is_some_and(|wanted| wanted != number) {
            continue;
        }
        let port = Port::query(context.raw, number, selector);
        if best.is_err() || port.as_ref().is_ok_and(|port| port.ip().is_some() && port.ip() == selector.near)
        {
            best = port;
        }
    }
    Ok((limits, best?))
}
