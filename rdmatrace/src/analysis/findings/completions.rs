//! Explains a QP's first completion with an error.

use super::context::{Qp, RuleContext, is_send};
use super::describe::{self, duration, hex, moment};
use super::memory::{self, REMOTE_ATOMIC, REMOTE_READ, REMOTE_WRITE};
use super::store::{FindingBuilder, Kind};
use crate::model::*;

const LOC_LEN: Status = Status(1);
const LOC_QP_OP: Status = Status(2);
const LOC_PROT: Status = Status(4);
const REM_INV_REQ: Status = Status(9);
const REM_ACCESS: Status = Status(10);
const REM_OP: Status = Status(11);
const RETRY_EXC: Status = Status(12);
const RNR_RETRY_EXC: Status = Status(13);

/// Whether the peer answered the request, and refused it.
pub fn is_refusal(status: Status) -> bool {
    matches!(status, REM_INV_REQ | REM_ACCESS | REM_OP)
}

pub fn ran_out_of_retries(status: Status) -> bool {
    matches!(status, RETRY_EXC | RNR_RETRY_EXC)
}

/// A first error, with all that bears on it.
pub struct Case<'a> {
    pub context: &'a RuleContext<'a>,
    pub qp: Qp<'a>,
    pub peer: Option<Qp<'a>>,
    pub error: Failure,
}

