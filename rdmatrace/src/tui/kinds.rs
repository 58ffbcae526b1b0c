//! Each kind of table: its rows, their default order, and which columns matter most.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use Need::*;

use super::layout::Block;
use super::page;
use super::view_model::ViewModel;
use crate::human;
use crate::model::*;
use crate::output::columns::{comm, count, device, ep, evd, number, pid, port};
use crate::output::table::{self, Cell, Column, Row};

/// How much a column is needed when not all fit. Lower ranks come first.
#[derive(Clone, Copy)]
pub enum Need {
    /// Before all others, even where it holds only dashes.
    Always,
    /// At this rank if some row has a value, else last.
    Rank(u8),
    /// At this rank if the rows differ in it, else late.
    IfVaried(u8),
}

/// A column of a table on the screen.
pub struct Slot<T> {
    pub column: Column<T>,
    pub need: Need,
    /// The width down to which its text may be cut. Numbers are never cut.
    pub shrinks_to: Option<usize>,
}

const fn slot<T>(column: Column<T>, need: Need) -> Slot<T> {
    Slot { column, need, shrinks_to: None }
}

const fn text<T>(column: Column<T>, need: Need, least: usize) -> Slot<T> {
    Slot { column, need, shrinks_to: Some(least) }
}

/// What comes first in the default order: the greatest.
type Rank = (Option<Severity>, [u32; 3]);

/// One kind of table.
pub struct Kind<T: 'static> {
    pub title: &'static str,
    /// The default order, in words.
    pub order: &'static str,
    /// What stands in place of an empty table.
    pub if_none: &'static str,
    pub slots: &'static [Slot<T>],
    pub rows: for<'a> fn(&'a Report) -> Vec<Row<'a, T>>,
    /// Names a row from one report to the next.
    pub key: fn(&Row<T>) -> u64,
    pub rank: fn(&Row<T>, &ViewModel) -> Rank,
    pub finding: for<'a> fn(&Row<'a, T>, &'a ViewModel) -> Option<&'a Finding>,
    pub is_idle: fn(&Row<T>, &ViewModel) -> bool,
    pub is_gone: fn(&Row<T>) -> bool,
    pub page: fn(&Row<T>, &ViewModel, usize) -> Block,
}

/// Ranks by powers of two of the load, so that rows with like loads do not trade places at every frame.
fn rank(model: &ViewModel, id: Id, standing: u32, (bytes, calls): (u64, u64)) -> Rank {
    let magnitude = |amount: u64| u64::BITS - amount.leading_zeros();
    let severity =
        model.finding(id).map(|finding| finding.severity).filter(|severity| *severity > Severity::Info);
    (severity, [standing, magnitude(bytes), if bytes == 0 { magnitude(calls) } else { 0 }])
}

/// The traffic in one direction: in bytes, or in packets where no verbs call that we see stands behind it.
fn flow<T>(row: &Row<T>, bytes: Known, calls: Known, packets: Known) -> Cell {
    let is_unexplained = bytes == Known::UNKNOWN || ((bytes + calls).value == 0 && packets.value > 0);
    if is_unexplained && packets != Known::UNKNOWN {
        row.per_second(packets, Cell::PacketRate)
    } else {
        row.bandwidth(bytes)
    }
}

fn tx<T>(row: &Row<T>, recent: &EpValues, packets: Packets) -> Cell {
    flow(row, recent.tx_bytes(), recent.posts(), packets.sent_lately())
}

fn rx<T>(row: &Row<T>, recent: &EpValues, packets: Packets) -> Cell {
    flow(row, recent.rx_bytes(), recent.known(EpCounter::RecvCompletions), packets.received_lately())
}

fn has_exited<T>(row: &Row<T>) -> bool {
    row.owner.is_some_and(|(process, _)| process.exited)
}

fn has_failed(ep: &EpReport) -> bool {
    (ep.ep.state == QpState::Err && ep.ep.closed_ns.is_none())
        || ep.counters.get(EpCounter::CompletionErrors) > Some(0)
}

