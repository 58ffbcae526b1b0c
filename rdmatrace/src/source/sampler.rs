//! The thread that owns every source, answers their events at once, and publishes a frame per interval.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{self, Instant, MissedTickBehavior};

use super::draft::{Draft, monotonic_ns};
use super::netlink::Netlink;
use super::ports::Ports;
use super::ports::gids::Gids;
use super::targets::{Scope, Targets};
use super::{Source, kernel, launch};
use crate::model::{Engine, Frame, Origin};

/// Frames that may wait for a slow reader. Beyond that, frames merge: nothing is lost, and no source waits.
const FRAMES_QUEUED: usize = 16;

/// Whom to watch.
#[derive(Debug)]
pub enum Target {
    /// Every RDMA user on the host.
    Host,
    Pids(Vec<u32>),
    Command(launch::Command),
}

/// What to watch, and how.
#[derive(Debug)]
pub struct Plan {
    pub target: Target,
    pub engine: Engine,
    pub interval: Duration,
    pub duration: Option<Duration>,
    /// What stands in for /sys.
    pub sysfs_root: PathBuf,
}

/// What became of a launched command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launched {
    Running {
        pid: u32,
    },
    /// With the status that a shell would give.
    Exited {
        status: u8,
    },
}

/// A running sampler.
pub struct Sampler {
    pub origin: Origin,
    /// The first frame comes at once, and the channel closes after the last.
    pub frames: mpsc::Receiver<Frame>,
    stop: Arc<Notify>,
    hurry: Arc<Notify>,
    thread: JoinHandle<Result<Option<Launched>>>,
}

impl Sampler {
    /// Starts every source, and returns once counting has begun.
    pub async fn start(plan: Plan) -> Result<Self> {
        let (begun, origin) = oneshot::channel();
        let (sender, frames) = mpsc::channel(FRAMES_QUEUED);
        let [stop, hurry]: [Arc<Notify>; 2] = Default::default();
        let [stopped, hurried] = [&stop, &hurry].map(Arc::clone);
        let work = async move || {
            let (session, origin) = Session::begin(plan)?;
            let _ = begun.send(origin);
            session.run(sender, &stopped, &hurried).await
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread =
            thread::Builder::new().name("sampler".to_owned()).spawn(move || runtime.block_on(work()))?;
        match origin.await {
            Ok(origin) => Ok(Self { origin, frames, stop, hurry, thread }),
            Err(_) => Err(join(thread).expect_err("a sampler that did not begin has failed")),
        }
    }

    /// Asks for the last frame now.
    pub fn stop(&self) {
        self.stop.notify_one();
    }

    /// Asks for a frame now, and tells how many frames will have come with that one.
    pub fn hurry(&self) -> usize {
        let queued = self.frames.len();
        self.hurry.notify_one();
        queued + 1
    }

    /// Waits until everything is detached.
    pub fn finish(self) -> Result<Option<Launched>> {
        drop(self.frames);
        self.stop.notify_one();
        join(self.thread)
    }
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

struct Session {
    draft: Draft,
    targets: Targets,
    sources: Vec<Box<dyn Source>>,
    launched: Option<Launched>,
    interval: Duration,
    duration: Option<Duration>,
}

/// The sources that every engine has, in the order in which they are read. Netlink, the CM and GIDs add to
/// the EPs that the verbs source lists, so they come after it.
fn open_sources(plan: &Plan, draft: &mut Draft) -> Result<Vec<Box<dyn Source>>> {
    Ok(vec![
        Box::new(Ports::open(&plan.sysfs_root, plan.interval)?),
        Box::new(Netlink::open(plan.engine, plan.interval)?),
        Box::new(kernel::open(plan.engine, draft)),
        Box::new(Gids::new(plan.sysfs_root.clone())),
    ])
}

impl Session {
    fn begin(plan: Plan) -> Result<(Self, Origin)> {
        let mut draft = Draft::default();
        draft.start_ns = monotonic_ns();
        let started_unix_ns = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64;
        let sources = open_sources(&plan, &mut draft)?;
        let mut launched = None;
        let mut targets = Targets::new(Scope::Host);
        match plan.target {
            Target::Host => {}
            Target::Pids(pids) => {
                targets.scope = Scope::Named;
                for pid in pids {
                    targets.add(&mut draft, pid, true)?;
                }
            }
            Target::Command(command) => {
                targets.scope = Scope::Launched;
                let pid = launch::start(command, |pid| targets.add(&mut draft, pid, true).map(drop))?;
                launched = Some(Launched::Running { pid });
            }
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
        Ok((
            Self { draft, targets, sources, launched, interval: plan.interval, duration: plan.duration },
            origin,
        ))
    }

    async fn run(
        mut self,
        frames: mpsc::Sender<Frame>,
        stop: &Notify,
        hurry: &Notify,
    ) -> Result<Option<Launched>> {
        let mut ticks = time::interval(self.interval);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut children = signal(SignalKind::child()).context("cannot watch for the command's exit")?;
        let deadline = Instant::now() + self.duration.unwrap_or_default();
        loop {
            let has_children = self.launched.is_some() && self.reap();
            if self.targets.scope != Scope::Host && self.targets.is_empty() && !has_children {
                break;
            }
            tokio::select! {
                biased;
                () = stop.notified() => break,
                () = time::sleep_until(deadline), if self.duration.is_some() => break,
                () = hurry.notified() => ticks.reset_immediately(),
                _ = ticks.tick() => if let Ok(slot) = frames.try_reserve() {
                    slot.send(self.sample(false));
                },
                id = self.targets.exit() => {
                    let now_ns = self.draft.now();
                    self.draft.end(now_ns, id);
                }
                _ = children.recv() => {}
            }
        }
        let _ = frames.send(self.sample(true)).await;
        Ok(self.launched)
    }

    /// Collects the children that have exited, and tells whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            let (pid, status) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) => (pid, code as u8),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, 128 + signal as u8),
                other => return other.is_ok(),
            };
            if self.launched == Some(Launched::Running { pid: pid.as_raw() as u32 }) {
                self.launched = Some(Launched::Exited { status });
            }
        }
    }

    fn sample(&mut self, last: bool) -> Frame {
        self.targets.sample(&mut self.draft);
        for source in &mut self.sources {
            source.sample(&mut self.draft, &mut self.targets, last);
        }
        Frame { last, ..self.draft.publish() }
    }
}
