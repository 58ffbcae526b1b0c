//! Packages from conda-forge.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use super::{cached, has_program};

/// A current rdma-core, as a second version to test against, with a UCX that runs on Soft-RoCE.
pub fn rdma_core_65(sh: &Shell) -> Result<PathBuf> {
    cached(sh, "ucx", "lib/libibverbs.so.1", "rdma-core 65 and UCX", |dir| {
        create(sh, dir, &["ucx=1.22.0", "rdma-core=65.0"])
    })
}

/// Open MPI, with the same UCX and with libfabric.
pub fn open_mpi(sh: &Shell) -> Result<PathBuf> {
    cached(sh, "openmpi", "bin/mpirun", "Open MPI 5", |dir| {
        create(sh, dir, &["openmpi=5", "ucx=1.22.0", "rdma-core=65.0"])
    })
}

/// Creates an environment at `prefix`. `arguments` are packages and micromamba's options.
pub fn create(sh: &Shell, prefix: &Path, arguments: &[&str]) -> Result<()> {
    ensure!(
        has_program(sh, "micromamba"),
        "it comes from conda-forge, and micromamba is not on PATH. That is a single file: see \
         https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    );
    Ok(cmd!(sh, "micromamba create --yes --prefix {prefix} --channel conda-forge {arguments...}").run()?)
}