/// Queue pairs.
pub static EPS: Kind<EpReport> = Kind {
    title: "Queue pairs",
    order: "worst, then busiest",
    if_none: "No queue pair so far.",
    slots: &[
        slot(pid(), IfVaried(4)),
        text(comm(), IfVaried(14), 15),
        slot(device(), IfVaried(6)),
        slot(ep::QP, Always),
        slot(ep::TYPE, Rank(8)),
        slot(ep::STATE, Always),
        text(ep::PEER, Rank(1), 16),
        slot(Column::amounts("TX", |row| tx(row, &row.it.recent, row.it.recent_packets)), Always),
        slot(Column::amounts("RX", |row| rx(row, &row.it.recent, row.it.recent_packets)), Always),
        slot(ep::POST_RATE, Rank(7)),
        slot(ep::RECV_RATE, Rank(9)),
        slot(ep::PACKET_TX_RATE, Rank(18)),
        slot(ep::PACKET_RX_RATE, Rank(19)),
        slot(ep::WINDOW, Rank(2)),
        slot(ep::WINDOW_MAX, Rank(20)),
        slot(ep::RECV_DEPTH, Rank(11)),
        slot(ep::P50, Rank(10)),
        slot(ep::P99, Rank(3)),
        slot(ep::MEAN, Rank(4)),
        slot(ep::OLDEST, Rank(12)),
        slot(ep::SENT, Rank(15)),
        slot(ep::RECEIVED, Rank(16)),
        slot(ep::ERRORS, Always),
        slot(ep::FLUSHES, Rank(17)),
        slot(ep::REFUSED, Rank(13)),
    ],
    rows: |report| table::rows(report, |ia| &ia.eps).collect(),
    key: |row| row.it.ep.id.0,
    rank: |row, model| {
        let standing = if has_failed(row.it) { 2 } else { u32::from(!ep::is_gone(row)) };
        rank(model, row.it.ep.id, standing, ep::load(&row.it.recent, &row.it.recent_packets))
    },
    finding: |row, model| model.finding(row.it.ep.id),
    is_idle: |row, model| {
        let notable = has_failed(row.it) || ep::is_gone(row) || row.it.waiting.is_some();
        !notable && model.finding(row.it.ep.id).is_none() && model.history.is_idle(row.it.ep.id)
    },
    is_gone: ep::is_gone,
    page: page::ep,
};

/// Each process's use of each device.
pub static IAS: Kind<IaReport> = Kind {
    title: "Processes and their devices",
    order: "worst, then busiest",
    if_none: "No process has opened an RDMA device so far.",
    slots: &[
        slot(pid(), Always),
        text(comm(), Always, 15),
        slot(device(), Always),
        slot(
            Column::names("STATE", |row| Cell::text(if has_exited(row) { "exited" } else { "live" })),
            IfVaried(2),
        ),
        slot(Column::amounts("QPS", |row| count(row.it.counters.known(IaCounter::QpLive))), Always),
        slot(Column::amounts("CQS", |row| count(row.it.counters.known(IaCounter::CqLive))), Rank(3)),
        slot(Column::amounts("MRS", |row| count(row.it.counters.known(IaCounter::MrLive))), Rank(4)),
        slot(
            Column::amounts("MEMORY", |row| {
                Cell::of(row.it.counters.get(IaCounter::MrLiveBytes), Cell::Bytes)
            }),
            Rank(7),
        ),
        slot(Column::amounts("TX", |row| tx(row, &row.it.recent_totals, row.it.recent_packets)), Always),
        slot(Column::amounts("RX", |row| rx(row, &row.it.recent_totals, row.it.recent_packets)), Always),
        slot(Column::amounts("POST/s", |row| row.rate(row.it.recent_totals.posts())), Rank(7)),
        slot(
            Column::amounts("POLL/s", |row| row.rate(row.it.recent_evd_totals.known(EvdCounter::Polls))),
            Rank(8),
        ),
        slot(Column::amounts("SENT", |row| Cell::known(row.it.totals.tx_bytes(), Cell::Bytes)), Rank(9)),
        slot(Column::amounts("RECEIVED", |row| Cell::known(row.it.totals.rx_bytes(), Cell::Bytes)), Rank(10)),
        slot(
            Column::amounts("ERR", |row| count(row.it.evd_totals.known(EvdCounter::CompletionErrors))),
            Rank(1),
        ),
        slot(
            Column::amounts("FAILED CALLS", |row| count(row.it.counters.known(IaCounter::CallsFailed))),
            Rank(7),
        ),
        slot(Column::names("PROVIDER", |row| Cell::of(row.it.provider.as_ref(), Cell::text)), Rank(11)),
    ],
    rows: |report| table::rows(report, std::slice::from_ref).collect(),
    key: |row| row.it.id.0,
    rank: |row, model| {
        let standing = row
            .owner
            .map_or(0, |(process, _)| u32::from(!process.exited) * (1 + u32::from(process.pid.is_some())));
        rank(model, row.it.id, standing, ep::load(&row.it.recent_totals, &row.it.recent_packets))
    },
    finding: |row, model| model.finding(row.it.id),
    is_idle: |_, _| false,
    is_gone: has_exited,
    page: page::ia,
};

fn is_evd_gone(row: &Row<EvdReport>) -> bool {
    row.it.life.destroyed_ns.is_some() || has_exited(row)
}

