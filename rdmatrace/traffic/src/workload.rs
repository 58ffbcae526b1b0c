//! What the traffic looks like. Both ends go by it, so a listener receives it from its peer and checks it again.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::verbs::Device;

pub const MAX_THREADS: u32 = 1024;
const MAX_MESSAGE_BYTES: u32 = 1 << 31;
const MAX_DEPTH: u32 = 1 << 20;
const MAX_WEIGHT: u32 = 1000;
const MAX_LIST_ITEMS: usize = 64;
pub const ATOMIC_BYTES: u32 = 8;

/// A QP's service type.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "UPPERCASE")]
pub enum Transport {
    Rc,
    Uc,
    Ud,
}

/// Which data-path calls to make.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
pub enum Api {
    /// ibv_post_send and ibv_poll_cq
    Classic,
    /// ibv_wr_* and ibv_start_poll
    Extended,
}

/// A send-queue operation.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
pub enum Op {
    Send,
    SendImm,
    Write,
    WriteImm,
    Read,
    CmpSwap,
    FetchAdd,
}

macro_rules! display_as_typed {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
            }
        }
    )*};
}

display_as_typed!(Transport, Api, Op);

impl Op {
    /// Whether it uses up one of the peer's receives.
    pub fn arrives(self) -> bool {
        matches!(self, Self::Send | Self::SendImm | Self::WriteImm)
    }

    /// Whether it is a send, with or without immediate data.
    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendImm)
    }

    /// Whether it is a write, with or without immediate data.
    pub fn is_write(self) -> bool {
        matches!(self, Self::Write | Self::WriteImm)
    }

    /// Whether it is one of the two atomics.
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::CmpSwap | Self::FetchAdd)
    }

    /// Whether its data flows back to the requester.
    pub fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    fn runs_on(self, transport: Transport) -> bool {
        match transport {
            Transport::Rc => true,
            Transport::Uc => !self.fetches(),
            Transport::Ud => self.is_send(),
        }
    }
}

/// An operation, and how often it is drawn.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Share {
    pub op: Op,
    pub weight: u32,
}

impl FromStr for Share {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, weight) = text.split_once(':').unwrap_or((text, "1"));
        let op = Op::from_str(&name.trim().replace('_', "-"), true).map_err(|_| {
            anyhow!(
                "the operations are {}",
                Op::value_variants().iter().map(Op::to_string).collect::<Vec<_>>().join(", ")
            )
        })?;
        Ok(Self { op, weight: weight.trim().parse().context("a weight is a whole number, as in write:3")? })
    }
}

/// Message sizes from `least` to `most` bytes.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct SizeRange {
    pub least: u32,
    pub most: u32,
}

impl FromStr for SizeRange {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = |text: &str| -> Result<u32> {
            let size = text
                .trim()
                .parse::<ByteSize>()
                .map_err(|_| anyhow!("write a size as 64, 4KiB or 64-4KiB"))?;
            u32::try_from(size.as_u64()).context("a message holds at most 2GiB")
        };
        let (least, most) = text.split_once('-').unwrap_or((text, text));
        Ok(Self { least: bytes(least)?, most: bytes(most)? })
    }
}

/// The settings that shape each connection's traffic.
#[derive(Args, Clone, Debug, Deserialize, Serialize)]
#[command(next_help_heading = "Traffic")]
pub struct Workload {
    /// Operations, each with an optional weight: send, send-imm, write, write-imm, read, cmp-swap, fetch-add
    /// [default: all that the transport and the device have]
    #[arg(long, value_name = "OP[:WEIGHT],...", value_delimiter = ',')]
    pub ops: Vec<Share>,
    /// Message sizes and ranges, such as 64,1KiB-4KiB [default: 64-4KiB; 64-1KiB on UD]
    #[arg(short, long = "size", value_name = "SIZE[-SIZE],...", value_delimiter = ',')]
    pub sizes: Vec<SizeRange>,
    /// The QPs' service type
    #[arg(long, default_value = "rc", ignore_case = true)]
    pub transport: Transport,
    /// The data-path calls to make
    #[arg(long, default_value = "classic")]
    pub api: Api,
    /// Requests outstanding on a QP, at most. The command line may leave it to be chosen.
    #[arg(skip)]
    pub depth: u32,
    /// Requests posted in one call
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub list: u32,
    /// Signal every Nth request, and the last
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub signal_every: u32,
    /// Post sends and writes of up to this many bytes inline
    #[arg(long, value_name = "BYTES", default_value_t = 0)]
    pub inline: u32,
    /// Cut each message into N equal SGEs, rounding its size down to a multiple of N
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub sges: u32,
    /// Receive through one shared receive queue for each thread
    #[arg(long)]
    pub srq: bool,
    /// Sleep on completion events in place of polling
    #[arg(long)]
    pub events: bool,
    /// Connect with rdma_cm in place of ibv_modify_qp
    #[arg(long)]
    pub cm: bool,
    /// Check the payloads, at some cost in rate
    #[arg(long)]
    pub check: bool,
    /// At teardown, move each QP to the error state and poll its flushed receives
    #[arg(long)]
    pub flush: bool,
    /// The same seed gives each QP the same requests
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,
}

