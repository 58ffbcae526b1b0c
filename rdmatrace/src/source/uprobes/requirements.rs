//! What the probes need of the kernel, of our privileges and of the target.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use anyhow::{Error, Result, anyhow, bail};
use procfs::KernelVersion;

use super::programs::GROUPED_PROBES;
use crate::source::capabilities::{
    self, BPF, CHECKPOINT_RESTORE, DAC_OVERRIDE, DAC_READ_SEARCH, PERFMON, SYS_ADMIN, SYS_PTRACE,
};
use crate::source::process::memory::proc_text;

/// The oldest kernel that may have all that we use, through its vendor's backports.
const OLDEST: KernelVersion = KernelVersion { major: 5, minor: 14, patch: 0 };
/// The oldest that is known to.
const SUPPORTED: KernelVersion = KernelVersion { major: 6, minor: 1, patch: 0 };
/// The inode of the host's PID namespace.
const HOST_PID_NS: u64 = 0xefff_fffc;

/// The running kernel's release and version.
pub(super) fn kernel() -> Result<(String, KernelVersion)> {
    let release = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    let version =
        release.parse().map_err(|error| anyhow!("cannot read the kernel's release {release}: {error}"))?;
    Ok((release, version))
}

fn too_old(release: &str) -> Error {
    anyhow!("Linux {release} is too old to trace verbs calls: use 6.1 or later, or `--engine passive`")
}

/// Fails if the kernel is certainly too old.
pub fn check_kernel() -> Result<()> {
    let (release, version) = kernel()?;
    if version < OLDEST { Err(too_old(&release)) } else { Ok(()) }
}

/// Names the capabilities that we lack, now that the kernel has refused us with `error`.
fn not_allowed(error: &Error, version: KernelVersion) -> Error {
    let mut lacking = capabilities::lacking(if version >= GROUPED_PROBES {
        &[BPF, PERFMON, SYS_PTRACE, CHECKPOINT_RESTORE, DAC_READ_SEARCH]
    } else {
        // Probes go through a mount of tracefs there.
        &[SYS_ADMIN, SYS_PTRACE, DAC_OVERRIDE]
    })
    .join(", ");
    if version >= GROUPED_PROBES && !capabilities::lacking(&[DAC_OVERRIDE]).is_empty() {
        let comma = if lacking.is_empty() { "" } else { ", " };
        lacking += &format!("{comma}CAP_DAC_OVERRIDE (inline engine only)");
    }
    if lacking.is_empty() {
        anyhow!(
            "{error:#}: a locked-down kernel, a security module or a container forbids it: run rdmatrace as the \
             host's root, or use `--engine passive`"
        )
    } else if nix::unistd::geteuid().is_root() {
        anyhow!(
            "tracing verbs calls needs {lacking}, which root lacks here: grant that, or use `--engine passive`"
        )
    } else {
        anyhow!(
            "tracing verbs calls needs root, or else {lacking}: run it with sudo, or use `--engine passive`"
        )
    }
}

/// A failure to load or attach, as a sentence with the remedy where the cause is a usual one.
pub fn explain(error: Error) -> Error {
    let denied = |cause: &(dyn std::error::Error + 'static)| {
        let raw = cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error);
        let errno = raw.or(cause.downcast_ref::<nix::Error>().map(|errno| *errno as i32));
        matches!(errno, Some(libc::EPERM | libc::EACCES))
    };
    log::debug!("{error:#}");
    match kernel() {
        Ok((_, version)) if error.chain().any(denied) => not_allowed(&error, version),
        Ok((release, version)) if version < SUPPORTED => too_old(&release),
        _ => error,
    }
}

/// The device and inode of our PID namespace, unless that is the host's.
pub(super) fn pid_namespace() -> Result<Option<(u64, u64)>> {
    let namespace = fs::metadata("/proc/self/ns/pid")?;
    Ok((namespace.ino() != HOST_PID_NS).then_some((namespace.dev(), namespace.ino())))
}

/// The value after `name` in the text of a /proc/PID/status; empty if it has none.
pub fn status_field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default().trim()
}

/// Fails if probes could not see process `pid`.
pub fn check_target(pid: u32) -> Result<()> {
    let status = proc_text(pid, "status")?;
    if status_field(&status, "State:").starts_with('Z') {
        bail!(
            "the main thread of process {pid} has exited, and probes are bound to it: use `--engine passive`"
        );
    } else if status_field(&status, "NSpid:").contains('\t') && pid_namespace()?.is_some() {
        bail!("process {pid} is in a PID namespace below ours: run rdmatrace in that one, or in the host's");
    }
    Ok(())
}
