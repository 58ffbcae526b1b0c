//! One connection that is driven by hand, a request at a time.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::MESSAGE_BYTES;
use crate::host::Host;
use crate::payload::Layout;
use crate::peer::{Connection, Peer};
use crate::protocol::{Defect, Lane, Order};
use crate::verbs::{Completions, Cq, Direction, Region, Request, Retries, Rights, Status};
use crate::wire::Wire;
use crate::workload::Op;

/// Fewer than the send queue has, so that it can be overrun.
const CQ_ENTRIES: u32 = 16;
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A requester with one connection at most.
pub struct FaultyConnection {
    pub connection: Option<Connection>,
    /// Whether the responder's QP still exists.
    far_is_open: bool,
    region: Region,
    pub cq: Rc<Cq>,
    pub peer: Peer,
    pub lane: Lane,
    pub host: Host,
    /// When each request was posted, by `wr_id` less one.
    posted: Vec<Instant>,
    /// The status of each completion so far.
    pub statuses: Vec<Status>,
}

impl FaultyConnection {
    /// Sets up everything but the connection.
    pub fn new(host: &Host, lane: &Lane, wire: Option<Wire>) -> Result<Self> {
        Ok(Self {
            connection: None,
            far_is_open: false,
            peer: Peer::new(host, lane, wire)?,
            region: Region::new(&host.device, MESSAGE_BYTES as usize, Rights::None)?,
            cq: Cq::new(&host.device, CQ_ENTRIES, lane.workload.api, Direction::Send, false)?,
            lane: lane.clone(),
            host: host.clone(),
            posted: Vec::new(),
            statuses: Vec::new(),
        })
    }

    /// Connects both QPs.
    pub fn connect(&mut self, defect: Option<Defect>, retries: Retries) -> Result<()> {
        self.connection = Some(self.peer.open_with(&self.cq, defect, retries)?);
        self.far_is_open = true;
        Ok(())
    }

    /// Makes both QPs, and leaves them in INIT.
    pub fn create(&mut self) -> Result<&mut Connection> {
        let connection = self.peer.create(&self.cq, None)?;
        self.far_is_open = true;
        Ok(self.connection.insert(connection))
    }

    /// Connects to a QP that stays in INIT, and so drops what it is sent.
    pub fn connect_to_deaf(&mut self, retries: Retries) -> Result<()> {
        let Connection { qp, far } = self.create()?;
        qp.connect(&far.address, far.qp, retries)
    }

    /// The connection, once there is one.
    pub fn connection(&mut self) -> Result<&mut Connection> {
        self.connection.as_mut().context("the fault has no connection")
    }

    /// Has the responder destroy its QP.
    pub fn close_far(&mut self) -> Result<()> {
        if let Some(connection) = self.connection.as_ref().filter(|_| std::mem::take(&mut self.far_is_open)) {
            self.peer.order(Order::Close { qp: connection.far.qp })?;
        }
        Ok(())
    }

    /// Posts `count` sound, signaled requests in one call, the first of them as `spoil` leaves it.
    pub fn post(
        &mut self,
        count: u64,
        spoil: impl for<'a> Fn(Request<'a>, &'a Region) -> Request<'a>,
    ) -> Result<()> {
        let (op, first) = (self.op(), self.posted.len() as u64 + 1);
        let Connection { qp, far } = self.connection.as_mut().context("the fault has no connection")?;
        let at = if op == Op::Read { Layout::READS_AT } else { Layout::new(&self.lane.workload).writes_at };
        let (local, remote) = (self.region.span(0, MESSAGE_BYTES), far.region.offset(at));
        let sound =
            |id| Request { id, op, local, pieces: 1, remote, operand: 0, signaled: true, inline: false };
        self.posted.extend(std::iter::repeat_n(Instant::now(), count as usize));
        qp.post(
            first..first + count,
            |id| if id == first { spoil(sound(id), &self.region) } else { sound(id) },
        )
    }

    /// Posts `count` sound requests, and waits until they have succeeded.
    pub fn work(&mut self, count: u64) -> Result<()> {
        self.post(count, |request, _| request)?;
        self.succeed()
    }

    /// Waits until all requests have succeeded.
    pub fn succeed(&mut self) -> Result<()> {
        self.drain()?;
        self.statuses.iter().try_for_each(|status| {
            ensure!(*status == Status::SUCCESS, "a sound request failed: {status}");
            Ok(())
        })
    }

    /// Polls until all requests have completed, which must all be signaled.
    pub fn drain(&mut self) -> Result<()> {
        let start = Instant::now();
        self.poll()?;
        while self.statuses.len() < self.posted.len() {
            ensure!(
                start.elapsed() < self.host.timeout,
                "a request did not complete within {:?}",
                self.host.timeout
            );
            std::thread::sleep(POLL_INTERVAL);
            self.poll()?;
        }
        Ok(())
    }

    /// Polls once, and lets the responder make progress.
    pub fn poll(&mut self) -> Result<()> {
        let (op, mut room) = (self.op(), Completions::default());
        if let Some(Connection { qp, .. }) = &mut self.connection {
            for completion in self.cq.poll(&mut room)? {
                let posted = self.posted.get((completion.id() as usize).wrapping_sub(1));
                match (completion.status(), posted) {
                    (Status::SUCCESS, Some(posted)) => {
                        qp.entry.latency.record(op, posted.elapsed().as_nanos() as u64)
                    }
                    (status, _) => qp.entry.counters.failed(status == Status::FLUSHED),
                }
                self.statuses.push(completion.status());
            }
        }
        self.peer.progress()?;
        self.peer.tend()
    }

    /// Destroys the connection, and lets the responder go.
    pub fn finish(&mut self) -> Result<()> {
        let connection = self.connection.take().filter(|_| self.far_is_open);
        // Ours goes first: a stalled request must not see its peer vanish.
        if let Some(qp) = connection.map(|connection| connection.far.qp) {
            self.peer.order(Order::Close { qp })?;
        }
        self.peer.order(Order::Finish).map(drop)
    }

    fn op(&self) -> Op {
        self.lane.workload.ops[0].op
    }
}
