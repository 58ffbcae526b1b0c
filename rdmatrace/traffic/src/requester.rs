//! The loop of one traffic thread: post, poll, and rest when neither is possible.

use std::cell::LazyCell;
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;

use crate::barrier::Participant;
use crate::clock::{self, Pace, Stamper};
use crate::host::Host;
use crate::idle::Idler;
use crate::meter::Tally;
use crate::peer::Peer;
use crate::protocol::{Lane, Order};
use crate::stream::{Script, Stream};
use crate::verbs::{Completion, Completions, Cq, Direction, Status};
use crate::wire::Wire;
use crate::workload::{Op, Transport};

/// Posts between two polls, at most.
const POSTS_PER_TURN: u32 = 128;
/// Busy turns between two looks at the clock.
const TURNS_PER_LOOK: u32 = 16;
const CHORE_INTERVAL_NS: u64 = 5_000_000;

/// One thread's share of a run.
pub struct Job {
    pub lane: Lane,
    /// For each connection: its number in the run, which seeds it, and how many requests it is to make.
    pub quotas: Vec<(u32, u64)>,
    pub requests_per_second: Option<f64>,
    /// After how many requests a connection is replaced.
    pub churn: Option<NonZeroU64>,
}

/// A connection, and those that will replace it.
struct Track {
    stream: Stream,
    /// How many requests this connection makes.
    limit: u64,
    /// How many are left for its successors.
    left: u64,
    lost: u64,
    is_queued: bool,
    is_done: bool,
}

struct Requester<'a> {
    tracks: Vec<Track>,
    /// The tracks that may be able to post, in turn.
    queue: VecDeque<usize>,
    unfinished: usize,
    /// Signaled requests that have not completed.
    awaited: u64,
    pace: Option<Pace>,
    stamper: Stamper,
    churn: u64,

    tally: Tally,
    script: Script,
    cq: Rc<Cq>,
    peer: Peer,
    host: &'a Host,
}

/// Sets up a job's connections, runs them when `participant` says so, and tears them down.
pub fn run(host: &Host, job: &Job, wire: Option<Wire>, participant: &mut Participant) -> Result<()> {
    let (device, workload) = (&host.device, &job.lane.workload);
    let peer = Peer::new(host, &job.lane, wire)?;
    let mut requester = Requester {
        tracks: Vec::with_capacity(job.quotas.len()),
        queue: VecDeque::with_capacity(job.quotas.len()),
        unfinished: 0,
        awaited: 0,
        pace: None,
        stamper: Stamper::default(),
        churn: job.churn.map_or(u64::MAX, NonZeroU64::get),

        tally: Tally::default(),
        script: Script::new(device, workload)?,
        cq: Cq::new(
            device,
            job.lane.connections * workload.depth,
            workload.api,
            Direction::Send,
            workload.events,
        )?,
        peer,
        host,
    };
    for &(number, quota) in job.quotas.iter().take_while(|_| !participant.is_aborted()) {
        let seed = Rng::with_seed(workload.seed).u64(..) ^ Rng::with_seed(number.into()).fork().u64(..);
        let track = requester.open(requester.tracks.len(), Rng::with_seed(seed), quota)?;
        requester.tracks.push(track);
    }
    participant.ready(|| requester.peer.tend())?;
    let outcome = requester.drive(job, participant);
    host.meter.add(&mut requester.tally);
    outcome?;
    (0..requester.tracks.len()).try_for_each(|index| requester.settle(index))?;
    host.meter.add(&mut requester.tally);
    participant.done(|| requester.peer.tend())?;
    for track in requester.tracks.drain(..) {
        requester.peer.close(track.stream.connection)?;
    }
    requester.peer.order(Order::Finish).map(drop)
}

