//! The command line.

use std::net::{IpAddr, SocketAddr};
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Parser;

use crate::fault::{Choice, Trigger};
use crate::verbs::Selector;
use crate::workload::{MAX_THREADS, Workload};

pub const DEFAULT_PORT: u16 = 9880;
const DEFAULT_QPS: u32 = 2;
const DEFAULT_DEPTH: u32 = 32;
const MIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Makes RDMA traffic and faults on demand.
///
/// With no flags: steady mixed traffic between QPs in this process, on the first active port, until Ctrl-C.
#[derive(Parser)]
#[command(name = "rdmatrace-gen", bin_name = "rdmatrace gen", version, args_override_self = true)]
pub struct Cli {
    #[command(flatten)]
    pub workload: Workload,
    /// Requests outstanding on a QP, at most [default: 32, or what --list, --signal-every and the CQs need]
    #[arg(long, value_name = "N")]
    depth: Option<u32>,
    /// Connections, each a requester QP and a responder QP [default: 2, or one for each thread]
    #[arg(short, long, value_name = "N")]
    qps: Option<NonZeroU32>,
    /// Threads that share the connections
    #[arg(short, long, value_name = "N", default_value = "1")]
    pub threads: NonZeroU32,
    /// Requests a second, over all connections [default: as many as it can]
    #[arg(short, long, value_name = "N", value_parser = rate)]
    pub rate: Option<f64>,
    /// End after N requests, over all connections
    #[arg(short = 'n', long, value_name = "N")]
    pub count: Option<u64>,
    /// End after this long: 500ms, 2m, or bare seconds
    #[arg(short, long, value_name = "TIME", value_parser = duration)]
    pub duration: Option<Duration>,
    /// Replace each connection after N requests
    #[arg(long, value_name = "N")]
    pub churn: Option<NonZeroU64>,

    /// Cause a failure, and exit. `--fault list` names them
    ///
    /// With --fault-after, --duration or --count, healthy traffic runs beside it.
    #[arg(long, value_name = "NAME", value_parser = Choice::parse, help_heading = "Faults")]
    pub fault: Option<Choice>,
    /// Run healthy traffic for this long before the fault, and carry on after it
    #[arg(long, value_name = "TIME", value_parser = duration, requires = "fault", help_heading = "Faults")]
    fault_after: Option<Duration>,

    /// The device [default: the first with an active port]
    #[arg(long, value_name = "NAME", help_heading = "Where")]
    device: Option<String>,
    /// Its port [default: the first active one]
    #[arg(long, value_name = "N", help_heading = "Where")]
    port: Option<u8>,
    /// The GID to send from [default: a routable RoCE v2 one, or 0 on InfiniBand]
    #[arg(long, value_name = "N", help_heading = "Where")]
    gid_index: Option<u8>,
    /// The port's IP address, for rdma_cm [default: the GID's on RoCE, else that of --listen]
    #[arg(long, value_name = "IP", help_heading = "Where")]
    pub cm_address: Option<IpAddr>,
    /// Be the responder of one run, whose settings come from the end that connects [default port: 9880]
    #[arg(long, value_name = "IP[:PORT]", value_parser = listen_address, help_heading = "Where", conflicts_with_all = [
        "Workload", "depth", "qps", "threads", "rate", "count", "duration", "churn", "connect", "fault", "fault_after",
        "wait_before_traffic", "wait_before_teardown",
    ])]
    pub listen: Option<SocketAddr>,
    /// Be the requester, towards a generator that listens there
    #[arg(long, value_name = "HOST[:PORT]", help_heading = "Where")]
    pub connect: Option<String>,
    /// The most memory that a peer may make --listen use
    #[arg(long, value_name = "SIZE", default_value = "1GiB", help_heading = "Where")]
    pub max_memory: ByteSize,
    /// Give up on a peer or a request after this long
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration, help_heading = "Where")]
    pub timeout: Duration,

    /// The time between lines of rates
    #[arg(short, long, value_name = "TIME", default_value = "1s", value_parser = duration, help_heading = "Scripting")]
    pub interval: Duration,
    /// At the end, write what was done to FILE as JSON
    #[arg(long, value_name = "FILE", help_heading = "Scripting")]
    pub ledger: Option<PathBuf>,
    /// Create FILE once set up. Under --listen: once listening, with the address in it
    #[arg(long, value_name = "FILE", help_heading = "Scripting")]
    pub ready_file: Option<PathBuf>,
    /// Make no verbs call until FILE exists
    #[arg(long, value_name = "FILE", help_heading = "Scripting")]
    pub wait_before_setup: Option<PathBuf>,
    /// Once set up, post no request until FILE exists
    #[arg(long, value_name = "FILE", help_heading = "Scripting")]
    pub wait_before_traffic: Option<PathBuf>,
    /// Once done, destroy nothing until FILE exists
    #[arg(long, value_name = "FILE", help_heading = "Scripting")]
    pub wait_before_teardown: Option<PathBuf>,
}

