//! Dumps what RDMA netlink knows: true QP states and peers, sequence numbers, live objects, and the kernel's own users.

mod dump;
mod wire;

use std::time::Duration;

use anyhow::{Context, Result};

pub use self::dump::{Device, Dump, Dumper, Owner, Qp};
use super::paced::Paced;

/// The time between two dumps, where they are cheap.
const PERIOD: Duration = Duration::from_millis(250);

/// Takes the first dump, and goes on taking them on a thread of its own.
pub fn open(interval: Duration) -> Result<Paced<Dump>> {
    let mut dumper = Dumper::default();
    Paced::start("netlink", interval, PERIOD, move |_| dumper.dump())
        .context("cannot start the thread that reads netlink")
}
