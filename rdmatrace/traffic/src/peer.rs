//! A requester's responder, wherever it runs, and the connections to it.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, bail};

use crate::host::Host;
use crate::ledger::Role;
use crate::protocol::{Answer, Defect, Endpoint, Lane, Order};
use crate::responder::Responder;
use crate::verbs::{CmChannel, Cq, Qp, QpShape, Retries, Rights};
use crate::wire::{Wire, quote};
use crate::workload::{Op, Workload};

enum Place {
    /// Driven by this thread.
    Here(Box<Responder>),
    There(Wire),
}

/// A requester's QP and what it faces.
pub struct Connection {
    pub qp: Qp,
    pub far: Endpoint,
}

/// The responder of one lane.
pub struct Peer {
    place: Place,
    cm: Option<Rc<CmChannel>>,
    cm_listener: Option<SocketAddr>,
    workload: Workload,
    host: Host,
}

impl Peer {
    /// Starts a responder for `lane` at the far end of `wire`, or in this thread.
    pub fn new(host: &Host, lane: &Lane, wire: Option<Wire>) -> Result<Self> {
        let workload = lane.workload.clone();
        workload.fit(&host.device, lane.connections)?;
        let place = match wire {
            None => Place::Here(Box::new(Responder::new(host, lane)?)),
            Some(mut wire) => {
                ask(&mut wire, lane)?;
                Place::There(wire)
            }
        };
        let cm = workload.cm.then(|| CmChannel::new(&host.device, host.timeout)).transpose()?;
        Ok(Self { place, cm, cm_listener: None, workload, host: host.clone() })
    }

    /// Gives an order, and waits for the answer.
    pub fn order(&mut self, order: Order) -> Result<Answer> {
        match &mut self.place {
            Place::Here(responder) => responder.obey(order),
            Place::There(wire) => ask(wire, &order),
        }
    }

    /// Lets a responder in this thread take in what has arrived. True if anything had.
    #[inline]
    pub fn progress(&mut self) -> Result<bool> {
        if let Place::Here(responder) = &mut self.place { responder.progress() } else { Ok(false) }
    }

    /// Keeps up the heartbeat with a responder elsewhere, and fails if it has failed or gone.
    pub fn tend(&mut self) -> Result<()> {
        let Place::There(wire) = &mut self.place else { return Ok(()) };
        match wire.try_receive()? {
            Some(answer) => Err(unexpected(accept(wire, answer)?)),
            None => Ok(()),
        }
    }

    /// What to wake up for on its behalf.
    #[inline]
    pub fn wakers(&self) -> (Option<&Cq>, Option<BorrowedFd<'_>>) {
        match &self.place {
            Place::Here(responder) => (responder.cq(), None),
            Place::There(wire) => (None, Some(wire.socket())),
        }
    }

    /// Makes a healthy connection whose requests complete on `cq`.
    pub fn open(&mut self, cq: &Rc<Cq>) -> Result<Connection> {
        self.open_with(cq, None, Retries::HEALTHY)
    }

    /// Makes a connection. rdma_cm has its own `retries`.
    pub fn open_with(&mut self, cq: &Rc<Cq>, defect: Option<Defect>, retries: Retries) -> Result<Connection> {
        let mut connection = self.create(cq, defect)?;
        let Connection { qp, far } = &mut connection;
        match &self.cm {
            Some(cm) => cm.established()?,
            None => qp.connect(&far.address, far.qp, retries)?,
        }
        let (peer, min_rnr_timer) = (self.host.device.port.address, retries.min_rnr_timer);
        self.order(Order::Connect { qp: far.qp, peer, peer_qp: qp.num(), min_rnr_timer })?;
        Ok(connection)
    }

    /// Makes the two QPs of a connection, and leaves them in INIT.
    pub fn create(&mut self, cq: &Rc<Cq>, defect: Option<Defect>) -> Result<Connection> {
        let qp = if self.cm.is_some() { self.dial(cq, true)?.0 } else { self.new_qp(cq, None)? };
        match self.order(Order::Create { defect })? {
            Answer::Created(far) => Ok(Connection { qp, far }),
            other => Err(unexpected(other)),
        }
    }

    /// Sends an rdma_cm request to the responder's port, at which it listens or not.
    pub fn dial(&mut self, cq: &Rc<Cq>, listen: bool) -> Result<(Qp, SocketAddr)> {
        let address = match self.cm_listener {
            Some(address) => address,
            None => match self.order(Order::Bind { listen })? {
                Answer::Bound { ip, port } => *self.cm_listener.insert(SocketAddr::new(ip, port)),
                other => return Err(unexpected(other)),
            },
        };
        let mut qp = self.new_qp(cq, Some(address))?;
        qp.cm_connect()?;
        Ok((qp, address))
    }

    /// This end's rdma_cm events.
    pub fn cm(&self) -> Result<&Rc<CmChannel>> {
        self.cm.as_ref().context("this lane does not use rdma_cm")
    }

    /// Waits until the responder has seen `arrivals` messages, and has it check the writes. Returns how many
    /// messages were lost so far, and the failure of a defective responder.
    pub fn settle(
        &mut self,
        far: &Endpoint,
        arrivals: u64,
        written_bytes: Option<u64>,
    ) -> Result<(u64, Option<String>)> {
        match self.order(Order::Settle { qp: far.qp, arrivals, written_bytes })? {
            Answer::Settled { lost, failure } => Ok((lost.min(arrivals), failure.as_deref().map(quote))),
            other => Err(unexpected(other)),
        }
    }

    /// Tears down an idle connection at both ends.
    pub fn close(&mut self, mut connection: Connection) -> Result<()> {
        if self.workload.cm || self.workload.flush {
            connection.qp.disconnect()?;
        }
        self.order(Order::Close { qp: connection.far.qp })?;
        self.cm.as_ref().map_or(Ok(()), |cm| cm.disconnected())
    }

    fn new_qp(&self, cq: &Rc<Cq>, cm_target: Option<SocketAddr>) -> Result<Qp> {
        let workload = &self.workload;
        let ops: Vec<Op> = workload.ops.iter().map(|share| share.op).collect();
        let shape = QpShape {
            ops: &ops,
            send_depth: workload.depth,
            sges: workload.sges,
            inline_bytes: workload.inline,
            ..QpShape::least(Role::Requester, workload.transport)
        };
        let mut qp = Qp::new(cq, shape, cm_target.map(|address| self.cm()?.resolve(address)).transpose()?)?;
        qp.init(Rights::None)?;
        Ok(qp)
    }
}

fn ask(wire: &mut Wire, question: &impl serde::Serialize) -> Result<Answer> {
    // A peer that has hung up may have said why.
    let sent = wire.send(question);
    let answer = wire.receive()?;
    let answer = accept(wire, answer)?;
    sent.map(|()| answer)
}

fn accept(wire: &Wire, answer: Answer) -> Result<Answer> {
    match answer {
        Answer::Failed(why) => bail!("the peer at {} gave up: {}", wire.peer, quote(&why)),
        other => Ok(other),
    }
}

fn unexpected(answer: Answer) -> anyhow::Error {
    anyhow!("the peer answered out of turn: {}", quote(&format!("{answer:?}")))
}
