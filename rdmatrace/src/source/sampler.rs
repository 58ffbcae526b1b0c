//! Runs a session on a thread of its own, so that no output can keep a signal or a held target waiting.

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

/// Whether counting waits for a long search for the queues.
#[derive(Clone, Copy, Debug)]
pub enum Search {
    /// It does, after a call of this function, which tells the user.
    Awaited(fn()),
    /// It goes on meanwhile, and health says so.
    Meanwhile,
}

/// What to watch, and how.
#[derive(Debug)]
pub struct Plan {
    pub target: Target,
    pub engine: Engine,
    /// The share of a core that probes may take from each process. With one, the run also goes on where they cannot be loaded.
    pub budget: Option<f64>,
    pub search: Search,
    pub interval: Duration,
    pub duration: Option<Duration>,
    /// What stands in for /sys.
    pub sysfs_root: PathBuf,
}

/// A running sampler.
pub struct Sampler {
    pub origin: Origin,
    /// The first frame comes at once, and the channel closes after the last.
    pub frames: mpsc::Receiver<Frame>,
    stop: Arc<Notify>,
    hurry: Arc<Notify>,
    thread: JoinHandle<Result<Option<launch::Child>>>,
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
            let Ended { frame, child, detaching } = session.run(&sender, &stopped, &hurried).await;
            // The probes do not wait for the frame's reader, nor the frame for the kernel to remove them.
            let detached = thread::spawn(move || drop(detaching));
            let _ = sender.send(frame).await;
            drop(sender);
            join(detached);
            Ok(child)
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let thread =
            thread::Builder::new().name("sampler".to_owned()).spawn(move || runtime.block_on(work()))?;
        match origin.await {
            Ok(origin) => Ok(Self { origin, frames, stop, hurry, thread }),
            Err(_) => Err(join(thread).err().expect("a sampler that did not begin has failed")),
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

    /// Waits until everything is detached, and hands over the launched command.
    pub fn finish(self) -> Result<Option<launch::Child>> {
        drop(self.frames);
        self.stop.notify_one();
        join(self.thread)
    }
}

fn join<T>(thread: JoinHandle<T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
