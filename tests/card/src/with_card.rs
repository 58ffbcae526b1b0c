//! `with-card COMMAND...`: runs a command, as root, where an RDMA device mlx5_0 seems to exist.
//!
//! The device exists only in the command's own mount namespace, so a tracer and its target belong under one
//! `with-card`. There is no RDMA netlink, no connection manager and no port counter.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

/// The last is a second /dev/zero: it can be mapped, and the preloaded card answers what is sent to it.
const NODES: &[(&str, u64, u64)] = &[
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
    ("ptmx", 5, 2),
    ("infiniband/uverbs0", 1, 5),
];

const SYSFS: &[(&str, &str)] = &[
    ("infiniband_verbs/abi_version", "6"),
    ("infiniband_verbs/uverbs0/abi_version", "1"),
    ("infiniband_verbs/uverbs0/dev", "1:5"),
    ("infiniband_verbs/uverbs0/ibdev", "mlx5_0"),
    ("infiniband/mlx5_0/device/modalias", "pci:v000015B3d0000101Bsv000015B3sd00000007bc02sc07i00"),
    ("infiniband/mlx5_0/device/vendor", "0x15b3"),
    ("infiniband/mlx5_0/device/device", "0x101b"),
    ("infiniband/mlx5_0/node_type", "1: CA"),
    ("infiniband/mlx5_0/node_guid", "0002:c900:0000:0001"),
    ("infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
    ("infiniband/mlx5_0/ports/1/phys_state", "5: LinkUp"),
    ("infiniband/mlx5_0/ports/1/link_layer", "InfiniBand"),
    ("infiniband/mlx5_0/ports/1/rate", "200 Gb/sec (4X HDR)"),
    ("infiniband/mlx5_0/ports/1/lid", "0x1"),
    ("infiniband/mlx5_0/ports/1/pkeys/0", "0xffff"),
    ("infiniband/mlx5_0/ports/1/gids/0", "fe80:0000:0000:0000:0002:c900:0000:0001"),
];

/// A copy that every user can load, wherever the checkout is.
const LIBRARY: &str = "/dev/libstandin_card.so";

fn attach(source: &str, target: &str, kind: Option<&str>, flags: MsFlags) -> Result<()> {
    mount(Some(source), target, kind, flags, None::<&str>).with_context(|| format!("cannot mount {target}"))
}

/// Assembled at /sys/class, which is to be covered anyway, because the old /dev is needed meanwhile.
fn replace_dev() -> Result<()> {
    let staging = Path::new("/sys/class");
    attach("dev", "/sys/class", Some("tmpfs"), MsFlags::empty())?;
    fs::create_dir(staging.join("infiniband"))?;
    for &(name, major, minor) in NODES {
        mknod(&staging.join(name), SFlag::S_IFCHR, Mode::empty(), makedev(major, minor))?;
        fs::set_permissions(staging.join(name), PermissionsExt::from_mode(0o666))?;
    }
    for (name, target) in [("fd", "/proc/self/fd"), ("stdin", "fd/0"), ("stdout", "fd/1"), ("stderr", "fd/2")]
    {
        symlink(target, staging.join(name))?;
    }
    for name in ["pts", "shm"] {
        fs::create_dir(staging.join(name))?;
        attach(&format!("/dev/{name}"), &format!("/sys/class/{name}"), None, MsFlags::MS_BIND)?;
    }
    attach("/sys/class", "/dev", None, MsFlags::MS_MOVE)
}

fn replace_sysfs() -> Result<()> {
    attach("class", "/sys/class", Some("tmpfs"), MsFlags::empty())?;
    // UCX takes the card's model from the folder that is two levels above the device's real path.
    let pci = Path::new("/sys/class/pci/0000:01:00.0");
    let device = pci.join("infiniband/mlx5_0");
    for folder in [&device, Path::new("/sys/class/infiniband"), Path::new("/sys/class/net")] {
        fs::create_dir_all(folder)?;
    }
    symlink(&device, "/sys/class/infiniband/mlx5_0")?;
    symlink(pci, device.join("device"))?;
    for (name, value) in SYSFS {
        let file = Path::new("/sys/class").join(name);
        fs::create_dir_all(file.with_file_name(""))?;
        fs::write(file, format!("{value}\n"))?;
    }
    Ok(symlink("/sys/class/infiniband/mlx5_0/device", "/sys/class/infiniband_verbs/uverbs0/device")?)
}

fn main() -> Result<()> {
    let mut words = env::args_os().skip(1);
    let program = words.next().context("usage: with-card COMMAND...")?;
    unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace: run as root")?;
    attach("none", "/", None, MsFlags::MS_REC | MsFlags::MS_PRIVATE)?;
    replace_dev()?;
    replace_sysfs()?;
    let library = env::current_exe()?.with_file_name("libstandin_card.so");
    fs::copy(&library, LIBRARY).with_context(|| format!("cannot copy {}", library.display()))?;
    let error = Command::new(&program).args(words).env("LD_PRELOAD", LIBRARY).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}
