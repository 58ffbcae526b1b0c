//! The data path, through either API.

use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::ptr;

use clap::ValueEnum;
use rdma_sys::*;

use crate::device::Device;

/// The two ways of posting and polling.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Api {
    /// ibv_post_send and ibv_poll_cq
    Classic,
    /// ibv_wr_* and ibv_start_poll
    Wr,
}

/// What a request does.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Op {
    Send = ibv_wr_opcode::IBV_WR_SEND,
    SendImm = ibv_wr_opcode::IBV_WR_SEND_WITH_IMM,
    Write = ibv_wr_opcode::IBV_WR_RDMA_WRITE,
    WriteImm = ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
    Read = ibv_wr_opcode::IBV_WR_RDMA_READ,
    CmpSwap = ibv_wr_opcode::IBV_WR_ATOMIC_CMP_AND_SWP,
    FetchAdd = ibv_wr_opcode::IBV_WR_ATOMIC_FETCH_AND_ADD,
}

/// A request for the send queue.
#[derive(Clone)]
pub struct Request {
    op: Op,
    pieces: Vec<ibv_sge>,
    flags: u32,
}

impl Request {
    /// Asks for a completion, or not.
    pub fn signaled(self, wanted: bool) -> Self {
        Self { flags: self.flags | if wanted { ibv_send_flags::IBV_SEND_SIGNALED.0 } else { 0 }, ..self }
    }

    /// Has the payload copied into the request.
    pub fn inline(self) -> Self {
        Self { flags: self.flags | ibv_send_flags::IBV_SEND_INLINE.0, ..self }
    }
}

/// A completion queue.
#[derive(Clone, Copy)]
pub struct Cq {
    pub(crate) raw: *mut ibv_cq,
    pub(crate) api: Api,
}

/// A queue pair.
pub struct Qp {
    pub(crate) raw: *mut ibv_qp,
    pub(crate) device: Device,
    pub send_cq: Cq,
    pub recv_cq: Cq,
}

// SAFETY: providers lock their queues.
unsafe impl Sync for Qp {}

impl Cq {
    /// Polls once, for at most `MOST` completions, which must be successes. How many there were.
    #[inline]
    pub fn poll<const MOST: usize>(self) -> usize {
        let check = |status: u32| assert_eq!(status, ibv_wc_status::IBV_WC_SUCCESS, "a request failed");
        // SAFETY: the CQ is alive and was made for this API; only completions that were returned are read.
        unsafe {
            if self.api == Api::Classic {
                let mut completions = [const { MaybeUninit::<ibv_wc>::uninit() }; MOST];
                let found = ibv_poll_cq(self.raw, MOST as i32, completions.as_mut_ptr().cast()) as usize;
                completions[..found].iter().for_each(|completion| check((*completion.as_ptr()).status));
                return found;
            }
            let cq = self.raw.cast::<ibv_cq_ex>();
            if ibv_start_poll(cq, &mut mem::zeroed()) != 0 {
                return 0;
            }
            let mut found = 1;
            check((*cq).status);
            while found < MOST && ibv_next_poll(cq) == 0 {
                check((*cq).status);
                found += 1;
            }
            ibv_end_poll(cq);
            found
        }
    }

    /// Destroys it. No copy may be used again.
    pub fn destroy(self) {
        // SAFETY: the CQ is alive.
        assert_eq!(unsafe { ibv_destroy_cq(self.raw) }, 0, "cannot destroy the CQ");
    }

    /// Asks for an event at the next completion.
    pub fn arm(self) {
        // SAFETY: the CQ is alive.
        assert_eq!(unsafe { ibv_req_notify_cq(self.raw, 0) }, 0, "cannot arm the CQ");
    }
}

/// Links `list`, and posts it. On a refusal, how many requests went in.
fn post_linked<T>(
    list: &mut [T],
    next: impl Fn(&mut T) -> &mut *mut T,
    post: impl FnOnce(*mut T, *mut *mut T) -> i32,
) -> Result<(), usize> {
    let mut first = ptr::null_mut();
    for request in list.iter_mut().rev() {
        *next(request) = first;
        first = request;
    }
    let mut refused = ptr::null_mut();
    if post(first, &mut refused) == 0 {
        Ok(())
    } else {
        Err((refused.addr() - first.addr()) / size_of::<T>())
    }
}

