//! Explains a control call that failed.

use std::collections::BTreeMap;

use super::context::RuleContext;
use super::describe::{MEMLOCK_REMEDY, bytes, hex};
use super::store::FindingBuilder;
use crate::model::*;

pub const MODIFY_QP: &str = "ibv_modify_qp";
/// What a queue, whose size we do not know, may pin.
const QUEUE_BYTES: u64 = 1 << 20;
/// A process this close to vm.max_map_count has run into it.
const MAP_SLACK: u64 = 16;
const ACCESS_ON_DEMAND: u64 = 64;
/// The type of a vendor's own QP. UCX creates one to learn whether the card has DC.
const QPT_DRIVER: u64 = 0xff;

type Arguments = BTreeMap<String, u64>;

pub fn state(arguments: &Arguments, name: &str) -> Option<QpState> {
    arguments.get(name).map(|state| QpState::from(*state as u32))
}

/// Whether a call only tried whether a feature exists.
pub fn only_asks(errno: Option<Errno>, arguments: &Arguments) -> bool {
    let given = |name| arguments.get(name).copied().unwrap_or(0);
    let is_optional = given("access") & ACCESS_ON_DEMAND != 0 || given("qp_type") == QPT_DRIVER;
    match errno.map(|errno| errno.0) {
        Some(libc::EOPNOTSUPP | libc::ENOSYS | libc::EPROTONOSUPPORT) => true,
        // NCCL and UCX register the descriptor -1.
        _ if given("dmabuf") != 0 && (given("length") == 0 || errno == Some(Errno(libc::EBADF))) => true,
        Some(libc::ENOMEM) => false,
        _ => is_optional,
    }
}

/// A failed call, with all that bears on it.
struct Call<'a> {
    name: &'a str,
    errno: Option<Errno>,
    arguments: &'a Arguments,
    surroundings: Option<&'a ProcessEnv>,
    ia: Option<&'a Ia>,
}

impl<'a> Call<'a> {
    fn of(context: &RuleContext<'a>, event: &'a Event) -> Option<Self> {
        let EventKind::CallFailed { call: name, errno, arguments } = &event.what else { return None };
        let id = event.subject.object?;
        let surroundings = context.world.process_of(id).and_then(|process| process.surroundings.as_ref());
        Some(Self { name, errno: *errno, arguments, surroundings, ia: context.world.ia_of(id) })
    }

    fn given(&self, name: &str) -> Option<u64> {
        self.arguments.get(name).copied()
    }

    fn creates(&self) -> bool {
        ["create", "reg_", "alloc_", "open"].iter().any(|verb| self.name.starts_with(&format!("ibv_{verb}")))
    }

    fn lacks_memory(&self) -> bool {
        self.errno.is_none_or(|errno| matches!(errno.0, libc::ENOMEM | libc::EPERM | libc::EAGAIN))
            && self.creates()
    }

    /// What the process had pinned or, if it was gone before we could look, the most that we know it had.
    fn pinned_bytes(&self) -> Option<u64> {
        self.given("pinned_bytes").or_else(|| self.ia?.counters.get(IaCounter::MrLiveBytes))
    }

    /// The memlock limit, if this call ran into it.
    fn memlock_bytes(&self) -> Option<u64> {
        let limit = self.surroundings?.memlock_limit_bytes.filter(|_| self.lacks_memory())?;
        // A region is pinned in whole pages, and may start and end within one.
        let asked = self.given("length").map_or(QUEUE_BYTES, |length| length.saturating_add(8192));
        (asked.saturating_add(self.pinned_bytes().unwrap_or(0)) > limit).then_some(limit)
    }