impl Workload {
    /// The simplest traffic of one operation and size.
    pub fn plain(op: Op, bytes: u32, api: Api) -> Self {
        Self {
            ops: vec![Share { op, weight: 1 }],
            sizes: vec![SizeRange { least: bytes, most: bytes }],
            transport: Transport::Rc,
            api,
            depth: 16,
            list: 1,
            signal_every: 1,
            inline: 0,
            sges: 1,
            srq: false,
            events: false,
            cm: false,
            check: false,
            flush: false,
            seed: 1,
        }
    }

    /// Refuses settings that no device could run.
    pub fn validate(&self) -> Result<()> {
        let Self { transport, depth, list, signal_every, .. } = *self;
        ensure!(
            self.ops.len().max(self.sizes.len()) <= MAX_LIST_ITEMS,
            "--ops and --size take {MAX_LIST_ITEMS} items at most"
        );
        for &Share { op, weight } in &self.ops {
            ensure!(op.runs_on(transport), "--transport {transport} cannot carry {op}; take it out of --ops");
            ensure!(
                (1..=MAX_WEIGHT).contains(&weight),
                "the weight of {op} in --ops must be from 1 to {MAX_WEIGHT}"
            );
        }
        for &SizeRange { least, most } in &self.sizes {
            ensure!(least >= 1 && most <= MAX_MESSAGE_BYTES, "--size must be from 1 to 2GiB");
            ensure!(least <= most, "--size {least}-{most} runs backwards");
        }
        ensure!((1..=MAX_DEPTH).contains(&depth), "--depth must be from 1 to {MAX_DEPTH}");
        ensure!((1..=depth).contains(&list), "--list must be from 1 to --depth ({depth})");
        ensure!((1..=depth).contains(&signal_every), "--signal-every must be from 1 to --depth ({depth})");
        ensure!(self.sges >= 1, "--sges must be at least 1");
        ensure!(!self.cm || transport == Transport::Rc, "--cm needs --transport rc");
        ensure!(!self.srq || transport != Transport::Uc, "--srq needs --transport rc or ud");
        Ok(())
    }

    /// Chooses the operations and sizes that were left out.
    pub fn complete(&mut self, device: &Device) {
        if self.ops.is_empty() {
            let usable = |op: &&Op| op.runs_on(self.transport) && (!op.is_atomic() || device.has_atomics());
            self.ops =
                Op::value_variants().iter().filter(usable).map(|&op| Share { op, weight: 1 }).collect();
        }
        if self.sizes.is_empty() {
            let most =
                if self.transport == Transport::Ud { device.port.address.mtu_bytes.min(1024) } else { 4096 };
            self.sizes.push(SizeRange { least: 64, most });
        }
    }

    /// Refuses settings beyond what `device` allows for a thread with that many connections.
    pub fn fit(&self, device: &Device, connections: u32) -> Result<()> {
        let (limits, name) = (&device.limits, &device.name);
        let within = |what: &str, asked: u64, limit: i64, limit_name: &str| {
            ensure!(
                asked as i64 <= limit,
                "{what} is {asked}, but {name} allows {limit} ({limit_name}); lower it"
            );
            Ok(())
        };
        within("--depth", self.depth.into(), limits.max_qp_wr.into(), "max_qp_wr")?;
        within("--sges", self.sges.into(), limits.max_sge.into(), "max_sge")?;
        within("--size", self.max_bytes().into(), device.port.max_message_bytes.into(), "max_msg_sz")?;
        if self.transport == Transport::Ud {
            within(
                "--size on UD",
                self.max_bytes().into(),
                device.port.address.mtu_bytes.into(),
                "active_mtu",
            )?;
        }
        let entries = u64::from(connections) * u64::from(self.depth.max(self.recv_depth(device)));
        within("a thread's CQ (--qps times the queue depth)", entries, limits.max_cqe.into(), "max_cqe")?;
        if self.srq {
            within(
                "a thread's SRQ (--qps times twice --depth)",
                entries,
                limits.max_srq_wr.into(),
                "max_srq_wr",
            )?;
        }
        ensure!(
            device.has_atomics() || !self.uses(Op::is_atomic),
            "{name} has no atomics; take them out of --ops"
        );
        Ok(())
    }

