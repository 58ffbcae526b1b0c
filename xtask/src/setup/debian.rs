//! Debian packages.

use std::path::Path;

use anyhow::{Result, bail};
use xshell::{Shell, cmd};

use super::{as_root, has_program};

/// A package, and a program or absolute path by which another distribution's equivalent is recognised.
pub type Package = (&'static str, &'static str);

/// To compile the workspace.
pub const BUILD: &[Package] = &[
    ("gcc", "cc"),
    ("pkg-config", "pkg-config"),
    ("libclang-dev", "clang"),
    ("libibverbs-dev", "/usr/include/infiniband/verbs.h"),
    ("librdmacm-dev", "/usr/include/rdma/rdma_cma.h"),
];

/// To run a verbs program.
pub const PROVIDERS: &[Package] = &[("ibverbs-providers", "/etc/libibverbs.d/mlx5.driver")];

/// To boot the virtual machine.
pub const VM: &[Package] = &[
    ("qemu-system-x86", "qemu-system-x86_64"),
    ("busybox-static", "busybox"),
    ("kmod", "depmod"),
    ("cpio", "cpio"),
    ("xz-utils", "xz"),
    ("iproute2", "rdma"),
];

/// The programs that the end-to-end tests run.
pub const TESTS: &[Package] = &[
    ("perftest", "ib_write_bw"),
    ("ibverbs-utils", "ibv_rc_pingpong"),
    ("rdmacm-utils", "rping"),
    ("prometheus", "promtool"),
    ("curl", "curl"),
    ("jq", "jq"),
    ("zstd", "zstd"),
    ("ibsim-utils", "ibsim"),
    ("dapl2-utils", "dtestx"),
    ("libdapl-dev", "/usr/include/dat2/dat_ib_extensions.h"),
    ("libfabric-bin", "fi_pingpong"),
    ("qperf", "qperf"),
    ("gdb", "gdb"),
    ("strace", "strace"),
    ("sudo", "sudo"),
    ("g++", "g++"),
    ("cmake", "cmake"),
    ("make", "make"),
    ("golang-go", "go"),
    ("python3-pyverbs", "/usr/share/doc/rdma-core/tests"),
];

/// The programs that the benchmarks run.
pub const BENCH: &[Package] = &[
    ("bpftrace", "bpftrace"),
    ("python3", "python3"),
    ("time", "/usr/bin/time"),
    ("perftest", "ib_write_bw"),
];

/// To fetch wheels.
pub const PIP: &[Package] = &[("python3-pip", "pip")];

/// To make the packages.
pub const PACKAGING: &[Package] = &[("dpkg", "dpkg-deb"), ("rpm", "rpmbuild"), ("binutils", "strip")];

/// Installs its arguments. Debian would start Prometheus on every interface, now and at each boot.
const INSTALL: &str = r#"
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
        trap 'rm $policy' EXIT; trap 'exit 1' HUP INT TERM
        printf '#!/bin/sh\nexit 101\n' >$policy; chmod +x $policy
    fi
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "$@"
    case " $* " in *" prometheus "*) update-rc.d prometheus disable || true;; esac
"#;

/// Installs the packages of `groups` that are missing. Without apt, lists them.
pub fn install(sh: &Shell, groups: &[&[Package]]) -> Result<()> {
    let wanted = groups.concat();
    if !has_program(sh, "apt-get") {
        let missing: Vec<String> = wanted
            .iter()
            .filter(|(_, sign)| !has_program(sh, sign))
            .map(|(name, sign)| format!("\n  {name} (for {sign})"))
            .collect();
        if !missing.is_empty() {
            bail!("install this distribution's equivalents of these Debian packages:{}", missing.concat());
        }
        return Ok(());
    }

    let format = "${Package} ${db:Status-Status}\n";
    let states = cmd!(sh, "dpkg-query --show --showformat {format}").read()?;
    let is_installed = |name: &str| states.lines().any(|line| line.strip_suffix(" installed") == Some(name));
    let missing: Vec<&str> =
        wanted.iter().map(|(name, _)| *name).filter(|name| !is_installed(name)).collect();
    if !missing.is_empty() {
        eprintln!("xtask: installing Debian packages: {}", missing.join(" "));
        update_lists(sh)?;
        as_root(sh, "sh")?.args(["-ec", INSTALL, "sh"]).args(missing).run()?;
    }
    Ok(())
}

/// Fetches `package` with apt's `options`, and unpacks it in `dir` without installing it.
pub fn unpack(sh: &Shell, options: &[String], package: &str, dir: &Path) -> Result<()> {
    let _inside = sh.push_dir(sh.create_dir(dir)?);
    cmd!(sh, "apt-get -oAPT::Sandbox::User=root {options...} download {package}").run()?;
    for archive in sh.read_dir(".")? {
        cmd!(sh, "dpkg --extract {archive} .").run()?;
        sh.remove_path(archive)?;
    }
    Ok(())
}

/// Refreshes apt's lists, which a fresh machine lacks and an old one has outlived.
pub fn update_lists(sh: &Shell) -> Result<()> {
    Ok(as_root(sh, "apt-get")?.arg("update").run()?)
}
