//! Owns every source, answers their events at once, and publishes a frame per interval.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{Notify, mpsc};
use tokio::time::{self, Instant, MissedTickBehavior};

use super::clock::monotonic_ns;
use super::draft::Draft;
use super::kernel::Kernel;
use super::launch::{self, Child, Signals};
use super::merge::{Merge, Observations};
use super::netlink::{self, Dump};
use super::paced::Paced;
use super::ports::{self, PortReading};
use super::queues::{Queues, Reading};
use super::sampler::{Plan, Search, Target};
use super::targets::{Scope, Targets};
use super::tracer::Tracer;
use crate::model::{Engine, EpValues, EvdValues, Frame, GapKind, Id, Origin, SrqValues};

/// How long counting waits for the queues to be found, and how long if nothing can be said without them.
const BRIEF_SEARCH: Duration = Duration::from_millis(500);
const LONG_SEARCH: Duration = Duration::from_secs(60);

/// The sources that only observe.
struct Sources {
    ports: Paced<Vec<PortReading>>,
    netlink: Paced<Dump>,
    kernel: Kernel,
    /// None under the passive engine.
    queues: Option<Queues>,
}

/// One live run.
pub struct Session {
    draft: Draft,
    targets: Targets,
    /// None under the passive engine.
    tracer: Option<Tracer>,
    sources: Sources,
    merge: Merge,
    /// What the queues showed at the attach, until the first frame.
    first_reading: Reading,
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
    pub async fn begin(mut plan: Plan) -> Result<(Self, Origin)> {
        let command = if let Target::Command(command) = &plan.target { Some(command) } else { None };
        let (mut signals, launches) =
            (Signals::listen(command).context("cannot listen for signals")?, command.is_some());
        let (mut draft, mut targets) = (Draft::default(), Targets::new(Scope::Host));
        allow_many_descriptors()?;
        if let Target::Pids(pids) = &plan.target {
            targets.scope = Scope::Named;
            pids.iter().try_for_each(|pid| targets.add(&mut draft, *pid, true).map(drop))?;
        }
        // The search for the queues runs while the probes are loaded.
        let mut queues =
            (plan.engine.reads_queues()).then(|| Queues::open(plan.engine.sees_every_call())).transpose()?;
        if let Some(queues) = &mut queues {
            queues.watch(targets.pids(), false);
            draft.blank_folded = (EpValues::ZERO, EvdValues::ZERO, SrqValues::ZERO);
        }
        let loaded =
            plan.engine.sees_calls().then(|| Tracer::load(plan.engine, plan.budget, launches, &mut draft));
        let mut tracer = match loaded.transpose() {
            Err(error) if plan.budget.is_some() => {
                draft.world.health.note(GapKind::NoProbes, format!("only the queues are read: {error:#}"));
                plan.engine = Engine::Queues;
                None
            }
            loaded => loaded?,
        };
        let (kernel, sight) = Kernel::open(launches);
        let merge = Merge::new(&mut draft, plan.engine, plan.interval, plan.sysfs_root.clone(), sight);
        if let Some(queues) = &mut queues {
            if matches!(plan.target, Target::Host) {
                targets.admit_device_users(&mut draft);
                queues.watch(targets.pids(), false);
            }
            if !queues.await_search(BRIEF_SEARCH)
                && let Search::Awaited(tell) = plan.search
            {
                tell();
                queues.await_search(LONG_SEARCH);
            }
        }
        // A slow card takes seconds over its baselines, which are no part of the time counted.
        let (ports, netlink) = (ports::open(&plan.sysfs_root, plan.interval)?, netlink::open(plan.interval)?);
        draft.start_ns = monotonic_ns();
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
                draft.start_ns = tracer.hooked_ns().unwrap_or(draft.start_ns);
                Ender::Signal(signals)
            }
            _ => Ender::Signal(signals),
        };
        let mut first_reading = Reading::new();
        if let Some(queues) = queues.as_mut().filter(|_| !launches) {
            queues.start_counting();
            first_reading = queues.take();
            tracer.iter_mut().for_each(|tracer| tracer.learn(&first_reading));
        }
        let started_unix_ns =
            (SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64).saturating_sub(draft.now());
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
        let sources = Sources { ports, netlink, kernel, queues };
        Ok((
            Self { draft, targets, tracer, sources, merge, first_reading, ender, interval, duration },
            origin,
        ))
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
                        Ok(slot) => slot.send(self.merge.publish(&mut self.draft)),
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
        let frame = Frame { last: true, ..self.merge.publish(&mut self.draft) };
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
        let Sources { ports, netlink, kernel, queues } = &mut self.sources;
        let mut reading = std::mem::take(&mut self.first_reading);
        if let Some(queues) = queues {
            if self.tracer.is_none() {
                targets.admit_device_users(draft);
            }
            queues.watch(targets.pids(), targets.scope == Scope::Launched);
            reading.extend(queues.take());
        }
        // The calls are counted after the queues are read, so that they include every request that those had.
        if let Some(tracer) = &mut self.tracer {
            tracer.learn(&reading);
            tracer.sample(draft, targets, last);
        }
        let seen = Observations {
            ports: ports.take(last),
            dumps: netlink.take(last),
            kernel: kernel.take(last),
            queues: reading,
        };
        self.merge.take_in(draft, targets, seen, last);
        self.tracer.iter_mut().for_each(|tracer| tracer.count_connections(draft, last));
    }
}