impl Cli {
    /// Refuses settings that cannot go together.
    pub fn validate(&self) -> Result<()> {
        Workload { depth: self.depth(u32::MAX), ..self.workload.clone() }.validate()?;
        ensure!(self.threads.get() <= MAX_THREADS, "--threads must be at most {MAX_THREADS}");
        ensure!(
            self.threads.get() <= self.connections(),
            "--qps must be at least --threads ({})",
            self.threads
        );
        ensure!(self.timeout >= MIN_TIMEOUT, "--timeout must be at least {MIN_TIMEOUT:?}");
        if let (Some(after), Some(duration)) = (self.fault_after, self.duration) {
            ensure!(after < duration, "--fault-after must be less than --duration");
        }
        let is_idle = self.trigger().is_some_and(|trigger| !trigger.fault.uses_device());
        ensure!(
            !is_idle || (self.fault_after.is_none() && self.count.is_none() && self.connect.is_none()),
            "this fault opens no device, so it goes with none of --fault-after, --count and --connect"
        );
        Ok(())
    }

    /// The depth of each QP, on a device whose CQs hold at most `max_cqe`.
    pub fn depth(&self, max_cqe: u32) -> u32 {
        // A thread's responders share a CQ, and each has twice the depth posted.
        let fitting = max_cqe / 2 / self.connections().div_ceil(self.threads.get());
        self.depth
            .unwrap_or(DEFAULT_DEPTH.min(fitting).max(self.workload.list).max(self.workload.signal_every))
    }

    /// The fault to cause, if any.
    pub fn trigger(&self) -> Option<Trigger> {
        let Some(Choice::Cause(fault)) = self.fault else { return None };
        Some(Trigger { fault, after: self.fault_after.unwrap_or_default(), api: self.workload.api })
    }

    /// Whether there is healthy traffic, and not only a fault.
    pub fn has_traffic(&self) -> bool {
        self.fault.is_none() || self.fault_after.is_some() || self.duration.is_some() || self.count.is_some()
    }

    /// How many connections carry traffic.
    pub fn connections(&self) -> u32 {
        self.qps.map_or(DEFAULT_QPS.max(self.threads.get()), NonZeroU32::get)
    }

    /// Which port to use. `near` is this end's address, if it talks to a peer.
    pub fn selector(&self, near: Option<IpAddr>, cm: bool) -> Selector {
        let near = self.cm_address.or(near).map(|ip| ip.to_canonical());
        Selector {
            device: self.device.clone(),
            port: self.port,
            gid_index: self.gid_index,
            near,
            except: None,
            cm,
        }
    }
}

fn duration(text: &str) -> Result<Duration> {
    match text.parse::<f64>() {
        Ok(seconds) => Ok(Duration::try_from_secs_f64(seconds)?),
        Err(_) => Ok(humantime::parse_duration(text)?),
    }
}

fn rate(text: &str) -> Result<f64> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_finite() && *rate > 0.0)
        .context("a rate is a number above 0")
}

fn listen_address(text: &str) -> Result<SocketAddr> {
    let bare = text.parse().map(|ip| SocketAddr::new(ip, DEFAULT_PORT));
    bare.or_else(|_| text.parse())
        .context("give one of this host's addresses, as in 192.0.2.1 or 192.0.2.1:9880")
}
