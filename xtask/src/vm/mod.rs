//! A throw-away machine with a real RDMA stack: a stock kernel, Soft-RoCE and this machine's own files.
//!
//! It is always emulated, because build hosts often lack a working /dev/kvm.

mod emulator;
mod kernel;
mod streams;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use clap::Args;
use xshell::{Shell, cmd};

pub use self::kernel::Kernel;
use self::streams::Streams;
use crate::paths;
use crate::setup::debian;

/// One command in the virtual machine.
#[derive(Args)]
pub struct Job {
    /// The series of Linux to boot
    #[arg(short, long, default_value = "6.12")]
    pub kernel: Kernel,
    /// A folder that the guest sees as $OUT; whatever it writes elsewhere is lost
    #[arg(short, long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Stop the machine after this long
    #[arg(short, long, value_name = "SECONDS")]
    pub timeout: Option<u64>,
    /// Give the command pipes, even on a terminal
    #[arg(long)]
    pub no_terminal: bool,
    /// The program and its arguments; target/release is on PATH
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}

impl Job {
    /// Boots, runs the command with its output on ours, and gives its exit status.
    pub fn run(&self, sh: &Shell) -> Result<ExitCode> {
        debian::install(sh, &[debian::VM, debian::PROVIDERS])?;
        let emulator = emulator::program(sh)?;
        let image = self.kernel.image(sh)?;
        let scratch = sh.create_temp_dir()?;
        let job = scratch.path();
        let out = sh.create_dir(self.out.as_ref().map_or(Ok(job.join("out")), std::path::absolute)?)?;
        let on_terminal = !self.no_terminal && io::stdin().is_terminal() && io::stdout().is_terminal();
        let mut streams = Streams::new(on_terminal, job);
        sh.write_file(job.join("boot"), self.boot_script(&image.modules, &streams)?)?;

        // On SIGTERM QEMU restores the terminal, so that is what it gets should we be killed.
        let mut qemu: Command = cmd!(sh, "setpriv --pdeathsig TERM {emulator}").into();
        qemu.args("-accel tcg,thread=multi -cpu max -smp 2 -m 3G -nodefaults -nic none".split(' '))
            .args(["-display", "none", "-no-reboot", "-serial"])
            .arg(format!("file:{}", job.join("console").display()))
            .args([Path::new("-kernel"), &image.vmlinuz, Path::new("-initrd"), &image.initrd])
            .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"])
            .args(share("host,readonly=on", Path::new("/")))
            .args(share("job", job))
            .args(share("out", &out));
        let mut machine = streams.spawn(qemu).context("cannot start QEMU")?;

        let deadline = self.timeout.map(|seconds| Instant::now() + Duration::from_secs(seconds));
        let mut ending = "stopped before the command ended";
        while machine.try_wait()?.is_none() {
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                ending = "ran out of time";
                let pid = machine.id().to_string();
                cmd!(sh, "sh -c 'kill $0' {pid}").quiet().run()?;
                machine.wait()?;
            }
            streams.pass_on_size();
            thread::sleep(Duration::from_millis(100));
        }
        streams.drain();

        match sh.read_file(job.join("status")) {
            Ok(status) => Ok(ExitCode::from(status.trim().parse::<u8>()?)),
            Err(_) => {
                let console = sh.read_file(job.join("console")).unwrap_or_default();
                bail!("the virtual machine {ending}. Its console:\n{console}")
            }
        }
    }

    fn boot_script(&self, modules: &Path, streams: &Streams) -> Result<String> {
        let command: Vec<String> = self.command.iter().map(|word| quote(word)).collect();
        let release = paths::release();
        let settings = [
            ("command", command.join(" ")),
            ("directory", env::current_dir()?.display().to_string()),
            ("modules", modules.display().to_string()),
            ("size", streams.size().unwrap_or_default()),
            (
                "PATH",
                format!("{}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", release.display()),
            ),
            ("export TERM", env::var("TERM").unwrap_or_else(|_| "dumb".into())),
        ];
        let lines = settings.map(|(name, value)| format!("{name}={}\n", quote(&value)));
        Ok(lines.concat() + include_str!("boot.sh"))
    }
}

fn share(tag: &str, dir: &Path) -> [String; 2] {
    let path = dir.display().to_string().replace(',', ",,");
    ["-virtfs".into(), format!("local,path={path},security_model=none,multidevs=remap,mount_tag={tag}")]
}

/// `word` as one word of a shell script.
fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
