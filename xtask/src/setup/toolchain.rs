//! What compiling for BPF takes beyond stable Rust.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use super::{cached, conda};
use crate::paths;

const BPF_LINKER_VERSION: &str = "0.13.0";
const LIBRARY_SOURCE: &str = "lib/rustlib/src/rust/library";

/// bpf-linker, linked against rustc's own LLVM so that it can read rustc's bitcode.
pub fn bpf_linker(sh: &Shell) -> Result<PathBuf> {
    let tools = paths::cache().join("tools");
    let llvm = cached(sh, "llvm", "lib/libLLVM.so", "links to rustc's LLVM", |dir| {
        // The links dangle once rustc is upgraded, and the linker built on them is then useless too.
        sh.remove_path(&tools)?;
        let is_llvm = |name: &std::ffi::OsStr| name.to_string_lossy().starts_with("libLLVM.so.");
        let library = (sh.read_dir(sysroot(sh)?.join("lib"))?.into_iter())
            .find(|path| path.file_name().is_some_and(is_llvm))
            .context("this rustc has no libLLVM of its own: use a toolchain from rustup")?;
        let links = sh.create_dir(dir.join("lib"))?;
        symlink(&library, links.join(library.file_name().unwrap_or_default()))?;
        Ok(symlink(&library, links.join("libLLVM.so"))?)
    })?;
    cached(sh, "tools", "bin/bpf-linker", "bpf-linker (a minute or two)", |dir| {
        let version = rustc_fact(sh, "LLVM version")?;
        let major = version.split('.').next().unwrap_or_default();
        Ok(cmd!(sh, "cargo install bpf-linker --version {BPF_LINKER_VERSION} --locked --root {dir}")
            .args(["--no-default-features", "--features", &format!("llvm-{major}")])
            .env("LLVM_PREFIX", llvm)
            // The work is done inside LLVM, so optimising the wrapper would only lengthen set-up.
            .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
            .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
            .run()?)
    })?;
    Ok(tools.join("bin/bpf-linker"))
}

/// The source of `core`: rustup's component, or else the same release from conda-forge.
pub fn rust_library_source(sh: &Shell) -> Result<PathBuf> {
    let component = sysroot(sh)?.join(LIBRARY_SOURCE);
    let release = rustc_fact(sh, "release")?;
    let has_conda_copy = sh.read_dir(paths::cache().join("rust-src/conda-meta")).is_ok_and(|records| {
        records.iter().any(|path| path.to_string_lossy().contains(&format!("rust-src-{release}-")))
    });
    if !component.exists() && !has_conda_copy {
        sh.remove_path(paths::cache().join("rust-src"))?;
        eprintln!("xtask: installing rustup's rust-src component");
        if cmd!(sh, "rustup component add rust-src").run().is_err() {
            eprintln!("xtask: rustup could not; trying conda-forge");
        }
    }
    if component.exists() {
        return Ok(component);
    }
    let prefix = cached(sh, "rust-src", LIBRARY_SOURCE, "the source of Rust's core library", |dir| {
        conda::create(sh, dir, &["--no-deps", &format!("rust-src={release}")])
    })?;
    Ok(prefix.join(LIBRARY_SOURCE))
}

/// The llvm-objcopy that comes with rustc.
pub fn objcopy(sh: &Shell) -> Result<PathBuf> {
    Ok(sysroot(sh)?.join("lib/rustlib").join(rustc_fact(sh, "host")?).join("bin/rust-objcopy"))
}

fn sysroot(sh: &Shell) -> Result<PathBuf> {
    Ok(cmd!(sh, "rustc --print sysroot").read()?.into())
}

fn rustc_fact(sh: &Shell, name: &str) -> Result<String> {
    let facts = cmd!(sh, "rustc -vV").read()?;
    let value = facts.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("`rustc -vV` does not give its {name}"))?.to_owned())
}
