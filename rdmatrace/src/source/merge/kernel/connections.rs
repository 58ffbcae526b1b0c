//! Follows listeners and connections through the records of the connection manager.

use std::collections::{HashMap, HashSet, VecDeque};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use rdmatrace_common::kernel::{Address, Record, What, attribute, cm_state, event, state};

use super::ledger::{Change, Ledger};
use super::owners::QpRef;
use crate::model::ConnectionStep::{self, *};
use crate::model::IaCounter::{self, *};
use crate::model::{Connection, Counter, EpCounter, Errno, EventKind, Id, QpType, RejectReason};
use crate::source::draft::Draft;

/// How many connections that have ended, or whose owner is not known, are kept for the messages still under way.
const LINKS_KEPT: usize = 20_000;
/// The status of a SIDR reply when nobody listens.
const SIDR_UNSUPPORTED: i32 = 1;

/// Whose a record is.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    pub process: Id,
    pub ia: Option<Id>,
}

/// This side of one connection.
#[derive(Debug, Default)]
struct Link {
    owner: Option<Owner>,
    qp: Option<QpRef>,
    /// Its own address and its peer's, from the latest record that had them.
    addresses: Option<[Address; 2]>,
    /// When its request was sent or received.
    began_ns: Option<u64>,
    is_passive: bool,
    is_established: bool,
    is_closed: bool,
    is_destroyed: bool,
    asked_to_disconnect: bool,
    /// The messages that may be repeated and that have come or gone, a bit for each counter.
    messages: u128,
    /// Those that are counted. The rest wait until the owner is known.
    counted: u128,
}

/// Every connection that is being followed.
#[derive(Default)]
pub struct Connections {
    /// By communication id or, without one, by the address of the rdma_cm id.
    links: HashMap<u64, Link>,
    /// The links that may be dropped, oldest first.
    retired: VecDeque<u64>,
    /// The communication id of each rdma_cm id that a request has made. One that is dropped loses that before its end.
    requests: HashMap<u64, u64>,
    /// The ids whose port the kernel picked.
    picked: HashSet<u64>,
}

/// An address with its port, as people write it.
fn written(address: &Address) -> Option<String> {
    let ip = match address.family.into() {
        libc::AF_INET => IpAddr::from(address.v4),
        libc::AF_INET6 => IpAddr::from(address.v6),
        libc::AF_IB => return Some(Ipv6Addr::from(address.v6).to_string()),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(address.port)).to_string())
}

impl Connections {
    /// Takes in the next record. It has no `owner` if that is not watched, or if the kernel no longer knew it.
    pub fn follow(&mut self, draft: &mut Draft, ledger: &mut Ledger, record: &Record, owner: Option<Owner>) {
        match record.what {
            What::BindAny => {
                self.picked.insert(record.object);
                return;
            }
            // Listening on an unbound id binds it.
            What::Listen if record.state == state::IDLE => _ = self.picked.insert(record.object),
            What::Destroy if !record.is_part => _ = self.picked.remove(&record.object),
            _ => {}
        }
        if record.what == What::Listen || record.state == state::LISTEN {
            let link = &mut Link { owner, ..Link::default() };
            return Turn { draft, ledger, record, link }.listener(self.picked.contains(&record.object));
        }

        let ends = record.what == What::Destroy;
        let request = if ends { self.requests.remove(&record.object) } else { None };
        let has_local_id = record.local_id != 0 || request.is_some();
        let key = request.unwrap_or(if has_local_id { record.local_id.into() } else { record.object });
        if (record.what, record.code) == (What::Event, event::CONNECT_REQUEST) && has_local_id {
            self.requests.insert(record.object, key);
        }
        let is_new = !self.links.contains_key(&key);
        let link = self.links.entry(key).or_default();
        link.owner = owner.or(link.owner);
        Turn { draft, ledger, record, link }.connection();
        link.is_destroyed |= ends;
        if has_local_id && (ends || is_new && owner.is_none()) {
            self.retire(key);
        }
        if ends || !has_local_id && owner.is_none() {
            self.links.remove(&record.object);
        }
    }

    fn retire(&mut self, key: u64) {
        self.retired.push_back(key);
        if self.retired.len() > LINKS_KEPT
            && let Some(oldest) = self.retired.pop_front()
            && self.links.get(&oldest).is_some_and(|link| link.is_destroyed || link.owner.is_none())
        {
            self.links.remove(&oldest);
        }
    }
}

/// One record, and all that it may change.
struct Turn<'a> {
    draft: &'a mut Draft,
    ledger: &'a mut Ledger,
    record: &'a Record,
    link: &'a mut Link,
}

