//! Faults of the control path. Each returns what the verbs library said, or fails if it said something else.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::run::FaultRun;
use crate::ledger::Role;
use crate::peer::Connection;
use crate::protocol::Order;
use crate::verbs::{Qp, QpShape, Region, Retries, Rights};
use crate::workload::Transport;

const MEMLOCK_LIMIT_BYTES: u64 = 64 << 20;
const CAP_IPC_LOCK: u32 = 14;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
const LEAK_INTERVAL: Duration = Duration::from_millis(10);
/// A leak lasts at least this long and this many objects. After that it ends with the traffic, or at the most.
const LEAK_TIME: Duration = Duration::from_secs(5);
const LEAST_LEAKED: u32 = 500;
const MOST_LEAKED: u32 = 10_000;
const LEAKED_REGION_BYTES: usize = 4096;

/// The call and the errno of what had to fail.
pub fn refusal<T>(outcome: Result<T>) -> Result<String> {
    let error = outcome.err().context("the call succeeded")?;
    let chain: Vec<String> = error.chain().map(ToString::to_string).collect();
    Ok(chain[chain.len().saturating_sub(2)..].join(": "))
}

/// Puts the process under a finite memlock limit, even as root. Threads inherit capabilities, so none may exist yet.
pub fn limit_locked_memory() -> Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    setrlimit(Resource::RLIMIT_MEMLOCK, soft.min(MEMLOCK_LIMIT_BYTES), hard)?;
    // A version and a pid; then the effective, permitted and inheritable sets, for each half of the capabilities.
    let (mut header, mut sets) = ([CAPABILITY_VERSION_3, 0], [0u32; 6]);
    // SAFETY: the arrays have the layout of the kernel's two structures.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()))
            .context("capget")?;
        sets[0] &= !(1 << CAP_IPC_LOCK);
        Errno::result(libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()))
            .context("capset")?;
    }
    Ok(())
}

pub fn memlock_limit(run: &mut FaultRun) -> Result<String> {
    run.trigger()?;
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    let bytes = 2 * limit;
    let said = refusal(Region::new(&run.faulty.host.device, bytes as usize, Rights::None))?;
    Ok(format!("{said}, for {bytes} bytes under a limit of {limit}"))
}

pub fn empty_gid(run: &mut FaultRun) -> Result<String> {
    let index = run.faulty.host.device.port.empty_gid_index.context("its GID table is full")?;
    run.faulty.create()?;
    run.trigger()?;
    let Connection { qp, far } = run.faulty.connection()?;
    Ok(format!(
        "{}, for index {index}",
        refusal(qp.connect_from(index, &far.address, far.qp, Retries::HEALTHY))?
    ))
}

pub fn deep_queue(run: &mut FaultRun) -> Result<String> {
    run.trigger()?;
    let send_depth = run.faulty.host.device.limits.max_qp_wr as u32 + 1;
    let shape = QpShape { send_depth, ..QpShape::least(Role::Requester, Transport::Rc) };
    Ok(format!("{}, for a depth of {send_depth}", refusal(Qp::new(&run.faulty.cq, shape, None))?))
}

pub fn leak_qps(run: &mut FaultRun) -> Result<String> {
    let (cq, limit) = (run.faulty.cq.clone(), run.faulty.host.device.limits.max_qp);
    leak(run, limit, || Qp::new(&cq, QpShape::least(Role::Requester, Transport::Rc), None))
}

pub fn leak_regions(run: &mut FaultRun) -> Result<String> {
    let device = run.faulty.host.device.clone();
    leak(run, device.limits.max_mr, || Region::new(&device, LEAKED_REGION_BYTES, Rights::None))
}

/// Stops well short of the device's `limit`, as others may need the device.
fn leak<T>(run: &mut FaultRun, limit: i32, make: impl Fn() -> Result<T>) -> Result<String> {
    run.trigger()?;
    let (start, most, mut made) = (Instant::now(), MOST_LEAKED.min(limit as u32 / 4), 0);
    while made < most && (made < LEAST_LEAKED || start.elapsed() < LEAK_TIME || !run.participant.is_last()) {
        match make() {
            Ok(object) => std::mem::forget(object),
            Err(error) => bail!("after {made}: {error:#}"),
        }
        made += 1;
        let waited = run.wait((LEAK_INTERVAL * made).saturating_sub(start.elapsed()));
        if run.participant.is_aborted() {
            break;
        }
        waited?;
    }
    Ok(format!("{made} calls succeeded in {:.1?}", start.elapsed()))
}

pub fn no_listener(run: &mut FaultRun) -> Result<String> {
    turned_away(run, false)
}

pub fn rejected(run: &mut FaultRun) -> Result<String> {
    turned_away(run, true)
}

fn turned_away(run: &mut FaultRun, listens: bool) -> Result<String> {
    run.trigger()?;
    let faulty = &mut run.faulty;
    let (qp, address) = faulty.peer.dial(&faulty.cq, listens)?;
    run.qps = (Some(qp.num()), None);
    if listens {
        faulty.peer.order(Order::Reject)?;
    }
    let said = refusal(faulty.peer.cm()?.established())?;
    ensure!(said.contains("REJECTED"), said);
    Ok(format!("{said}, from {address}"))
}