    /// Whether any of its operations is of a kind.
    pub fn uses(&self, kind: fn(Op) -> bool) -> bool {
        self.ops.iter().any(|share| kind(share.op))
    }

    /// The longest message.
    pub fn max_bytes(&self) -> u32 {
        self.sizes.iter().map(|range| range.most).fold(ATOMIC_BYTES, u32::max)
    }

    /// Receives kept posted for each connection: twice what can be in flight, so that a late poll starves nobody.
    pub fn recv_depth(&self, device: &Device) -> u32 {
        if self.uses(Op::arrives) { (2 * self.depth).min(device.limits.max_qp_wr as u32) } else { 0 }
    }
}

/// Draws a workload's requests.
pub struct Dice {
    /// Each operation as many times as its weight.
    ops: Vec<Op>,
    sizes: Vec<SizeRange>,
    sges: u32,
}

/// One request's operation and size.
#[derive(Clone, Copy)]
pub struct Draw {
    pub op: Op,
    pub bytes: u32,
    pub pieces: u32,
}

impl Dice {
    /// The workload must be complete.
    pub fn new(workload: &Workload) -> Self {
        let ops = workload.ops.iter().flat_map(|share| std::iter::repeat_n(share.op, share.weight as usize));
        Self { ops: ops.collect(), sizes: workload.sizes.clone(), sges: workload.sges }
    }

    /// The request that every roll gives, if they are all the same.
    pub fn constant(&self) -> Option<Draw> {
        let is_constant =
            matches!((&self.ops[..], &self.sizes[..]), ([_], [size]) if size.least == size.most);
        is_constant.then(|| self.roll(&mut Rng::with_seed(0)))
    }

    /// The next request. What is fixed costs no random number.
    #[inline(always)]
    pub fn roll(&self, rng: &mut Rng) -> Draw {
        let op = pick(&self.ops, rng);
        if op.is_atomic() {
            return Draw { op, bytes: ATOMIC_BYTES, pieces: 1 };
        }
        let SizeRange { least, most } = pick(&self.sizes, rng);
        let bytes = if least == most { least } else { rng.u32(least..=most) };
        if self.sges == 1 || bytes < self.sges {
            return Draw { op, bytes, pieces: 1 };
        }
        // librxe 44 takes a list's length to be its first SGE's times their number.
        Draw { op, bytes: bytes - bytes % self.sges, pieces: self.sges }
    }
}

#[inline]
fn pick<T: Copy>(items: &[T], rng: &mut Rng) -> T {
    if let [only] = items { *only } else { items[rng.usize(..items.len())] }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_shares_parse_as_typed() {
        assert_eq!("64-4KiB".parse::<SizeRange>().unwrap(), SizeRange { least: 64, most: 4096 });
        assert_eq!(" 1MiB".parse::<SizeRange>().unwrap(), SizeRange { least: 1 << 20, most: 1 << 20 });
        assert_eq!("Write_Imm:3".parse::<Share>().unwrap(), Share { op: Op::WriteImm, weight: 3 });
        assert!(["", "-1", "4GiB", "big"].iter().all(|text| text.parse::<SizeRange>().is_err()));
        assert!(["", "put", "write:", "write:-1"].iter().all(|text| text.parse::<Share>().is_err()));
    }

    #[test]
    fn draws_follow_the_weights_and_cut_evenly() {
        let mut workload = Workload::plain(Op::Read, 1, Api::Classic);
        workload.ops.push(Share { op: Op::Write, weight: 3 });
        (workload.sizes, workload.sges) = (vec![SizeRange { least: 1, most: 100 }], 3);
        let (dice, mut rng) = (Dice::new(&workload), Rng::with_seed(1));
        let draws: Vec<Draw> = (0..10_000).map(|_| dice.roll(&mut rng)).collect();
        assert!((7300..7700).contains(&draws.iter().filter(|draw| draw.op == Op::Write).count()));
        assert!(draws.iter().all(|draw| (1..=100).contains(&draw.bytes) && draw.bytes % draw.pieces == 0));
    }
}
