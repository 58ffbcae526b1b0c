//! The harness of the end-to-end tests and the benchmarks. docs/testing.md shows how to use it.
//!
//! It drives the real binaries, and knows the tracer only by its command line and its JSON report. Whatever
//! goes wrong is a panic, which fails the test at hand and no other.

mod command;
mod crowd;
mod jobs;
mod net;
mod process;
mod report;
mod suite;
mod terminal;
mod test;
mod tracer;

pub use command::Cmd;
pub use crowd::{Crowd, Member, Start};
pub use jobs::{Fabric, MpiTransport, Nccl};
pub use net::Relay;
pub use nix::sys::signal::Signal;
pub use process::{Ended, Process, Streams};
pub use report::{Counts, Report, assert_counters, assert_traffic, best, counter, ep, list, read_json};
pub use suite::{Place, Suite, on};
pub use terminal::Terminal;
pub use test::Test;
pub use tracer::{ENGINES, Engine, QUEUES, Tracer};
