//! The compiled objects that the tracer carries: its two eBPF objects and the inline engine's wrappers.

use anyhow::{Result, ensure};
use rdmatrace_common::FINGERPRINT;

/// The uprobes, the gate and the exec tracepoint.
pub static PROBES: &[u8] = aya::include_bytes_aligned!("../../objects/probes.bpf.o");
/// The kprobes on the RDMA modules.
pub static KERNEL: &[u8] = aya::include_bytes_aligned!("../../objects/kernel.bpf.o");
/// The wrappers.
pub static WRAPPERS: &[u8] = aya::include_bytes_aligned!("../../objects/wrappers.so");

/// Fails if `object` was built from other layouts than the tracer, which would then misread its memory.
pub fn check(object: &[u8]) -> Result<()> {
    ensure!(
        memchr::memmem::find(object, &FINGERPRINT).is_some(),
        "this rdmatrace was built with stale embedded objects: run `cargo xtask ebpf`, and build it again"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_object_is_current_and_one_of_other_sources_is_refused() {
        for object in [PROBES, KERNEL, WRAPPERS] {
            check(object).unwrap();
            let mut stale = object.to_vec();
            memchr::memmem::find_iter(object, &FINGERPRINT).for_each(|at| stale[at] ^= 1);
            assert!(check(&stale).unwrap_err().to_string().contains("cargo xtask ebpf"));
        }
    }
}
