//! Queue pairs: what they are, which seldom changes, and what they did, which changes all the time.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{EpValues, Errno, Histogram, Id, Known, Life, Opcode, QpState, QpType, Status, at_rate};

/// What a queue pair is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ep {
    pub id: Id,
    pub ia: Id,
    pub qp_num: u32,
    #[serde(rename = "type")]
    pub kind: QpType,
    /// The best that we know: from the kernel, from an error completion, or else as the program set it.
    pub state: QpState,
    /// When its state last changed; null if we saw no change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_ns: Option<u64>,
    /// When it last went back to RESET.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reset_ns: Option<u64>,
    /// Whether this engine sees its verbs calls. If not, its data-path counters come from its queues, or are null.
    pub visible: bool,
    /// Whether its queues are read.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub queues_read: bool,
    /// Whether it was only found in the target's memory, and so may be the remains of a destroyed QP.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unconfirmed: bool,
    pub life: Life,
    /// When the program or the connection manager last moved it to ERR or RESET on purpose.
    pub closed_ns: Option<u64>,
    pub send_cq: Option<Id>,
    pub recv_cq: Option<Id>,
    pub srq: Option<Id>,
    /// What it was created with; null if we did not see that.
    pub limits: Option<QpLimits>,
    pub settings: QpSettings,
}

/// The sizes that the provider granted at creation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct QpLimits {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_bytes: u32,
    /// Whether every request is signaled, whatever its flags.
    pub sq_sig_all: bool,
}

/// The attributes set by ibv_modify_qp or known to the kernel. Timers and retry counts are in the verbs encoding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct QpSettings {
    pub port: Option<u8>,
    pub peer_qp_num: Option<u32>,
    pub gid_index: Option<u8>,
    pub gid: Option<Ipv6Addr>,
    /// The kind of the source GID, as sysfs names it, such as "RoCE v2".
    pub gid_type: Option<String>,
    pub peer_gid: Option<Ipv6Addr>,
    pub lid: Option<u16>,
    pub peer_lid: Option<u16>,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub path_mtu_bytes: Option<u32>,
    pub timeout: Option<u8>,
    pub retry_cnt: Option<u8>,
    pub rnr_retry: Option<u8>,
    pub min_rnr_timer: Option<u8>,
    pub max_rd_atomic: Option<u8>,
    pub max_dest_rd_atomic: Option<u8>,
    /// The `ibv_access_flags` that the peer's requests may use.
    pub access: Option<u32>,
    /// The local address and port, where the connection manager made the connection.
    pub address: Option<String>,
    /// The peer's address and port, likewise.
    pub peer_address: Option<String>,
}

impl QpSettings {
    /// How long the QP waits for an acknowledgement before it retries; none if unknown, or if it waits for ever.
    pub fn ack_timeout_ns(&self) -> Option<u64> {
        self.timeout.filter(|&exponent| exponent != 0).map(|exponent| 4096 << (exponent & 31))
    }

    /// How long the QP asks a sender to wait when no receive is posted.
    pub fn rnr_delay_ns(&self) -> Option<u64> {
        // In steps of 10 µs the codes run 1, 2, 3, 4, 6, 8, 12, 16 and so on; code 0 comes after code 31.
        self.min_rnr_timer.map(|code| match code & 31 {
            0 => 65_536 * 10_000,
            1 => 10_000,
            code => (u64::from(2 + code % 2) << (code / 2 - 1)) * 10_000,
        })
    }

    /// The peer's address, GID or LID, whichever tells most.
    pub fn peer(&self) -> Option<String> {
        let gid = || self.peer_gid.map(|gid| gid.to_canonical().to_string());
        self.peer_address.clone().or_else(gid).or_else(|| self.peer_lid.map(|lid| format!("lid {lid}")))
    }
}

