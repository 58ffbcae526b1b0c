//! Completion queues, polled through either API.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::time::TimeSpec;
use rdma_sys::{self as sys, ibv_create_cq_wc_flags as fields, ibv_wc_opcode::*, ibv_wc_status::*};

use super::{Blank, Device, Status, created, status};
use crate::ledger::{CqCounters, Line};
use crate::workload::{Api, Op};

const POLL_BATCH: usize = 128;

/// One polled completion.
#[repr(transparent)]
pub struct Completion(sys::ibv_wc);

impl Completion {
    /// The `wr_id` of its request.
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// How it ended.
    pub fn status(&self) -> Status {
        Status(self.0.status)
    }

    /// The QP of a receive.
    pub fn qp_num(&self) -> u32 {
        self.0.qp_num
    }

    /// The length of a successful receive, with a datagram's header area.
    pub fn bytes(&self) -> u32 {
        self.0.byte_len
    }

    /// What the peer did to cause a successful receive.
    pub fn cause(&self) -> Op {
        match self.0.opcode {
            IBV_WC_RECV_RDMA_WITH_IMM => Op::WriteImm,
            _ if self.0.wc_flags & sys::ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0 => Op::SendImm,
            _ => Op::Send,
        }
    }
}

/// Room for the completions of one poll.
pub struct Completions([Completion; POLL_BATCH]);

impl Completions {
    /// A poll that returns fewer has emptied the queue.
    pub const CAPACITY: usize = POLL_BATCH;
}

impl Default for Completions {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Completion(Blank::blank())))
    }
}

/// Which work queues feed a CQ.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Send,
    Receive,
}

struct EventChannel(NonNull<sys::ibv_comp_channel>);

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: its only CQ is gone, or was never made.
        unsafe { sys::ibv_destroy_comp_channel(self.0.as_ptr()) };
    }
}

/// A completion queue, with a completion channel of its own if it reports events.
pub struct Cq {
    pub(super) raw: NonNull<sys::ibv_cq>,
    pub(super) api: Api,
    direction: Direction,
    channel: Option<EventChannel>,
    armed: Cell<bool>,
    counters: RefCell<CqCounters>,
    line: Line,
    pub(super) device: Arc<Device>,
}

