//! `rdmatrace doctor`: what works on this host or for one process, and how to mend the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};

use crate::analysis::findings::{MEMLOCK_REMEDY, bypass_remedy, obstacle};
use crate::human;
use crate::model::{Port, ProcessEnv};
use crate::output::checkup::{Checkup, Verdict::*};
use crate::source::draft::Draft;
use crate::source::netlink::{Dump, Dumper, Owner};
use crate::source::ports::{self, gids};
use crate::source::targets::{Scope, Targets};
use crate::source::tracer::inspect::{self, Inspection};
use crate::source::{kernel, process_env};

/// A memlock limit below this is too small for most RDMA programs.
const AMPLE_MEMLOCK_BYTES: u64 = 1 << 30;
/// The most GIDs of a port, and QPs of a device, that are named.
const NAMED: usize = 8;

/// What `doctor` takes.
#[derive(Debug, clap::Args)]
pub struct DoctorArgs {
    /// Also look at this running process, without stopping or probing it
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(i32::MAX)))]
    pid: Option<u32>,
    /// Read ports from this folder in place of /sys
    #[arg(long, value_name = "DIR", default_value = "/sys")]
    sysfs_root: PathBuf,
}

/// Prints each check, and exits with 1 if one failed.
pub fn run(args: &DoctorArgs) -> Result<ExitCode> {
    let mut draft = Draft::default();
    let target = args.pid.map(|pid| Targets::new(Scope::Named).add(&mut draft, pid, true)).transpose()?;
    let (mut checkup, dump) = (Checkup::default(), Dumper::default().dump());
    let system = nix::sys::utsname::uname()?;
    checkup.section(format!("Host {}, Linux {}", system.nodename().display(), system.release().display()));
    tracing(&mut checkup, &dump);
    devices(&mut checkup, args)?;
    match target.and_then(|id| draft.world.processes.get(&id)).zip(args.pid) {
        Some((process, pid)) => {
            checkup.section(format!("Process {pid} ({})", process.comm));
            self::process(&mut checkup, pid, process.surroundings.as_ref(), &dump);
        }
        None => {
            let own =
                process_env::read(&procfs::process::Process::myself()?).context("cannot read /proc/self")?;
            // The tracer itself needs no verbs library.
            reach(&mut checkup, "this shell", &ProcessEnv { verbs_library: Some(String::new()), ..own });
        }
    }
    let status = if checkup.has_failed() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
    super::after_output(checkup.write(&mut io::stdout().lock()), status)
}

fn tracing(checkup: &mut Checkup, dump: &Dump) {
    match inspect::check_probes() {
        Ok(()) => checkup.add(Good, "probes", "the kernel and our privileges allow verbs calls to be traced"),
        Err(error) => checkup.add(Failed, "probes", format!("{error:#}")),
    };
    match kernel::Kernel::open(false).1.shortfall {
        None => checkup.add(Good, "kernel", "connections and asynchronous errors can be counted"),
        Some(detail) => checkup
            .add(Limited, "kernel", detail)
            .mend("They need root, a kernel with BTF (CONFIG_DEBUG_INFO_BTF) and kprobes, and `modprobe -a ib_uverbs rdma_ucm`."),
    };
    match &dump.failure {
        None => checkup.add(Good, "netlink", "QP states, packets and the kernel's own users can be read"),
        Some(failure) => checkup
            .add(Limited, "netlink", format!("QP states and packets are unknown: {failure}"))
            .mend("Load the card's driver, and run in the network namespace that has the device."),
    };
}

fn devices(checkup: &mut Checkup, args: &DoctorArgs) -> Result<()> {
    let ports = ports::snapshot(&args.sysfs_root)?;
    if ports.is_empty() {
        checkup.add(Failed, "devices", "there is no RDMA device").mend(
            "Load the card's driver. Without a card, `sudo rdma link add rxe0 type rxe netdev eth0` makes a software one.",
        );
    }
    for port in &ports {
        let state = port.state.as_deref().unwrap_or("unreadable");
        let facts = [
            Some(state.to_owned()),
            port.link_layer.clone(),
            port.rate_bits_per_s.map(|bits| human::bandwidth(bits as f64 / 8.0)),
            port.mtu_bytes.map(|bytes| format!("MTU {bytes}")),
            port.lid.map(|lid| format!("LID {lid}")),
            port.firmware.as_ref().map(|version| format!("firmware {version}")),
        ];
        let facts = format!(
            "{}/{}: {}",
            port.device,
            port.port,
            facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
        );
        match state {
            "INIT" | "ARMED" => {
                checkup.add(Limited, "port", facts).mend("No subnet manager has set it up: check `sminfo`.")
            }
            _ if port.is_active() => checkup.add(Good, "port", facts),
            _ => checkup
                .add(Limited, "port", facts)
                .mend("If it is meant to be used, check its cable and, on RoCE, `ip link`."),
        };
        if port.is_active() && port.link_layer.as_deref() == Some("Ethernet") {
            addresses(checkup, args, port);
        }
    }
    Ok(())
}