impl Case<'_> {
    pub fn kind(&self) -> Kind {
        let Failure { status, request, receive, .. } = self.error;
        let sent = request.filter(|request| is_send(request.opcode));
        let could_overflow =
            |sent: Request| self.peer_capacity().is_none_or(|(least, _)| sent.length > least);
        match status {
            RETRY_EXC if self.has_worked() => Kind::PeerLost,
            RETRY_EXC => Kind::PeerUnreachable,
            RNR_RETRY_EXC => Kind::ReceiverNotReady,
            REM_ACCESS => Kind::RemoteAccess,
            LOC_PROT => Kind::LocalProtection,
            REM_INV_REQ if sent.is_some_and(could_overflow) => Kind::RecvTooSmall,
            LOC_LEN if request.is_none() && receive != Some(false) => Kind::RecvTooSmall,
            // Soft-RoCE has its own pair of statuses for it.
            REM_OP if self.is_soft_roce() && sent.is_some_and(could_overflow) => Kind::RecvTooSmall,
            LOC_QP_OP if self.is_soft_roce() && receive == Some(true) => Kind::RecvTooSmall,
            _ => Kind::QpFailed,
        }
    }

    pub fn note(&self) -> FindingBuilder {
        let (ep, error) = (self.qp.ep, self.error);
        let mut note = match self.kind() {
            Kind::PeerLost => self.with_path(self.lost()),
            Kind::PeerUnreachable => self.with_path(self.unreachable()),
            Kind::ReceiverNotReady => self.not_ready(),
            Kind::RemoteAccess => memory::remote(self),
            Kind::LocalProtection => memory::local(self),
            Kind::RecvTooSmall => self.too_small(),
            _ => self.other(),
        };
        if error.ambiguous {
            note =
                note.proven(false).and("A later request had the same wr_id, and may be the one that failed.");
        }
        if error.found {
            note = note.and("The completion was found in its CQ, and may be much older.");
        }
        if ep.closed_ns.is_some_and(|closed_ns| closed_ns <= error.time_ns)
            && error.status == RETRY_EXC
            && !error.found
        {
            note = note.severity(Severity::Info).and("The connection was being closed by then.");
        }
        note.with("status", error.status.to_string())
            .with("vendor_error", error.vendor_error.map(|code| format!("{code:#x} ({code})")))
            .with("wr_id", error.wr_id.map(hex))
            .with("flushes", self.qp.counter(EpCounter::Flushes))
            .with_request(error.request)
            .with_peer(ep)
    }

    /// Such as "A write of 64 bytes to QP 18 at 192.0.2.2 failed with REM_ACCESS_ERR (10)".
    pub fn opening(&self) -> String {
        let Failure { status, request, receive, .. } = self.error;
        let peer = describe::peer(self.qp.ep);
        match (receive, request) {
            (Some(true), _) => format!("A receive from {peer} failed with {status}"),
            (_, Some(Request { opcode: Opcode::Read, .. })) => {
                format!("A {} from {peer} failed with {status}", describe::request(request))
            }
            _ => format!("A {} to {peer} failed with {status}", describe::request(request)),
        }
    }

    fn is_soft_roce(&self) -> bool {
        let provider = self.context.world.ias.get(&self.qp.ep.ia).and_then(|ia| ia.provider.as_ref());
        provider.is_some_and(|provider| provider.starts_with("librxe"))
    }

    fn peer_capacity(&self) -> Option<(u32, u32)> {
        self.context.capacity_bytes(self.peer?)
    }

    fn has_worked(&self) -> bool {
        self.error.successes > 0 || self.qp.activity.packets.is_some_and(|packets| packets.rx > Some(0))
    }

    /// A cause of silence that we can see, at either end.
    fn seen_cause(&self) -> Option<String> {
        let port = self.context.port_of(self.qp.ep).filter(|port| !port.is_active());
        let down = port.and_then(|port| Some(format!("the local port is {}", port.state.as_ref()?)));
        down.or_else(|| describe::why_deaf(self.context, self.qp.ep, self.peer?, self.error.time_ns))
    }

    fn lost(&self) -> FindingBuilder {
        let last = self.qp.activity.last_success_ns();
        let worked =
            last.map_or("It had worked before".to_owned(), |ns| format!("It last worked at {}", moment(ns)));
        let note = match self.seen_cause() {
            Some(cause) => FindingBuilder::new(
                format!("{}: {cause}. {worked}.", self.opening()),
                "This error is only the echo: find why that happened. At teardown, let requests complete before \
                 either end goes.",
            ),
            None => FindingBuilder::new(
                format!("{}: the peer stopped answering, likely because it exited or its QP failed. {worked}.", self.opening()),
                "Look at the peer first, in its log and its dmesg, for a crash, the OOM killer or an earlier error. \
                 If it was well, look for a link that flapped or drops packets; a greater timeout rides out a short outage.",
            )
            .proven(false),
        };
        note.with("successes", self.error.successes).with("last_worked_s", last.map(|ns| ns as f64 / 1e9))
    }

    fn unreachable(&self) -> FindingBuilder {
        let (settings, opening) = (&self.qp.ep.settings, self.opening());
        if let Some(cause) = self.seen_cause() {
            return FindingBuilder::new(
                format!("{opening}: {cause}."),
                "Both QPs must be in RTR or RTS, on active ports and naming each other, before either posts. \
                 Check the exchange of QP numbers, and put a barrier after it.",
            );
        }
        let port_mtu = self.context.port_of(self.qp.ep).and_then(|port| port.mtu_bytes);
        let gids = settings.gid.zip(settings.peer_gid);
        let is_routed = |gid: std::net::Ipv6Addr| !gid.is_unicast_link_local();
        let hint = if let Some((path, port)) =
            settings.path_mtu_bytes.zip(port_mtu).filter(|(path, port)| path > port)
        {
            format!(
                "The path MTU of {path} is above the port's {port}: lower it, or raise the interface's MTU."
            )
        } else if gids
            .is_some_and(|(own, peer)| own.to_canonical().is_ipv4() != peer.to_canonical().is_ipv4())
        {
            "One GID is IPv4 and the other IPv6: choose the same kind at both ends (NCCL_IB_GID_INDEX, UCX_IB_GID_INDEX).".to_owned()
        } else if settings.peer_gid.is_none() && settings.peer_lid.is_some() {
            "Check that the LID is the peer's (ibstat), and that both ports are in one subnet and partition."
                .to_owned()
        } else if settings.gid.is_some_and(|gid| !is_routed(gid))
            || settings.gid_type.as_ref().is_some_and(|it| it.contains("v1"))
        {
            "This GID does not cross a router: choose a RoCE v2 GID with the interface's address (NCCL_IB_GID_INDEX, UCX_IB_GID_INDEX).".to_owned()
        } else {
            "Ping the peer's address from this one with full-size packets (ping -M do -s), and check that both ends use \
             the same RoCE version, and that the switches pass this traffic class and UDP port 4791."
                .to_owned()
        };
        let history = match self.qp.is_whole() {
            true => "the peer never answered this QP, so likely the path or its address is wrong",
            false => "the peer has not answered since we attached, and we cannot tell whether it did before",
        };
        FindingBuilder::new(
            format!("{opening}: {history}."),
            format!("{hint} Check too that the peer's QP had reached RTR."),
        )
        .proven(false)
    }

    fn with_path(&self, note: FindingBuilder) -> FindingBuilder {
        let settings = &self.qp.ep.settings;
        let tried = self
            .error
            .request
            .filter(|request| !request.found)
            .map(|request| self.error.time_ns.saturating_sub(request.posted_ns));
        let timeout =
            |code| format!("{code} ({})", settings.ack_timeout_ns().map_or("for ever".to_owned(), duration));
        note.with("gid", settings.gid.map(|gid| gid.to_canonical()))
            .with("peer_gid", settings.peer_gid.map(|gid| gid.to_canonical()))
            .with("gid_index", settings.gid_index)
            .with("gid_type", &settings.gid_type)
            .with("traffic_class", settings.traffic_class)
            .with("path_mtu_bytes", settings.path_mtu_bytes)
            .with("port_mtu_bytes", self.context.port_of(self.qp.ep).and_then(|port| port.mtu_bytes))
            .with("timeout", settings.timeout.map(timeout))
            .with("retry_cnt", settings.retry_cnt)
            .with("tried_for", tried.map(duration))
    }

    fn not_ready(&self) -> FindingBuilder {
        let retries = self
            .qp
            .ep
            .settings
            .rnr_retry
            .map_or("the retries".to_owned(), |count| format!("rnr_retry {count}"));
        FindingBuilder::new(
            format!("{}: the peer had no receive posted, and {retries} ran out.", self.opening()),
            "Post the peer's receives before it connects, and repost each before the sender may use it again. \
             rnr_retry 7 waits for ever, which turns this error into a delay.",
        )
        .with_rnr(self.qp, self.peer)
    }

    fn too_small(&self) -> FindingBuilder {
        let sent = self.error.request.map(|request| request.length);
        let capacity =
            if sent.is_some() { self.peer_capacity() } else { self.context.capacity_bytes(self.qp) };
        let holds =
            capacity.map(
                |(least, most)| if least == most { format!("{least}") } else { format!("{least} to {most}") },
            );
        let at_peer = self.peer.and_then(Qp::first_error).map(|error| error.status);
        let (cause, proven) = match (sent, holds) {
            (Some(sent), Some(holds)) => (
                format!("the peer's receives hold only {holds} bytes"),
                capacity.is_some_and(|(_, most)| sent > most) || at_peer.is_some(),
            ),
            (Some(_), None) => {
                ("likely it is longer than the peer's receive, which we cannot see".to_owned(), false)
            }
            (None, holds) => (
                format!(
                    "the message was {}longer than the buffer{}",
                    if self.error.status == LOC_LEN { "" } else { "likely " },
                    holds.map(|holds| format!(" of {holds} bytes")).unwrap_or_default()
                ),
                self.error.status == LOC_LEN && self.error.receive.is_some(),
            ),
        };
        let advice = "Post receives as long as the longest send (40 bytes more on UD), and check that both ends \
                      have the same message size configured. Trace both to see both lengths.";
        FindingBuilder::new(format!("{}: {cause}.", self.opening()), advice)
            .proven(proven)
            .with("recv_least_bytes", capacity.map(|(least, _)| least))
            .with("recv_most_bytes", capacity.map(|(_, most)| most))
            .with("peer_status", at_peer.map(|status| status.to_string()))
    }

    fn other(&self) -> FindingBuilder {
        if let Some(note) = self.closed_to_it().or_else(|| memory::bad_buffer(self)) {
            return note;
        }
        let (cause, advice) = match self.error.status {
            LOC_LEN => (
                "the message is longer than the port or its buffer allows",
                "Split it: a port takes 1 or 2 GiB at most, and UD one MTU.",
            ),
            LOC_QP_OP => (
                "the device found the request inconsistent with the QP",
                "Check its opcode, flags and SGEs against the QP's type, and that nothing overwrites the queue's memory.",
            ),
            REM_INV_REQ => (
                "the peer's QP refused it as invalid",
                "Check that the peer's qp_access_flags allow this operation, that its max_dest_rd_atomic is at least \
                 this end's max_rd_atomic, that the path MTUs agree, and that an atomic's address is a multiple of 8.",
            ),
            REM_OP => (
                "the peer could not carry it out, likely for a bad receive buffer",
                "Trace the peer: its own first error has the cause.",
            ),
            _ => (
                "the QP has stopped, and we cannot tell why",
                "Look up the vendor's error, and read the kernel's log (dmesg) at both ends.",
            ),
        };
        FindingBuilder::new(format!("{}: {cause}.", self.opening()), advice).proven(false)
    }

    /// The note for a request that the peer's QP does not allow, whatever the region.
    pub fn closed_to_it(&self) -> Option<FindingBuilder> {
        let (right, access) =
            (memory::right_for(self.error.request?.opcode)?, self.peer?.ep.settings.access?);
        let is_refused = matches!(self.error.status, REM_INV_REQ | REM_ACCESS) && access & right.bit == 0;
        is_refused.then(|| {
            FindingBuilder::new(
                format!("{}: the qp_access_flags of that QP lack {}.", self.opening(), right.name),
                format!("Add {} to qp_access_flags where the peer moves its QP to INIT.", right.name),
            )
            .with("peer_qp_access", memory::names(access, &[REMOTE_WRITE, REMOTE_READ, REMOTE_ATOMIC]))
        })
    }
}
