//! Puts back a return address that a probe has replaced, for a thread that waits to unwind through that call.

use std::io::IoSlice;

use anyhow::{Context, Result, ensure};
use nix::sys::uio::{RemoteIoVec, process_vm_writev};
use nix::unistd::Pid;
use rdmatrace_common::calls::{Call, UNWIND_PATIENCE_NS};
use zerocopy::IntoBytes;

use crate::source::draft::{Draft, monotonic_ns};
use crate::source::verbs::probes::has_shadow_stack;
use crate::source::verbs::process::memory::{Memory, proc_text};

/// Answers the unwinder's probe. That call's return is then not seen.
pub fn restore(memory: &Memory, draft: &mut Draft, call: &Call) -> Result<()> {
    let [address, trampoline, ..] = call.arguments;
    let detail =
        format!("in process {}, an exception was thrown inside a verbs call, which is not counted", call.pid);
    draft.world.health.miss("unwound", detail);
    ensure!(
        !has_shadow_stack(&proc_text(call.pid, "status")?),
        "an exception cannot pass a probe on a shadow stack"
    );
    let mut found = 0_u64;
    memory.read_into(call.address, &mut found);
    // Once the thread has given up waiting, that place may hold anything.
    if found == trampoline && monotonic_ns() < call.returned_ns + UNWIND_PATIENCE_NS / 2 {
        let place = RemoteIoVec { base: call.address as usize, len: size_of_val(&address) };
        process_vm_writev(Pid::from_raw(call.tid as i32), &[IoSlice::new(address.as_bytes())], &[place])
            .context("cannot let an exception pass")?;
    }
    Ok(())
}
