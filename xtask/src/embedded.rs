//! The compiled objects that the tracer embeds.
//!
//! They are committed, so that `cargo install` needs nothing but stable cargo. Their bytes vary with the
//! compiler, so freshness is judged by a stamp beside each: a hash of the object, its sources, and the versions of
//! its dependencies. The stamp's second line names the compiler, for the record.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

use crate::paths;
use crate::setup::toolchain;

/// How one object is made.
pub struct Object {
    /// The crate that compiles into it.
    pub package: &'static str,
    /// The folders of that crate and of the workspace crates that it uses.
    sources: &'static [&'static str],
    target: &'static str,
    rustflags: &'static [&'static str],
    /// The file that cargo writes.
    artifact: &'static str,
    /// Its committed name, in rdmatrace/objects.
    pub file: &'static str,
}

/// Every embedded object.
pub const OBJECTS: &[Object] =
    &[PROBES, Object { artifact: "kernel", file: "kernel.bpf.o", ..PROBES }, WRAPPERS];

const PROBES: Object = Object {
    package: "rdmatrace-ebpf",
    sources: &["rdmatrace-ebpf", "rdmatrace-common"],
    target: BPF,
    // BTF is derived from the debug information.
    rustflags: &["--cfg=bpf_target_arch=\"x86_64\"", "-Ctarget-cpu=v3", "-Cdebuginfo=2", "-Clink-arg=--btf"],
    artifact: "rdmatrace-ebpf",
    file: "probes.bpf.o",
};

const WRAPPERS: Object = Object {
    package: "rdmatrace-inline",
    sources: &["rdmatrace/inline", "rdmatrace-common"],
    target: "x86_64-unknown-linux-gnu",
    // With no undefined symbol allowed, code that needs libc or can panic does not link.
    rustflags: &[
        "-Cpanic=abort",
        "-Clink-arg=-nostdlib",
        "-Clink-arg=-nostartfiles",
        "-Clink-arg=-Wl,--no-undefined,--entry=resolve,--strip-all",
    ],
    artifact: "librdmatrace_inline.so",
    file: "wrappers.so",
};

/// The one target that rustup ships no `core` and no linker for.
const BPF: &str = "bpfel-unknown-none";

/// Apart from the tracer's, because a change of RUSTC_BOOTSTRAP rebuilds every procedural macro and its users.
fn target_dir() -> PathBuf {
    paths::target().join("embedded")
}

impl Object {
    /// `cargo SUBCOMMAND` on the object's crate, for its own target and with its own flags.
    pub fn cargo<'a>(&self, sh: &'a Shell, subcommand: &str) -> Result<Cmd<'a>> {
        let (package, triple) = (self.package, self.target);
        let mut cargo = cmd!(sh, "cargo {subcommand} --release -p {package} --target {triple}");
        cargo = cargo.arg("--target-dir").arg(target_dir());
        let mut flags: Vec<String> = self.rustflags.iter().map(ToString::to_string).collect();
        let mut remapped = vec![(paths::workspace(), "rdmatrace"), (paths::cargo_home(), "cargo")];
        remapped.extend(
            sh.read_dir(paths::cargo_home().join("registry/src"))?.into_iter().map(|dir| (dir, "crates")),
        );
        if self.target == BPF {
            let library = toolchain::rust_library_source(sh)?;
            if subcommand == "build" {
                flags.push(format!("-Clinker={}", toolchain::bpf_linker(sh)?.display()));
            }
            cargo = cargo
                .arg("-Zbuild-std=core")
                .env("RUSTC_BOOTSTRAP", "1")
                .env("__CARGO_TESTS_ONLY_SRC_ROOT", &library);
            remapped.push((library, "library"));
        } else {
            cargo = cargo.args([
                "--config",
                "profile.release.lto=true",
                "--config",
                "profile.release.codegen-units=1",
            ]);
        }
        flags
            .extend(remapped.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())));
        Ok(cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
    }

    fn rebuild(&self, sh: &Shell) -> Result<()> {
        self.cargo(sh, "build")?.run()?;
        let artifact = target_dir().join(self.target).join("release").join(self.artifact);
        let (objcopy, stripped) = (toolchain::objcopy(sh)?, artifact.with_extension("stripped"));
        cmd!(sh, "{objcopy} --strip-debug {artifact} {stripped}").quiet().run()?;
        sh.write_file(self.path(), sh.read_binary_file(stripped)?)?;
        Ok(sh.write_file(self.stamp_path(), self.stamp(sh)? + &cmd!(sh, "rustc --version").read()? + "\n")?)
    }

    fn path(&self) -> PathBuf {
        PathBuf::from("rdmatrace/objects").join(self.file)
    }

    fn stamp_path(&self) -> PathBuf {
        self.path().with_added_extension("stamp")
    }

    fn stamp(&self, sh: &Shell) -> Result<String> {
        let inputs = self.sources.iter().flat_map(|dir| [format!("{dir}/Cargo.toml"), format!("{dir}/src")]);
        let found = cmd!(sh, "find {inputs...} -name '*.rs' -o -name Cargo.toml").read()?;
        let mut files: Vec<&str> = found.lines().collect();
        files.sort_unstable();
        let object = self.path();
        let hashes = cmd!(sh, "sha256sum {files...} {object}").read()?;
        let (package, target) = (self.package, self.target);
        let tree =
            cmd!(sh, "cargo tree -p {package} --target {target} --edges no-dev --prefix none").read()?;
        // What follows a crate's version is its path on this machine, or a remark.
        let versions: String = tree.lines().flat_map(|line| line.split(' ').take(2)).collect();
        let hash = cmd!(sh, "sha256sum").stdin(hashes + &self.rustflags.join(" ") + &versions).read()?;
        Ok(hash.replace("  -", "\n"))
    }

    /// Whether the committed object was built from the sources as they are.
    pub fn is_fresh(&self, sh: &Shell) -> Result<bool> {
        let exists = sh.path_exists(self.path()) && sh.path_exists(self.stamp_path());
        Ok(exists && sh.read_file(self.stamp_path())?.starts_with(&self.stamp(sh)?))
    }
}

/// Rebuilds every object.
pub fn rebuild_all(sh: &Shell) -> Result<()> {
    OBJECTS.iter().try_for_each(|object| object.rebuild(sh))
}

/// Rebuilds the objects whose sources have changed.
pub fn rebuild_stale(sh: &Shell) -> Result<()> {
    for object in OBJECTS {
        if !object.is_fresh(sh)? {
            object.rebuild(sh)?;
        }
    }
    Ok(())
}
