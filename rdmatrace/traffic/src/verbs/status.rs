//! How a request ended.

use std::fmt;

use rdma_sys::{self as sys, ibv_wc_status::*};

/// A completion's status. It prints by name and number.
#[derive(Clone, Copy, PartialEq)]
pub struct Status(pub(super) Type);

impl Status {
    pub const SUCCESS: Self = Self(IBV_WC_SUCCESS);
    pub const LOCAL_PROTECTION: Self = Self(IBV_WC_LOC_PROT_ERR);
    pub const FLUSHED: Self = Self(IBV_WC_WR_FLUSH_ERR);
    pub const REMOTE_INVALID_REQUEST: Self = Self(IBV_WC_REM_INV_REQ_ERR);
    pub const REMOTE_ACCESS: Self = Self(IBV_WC_REM_ACCESS_ERR);
    pub const REMOTE_OPERATION: Self = Self(IBV_WC_REM_OP_ERR);
    pub const RETRIES_EXCEEDED: Self = Self(IBV_WC_RETRY_EXC_ERR);
    pub const RNR_RETRIES_EXCEEDED: Self = Self(IBV_WC_RNR_RETRY_EXC_ERR);
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: the library has a static name for any value.
        write!(out, "{} (status {})", unsafe { super::text(sys::ibv_wc_status_str(self.0)) }, self.0)
    }
}
