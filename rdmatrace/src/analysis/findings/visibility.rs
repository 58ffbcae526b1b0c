//! Why there is nothing to see: a target that opened no device, or traffic that makes no verbs call.

use super::context::RuleContext;
use super::store::{FindingBuilder, FindingStore, Kind};
use crate::model::*;

/// How long a target has to open a device before we say that it has not.
pub const OPENING_NS: u64 = 2 * SECOND_NS;
/// A QP that has received this many packets, with no post and no completion, is the target of one-sided requests.
pub const PASSIVE_PACKETS: u64 = 100;

/// What keeps a process with these surroundings from RDMA, and the remedy.
pub fn obstacle(surroundings: &ProcessEnv) -> Option<(&'static str, &'static str)> {
    Some(if !surroundings.device_nodes {
        (
            "it sees no /dev/infiniband/uverbs node",
            "Load the card's driver and ib_uverbs. A container needs `--device /dev/infiniband`, or in Kubernetes an RDMA resource.",
        )
    } else if !surroundings.active_port {
        (
            "it sees no active port",
            "Check the link with `rdma link`, the subnet manager on InfiniBand, and the device's network namespace.",
        )
    } else if surroundings.verbs_library.is_none() {
        (
            "it has not loaded libibverbs",
            "Install libibverbs and its providers (ibverbs-providers, or rdma-core) where it runs. NCCL and UCX fall back to TCP without them.",
        )
    } else {
        return None;
    })
}

/// Who bypasses the verbs calls among the libraries of a process, and the setting that stops it.
pub fn bypass_remedy(surroundings: Option<&ProcessEnv>) -> String {
    const SETTINGS: [(&str, &str); 4] = [
        ("libuct_ib", "UCX's mlx5 transports do so: UCX_TLS=rc_v,ud_v makes them visible, at some cost."),
        ("libfabric", "libfabric does so on EFA: FI_EFA_USE_DATA_PATH_DIRECT=0 makes it visible."),
        ("libnccl", "NCCL does so for GPU-initiated networking, unless that uses its proxy."),
        ("nvshmem", "NVSHMEM does so with IBGDA and ibdevx: its ibrc transport is visible."),
    ];
    let has = |part: &str| {
        surroundings.is_some_and(|it| it.bypass_libraries.iter().any(|name| name.contains(part)))
    };
    let settings = SETTINGS.iter().filter(|(part, _)| has(part)).map(|(_, setting)| *setting);
    settings.chain(["Port counters still include this traffic."]).collect::<Vec<_>>().join(" ")
}

/// Whether this is the last frame, or the first after a target has had the time to open a device.
fn is_due(context: &RuleContext) -> bool {
    context.is_last || (context.now_ns() >= OPENING_NS && context.previous.time_ns < OPENING_NS)
}

/// Whether the queues of the process that has the object `id` are still being looked for, and so are not missing yet.
fn is_searched(context: &RuleContext, id: Id) -> bool {
    has_gap(context, GapKind::Searching, id)
}

fn has_gap(context: &RuleContext, kind: GapKind, id: Id) -> bool {
    context.world.health.has(kind, context.world.process_of(id).and_then(|process| process.pid))
}

