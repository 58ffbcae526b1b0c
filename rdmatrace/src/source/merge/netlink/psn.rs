//! Counts a QP's packets from its sequence numbers, which have 24 bits, go back for a retransmission, and are set
//! anew when the QP connects.

use std::time::Duration;

use crate::model::{Packets, Port, PortMetric, QpState};
use crate::source::netlink::Qp;
use crate::source::paced::Meter;

const PSNS: u64 = 1 << 24;
/// A PSN that falls by no more than this has gone back to send again.
const GREATEST_REWIND: u64 = 1 << 16;
/// The least that a packet takes of a link.
const SMALLEST_PACKET_BITS: u64 = 8 * 30;
/// How long an advance may wait for the port's counters, which are read at another pace, to bear it out.
const DOUBT_NS: u64 = 3_000_000_000;
/// After this many advances in a row that the port did not bear out, it is the port that does not count them.
const DOUBTS_BEFORE_TRUST: u8 = 3;

/// What a QP's port says of the packets that it carried, in both directions and for all its users.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// Since counting began.
    pub packets: Option<u64>,
    /// The same a frame ago, which is before any reading of this frame.
    pub packets_before: Option<u64>,
    pub packets_per_s: Option<u64>,
    pub link_bits_per_s: Option<u64>,
}

impl Load {
    /// The load of `port`, given that of the frame before.
    pub fn of(port: &Port, before: Option<&Self>) -> Self {
        let both = |read: fn(&Port, PortMetric) -> Option<u64>| {
            Some(read(port, PortMetric::XmitPackets)?.saturating_add(read(port, PortMetric::RcvPackets)?))
        };
        Self {
            packets: both(Port::gain),
            packets_before: before.map_or(Some(0), |before| before.packets),
            packets_per_s: both(Port::per_s),
            link_bits_per_s: port.rate_bits_per_s,
        }
    }

    /// Whether the link is too slow, or was too quiet, for a PSN to go round in `span_ns`.
    fn rules_out_a_wrap(&self, span_ns: u64) -> bool {
        let is_too_few =
            |per_s: u64| u128::from(per_s) * u128::from(span_ns) < u128::from(PSNS) * 1_000_000_000;
        let is_quiet = self.packets_per_s.map(|per_s| is_too_few(per_s.saturating_mul(2)));
        let has_carried_few = self.packets.is_some_and(|packets| packets < PSNS / 2);
        is_quiet.unwrap_or(has_carried_few)
            || self.link_bits_per_s.is_some_and(|bits| is_too_few(bits / SMALLEST_PACKET_BITS))
    }
}

/// An advance that is more than the port has carried: either the port's reading lags, or the PSN was set anew.
#[derive(Clone, Copy, Debug)]
struct Advance {
    packets: u64,
    /// The port's count before it began.
    floor: Option<u64>,
    read_ns: u64,
}

#[derive(Clone, Debug, Default)]
struct Direction {
    /// The furthest PSN so far; none while the QP has no meaningful one.
    psn: Option<u32>,
    /// None if the kernel gives no such PSN.
    total: Option<u64>,
    doubted: Vec<Advance>,
    doubts: u8,
    meter: Meter,
}

impl Direction {
    /// Counts the advances that `load` bears out, and tells whether it gave up on one.
    fn confirm_advances(&mut self, load: &Load, now_ns: u64) -> bool {
        let mut gave_up = false;
        self.doubted.retain(|advance| {
            let carried = load.packets.zip(advance.floor).map(|(now, floor)| now.saturating_sub(floor));
            let is_borne_out = carried.is_none_or(|carried| advance.packets / 2 < carried);
            if is_borne_out || self.doubts >= DOUBTS_BEFORE_TRUST {
                self.total = self.total.map(|total| total + advance.packets);
                self.doubts *= u8::from(!is_borne_out);
            } else if now_ns.saturating_sub(advance.read_ns) >= DOUBT_NS {
                self.doubts += 1;
                gave_up = true;
            } else {
                return true;
            }
            false
        });
        gave_up
    }
}

/// The packets of one QP.
#[derive(Clone, Debug, Default)]
pub struct Psns {
    /// Sending, then receiving.
    directions: [Direction; 2],
    peer_qp_num: Option<u32>,
    /// When the latest reading was taken, and the port's count before that.
    latest: Option<(u64, Option<u64>)>,
    may_have_wrapped: bool,
    partial: bool,
}

impl Psns {
    /// Takes in a reading. `is_new` if the QP may have been made or reset since counting began or the reading before.
    pub fn read(&mut self, qp: &Qp, read_ns: u64, is_new: bool, load: &Load) {
        use QpState::*;
        let (before_ns, floor) =
            self.latest.replace((read_ns, load.packets_before)).unwrap_or((read_ns, None));
        let is_first = before_ns == read_ns;
        let has_new_peer = std::mem::replace(&mut self.peer_qp_num, qp.peer_qp_num) != qp.peer_qp_num;
        let is_new = is_new || (has_new_peer && !is_first);
        let sends = matches!(qp.state, Rts | Sqd | Sqe);
        let readings = [(qp.send_psn, sends), (qp.receive_psn, sends || qp.state == Rtr)];
        for (direction, (psn, is_set)) in self.directions.iter_mut().zip(readings) {
            let Some(psn) = psn else { continue };
            if direction.total.is_none() {
                direction.total = Some(0);
                direction.meter.rate(0, read_ns, Duration::MAX);
            }
            let before = direction.psn.take();
            direction.psn = is_set.then_some(psn);
            // A QP that fails keeps the PSNs that it had reached.
            match before.filter(|_| !is_new && (is_set || qp.state == Err)) {
                None => {
                    self.partial |= before.is_some()
                        || ((is_set || qp.state == Err) && (is_new || !is_first) && (is_set || psn != 0))
                }
                Some(before) => match u64::from(psn.wrapping_sub(before)) % PSNS {
                    0 => {}
                    packets if packets >= PSNS - GREATEST_REWIND => {
                        direction.psn = direction.psn.and(Some(before))
                    }
                    packets => {
                        direction.doubted.push(Advance { packets, floor, read_ns });
                        self.may_have_wrapped |= !load.rules_out_a_wrap(read_ns - before_ns);
                    }
                },
            }
            self.partial |= direction.confirm_advances(load, read_ns);
        }
    }

