//! Registered memory.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;
use std::slice;
use std::sync::Arc;

use anyhow::{Context, Result};
use memmap2::{MmapOptions, MmapRaw};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rdma_sys::{self as sys, ibv_access_flags as access};

use super::{Device, Remote, created};

/// What a peer may do to a region, or through a QP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rights {
    None,
    Read,
    All,
}

impl Rights {
    pub(super) fn flags(self, device: &Device) -> u32 {
        let atomic = if device.has_atomics() { access::IBV_ACCESS_REMOTE_ATOMIC.0 } else { 0 };
        access::IBV_ACCESS_LOCAL_WRITE.0
            | match self {
                Self::None => 0,
                Self::Read => access::IBV_ACCESS_REMOTE_READ.0,
                Self::All => access::IBV_ACCESS_REMOTE_READ.0 | access::IBV_ACCESS_REMOTE_WRITE.0 | atomic,
            }
    }
}

/// A part of a region, as a request names it.
#[derive(Clone, Copy)]
pub struct Span<'region> {
    pub(super) sge: sys::ibv_sge,
    region: PhantomData<&'region Region>,
}

impl Span<'_> {
    /// The same memory under a key that was never issued.
    pub fn with_unknown_key(mut self) -> Self {
        self.sge.lkey ^= Remote::KEY_GARBLE;
        self
    }

    /// As many bytes, starting `bytes` later, whether or not the region goes that far.
    ///
    /// Not for inline requests, whose bounds no device checks.
    pub fn shifted(mut self, bytes: u64) -> Self {
        self.sge.addr += bytes;
        self
    }
}

/// Zeroed memory, registered with a device.
pub struct Region {
    raw: NonNull<sys::ibv_mr>,
    lkey: u32,
    memory: MmapRaw,
    device: Arc<Device>,
}

impl Region {
    /// Maps and registers `bytes` of memory.
    pub fn new(device: &Arc<Device>, bytes: usize, rights: Rights) -> Result<Self> {
        let memory: MmapRaw = MmapOptions::new()
            .len(bytes)
            .map_anon()
            .with_context(|| format!("cannot map {bytes} bytes"))?
            .into();
        let flags = rights.flags(device) as i32;
        // SAFETY: the memory is mapped until after `drop` has deregistered it.
        let raw = unsafe { sys::ibv_reg_mr(device.pd.as_ptr(), memory.as_mut_ptr().cast(), bytes, flags) };
        let raw = created("ibv_reg_mr", raw).with_context(|| match getrlimit(Resource::RLIMIT_MEMLOCK) {
            Ok((limit, _)) if limit != RLIM_INFINITY => {
                format!(
                    "cannot register {bytes} bytes, with locked memory limited to {limit} in all (ulimit -l)"
                )
            }
            _ => format!("cannot register {bytes} bytes"),
        })?;
        device.account.count(|ia| {
            ia.mr_reg += 1;
            ia.mr_reg_bytes += bytes as u64;
        });
        // SAFETY: it was just created.
        Ok(Self { raw, lkey: unsafe { raw.as_ref() }.lkey, memory, device: device.clone() })
    }

    /// Its first byte, as a peer names it.
    pub fn remote(&self) -> Remote {
        // SAFETY: it lives as long as we do.
        Remote { address: self.memory.as_ptr() as u64, key: unsafe { self.raw.as_ref() }.rkey }
    }

    /// `length` bytes from `offset`, for a request.
    #[inline]
    pub fn span(&self, offset: usize, length: u32) -> Span<'_> {
        let addr = self.start_of(&(offset..offset + length as usize)) as u64;
        Span { sge: sys::ibv_sge { addr, length, lkey: self.lkey }, region: PhantomData }
    }

    /// The contents of a part for which no request is outstanding.
    pub fn bytes(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the range is within the mapping, and the device writes only where a request tells it to.
        unsafe { slice::from_raw_parts_mut(self.start_of(&range), range.len()) }
    }

    #[inline]
    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.end <= self.memory.len(), "a range must lie within its region");
        self.memory.as_mut_ptr().wrapping_add(range.start)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: we own it. Requests that still name it fail on their key.
        if unsafe { sys::ibv_dereg_mr(self.raw.as_ptr()) } == 0 {
            self.device.account.count(|ia| ia.mr_dereg += 1);
        }
    }
}
