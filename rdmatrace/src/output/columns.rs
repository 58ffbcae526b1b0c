//! What a table can say of each kind of object. The text report and the dashboard each pick from here.

use std::collections::HashMap;

use super::table::{Cell, Column, Row};
use crate::model::*;

/// What stands in place of the pid of `process`, if it has none.
fn pidless(process: &ProcessReport) -> &'static str {
    if process.stands_for.is_some() { "many" } else { "kernel" }
}

/// The pid of the process that has the object.
pub const fn pid<T>() -> Column<T> {
    Column::names("PID", |row| {
        Cell::of(row.owner, |(process, _)| {
            process.pid.map_or(Cell::text(pidless(process)), |pid| Cell::Number(pid.into()))
        })
    })
}

/// The name of that process.
pub const fn comm<T>() -> Column<T> {
    Column::names("PROCESS", |row| Cell::of(row.owner, |(process, _)| Cell::text(&process.comm)))
}

/// The device of the object's IA.
pub const fn device<T>() -> Column<T> {
    Column::names("DEVICE", |row| Cell::of(row.owner, |(_, ia)| Cell::text(&ia.device)))
}

/// A process as its name and pid.
pub fn process_name(process: &ProcessReport) -> String {
    let pid = process.pid.map_or_else(|| pidless(process).to_owned(), |pid| pid.to_string());
    format!("{}[{pid}]", crate::human::plain(&process.comm))
}

/// A count, in full.
pub fn number(value: Option<impl Into<u64>>) -> Cell {
    Cell::of(value, |value| Cell::Number(value.into()))
}

/// A count, in full and with how well it is known.
pub fn count(known: Known) -> Cell {
    Cell::known(known, Cell::Number)
}

/// The gravest finding on each object that has one.
pub fn severities(report: &Report) -> HashMap<Id, Severity> {
    report
        .findings
        .iter()
        .rev()
        .filter_map(|finding| Some((finding.subject.object?, finding.severity)))
        .collect()
}

/// Queue pairs.
pub mod ep {
    use super::*;
    use EpCounter::*;

    type Of = Column<EpReport>;

    /// The kind of operation that the QP does most, with its times.
    fn main_latency(ep: &EpReport) -> Option<&LatencyReport> {
        let single = ep.latency.as_ref()?.iter().filter(|(kind, _)| **kind != Timed::Transfer);
        single.map(|(_, times)| times).max_by_key(|times| times.count)
    }

    /// The peer's address and QP number.
    pub fn peer(ep: &Ep) -> Option<String> {
        let qp_num =
            ep.settings.peer_qp_num.filter(|_| ep.kind.is_connected()).map(|number| format!("#{number}"));
        ep.settings.peer().into_iter().chain(qp_num).reduce(|address, number| format!("{address} {number}"))
    }

    /// A request in a few words, with all that tells it from others.
    pub fn request(request: &Request) -> String {
        let Request { opcode, length, remote_address, rkey, .. } = request;
        let mut text = format!("{opcode} of {length} B");
        if opcode.is_remote() {
            text += &format!(" at {remote_address:#x}, rkey {rkey:#x}");
        }
        if let Some(wr_id) = request.wr_id {
            text += &format!(", wr_id {wr_id:#x}");
        }
        text + if request.signaled { "" } else { ", unsignaled" }
    }

    /// Whether the QP was destroyed, or went with its process.
    pub fn is_gone(row: &Row<EpReport>) -> bool {
        row.it.ep.life.destroyed_ns.is_some() || row.owner.is_some_and(|(process, _)| process.exited)
    }

    /// How busy `counters` and `packets` say that a QP was: bytes, then requests and packets.
    pub fn load(counters: &EpValues, packets: &Packets) -> (u64, u64) {
        let events = counters.posts() + counters.known(RecvCompletions) + packets.sent() + packets.received();
        ((counters.tx_bytes() + counters.rx_bytes()).value, events.value)
    }

    fn level(row: &Row<EpReport>, counter: EpCounter, limit: fn(QpLimits) -> u32) -> Cell {
        Cell::known(row.it.counters.known(counter), |level| {
            Cell::Level(level, row.it.ep.limits.map(limit).map(u64::from))
        })
    }

    fn latency(row: &Row<EpReport>, time_ns: fn(&LatencyReport) -> u64) -> Cell {
        Cell::of(main_latency(row.it).map(time_ns), Cell::Duration)
    }

