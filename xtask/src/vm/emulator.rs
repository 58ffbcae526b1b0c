//! A QEMU that runs code correctly while another core is rewriting it.
//!
//! QEMU 7.2, which is Debian 12's, can run a stale translation then. The kernel rewrites its own code for each kprobe,
//! and a page of the target for each uprobe that it single-steps, so both the kernel and traced programs would crash.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::setup::{cached, debian};

const PROGRAM: &str = "usr/bin/qemu-system-x86_64";
/// The first release that locks a page while it translates code from it.
const SOUND_SINCE: [u32; 2] = [8, 1];

/// The system's emulator if that is recent, and otherwise Debian 12's backport, which uses its libraries and firmware.
pub fn program(sh: &Shell) -> Result<PathBuf> {
    let banner = cmd!(sh, "qemu-system-x86_64 --version").read()?;
    let version = banner.split_whitespace().nth(3).context("QEMU does not tell its version")?;
    let numbers: Vec<u32> = version.split('.').map_while(|number| number.parse().ok()).collect();
    if numbers[..] >= SOUND_SINCE[..] {
        return Ok("qemu-system-x86_64".into());
    }
    let what = format!("a later QEMU than {version} from Debian 12's backports");
    Ok(cached(sh, "qemu", PROGRAM, &what, |dir| download(sh, dir))?.join(PROGRAM))
}

/// Gives apt a list of sources of its own, so that the system's stay as they are.
fn download(sh: &Shell, dir: &Path) -> Result<()> {
    debian::update_lists(sh)?;
    let mirrors = cmd!(sh, "apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm'").read()?;
    let mirror = mirrors.lines().next().context("this is not Debian 12: install QEMU 8.1 or later")?;
    let keys = "signed-by=/usr/share/keyrings/debian-archive-keyring.gpg";
    let scratch = sh.create_temp_dir()?;
    sh.write_file(
        scratch.path().join("sources.list"),
        format!("deb [{keys}] {mirror} bookworm-backports main\n"),
    )?;
    sh.create_dir(scratch.path().join("lists/partial"))?;
    let apt = scratch.path().display();
    let options = &[
        format!("-oDir::Etc::SourceList={apt}/sources.list"),
        "-oDir::Etc::SourceParts=-".to_owned(),
        format!("-oDir::State::Lists={apt}/lists"),
        format!("-oDir::Cache={apt}"),
    ];
    cmd!(sh, "apt-get -oAPT::Sandbox::User=root {options...} update").run()?;
    debian::unpack(sh, options, "qemu-system-x86/bookworm-backports", dir)
}
