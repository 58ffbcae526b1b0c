//! Processes, adapters, completion queues, shared receive queues and memory regions.

use rdmatrace_common::catalogue::Class;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{
    Counter, EpActivity, EpCounter, EpValues, EvdCounter, EvdValues, IaCounter, IaValues, Packets,
    SrqCounter, SrqValues,
};

/// Names one object for a whole run. Pids, QP numbers and addresses are reused; an id never is.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct Id(pub u64);

/// When an object existed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Life {
    /// When it was created; null if we did not see that, so that its earlier past is unknown.
    pub created_ns: Option<u64>,
    /// When it was destroyed; null while it exists, and if its process exited first.
    pub destroyed_ns: Option<u64>,
}

/// A process, or a module of the kernel that uses RDMA.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Process {
    pub id: Id,
    /// Its pid as the tracer sees it; null for a user in the kernel.
    pub pid: Option<u32>,
    /// Its name: text from outside.
    pub comm: String,
    /// Whether it was named by `--pid` or is the launched command itself, rather than one of its children.
    pub named: bool,
    /// Whether it is the launched command, which may take any time to begin.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub launched: bool,
    /// A descendant that has a device open, where this is a named process that has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rdma_child: Option<u32>,
    /// If this stands for processes that exited too long ago to be listed, how many. It has their counts, and no pid.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stands_for: Option<u64>,
    /// Whether it is stopped, as by SIGSTOP or Ctrl-Z.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,
    /// When it exited.
    pub exited_ns: Option<u64>,
    /// What it has and may use; null where that could not be read.
    pub surroundings: Option<ProcessEnv>,
}

/// What a process can reach and how much it may take, in its own namespaces.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Surroundings")]
pub struct ProcessEnv {
    /// The file name of the libibverbs that it has loaded, which holds the version.
    pub verbs_library: Option<String>,
    /// Whether it can see a /dev/infiniband/uverbs node.
    pub device_nodes: bool,
    /// Whether it can see an active port.
    pub active_port: bool,
    /// Its soft RLIMIT_MEMLOCK; null if that is unlimited or CAP_IPC_LOCK lifts it.
    pub memlock_limit_bytes: Option<u64>,
    /// vm.max_map_count.
    pub max_map_count: Option<u64>,
    /// The communication libraries that it has loaded and that can bypass the verbs calls, by file name.
    pub bypass_libraries: Vec<String>,
}

/// One process's use of one device, through any number of contexts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ia {
    pub id: Id,
    pub process: Id,
    /// The device's name, such as mlx5_0: text from outside.
    pub device: String,
    /// The file name of the provider library, which holds its version.
    pub provider: Option<String>,
    /// Whether the device was open before we watched, so that some objects and regions may be unknown.
    pub late: bool,
    /// Whether DEVX objects were created, whose traffic makes no verbs call.
    pub devx: bool,
    /// The most QPs that the device has, if the program asked while we watched.
    pub max_qps: Option<u64>,
    /// The most memory regions, likewise.
    pub max_mrs: Option<u64>,
    pub counters: IaValues,
    /// The sum of the destroyed EPs that are no longer listed.
    pub folded: EpValues,
    /// The same for EVDs.
    pub folded_evds: EvdValues,
    /// The same for SRQs.
    pub folded_srqs: SrqValues,
    /// The packets of those EPs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folded_packets: Option<Packets>,
}

impl Ia {
    /// It may have had queues that were never listed, so that its totals are lower bounds.
    pub fn doubt_totals(&mut self) {
        self.folded.doubt(EpCounter::ALL);
        self.folded_evds.doubt(EvdCounter::ALL);
        self.folded_srqs.doubt(SrqCounter::ALL);
    }

    /// Keeps the counts of an IA that is no longer listed, and that has no objects left. Its levels go with it.
    pub fn fold_ia(&mut self, other: &Self) {
        let mut counters = other.counters;
        IaCounter::LIVE.into_iter().for_each(|level| counters.set(level, Some(0)));
        self.counters.absorb(&counters);
        self.folded.absorb(&other.folded);
        self.folded_evds.absorb(&other.folded_evds);
        self.folded_srqs.absorb(&other.folded_srqs);
        if let Some(packets) = other.folded_packets {
            self.folded_packets.get_or_insert_default().absorb(packets);
        }
        self.late |= other.late;
    }

    /// Keeps the counts of an EP that is no longer listed. Its levels and rates go with it.
    pub fn fold(&mut self, activity: &EpActivity) {
        let mut counters = activity.counters;
        let levels = EpCounter::ALL.iter().filter(|counter| counter.definition().class == Class::Level);
        levels.for_each(|level| counters.set(*level, Some(0)));
        self.folded.absorb(&counters);
        if let Some(packets) = activity.packets {
            self.folded_packets.get_or_insert_default().absorb(Packets {
                tx_per_s: None,
                rx_per_s: None,
                ..packets
            });
        }
    }
}

/// A completion queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Evd {
    pub id: Id,
    pub ia: Id,
    /// Its number among its IA's completion queues, from 0 in the order of discovery.
    pub number: u32,
    /// How many completions it holds.
    pub size: Option<u32>,
    pub life: Life,
    pub counters: EvdValues,
}

/// A shared receive queue.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Srq {
    pub id: Id,
    pub ia: Id,
    /// Its number among its IA's shared receive queues, from 0 in the order of discovery.
    pub number: u32,
    pub life: Life,
    pub counters: SrqValues,
    /// The least and greatest capacity among the buffers posted, in bytes.
    pub capacity_bytes: Option<(u32, u32)>,
}

/// A memory region whose registration we saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Region")]
pub struct Mr {
    pub id: Id,
    pub ia: Id,
    pub life: Life,
    /// The address by which requests name its first byte.
    pub address: u64,
    pub length: u64,
    pub lkey: u32,
    pub rkey: u32,
    /// Its `ibv_access_flags`.
    pub access: u32,
    /// Whether it is a dma-buf, as GPU memory often is.
    pub dmabuf: bool,
}