    pub const QP: Of = Of::names("QP", |row| Cell::Number(row.it.ep.qp_num.into()));
    pub const TYPE: Of = Of::names("TYPE", |row| Cell::text(row.it.ep.kind));
    pub const STATE: Of = Of::names("STATE", |row| match row.it.ep.state {
        QpState::Err if is_gone(row) && row.it.ep.closed_ns.is_none() => Cell::text("ERR,gone"),
        _ if is_gone(row) => Cell::text("gone"),
        QpState::Unknown => Cell::Unknown,
        state => Cell::text(state),
    });
    pub const PEER: Of = Of::names("PEER", |row| Cell::of(peer(&row.it.ep), Cell::Text));
    pub const POSTS: Of = Of::amounts("POSTS", |row| count(row.it.counters.posts()));
    pub const RECVS: Of = Of::amounts("RECVS", |row| count(row.it.counters.known(RecvCompletions)));
    pub const SENT: Of = Of::amounts("SENT", |row| Cell::known(row.it.counters.tx_bytes(), Cell::Bytes));
    pub const RECEIVED: Of =
        Of::amounts("RECEIVED", |row| Cell::known(row.it.counters.rx_bytes(), Cell::Bytes));
    pub const PACKETS_TX: Of = Of::amounts("PKTS TX", |row| count(row.it.packets.sent()));
    pub const PACKETS_RX: Of = Of::amounts("PKTS RX", |row| count(row.it.packets.received()));
    pub const TX: Of = Of::amounts("TX", |row| row.bandwidth(row.it.recent.tx_bytes()));
    pub const RX: Of = Of::amounts("RX", |row| row.bandwidth(row.it.recent.rx_bytes()));
    pub const POST_RATE: Of = Of::amounts("POST/s", |row| row.rate(row.it.recent.posts()));
    pub const RECV_RATE: Of = Of::amounts("RECV/s", |row| row.rate(row.it.recent.known(RecvCompletions)));
    pub const PACKET_TX_RATE: Of =
        Of::amounts("PKT TX/s", |row| row.rate(row.it.recent_packets.sent_lately()));
    pub const PACKET_RX_RATE: Of =
        Of::amounts("PKT RX/s", |row| row.rate(row.it.recent_packets.received_lately()));
    pub const WINDOW: Of = Of::amounts("WINDOW", |row| level(row, SendWindow, |limits| limits.max_send_wr));
    pub const WINDOW_MAX: Of =
        Of::amounts("WIN MAX", |row| level(row, SendWindowMax, |limits| limits.max_send_wr));
    pub const RECV_DEPTH: Of = Of::amounts("RECV Q", |row| match row.it.ep.srq {
        Some(_) => Cell::text("SRQ"),
        None => level(row, RecvDepth, |limits| limits.max_recv_wr),
    });
    pub const P50: Of = Of::amounts("P50", |row| latency(row, |times| times.p50_ns));
    pub const P99: Of = Of::amounts("P99", |row| latency(row, |times| times.p99_ns));
    pub const MEAN: Of = Of::amounts("MEAN", |row| {
        Cell::of(row.it.inexact.estimates.get(MEAN_LATENCY), |ns| {
            Cell::known(Known::about(*ns), Cell::Duration)
        })
    });
    pub const OLDEST: Of = Of::amounts("OLDEST", |row| {
        let is_dated = row.it.waiting.is_none_or(|request| !request.found);
        Cell::known(Known::from(row.it.oldest_age_ns).whole_if(is_dated), Cell::Duration)
    });
    pub const ERRORS: Of = Of::amounts("ERR", |row| count(row.it.counters.known(CompletionErrors)));
    pub const FLUSHES: Of = Of::amounts("FLUSHED", |row| count(row.it.counters.known(Flushes)));
    pub const REFUSED: Of = Of::amounts("REFUSED", |row| count(row.it.counters.known(PostRefused)));
}

/// Completion queues.
pub mod evd {
    use super::*;
    use EvdCounter::*;

    type Of = Column<EvdReport>;

