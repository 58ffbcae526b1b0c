//! Reads the requests of a call to ibv_post_send.
//!
//! A read of the target costs more than all the counting of a request. Programs fill one array again and again, so
//! what was the list in the thread's last call is copied in one go.

use rdmatrace_common::calls::List;
use rdmatrace_common::count::{Engine, bounded_get};
use rdmatrace_common::verbs::{SEND_WR_BYTES, SendWr};

use crate::engine::{Probe, copy};

/// A call begins with the list at `address`.
#[inline(always)]
pub fn begin(list: &List, address: u64) {
    let len = if list.address.get() == address { list.len.get().min(list.requests.len() as u64) } else { 0 };
    let is_copied =
        len > 1 && copy(list.requests.as_ptr().cast_mut(), (len * SEND_WR_BYTES) as usize, address);
    list.copied.set(if is_copied { len } else { 0 });
    list.address.set(address);
    list.len.set(0);
}

/// The request at `address`, which has `position` in the list.
#[inline(always)]
pub fn read(list: &List, position: u64, address: u64) -> Option<SendWr> {
    let is_in_array =
        position == list.len.get() && address == list.address.get().wrapping_add(position * SEND_WR_BYTES);
    if is_in_array {
        list.len.set(position + 1);
    }
    match bounded_get(&list.requests, position as usize)
        .filter(|_| is_in_array && position < list.copied.get())
    {
        // SAFETY: a request starts with a `SendWr`, which takes any bytes, and only this thread uses its list.
        Some(copied) => Some(unsafe { copied.as_ptr().cast::<SendWr>().read() }),
        None => Probe::UNTIMED.read(address),
    }
}