/// What a queue pair has done since counting began. It has the id of its [`Ep`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EpActivity {
    pub id: Id,
    pub counters: EpValues,
    /// Packets, from the advance of the PSNs; null where the kernel does not tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub packets: Option<Packets>,
    /// The sizes of its send-queue requests, on the size scale.
    #[serde(default, skip_serializing_if = "Histogram::is_empty")]
    pub sizes: Histogram,
    /// Timing for each kind that has completed; null where requests cannot be matched with completions.
    pub latency: Option<BTreeMap<Timed, Latency>>,
    /// When the oldest request that is not retired was posted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub oldest_ns: Option<u64>,
    /// The oldest signaled request without a completion, once the queue has stood still for 50 ms.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<Request>,
    /// Whether the card has written the completion of that request, so that only a poll is missing; null if unknown.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting_is_done: Option<bool>,
    /// The oldest few requests that are not retired, as its send queue has them, while that stands still.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub open_requests: Vec<Request>,
    /// The estimated time that all its requests have spent in the send queue, from readings of its window.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queued_ns: Option<u64>,
    /// The least and greatest capacity among the receive buffers posted, in bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub recv_capacity_bytes: Option<(u32, u32)>,
    /// What went wrong, if anything did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trouble: Option<Box<QpErrors>>,
}

impl EpActivity {
    /// The same without its times, its sizes and its open requests, and with its packets as lower bounds.
    pub fn counts_alone(&self) -> Self {
        let packets =
            self.packets.map(|packets| Packets { partial: true, tx_per_s: None, rx_per_s: None, ..packets });
        Self {
            id: self.id,
            counters: self.counters,
            packets,
            trouble: self.trouble.clone(),
            ..Self::default()
        }
    }

    /// When its latest timed request completed.
    pub fn last_success_ns(&self) -> Option<u64> {
        self.latency.as_ref()?.values().map(|latency| latency.last_ns).max()
    }

    /// Its first completion with an error other than a flush.
    pub fn first_error(&self) -> Option<Failure> {
        self.trouble.as_ref()?.first_error
    }
}

/// Packets sent and received since counting began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Packets {
    pub tx: Option<u64>,
    pub rx: Option<u64>,
    /// Whether a 24-bit PSN may have gone round between two readings, so that these are lower bounds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_have_wrapped: bool,
    /// Whether the QP was connected, reset or destroyed between two readings, so that these are lower bounds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub partial: bool,
    /// Packets sent per second between the latest readings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tx_per_s: Option<u64>,
    /// Packets received, likewise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rx_per_s: Option<u64>,
}

impl Packets {
    /// Nothing known.
    pub const NONE: Self =
        Self { tx: None, rx: None, may_have_wrapped: false, partial: false, tx_per_s: None, rx_per_s: None };

    /// Those sent, as well as they are known.
    pub fn sent(&self) -> Known {
        Known::from(self.tx).whole_if(!self.partial && !self.may_have_wrapped)
    }

    /// Those received, likewise.
    pub fn received(&self) -> Known {
        Known::from(self.rx).whole_if(!self.partial && !self.may_have_wrapped)
    }

    /// Those sent, where these are the gain of one interval. What was missed at its set-up does not lower that.
    pub fn sent_lately(&self) -> Known {
        Known::from(self.tx).whole_if(!self.may_have_wrapped)
    }

    /// Those received, likewise.
    pub fn received_lately(&self) -> Known {
        Known::from(self.rx).whole_if(!self.may_have_wrapped)
    }

    /// Adds what is known of another QP's.
    pub fn absorb(&mut self, other: Self) {
        let add =
            |sum: Option<u64>, more: Option<u64>| sum.into_iter().chain(more).reduce(u64::saturating_add);
        (self.tx, self.rx) = (add(self.tx, other.tx), add(self.rx, other.rx));
        (self.tx_per_s, self.rx_per_s) =
            (add(self.tx_per_s, other.tx_per_s), add(self.rx_per_s, other.rx_per_s));
        self.partial |= other.partial;
        self.may_have_wrapped |= other.may_have_wrapped;
    }

    /// These counts taken as `seconds` at the latest rates, since readings do not keep step with frames.
    pub fn steadied(self, seconds: f64) -> Self {
        let steady = |per_s: Option<u64>| per_s.map(|per_s| at_rate(per_s, seconds));
        Self { tx: steady(self.tx_per_s).or(self.tx), rx: steady(self.rx_per_s).or(self.rx), ..self }
    }
}

