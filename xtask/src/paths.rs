//! Where things are.

use std::env;
use std::path::{Path, PathBuf};

/// The root of the checkout. `cargo run` names it anew each time, so a copied target folder still works.
pub fn workspace() -> PathBuf {
    let xtask = env::var_os("CARGO_MANIFEST_DIR").unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
    Path::new(&xtask).parent().expect("xtask is inside the workspace").to_owned()
}

/// Cargo's output folder.
pub fn target() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// The built programs.
pub fn release() -> PathBuf {
    target().join("release")
}

/// The tools and kernels that set-up installs, shared by every checkout.
pub fn cache() -> PathBuf {
    env::var_os("XDG_CACHE_HOME").map_or_else(|| home().join(".cache"), PathBuf::from).join("rdmatrace")
}

/// Where cargo keeps the sources of dependencies.
pub fn cargo_home() -> PathBuf {
    env::var_os("CARGO_HOME").map_or_else(|| home().join(".cargo"), PathBuf::from)
}

fn home() -> PathBuf {
    env::home_dir().expect("HOME is set")
}
