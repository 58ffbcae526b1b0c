//! A fixed run of control calls: every kind of object, some failures, and waits on a completion channel.

use std::ffi::c_void;
use std::time::Duration;
use std::{fs, io, mem, ptr, thread};

use rdma_sys::*;

use crate::device::made;
use crate::{Api, Cq, Device, Op, QpShape};

const SHAPE: QpShape = QpShape { depth: 8, sges: 1, inline_bytes: 0 };
const PAGE_BYTES: usize = 4096;

/// Makes `count` objects, and destroys all but the first.
fn all_but_one<T>(count: usize, make: impl Fn() -> *mut T, destroy: impl Fn(*mut T) -> i32) {
    let objects: Vec<_> = (0..count).map(|_| made(make(), "an object")).collect();
    objects[1..].iter().for_each(|object| assert_eq!(destroy(*object), 0));
}

fn say_errno<T>(call: &str, object: *mut T) {
    let errno = io::Error::last_os_error().raw_os_error().expect("it is the system's");
    assert!(object.is_null(), "{call} succeeded");
    println!("{call} {errno}");
}

impl Device {
    /// Makes 2 PDs, 3 regions of a page, 4 windows, 5 CQs, 6 SRQs, 7 address handles and 8 QPs, and destroys all
    /// but one of each. The QPs share one more CQ.
    pub fn make_and_destroy(&self) {
        let (context, pd, page) = (self.context, self.pd, self.local_addr as *mut c_void);
        let limits = ibv_srq_attr { max_wr: 4, max_sge: 1, srq_limit: 0 };
        let srq = || ibv_srq_init_attr { srq_context: ptr::null_mut(), attr: limits };
        // SAFETY: the context and the PD are alive, the page is in the device's buffer, and each object is
        // destroyed once, after it was seen to exist.
        unsafe {
            all_but_one(2, || ibv_alloc_pd(context), |pd| ibv_dealloc_pd(pd));
            all_but_one(3, || ibv_reg_mr(pd, page, PAGE_BYTES, 1), |mr| ibv_dereg_mr(mr));
            let window = || ibv_alloc_mw(pd, ibv_mw_type::IBV_MW_TYPE_1).unwrap_or(ptr::null_mut());
            all_but_one(4, window, |mw| ibv_dealloc_mw(mw));
            all_but_one(5, || self.create_cq(Api::Classic, 8).raw, |cq| ibv_destroy_cq(cq));
            all_but_one(6, || ibv_create_srq(pd, &mut srq()), |srq| ibv_destroy_srq(srq));
            all_but_one(7, || ibv_create_ah(pd, &mut self.own_address()), |ah| ibv_destroy_ah(ah));
            let cq = self.create_cq(Api::Classic, 8);
            all_but_one(8, || self.create_qp(SHAPE, cq, cq).raw, |qp| ibv_destroy_qp(qp));
        }
    }

    /// Makes three calls that fail, and prints each with its errno.
    pub fn fail(&self) {
        let remote_only = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0 as i32;
        // SAFETY: the context and the PD are alive, and the PD stays so because it holds a region.
        unsafe {
            say_errno("ibv_reg_mr", ibv_reg_mr(self.pd, self.local_addr as _, PAGE_BYTES, remote_only));
            say_errno(
                "ibv_create_cq",
                ibv_create_cq(self.context, i32::MAX, ptr::null_mut(), ptr::null_mut(), 0),
            );
            println!("ibv_dealloc_pd {}", ibv_dealloc_pd(self.pd));
        }
    }

    /// On a CQ and a QP of their own, waits for three completion events, of which only the last has to be slept
    /// for. After each, it polls once with success and twice without.
    pub fn wait_for_events(&self) {
        // SAFETY: the context is open, and each result is checked.
        let (channel, raw) = unsafe {
            let channel = made(ibv_create_comp_channel(self.context), "a completion channel");
            (channel, made(ibv_create_cq(self.context, 8, ptr::null_mut(), channel, 0), "a CQ"))
        };
        let cq = Cq { raw, api: Api::Classic };
        let qp = self.create_qp(SHAPE, cq, cq);
        let post = || qp.post(&[qp.request(Op::Write, &[64]).signaled(true)]).expect("the queue has room");
        // SAFETY: the channel is never destroyed.
        let fd = unsafe { (*channel).fd };
        // The main thread has the process's id, and the file begins with its system call and first argument.
        let is_asleep = || {
            let call = fs::read_to_string("/proc/self/syscall").expect("/proc is mounted");
            call.starts_with(&format!("{} {fd:#x} ", libc::SYS_read))
        };
        for sleeps in [false, false, true] {
            cq.arm();
            thread::scope(|scope| {
                if sleeps {
                    scope.spawn(|| {
                        while !is_asleep() {
                            thread::sleep(Duration::from_millis(5));
                        }
                        post();
                    });
                } else {
                    post();
                    // SAFETY: it is one descriptor.
                    while unsafe {
                        libc::poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, -1)
                    } != 1
                    {}
                }
                // SAFETY: the call fills in two pointers.
                assert_eq!(unsafe { ibv_get_cq_event(channel, &mut mem::zeroed(), &mut ptr::null_mut()) }, 0);
            });
            assert_eq!([(); 3].map(|()| cq.poll::<4>()), [1, 0, 0]);
        }
    }
}
