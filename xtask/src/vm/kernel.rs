//! Debian's stock kernels, unpacked in the cache, and the initial file system that boots them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::setup::{cached, debian};

/// A series of Linux that the tests run on.
#[derive(Clone, Copy, ValueEnum)]
pub enum Kernel {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
}

/// Loaded at boot; `modprobe` finds any other. rxe asks the crypto layer for crc32 by name, which no
/// module dependency records.
const MODULES: &str = "virtio_pci virtio_console 9pnet_virtio 9p overlay dummy veth sch_netem crc32_generic \
                       rdma_rxe rdma_ucm ib_umad";
const INIT: &str = include_str!("init.sh");

/// What QEMU boots.
pub struct Image {
    pub vmlinuz: PathBuf,
    pub initrd: PathBuf,
    /// The kernel's /lib/modules.
    pub modules: PathBuf,
}

impl Kernel {
    /// As the command line spells it.
    pub fn series(self) -> &'static str {
        match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
        }
    }

    /// The kernel's files, fetched and assembled on first use.
    pub fn image(self, sh: &Shell) -> Result<Image> {
        let series = self.series();
        let what = format!("Debian's Linux {series} for the virtual machine");
        let root = cached(sh, &format!("linux-{series}"), "boot", &what, |dir| self.download(sh, dir))?;
        let boot = sh.read_dir(root.join("boot"))?;
        let release = (boot.iter().find_map(|file| file.file_name()?.to_str()?.strip_prefix("vmlinuz-")))
            .with_context(|| format!("{} holds no kernel: remove it", root.display()))?;

        let mut recipe = DefaultHasher::new();
        (MODULES, INIT).hash(&mut recipe);
        let name = format!("linux-{series}/initrd-{:x}", recipe.finish());
        let initrd = cached(sh, &name, "cpio", "its boot files", |dir| make_initrd(sh, &root, release, dir))?;
        Ok(Image {
            vmlinuz: root.join(format!("boot/vmlinuz-{release}")),
            initrd: initrd.join("cpio"),
            modules: root.join("lib/modules"),
        })
    }

    fn download(self, sh: &Shell, dir: &Path) -> Result<()> {
        let series = self.series();
        let package = self.package(sh).with_context(|| {
            format!(
                "apt offers no Linux {series} here, as Debian 12's does. Unpack a linux-image-{series}.*-amd64 \
                 package from packages.debian.org in {}",
                dir.display()
            )
        })?;
        debian::unpack(sh, &[], &package, dir)
    }

    /// The newest package of the series: the one that a meta-package stands for.
    fn package(self, sh: &Shell) -> Option<String> {
        let series = self.series();
        let find = || {
            let depends = cmd!(sh, "apt-cache depends linux-image-{series}-amd64 linux-image-amd64");
            let listing = depends.ignore_stderr().read().ok()?;
            let prefix = format!("linux-image-{series}.");
            listing.split_whitespace().find(|word| word.starts_with(&prefix)).map(str::to_owned)
        };
        find().or_else(|| debian::update_lists(sh).ok().and_then(|()| find()))
    }
}

fn make_initrd(sh: &Shell, kernel: &Path, release: &str, dir: &Path) -> Result<()> {
    if !kernel.join("lib").exists() {
        std::os::unix::fs::symlink("usr/lib", kernel.join("lib"))?;
    }
    if !kernel.join("lib/modules").join(release).join("modules.dep").exists() {
        cmd!(sh, "depmod --basedir {kernel} {release}").run()?;
    }
    let _inside = sh.push_dir(sh.create_dir(dir.join("root"))?);
    let wanted = MODULES.split_whitespace();
    let plan = cmd!(sh, "modprobe -d {kernel} -S {release} --show-depends --all {wanted...}").read()?;
    let mut modules: Vec<&str> = Vec::new();
    for module in plan.lines().filter_map(|line| line.strip_prefix("insmod ")?.split(' ').next()) {
        if !modules.contains(&module) {
            // Decompressed here, because the emulated machine would take seconds over it.
            let plain = cmd!(sh, "xz --decompress --stdout --force {module}").output()?.stdout;
            sh.write_file(format!("modules/{:02}.ko", modules.len()), plain)?;
            modules.push(module);
        }
    }
    sh.copy_file("/bin/busybox", "busybox")?;
    sh.write_file("init", INIT)?;
    cmd!(sh, "chmod +x init").quiet().run()?;
    let files = cmd!(sh, "find .").read()?;
    Ok(cmd!(sh, "cpio --quiet --create --format newc -O ../cpio").stdin(files).quiet().run()?)
}