impl Requester<'_> {
    fn open(&mut self, index: usize, rng: Rng, quota: u64) -> Result<Track> {
        let connection = self.peer.open(&self.cq)?;
        let stream = Stream::new(&self.host.device, &self.script, connection, index, rng)?;
        let limit = quota.min(self.churn);
        Ok(Track { stream, limit, left: quota - limit, lost: 0, is_queued: false, is_done: false })
    }

    fn drive(&mut self, job: &Job, participant: &Participant) -> Result<()> {
        let mut room = Completions::default();
        let mut idler = Idler::new(self.script.workload.events, job.lane.paced);
        let has_arrivals = self.script.workload.uses(Op::arrives);
        let start_ns = clock::now_ns();
        let (mut is_stopping, mut turns, mut chores_ns, mut progressed_ns) =
            (false, 0u32, start_ns, start_ns);
        self.pace = job.requests_per_second.map(Pace::new);
        self.unfinished = self.tracks.len();
        (0..self.tracks.len()).try_for_each(|index| self.resume(index))?;
        while self.unfinished > 0 {
            if !is_stopping && participant.is_stopping() {
                is_stopping = true;
                self.wind_down()?;
            }
            // In this order, a responder in this thread has its buffers back before their sends are followed by more.
            let busy = self.reap(&mut room)? | (has_arrivals && self.peer.progress()?) | self.post()?;
            turns = turns.wrapping_add(1);
            let looks = if busy {
                idler.reset();
                turns.is_multiple_of(TURNS_PER_LOOK) || self.pace.is_some()
            } else {
                let (responder_cq, socket) = self.peer.wakers();
                self.unfinished > 0
                    && idler.rest(
                        [Some(&self.cq), responder_cq],
                        socket,
                        self.awaited > 0,
                        self.until_due(),
                    )?
            };
            if !looks {
                continue;
            }
            let now_ns = clock::now_ns();
            if now_ns - chores_ns >= CHORE_INTERVAL_NS || (self.script.workload.events && !busy) {
                chores_ns = now_ns;
                // Poll once more before blaming the device: this process may itself have been stopped.
                if self.tally.messages > 0 || self.awaited == 0 || busy || self.reap(&mut room)? {
                    progressed_ns = now_ns;
                }
                self.host.meter.add(&mut self.tally);
                self.peer.tend()?;
                self.stamper.remind();
                let timeout = self.host.timeout;
                ensure!(
                    Duration::from_nanos(now_ns - progressed_ns) < timeout,
                    "no request has completed for {timeout:?}; on a slow link, raise --timeout"
                );
            }
        }
        Ok(())
    }

    fn until_due(&self) -> Duration {
        self.pace.as_ref().filter(|_| !self.queue.is_empty()).map_or(Duration::MAX, Pace::until_due)
    }

    #[inline]
    fn post(&mut self) -> Result<bool> {
        let mut posts = 0;
        while let Some(&index) = self.queue.front().filter(|_| posts < POSTS_PER_TURN) {
            let (track, is_alone) = (&mut self.tracks[index], self.queue.len() == 1);
            if track.stream.queue.next_list(&self.script.workload) == 0 {
                track.is_queued = false;
                self.queue.pop_front();
                continue;
            }
            let most = if is_alone { POSTS_PER_TURN - posts } else { 1 };
            let (lists, signals) =
                track.stream.post(&self.script, most, &mut self.stamper, &mut self.pace)?;
            if lists == 0 {
                break;
            }
            (posts, self.awaited) = (posts + lists, self.awaited + signals);
            self.queue.rotate_left(1);
        }
        Ok(posts > 0)
    }

    #[inline]
    fn reap(&mut self, room: &mut Completions) -> Result<bool> {
        let mut any = false;
        while self.awaited > 0 {
            let completions = self.cq.poll(room)?;
            let now_ns = LazyCell::new(clock::now_ns);
            for completion in completions {
                let index = Stream::index_of(completion.id());
                let track = self.tracks.get_mut(index).context("a completion names no QP of ours")?;
                if completion.status() != Status::SUCCESS {
                    return self.fail(index, completion);
                }
                track.stream.retire(&self.script, completion.id(), || *now_ns, &mut self.tally)?;
                self.awaited -= 1;
                if track.stream.queue.retired == track.stream.queue.pause_at {
                    self.resume(index)?;
                } else if !track.is_queued {
                    track.is_queued = true;
                    self.queue.push_back(index);
                }
            }
            any |= !completions.is_empty();
            if completions.len() < Completions::CAPACITY {
                break;
            }
        }
        Ok(any)
    }

    #[cold]
    fn fail(&mut self, index: usize, completion: &Completion) -> Result<bool> {
        let stream = &mut self.tracks[index].stream;
        stream.connection.qp.entry.counters.failed(completion.status() == Status::FLUSHED);
        // The peer's own account of it is the better one.
        self.peer.tend()?;
        let hint = if completion.status() == Status::RETRIES_EXCEEDED {
            "; check the link, and --gid-index at both ends"
        } else {
            ""
        };
        bail!("{} failed: {}{hint}", stream.describe(&self.script, completion.id())?, completion.status())
    }

    /// Squares a paused and drained stream with its responder.
    fn settle(&mut self, index: usize) -> Result<()> {
        let (track, workload) = (&mut self.tracks[index], &self.script.workload);
        // Nothing says when an unreliable write has landed.
        let checks_writes = workload.check && workload.transport == Transport::Rc;
        let written_bytes = checks_writes.then_some(std::mem::take(&mut track.stream.written_bytes));
        let (lost, _) =
            self.peer.settle(&track.stream.connection.far, track.stream.arrivals, written_bytes)?;
        self.tally.lost += lost.saturating_sub(track.lost);
        track.lost = track.lost.max(lost);
        Ok(())
    }

    /// Gives a drained track its next stretch: up to the next check, on a new connection, or none.
    fn resume(&mut self, index: usize) -> Result<()> {
        let track = &mut self.tracks[index];
        let is_spent = track.stream.queue.posted == track.limit;
        if is_spent && track.left == 0 {
            // It is settled after the run, where the wait adds to nobody's latency.
            track.is_done = true;
            self.unfinished -= 1;
            return Ok(());
        }
        if track.stream.queue.posted > 0 {
            self.settle(index)?;
        }
        if is_spent {
            let spent = self.tracks.swap_remove(index);
            self.peer.close(spent.stream.connection)?;
            let successor = self.open(index, spent.stream.rng, spent.left)?;
            self.tracks.push(Track { is_queued: spent.is_queued, ..successor });
            let last = self.tracks.len() - 1;
            self.tracks.swap(index, last);
        }
        let (track, workload) = (&mut self.tracks[index], &self.script.workload);
        let stretch = if workload.check { workload.depth.into() } else { u64::MAX };
        track.stream.queue.pause_at = track.limit.min(track.stream.queue.posted.saturating_add(stretch));
        if !std::mem::replace(&mut track.is_queued, true) {
            self.queue.push_back(index);
        }
        Ok(())
    }

    /// Ends each track as soon as it can: after one more request if its last was unsignaled.
    fn wind_down(&mut self) -> Result<()> {
        self.pace = None;
        for index in 0..self.tracks.len() {
            let Track { stream, limit, left, is_done, .. } = &mut self.tracks[index];
            *limit = stream.queue.posted + u64::from(stream.queue.posted > stream.queue.signaled);
            (*left, stream.queue.pause_at) = (0, *limit);
            if !*is_done && stream.queue.retired == *limit {
                self.resume(index)?;
            }
        }
        Ok(())
    }
}
