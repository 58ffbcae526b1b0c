//! What tracing would find, learnt without placing a probe or stopping anything.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::source::process::memory::Memory;
use crate::source::process::memory::device_name;
use crate::source::process::scan::Scan;
use crate::source::uprobes::programs::Programs;
use crate::source::uprobes::{self, check_kernel, check_target};

/// How long a process's memory is searched.
const SCAN_TIME: Duration = Duration::from_secs(5);

/// What a process has open.
#[derive(Debug, Default)]
pub struct Inspection {
    /// The numbers of the QPs in its memory, by device. Some may be the remains of destroyed ones.
    pub qps: BTreeMap<String, BTreeSet<u32>>,
    /// Whether it has a device open whose context was not found.
    pub lacks_a_context: bool,
    /// Whether some of its memory was left unread.
    pub is_partial: bool,
}

/// Fails, with the remedy, unless the probes can be loaded here.
pub fn check_probes() -> Result<()> {
    check_kernel()?;
    Programs::load(true, false).and_then(|mut programs| programs.load_uprobes()).map_err(uprobes::explain)
}

/// Reads the memory of process `pid`. Fails if it could not be traced.
pub fn inspect(pid: u32) -> Result<Inspection> {
    check_target(pid)?;
    let mut memory = Memory::open(pid).context("cannot read its memory").map_err(uprobes::explain)?;
    memory.refresh().context("cannot read its mappings")?;
    let Some(mut scan) = Scan::begin(&memory) else { return Ok(Inspection::default()) };
    let found = scan.advance(&memory, Instant::now() + SCAN_TIME, |_, _| ());
    let mut qps: BTreeMap<String, BTreeSet<u32>> = BTreeMap::new();
    for context in found.contexts {
        let Some(name) = memory.device_name(context) else { continue };
        let own = found.qps.iter().filter(|(_, qp)| qp.context == context);
        qps.entry(device_name(&name)).or_default().extend(own.map(|(_, qp)| qp.qp_num));
    }
    Ok(Inspection { qps, lacks_a_context: scan.lacks_a_context(), is_partial: !scan.is_finished() })
}
