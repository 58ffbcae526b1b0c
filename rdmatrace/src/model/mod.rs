//! Plain data that flows from the sources to the outputs. Nothing here does I/O or reads a clock.
//!
//! Every `_ns` field that names a moment is nanoseconds since counting began.

mod connection;
mod ep;
mod event;
mod finding;
mod fleet;
mod frame;
mod health;
mod histogram;
mod known;
mod objects;
mod port;
mod report;
mod values;
mod verbs;

pub use connection::*;
pub use ep::*;
pub use event::*;
pub use finding::*;
pub use fleet::*;
pub use frame::*;
pub use health::*;
pub use histogram::*;
pub use known::*;
pub use objects::*;
pub use port::*;
pub use rdmatrace_common::catalogue::{Counter, EpCounter, EvdCounter, IaCounter, PortMetric, SrqCounter};
pub use report::*;
pub use values::*;
pub use verbs::*;

/// A second, in the unit of every moment.
pub const SECOND_NS: u64 = 1_000_000_000;
