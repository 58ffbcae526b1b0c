//! The counters of a port, which all its users share, and the files in which each driver keeps them.

use super::Counter;

/// What it means when a port counter moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Concern {
    /// Ordinary work.
    Traffic,
    /// The link damaged or dropped something.
    LinkError,
    /// The link went down.
    LinkDown,
    /// The fabric could not take traffic as fast as it was offered.
    Congestion,
    /// A packet was lost, repeated or out of order, and the transport made up for it.
    Retransmission,
    /// A request failed or had to wait, for a reason at one of its two ends.
    Transport,
    /// A message of the connection manager had to be sent again.
    Connection,
}

/// What a counter does at its greatest value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Width {
    /// It has this many bits or, on some cards, more, and stays there.
    Sticks(u32),
    /// It has this many bits or, on some cards, more, and starts again from zero.
    Wraps(u32),
    /// It has 64 bits, or the driver does not say.
    Wide,
}

/// The greatest value of `bits` bits, from 1 to 64.
pub const fn greatest(bits: u32) -> u64 {
    u64::MAX >> (64 - bits)
}

/// A row is `Variant, "name", Unit, Concern, Width, [files], [uDAPL names], "help";`. See [`PortMetric::files`].
macro_rules! port_counters {
    ($($variant:ident, $name:literal, $unit:ident, $concern:ident, $width:expr, [$($file:literal),*], [$($dapl:literal),*], $help:literal;)*) => {
        counters! {
            /// The port counters whose meaning is known. A port shows its other files too, under their own names.
            PortMetric in Port { $($variant, $name, Counter, $unit, [$($dapl),*], $help;)* }
        }

        const FACTS: &[(Concern, Width, &[&str])] = {
            use Width::*;
            &[$((Concern::$concern, $width, &[$($file),*])),*]
        };
    };
}

