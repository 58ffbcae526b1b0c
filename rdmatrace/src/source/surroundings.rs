//! What a process can reach and how much it may take, as /proc shows it.

use std::fs;
use std::path::Path;

use procfs::process::{LimitValue, MMapPath};

use crate::model::Surroundings;

/// Libraries that can move data without a verbs call, by the start of their file name.
const BYPASS_LIBRARIES: [&str; 5] = ["libuct_ib", "libfabric.", "libnccl", "libnvshmem", "nvshmem_transport"];
const CAP_IPC_LOCK: u32 = 14;

/// The surroundings of `process`, if it is alive and we may look.
pub fn read(process: &procfs::process::Process) -> Option<Surroundings> {
    let mut libraries: Vec<String> = (process.maps().ok()?.into_iter())
        .filter_map(|map| match map.pathname {
            MMapPath::Path(path) => Some(path.file_name()?.to_string_lossy().into_owned()),
            _ => None,
        })
        .collect();
    libraries.sort_unstable();
    libraries.dedup();
    // A process that is exiting has lost its mappings, and with them what this would tell.
    libraries.first()?;

    let root = Path::new("/proc").join(process.pid.to_string()).join("root");
    let entries = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_active =
        |port: &Path| fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE"));
    let may_pin_freely = process.status().ok()?.capeff >> CAP_IPC_LOCK & 1 == 1;
    Some(Surroundings {
        verbs_library: libraries.iter().find(|name| name.starts_with("libibverbs")).cloned(),
        device_nodes: entries(&root.join("dev/infiniband"))
            .any(|node| node.to_string_lossy().contains("/uverbs")),
        active_port: entries(&root.join("sys/class/infiniband"))
            .any(|device| entries(&device.join("ports")).any(|port| is_active(&port))),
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
