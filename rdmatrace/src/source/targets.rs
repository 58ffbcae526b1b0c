//! Which processes are watched, and whether they still live.

use std::collections::BTreeMap;
use std::future;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::task::Poll;

use anyhow::{Context, Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use procfs::process::{Stat, Status};
use tokio::io::unix::AsyncFd;

use super::draft::{Draft, edit};
use super::process::memory::{Memory, proc_file};
use super::{descriptor, launch, process_env};
use crate::model::{Id, Process};

/// How often a process's surroundings are read again while it has no device open.
const SURROUNDINGS_PERIOD_NS: u64 = 5_000_000_000;

/// Which processes a source may add when it meets them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Every RDMA user on the host, the kernel's too.
    Host,
    /// Only the ones named.
    Named,
    /// The launched command and its descendants.
    Launched,
}

struct Watched {
    /// A handle on its /proc folder, which a later process with the same pid does not inherit.
    proc: procfs::process::Process,
    /// Readable once it has exited.
    pidfd: AsyncFd<OwnedFd>,
    surveyed_ns: u64,
}

/// The processes that are alive and listed.
pub struct Targets {
    pub scope: Scope,
    watched: BTreeMap<Id, Watched>,
    /// Whether every process on the host was looked at once.
    has_seen_host: bool,
}

fn stat(pid: u32) -> Option<Stat> {
    proc_file(pid, "stat")
}

impl Targets {
    /// No process yet.
    pub fn new(scope: Scope) -> Self {
        Self { scope, watched: BTreeMap::new(), has_seen_host: false }
    }

    /// Lists the process `pid`, if it is not listed yet.
    pub fn add(&mut self, draft: &mut Draft, pid: u32, named: bool) -> Result<Id> {
        if let Some(id) = draft.process(pid) {
            return Ok(id);
        }
        let gone = || format!("there is no process with pid {pid}; find the right one with `ps` or `pgrep`");
        let proc = procfs::process::Process::new(pid as i32).ok().with_context(gone)?;
        let status: Status = proc_file(pid, "status").with_context(gone)?;
        if status.tgid != proc.pid {
            bail!("{pid} is a thread of process {0}; use --pid {0}", status.tgid);
        } else if status.state.starts_with('Z') && status.threads == 1 {
            bail!("process {pid} has already exited; give the pid of a running process");
        } else if pid == std::process::id() {
            bail!("{pid} is rdmatrace itself; give the pid of the program to trace");
        }
        self.watch(draft, proc, status.name, named)
    }

    /// Lists the launched command, even if it has exited already.
    pub fn add_child(&mut self, draft: &mut Draft, pid: u32) -> Result<Id> {
        self.watch(draft, procfs::process::Process::new(pid as i32)?, String::new(), true)
    }

    fn watch(
        &mut self,
        draft: &mut Draft,
        proc: procfs::process::Process,
        comm: String,
        named: bool,
    ) -> Result<Id> {
        let pid = proc.pid as u32;
        let pidfd = descriptor::pidfd(pid)
            .and_then(descriptor::watch)
            .with_context(|| format!("cannot watch process {pid}"))?;
        let id = draft.add_process(Process {
            pid: Some(pid),
            comm,
            named,
            launched: named && self.scope == Scope::Launched,
            ..Process::default()
        });
        self.watched.insert(id, Watched { proc, pidfd, surveyed_ns: 0 });
        self.survey(draft, id);
        Ok(id)
    }

    /// The process `pid` if it is one of ours, which lists it if the scope takes it in.
    pub fn admit(&mut self, draft: &mut Draft, pid: u32) -> Option<Id> {
        draft.process(pid).or_else(|| {
            let mut ancestors = std::iter::successors(stat(pid), |child| stat(child.ppid as u32));
            let ours = match self.scope {
                Scope::Host => true,
                Scope::Named => false,
                Scope::Launched => ancestors.any(|process| process.ppid as u32 == std::process::id()),
            };
            ours.then(|| self.add(draft, pid, false).ok())?
        })
    }

