//! Owns every source, answers their events at once, and publishes a frame per interval.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};
use tokio::time::{self, Instant, MissedTickBehavior};

use super::draft::{Draft, monotonic_ns};
use super::kernel::Kernel;
use super::netlink::Netlink;
use super::ports::Ports;
use super::ports::gids::Gids;
use super::sampler::{Launched, Plan, Target};
use super::targets::{Scope, Targets};
use super::tree::{self, Change};
use super::verbs::Tracer;
use super::{Source, kernel, launch};
use crate::model::{Engine, Frame, Id, Origin};

/// How long a launched command may take to show that the Ctrl-C which stops us has reached it too.
const SIGNAL_GRACE: Duration = Duration::from_millis(50);
/// How long it may then take to exit, and still have its last calls counted and its status passed on.
const EXIT_GRACE: Duration = Duration::from_secs(2);

/// The sources that every engine has, in the order in which they are read. Netlink, the CM and GIDs add to
/// the EPs that the verbs source lists, so they come after it.
fn open_sources(plan: &Plan, kernel: Option<Kernel>) -> Result<Vec<Box<dyn Source>>> {
    Ok(vec![
        Box::new(Ports::open(&plan.sysfs_root, plan.interval)?),
        Box::new(Netlink::open(plan.engine, plan.interval)?),
        Box::new(kernel),
        Box::new(Gids::new(plan.sysfs_root.clone())),
    ])
}

/// One live run.
pub struct Session {
    draft: Draft,
    targets: Targets,
    /// None under the passive engine.
    tracer: Option<Tracer>,
    sources: Vec<Box<dyn Source>>,
    launched: Option<Launched>,
    /// When a process of the launched tree last got SIGINT or SIGTERM.
    interrupted_at: Option<Instant>,
    interval: Duration,
    duration: Option<Duration>,
}

/// What a session leaves. The kernel lets a launched tree go when the session's thread ends, so whatever may be
/// slow is left to another.
pub struct Ended {
    /// The last.
    pub frame: Frame,
    pub launched: Option<Launched>,
    /// Dropping it waits until every probe is gone.
    pub detaching: Box<dyn Send>,
}

/// Each process takes a dozen descriptors. A launched command is forked first, and so keeps the caller's limit.
fn allow_many_descriptors() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

async fn or_never(future: Option<impl Future<Output = ()>>) {
    match future {
        Some(future) => future.await,
        None => std::future::pending().await,
    }
}

impl Session {
    /// Attaches or launches, and returns once counting has begun.
    pub async fn begin(plan: Plan) -> Result<(Self, Origin)> {
        let (mut draft, mut targets, mut launched) = (Draft::default(), Targets::new(Scope::Host), None);
        if !matches!(plan.target, Target::Command(_)) {
            allow_many_descriptors()?;
        }
        if let Target::Pids(pids) = &plan.target {
            targets.scope = Scope::Named;
            pids.iter().try_for_each(|pid| targets.add(&mut draft, *pid, true).map(drop))?;
        }
        let mut tracer =
            (plan.engine != Engine::Passive).then(|| Tracer::load(plan.engine, &mut draft)).transpose()?;
        let kernel = kernel::open(plan.engine, matches!(plan.target, Target::Command(_)), &mut draft);
        // A slow card takes seconds over its baselines, which are no part of the time counted.
        let sources = open_sources(&plan, kernel)?;
        draft.start_ns = monotonic_ns();
        let started_unix_ns = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64;
        match (plan.target, &mut tracer) {
            (Target::Pids(pids), Some(tracer)) => {
                tracer.attach(&mut draft, &pids)?;
                tracer.settle(&mut draft, &mut targets).await;
            }
            (Target::Command(command), tracer) => {
                targets.scope = Scope::Launched;
                let pid = launch::start(command, |pid| {
                    allow_many_descriptors()?;
                    let id = targets.add(&mut draft, pid, true)?;
                    let Some(tracer) = tracer else { return Ok(()) };
                    tracer.adopt(id, pid, None)?;
                    tree::seize(pid).context(
                        "cannot hold the command with ptrace, as under a debugger; start it yourself and use --pid",
                    )
                })?;
                launched = Some(Launched::Running { pid });
            }
            _ => {}
        }
        let system = nix::sys::utsname::uname()?;
        let origin = Origin {
            host: system.nodename().to_string_lossy().into_owned(),
            kernel: system.release().to_string_lossy().into_owned(),
            tracer: env!("CARGO_PKG_VERSION").to_owned(),
            engine: plan.engine,
            started_unix_ns,
            interval_ns: plan.interval.as_nanos() as u64,
        };
        let (interval, duration) = (plan.interval, plan.duration);
        Ok((
            Self { draft, targets, tracer, sources, launched, interrupted_at: None, interval, duration },
            origin,
        ))
    }