/// Completion queues.
pub static EVDS: Kind<EvdReport> = Kind {
    title: "Completion queues",
    order: "worst, then busiest",
    if_none: "No completion queue seen so far.",
    slots: &[
        slot(pid(), IfVaried(1)),
        text(comm(), IfVaried(9), 15),
        slot(device(), IfVaried(2)),
        slot(evd::CQ, Always),
        slot(evd::STATE, Always),
        slot(evd::SIZE, Rank(3)),
        slot(evd::POLL_RATE, Always),
        slot(evd::EMPTY, Rank(4)),
        slot(evd::COMPLETION_RATE, Always),
        slot(evd::UNPOLLED, Rank(9)),
        slot(evd::BATCH, Rank(5)),
        slot(evd::EVENT_RATE, Rank(6)),
        slot(evd::POLLS, Rank(10)),
        slot(evd::COMPLETIONS, Rank(7)),
        slot(evd::ARMS, Rank(11)),
        slot(evd::WAITS, Rank(12)),
        slot(evd::BLOCKED, Rank(13)),
        slot(evd::ERRORS, Always),
        slot(evd::FLUSHES, Rank(8)),
    ],
    rows: |report| table::rows(report, |ia| &ia.evds).collect(),
    key: |row| row.it.id.0,
    rank: |row, model| {
        let [completions, polls] = [EvdCounter::Completions, EvdCounter::Polls]
            .map(|counter| row.it.recent.get(counter).unwrap_or(0));
        rank(model, row.it.id, (!is_evd_gone(row)).into(), (completions, polls))
    },
    finding: |row, model| model.finding(row.it.id),
    is_idle: |row, model| {
        !is_evd_gone(row) && model.finding(row.it.id).is_none() && model.history.is_idle(row.it.id)
    },
    is_gone: is_evd_gone,
    page: page::evd,
};

/// Ports.
pub static PORTS: Kind<PortReport> = Kind {
    title: "Ports",
    order: "worst first",
    if_none: "No RDMA port was found. `rdmatrace doctor` says why.",
    slots: &[
        slot(port::PORT, Always),
        slot(port::STATE, Always),
        slot(port::LINK, Rank(2)),
        slot(port::RATE, Rank(1)),
        slot(port::MTU, Rank(5)),
        slot(
            Column::amounts("TX", |row| {
                flow(
                    row,
                    row.it.recent.tx_bytes.into(),
                    Known::UNKNOWN,
                    port::packets(&row.it.recent)[0].into(),
                )
            }),
            Always,
        ),
        slot(
            Column::amounts("RX", |row| {
                flow(
                    row,
                    row.it.recent.rx_bytes.into(),
                    Known::UNKNOWN,
                    port::packets(&row.it.recent)[1].into(),
                )
            }),
            Always,
        ),
        slot(Column::amounts("TX USE", |row| utilisation(row, row.it.recent.tx_bytes)), Rank(3)),
        slot(Column::amounts("RX USE", |row| utilisation(row, row.it.recent.rx_bytes)), Rank(4)),
        slot(port::SENT, Rank(6)),
        slot(port::RECEIVED, Rank(7)),
        slot(port::FIRMWARE, Rank(8)),
    ],
    rows: |report| table::ownerless(report, &report.ports).collect(),
    key: |row| row.it.port.id.0,
    rank: |row, model| rank(model, row.it.port.id, 0, (0, 0)),
    finding: |row, model| model.finding(row.it.port.id),
    is_idle: |_, _| false,
    is_gone: |_| false,
    page: page::port,
};

fn utilisation(row: &Row<PortReport>, recent_bytes: Option<u64>) -> Cell {
    let both = row.report.rate(recent_bytes).zip(row.it.port.rate_bits_per_s.filter(|rate| *rate > 0));
    Cell::of(both, |(bytes_per_s, bits_per_s)| Cell::Share(bytes_per_s * 8.0 / bits_per_s as f64))
}

/// Events.
pub static EVENTS: Kind<Arc<Event>> = Kind {
    title: "Events",
    order: "latest first",
    if_none: "No event so far.",
    slots: &[
        slot(Column::amounts("TIME", |row| Cell::Moment(row.it.time_ns)), Always),
        slot(Column::names("PID", |row| number(row.it.subject.pid)), IfVaried(2)),
        slot(
            Column::names("DEVICE", |row| Cell::of(row.it.subject.device.as_ref(), Cell::text)),
            IfVaried(3),
        ),
        slot(Column::names("QP", |row| number(row.it.subject.qp_num)), Rank(1)),
        text(Column::names("WHAT", |row| Cell::text(&row.it.what)), Always, 50),
    ],
    rows: |report| table::ownerless(report, &report.events).rev().collect(),
    key: |row| Arc::as_ptr(row.it).addr() as u64,
    rank: |_, _| Rank::default(),
    finding: |_, _| None,
    is_idle: |_, _| false,
    is_gone: |_| false,
    page: page::event,
};

/// Findings.
pub static FINDINGS: Kind<Finding> = Kind {
    title: "Findings",
    order: "gravest first",
    if_none: "Nothing wrong was seen.",
    slots: &[
        slot(Column::amounts("TIME", |row| Cell::text(human::clock(row.it.time_ns as f64 / 1e9))), Rank(2)),
        slot(Column::names("SEVERITY", |row| Cell::text(row.it.severity.name())), Rank(1)),
        slot(Column::names("FINDING", |row| Cell::text(&row.it.id)), Always),
        slot(Column::names("WHERE", |row| Cell::text(&row.it.subject)), Always),
        text(Column::names("CAUSE", |row| Cell::text(&row.it.summary)), Rank(3), 16),
    ],
    rows: |report| table::ownerless(report, &report.findings).collect(),
    key: |row| BuildHasherDefault::<DefaultHasher>::new().hash_one((&row.it.id, row.it.subject.object)),
    rank: |_, _| Rank::default(),
    finding: |row, _| Some(row.it),
    is_idle: |_, _| false,
    is_gone: |_| false,
    page: page::finding,
};