    /// The packets sent so far.
    pub fn sent(&self) -> u64 {
        self.directions[0].total.unwrap_or(0)
    }

    /// Whether either PSN has been seen to move.
    pub fn has_moved(&self) -> bool {
        self.directions.iter().any(|direction| direction.total > Some(0))
    }

    /// The counts and their rates, once a frame. Advances that are still in doubt at the `last` are left out.
    pub fn packets(&mut self, interval: Duration, last: bool) -> Packets {
        let read_ns = self.latest.map_or(0, |(read_ns, _)| read_ns);
        let [tx_per_s, rx_per_s] =
            self.directions.each_mut().map(|it| it.meter.rate(it.total?, read_ns, interval));
        let [tx, rx] = self.directions.each_ref().map(|direction| direction.total);
        let partial = self.partial || (last && self.directions.iter().any(|it| !it.doubted.is_empty()));
        Packets { tx, rx, tx_per_s, rx_per_s, partial, may_have_wrapped: self.may_have_wrapped }
    }

    /// The counts of a QP that has gone, and may have moved since its last reading.
    pub fn finish(&mut self, load: &Load) -> Packets {
        for direction in &mut self.directions {
            direction.confirm_advances(load, 0);
            self.partial |= direction.psn.is_some();
        }
        Packets { tx_per_s: None, rx_per_s: None, ..self.packets(Duration::MAX, true) }
    }
}

#[cfg(test)]
mod tests {
    use super::QpState::*;
    use super::*;
    use crate::model::SECOND_NS;

    /// The packets after a reading a second of the state, both PSNs and the port's count.
    fn after(readings: &[(QpState, u32, Option<u64>)]) -> Packets {
        let (mut psns, mut packets_before) = (Psns::default(), Some(0));
        for (second, &(state, psn, packets)) in (1..).zip(readings) {
            let qp = Qp { state, send_psn: Some(psn), receive_psn: Some(psn), ..Qp::default() };
            let load =
                Load { packets, packets_before, link_bits_per_s: Some(400_000_000_000), ..Load::default() };
            psns.read(&qp, second * SECOND_NS, false, &load);
            packets_before = packets;
        }
        psns.packets(Duration::from_secs(1), true)
    }

    #[test]
    fn packets_are_counted_round_the_end_and_once_despite_a_retransmission() {
        let packets = after(&[
            (Rts, 0xff_fff0, None),
            (Rts, 100, None),
            (Rts, 40, None),
            (Err, 110, None),
            (Err, 0, None),
        ]);
        assert_eq!((packets.tx, packets.partial), (Some(126), false));
    }

    #[test]
    fn connecting_and_resetting_are_no_traffic() {
        let packets = after(&[
            (Init, 0, None),
            (Rtr, 5000, None),
            (Rts, 5010, None),
            (Reset, 0, None),
            (Rts, 90_000, None),
        ]);
        assert_eq!((packets.tx, packets.rx, packets.partial), (Some(0), Some(10), true));
    }

    #[test]
    fn a_jump_that_the_port_does_not_bear_out_is_no_traffic() {
        let readings =
            [(0, 0), (700_000, 0), (700_050, 50), (700_050, 50), (700_050, 50), (700_060, 9_000_000)];
        let packets = after(&readings.map(|(psn, carried)| (Rts, psn, Some(carried))));
        assert_eq!((packets.tx, packets.partial), (Some(60), true));
    }

    #[test]
    fn a_port_that_lags_or_does_not_count_hides_no_traffic_for_long() {
        let lagging = after(&[(Rts, 0, Some(0)), (Rts, 500, Some(0)), (Rts, 900, Some(900))]);
        assert_eq!((lagging.tx, lagging.partial), (Some(900), false));
        let blind = after(&Vec::from_iter((0..20).map(|second| (Rts, second * 100, Some(0)))));
        assert_eq!((blind.tx, blind.partial), (Some(1600), true));
    }

    #[test]
    fn a_wrap_is_ruled_out_only_by_a_quiet_or_slow_port() {
        assert!(after(&[(Rts, 0, None), (Rts, 5, None)]).may_have_wrapped);
        assert!(after(&[(Rts, 0, Some(0)), (Rts, 5, Some(PSNS + 5))]).may_have_wrapped);
        assert!(!after(&[(Rts, 0, Some(0)), (Rts, 5, Some(10))]).may_have_wrapped);
        assert!(Load { link_bits_per_s: Some(2_500_000_000), ..Load::default() }.rules_out_a_wrap(SECOND_NS));
    }
}
