//! Where each provider, or a library that drives the card itself, keeps its queues.

pub mod mlx5;
pub mod rxe;

use super::ring::{CqRing, QpRings, SrqRing};
use crate::model::QpType;

/// A QP whose queues were found.
pub struct FoundQp {
    /// The address of its `ibv_context`.
    pub context: u64,
    pub qp_num: u32,
    pub kind: QpType,
    /// The addresses of the rings of its send CQ and its receive CQ, where those are known.
    pub cqs: [Option<u64>; 2],
    /// The address of its SRQ.
    pub srq: Option<u64>,
    pub rings: Box<dyn QpRings>,
}

/// A CQ whose ring was found.
pub struct FoundCq {
    pub context: u64,
    /// The address of the ring, which names the CQ whoever describes it.
    pub buffer: u64,
    /// That of its `ibv_cq`, or else of its owner's description of it.
    pub address: u64,
    /// Whether the program polls the ring itself, with no verbs call.
    pub is_direct: bool,
    pub ring: Box<dyn CqRing>,
}

/// An SRQ whose ring was found.
pub struct FoundSrq {
    pub context: u64,
    pub address: u64,
    pub ring: Box<dyn SrqRing>,
}

/// The queues that one look has found.
#[derive(Default)]
pub struct Found {
    pub qps: Vec<FoundQp>,
    pub cqs: Vec<FoundCq>,
    pub srqs: Vec<FoundSrq>,
}
