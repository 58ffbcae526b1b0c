//! `cargo xtask dist`: a .deb, an .rpm and a tarball of one tree of files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::compile::{self, GENERATOR};
use crate::setup::debian;
use crate::{embedded, paths};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENCE: &str = env!("CARGO_PKG_LICENSE");
const SUMMARY: &str = "Shows what a running RDMA verbs program is doing";
const DESCRIPTION: &str =
    "Live counters for each adapter, queue pair and completion queue, and the cause of each failure.";
const UNIT: &str = "lib/systemd/system/rdmatrace.service";
/// What removing a package does to the service, and what upgrading it does. The host may not run systemd.
const STOP: &str = "systemctl disable --now rdmatrace.service 2>/dev/null || true";
const RESTART: &str =
    "{ systemctl daemon-reload && systemctl try-restart rdmatrace.service; } 2>/dev/null || true";
/// The shells' folders are ours too, or they would be left behind on a host without that shell.
const RPM_FILES: &str = "\
/usr/bin/*
/usr/lib/systemd/system/*
/usr/share/bash-completion
/usr/share/fish
/usr/share/zsh
/usr/share/man/man1/*
/usr/share/doc/rdmatrace
%license /usr/share/licenses/rdmatrace
";

/// Makes the packages in target/dist.
pub fn make(sh: &Shell) -> Result<()> {
    debian::install(sh, &[debian::PACKAGING])?;
    let (out, work) = (paths::target().join("dist"), sh.create_temp_dir()?);
    let root = work.path().join("root");
    gather(sh, &root.join("usr"))?;
    sh.remove_path(&out)?;
    sh.create_dir(&out)?;
    for format in [rpm, deb, tarball] {
        // Each format adjusts a copy of its own.
        let copy = sh.create_temp_dir()?;
        cmd!(sh, "cp -a {root}").arg(copy.path()).quiet().run()?;
        let _inside = sh.push_dir(copy.path());
        println!("{}", format(sh, &out)?.display());
    }
    Ok(())
}

/// Installs the last commit in target/from-git, as a user would with cargo.
pub fn install_from_git(sh: &Shell) -> Result<()> {
    debian::install(sh, &[debian::BUILD])?;
    let (url, root) = (format!("file://{}", paths::workspace().display()), paths::target().join("from-git"));
    let commit = cmd!(sh, "git rev-parse HEAD").read()?;
    let install = cmd!(sh, "cargo install --locked --git {url} --rev {commit} rdmatrace rdmatrace-gen");
    Ok(install.arg("--root").arg(&root).arg("--target-dir").arg(root.join("build")).run()?)
}

/// Builds everything, and lays it out under `prefix`.
fn gather(sh: &Shell, prefix: &Path) -> Result<()> {
    embedded::rebuild_stale(sh)?;
    compile::groups(sh, &[GENERATOR])?;
    // Only the last link differs from a usual build, so no dependency is compiled again.
    cmd!(sh, "cargo rustc --release --locked -p rdmatrace --bin rdmatrace -- -Ctarget-feature=+crt-static")
        .run()?;
    let [tracer, generator] = ["rdmatrace", "rdmatrace-gen"].map(|name| paths::release().join(name));
    cmd!(sh, "install --strip -D -t {prefix}/bin {tracer} {generator}").run()?;

    let help = cmd!(sh, "{generator} --help").read()?;
    cmd!(sh, "cargo run --release --locked -p rdmatrace-manual -- {prefix}/share").stdin(help).run()?;
    cmd!(sh, "gzip -9 --no-name --recursive {prefix}/share/man").run()?;

    cmd!(sh, "install -D rdmatrace/deploy/rdmatrace.service -m 644 {prefix}/{UNIT}").run()?;
    let doc = sh.create_dir(prefix.join("share/doc/rdmatrace"))?;
    cmd!(sh, "cp -r CHANGELOG.md LICENSE-APACHE LICENSE-MIT docs/. rdmatrace/deploy {doc}").run()?;
    Ok(cmd!(sh, "chmod -R u=rwX,go=rX {prefix}/..").run()?)
}

// The tracer needs no library. Those of the generator are only recommended.

fn deb(sh: &Shell, out: &Path) -> Result<PathBuf> {
    cmd!(sh, "mv root/usr/share/zsh/site-functions root/usr/share/zsh/vendor-completions").quiet().run()?;
    let control = format!(
        "Package: rdmatrace\nVersion: {VERSION}\nArchitecture: amd64\nSection: net\nPriority: optional\n\
         Maintainer: The rdmatrace authors\nRecommends: ibverbs-providers, librdmacm1\n\
         Description: {SUMMARY}\n {DESCRIPTION}\n"
    );
    sh.write_file("root/DEBIAN/control", control)?;
    sh.write_file("root/DEBIAN/prerm", format!("#!/bin/sh\n[ \"$1\" != remove ] || {STOP}\n"))?;
    sh.write_file("root/DEBIAN/postinst", format!("#!/bin/sh\n[ -z \"$2\" ] || {RESTART}\n"))?;
    cmd!(sh, "chmod 755 root/DEBIAN root/DEBIAN/prerm root/DEBIAN/postinst").quiet().run()?;
    let package = out.join(format!("rdmatrace_{VERSION}_amd64.deb"));
    cmd!(sh, "dpkg-deb --root-owner-group -Zgzip --build root {package}").ignore_stdout().run()?;
    Ok(package)
}

fn rpm(sh: &Shell, out: &Path) -> Result<PathBuf> {
    let licences = sh.create_dir("root/usr/share/licenses/rdmatrace")?;
    let doc = "root/usr/share/doc/rdmatrace";
    cmd!(sh, "mv {doc}/LICENSE-APACHE {doc}/LICENSE-MIT {licences}").quiet().run()?;
    let specification = format!(
        "Name: rdmatrace\nVersion: {VERSION}\nRelease: 1\nSummary: {SUMMARY}\nLicense: {LICENCE}\n\
         AutoReqProv: no\nRecommends: libibverbs, librdmacm\n%description\n{DESCRIPTION}\n\
         %install\ncp -a %{{_topdir}}/root/usr %{{buildroot}}\n\
         %post\n[ \"$1\" = 1 ] || {RESTART}\n%preun\n[ \"$1\" != 0 ] || {STOP}\n%files\n{RPM_FILES}"
    );
    sh.write_file("rdmatrace.spec", specification)?;
    let name = format!("rdmatrace-{VERSION}-1.x86_64.rpm");
    let macros = [
        format!("_topdir {}", sh.current_dir().display()),
        format!("_rpmdir {}", out.display()),
        format!("_rpmfilename {name}"),
        "_build_id_links none".to_owned(),
        "__os_install_post %{nil}".to_owned(),
    ];
    let macros = macros.iter().flat_map(|definition| ["--define", definition]);
    cmd!(sh, "rpmbuild --quiet -bb {macros...} rdmatrace.spec").run()?;
    Ok(out.join(name))
}

/// To be unpacked in /usr/local.
fn tarball(sh: &Shell, out: &Path) -> Result<PathBuf> {
    cmd!(sh, "sed -i s,/usr/bin/,/usr/local/bin/, root/usr/{UNIT}").quiet().run()?;
    let name = format!("rdmatrace-{VERSION}-x86_64-linux");
    let package = out.join(format!("{name}.tar.gz"));
    cmd!(sh, "mv root/usr {name}").quiet().run()?;
    cmd!(sh, "tar --owner=root --group=root --sort=name -czf {package} {name}").run()?;
    Ok(package)
}
