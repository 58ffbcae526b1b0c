//! `cargo xtask demo`: the dashboard on generated traffic, on a machine with no RDMA card.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use xshell::Shell;

use crate::compile::{self, GENERATOR, TRACER};
use crate::vm::{Job, Kernel};

/// The guest's part. The rate leaves the emulated machine time to draw, one QP fails after a while so that
/// there is a finding to read, and the script's arguments go to the tracer. The generator is launched, so that
/// the finding can prove its cause.
const SCRIPT: &str = r#"
exec rdmatrace --engine probe "$@" -- sh -c \
  'exec rdmatrace-gen --qps 3 --rate 300 --events --fault remote-access-overrun --fault-after 10s >/dev/null'
"#;

/// What the demo takes.
#[derive(Args)]
pub struct Demo {
    /// End after this long, such as 20s [default: at q or Ctrl-C]
    #[arg(short, long, value_name = "TIME")]
    duration: Option<String>,
    /// The series of Linux to boot
    #[arg(short, long, default_value = "6.12")]
    kernel: Kernel,
}

impl Demo {
    /// Builds, boots, and gives the tracer's exit status.
    pub fn run(self, sh: &Shell) -> Result<ExitCode> {
        compile::groups(sh, &[TRACER, GENERATOR])?;
        let mut command = Vec::from(["bash", "-c", SCRIPT, "demo"].map(String::from));
        command.extend(self.duration.map(|time| format!("--duration={time}")));
        eprintln!(
            "xtask: booting a virtual machine with Soft-RoCE, where rdmatrace traces generated traffic"
        );
        Job { kernel: self.kernel, out: None, timeout: None, no_terminal: false, command }.run(sh)
    }
}