    /// The cause, whether it is proven, and the advice.
    fn diagnosis(&self, context: &RuleContext) -> (String, bool, &'static str) {
        let errno = self.errno.map_or(0, |errno| errno.0);
        let port = self.ia.and_then(|ia| context.port(ia.id, self.given("port").map(|port| port as u8)));
        let maps = self.given("map_count").zip(self.surroundings.and_then(|it| it.max_map_count));
        let mtus = self.given("path_mtu_bytes").zip(port.and_then(|port| port.mtu_bytes));
        let live = self.ia.and_then(|ia| match self.given("length") {
            Some(_) => ia.counters.get(IaCounter::MrLive).zip(ia.max_mrs),
            None => self.given("qp_type").and(ia.counters.get(IaCounter::QpLive).zip(ia.max_qps)),
        });
        let given = |name| self.given(name).unwrap_or(0);
        if let Some((count, most)) = maps.filter(|(count, most)| count.saturating_add(MAP_SLACK) >= *most) {
            let advice = "Raise it with `sysctl vm.max_map_count`, or register fewer and larger regions.";
            return (
                format!("the process has {count} mappings, and vm.max_map_count is {most}"),
                true,
                advice,
            );
        }
        if let Some((live, most)) = live.filter(|(live, most)| live >= most && self.lacks_memory()) {
            let advice = "Destroy those that are no longer used, or share them.";
            return (format!("the process has {live} of them, and the device allows {most}"), true, advice);
        }
        let (cause, advice) = match (errno, self.given("gid_index")) {
            (libc::ENODATA, Some(index)) => {
                let advice = "Choose an index that `ibv_devinfo -v` lists in the process's own network namespace \
                              (NCCL_IB_GID_INDEX, UCX_IB_GID_INDEX). Indexes differ between hosts and containers.";
                return (format!("GID index {index} of that port is empty"), true, advice);
            }
            (libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH, Some(index)) => (
                format!("the peer's address cannot be reached from GID index {index}"),
                "Ping the peer from that GID's address. Both ends need GIDs of one family, with a route between them.",
            ),
            (libc::EBUSY, _) => (
                "other objects still use it".to_owned(),
                "Destroy QPs first, then SRQs, CQs, address handles and regions, and the PD last.",
            ),
            _ if self.given("is_global") == Some(0)
                && port.is_some_and(|it| it.link_layer.as_deref() == Some("Ethernet")) =>
            {
                (
                    "the address has no GRH, which RoCE needs".to_owned(),
                    "Set ah_attr.is_global, with a GID index and the peer's GID.",
                )
            }
            _ if mtus.is_some_and(|(path, port)| path > port.into()) => (
                format!("the path MTU of {} is above the port's", given("path_mtu_bytes")),
                "Use the smaller of the two ports' active_mtu, or raise the interface's MTU.",
            ),
            _ if self.name == MODIFY_QP => {
                let [from, to] = ["from_state", "to_state"].map(|name| state(self.arguments, name));
                (
                    format!(
                        "an attribute is missing or out of range for {} to {}",
                        from.unwrap_or_default(),
                        to.or(from).unwrap_or_default()
                    ),
                    "Check attr_mask against ibv_modify_qp(3), and the GID index, port and read depths against `ibv_devinfo -v`.",
                )
            }
            (libc::EFAULT, _) if self.given("length").is_some() => (
                format!(
                    "the {} at {} are not all mapped with these rights, or are a device's memory",
                    bytes(given("length")),
                    hex(given("address"))
                ),
                "Check the address and length. GPU memory needs nvidia-peermem loaded, or ibv_reg_dmabuf_mr.",
            ),
            (libc::EINVAL, _) if given("access") & 0b1010 != 0 && given("access") & 1 == 0 => (
                "remote write or atomic access was asked without local write".to_owned(),
                "Add IBV_ACCESS_LOCAL_WRITE.",
            ),
            (libc::EINVAL | libc::ENOMEM, _) if self.given("qp_type").is_some() => (
                format!(
                    "one of max_send_wr {}, max_recv_wr {}, the SGEs or the inline size is beyond the device",
                    given("max_send_wr"),
                    given("max_recv_wr")
                ),
                "Hold them against max_qp_wr and max_sge in `ibv_devinfo -v`. More SGEs or inline data lower the depth that fits.",
            ),
            (libc::EINVAL, _) if self.given("cqe").is_some() => (
                format!("{} entries are beyond the device", given("cqe")),
                "Hold that against max_cqe in `ibv_devinfo -v`.",
            ),
            _ if self.lacks_memory() => (
                "the device, the host or a cgroup has no room for it".to_owned(),
                "Compare `rdma resource show` with `ibv_devinfo -v`, and check `ulimit -l` and the cgroup's rdma.max.",
            ),
            _ => {
                return (
                    "we cannot tell why".to_owned(),
                    false,
                    "Check its arguments, and the kernel's log (dmesg).",
                );
            }
        };
        (format!("likely {cause}"), false, advice)
    }
}

/// Whether `event` is a call that ran into the memlock limit.
pub fn is_memlock(context: &RuleContext, event: &Event) -> bool {
    Call::of(context, event).and_then(|call| call.memlock_bytes()).is_some()
}

/// The note for the failed call of `event`.
pub fn note(context: &RuleContext, event: &Event) -> FindingBuilder {
    let Some(call) = Call::of(context, event) else { return FindingBuilder::new(event.what.to_string(), "") };
    let opening =
        format!("{} failed{}", call.name, call.errno.map(|it| format!(" with {it}")).unwrap_or_default());
    let note = match call.memlock_bytes() {
        Some(limit) => {
            let asked = call
                .given("length")
                .map_or("likely it needs more".to_owned(), |it| format!("it asked for {}", bytes(it)));
            let pinned =
                call.pinned_bytes().map(|it| format!(" with {} pinned", bytes(it))).unwrap_or_default();
            FindingBuilder::new(
                format!("{opening}: {asked}{pinned}, and the process may lock {}.", bytes(limit)),
                MEMLOCK_REMEDY,
            )
            .proven(call.given("length").is_some())
            .with("limit_bytes", limit)
        }
        None => {
            let (cause, proven, advice) = call.diagnosis(context);
            let stops_work = call.creates() || call.name == MODIFY_QP;
            FindingBuilder::new(format!("{opening}: {cause}."), advice)
                .proven(proven)
                .severity(if stops_work { Severity::Error } else { Severity::Warning })
        }
    };
    let note = note.with("call", call.name).with("errno", call.errno);
    call.arguments.iter().fold(note, |note, (name, value)| match name.as_str() {
        "address" | "access" | "attr_mask" => note.with(name, hex(*value)),
        "from_state" | "to_state" => note.with(name, state(call.arguments, name)),
        _ => note.with(name, value),
    })
}
