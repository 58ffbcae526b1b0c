//! Just enough of verbs for the workload programs: RC queue pairs that are connected to themselves.
//!
//! A failure that a workload does not ask for is a panic. Objects last until the process ends, unless they
//! are destroyed by name.

mod control;
mod device;
pub mod nccl;
mod queues;
mod sandbox;
mod sleep;

use std::io;

pub use device::{Device, QpShape};
pub use queues::{Api, Cq, Op, Qp, Request};
pub use sandbox::Filter;
pub use sleep::Sleep;

/// Prints `ready`, then waits for a line, or for the end, of standard input: the time to attach.
pub fn wait_for_go() {
    println!("ready");
    io::stdin().read_line(&mut String::new()).expect("standard input is readable");
}
