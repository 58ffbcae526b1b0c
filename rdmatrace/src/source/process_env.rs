//! What a process can reach and how much it may take, as /proc shows it.

use std::fs;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use procfs::FromRead;
use procfs::process::{LimitValue, MMapPath, MemoryMaps, Status};

use super::sysfs::{self, DEVICES, entries};
use crate::model::{ProcessEnv, is_active_state};

/// Libraries that can move data without a verbs call, by the start of their file name.
const BYPASS_LIBRARIES: [&str; 5] = ["libuct_ib", "libfabric.", "libnccl", "libnvshmem", "nvshmem_transport"];
const CAP_IPC_LOCK: u32 = 14;
/// The inode of the host's user namespace.
const HOST_USER_NS: u64 = 0xefff_fffd;

/// What the file `name` of `process` says. A name in it may be any bytes.
pub fn file<T: FromRead>(process: &procfs::process::Process, name: &str) -> Option<T> {
    let mut bytes = Vec::new();
    process.open_relative(name).ok()?.read_to_end(&mut bytes).ok()?;
    T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

/// The surroundings of `process`, if it is alive and we may look.
pub fn read(process: &procfs::process::Process) -> Option<ProcessEnv> {
    let mut libraries: Vec<String> = (file::<MemoryMaps>(process, "maps")?.into_iter())
        .filter_map(|map| match map.pathname {
            MMapPath::Path(path) => Some(path.file_name()?.to_string_lossy().into_owned()),
            _ => None,
        })
        .collect();
    libraries.sort_unstable();
    libraries.dedup();
    // A process that is exiting has lost its mappings, and with them what this would tell.
    libraries.first()?;

    let folder = Path::new("/proc").join(process.pid.to_string());
    let is_active =
        |(_, port): &(_, PathBuf)| sysfs::state(port, "state").is_some_and(|it| is_active_state(&it));
    // The kernel honours the capability only in the host's user namespace, and not in a rootless container's.
    let is_hosts =
        fs::metadata(folder.join("ns/user")).map_or(true, |namespace| namespace.ino() == HOST_USER_NS);
    let may_pin_freely = is_hosts && file::<Status>(process, "status")?.capeff >> CAP_IPC_LOCK & 1 == 1;
    Some(ProcessEnv {
        verbs_library: libraries.iter().find(|name| name.starts_with("libibverbs")).cloned(),
        device_nodes: entries(&folder.join("root/dev/infiniband"))
            .iter()
            .any(|(name, _)| name.starts_with("uverbs")),
        active_port: (entries(&folder.join("root/sys").join(DEVICES)).iter())
            .any(|(_, device)| entries(&device.join("ports")).iter().any(is_active)),
        memlock_limit_bytes: match process.limits().ok()?.max_locked_memory.soft_limit {
            LimitValue::Value(bytes) if !may_pin_freely => Some(bytes),
            _ => None,
        },
        max_map_count: procfs::sys::vm::max_map_count().ok(),
        bypass_libraries: (libraries.into_iter())
            .filter(|name| BYPASS_LIBRARIES.iter().any(|start| name.starts_with(start)))
            .collect(),
    })
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::{Command, Stdio};

    #[test]
    fn the_root_of_a_rootless_container_is_held_to_its_memlock_limit() {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "sh", "-c", "ulimit -l 32; echo; read line"]);
        let mut child = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).expect("this host allows user namespaces");
        let found = super::read(&procfs::process::Process::new(child.id() as i32).unwrap());
        child.wait().unwrap();
        assert_eq!(found.unwrap().memlock_limit_bytes, Some(32 << 10));
    }
}
