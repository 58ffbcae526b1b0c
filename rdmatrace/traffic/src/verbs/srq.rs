//! Shared receive queues.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use rdma_sys as sys;

use super::post::post_receives;
use super::{Blank, Device, Span, created};
use crate::ledger::{Line, SrqCounters};

/// A shared receive queue.
pub struct Srq {
    pub(super) raw: NonNull<sys::ibv_srq>,
    counters: RefCell<SrqCounters>,
    line: Line,
    device: Arc<Device>,
}

impl Srq {
    /// Creates a queue for `depth` receives.
    pub fn new(device: &Arc<Device>, depth: u32) -> Result<Rc<Self>> {
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 };
        let mut wanted = sys::ibv_srq_init_attr { attr, ..Blank::blank() };
        // SAFETY: the domain lives as long as the device.
        let raw = created("ibv_create_srq", unsafe { sys::ibv_create_srq(device.pd.as_ptr(), &mut wanted) })
            .with_context(|| format!("cannot use --srq on {}", device.name))?;
        let line = device.account.srq_created();
        Ok(Rc::new(Self { raw, counters: RefCell::default(), line, device: device.clone() }))
    }

    /// Posts buffers, each with its `wr_id`.
    pub fn post_recv<'a>(&self, buffers: impl Iterator<Item = (u64, Span<'a>)>) -> Result<()> {
        let counters = &mut *self.counters.borrow_mut();
        let tally = (&mut counters.post_srq_recv, &mut counters.post_srq_recv_bytes);
        post_receives("ibv_post_srq_recv", buffers, tally, |list, refused| {
            // SAFETY: the queue is alive, and the list is for the length of the call.
            unsafe { sys::ibv_post_srq_recv(self.raw.as_ptr(), list, refused) }
        })
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        // SAFETY: each of its QPs holds it.
        let destroyed = unsafe { sys::ibv_destroy_srq(self.raw.as_ptr()) } == 0;
        self.device.account.srq_closed(self.line, self.counters.take(), destroyed);
    }
}
