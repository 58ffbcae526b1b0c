//! Looks after a launched command: passes signals on to it, and learns how it ends.

use std::future;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::task::Poll;
use std::time::Duration;

use nix::sys::signal::{self, SigSet, Signal};
use nix::unistd::Pid;
use tokio::signal::unix::{self, SignalKind};

use super::inherited::was_ignored;
use crate::os::{helper, stream};

/// The signals that ask a program to stop.
const STOPPING: [Signal; 3] = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP];
/// The others that people and schedulers send to a job. SIGUSR1 is ours.
const ALSO_PASSED_ON: [Signal; 4] = [Signal::SIGQUIT, Signal::SIGUSR2, Signal::SIGALRM, Signal::SIGXCPU];
/// How long after us the other processes of a job may get a signal that is sent to them all.
const WITNESS_TIME: Duration = Duration::from_millis(50);

fn asks_to_stop(signal: Signal) -> bool {
    STOPPING.contains(&signal) || signal == Signal::SIGQUIT
}

/// A process beside us, which gets what is sent to our whole group or job. The command has such a signal already.
struct Witness(UnixStream);

impl Witness {
    fn start() -> io::Result<Self> {
        let (ours, mut its) = UnixStream::pair()?;
        ours.set_read_timeout(Some(10 * WITNESS_TIME))?;
        let work = move || {
            let _ = SigSet::all().thread_set_mask();
            let (kept, mut number) = (its.as_raw_fd() as u32, [0]);
            let time = libc::timespec { tv_sec: 0, tv_nsec: WITNESS_TIME.as_nanos() as i64 };
            // SAFETY: nothing here uses the other descriptors, and the pointers are to a set and a time.
            unsafe {
                libc::syscall(libc::SYS_close_range, 0, kept - 1, 0);
                libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
                while its.write_all(&number).and_then(|()| its.read_exact(&mut number)).is_ok() {
                    let set: SigSet = Signal::try_from(i32::from(number[0])).into_iter().collect();
                    number[0] = libc::sigtimedwait(set.as_ref(), std::ptr::null_mut(), &time) as u8;
                }
            }
        };
        // SAFETY: it makes only system calls.
        unsafe { helper::spawn(c"signal-witness", work) }?;
        // Its first word says that it has blocked all signals.
        (&ours).read_exact(&mut [0]).map(|()| Self(ours))
    }

    fn has_seen(&mut self, signal: Signal) -> bool {
        let mut answer = [0];
        let asked = self.0.write_all(&[signal as u8]).and_then(|()| self.0.read_exact(&mut answer));
        asked.is_ok() && answer == [signal as u8]
    }
}

/// The signals that a run listens for.
pub struct Signals {
    streams: Vec<(Signal, unix::Signal)>,
    witness: Option<Witness>,
    /// Whether a launched command is in a session of its own, which our terminal's hangup must not end.
    is_detached: bool,
}

impl Signals {
    /// Listens for those that end a run and, if it is to launch `command`, for those that concern that.
    pub fn listen(command: Option<&super::Command>) -> io::Result<Self> {
        let is_detached = command.is_some_and(|command| matches!(command.output, super::Output::Detached(_)));
        let witness = (command.is_some() && !is_detached).then(Witness::start).and_then(Result::ok);
        let stopping = STOPPING.into_iter().filter(|it| *it != Signal::SIGHUP || !was_ignored(libc::SIGHUP));
        stopping.clone().try_for_each(|signal| stream::give_up_after(signal as i32))?;
        let others = ALSO_PASSED_ON.into_iter().chain([Signal::SIGCHLD]).filter(|_| command.is_some());
        let all: Vec<Signal> = stopping.chain(others).collect();
        let listen = |signal: &Signal| Ok((*signal, unix::signal(SignalKind::from_raw(*signal as i32))?));
        let streams = all.iter().map(listen).collect::<io::Result<_>>()?;
        SigSet::from_iter(all).thread_unblock()?;
        Ok(Self { streams, witness, is_detached })
    }

    /// Fails if one that asks us to stop has come, when the command is about to be launched and so has not had it.
    pub async fn check_before_launch(&mut self) -> anyhow::Result<()> {
        while let Ok(signal) = tokio::time::timeout(Duration::from_millis(1), self.next()).await {
            if asks_to_stop(signal) && !was_ignored(signal as i32) {
                return Err(
                    anyhow::anyhow!("{signal} came first").context(super::NotStarted(128 + signal as u8))
                );
            }
        }
        Ok(())
    }

    /// Waits for the next one.
    pub async fn next(&mut self) -> Signal {
        future::poll_fn(|context| {
            let mut streams = self.streams.iter_mut();
            let arrived =
                streams.find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
            arrived.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// A launched command.
pub struct Child {
    pub pid: u32,
    /// Once it has exited, the status that a shell would give.
    pub status: Option<u8>,
    signals: Signals,
    is_told_to_stop: bool,
    /// The children that we had before it, such as the `tee` in `rdmatrace > >(tee log)`. They are not waited for.
    strangers: Vec<u32>,
}

impl Child {
    pub(super) fn new(pid: u32, signals: Signals, strangers: Vec<u32>) -> Self {
        Self { pid, status: None, signals, is_told_to_stop: false, strangers }
    }

    /// Takes the statuses of our children, and tells whether any of the command's is left.
    ///
    /// nix's `waitpid` fails on real-time signals.
    fn reap(&mut self) -> bool {
        loop {
            let mut status = 0;
            // SAFETY: the pointer is to an integer.
            match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
                ..0 => return false,
                0 => return self.status.is_none() || self.strangers.is_empty() || self.has_orphans(),
                pid if pid as u32 != self.pid => {}
                _ if libc::WIFEXITED(status) => self.status = Some(libc::WEXITSTATUS(status) as u8),
                _ if libc::WIFSIGNALED(status) => self.status = Some(128 + libc::WTERMSIG(status) as u8),
                _ => {}
            }
        }
    }

    fn has_orphans(&self) -> bool {
        super::children(std::process::id()).iter().any(|child| !self.strangers.contains(child))
    }

    /// Passes signals on until the command and all that it started have exited; or, once it was told to stop, until it
    /// has itself. It also returns on a signal to stop that is not for the command. It is safe to cancel.
    pub async fn wait(&mut self) {
        while self.reap() && !(self.is_told_to_stop && self.status.is_some()) {
            let signal = self.signals.next().await;
            let is_hangup = signal == Signal::SIGHUP && self.signals.is_detached;
            if STOPPING.contains(&signal) && (is_hangup || was_ignored(signal as i32)) {
                return;
            }
            self.is_told_to_stop |= asks_to_stop(signal);
            if signal != Signal::SIGCHLD
                && self.status.is_none()
                && !self.signals.witness.as_mut().is_some_and(|witness| witness.has_seen(signal))
            {
                let _ = signal::kill(Pid::from_raw(self.pid as i32), signal);
            }
        }
    }
}
