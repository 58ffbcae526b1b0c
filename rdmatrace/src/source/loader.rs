//! A loader of eBPF objects that leaves the kernel's BTF alone.

use std::thread;

use aya::EbpfLoader;
use nix::sched::{CloneFlags, unshare};

/// A loader for objects without CO-RE relocations. Their aya-log lines are on only under `--verbose`.
///
/// aya's constructor always parses the whole of /sys/kernel/btf/vmlinux, which takes more time and memory
/// than all the rest of attaching. So it runs on a thread of its own, whose root folder has no such file.
pub fn loader<'a>() -> EbpfLoader<'a> {
    let construct = || {
        // Without the privilege for this, it is only slower.
        let _ = unshare(CloneFlags::CLONE_FS).and_then(|()| nix::unistd::chroot("/proc/self/fdinfo"));
        EbpfLoader::new()
    };
    let mut loader =
        thread::scope(|scope| scope.spawn(construct).join()).expect("the constructor does not panic");
    loader.btf(None);
    if log::max_level() == log::LevelFilter::Off {
        loader.override_global(aya_log::LEVEL, &0u8, false);
    }
    loader
}
