//! The record of what the generator did, in the shape and under the names of the tracer's report.
//!
//! It shares no code with the tracer, so that each can check the other.

use std::io::{BufWriter, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use serde::Serialize;
use serde::ser::SerializeMap;

use crate::workload::{Op, Transport};

macro_rules! counters {
    ($(#[$doc:meta])* $name:ident { $($field:ident)* }) => {
        $(#[$doc])*
        #[derive(Clone, Default, Serialize)]
        pub struct $name { $(pub $field: u64),* }

        impl std::ops::AddAssign<&Self> for $name {
            fn add_assign(&mut self, other: &Self) { $(self.$field += other.$field;)* }
        }
    };
}

counters! {
    /// What was done to a device.
    IaCounters {
        pd_alloc pd_free mr_reg mr_reg_bytes mr_dereg cq_create cq_destroy qp_create qp_destroy srq_create srq_destroy
        listen_any listen_free conn_requests conn_accepted conn_rejected
    }
}

counters! {
    /// What was done to a QP.
    QpCounters {
        connect disconnect post_send post_send_bytes post_send_ud post_send_ud_bytes post_recv post_recv_bytes
        post_write post_write_bytes post_write_imm post_write_imm_bytes post_read post_read_bytes
        post_cmp_swap post_fetch_add recv recv_bytes recv_imm recv_imm_bytes recv_ud recv_ud_bytes
        recv_rdma_imm recv_rdma_imm_bytes post_signaled post_inline post_refused completion_errors flushes
    }
}

counters! {
    /// What was done to a CQ.
    CqCounters { polls polls_found polls_empty completions arms waits events }
}

counters! {
    /// What was done to a shared receive queue.
    SrqCounters { post_srq_recv post_srq_recv_bytes }
}

impl QpCounters {
    /// Counts `times` requests that the provider accepted.
    #[inline]
    pub fn posted(&mut self, transport: Transport, op: Op, bytes: u32, times: u64) {
        let (count, sum) = match op {
            _ if transport == Transport::Ud => (&mut self.post_send_ud, &mut self.post_send_ud_bytes),
            Op::Send | Op::SendImm => (&mut self.post_send, &mut self.post_send_bytes),
            Op::Write => (&mut self.post_write, &mut self.post_write_bytes),
            Op::WriteImm => (&mut self.post_write_imm, &mut self.post_write_imm_bytes),
            Op::Read => (&mut self.post_read, &mut self.post_read_bytes),
            Op::CmpSwap => (&mut self.post_cmp_swap, &mut 0),
            Op::FetchAdd => (&mut self.post_fetch_add, &mut 0),
        };
        *count += times;
        *sum += u64::from(bytes) * times;
    }

    /// Counts a successful receive of `bytes` of payload, which the peer caused with `op`.
    pub fn received(&mut self, transport: Transport, op: Op, bytes: u32) {
        let (count, sum) = match op {
            _ if transport == Transport::Ud => (&mut self.recv_ud, &mut self.recv_ud_bytes),
            Op::WriteImm => (&mut self.recv_rdma_imm, &mut self.recv_rdma_imm_bytes),
            Op::SendImm => (&mut self.recv_imm, &mut self.recv_imm_bytes),
            _ => (&mut self.recv, &mut self.recv_bytes),
        };
        *count += 1;
        *sum += u64::from(bytes);
    }

    /// Counts a completion that is not a success.
    pub fn failed(&mut self, is_flush: bool) {
        *(if is_flush { &mut self.flushes } else { &mut self.completion_errors }) += 1;
    }
}

/// The time from post to poll of a QP's timed requests, by kind.
#[derive(Clone, Default)]
pub struct Latencies([(u64, u64); 4]);

impl Latencies {
    const KINDS: [&str; 4] = ["send", "write", "read", "atomic"];

    /// Adds one successful request.
    #[inline]
    pub fn record(&mut self, op: Op, elapsed_ns: u64) {
        let (count, total_ns) = &mut self.0[match op {
            Op::Send | Op::SendImm => 0,
            Op::Write | Op::WriteImm => 1,
            Op::Read => 2,
            Op::CmpSwap | Op::FetchAdd => 3,
        }];
        *count += 1;
        *total_ns += elapsed_ns;
    }
}

impl Serialize for Latencies {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut map = out.serialize_map(None)?;
        for (kind, (count, total_ns)) in Self::KINDS.iter().zip(self.0).filter(|(_, (count, _))| *count > 0) {
            map.serialize_entry(kind, &serde_json::json!({ "count": count, "mean_ns": total_ns / count }))?;
        }
        map.end()
    }
}

/// Which end of a connection a QP is.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Requester,
    Responder,
}

/// A QP's part of the ledger.
#[derive(Clone, Serialize)]
pub struct QpEntry {
    pub qp_num: u32,
    #[serde(rename = "type")]
    pub transport: Transport,
    pub role: Role,
    pub counters: QpCounters,
    pub latency: Latencies,
}

impl QpEntry {
    /// That of a new QP.
    pub fn new(qp_num: u32, transport: Transport, role: Role) -> Self {
        Self { qp_num, transport, role, counters: QpCounters::default(), latency: Latencies::default() }
    }
}

#[derive(Default, Serialize)]
struct Entry<Counters> {
    counters: Counters,
}

#[derive(Default, Serialize)]
struct Ia {
    device: String,
    counters: IaCounters,
    totals: QpCounters,
    eps: Vec<QpEntry>,
    srqs: Vec<Entry<SrqCounters>>,
    evds: Vec<Entry<CqCounters>>,
}

/// The fault of a run.
#[derive(Clone, Serialize)]
pub struct FaultEntry {
    pub name: &'static str,
    pub finding: &'static str,
    /// The QP that it was put on, and the QP that one faced.
    pub qp_num: Option<u32>,
    pub peer_qp_num: Option<u32>,
    /// What the verbs library said.
    pub outcome: String,
}

#[derive(Default, Serialize)]
struct Book {
    format: &'static str,
    version: u32,
    pid: u32,
    ias: Vec<Ia>,
    fault: Option<FaultEntry>,
}

/// The ledger of this process. Objects count privately, and write here when they are made and destroyed.
#[derive(Clone)]
pub struct Ledger {
    book: Arc<Mutex<Book>>,
    /// Whether each QP is listed, which under endless churn takes endless memory.
    lists_qps: bool,
}

impl Ledger {
    /// An empty ledger.
    pub fn new(lists_qps: bool) -> Self {
        let book =
            Book { format: "rdmatrace-ledger", version: 1, pid: std::process::id(), ..Book::default() };
        Self { book: Arc::new(Mutex::new(book)), lists_qps }
    }

    /// Starts the account of a device.
    pub fn open(&self, device: &str) -> Account {
        let mut book = self.book();
        book.ias.push(Ia { device: device.to_owned(), ..Ia::default() });
        Account { ledger: self.clone(), index: book.ias.len() - 1 }
    }

    /// Notes the fault of this run.
    pub fn note_fault(&self, fault: FaultEntry) {
        self.book().fault = Some(fault);
    }

    /// Writes it as JSON. The counts of an object are there once it has been dropped.
    pub fn write(&self, out: impl Write) -> Result<()> {
        let mut out = BufWriter::new(out);
        serde_json::to_writer_pretty(&mut out, &*self.book())?;
        writeln!(out)?;
        Ok(out.flush()?)
    }

    fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An object's place among those of its kind, in order of creation.
#[derive(Clone, Copy)]
pub struct Line(usize);

/// One device's part of the ledger.
pub struct Account {
    ledger: Ledger,
    index: usize,
}

impl Account {
    /// Changes the device's own counters.
    pub fn count(&self, change: impl FnOnce(&mut IaCounters)) {
        self.edit(|ia| change(&mut ia.counters));
    }

    /// Counts a new QP, and keeps its place.
    pub fn qp_created(&self, entry: &QpEntry) -> Line {
        self.edit(|ia| {
            ia.counters.qp_create += 1;
            let line = Line(ia.eps.len());
            ia.eps.extend(self.ledger.lists_qps.then(|| entry.clone()));
            line
        })
    }

    /// Files a QP's final counts.
    pub fn qp_closed(&self, line: Line, entry: &QpEntry, destroyed: bool) {
        self.edit(|ia| {
            ia.counters.qp_destroy += u64::from(destroyed);
            ia.totals += &entry.counters;
            if let Some(place) = ia.eps.get_mut(line.0) {
                place.clone_from(entry);
            }
        });
    }

    /// Counts a new CQ, and keeps its place.
    pub fn cq_created(&self) -> Line {
        self.edit(|ia| reserve(&mut ia.evds, &mut ia.counters.cq_create))
    }

    /// Files a CQ's final counts.
    pub fn cq_closed(&self, line: Line, counters: CqCounters, destroyed: bool) {
        self.edit(|ia| {
            ia.counters.cq_destroy += u64::from(destroyed);
            ia.evds[line.0] = Entry { counters };
        });
    }

    /// Counts a new shared receive queue, and keeps its place.
    pub fn srq_created(&self) -> Line {
        self.edit(|ia| reserve(&mut ia.srqs, &mut ia.counters.srq_create))
    }

    /// Files a shared receive queue's final counts.
    pub fn srq_closed(&self, line: Line, counters: SrqCounters, destroyed: bool) {
        self.edit(|ia| {
            ia.counters.srq_destroy += u64::from(destroyed);
            ia.srqs[line.0] = Entry { counters };
        });
    }

    fn edit<T>(&self, change: impl FnOnce(&mut Ia) -> T) -> T {
        change(&mut self.ledger.book().ias[self.index])
    }
}

fn reserve<T: Default>(entries: &mut Vec<T>, created: &mut u64) -> Line {
    *created += 1;
    entries.push(T::default());
    Line(entries.len() - 1)
}
