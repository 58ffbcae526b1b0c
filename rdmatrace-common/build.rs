//! Gives the crate a fingerprint of its own sources, by which the tracer tells a stale embedded object.

use std::path::Path;
use std::{fs, io};

/// FNV-1a over every file below `path`. The standard library's hashes may differ between compilers.
fn hash(path: &Path, so_far: u64) -> io::Result<u64> {
    if path.is_dir() {
        let mut entries =
            fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        entries
            .retain(|entry| entry.is_dir() || entry.extension().is_some_and(|extension| extension == "rs"));
        entries.sort();
        return entries.iter().try_fold(so_far, |so_far, entry| hash(entry, so_far));
    }
    // A checkout may have changed the line endings.
    let bytes = fs::read(path)?.into_iter().filter(|byte| *byte != b'\r');
    Ok(bytes.fold(so_far, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)))
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-env=FINGERPRINT={:016x}", hash(Path::new("src"), 0xcbf2_9ce4_8422_2325)?);
    Ok(())
}
