//! What all of a process's threads work with.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::meter::Meter;
use crate::verbs::Device;

/// This end of a run.
#[derive(Clone)]
pub struct Host {
    pub device: Arc<Device>,
    /// The address that rdma_cm listens at, if it is not the GID's.
    pub cm_address: Option<IpAddr>,
    /// How long anything may go without progress.
    pub timeout: Duration,
    pub meter: Arc<Meter>,
}
