//! Commands for real communication libraries, and the fabric that they need on the stand-in card.

use std::env;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::{Cmd, Place, Test, cmd};

/// A stand-in card that processes share. Unlike the usual one, it moves payload and lets requests fail.
///
/// Soft-RoCE needs none and ignores it, so one test can serve both.
pub struct Fabric {
    path: String,
    file: File,
    place: Place,
}

impl Fabric {
    /// The variable that gives a process the path of the fabric's file.
    pub const VARIABLE: &str = "STANDIN_CARD_FABRIC";

    /// The fabric's file.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// `command`, with it and its children on this fabric.
    pub fn join(&self, command: Cmd) -> Cmd {
        command.env(Self::VARIABLE, &self.path)
    }

    /// Has the card leave every request on its ring. One that it has begun still completes.
    #[track_caller]
    pub fn pause(&self) {
        self.set_first_byte(b'1');
    }

    /// Lets the card go on.
    #[track_caller]
    pub fn resume(&self) {
        self.set_first_byte(b'0');
    }

    #[track_caller]
    fn set_first_byte(&self, byte: u8) {
        assert!(self.place == Place::Card, "only the stand-in card can be paused");
        self.file.write_all_at(&[byte], 0).expect("the test's folder is writable");
    }
}

/// A release of NCCL that xtask installs.
#[derive(Clone, Copy, Debug)]
pub enum Nccl {
    /// 2.27.7, with version 10 of the network interface.
    Old,
    /// 2.32.7, with version 12.
    New,
}

/// What carries every message of an MPI job.
#[derive(Clone, Copy, Debug)]
pub enum MpiTransport {
    /// UCX's `rc_x`, which writes to mlx5's rings itself. It needs the stand-in card.
    RcX,
    /// UCX's `dc_x`, likewise.
    DcX,
    /// UCX's `rc_v`, which goes through verbs. It is set up for Soft-RoCE.
    RcV,
    /// libfabric's `verbs;ofi_rxm`. It needs Soft-RoCE's connection manager.
    Ofi,
}

/// Options of mpirun that leave it no way round the RDMA device, and let the ranks outnumber the cores.
/// The linear all-to-all sends each byte once, so that the job's own tally holds.
const MPIRUN_OPTIONS: &str = "--allow-run-as-root --map-by :OVERSUBSCRIBE --bind-to none \
    --mca mpi_yield_when_idle 1 --mca btl self --mca osc ^ucx --mca accelerator null \
    --mca coll basic,tuned,libnbc --mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_alltoall_algorithm 1";
const OVER_UCX: &str = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any \
    --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any";
const OVER_LIBFABRIC: &str = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs;ofi_rxm";

fn installed(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run this through `cargo xtask`"))
}

/// Sets each `NAME=VALUE` of `settings`.
fn with_settings(command: Cmd, settings: &str) -> Cmd {
    let pairs = settings.split_whitespace().map(|setting| setting.split_once('=').expect("it is NAME=VALUE"));
    pairs.fold(command, |command, (name, value)| command.env(name, value))
}

impl Test {
    /// A new fabric, which is running.
    pub fn fabric(&self) -> Fabric {
        let path = self.fresh_path("fabric");
        Fabric { file: File::create(&path).expect("the test's folder is writable"), path, place: self.place }
    }

    /// One rank of `nccl-ring`, whose `--help` lists the `options`. A fabric holds one ring.
    ///
    /// It has `RANK` and `WORLD_SIZE` in its environment, as a launcher would leave them.
    pub fn nccl_rank(
        &self,
        fabric: &Fabric,
        version: Nccl,
        rank: u32,
        world_size: u32,
        options: &str,
    ) -> Cmd {
        let folder = installed(match version {
            Nccl::Old => "RDMATRACE_NCCL_OLD",
            Nccl::New => "RDMATRACE_NCCL_NEW",
        });
        let ring =
            cmd!("nccl-ring --meet {}-ranks --rank {rank} --world-size {world_size} {options}", fabric.path);
        let ring = ring.arg("--library").arg(format!("{folder}/libnccl.so.2"));
        fabric
            .join(with_settings(ring, &format!("RANK={rank} WORLD_SIZE={world_size} NCCL_SOCKET_IFNAME=lo")))
    }

    /// `mpirun` of tests/workloads/foreign/mpi-job.c, which lists the `options`. A test's first call compiles it.
    #[track_caller]
    pub fn mpi_job(&self, fabric: &Fabric, transport: MpiTransport, ranks: u32, options: &str) -> Cmd {
        let (root, program) = (installed("RDMATRACE_OPEN_MPI"), self.path("mpi-job"));
        if !Path::new(&program).exists() {
            let source = self.repository_path("tests/workloads/foreign/mpi-job.c");
            let compile = cmd!("{root}/bin/mpicc -O2 -Wall -o {program}").arg(source.display());
            self.run(&compile.env("OMPI_CC", "cc")).success();
        }
        let ucx =
            format!("UCX_NET_DEVICES={}:1 UCX_MODULES=ib,mlx5 UCX_WARN_UNUSED_ENV_VARS=n", self.device());
        let (layer, settings) = match transport {
            MpiTransport::RcX => (OVER_UCX, format!("{ucx} UCX_TLS=rc_x,self")),
            MpiTransport::DcX => (OVER_UCX, format!("{ucx} UCX_TLS=dc_x,self")),
            MpiTransport::RcV => (OVER_UCX, format!("{ucx} UCX_TLS=rc_v,ud_v,self UCX_IB_GID_INDEX=1")),
            // The usual queues take an emulated machine minutes to fill.
            MpiTransport::Ofi => (
                OVER_LIBFABRIC,
                format!(
                    "FI_VERBS_IFACE=eth0 FI_UNIVERSE_SIZE={ranks} FI_OFI_RXM_MSG_RX_SIZE=32 \
                     FI_OFI_RXM_MSG_TX_SIZE=32 FI_OFI_RXM_RX_SIZE=128 FI_OFI_RXM_TX_SIZE=128"
                ),
            ),
        };
        let job = cmd!("{root}/bin/mpirun -np {ranks} {MPIRUN_OPTIONS} {layer} {program} {options}");
        let job = with_settings(job, "PMIX_MCA_gds=hash HWLOC_COMPONENTS=-gl,-opencl,-cuda,-nvml,-pci");
        fabric.join(with_settings(job, &settings))
    }

    /// `ucx_perftest` on one of UCX's transports, such as `rc_mlx5`. [`Test::pair`] makes it a server and a client.
    pub fn ucx_perftest(&self, fabric: &Fabric, transport: &str, devx: bool, options: &str) -> Cmd {
        let program =
            cmd!("{}/bin/ucx_perftest -d {}:1 -x {transport} {options}", self.rdma_core_65(), self.device());
        fabric.join(program.env("UCX_IB_MLX5_DEVX", if devx { "y" } else { "n" }))
    }
}
