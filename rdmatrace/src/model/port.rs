//! The ports of the host's devices, and their counters.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Id, gained};

/// One port of one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Port {
    pub id: Id,
    /// The device's name: text from outside.
    pub device: String,
    pub port: u8,
    /// The logical state, such as "ACTIVE".
    pub state: Option<String>,
    /// The physical state, such as "LinkUp".
    pub physical_state: Option<String>,
    /// "InfiniBand" or "Ethernet".
    pub link_layer: Option<String>,
    pub rate_bits_per_s: Option<u64>,
    /// The greatest path MTU that the port carries.
    pub mtu_bytes: Option<u32>,
    pub lid: Option<u16>,
    /// The device's firmware version.
    pub firmware: Option<String>,
    /// Bytes sent since counting began, by all users of the port.
    pub tx_bytes: Option<u64>,
    /// Bytes received, likewise.
    pub rx_bytes: Option<u64>,
    /// Its counters, by their file's name: text from outside.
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

impl Port {
    /// This port with the differences taken from `earlier` rather than from the start.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut port = self.clone();
        port.tx_bytes = gained(self.tx_bytes, earlier.tx_bytes);
        port.rx_bytes = gained(self.rx_bytes, earlier.rx_bytes);
        for (name, counter) in &mut port.counters {
            counter.delta = gained(counter.delta, earlier.counters.get(name).and_then(|then| then.delta));
        }
        port
    }
}