impl Cq {
    /// Creates a queue of at least `entries`.
    pub fn new(
        device: &Arc<Device>,
        entries: u32,
        api: Api,
        direction: Direction,
        events: bool,
    ) -> Result<Rc<Self>> {
        let context = device.context();
        // SAFETY: the context is open.
        let channel = events
            .then(|| created("ibv_create_comp_channel", unsafe { sys::ibv_create_comp_channel(context) }));
        let channel = channel.transpose().context("cannot use --events")?.map(EventChannel);
        let raw_channel = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.0.as_ptr());
        let raw = match api {
            // SAFETY: the context is open, and the channel is its own or null.
            Api::Classic => created("ibv_create_cq", unsafe {
                sys::ibv_create_cq(context, entries as i32, ptr::null_mut(), raw_channel, 0)
            }),
            Api::Extended => {
                let mut wanted =
                    sys::ibv_cq_init_attr_ex { cqe: entries, channel: raw_channel, ..Blank::blank() };
                if direction == Direction::Receive {
                    wanted.wc_flags =
                        (fields::IBV_WC_EX_WITH_BYTE_LEN.0 | fields::IBV_WC_EX_WITH_QP_NUM.0).into();
                }
                // SAFETY: every context since rdma-core 17 is the tail of a `verbs_context`.
                let create = unsafe { (*device.extended()).create_cq_ex }.context("no ibv_create_cq_ex")?;
                // SAFETY: as for the classic call. An extended CQ begins with the classic one.
                created("ibv_create_cq_ex", unsafe { create(context, &mut wanted) }).map(NonNull::cast)
            }
        };
        let raw =
            raw.with_context(|| format!("cannot create a CQ of {entries} entries on {}", device.name))?;
        let (line, device) = (device.account.cq_created(), device.clone());
        Ok(Rc::new(Self {
            raw,
            api,
            direction,
            channel,
            armed: false.into(),
            counters: RefCell::default(),
            line,
            device,
        }))
    }

    /// The entries that it really has.
    pub fn capacity(&self) -> u32 {
        // SAFETY: it lives as long as we do.
        unsafe { self.raw.as_ref() }.cqe as u32
    }

    /// Takes completions, as many as there are and as fit.
    #[inline]
    pub fn poll<'room>(&self, room: &'room mut Completions) -> Result<&'room [Completion]> {
        let room = &mut room.0;
        let found = match self.api {
            Api::Classic => {
                // SAFETY: `Completion` is an `ibv_wc`, and there is room for as many as we ask for.
                let found = unsafe {
                    sys::ibv_poll_cq(self.raw.as_ptr(), POLL_BATCH as i32, room.as_mut_ptr().cast())
                };
                ensure!(found >= 0, "ibv_poll_cq returned {found}");
                self.count_poll(found as usize)
            }
            // In librxe 44, ending a poll after an `ibv_next_poll` that found nothing skips the next completion. Later
            // releases need that end. Taking one completion at a time suits both.
            Api::Extended if self.device.is_soft_roce() => {
                let mut found = 0;
                while found < POLL_BATCH && self.count_poll(self.poll_extended(&mut room[found..=found])?) > 0
                {
                    found += 1;
                }
                found
            }
            Api::Extended => self.count_poll(self.poll_extended(room)?),
        };
        Ok(&room[..found])
    }

    #[inline]
    fn count_poll(&self, found: usize) -> usize {
        let mut counters = self.counters.borrow_mut();
        counters.polls += 1;
        counters.polls_found += u64::from(found > 0);
        counters.polls_empty += u64::from(found == 0);
        counters.completions += found as u64;
        found
    }

    fn poll_extended(&self, room: &mut [Completion]) -> Result<usize> {
        let cq = self.raw.as_ptr().cast::<sys::ibv_cq_ex>();
        // SAFETY: the CQ is extended. We read only fields that it was made with, between a start that succeeded and
        // its end.
        unsafe {
            match sys::ibv_start_poll(cq, &mut sys::ibv_poll_cq_attr { comp_mask: 0 }) {
                libc::ENOENT => return Ok(0),
                other => status("ibv_start_poll", other)?,
            }
            let (mut found, mut next) = (0, 0);
            while next == 0 {
                let completion = &mut room[found].0;
                completion.wr_id = (*cq).wr_id;
                completion.status = (*cq).status;
                if self.direction == Direction::Receive {
                    completion.qp_num = sys::ibv_wc_read_qp_num(cq);
                    if completion.status == IBV_WC_SUCCESS {
                        completion.opcode = sys::ibv_wc_read_opcode(cq);
                        completion.byte_len = sys::ibv_wc_read_byte_len(cq);
                        completion.wc_flags = sys::ibv_wc_read_wc_flags(cq);
                    }
                }
                found += 1;
                next = if found == room.len() { libc::ENOENT } else { sys::ibv_next_poll(cq) };
            }
            sys::ibv_end_poll(cq);
            if next != libc::ENOENT {
                status("ibv_next_poll", next)?;
            }
            Ok(found)
        }
    }

    /// Asks for an event at the next completion. True if that is a new request: a completion may have slipped in
    /// before it, so the caller must poll again before it waits.
    pub fn arm(&self) -> Result<bool> {
        if self.channel.is_none() || self.armed.replace(true) {
            return Ok(false);
        }
        // SAFETY: it lives as long as we do.
        status("ibv_req_notify_cq", unsafe { sys::ibv_req_notify_cq(self.raw.as_ptr(), 0) })?;
        self.counters.borrow_mut().arms += 1;
        Ok(true)
    }

    fn take_event(&self, channel: &EventChannel) -> Result<()> {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and its one event is acknowledged on the CQ that it names.
        unsafe {
            status("ibv_get_cq_event", sys::ibv_get_cq_event(channel.0.as_ptr(), &mut cq, &mut context))?;
            sys::ibv_ack_cq_events(cq, 1);
        }
        self.armed.set(false);
        let mut counters = self.counters.borrow_mut();
        counters.waits += 1;
        counters.events += 1;
        Ok(())
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: each of its QPs holds it, and each event was acknowledged.
        let destroyed = unsafe { sys::ibv_destroy_cq(self.raw.as_ptr()) } == 0;
        self.device.account.cq_closed(self.line, self.counters.take(), destroyed);
    }
}

/// Sleeps until one of `cqs` has an event (which is taken), `socket` is readable, a signal comes, or `timeout` ends.
pub fn wait(cqs: [Option<&Cq>; 2], socket: Option<BorrowedFd>, timeout: Duration) -> Result<()> {
    let channels = cqs.map(|cq| cq.and_then(|cq| Some((cq, cq.channel.as_ref()?))));
    // SAFETY: each channel lives as long as its CQ.
    let [first, second] =
        channels.map(|channel| channel.map(|(_, channel)| unsafe { channel.0.as_ref() }.fd));
    let mut watched = [first, second, socket.map(|socket| socket.as_raw_fd())].map(|fd| libc::pollfd {
        fd: fd.unwrap_or(-1),
        events: libc::POLLIN,
        revents: 0,
    });
    // SAFETY: the length is the array's. A failure leaves `revents` at 0, which reads as a timeout.
    unsafe {
        libc::ppoll(watched.as_mut_ptr(), watched.len() as _, TimeSpec::from(timeout).as_ref(), ptr::null())
    };
    for (channel, watched) in channels.into_iter().zip(watched) {
        if let Some((cq, channel)) = channel.filter(|_| watched.revents != 0) {
            cq.take_event(channel)?;
        }
    }
    Ok(())
}
