//! Gives a QP that was connected unseen the settings that its driver has told the kernel.

use std::sync::Arc;

use rdmatrace_common::kernel::Queried;
use rdmatrace_common::verbs::{self, attr};
use zerocopy::FromZeros;

use crate::model::{Ep, QpState, QpType, World};
use crate::source::attributes::apply_attributes;
use crate::source::draft::Draft;
use crate::source::kernel::Queries;

/// Fills in each connected QP that has no path yet.
pub fn frame(draft: &mut Draft, queries: &Queries) {
    let World { eps, ias, .. } = &mut draft.world;
    let lacks_them = |ep: &Ep| {
        ep.settings.path_mtu_bytes.is_none()
            && ep.kind.is_connected()
            && ep.life.destroyed_ns.is_none()
            // A QP in RTR has yet to get its timeouts.
            && matches!(ep.state, QpState::Rts | QpState::Err)
    };
    for ep in eps.values_mut().filter(|ep| lacks_them(ep)) {
        let queried = ias.get(&ep.ia).and_then(|ia| queries.get(&ia.device, ep.qp_num));
        // An earlier QP may have had this number, and one that failed unconnected has no MTU.
        let is_its = |it: &Queried| Some(it.peer_qp_num) == ep.settings.peer_qp_num && it.path_mtu != 0;
        if let Some(queried) = queried.filter(is_its) {
            let reliable = attr::TIMEOUT
                | attr::RETRY_CNT
                | attr::RNR_RETRY
                | attr::MIN_RNR_TIMER
                | attr::MAX_QP_RD_ATOMIC
                | attr::MAX_DEST_RD_ATOMIC;
            // A queue that has failed may have done so in RTR.
            let has_timeouts = ep.kind == QpType::Rc && (ep.state == QpState::Rts || queried.timeout != 0);
            let mask =
                attr::ACCESS_FLAGS | attr::PATH_MTU | attr::AV | if has_timeouts { reliable } else { 0 };
            apply_attributes(&mut Arc::make_mut(ep).settings, &attributes(&queried), mask);
        }
    }
}

/// `queried` as the program would have given it to `ibv_modify_qp`.
fn attributes(queried: &Queried) -> verbs::QpAttr {
    let Queried { max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, timeout, retry_cnt, rnr_retry, .. } =
        *queried;
    let mut given = verbs::QpAttr::new_zeroed();
    (given.max_rd_atomic, given.max_dest_rd_atomic) = (max_rd_atomic, max_dest_rd_atomic);
    (given.min_rnr_timer, given.timeout, given.retry_cnt, given.rnr_retry) =
        (min_rnr_timer, timeout, retry_cnt, rnr_retry);
    (given.path_mtu, given.qp_access_flags) = (queried.path_mtu.into(), queried.access);
    let path = &mut given.ah_attr;
    (path.dgid, path.dlid, path.is_global) = (queried.peer_gid, queried.peer_lid, queried.is_global as u8);
    (path.sgid_index, path.traffic_class, path.sl) =
        (queried.gid_index, queried.traffic_class, queried.service_level);
    given
}