    /// Publishes frames until the targets have exited, the time is up, or `stop` is notified. `hurry` asks
    /// for one at once.
    pub async fn run(mut self, frames: &mpsc::Sender<Frame>, stop: &Notify, hurry: &Notify) -> Result<Ended> {
        let mut ticks = time::interval(self.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut children = signal(SignalKind::child()).context("cannot watch for the command's exit")?;
        let mut deadline = self.duration.map(|duration| Instant::now() + duration);
        let mut is_stopping = false;
        let mut has_children = self.launched.is_some() && self.follow_children();
        while self.targets.scope == Scope::Host || !self.targets.is_empty() || has_children {
            let grace = self.interrupted_at.filter(|_| is_stopping).map(|at| at + EXIT_GRACE);
            let end = deadline.max(grace);
            tokio::select! {
                () = stop.notified(), if !is_stopping => {
                    is_stopping = true;
                    deadline = Some(Instant::now() + if has_children { SIGNAL_GRACE } else { Duration::ZERO });
                }
                () = or_never(end.map(time::sleep_until)) => break,
                () = hurry.notified() => ticks.reset_immediately(),
                _ = ticks.tick() => if let Ok(slot) = frames.try_reserve() {
                    slot.send(self.sample(false));
                },
                id = self.targets.exit() => self.exited(id),
                _ = children.recv(), if has_children => has_children = self.follow_children(),
                () = or_never(self.tracer.as_ref().map(Tracer::woken)) => if let Some(tracer) = &mut self.tracer {
                    tracer.drain(&mut self.draft, &mut self.targets);
                    tracer.catch_up(&mut self.draft);
                },
            }
        }
        self.tracer.iter_mut().for_each(Tracer::stop_holding);
        let frame = self.sample(true);
        if has_children {
            self.follow_children();
        }
        // The kprobes go last: while the kernel removes them in the background, it holds a lock that uprobes need.
        let detaching = Box::new((self.tracer.map(Tracer::detach), self.sources));
        Ok(Ended { frame, launched: self.launched, detaching })
    }

    fn exited(&mut self, id: Id) {
        let Some(process) = self.draft.world.processes.get(&id).cloned() else { return };
        if let (Some(tracer), Some(pid)) = (&mut self.tracer, process.pid) {
            tracer.exited(&mut self.draft, &mut self.targets, pid);
            // A launched tree has many processes that never touch RDMA.
            if !process.named && self.draft.world.ias.values().all(|ia| ia.process != id) {
                return self.draft.forget(id);
            }
        }
        self.draft.end(self.draft.now(), id);
    }

    /// Answers the threads of the launched tree that have stopped or exited, and tells whether any is left.
    fn follow_children(&mut self) -> bool {
        loop {
            let tid = match tree::peek() {
                Ok(Some(tid)) => tid,
                other => return other.is_ok(),
            };
            // A held thread's call is answered before its stop is taken, because answering may move the thread on.
            self.tracer.iter_mut().for_each(|tracer| tracer.drain(&mut self.draft, &mut self.targets));
            let Some(change) = tree::take(tid) else { continue };
            let mut is_ours = false;
            match (change, &mut self.tracer) {
                (Change::Exited(status), _) => {
                    if self.launched == Some(Launched::Running { pid: tid }) {
                        self.launched = Some(Launched::Exited { status });
                    }
                    // Its pid is free from now on, and the next change may be that of a process which has it.
                    if let Some(id) = self.draft.process(tid) {
                        self.targets.remove(id);
                        self.exited(id);
                    }
                }
                (Change::Born(pid), Some(tracer)) if self.draft.process(pid).is_none() => {
                    if let Some(parent) = tree::parent_of_process(pid)
                        && let Err(error) = (self.targets.add(&mut self.draft, pid, false))
                            .and_then(|id| tracer.adopt(id, pid, Some(parent)))
                        && tree::parent_of_process(pid).is_some()
                    {
                        self.draft.world.health.miss("probe-failed", format!("in process {pid}: {error:#}"));
                    }
                }
                (Change::Executed { from_a_thread }, Some(tracer)) => {
                    tracer.executed(&mut self.draft, &mut self.targets, tid, from_a_thread);
                }
                (Change::Signal(libc::SIGURG), Some(tracer)) => {
                    is_ours = tree::has_kernels_sigurg(tid) && tracer.has_held(tid)
                }
                (Change::Signal(libc::SIGINT | libc::SIGTERM), _) => {
                    self.interrupted_at = Some(Instant::now())
                }
                _ => {}
            }
            tree::resume(tid, change, is_ours);
        }
    }

    fn sample(&mut self, last: bool) -> Frame {
        let (draft, targets) = (&mut self.draft, &mut self.targets);
        targets.sample(draft);
        self.tracer.iter_mut().for_each(|tracer| tracer.sample(draft, targets, last));
        self.sources.iter_mut().for_each(|source| source.sample(draft, targets, last));
        self.tracer.iter_mut().for_each(|tracer| tracer.count_connections(draft, last));
        Frame { last, ..draft.publish() }
    }
}
