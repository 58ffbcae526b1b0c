//! The one place that decides whose word counts.
//!
//! The ports, netlink, the kernel's probes and the queues each return what they saw, and know nothing of the listed
//! objects or of each other. This takes that into the draft, in which the verbs calls have been counted already.

pub mod gids;
mod kernel;
mod missed;
mod netlink;
mod ports;
mod queues;
mod settings;
#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

use super::draft::Draft;
use super::kernel::{Observed, Sight};
use super::netlink::Dump;
use super::paced::Readings;
use super::ports::PortReading;
use super::queues::Reading;
use super::targets::Targets;
use crate::model::{Engine, Frame};

/// What the sources have seen since the frame before.
pub struct Observations {
    pub ports: Readings<Vec<PortReading>>,
    pub dumps: Readings<Dump>,
    pub kernel: Observed,
    pub queues: Reading,
}

/// What is remembered of each source, to join its next observations with.
pub struct Merge {
    ports: ports::Ports,
    queues: queues::Queues,
    netlink: netlink::View,
    kernel: kernel::Records,
    gids: gids::Gids,
}

impl Merge {
    /// Before the first frame. `sight` is that of the kernel's probes.
    pub fn new(
        draft: &mut Draft,
        engine: Engine,
        interval: Duration,
        sysfs_root: PathBuf,
        sight: Sight,
    ) -> Self {
        Self {
            ports: ports::Ports::new(interval),
            queues: queues::Queues::new(engine.sees_calls()),
            netlink: netlink::View::new(engine, interval),
            kernel: kernel::Records::new(draft, sight),
            gids: gids::Gids::new(sysfs_root),
        }
    }

    /// Takes in `seen`. A later step yields to what an earlier one knows, and adds to the objects that it has listed.
    pub fn take_in(&mut self, draft: &mut Draft, targets: &mut Targets, seen: Observations, last: bool) {
        self.ports.frame(draft, seen.ports, last);
        self.queues.frame(draft, targets, seen.queues);
        self.netlink.frame(draft, targets, seen.dumps, last);
        seen.kernel.queries.iter().for_each(|queries| settings::frame(draft, queries));
        self.kernel.frame(draft, targets, seen.kernel);
        self.gids.frame(draft);
    }

    /// The frame of what changed since the last one.
    pub fn publish(&self, draft: &mut Draft) -> Frame {
        draft.publish(|draft, world| {
            missed::doubt(draft, world);
            self.queues.overlay(world);
        })
    }
}
