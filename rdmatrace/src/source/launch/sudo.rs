//! Gives a command back what sudo took from its caller: the identity, the environment, the limits and the umask.
//!
//! The command runs as the caller, so none of that gives it more than it would have had without sudo.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::Write;
use std::{env, iter, process};

use anyhow::Result;
use nix::sys::stat::Mode;
use nix::unistd::Gid;
use procfs::process::{Process, Stat, Status};

use super::inherited::{Inherited, limits_of};
use crate::os::stream::stderr;
use crate::os::sudo_user::SudoUser;
use crate::source::capabilities;
use crate::source::process_env::file;

/// The variables that sudo sets by itself, besides those that begin with `SUDO_`.
const SUDOS_OWN: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "MAIL", "TERM", "LANG"];
/// The variables by which MPI launchers name a descriptor that a rank inherits. sudo closes those.
const DESCRIPTORS: [&str; 2] = ["PMI_FD", "MPICH_PMI_FD"];

/// The processes around the sudo that ran us.
struct Ancestry {
    /// What it ran: we, or an ancestor of ours.
    command: Process,
    /// The first of its own processes, whose environment is still the caller's.
    sudo: Process,
    /// The caller's process that started it; none if a launcher of another user did.
    shell: Option<Process>,
}

fn ancestry(caller: SudoUser) -> Option<Ancestry> {
    let parent = |child: &Process| Process::new(file::<Stat>(child, "stat")?.ppid).ok();
    let is_sudo = |process: &Process| file::<Stat>(process, "stat").is_some_and(|stat| stat.comm == "sudo");
    let mut line = iter::successors(Process::myself().ok(), parent).peekable();
    let command = iter::from_fn(|| line.next_if(|process| !is_sudo(process))).last()?;
    let sudo = iter::from_fn(|| line.next_if(is_sudo)).last()?;
    let is_callers = |process: &Process| {
        file::<Status>(process, "status").is_some_and(|it| it.ruid == caller.uid.as_raw())
    };
    is_callers(&sudo).then(|| Ancestry { command, sudo, shell: line.next().filter(is_callers) })
}

/// The caller's environment, with what was set on purpose since, as by `sudo NAME=VALUE`.
fn environment(ancestry: &Ancestry) -> Option<HashMap<OsString, OsString>> {
    let (mut callers, from_sudo) = (ancestry.sudo.environ().ok()?, ancestry.command.environ().ok()?);
    let is_sudos_own = |name: &str| SUDOS_OWN.contains(&name) || name.starts_with("SUDO_");
    callers.extend(env::vars_os().filter(|(name, value)| {
        from_sudo.get(name) != Some(value) || !name.to_str().is_some_and(is_sudos_own)
    }));
    Some(callers)
}

/// Sets `command` and `inherited` up to run as `caller`, and says what cannot be had back.
pub fn undo(caller: SudoUser, command: &mut process::Command, inherited: &mut Inherited) -> Result<()> {
    let (ancestry, account, mut lost) = (ancestry(caller), caller.account()?, Vec::new());
    let mut groups: Vec<Gid> =
        iter::once(caller.gid).chain(account.iter().flat_map(|it| it.groups.clone())).collect();
    match ancestry.as_ref().and_then(environment) {
        Some(callers) => {
            lost.extend(
                DESCRIPTORS
                    .iter()
                    .any(|name| callers.contains_key(name.as_ref() as &std::ffi::OsStr))
                    .then_some("PMI descriptor"),
            );
            command.env_clear().envs(callers);
        }
        None => {
            lost.push("environment");
            if let Some(account) = &account {
                command.env("HOME", &account.home).env("USER", &account.name).env("LOGNAME", &account.name);
            }
        }
    }
    let of_shell = |Ancestry { sudo, shell, .. }: Ancestry| {
        let shell = shell?;
        Some((file::<Status>(&shell, "status")?, limits_of(shell.pid)?, limits_of(sudo.pid)?))
    };
    match ancestry.and_then(of_shell) {
        Some((status, callers, sudos)) => {
            let (may_raise, mut is_lower) =
                (capabilities::lacking(&[capabilities::SYS_RESOURCE]).is_empty(), false);
            // A limit that is above both the caller's and sudo's was raised on purpose since.
            let limits = inherited.limits.iter_mut().zip(callers).zip(sudos);
            for ((ours, callers), _) in
                limits.filter(|((ours, callers), sudos)| ours[0] <= callers[0].max(sudos[0]))
            {
                let most = if may_raise { libc::RLIM_INFINITY } else { ours[1] };
                is_lower |= callers[0] > most;
                *ours = callers.map(|limit| limit.min(most));
            }
            lost.extend(is_lower.then_some("limits"));
            inherited.umask = status.umask.map(Mode::from_bits_truncate);
            groups = status.groups.into_iter().map(Gid::from_raw).collect();
        }
        None => lost.push("limits"),
    }
    inherited.user = Some((caller.uid, caller.gid, groups));
    if !lost.is_empty() {
        let lost = lost.join(" and ");
        let _ = stderr().write_all(
            format!(
                "rdmatrace: sudo has replaced the caller's {lost}, which the command runs without; to keep that, start \
                 it yourself and attach from beside it: COMMAND & sudo rdmatrace --pid $!\n"
            )
            .as_bytes(),
        );
    }
    Ok(())
}
