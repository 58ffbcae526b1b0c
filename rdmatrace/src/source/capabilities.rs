//! The capabilities that stand in for root.

use procfs::process::Status;

use super::process::memory::proc_file;

/// A capability's name, and the bits of every capability that grants what it does.
pub type Capability = (&'static str, u64);

pub const SYS_ADMIN: Capability = ("CAP_SYS_ADMIN", 1 << 21);
pub const BPF: Capability = ("CAP_BPF", 1 << 39 | SYS_ADMIN.1);
pub const PERFMON: Capability = ("CAP_PERFMON", 1 << 38 | SYS_ADMIN.1);
pub const CHECKPOINT_RESTORE: Capability = ("CAP_CHECKPOINT_RESTORE", 1 << 40 | SYS_ADMIN.1);
pub const SYS_PTRACE: Capability = ("CAP_SYS_PTRACE", 1 << 19);
pub const SYS_RESOURCE: Capability = ("CAP_SYS_RESOURCE", 1 << 24);
pub const DAC_OVERRIDE: Capability = ("CAP_DAC_OVERRIDE", 1 << 1);
pub const DAC_READ_SEARCH: Capability = ("CAP_DAC_READ_SEARCH", 1 << 2 | DAC_OVERRIDE.1);

/// The names of those of `needed` that this process does not have.
pub fn lacking(needed: &[Capability]) -> Vec<&'static str> {
    let held = proc_file::<Status>(std::process::id(), "status").map_or(0, |status| status.capeff);
    needed.iter().filter(|(_, bits)| held & bits == 0).map(|(name, _)| *name).collect()
}
