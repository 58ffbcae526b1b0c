//! Decodes the arguments of control calls.

use std::collections::BTreeMap;

use procfs::process::{MemoryMaps, Status};
use rdmatrace_common::calls::Call;
use rdmatrace_common::functions::{Function, Registration, Role};
use rdmatrace_common::verbs::{self, attr};
use zerocopy::{FromBytes, IntoBytes, TryFromBytes};

use crate::model::{Mr, QpLimits, QpSettings};
use crate::source::attributes::apply_attributes;
use crate::source::process::memory::{Memory, proc_file};

/// The start of `words`, as the C struct that the probe copied there.
pub fn view<T: FromBytes, const N: usize>(words: &[u64; N]) -> T {
    const { assert!(size_of::<T>() <= 8 * N) };
    T::read_from_prefix(words.as_bytes()).map_or_else(|_| T::new_zeroed(), |(value, _)| value)
}

/// The name by which users know the calls with `role`, whichever variant it was.
pub fn call_name(role: Role) -> &'static str {
    match role {
        Role::AllocMw => "ibv_alloc_mw",
        Role::FreeMw => "ibv_dealloc_mw",
        _ => rdmatrace_common::functions::EXPORTS
            .iter()
            .find(|(_, function)| function.role == role)
            .map_or("unknown", |(name, _)| name),
    }
}

/// What a call asked to register.
pub struct Registered {
    /// By which requests name its first byte.
    pub address: u64,
    pub length: u64,
    pub access: u32,
    pub dmabuf: bool,
}

impl Registered {
    /// Of any call that registers.
    pub fn of(call: &Call, function: Function) -> Self {
        let [_, second, length, fourth, fifth, sixth] = call.arguments;
        let (address, length, access, dmabuf) = match Registration::try_read_from_bytes(&[function.detail]) {
            Ok(Registration::Iova) => (fourth, length, fifth as u32, false),
            Ok(Registration::Dmabuf) => (fourth, length, sixth as u32, true),
            Ok(Registration::Attributes) => {
                const HAS_IOVA: u64 = 1;
                const HAS_FD: u64 = 4;
                let verbs::MrInitAttr { length, access, comp_mask, iova, addr, .. } = view(&call.attributes);
                (if comp_mask & HAS_IOVA != 0 { iova } else { addr }, length, access, comp_mask & HAS_FD != 0)
            }
            _ => (second, length, fourth as u32, false),
        };
        Self { address, length, access, dmabuf }
    }

    /// Of ibv_rereg_mr on `old`.
    pub fn again(call: &Call, old: &Mr) -> Self {
        const TRANSLATION: u64 = 1;
        const ACCESS: u64 = 4;
        let [_, changes, _, address, length, access] = call.arguments;
        let (address, length) =
            if changes & TRANSLATION != 0 { (address, length) } else { (old.address, old.length) };
        Self {
            address,
            length,
            access: if changes & ACCESS != 0 { access as u32 } else { old.access },
            dmabuf: old.dmabuf,
        }
    }
}

/// What a QP was created with.
pub fn limits(&verbs::QpInitAttr { cap, sq_sig_all, .. }: &verbs::QpInitAttr) -> QpLimits {
    let verbs::QpCap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = cap;
    QpLimits {
        max_send_wr,
        max_recv_wr,
        max_send_sge,
        max_recv_sge,
        max_inline_bytes: max_inline_data,
        sq_sig_all: sq_sig_all != 0,
    }
}

/// What a failed call was given, and how much of its limits the process was using if it was a creation.
pub fn of_failure(call: &Call, function: Function, memory: &Memory) -> BTreeMap<String, u64> {
    let mut found: Vec<(&str, Option<u64>)> = match function.role {
        Role::RegMr => {
            let Registered { address, length, access, dmabuf } = Registered::of(call, function);
            let all = [
                ("address", address),
                ("length", length),
                ("access", access.into()),
                ("dmabuf", dmabuf.into()),
            ];
            all.map(|(name, value)| (name, Some(value))).into()
        }
        Role::CreateCq if function.detail == 1 => {
            vec![("cqe", Some(view::<u32, _>(&call.attributes).into()))]
        }
        Role::CreateCq | Role::ResizeCq => vec![("cqe", Some((call.arguments[1] as u32).into()))],
        Role::CreateQp => {
            let verbs::QpInitAttr { cap, qp_type, .. } = view(&call.attributes);
            let all = [
                ("qp_type", qp_type),
                ("max_send_wr", cap.max_send_wr),
                ("max_recv_wr", cap.max_recv_wr),
                ("max_send_sge", cap.max_send_sge),
                ("max_recv_sge", cap.max_recv_sge),
                ("max_inline_data", cap.max_inline_data),
            ];
            all.map(|(name, value)| (name, Some(value.into()))).into()
        }
        Role::ModifyQp => {
            let (given, mask, mut settings): (verbs::QpAttr, _, _) =
                (view(&call.attributes), call.arguments[2], QpSettings::default());
            apply_attributes(&mut settings, &given, mask);
            vec![
                ("attr_mask", Some((mask as u32).into())),
                ("from_state", Some(view::<verbs::Qp, _>(&call.object).state.into())),
                ("to_state", (mask & attr::STATE != 0).then_some(given.qp_state.into())),
                (
                    "port",
                    settings.port.or((mask & attr::AV != 0).then_some(given.ah_attr.port_num)).map(u64::from),
                ),
                ("is_global", (mask & attr::AV != 0).then_some(given.ah_attr.is_global.into())),
                ("gid_index", settings.gid_index.map(u64::from)),
                ("path_mtu_bytes", settings.path_mtu_bytes.map(u64::from)),
                ("max_rd_atomic", settings.max_rd_atomic.map(u64::from)),
                ("max_dest_rd_atomic", settings.max_dest_rd_atomic.map(u64::from)),
            ]
        }
        _ => Vec::new(),
    };
    if function.role.creates() && matches!(call.errno, libc::ENOMEM | libc::EPERM | libc::EAGAIN | -1) {
        let status = proc_file::<Status>(memory.pid, "status").filter(|_| !memory.is_gone());
        let maps = proc_file::<MemoryMaps>(memory.pid, "maps").filter(|_| !memory.is_gone());
        found.push(("pinned_bytes", status.and_then(|status| status.vmpin).map(|kib| kib * 1024)));
        found.push(("map_count", maps.map(|maps| maps.len() as u64).filter(|count| *count > 0)));
    }
    found.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}