/// What is timed, from post to polled completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Timed {
    Send,
    Write,
    Read,
    Atomic,
    /// A run of unsignaled requests, from the first to the completion of the signaled one that ends it.
    Transfer,
}

impl Timed {
    /// Each kind with its name, in the order of the counting tables.
    pub const ALL: [(Self, &str); 5] = [
        (Self::Send, "send"),
        (Self::Write, "write"),
        (Self::Read, "read"),
        (Self::Atomic, "atomic"),
        (Self::Transfer, "transfer"),
    ];
}

/// The timing of one kind of operation on one QP.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Latency {
    /// The times, on the latency scale.
    pub buckets: Histogram,
    pub total_ns: u64,
    pub min_ns: u64,
    pub max_ns: u64,
    /// When the first timed request was posted.
    pub first_ns: u64,
    /// When the last timed completion was polled.
    pub last_ns: u64,
    /// Whether only some of the requests were timed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sampled: bool,
}

/// One work request, as it was posted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Request {
    pub posted_ns: u64,
    /// Whether it was read from its queue, so that `posted_ns` is only when it was first seen there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub found: bool,
    pub opcode: Opcode,
    /// Null where the queue's owner keeps none, as UCX does.
    pub wr_id: Option<u64>,
    /// The sum of its SGEs.
    pub length: u32,
    pub sges: u32,
    pub signaled: bool,
    pub inline: bool,
    /// The address of its first SGE.
    pub address: u64,
    /// The key of its first SGE.
    pub lkey: u32,
    /// Meaningful for writes, reads and atomics.
    pub remote_address: u64,
    /// Likewise.
    pub rkey: u32,
}

/// The failures of one QP.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Trouble")]
pub struct QpErrors {
    /// Completions with an error, flushes included: pairs of a status and its count.
    pub statuses: Vec<(Status, u64)>,
    /// The first completion with an error other than a flush.
    pub first_error: Option<Failure>,
    pub first_flush: Option<Failure>,
    pub first_refusal: Option<Refusal>,
    pub last_refusal: Option<Refusal>,
}

/// A completion with an error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    /// When the program polled it.
    pub time_ns: u64,
    /// Whether it was read from its CQ, so that `time_ns` is only when it was first seen there.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub found: bool,
    pub status: Status,
    pub vendor_error: Option<u32>,
    pub wr_id: Option<u64>,
    /// Whether it completes a receive; null if that cannot be told.
    pub receive: Option<bool>,
    /// The send-queue request that it completes, if we saw that posted.
    pub request: Option<Request>,
    /// Whether a later request had the same wr_id and may be the one instead.
    pub ambiguous: bool,
    /// The successful completions that the QP had before it: since counting began or, if it was found, still in its CQ.
    pub successes: u64,
}

/// A post that the provider refused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    pub errno: Errno,
    /// The request refused. Of an ibv_wr_* batch: the one with the most SGEs or the most inline data.
    pub request: Request,
    /// The requests in that queue at the time; null if unknown.
    pub depth: Option<u32>,
    /// The requests of the refused batch, which the queue would also have had to hold.
    pub batch: u32,
    /// How many of those in the send queue were signaled; null if unknown.
    pub signaled: Option<u32>,
    /// The requests that this queue accepted afterwards.
    pub accepted_since: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timers_are_those_of_the_infiniband_specification() {
        let rnr = |code| QpSettings { min_rnr_timer: Some(code), ..QpSettings::default() }.rnr_delay_ns();
        let micros = [0, 1, 2, 3, 5, 12, 13, 31].map(|code| rnr(code).unwrap() / 1000);
        assert_eq!(micros, [655_360, 10, 20, 30, 60, 640, 960, 491_520]);
        let ack = |code| QpSettings { timeout: Some(code), ..QpSettings::default() }.ack_timeout_ns();
        assert_eq!((ack(0), ack(14)), (None, Some(67_108_864)));
    }
}