    pub const CQ: Of = Of::names("CQ", |row| Cell::Number(row.it.number.into()));
    pub const STATE: Of = Of::names("STATE", |row| {
        let gone = row.it.life.destroyed_ns.is_some() || row.owner.is_some_and(|(process, _)| process.exited);
        Cell::text(if gone { "gone" } else { "live" })
    });
    pub const SIZE: Of = Of::amounts("SIZE", |row| number(row.it.size));
    pub const POLLS: Of = Of::amounts("POLLS", |row| count(row.it.counters.known(Polls)));
    pub const EMPTY: Of = Of::amounts("EMPTY", |row| ratio(row, PollsEmpty, Polls, Cell::Share));
    pub const BATCH: Of = Of::amounts("BATCH", |row| ratio(row, Completions, PollsFound, Cell::Amount));
    pub const COMPLETIONS: Of = Of::amounts("COMPLETIONS", |row| count(row.it.counters.known(Completions)));
    pub const UNPOLLED: Of = Of::amounts("UNPOLLED", |row| count(row.it.counters.known(Unpolled)));
    pub const POLL_RATE: Of = Of::amounts("POLL/s", |row| row.rate(row.it.recent.known(Polls)));
    pub const COMPLETION_RATE: Of = Of::amounts("COMPL/s", |row| row.rate(row.it.recent.known(Completions)));
    pub const EVENT_RATE: Of = Of::amounts("EVENT/s", |row| row.rate(row.it.recent.known(Events)));
    pub const ARMS: Of = Of::amounts("ARMS", |row| count(row.it.counters.known(Arms)));
    pub const WAITS: Of = Of::amounts("WAITS", |row| count(row.it.counters.known(Waits)));
    pub const BLOCKED: Of = Of::amounts("BLOCKED", |row| count(row.it.counters.known(WaitsBlocked)));
    pub const ERRORS: Of = Of::amounts("ERR", |row| count(row.it.counters.known(CompletionErrors)));
    pub const FLUSHES: Of = Of::amounts("FLUSHED", |row| count(row.it.counters.known(Flushes)));

    fn ratio(row: &Row<EvdReport>, part: EvdCounter, whole: EvdCounter, make: fn(f64) -> Cell) -> Cell {
        let both = row.it.counters.get(part).zip(row.it.counters.get(whole).filter(|whole| *whole > 0));
        Cell::of(both.map(|(part, whole)| part as f64 / whole as f64), make)
    }
}

/// Ports.
pub mod port {
    use super::*;

    type Of = Column<PortReport>;

    /// A port as its device and number.
    pub fn name(port: &Port) -> String {
        format!("{}/{}", crate::human::plain(&port.device), port.port)
    }

    /// The packets that a port sent and received.
    pub fn packets(port: &Port) -> [Option<u64>; 2] {
        [PortMetric::XmitPackets, PortMetric::RcvPackets].map(|metric| port.gain(metric))
    }

    pub const PORT: Of = Of::names("PORT", |row| Cell::Text(name(&row.it.port)));
    pub const STATE: Of = Of::names("STATE", |row| Cell::of(row.it.port.state.as_ref(), Cell::text));
    pub const LINK: Of = Of::names("LINK", |row| Cell::of(row.it.port.link_layer.as_ref(), Cell::text));
    pub const RATE: Of = Of::amounts("RATE", |row| {
        Cell::of(row.it.port.rate_bits_per_s, |bits| Cell::Bandwidth(bits as f64 / 8.0))
    });
    pub const MTU: Of = Of::amounts("MTU", |row| number(row.it.port.mtu_bytes));
    pub const FIRMWARE: Of = Of::names("FIRMWARE", |row| Cell::of(row.it.port.firmware.as_ref(), Cell::text));
    pub const SENT: Of = Of::amounts("SENT", |row| Cell::of(row.it.port.tx_bytes, Cell::Bytes));
    pub const RECEIVED: Of = Of::amounts("RECEIVED", |row| Cell::of(row.it.port.rx_bytes, Cell::Bytes));
    pub const TX_USE: Of = Of::amounts("TX USE", |row| Cell::of(row.it.tx_utilisation, Cell::Share));
    pub const RX_USE: Of = Of::amounts("RX USE", |row| Cell::of(row.it.rx_utilisation, Cell::Share));
    pub const TX: Of = Of::amounts("TX", |row| row.bandwidth(row.it.recent.tx_bytes));
    pub const RX: Of = Of::amounts("RX", |row| row.bandwidth(row.it.recent.rx_bytes));
}
