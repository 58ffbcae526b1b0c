//! The attributes and fields of ibsim's PerformanceSet, and the file that shows each.

use rdmatrace_common::catalogue::PortMetric::{self, *};
use rdmatrace_common::catalogue::{Counter, Width, greatest};

/// The virtual lanes of a port.
const LANES: u8 = 16;
/// The attribute that sets the same files as PortCounters, with 64 bits.
const EXTENDED: &str = "PortCountersExtended";

const ATTRIBUTES: [(&str, &[(&str, PortMetric)]); 6] = [
    (
        "PortCounters",
        &[
            ("SymbolErrorCounter", SymbolError),
            ("LinkErrorRecoveryCounter", LinkErrorRecovery),
            ("LinkDownedCounter", LinkDowned),
            ("PortRcvErrors", RcvErrors),
            ("PortRcvRemotePhysicalErrors", RcvRemotePhysicalErrors),
            ("PortRcvSwitchRelayErrors", RcvSwitchRelayErrors),
            ("PortXmitDiscards", XmitDiscards),
            ("PortXmitConstraintErrors", XmitConstraintErrors),
            ("PortRcvConstraintErrors", RcvConstraintErrors),
            ("LocalLinkIntegrityErrors", LinkIntegrityErrors),
            ("ExcessiveBufferOverrunErrors", BufferOverrunErrors),
            ("VL15Dropped", Vl15Dropped),
            ("PortXmitData", XmitData),
            ("PortRcvData", RcvData),
            ("PortXmitPkts", XmitPackets),
            ("PortRcvPkts", RcvPackets),
            ("PortXmitWait", XmitWait),
        ],
    ),
    (
        EXTENDED,
        &[
            ("PortXmitData", XmitData),
            ("PortRcvData", RcvData),
            ("PortXmitPkts", XmitPackets),
            ("PortRcvPkts", RcvPackets),
            ("PortUnicastXmitPkts", UnicastXmitPackets),
            ("PortUnicastRcvPkts", UnicastRcvPackets),
            ("PortMultiCastXmitPkts", MulticastXmitPackets),
            ("PortMultiCastRcvPkts", MulticastRcvPackets),
        ],
    ),
    (
        "PortRcvErrorDetails",
        &[
            ("PortLocalPhysicalErrors", LocalPhysicalErrors),
            ("PortMalformedPacketErrors", MalformedPacketErrors),
            ("PortBufferOverrunErrors", PacketOverrunErrors),
            ("PortDLIDMappingErrors", DlidMappingErrors),
            ("PortVLMappingErrors", VlMappingErrors),
            ("PortLoopingErrors", LoopingErrors),
        ],
    ),
    (
        "PortXmitDiscardDetails",
        &[
            ("PortInactiveDiscards", InactiveDiscards),
            ("PortNeighborMTUDiscards", NeighborMtuDiscards),
            ("PortSwLifetimeLimitDiscards", LifetimeDiscards),
            ("PortSwHOQLifetimeLimitDiscards", HoqLifetimeDiscards),
        ],
    ),
    ("PortOpRcvCounters", &[("PortOpRcvPkts", OpRcvPackets), ("PortOpRcvData", OpRcvData)]),
    ("PortFlowCtlCounters", &[("PortXmitFlowPkts", XmitFlowPackets), ("PortRcvFlowPkts", RcvFlowPackets)]),
];

/// Attributes with a field per virtual lane, named by the attribute and the lane's number.
const BY_LANE: [(&str, PortMetric); 4] = [
    ("PortVLOpPackets", VlOpPackets),
    ("PortVLOpData", VlOpData),
    ("PortVLXmitFlowCtlUpdateErrors", VlFlowUpdateErrors),
    ("PortVLXmitWaitCounters", VlXmitWait),
];

/// One counter that can be set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    /// Its file, in a port's folder.
    pub file: String,
    /// The value at which it saturates.
    pub greatest: u64,
}

impl Field {
    /// The counter `metric`, at its narrowest.
    pub fn of(metric: PortMetric, lane: Option<u8>) -> Self {
        let lane = lane.map(|lane| format!("_{lane}")).unwrap_or_default();
        let bits = if let Width::Sticks(bits) = metric.width() { bits } else { u64::BITS };
        Self { file: format!("counters/{}{lane}", metric.definition().name), greatest: greatest(bits) }
    }

    /// Every field. Some files come twice.
    pub fn all() -> impl Iterator<Item = Self> {
        let whole =
            ATTRIBUTES.iter().flat_map(|(_, fields)| *fields).map(|(_, metric)| Self::of(*metric, None));
        whole.chain(
            BY_LANE.iter().flat_map(|(_, metric)| (0..LANES).map(|lane| Self::of(*metric, Some(lane)))),
        )
    }

    /// The field that these names stand for, in any case; or else what is wrong with them.
    pub fn named(attribute: &str, field: &str) -> Result<Self, String> {
        let unknown =
            |choices| format!("field {field} cannot be found in attribute {attribute}; it has {choices}");
        if let Some((name, metric)) = find(&BY_LANE, attribute) {
            let lane =
                field.split_at_checked(name.len()).filter(|(start, _)| start.eq_ignore_ascii_case(name));
            let lane = lane.and_then(|(_, lane)| lane.parse().ok()).filter(|lane| *lane < LANES);
            let lane = lane.ok_or_else(|| unknown(format!("{name}0 to {name}{}", LANES - 1)))?;
            return Ok(Self::of(*metric, Some(lane)));
        }
        let (name, fields) = find(&ATTRIBUTES, attribute).ok_or_else(|| {
            format!("attribute {attribute} not found; there are {}, {}", names(&ATTRIBUTES), names(&BY_LANE))
        })?;
        let (_, metric) = find(fields, field).ok_or_else(|| unknown(names(fields)))?;
        let narrow = Self::of(*metric, None);
        Ok(if *name == EXTENDED { Self { greatest: u64::MAX, ..narrow } } else { narrow })
    }
}

fn find<'a, T>(table: &'a [(&'a str, T)], wanted: &str) -> Option<&'a (&'a str, T)> {
    table.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted))
}

fn names<T>(table: &[(&str, T)]) -> String {
    table.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
}