impl Qp {
    /// Its QP number.
    pub fn number(&self) -> u32 {
        // SAFETY: the QP is alive.
        unsafe { (*self.raw).qp_num }
    }

    /// Destroys it.
    pub fn destroy(self) {
        // SAFETY: the QP is alive, and this was its only handle.
        assert_eq!(unsafe { ibv_destroy_qp(self.raw) }, 0, "cannot destroy the QP");
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The words of this extended QP, of its send CQ and of its context.
    pub fn images(&self) -> [Vec<u64>; 3] {
        fn words<T>(object: *const T) -> Vec<u64> {
            // SAFETY: the objects are alive, and are at least as long as their public parts.
            unsafe { std::slice::from_raw_parts(object.cast(), size_of::<T>() / 8) }.to_vec()
        }
        let context = self.device.context.wrapping_byte_sub(mem::offset_of!(verbs_context, context));
        [
            words::<ibv_qp_ex>(self.raw.cast()),
            words::<ibv_cq_ex>(self.send_cq.raw.cast()),
            words::<verbs_context>(context.cast()),
        ]
    }

    /// An unsignaled request with one SGE for each of `lengths`.
    pub fn request(&self, op: Op, lengths: &[u32]) -> Request {
        Request { op, pieces: self.pieces(lengths), flags: 0 }
    }

    fn pieces(&self, lengths: &[u32]) -> Vec<ibv_sge> {
        let Device { local_addr: addr, lkey, .. } = self.device;
        lengths.iter().map(|&length| ibv_sge { addr, length, lkey }).collect()
    }

    /// Posts one list of receives, each with an SGE for each of its lengths. On a refusal, how many went in.
    pub fn post_receives(&self, receives: &[Vec<u32>]) -> Result<(), usize> {
        let mut pieces: Vec<Vec<ibv_sge>> = receives.iter().map(|lengths| self.pieces(lengths)).collect();
        let receive = |sges: &mut Vec<ibv_sge>| ibv_recv_wr {
            wr_id: 0,
            next: ptr::null_mut(),
            sg_list: sges.as_mut_ptr(),
            num_sge: sges.len() as i32,
        };
        let mut list: Vec<ibv_recv_wr> = pieces.iter_mut().map(receive).collect();
        // SAFETY: the QP is alive, and the list and its SGEs outlive the call.
        post_linked(&mut list, |wr| &mut wr.next, |first, bad| unsafe { ibv_post_recv(self.raw, first, bad) })
    }

    /// Posts one list or batch. On a refusal, how many requests went in.
    pub fn post(&self, requests: &[Request]) -> Result<(), usize> {
        self.poster(requests)(self)
    }

    /// Prepares `requests`, so that posting them again and again, on any QP, costs only the verbs calls.
    pub fn poster(&self, requests: &[Request]) -> impl FnMut(&Self) -> Result<(), usize> {
        let mut list: Vec<ibv_send_wr> = requests.iter().map(|request| self.classic(request)).collect();
        move |qp| {
            let outcome = match qp.send_cq.api {
                // SAFETY: the QP is alive, and the list and its SGEs outlive the call.
                Api::Classic => post_linked(
                    &mut list,
                    |wr| &mut wr.next,
                    |first, bad| unsafe { ibv_post_send(qp.raw, first, bad) },
                ),
                // SAFETY: `build` has begun a batch.
                Api::Wr => (unsafe { ibv_wr_complete(qp.build(requests)) } == 0).then_some(()).ok_or(0),
            };
            if let Some(drain) = qp.device.drain_by_hand {
                // SAFETY: the device was opened for one thread.
                unsafe { drain(qp.number()) };
            }
            outcome
        }
    }

    /// Builds a batch, and throws it away.
    pub fn abort(&self, requests: &[Request]) {
        // SAFETY: `build` has begun a batch.
        unsafe { ibv_wr_abort(self.build(requests)) }
    }

    fn classic(&self, request: &Request) -> ibv_send_wr {
        let Device { remote_addr, rkey, .. } = self.device;
        ibv_send_wr {
            sg_list: request.pieces.as_ptr().cast_mut(),
            num_sge: request.pieces.len() as i32,
            opcode: request.op as u32,
            send_flags: request.flags,
            wr: match request.op {
                Op::CmpSwap | Op::FetchAdd => {
                    wr_t { atomic: atomic_t { remote_addr, compare_add: 1, swap: 0, rkey } }
                }
                _ => wr_t { rdma: rdma_t { remote_addr, rkey } },
            },
            // SAFETY: zeroes are valid for the rest.
            ..unsafe { mem::zeroed() }
        }
    }

    /// Begins a batch and adds `requests` to it.
    #[inline]
    fn build(&self, requests: &[Request]) -> *mut ibv_qp_ex {
        assert!(self.send_cq.api == Api::Wr, "only ibv_wr_* has batches");
        let (qp, Device { remote_addr, rkey, .. }) = (self.raw.cast::<ibv_qp_ex>(), self.device);
        let buffer =
            |sge: &ibv_sge| ibv_data_buf { addr: sge.addr as *mut c_void, length: sge.length as usize };
        // SAFETY: the QP is alive and was made with every builder, and the pieces lie in the device's buffer.
        unsafe {
            ibv_wr_start(qp);
            for request in requests {
                // It is the setter that makes a request inline, but Debian's librxe wants the flag as well.
                let plain = request.flags & !ibv_send_flags::IBV_SEND_INLINE.0;
                (*qp).wr_flags = if self.device.is_soft_roce { request.flags } else { plain };
                let is_inline = plain != request.flags;
                match request.op {
                    Op::Send => ibv_wr_send(qp),
                    Op::SendImm => ibv_wr_send_imm(qp, 0),
                    Op::Write => ibv_wr_rdma_write(qp, rkey, remote_addr),
                    Op::WriteImm => ibv_wr_rdma_write_imm(qp, rkey, remote_addr, 0),
                    Op::Read => ibv_wr_rdma_read(qp, rkey, remote_addr),
                    Op::CmpSwap => ibv_wr_atomic_cmp_swp(qp, rkey, remote_addr, 1, 0),
                    Op::FetchAdd => ibv_wr_atomic_fetch_add(qp, rkey, remote_addr, 1),
                }
                match (is_inline, request.pieces.as_slice()) {
                    (false, [only]) => ibv_wr_set_sge(qp, only.lkey, only.addr, only.length),
                    (false, pieces) => ibv_wr_set_sge_list(qp, pieces.len(), pieces.as_ptr()),
                    (true, [only]) => ibv_wr_set_inline_data(qp, buffer(only).addr, buffer(only).length),
                    (true, pieces) => {
                        let buffers: Vec<ibv_data_buf> = pieces.iter().map(buffer).collect();
                        ibv_wr_set_inline_data_list(qp, buffers.len(), buffers.as_ptr());
                    }
                }
            }
        }
        qp
    }

    /// For another tracer: the name, file and file offset of each function on the way of a write.
    pub fn provider_functions(&self) -> Vec<(&'static str, String, usize)> {
        let locate = |(name, function): (&'static str, Option<*const c_void>)| {
            let function = function.expect("the provider has the function");
            // SAFETY: dladdr fills the structure in, with a name that lasts as long as the library.
            unsafe {
                let mut library: libc::Dl_info = mem::zeroed();
                assert_ne!(libc::dladdr(function, &mut library), 0, "{name} is in no library");
                let file = std::ffi::CStr::from_ptr(library.dli_fname).to_string_lossy().into_owned();
                (name, file, function.addr() - library.dli_fbase.addr())
            }
        };
        // SAFETY: the objects are alive, and are read as extended ones only if they were made so.
        let functions = unsafe {
            if self.send_cq.api == Api::Classic {
                let ops = &(*(*self.raw).context).ops;
                vec![("post_send", ops.post_send.map(|f| f as _)), ("poll_cq", ops.poll_cq.map(|f| f as _))]
            } else {
                let (qp, cq) = (&*self.raw.cast::<ibv_qp_ex>(), &*self.send_cq.raw.cast::<ibv_cq_ex>());
                vec![
                    ("wr_rdma_write", qp.wr_rdma_write.map(|f| f as _)),
                    ("wr_set_sge", qp.wr_set_sge.map(|f| f as _)),
                    ("wr_complete", qp.wr_complete.map(|f| f as _)),
                    ("start_poll", cq.start_poll.map(|f| f as _)),
                ]
            }
        };
        functions.into_iter().map(locate).collect()
    }
}