pub fn step(context: &RuleContext, store: &mut FindingStore) {
    no_device(context, store);
    if !context.engine.sees_calls() {
        return;
    }
    let unseen = |store: &mut FindingStore, ia: Id, summary: &str, qp_num: Option<u32>| {
        store.write(context.world, Kind::NotVisible.on(ia), context.now_ns(), || {
            let surroundings = context.world.process_of(ia).and_then(|process| process.surroundings.as_ref());
            FindingBuilder::new(summary, bypass_remedy(surroundings))
                .severity(Severity::Info)
                .with(
                    "libraries",
                    surroundings.map(|it| it.bypass_libraries.join(" ")).filter(|it| !it.is_empty()),
                )
                .with("first_qp_num", qp_num)
        });
    };
    for ia in context.world.ias.values().filter(|ia| ia.devx) {
        let key = Kind::NotVisible.on(ia.id);
        let is_read = |ep: &Ep| ep.ia == ia.id && ep.queues_read && !ep.visible;
        if context.changed.eps.iter().any(|ep| is_read(ep)) {
            store.withdraw(key);
        } else if is_due(context)
            && !is_searched(context, ia.process)
            && !context.world.eps.values().any(|ep| is_read(ep))
        {
            let summary = "The process makes DEVX objects, and we found no queue of theirs. Traffic through one is not counted.";
            unseen(store, ia.id, summary, None);
        }
    }
    let rx = |activity: &EpActivity| activity.packets.and_then(|packets| packets.rx);
    for activity in &context.changed.activity {
        let Some(packets) = activity.packets else { continue };
        let posts = (packets.tx > Some(0) || packets.rx >= Some(PASSIVE_PACKETS))
            .then(|| activity.counters.posts().best());
        let is_silent =
            |posts| posts == Some(0) && activity.counters.get(EpCounter::RecvCompletions) == Some(0);
        let is_new =
            || context.previous.activity.get(&activity.id).and_then(|it| rx(it)) < Some(PASSIVE_PACKETS);
        match posts {
            Some(None) if packets.tx > Some(0) => {
                let ep = context.world.eps.get(&activity.id).filter(|ep| {
                    !ep.visible
                        && !ep.queues_read
                        && !is_searched(context, ep.id)
                        && !has_gap(context, GapKind::OverBudget, ep.id)
                        && !store.has(Kind::NotVisible.on(ep.ia))
                });
                let summary = "QPs of this process send packets without a verbs call, so only their packets are counted.";
                ep.into_iter().for_each(|ep| unseen(store, ep.ia, summary, Some(ep.qp_num)));
            }
            Some(posts) if is_silent(posts) && packets.rx >= Some(PASSIVE_PACKETS) && is_new() => {
                _ = target(context, store, activity.id)
            }
            _ => {}
        }
    }
}

/// Says that the QP `id` serves one-sided requests, unless we see who makes them.
fn target(context: &RuleContext, store: &mut FindingStore, id: Id) -> Option<()> {
    let ep = context.world.eps.get(&id)?;
    let key = Kind::NotVisible.on(ep.ia).about("target");
    (!store.has(key) && context.peer(ep, context.now_ns()).is_none()).then_some(())?;
    store.write(context.world, key, context.now_ns(), || {
        let summary = "Peers read or write this process's memory, which takes no verbs call here, so only the packets are counted.";
        FindingBuilder::new(summary, "Trace the peer to see the requests.").severity(Severity::Info).with("first_qp_num", ep.qp_num).with_peer(ep)
    });
    Some(())
}

fn no_device(context: &RuleContext, store: &mut FindingStore) {
    let (world, now_ns) = (context.world, context.now_ns());
    let has_news = !context.changed.processes.is_empty() || world.ias.len() != context.previous.ias.len();
    let is_due = is_due(context) || (now_ns >= OPENING_NS && context.changed.health.is_some());
    if !is_due && !has_news {
        return;
    }
    // A launched command may leave the work to its children.
    let is_child = |id: &Id| world.processes.get(id).is_some_and(|process| !process.named);
    for process in world.processes.values().filter(|process| process.named) {
        let key = Kind::NoRdma.on(process.id);
        if world.ias.values().any(|ia| ia.process == process.id || is_child(&ia.process))
            || is_searched(context, process.id)
            || world.health.has(GapKind::QueuesUnread, process.pid)
        {
            store.withdraw(key);
        } else if context.is_last || (!process.launched && now_ns >= OPENING_NS && (is_due || store.has(key)))
        {
            store.write(world, key, now_ns, || no_rdma(context, process));
        }
    }
}

fn no_rdma(context: &RuleContext, process: &Process) -> FindingBuilder {
    if let Some(child) = process.rdma_child {
        let summary = format!("The target has no RDMA device open, but its descendant {child} has.");
        return FindingBuilder::new(summary, format!("Trace that one: --pid {child}."))
            .severity(Severity::Info);
    }
    let surroundings = process.surroundings.as_ref();
    let (cause, advice) = surroundings.and_then(obstacle).unwrap_or((
        "we cannot tell why",
        "Check that this is the process that communicates, and not its launcher; that its settings allow RDMA \
         (NCCL_IB_DISABLE, NCCL_IB_HCA, UCX_TLS); and that `ibv_devices` finds a provider where it runs.",
    ));
    let is_proven =
        context.engine.sees_calls() && surroundings.is_some_and(|it| !it.device_nodes || !it.active_port);
    FindingBuilder::new(format!("We saw the target open no RDMA device: {cause}."), advice)
        .severity(Severity::Info)
        .proven(is_proven)
        .with("device_nodes", surroundings.map(|it| it.device_nodes))
        .with("active_port", surroundings.map(|it| it.active_port))
        .with("verbs_library", surroundings.and_then(|it| it.verbs_library.as_ref()))
}