port_counters! {
    XmitData, "port_xmit_data", Count, Traffic, Sticks(32), ["port_xmit_data_64", "port_xmit_data"], [], "Data sent, in 4-byte words whatever the link's width.";
    RcvData, "port_rcv_data", Count, Traffic, Sticks(32), ["port_rcv_data_64", "port_rcv_data"], [], "Data received, in 4-byte words whatever the link's width.";
    TxBytes, "tx_bytes", Bytes, Traffic, Wide, ["tx_bytes", "sent_bytes", "ip4OutOctets+ip6OutOctets"], [], "Bytes sent, by a driver that does not count words.";
    RxBytes, "rx_bytes", Bytes, Traffic, Wide, ["rx_bytes", "rcvd_bytes", "ip4InOctets+ip6InOctets"], [], "Bytes received, by a driver that does not count words.";
    XmitPackets, "port_xmit_packets", Count, Traffic, Sticks(32), ["port_xmit_packets_64", "port_xmit_packets", "sent_pkts", "tx_pkts", "ip4OutPkts+ip6OutPkts"], [], "Packets sent.";
    RcvPackets, "port_rcv_packets", Count, Traffic, Sticks(32), ["port_rcv_packets_64", "port_rcv_packets", "rcvd_pkts", "rx_pkts", "ip4InPkts+ip6InPkts"], [], "Packets received.";
    UnicastXmitPackets, "unicast_xmit_packets", Count, Traffic, Wide, ["unicast_xmit_packets", "port_unicast_xmit_packets"], [], "Unicast packets sent.";
    UnicastRcvPackets, "unicast_rcv_packets", Count, Traffic, Wide, ["unicast_rcv_packets", "port_unicast_rcv_packets"], [], "Unicast packets received.";
    MulticastXmitPackets, "multicast_xmit_packets", Count, Traffic, Wide, ["multicast_xmit_packets", "port_multicast_xmit_packets"], [], "Multicast packets sent.";
    MulticastRcvPackets, "multicast_rcv_packets", Count, Traffic, Wide, ["multicast_rcv_packets", "port_multicast_rcv_packets"], [], "Multicast packets received.";
    RxWriteRequests, "rx_write_requests", Count, Traffic, Wraps(32), [], [], "RDMA writes that peers asked of this port.";
    RxReadRequests, "rx_read_requests", Count, Traffic, Wraps(32), [], [], "RDMA reads that peers asked of this port.";
    RxAtomicRequests, "rx_atomic_requests", Count, Traffic, Wraps(32), [], [], "Atomics that peers asked of this port.";

    SymbolError, "symbol_error", Count, LinkError, Sticks(16), [], [], "Bit errors on a physical lane: suspect the cable or a transceiver.";
    LinkErrorRecovery, "link_error_recovery", Count, LinkError, Sticks(8), [], [], "Times that the link had to retrain after errors, and succeeded.";
    LinkDowned, "link_downed", Count, LinkDown, Sticks(8), [], [], "Times that the link went down.";
    RcvErrors, "port_rcv_errors", Count, LinkError, Sticks(16), [], ["DCNT_IA_LNK_ERR_RCV"], "Packets that arrived damaged or malformed.";
    RcvRemotePhysicalErrors, "port_rcv_remote_physical_errors", Count, LinkError, Sticks(16), [], ["DCNT_IA_LNK_ERR_RCV_REM_PHYS"], "Packets that a switch had marked as bad: the fault is on an earlier link.";
    RcvConstraintErrors, "port_rcv_constraint_errors", Count, LinkError, Sticks(8), [], ["DCNT_IA_LNK_ERR_RCV_CONSTRAINT"], "Arriving packets dropped by a partition key or raw packet filter.";
    XmitDiscards, "port_xmit_discards", Count, Congestion, Sticks(16), [], ["DCNT_IA_LNK_ERR_XMT_DISCARDS"], "Outgoing packets dropped because the port was congested or down.";
    XmitConstraintErrors, "port_xmit_constraint_errors", Count, LinkError, Sticks(8), [], ["DCNT_IA_LNK_ERR_XMT_CONTRAINT"], "Outgoing packets held back by a partition key or raw packet filter.";
    LinkIntegrityErrors, "local_link_integrity_errors", Count, LinkError, Sticks(4), [], ["DCNT_IA_LNK_ERR_INTEGRITY"], "Times that physical errors came faster than the port's threshold.";
    BufferOverrunErrors, "excessive_buffer_overrun_errors", Count, LinkError, Sticks(4), [], ["DCNT_IA_LNK_ERR_EXC_BUF_OVERRUN"], "Times that the receive buffer kept overflowing: the link's flow control is failing.";
    RcvSwitchRelayErrors, "port_rcv_switch_relay_errors", Count, LinkError, Sticks(16), [], ["DCNT_IA_LNK_WARN_RCV_SW_RELAY"], "Packets dropped because they could not be forwarded.";
    Vl15Dropped, "VL15_dropped", Count, Congestion, Sticks(16), [], [], "Subnet management packets dropped for want of a buffer.";
    XmitWait, "port_xmit_wait", Count, Congestion, Sticks(32), [], ["DCNT_IA_LNK_WARN_XMT_WAIT"], "Ticks in which the port had data to send but no credit. Some is normal under load.";
    CrcErrors, "crc_errors", Count, LinkError, Wide, ["rx_icrc_encapsulated"], [], "RoCE packets that arrived with a wrong end-to-end CRC.";

    RqRae, "rq_num_rae", Count, Transport, Wide, ["rq_num_rae", "resp_remote_access_errors", "res_rx_invalid_rkey+res_tx_invalid_rkey+res_rx_no_perm+res_tx_no_perm+res_rx_range_err+res_tx_range_err+res_rx_domain_err+res_tx_domain_err"], ["DCNT_IA_DIAG_ERR_RQ_RAE"], "Requests of peers refused for a bad key, range or access right.";
    RqOos, "rq_num_oos", Count, Retransmission, Wide, ["rq_num_oos", "out_of_sequence", "out_of_seq_request", "oos_drop_count"], ["DCNT_IA_DIAG_ERR_RQ_OOS"], "Requests that arrived out of order: packets were lost or reordered on the way here.";
    RqRire, "rq_num_rire", Count, Transport, Wide, ["rq_num_rire", "res_opcode_err+res_unsup_opcode+res_length_mismatch"], ["DCNT_IA_DIAG_ERR_RQ_RIRE"], "Requests of peers refused as invalid.";
    RqUdsdprd, "rq_num_udsdprd", Count, Transport, Wide, ["rq_num_udsdprd", "out_of_buffer", "rx_out_of_buffer"], ["DCNT_IA_DIAG_ERR_RQ_UDSDPRD"], "Packets dropped because no receive was posted. On mlx4, datagrams only.";
    RqDup, "rq_num_dup", Count, Retransmission, Wide, ["rq_num_dup", "duplicate_request", "dup_req"], [], "Requests that arrived twice: an acknowledgement was lost or late.";
    RqRnr, "rq_num_rnr", Count, Transport, Wide, ["rq_num_rnr", "send_rnr_err"], [], "Times that a sender was told to wait because no receive was posted here.";
    SqRae, "sq_num_rae", Count, Transport, Wide, ["sq_num_rae", "req_remote_access_errors", "remote_access_err"], ["DCNT_IA_DIAG_ERR_SQ_RAE"], "Requests that a peer refused for a bad key, range or access right.";
    SqOos, "sq_num_oos", Count, Retransmission, Wide, ["sq_num_oos", "packet_seq_err", "rcvd_seq_err", "seq_err_naks_rcvd"], ["DCNT_IA_DIAG_ERR_SQ_OOS"], "Retransmissions that a peer asked for with a NAK: packets were lost or reordered on the way there.";
    SqRire, "sq_num_rire", Count, Transport, Wide, ["sq_num_rire", "req_remote_invalid_request", "remote_invalid_req_err"], ["DCNT_IA_DIAG_ERR_SQ_RIRE"], "Requests that a peer refused as invalid.";
    SqRree, "sq_num_rree", Count, Transport, Wide, ["sq_num_rree", "req_rnr_retries_exceeded", "retry_rnr_exceeded_err"], ["DCNT_IA_DIAG_ERR_SQ_RREE"], "Requests that failed because the peer never posted a receive.";
    SqTree, "sq_num_tree", Count, Transport, Wide, ["sq_num_tree", "req_transport_retries_exceeded", "retry_exceeded_err", "max_retry_exceeded"], ["DCNT_IA_DIAG_ERR_SQ_TREE"], "Requests that failed because the peer never answered.";
    SqRnr, "sq_num_rnr", Count, Transport, Wide, ["sq_num_rnr", "rnr_nak_retry_err", "rcvd_rnr_err", "rnr_naks_rcvd"], [], "Times that a peer had no receive posted, and told this port to wait.";
    SqTo, "sq_num_to", Count, Retransmission, Wide, ["sq_num_to", "local_ack_timeout_err", "completer_retry_err", "to_retransmits"], [], "Retransmissions after no acknowledgement came in time. On Soft-RoCE, every retry.";
    AdaptiveRetransmissions, "roce_adp_retrans", Count, Retransmission, Wide, [], [], "Retransmissions that the card made early, before the QP's timeout.";
    EcnMarked, "np_ecn_marked_roce_packets", Count, Congestion, Wide, [], [], "Packets that a congested switch marked on their way here.";
    CnpSent, "np_cnp_sent", Count, Congestion, Wide, [], [], "Congestion notices sent, which ask a sender to slow down.";
    CnpHandled, "rp_cnp_handled", Count, Congestion, Wide, [], [], "Congestion notices received, for which this port slowed down.";

    CmReqRetry, "cm_err_req_retry", Count, Connection, Wide, ["cm_tx_retries/req"], ["DCNT_IA_CM_ERR_REQ_RETRY"], "Connection requests sent again, port-wide.";
    CmReqDup, "cm_err_req_dup", Count, Connection, Wide, ["cm_rx_duplicates/req"], ["DCNT_IA_CM_ERR_REQ_DUP"], "Connection requests that arrived twice, port-wide.";
    CmRepRetry, "cm_err_rep_retry", Count, Connection, Wide, ["cm_tx_retries/rep"], ["DCNT_IA_CM_ERR_REP_RETRY"], "Connection replies sent again, port-wide.";
    CmRepDup, "cm_err_rep_dup", Count, Connection, Wide, ["cm_rx_duplicates/rep"], ["DCNT_IA_CM_ERR_REP_DUP"], "Connection replies that arrived twice, port-wide.";
    CmRtuRetry, "cm_err_rtu_retry", Count, Connection, Wide, ["cm_tx_retries/rtu"], ["DCNT_IA_CM_ERR_RTU_RETRY"], "Ready-to-use messages sent again, port-wide.";
    CmRtuDup, "cm_err_rtu_dup", Count, Connection, Wide, ["cm_rx_duplicates/rtu"], ["DCNT_IA_CM_ERR_RTU_DUP"], "Ready-to-use messages that arrived twice, port-wide.";
    CmDreqRetry, "cm_err_dreq_retry", Count, Connection, Wide, ["cm_tx_retries/dreq"], ["DCNT_IA_CM_ERR_DREQ_RETRY"], "Disconnect requests sent again, port-wide.";
    CmDreqDup, "cm_err_dreq_dup", Count, Connection, Wide, ["cm_rx_duplicates/dreq"], ["DCNT_IA_CM_ERR_DREQ_DUP"], "Disconnect requests that arrived twice or for a connection that had ended, port-wide.";
    CmDrepRetry, "cm_err_drep_retry", Count, Connection, Wide, ["cm_tx_retries/drep"], ["DCNT_IA_CM_ERR_DREP_RETRY"], "Disconnect replies sent again, port-wide.";
    CmDrepDup, "cm_err_drep_dup", Count, Connection, Wide, ["cm_rx_duplicates/drep"], ["DCNT_IA_CM_ERR_DREP_DUP"], "Disconnect replies that arrived twice, port-wide.";
    CmMraRetry, "cm_err_mra_retry", Count, Connection, Wide, ["cm_tx_retries/mra"], ["DCNT_IA_CM_ERR_MRA_RETRY"], "Requests for more time sent again, port-wide.";
    CmMraDup, "cm_err_mra_dup", Count, Connection, Wide, ["cm_rx_duplicates/mra"], ["DCNT_IA_CM_ERR_MRA_DUP"], "Requests for more time that arrived twice, port-wide.";

    LocalPhysicalErrors, "port_local_physical_errors", Count, LinkError, Sticks(16), [], [], "Packets that arrived with a physical error. Simulated ports only.";
    MalformedPacketErrors, "port_malformed_packet_errors", Count, LinkError, Sticks(16), [], [], "Packets that arrived malformed. Simulated ports only.";
    PacketOverrunErrors, "port_buffer_overrun_errors", Count, LinkError, Sticks(16), [], [], "Packets dropped because the receive buffer was full. Simulated ports only.";
    DlidMappingErrors, "port_dlid_mapping_errors", Count, LinkError, Sticks(16), [], [], "Packets dropped because their destination has no route. Simulated ports only.";
    VlMappingErrors, "port_vl_mapping_errors", Count, LinkError, Sticks(16), [], [], "Packets dropped because their service level has no lane. Simulated ports only.";
    LoopingErrors, "port_looping_errors", Count, LinkError, Sticks(16), [], [], "Packets dropped because their route led back out of the same port. Simulated ports only.";
    InactiveDiscards, "port_inactive_discards", Count, LinkError, Sticks(16), [], [], "Outgoing packets dropped because the port was not active. Simulated ports only.";
    NeighborMtuDiscards, "port_neighbor_mtu_discards", Count, LinkError, Sticks(16), [], [], "Outgoing packets dropped as longer than the neighbour's MTU. Simulated ports only.";
    LifetimeDiscards, "port_sw_lifetime_limit_discards", Count, Congestion, Sticks(16), [], [], "Outgoing packets dropped after too long in a switch. Simulated ports only.";
    HoqLifetimeDiscards, "port_sw_hoq_lifetime_limit_discards", Count, Congestion, Sticks(16), [], [], "Outgoing packets dropped after too long at the head of a queue. Simulated ports only.";
    OpRcvPackets, "port_op_rcv_packets", Count, Traffic, Sticks(32), [], [], "Packets received with a chosen opcode. Simulated ports only.";
    OpRcvData, "port_op_rcv_data", Count, Traffic, Sticks(32), [], [], "Words received with a chosen opcode. Simulated ports only.";
    XmitFlowPackets, "port_xmit_flow_packets", Count, Traffic, Sticks(32), [], [], "Flow control packets sent. Simulated ports only.";
    RcvFlowPackets, "port_rcv_flow_packets", Count, Traffic, Sticks(32), [], [], "Flow control packets received. Simulated ports only.";
    VlOpPackets, "port_vl_op_packets", Count, Traffic, Sticks(16), [], [], "Packets with a chosen opcode, in a file per virtual lane. Simulated ports only.";
    VlOpData, "port_vl_op_data", Count, Traffic, Sticks(32), [], [], "Words with a chosen opcode, in a file per virtual lane. Simulated ports only.";
    VlFlowUpdateErrors, "port_vl_xmit_flow_ctl_update_errors", Count, LinkError, Sticks(2), [], [], "Flow control updates that came too late, in a file per virtual lane. Simulated ports only.";
    VlXmitWait, "port_vl_xmit_wait", Count, Congestion, Sticks(16), [], [], "Ticks without credit, in a file per virtual lane. Simulated ports only.";
}

impl PortMetric {
    /// What it means when this counter moves.
    pub fn concern(self) -> Concern {
        FACTS[self.index()].0
    }

    /// What it does at its greatest value.
    pub fn width(self) -> Width {
        FACTS[self.index()].1
    }

    /// The files that hold it: one choice per driver, the best first. A choice of several, joined by `+`, is their sum.
    pub fn files(self) -> &'static [&'static str] {
        match FACTS[self.index()].2 {
            [] => core::slice::from_ref(&self.definition().name),
            files => files,
        }
    }

    /// The counter that the file `name` holds or is a part of. A virtual lane's file has its number at the end.
    pub fn of_file(name: &str) -> Option<Self> {
        let holds = |metric: &Self| metric.files().iter().any(|sum| sum.split('+').any(|file| file == name));
        let lane =
            || Self::named(name.trim_end_matches(|last: char| last.is_ascii_digit()).strip_suffix('_')?);
        Self::ALL.iter().copied().find(holds).or_else(lane)
    }
}
