//! What the probes need of the kernel, of our privileges and of the target.

use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use anyhow::{Error, Result, anyhow, bail};
use procfs::KernelVersion;

use super::programs::GROUPED_PROBES;
use crate::source::capabilities::{
    self, BPF, CHECKPOINT_RESTORE, DAC_OVERRIDE, DAC_READ_SEARCH, PERFMON, SYS_ADMIN, SYS_PTRACE,
};
use crate::source::verbs::process::memory::proc_text;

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

/// Whether the process with this `status` has a shadow stack.
pub fn has_shadow_stack(status: &str) -> bool {
    status_field(status, "x86_Thread_features:").contains("shstk")
}

/// Why a return probe of Linux `version` could end a process. `read` gives a file of its /proc folder.
fn danger(version: KernelVersion, read: impl Fn(&str) -> String) -> Option<&'static str> {
    // The loader gives a program the shadow stack that it asks for some time after the exec.
    let wants_shadow_stack = || {
        read("environ").split('\0').any(|entry| {
            entry.starts_with("GLIBC_TUNABLES=") && entry.contains("SHSTK") && !entry.contains("-SHSTK")
        })
    };
    match (version.major, version.minor, version.patch) {
        (6, 11, _) | (6, 12, ..14) | (6, 13, ..3) if status_field(&read("status"), "Seccomp:") == "2" => {
            Some(
                "has a seccomp filter, which on this kernel can kill it at a return probe: use Linux 6.12.14, 6.13.3 or later, or",
            )
        }
        // Shadow stacks came with 6.6, but a vendor may have put them in an older kernel.
        (major, minor, _)
            if (major, minor) < (6, 11)
                && (has_shadow_stack(&read("status"))
                    || ((major, minor) >= (6, 6) && wants_shadow_stack())) =>
        {
            Some("uses a shadow stack, which return probes break before Linux 6.11: use")
        }
        _ => None,
    }
}

/// Fails if return probes could harm process `pid` as it is now.
pub fn check_returns(pid: u32) -> Result<()> {
    let read = |file: &str| proc_text(pid, file).unwrap_or_default();
    danger(kernel()?.1, read).map_or(Ok(()), |danger| bail!("process {pid} {danger} `--engine passive`"))
}

/// Fails if probes could harm process `pid`, or could not see it.
pub fn check_target(pid: u32) -> Result<()> {
    check_returns(pid)?;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_that_would_end_a_process_refuse_it() {
        let is_refused = |release: &str, file: &str, text: &str| {
            danger(release.parse().unwrap(), |name| if name == file { text.into() } else { String::new() })
                .is_some()
        };
        let releases = ["6.1.0", "6.8.0", "6.11.0", "6.12.13", "6.12.14", "6.13.2", "6.13.3"];
        let refusing = |file, text| {
            releases.into_iter().filter(|release| is_refused(release, file, text)).collect::<Vec<_>>()
        };
        assert_eq!(refusing("status", "Seccomp:\t2\n"), ["6.11.0", "6.12.13", "6.13.2"]);
        assert_eq!(refusing("status", "Seccomp:\t0\nx86_Thread_features:\tshstk \n"), ["6.1.0", "6.8.0"]);
        assert_eq!(refusing("environ", "A=1\0GLIBC_TUNABLES=glibc.cpu.hwcaps=SHSTK\0"), ["6.8.0"]);
        assert_eq!(refusing("environ", "GLIBC_TUNABLES=glibc.cpu.hwcaps=-SHSTK\0"), [""; 0]);
    }
}
