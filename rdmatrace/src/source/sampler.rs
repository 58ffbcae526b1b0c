//! Runs a session on a thread of its own, so that no output can keep a held target waiting.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Notify, mpsc, oneshot};

use super::launch;
use super::session::{Ended, Session};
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
    /// It leaves another, which sends the last frame and waits until everything is detached.
    thread: JoinHandle<Result<JoinHandle<Option<Launched>>>>,
}

impl Sampler {
    /// Starts every source, and returns once counting has begun.
    pub async fn start(plan: Plan) -> Result<Self> {
        let (begun, origin) = oneshot::channel();
        let (sender, frames) = mpsc::channel(FRAMES_QUEUED);
        let [stop, hurry]: [Arc<Notify>; 2] = Default::default();
        let [stopped, hurried] = [&stop, &hurry].map(Arc::clone);
        let work = async move || {
            let (session, origin) = Session::begin(plan).await?;
            let _ = begun.send(origin);
            let Ended { frame, launched, detaching } = session.run(&sender, &stopped, &hurried).await?;
            Ok(thread::spawn(move || {
                let _ = sender.blocking_send(frame);
                drop((sender, detaching));
                launched
            }))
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
        join(self.thread).map(join)
    }
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