fn addresses(checkup: &mut Checkup, args: &DoctorArgs, port: &Port) {
    // A process's own /sys alone shows the GIDs of its network namespace.
    let roots = args
        .pid
        .map(|pid| PathBuf::from(format!("/proc/{pid}/root/sys")))
        .into_iter()
        .chain([args.sysfs_root.clone()]);
    let table =
        roots.map(|root| gids::table(&root, port)).find(|table| !table.is_empty()).unwrap_or_default();
    let entries = table.iter().map(|(index, (gid, kind))| {
        format!(
            "{index} is {}{}",
            gid.to_canonical(),
            kind.as_ref().map(|kind| format!(" ({kind})")).unwrap_or_default()
        )
    });
    let text = format!("{}/{}: {}", port.device, port.port, some_of(entries));
    match table.values().any(|(gid, _)| !gid.is_unicast_link_local()) {
        true => checkup.add(Good, "gids", text),
        false => checkup
            .add(Limited, "gids", text)
            .mend("None crosses a router: give the port's interface an IP address."),
    };
}

fn some_of(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().checked_sub(NAMED).filter(|more| *more > 0).map(|more| format!("and {more} more"));
    let named: Vec<String> = items.take(NAMED).chain(more).collect();
    if named.is_empty() { "none".to_owned() } else { named.join(", ") }
}

/// Checks what a process with these surroundings can open and pin.
fn reach(checkup: &mut Checkup, who: &str, surroundings: &ProcessEnv) {
    match obstacle(surroundings) {
        None => checkup.add(Good, "access", format!("{who} sees a device node and an active port")),
        Some((cause, remedy)) => {
            checkup.add(Failed, "access", format!("{who} cannot use RDMA: {cause}")).mend(remedy)
        }
    };
    match surroundings.memlock_limit_bytes {
        None => checkup.add(Good, "memlock", format!("{who} may pin any amount of memory")),
        Some(bytes) if bytes >= AMPLE_MEMLOCK_BYTES => {
            checkup.add(Good, "memlock", format!("{who} may pin {}", human::bytes(bytes)))
        }
        Some(bytes) => checkup
            .add(Limited, "memlock", format!("{who} may pin only {}", human::bytes(bytes)))
            .mend(MEMLOCK_REMEDY),
    };
}

fn process(checkup: &mut Checkup, pid: u32, surroundings: Option<&ProcessEnv>, dump: &Dump) {
    if let Some(surroundings) = surroundings {
        reach(checkup, "it", surroundings);
        surroundings.verbs_library.iter().for_each(|library| _ = checkup.add(Good, "library", library));
        if !surroundings.bypass_libraries.is_empty() {
            let text =
                format!("{} can move data without a verbs call", surroundings.bypass_libraries.join(", "));
            checkup.add(Limited, "bypass", text).mend(&bypass_remedy(Some(surroundings)));
        }
    }
    match inspect::inspect(pid) {
        Ok(inspection) => queues(checkup, pid, &inspection, surroundings, dump),
        Err(error) => _ = checkup.add(Failed, "attach", format!("{error:#}")),
    }
}

/// Holds the QPs in a process's memory against those that the kernel lists for it.
fn queues(
    checkup: &mut Checkup,
    pid: u32,
    inspection: &Inspection,
    surroundings: Option<&ProcessEnv>,
    dump: &Dump,
) {
    let none = BTreeSet::new();
    let mut devices: BTreeMap<&str, &BTreeSet<u32>> =
        inspection.qps.iter().map(|(name, qps)| (&**name, qps)).collect();
    for device in dump.devices.iter().filter(|device| device.users.contains_key(&Owner::Process(pid))) {
        devices.entry(&device.name).or_insert(&none);
    }
    if inspection.lacks_a_context {
        checkup
            .add(Limited, "contexts", "it has a device open whose context we did not find in its memory")
            .mend("Launch the program under rdmatrace, with `--`, to see it opened.");
    } else if devices.is_empty() {
        checkup
            .add(Limited, "devices", "it has no RDMA device open")
            .mend("If it is a launcher, give the pid of a child.");
    }
    for (name, found) in devices {
        let Some(device) = dump.devices.iter().find(|device| device.name == name) else {
            let numbers = some_of(found.iter().map(u32::to_string));
            checkup.add(
                Good,
                "qps",
                format!("{name}: we see {} QPs, which netlink cannot confirm: {numbers}", found.len()),
            );
            continue;
        };
        let is_its = |owner: &Option<Owner>, number| {
            owner.as_ref().map_or(found.contains(number), |it| *it == Owner::Process(pid))
        };
        let own = device.qps.iter().filter(|qp| is_its(&qp.owner, &qp.qp_num));
        let (seen, unseen): (Vec<_>, Vec<_>) = own.partition(|qp| found.contains(&qp.qp_num));
        let [seen_text, unseen_text] = [&seen, &unseen]
            .map(|qps| some_of(qps.iter().map(|qp| format!("{} ({} {})", qp.qp_num, qp.kind, qp.state))));
        checkup.add(
            Good,
            "qps",
            format!("{name}: we see {} of {} QPs: {seen_text}", seen.len(), seen.len() + unseen.len()),
        );
        if !unseen.is_empty() {
            let why = if inspection.is_partial { "Its memory is too large to search at once. " } else { "" };
            let remedy = format!(
                "{why}Each appears at its next verbs call, if it makes one. {}",
                bypass_remedy(surroundings)
            );
            checkup
                .add(Limited, "qps", format!("{name}: not found in its memory: {unseen_text}"))
                .mend(&remedy);
        }
    }
}
