//! Owns every source, answers their events at once, and publishes a frame per interval.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{Notify, mpsc};
use tokio::time::{self, Instant, MissedTickBehavior};

use super::draft::{Draft, monotonic_ns};
use super::kernel::Kernel;
use super::launch::{Child, Signals};
use super::netlink::Netlink;
use super::ports::Ports;
use super::ports::gids::Gids;
use super::sampler::{Plan, Target};
use super::targets::{Scope, Targets};
use super::tracer::Tracer;
use super::{Source, launch};
use crate::model::{Frame, Id, Origin};

/// The sources that every engine has, in the order in which they are read. Netlink, the CM and GIDs add to
/// the EPs that the verbs source lists, so they come after it.
fn open_sources(plan: &Plan, kernel: Kernel) -> Result<Vec<Box<dyn Source>>> {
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
    ender: Ender,
    interval: Duration,
    duration: Option<Duration>,
}

/// What ends a run from outside.
enum Ender {
    /// A signal to stop.
    Signal(Signals),
    /// The end of the launched command, which gets such signals in our place.
    Command(Child),
}

impl Ender {
    async fn wait(&mut self) {
        match self {
            Self::Signal(signals) => _ = signals.next().await,
            Self::Command(child) => child.wait().await,
        }
    }
}

/// What a session leaves.
pub struct Ended {
    /// The last.
    pub frame: Frame,
    pub child: Option<Child>,
    /// Dropping it waits until every probe is gone.
    pub detaching: Box<dyn Send>,
}

/// Each process takes a dozen descriptors.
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
        let command = if let Target::Command(command) = &plan.target { Some(command) } else { None };
        let (mut signals, launches) =
            (Signals::listen(command).context("cannot listen for signals")?, command.is_some());
        let (mut draft, mut targets) = (Draft::default(), Targets::new(Scope::Host));
        allow_many_descriptors()?;
        if let Target::Pids(pids) = &plan.target {
            targets.scope = Scope::Named;
            pids.iter().try_for_each(|pid| targets.add(&mut draft, *pid, true).map(drop))?;
        }
        let mut tracer = (plan.engine.sees_calls())
            .then(|| Tracer::load(plan.engine, launches, &mut draft))
            .transpose()?;
        let kernel = Kernel::open(plan.engine, launches, &mut draft);
        // A slow card takes seconds over its baselines, which are no part of the time counted.
        let sources = open_sources(&plan, kernel)?;
        draft.start_ns = monotonic_ns();
        let started_unix_ns = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64;
        let ender = match (plan.target, &mut tracer) {
            (Target::Command(command), tracer) => {
                targets.scope = Scope::Launched;
                let gate = tracer.as_mut().and_then(|tracer| tracer.gate_event(&mut draft));
                signals.check_before_launch().await?;
                let (child, gate_link) = launch::start(command, signals, gate)?;
                tracer.iter_mut().zip(gate_link).for_each(|(tracer, link)| tracer.keep(link));
                targets.add_child(&mut draft, child.pid)?;
                Ender::Command(child)
            }
            (Target::Pids(pids), Some(tracer)) => {
                tracer.attach(&mut draft, &mut targets, &pids).await?;
                Ender::Signal(signals)
            }
            _ => Ender::Signal(signals),
        };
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
        Ok((Self { draft, targets, tracer, sources, ender, interval, duration }, origin))
    }

    /// Publishes frames until the targets have exited, the time is up, or `stop` is notified. `hurry` asks
    /// for one at once.
    pub async fn run(mut self, frames: &mpsc::Sender<Frame>, stop: &Notify, hurry: &Notify) -> Ended {
        let mut ticks = time::interval(self.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let deadline = self.duration.map(|duration| Instant::now() + duration);
        while self.targets.scope != Scope::Named || !self.targets.is_empty() {
            tokio::select! {
                () = stop.notified() => break,
                () = self.ender.wait() => break,
                () = or_never(deadline.map(time::sleep_until)) => break,
                () = hurry.notified() => ticks.reset_immediately(),
                _ = ticks.tick() => {
                    self.sample(false);
                    match frames.try_reserve() {
                        Ok(slot) => slot.send(self.draft.publish()),
                        // The reader has fallen behind, so this frame merges with the next.
                        Err(_) => self.draft.forget_the_oldest(),
                    }
                }
                id = self.targets.exit() => self.exited(id),
                () = or_never(self.tracer.as_ref().map(Tracer::woken)) => if let Some(tracer) = &mut self.tracer {
                    tracer.drain(&mut self.draft, &mut self.targets);
                    tracer.catch_up(&mut self.draft);
                },
            }
        }
        self.tracer.iter_mut().for_each(Tracer::stop_holding);
        for id in self.targets.exited() {
            self.exited(id);
        }
        self.sample(true);
        let frame = Frame { last: true, ..self.draft.publish() };
        // The kprobes go last: while the kernel removes them in the background, it holds a lock that uprobes need.
        let detaching = Box::new((self.tracer.map(Tracer::detach), self.sources));
        let child = if let Ender::Command(child) = self.ender { Some(child) } else { None };
        Ended { frame, child, detaching }
    }

    fn exited(&mut self, id: Id) {
        let pid = self.draft.world.processes.get(&id).and_then(|process| process.pid);
        if let (Some(tracer), Some(pid)) = (&mut self.tracer, pid) {
            tracer.exited(&mut self.draft, &mut self.targets, id, pid);
        }
        self.targets.retire(&mut self.draft, id);
    }

    fn sample(&mut self, last: bool) {
        let (draft, targets) = (&mut self.draft, &mut self.targets);
        targets.sample(draft);
        self.tracer.iter_mut().for_each(|tracer| tracer.sample(draft, targets, last));
        self.sources.iter_mut().for_each(|source| source.sample(draft, targets, last));
        self.tracer.iter_mut().for_each(|tracer| tracer.count_connections(draft, last));
    }
}
