//! Libraries that their makers publish as Python wheels.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use super::{cached, debian, has_program};

/// A folder that holds that release of `libnccl.so.2`.
pub fn nccl(sh: &Shell, version: &str) -> Result<PathBuf> {
    const LIBRARY: &str = "libnccl.so.2";
    cached(sh, &format!("nccl-{version}"), LIBRARY, &format!("NCCL {version}"), |dir| {
        if !has_program(sh, "pip") {
            debian::install(sh, &[debian::PIP])?;
        }
        let wheel = dir.join("wheel");
        cmd!(sh, "pip install --quiet --no-deps --no-cache-dir --target {wheel} nvidia-nccl-cu12=={version}")
            .run()?;
        std::fs::rename(wheel.join("nvidia/nccl/lib").join(LIBRARY), dir.join(LIBRARY))?;
        Ok(sh.remove_path(wheel)?)
    })
}
