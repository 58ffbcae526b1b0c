//! The ports of the host's devices, and their counters.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Id, PortMetric};

/// The state of a port whose device has gone. It stays listed, with what it had counted.
pub const PORT_REMOVED: &str = "REMOVED";
/// The state of a port whose device now belongs to another network namespace.
pub const PORT_MOVED: &str = "MOVED";
/// The data counters of the InfiniBand specification count words of this size.
const WORD_BYTES: u64 = 4;

/// One port of one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Port {
    pub id: Id,
    /// The device's name: text from outside.
    pub device: String,
    pub port: u8,
    /// The logical state, such as "ACTIVE"; "REMOVED" once its device has gone, and "MOVED" if to another network
    /// namespace.
    pub state: Option<String>,
    /// The physical state, such as "LinkUp".
    pub physical_state: Option<String>,
    /// "InfiniBand" or "Ethernet".
    pub link_layer: Option<String>,
    pub rate_bits_per_s: Option<u64>,
    /// The greatest path MTU that the port carries; known for RoCE only.
    pub mtu_bytes: Option<u32>,
    pub lid: Option<u16>,
    /// The device's firmware version.
    pub firmware: Option<String>,
    /// Bytes sent since counting began, by all users of the port.
    pub tx_bytes: Option<u64>,
    /// Bytes received, likewise.
    pub rx_bytes: Option<u64>,
    /// Its counters, by their file's name (for the CM, folder and file: `cm_tx_msgs/req`): text from outside.
    pub counters: BTreeMap<String, PortCounter>,
}

/// One file of counters.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PortCounter {
    pub group: PortGroup,
    /// The file's own value.
    pub value: Option<u64>,
    /// What it gained since counting began or, in a report, over the window. Others' resets do not lower it.
    pub delta: Option<u64>,
    pub state: Reading,
    /// What it was seen to gain: `delta`, or a lower bound where that is null.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub at_least: u64,
    /// For a counter of traffic, its gain per second between its latest readings.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub per_s: Option<u64>,
}

fn is_zero(value: &u64) -> bool {
    *value == 0
}

/// What a rate comes to over `seconds`.
pub fn at_rate(per_s: u64, seconds: f64) -> u64 {
    (per_s as f64 * seconds).round() as u64
}

/// Where a port counter comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PortGroup {
    /// The counters of the InfiniBand specification.
    Link,
    /// The driver's diagnostic and hardware counters.
    Diag,
    /// The connection manager's messages.
    Cm,
}

/// Whether a port counter can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reading {
    Ok,
    /// It stands at the greatest value that it can hold.
    Saturated,
    Unavailable,
}

/// Whether a port in this logical state carries traffic, as it does in ACTIVE_DEFER too.
pub fn is_active_state(state: &str) -> bool {
    state.starts_with("ACTIVE")
}

impl Port {
    /// Whether it is known to carry traffic.
    pub fn is_active(&self) -> bool {
        self.state.as_deref().is_some_and(is_active_state)
    }

    /// What a counter of the catalogue gained, whatever this driver calls it. None if it has none, or that is unknown.
    pub fn gain(&self, metric: PortMetric) -> Option<u64> {
        self.sum(metric, |counter| counter.delta)
    }

    /// The same counter's gain per second, if it counts traffic.
    pub fn per_s(&self, metric: PortMetric) -> Option<u64> {
        self.sum(metric, |counter| counter.per_s)
    }

    fn sum(&self, metric: PortMetric, part: fn(&PortCounter) -> Option<u64>) -> Option<u64> {
        let add = |sum: u64, file| Some(sum.saturating_add(part(self.counters.get(file)?)?));
        metric.files().iter().find_map(|files| files.split('+').try_fold(0, add))
    }

    /// Sets `tx_bytes` and `rx_bytes` from the counters.
    pub fn total_bytes(&mut self) {
        let bytes = |words, bytes| {
            self.gain(words).map(|words| words.saturating_mul(WORD_BYTES)).or_else(|| self.gain(bytes))
        };
        (self.tx_bytes, self.rx_bytes) = (
            bytes(PortMetric::XmitData, PortMetric::TxBytes),
            bytes(PortMetric::RcvData, PortMetric::RxBytes),
        );
    }

    /// This port with the differences taken from `earlier` rather than from the start.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut port = self.clone();
        for (name, counter) in &mut port.counters {
            let before = earlier.counters.get(name).map_or(0, |then| then.at_least);
            counter.at_least = counter.at_least.saturating_sub(before);
            counter.delta = counter.delta.and(Some(counter.at_least));
        }
        let gained = |now: Option<u64>, then| Some(now?.saturating_sub(then?));
        port.total_bytes();
        port.tx_bytes = gained(self.tx_bytes, earlier.tx_bytes).or(port.tx_bytes);
        port.rx_bytes = gained(self.rx_bytes, earlier.rx_bytes).or(port.rx_bytes);
        port
    }

    /// This port with its traffic taken as `seconds` at the latest rate. Readings do not keep step with frames, so
    /// the difference between two frames would swing about the true rate.
    pub fn steadied(mut self, seconds: f64) -> Self {
        let mut has_rates = false;
        for counter in self.counters.values_mut() {
            if let Some(per_s) = counter.per_s {
                counter.delta = Some(at_rate(per_s, seconds));
                has_rates = true;
            }
        }
        if has_rates {
            self.total_bytes();
        }
        self
    }
}