impl Turn<'_> {
    fn time_ns(&self) -> u64 {
        self.draft.moment(self.record.time_ns)
    }

    fn ia(&self) -> Option<Id> {
        self.link.owner?.ia
    }

    fn is_datagram(&self) -> bool {
        QpType::from(u32::from(self.record.qp_type)) == QpType::Ud
    }

    fn count(&mut self, counters: &[IaCounter]) {
        if let Some(ia) = self.ia() {
            counters.iter().for_each(|counter| self.draft.count(ia, *counter, 1));
        }
    }

    fn count_once(&mut self, counter: IaCounter) {
        self.link.messages |= 1 << counter.index();
    }

    fn change(&mut self, change: Change) {
        self.ledger.note(self.link.qp, change);
    }

    fn tell(&mut self, step: ConnectionStep, reason: Option<u32>) {
        let (Some(owner), record) = (self.link.owner, self.record) else { return };
        let [address, peer_address] = self.link.addresses.unwrap_or([record.address, record.peer_address]);
        let connection = Connection {
            step,
            address: written(&address),
            peer_address: written(&peer_address).filter(|_| step != Listening),
            elapsed_ns: self.link.began_ns.map(|began_ns| self.time_ns().saturating_sub(began_ns)),
            reason: reason.map(RejectReason::new),
            errno: (record.status < 0).then(|| Errno(record.status.saturating_neg())),
        };
        let otherwise = owner.ia.unwrap_or(owner.process);
        self.ledger.event(self.draft, record, self.link.qp, otherwise, EventKind::Connection(connection));
    }

    /// A wildcard listener has no device, but has a part on each, and those count.
    fn listener(mut self, was_picked: bool) {
        let may_listen = matches!(self.record.state, state::IDLE | state::ADDR_BOUND);
        match self.record.what {
            What::Listen if may_listen && self.ia().is_some() => {
                self.count(&[if was_picked { ListenAny } else { Listen }, CmListen]);
                self.tell(Listening, None);
            }
            What::Destroy => self.count(&[ListenFree]),
            _ => {}
        }
    }

    fn connection(mut self) {
        let record = self.record;
        if record.object != 0 {
            self.link.addresses = Some([record.address, record.peer_address]);
        }
        self.claim_qp();
        match record.what {
            What::Event => self.event(),
            What::Sent => self.sent(),
            What::Received => self.received(),
            What::SendSidrRep if record.cm_state != cm_state::SIDR_REQ_RCVD => {}
            // Only an accept gives the id a QP.
            What::SendSidrRep if record.qp_num != 0 => self.established(&[CmAhResolved, ConnAccepted]),
            What::SendSidrRep => {
                self.count(&[ConnRejected]);
                self.tell(RejectSent, Some(RejectReason::CONSUMER_DEFINED));
            }
            What::SendRej if (cm_state::REQ_SENT..=cm_state::MRA_REP_RCVD).contains(&record.cm_state) => {
                self.count(&[if record.code == RejectReason::CONSUMER_DEFINED {
                    CmUserRejTx
                } else {
                    CmErrRejTx
                }]);
                if matches!(record.cm_state, cm_state::REQ_RCVD | cm_state::MRA_REQ_SENT) {
                    self.count(&[ConnRejected]);
                }
                self.tell(RejectSent, Some(record.code));
            }
            What::Disconnect if record.local_id != 0 => self.ask_to_disconnect(),
            // The kernel takes its part back from an id whose request the listener has turned away, and a program's
            // listener does that only for want of room.
            What::Destroy
                if self.link.is_passive
                    && record.state == state::CONNECT
                    && !record.has_cm_id
                    && !record.is_kernel =>
            {
                self.count(&[CmErrReqFullq]);
                self.tell(BacklogFull, None);
            }
            What::Destroy if record.is_iwarp && self.link.is_passive && !self.link.is_established => {
                self.count(&[ConnRejected]);
            }
            _ => {}
        }
        while self.ia().is_some() && self.link.counted != self.link.messages {
            let index = (self.link.messages & !self.link.counted).trailing_zeros();
            self.link.counted |= 1 << index;
            self.count(&[IaCounter::ALL[index as usize]]);
        }
    }

    fn sent(&mut self) {
        match self.record.code {
            attribute::REQ => self.request_sent(CmReqTx),
            attribute::SIDR_REQ => self.request_sent(CmAhReqTx),
            attribute::REP => self.count(&[CmRepTx, ConnAccepted]),
            attribute::RTU => {
                self.count_once(CmRtuTx);
                self.established(&[CmActiveEst]);
            }
            attribute::DREQ => {
                self.count_once(CmDreqTx);
                self.ask_to_disconnect();
                self.close(Disconnected);
            }
            attribute::DREP => self.count_once(CmDrepTx),
            attribute::MRA => self.count_once(CmMraTx),
            _ => self.count_once(CmErrRejTx),
        }
    }

    fn received(&mut self) {
        use cm_state::*;
        let state = self.record.cm_state;
        let (counter, is_unexpected) = match self.record.code {
            attribute::REP => (Some(CmRepRx), false),
            attribute::RTU => (Some(CmRtuRx), false),
            attribute::DREP => (Some(CmDrepRx), false),
            attribute::DREQ => {
                (Some(CmDreqRx), matches!(state, IDLE..=MRA_REQ_RCVD | REP_RCVD | MRA_REP_SENT))
            }
            attribute::MRA => (Some(CmMraRx), !matches!(state, REQ_SENT | REP_SENT | ESTABLISHED)),
            // A reject that fits is counted from its event, which has the reason.
            _ => (None, matches!(state, IDLE | DREQ_RCVD | TIMEWAIT)),
        };
        counter.into_iter().for_each(|counter| self.count_once(counter));
        if is_unexpected {
            self.count(&[CmErrUnexpected]);
        }
    }

    /// Ties the link to its QP, at the first record that names one.
    fn claim_qp(&mut self) {
        let (record, Some(ia), None) = (self.record, self.ia(), self.link.qp) else { return };
        if record.qp_num != 0 {
            let is_starting = self.link.is_passive || record.what == What::Sent;
            // Otherwise it was connected before we watched. On iWARP, its start is never seen.
            let alive_ns = if is_starting || record.is_iwarp { self.time_ns() } else { 0 };
            self.link.qp = Some(QpRef { ia, qp_num: record.qp_num, alive_ns });
            let peer_address = written(&record.peer_address).filter(|_| !self.is_datagram());
            self.change(Change::Claimed { address: written(&record.address), peer_address });
        }
    }

    fn request_sent(&mut self, message: IaCounter) {
        self.link.began_ns = Some(self.time_ns());
        self.count(&[message]);
        self.change(Change::Count(EpCounter::Connect));
        self.tell(RequestSent, None);
    }

    fn established(&mut self, counters: &[IaCounter]) {
        if !std::mem::replace(&mut self.link.is_established, true) {
            self.count(counters);
            self.tell(Established, None);
        }
    }

    fn ask_to_disconnect(&mut self) {
        if !std::mem::replace(&mut self.link.asked_to_disconnect, true) {
            self.change(Change::Count(EpCounter::Disconnect));
            self.change(Change::Closed { time_ns: self.time_ns() });
        }
    }

    fn close(&mut self, step: ConnectionStep) {
        if !std::mem::replace(&mut self.link.is_closed, true) {
            self.change(Change::Closed { time_ns: self.time_ns() });
            self.tell(step, None);
        }
    }

    fn event(&mut self) {
        let Record { code, status, is_iwarp, .. } = *self.record;
        let timed_out = status == -libc::ETIMEDOUT;
        if timed_out {
            self.count(&[CmErrTimeout]);
        }
        if code >= event::CONNECT_RESPONSE {
            self.change(Change::Event);
        }
        if is_iwarp && !self.link.is_passive && (event::CONNECT_ERROR..=event::ESTABLISHED).contains(&code) {
            self.change(Change::Count(EpCounter::Connect));
        }
        match code {
            event::CONNECT_REQUEST => {
                (self.link.is_passive, self.link.began_ns) = (true, Some(self.time_ns()));
                self.count(&[ConnRequests]);
                if !is_iwarp {
                    self.count(&[if self.is_datagram() { CmAhReqRx } else { CmReqRx }]);
                }
                self.tell(RequestReceived, None);
            }
            event::ESTABLISHED if self.is_datagram() => self.established(&[CmAhResolved]),
            event::ESTABLISHED if is_iwarp && self.link.is_passive => {
                self.established(&[CmPassiveEst, ConnAccepted])
            }
            event::ESTABLISHED => self.established(&[if is_iwarp { CmActiveEst } else { CmPassiveEst }]),
            event::DISCONNECTED if is_iwarp => {
                self.change(Change::DisconnectUnknown);
                self.close(Disconnected);
            }
            event::DISCONNECTED if timed_out => self.tell(Disconnected, None),
            event::DISCONNECTED => self.close(PeerDisconnected),
            event::REJECTED if status > 0 => {
                let is_users = status as u32 == RejectReason::CONSUMER_DEFINED;
                self.count(&[if is_users { CmUserRejRx } else { CmErrRejRx }]);
                self.rejected(Some(status as u32));
            }
            event::REJECTED => self.rejected(None),
            // A datagram request was refused. It gets the reason that a connection would.
            event::UNREACHABLE if status == SIDR_UNSUPPORTED => {
                self.rejected(Some(RejectReason::INVALID_SERVICE_ID))
            }
            event::UNREACHABLE if status > 0 => self.rejected(Some(RejectReason::CONSUMER_DEFINED)),
            event::UNREACHABLE if timed_out => self.failed(TimedOut),
            event::UNREACHABLE | event::CONNECT_ERROR => self.failed(Failed),
            event::ADDR_ERROR => self.failed(AddressFailed),
            event::ROUTE_ERROR => self.failed(RouteFailed),
            _ => {}
        }
    }

    /// iWARP gives an errno in place of a reason.
    fn rejected(&mut self, reason: Option<u32>) {
        match (reason, self.record.status.saturating_neg()) {
            (Some(RejectReason::INVALID_SERVICE_ID), _) | (_, libc::ECONNREFUSED) => {
                self.count(&[CmErrRefused])
            }
            (Some(RejectReason::TIMEOUT | RejectReason::STALE_CONN), _) | (_, libc::ECONNRESET) => {
                self.count(&[CmErrReset]);
            }
            _ => {}
        }
        self.tell(Rejected, reason);
    }

    fn failed(&mut self, step: ConnectionStep) {
        self.count(&[CmErr]);
        self.tell(step, None);
    }
}