    /// Lists the processes in the scope that have a verbs device open, where no probe tells of them.
    pub fn admit_device_users(&mut self, draft: &mut Draft) {
        let users = match self.scope {
            Scope::Named => return,
            Scope::Launched => launch::rdma_descendants(std::process::id()),
            // Netlink tells of later ones, at far less cost.
            Scope::Host if self.has_seen_host => return,
            Scope::Host => procfs::process::all_processes()
                .into_iter()
                .flatten()
                .flatten()
                .map(|it| it.pid as u32)
                .filter(|pid| !Memory::device_fds_of(*pid).is_empty())
                .collect(),
        };
        self.has_seen_host = true;
        for pid in users {
            self.admit(draft, pid);
        }
    }

    /// Reads a process's name and surroundings anew.
    pub fn survey(&mut self, draft: &mut Draft, id: Id) {
        let now_ns = draft.now();
        let (Some(watched), Some(process)) =
            (self.watched.get_mut(&id), edit(&mut draft.world.processes, id))
        else {
            return;
        };
        watched.surveyed_ns = now_ns;
        if self.scope == Scope::Named && Memory::device_fds_of(watched.proc.pid as u32).is_empty() {
            process.rdma_child = launch::rdma_descendants(watched.proc.pid as u32).first().copied();
        }
        process.surroundings = process_env::read(&watched.proc).or(process.surroundings.take());
        if let Some(stat) = process_env::file::<Stat>(&watched.proc, "stat") {
            process.comm = stat.comm;
        }
    }

    /// The processes that are alive, with their pids.
    pub fn pids(&self) -> BTreeMap<Id, u32> {
        self.watched.iter().map(|(id, watched)| (*id, watched.proc.pid as u32)).collect()
    }

    /// Notes which processes are stopped, and surveys those that may still be starting up.
    pub fn sample(&mut self, draft: &mut Draft) {
        for (id, watched) in &self.watched {
            let stopped =
                process_env::file::<Stat>(&watched.proc, "stat").is_some_and(|stat| stat.state == 'T');
            if let Some(process) =
                draft.world.processes.get_mut(id).filter(|process| process.stopped != stopped)
            {
                Arc::make_mut(process).stopped = stopped;
            }
        }
        let is_due = |(id, watched): &(&Id, &Watched)| {
            draft.now() > watched.surveyed_ns + SURROUNDINGS_PERIOD_NS
                && draft.world.ias.values().all(|ia| ia.process != **id)
        };
        for id in self.watched.iter().filter(is_due).map(|(id, _)| *id).collect::<Vec<_>>() {
            self.survey(draft, id);
        }
    }

    /// Whether the process `id` has exited, even if [`Self::exit`] has not said so yet.
    pub fn has_exited(&self, id: Id) -> bool {
        self.watched.get(&id).is_none_or(|watched| {
            let mut pidfd = [PollFd::new(watched.pidfd.as_fd(), PollFlags::POLLIN)];
            poll(&mut pidfd, PollTimeout::ZERO) == Ok(1)
        })
    }

    /// The listed processes that have exited.
    pub fn exited(&self) -> Vec<Id> {
        self.watched.keys().copied().filter(|id| self.has_exited(*id)).collect()
    }

    /// Stops watching the process `id`, which has exited.
    pub fn retire(&mut self, draft: &mut Draft, id: Id) {
        self.watched.remove(&id);
        let is_named = draft.world.processes.get(&id).is_some_and(|process| process.named);
        // A launched tree has processes that load libibverbs and never open a device.
        if self.scope == Scope::Launched && !is_named && draft.world.ias.values().all(|ia| ia.process != id) {
            draft.forget(id);
        } else {
            draft.end(draft.now(), id);
        }
    }

    /// Whether no listed process is alive.
    pub fn is_empty(&self) -> bool {
        self.watched.is_empty()
    }

    /// Waits until a process has exited.
    pub async fn exit(&self) -> Id {
        let exited = future::poll_fn(|context| {
            let exited =
                self.watched.iter().find(|(_, watched)| watched.pidfd.poll_read_ready(context).is_ready());
            exited.map_or(Poll::Pending, |(id, _)| Poll::Ready(*id))
        });
        exited.await
    }
}
