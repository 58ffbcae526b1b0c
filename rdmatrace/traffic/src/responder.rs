//! The passive end of one thread's connections. It trusts no order, as orders may come from another host.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::host::Host;
use crate::idle::Idler;
use crate::ledger::Role;
use crate::meter::Tally;
use crate::payload::{Layout, Pattern, WINDOWS};
use crate::protocol::{Answer, Defect, Endpoint, Lane, Order};
use crate::verbs::{
    CmChannel, CmId, Completion, Completions, Cq, Direction, Qp, QpShape, Region, Retries, Rights, Span, Srq,
    Status,
};
use crate::workload::{Op, Transport, Workload};

/// What a datagram's receive buffer begins with.
const GRH_BYTES: u32 = 40;
/// How long an unreliable message or a flush may be overdue before it is given up.
const GRACE: Duration = Duration::from_secs(1);
/// About what a provider allocates for a QP, and for each slot of a queue.
const QP_OVERHEAD_BYTES: u64 = 16 << 10;
const SLOT_OVERHEAD_BYTES: u64 = 256;

/// Receive buffers, each posted with its index as the `wr_id`.
struct Buffers {
    region: Region,
    bytes: u32,
    /// 0 when nobody will look at the contents, and all share the same memory.
    stride: usize,
}

impl Buffers {
    fn new(host: &Host, workload: &Workload, count: u32, bytes: u32) -> Result<Self> {
        let bytes = bytes + header_bytes(workload);
        let stride = if workload.check { bytes as usize } else { 0 };
        let region = Region::new(&host.device, (stride * count as usize).max(bytes as usize), Rights::None)?;
        Ok(Self { region, bytes, stride })
    }

    fn spans(&self, ids: std::ops::Range<u64>) -> impl Iterator<Item = (u64, Span<'_>)> {
        ids.map(|id| (id, self.region.span(id as usize * self.stride, self.bytes)))
    }
}

fn header_bytes(workload: &Workload) -> u32 {
    if workload.transport == Transport::Ud { GRH_BYTES } else { 0 }
}

struct Link {
    qp: Qp,
    region: Region,
    /// None under an SRQ, or when nothing arrives.
    buffers: Option<Buffers>,
    defect: Option<Defect>,
    arrivals: u64,
    lost: u64,
    failure: Option<String>,
    is_closing: bool,
}

/// Responder QPs that share a CQ.
pub struct Responder {
    links: BTreeMap<u32, Link>,
    shared: Option<(Rc<Srq>, Buffers)>,
    bound: Option<CmId>,
    cm: Option<Rc<CmChannel>>,
    cq: Rc<Cq>,
    room: Option<Box<Completions>>,
    pattern: Option<Pattern>,
    recv_depth: u32,
    /// Whether a wait ran out, and nothing has come since. One silence serves all QPs.
    is_silent: bool,
    /// What has arrived since somebody last took it.
    pub tally: Tally,
    lane: Lane,
    host: Host,
}

impl Responder {
    /// About how much memory a valid lane needs at this end.
    pub fn memory_bytes(lane: &Lane) -> u64 {
        let (workload, layout) = (&lane.workload, Layout::new(&lane.workload));
        let buffers = 2 * layout.slots as u64 * (layout.slot_bytes as u64 + u64::from(GRH_BYTES));
        let queues = QP_OVERHEAD_BYTES + 2 * u64::from(workload.depth) * SLOT_OVERHEAD_BYTES;
        let each =
            layout.responder_bytes as u64 + queues + if workload.uses(Op::arrives) { buffers } else { 0 };
        each.saturating_mul(lane.connections.into()).saturating_add(layout.pattern_bytes as u64)
    }

    /// Sets up for a valid lane, with no connection yet.
    pub fn new(host: &Host, lane: &Lane) -> Result<Self> {
        let (device, workload) = (&host.device, &lane.workload);
        workload.fit(device, lane.connections)?;
        let recv_depth = workload.recv_depth(device);
        let receives = recv_depth * lane.connections;
        let cq = Cq::new(device, receives.max(1), workload.api, Direction::Receive, workload.events)?;
        let mut shared = None;
        if workload.srq && receives > 0 {
            let (srq, buffers) =
                (Srq::new(device, receives)?, Buffers::new(host, workload, receives, workload.max_bytes())?);
            srq.post_recv(buffers.spans(0..receives.into()))?;
            shared = Some((srq, buffers));
        }
        Ok(Self {
            links: BTreeMap::new(),
            shared,
            bound: None,
            cm: workload.cm.then(|| CmChannel::new(device, host.timeout)).transpose()?,
            cq,
            room: (recv_depth > 0).then(Box::default),
            pattern: workload.check.then(|| Pattern::new(workload)),
            recv_depth,
            is_silent: false,
            tally: Tally::default(),
            lane: lane.clone(),
            host: host.clone(),
        })
    }

    /// Its CQ, if anything can complete there.
    pub fn cq(&self) -> Option<&Cq> {
        (self.recv_depth > 0).then_some(&self.cq)
    }

    /// Takes in what has arrived, and posts the buffers again. True if anything had.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        let Some(mut room) = self.room.take() else { return Ok(false) };
        let mut total = 0;
        loop {
            let completions = self.cq.poll(&mut room)?;
            completions.iter().try_for_each(|completion| self.receive(completion))?;
            total += completions.len();
            // One queue's worth at most, so that a fast peer cannot keep us here.
            if completions.len() < Completions::CAPACITY || total >= self.cq.capacity() as usize {
                self.room = Some(room);
                self.is_silent &= total == 0;
                return Ok(total > 0);
            }
        }
    }

    fn receive(&mut self, completion: &Completion) -> Result<()> {
        let (qp_num, id, workload) = (completion.qp_num(), completion.id(), &self.lane.workload);
        let repost = id..id + 1;
        let Some(link) = self.links.get_mut(&qp_num) else {
            // Left over from a QP that is gone. A shared buffer outlives it.
            return self
                .shared
                .as_ref()
                .map_or(Ok(()), |(srq, buffers)| srq.post_recv(buffers.spans(repost)));
        };
        if completion.status() != Status::SUCCESS {
            link.qp.entry.counters.failed(completion.status() == Status::FLUSHED);
            // Under rdma_cm the peer's disconnect may flush the QP before its order to close is read.
            let is_teardown = completion.status() == Status::FLUSHED && (link.is_closing || workload.cm);
            ensure!(
                is_teardown || link.defect.is_some(),
                "a receive on QP {qp_num} failed: {}",
                completion.status()
            );
            link.failure.get_or_insert_with(|| completion.status().to_string());
            return Ok(());
        }
        let (op, header) = (completion.cause(), header_bytes(workload));
        let bytes = completion.bytes().saturating_sub(header);
        link.qp.entry.counters.received(workload.transport, op, bytes);
        self.tally.add(1, bytes.into());
        let window = (workload.transport == Transport::Rc).then_some((link.arrivals % WINDOWS) as usize);
        link.arrivals += 1;
        let (srq, buffers) = match (&mut self.shared, &mut link.buffers) {
            (Some((srq, buffers)), _) => (Some(srq), buffers),
            (None, buffers) => (None, buffers.as_mut().context("a receive completed, but none was posted")?),
        };
        if let Some(pattern) = self.pattern.as_ref().filter(|_| op.is_send()) {
            let start = id as usize * buffers.stride + header as usize;
            pattern
                .check(buffers.region.bytes(start..start + bytes as usize), window)
                .with_context(|| format!("message {} to QP {qp_num}", link.arrivals))?;
        }
        match srq {
            Some(srq) => srq.post_recv(buffers.spans(repost)),
            None if link.defect.is_some() || link.is_closing => Ok(()),
            None => link.qp.post_recv(buffers.spans(repost)),
        }
    }

    /// Carries out an order.
    pub fn obey(&mut self, order: Order) -> Result<Answer> {
        match order {
            Order::Create { defect } => return self.create(defect).map(Answer::Created),
            Order::Bind { listen } => return self.bind(listen),
            Order::Settle { qp, arrivals, written_bytes } => return self.settle(qp, arrivals, written_bytes),
            Order::Connect { qp, peer, peer_qp, min_rnr_timer } => match &self.cm {
                Some(cm) => cm.established()?,
                None => {
                    let retries = Retries { min_rnr_timer: min_rnr_timer % 32, ..Retries::HEALTHY };
                    link(&mut self.links, qp)?.qp.connect(&peer, peer_qp, retries)?;
                }
            },
            Order::Reject => self.cm()?.request()?.reject()?,
            Order::PostReceive { qp } => {
                let link = link(&mut self.links, qp)?;
                link.qp.post_recv(link.buffers.as_ref().context("the QP takes no receives")?.spans(0..1))?;
            }
            Order::Close { qp } => self.close(qp)?,
            Order::Finish => {}
        }
        Ok(Answer::Done)
    }

    fn cm(&self) -> Result<&Rc<CmChannel>> {
        self.cm.as_ref().context("the peer asks for rdma_cm, which it did not announce")
    }

    fn bind(&mut self, listen: bool) -> Result<Answer> {
        let ip = self.host.cm_address.or(self.host.device.port.ip());
        let ip = ip.context("rdma_cm needs the IP address of this port; give --cm-address")?;
        let mut id = self.cm()?.bind(SocketAddr::new(ip, 0))?;
        if listen {
            id.listen()?;
        }
        Ok(Answer::Bound { ip, port: self.bound.insert(id).port() })
    }

    fn create(&mut self, defect: Option<Defect>) -> Result<Endpoint> {
        let (device, workload) = (&self.host.device, &self.lane.workload);
        ensure!(
            self.links.len() < self.lane.connections as usize,
            "the peer asks for more QPs than it announced"
        );
        let layout = Layout::new(workload);
        let rights = if defect == Some(Defect::ReadOnlyRegion) { Rights::Read } else { Rights::All };
        let mut region = Region::new(device, layout.responder_bytes, rights)?;
        if let Some(pattern) = &self.pattern {
            let reads = region.bytes(Layout::READS_AT..layout.writes_at);
            reads.copy_from_slice(&pattern.bytes()[..reads.len()]);
        }
        let srq = self.shared.as_ref().map(|(srq, _)| srq.clone());
        let recv_depth = if srq.is_some() { 0 } else { self.recv_depth };
        let bytes = workload.max_bytes() / if defect == Some(Defect::SmallReceives) { 4 } else { 1 };
        let buffers =
            (recv_depth > 0).then(|| Buffers::new(&self.host, workload, recv_depth, bytes)).transpose()?;

        let shape = QpShape { srq, recv_depth, ..QpShape::least(Role::Responder, workload.transport) };
        let mut qp = Qp::new(&self.cq, shape, self.cm.as_ref().map(CmChannel::request).transpose()?)?;
        qp.init(if defect == Some(Defect::ClosedQp) { Rights::None } else { Rights::All })?;
        if let Some(buffers) = buffers.as_ref().filter(|_| defect != Some(Defect::NoReceives)) {
            qp.post_recv(buffers.spans(0..recv_depth.into()))?;
        }
        if self.cm.is_some() {
            qp.cm_accept()?;
        }
        let endpoint = Endpoint { address: device.port.address, qp: qp.num(), region: region.remote() };
        let link =
            Link { qp, region, buffers, defect, arrivals: 0, lost: 0, failure: None, is_closing: false };
        self.links.insert(endpoint.qp, link);
        Ok(endpoint)
    }

    fn settle(&mut self, qp: u32, arrivals: u64, written_bytes: Option<u64>) -> Result<Answer> {
        let is_reliable = self.lane.workload.transport == Transport::Rc;
        let patience = if is_reliable { self.host.timeout } else { GRACE };
        let came = self.progress_until(qp, patience, |link| {
            link.arrivals + link.lost >= arrivals || link.failure.is_some()
        })?;
        let link = link(&mut self.links, qp)?;
        ensure!(
            came || !is_reliable,
            "QP {qp} received {} messages, but the peer sent {arrivals}",
            link.arrivals
        );
        link.lost = arrivals.saturating_sub(link.arrivals).min(u64::MAX / 2);

        if let (Some(pattern), Some(sent)) = (&self.pattern, written_bytes) {
            let layout = Layout::new(&self.lane.workload);
            let slots =
                link.region.bytes(layout.writes_at..layout.responder_bytes).chunks_mut(layout.slot_bytes);
            let found = slots.map(|slot| pattern.check_slot(slot)).sum::<Result<usize>>();
            let found = found.with_context(|| format!("a write to QP {qp}"))?;
            if found as u64 != sent {
                bail!("corrupt payload: writes to QP {qp} left {found} bytes, but the peer wrote {sent}");
            }
        }
        Ok(Answer::Settled { lost: link.lost, failure: link.failure.clone() })
    }

    fn close(&mut self, qp: u32) -> Result<()> {
        let closing = link(&mut self.links, qp)?;
        closing.is_closing = true;
        if let Some(cm) = &self.cm {
            cm.disconnected()?;
        }
        if self.lane.workload.cm || self.lane.workload.flush {
            closing.qp.disconnect()?;
            self.is_silent = false;
            self.progress_until(qp, GRACE, |link| {
                let counters = &link.qp.entry.counters;
                link.arrivals + counters.completion_errors + counters.flushes >= counters.post_recv
            })?;
        }
        self.links.remove(&qp);
        Ok(())
    }

    /// False if `patience` passes with no completion while `qp` is not yet `done`.
    fn progress_until(&mut self, qp: u32, patience: Duration, done: impl Fn(&Link) -> bool) -> Result<bool> {
        let (mut idler, mut progressed) = (Idler::new(self.lane.workload.events, true), Instant::now());
        while !done(link(&mut self.links, qp)?) {
            if self.progress()? {
                progressed = Instant::now();
                idler.reset();
            } else if self.is_silent || progressed.elapsed() > patience {
                self.is_silent = true;
                return Ok(false);
            } else {
                idler.rest([self.cq(), None], None, true, Duration::MAX)?;
            }
        }
        Ok(true)
    }
}

fn link(links: &mut BTreeMap<u32, Link>, qp: u32) -> Result<&mut Link> {
    links.get_mut(&qp).with_context(|| format!("the peer names QP {qp}, which it does not have"))
}
