//! Turns the attributes of `ibv_modify_qp` into the settings of an EP.

use std::net::Ipv6Addr;

use rdmatrace_common::verbs::{self, attr};

use crate::model::QpSettings;

/// Takes the attributes that `mask` selects into `settings`.
pub fn apply_attributes(settings: &mut QpSettings, given: &verbs::QpAttr, mask: u64) {
    fn take<T>(setting: &mut Option<T>, is_given: bool, value: T) {
        if is_given {
            *setting = Some(value);
        }
    }
    let has = |bit: u64| mask & bit != 0;
    take(&mut settings.port, has(attr::PORT), given.port_num);
    take(&mut settings.access, has(attr::ACCESS_FLAGS), given.qp_access_flags);
    take(&mut settings.peer_qp_num, has(attr::DEST_QPN), given.dest_qp_num);
    take(&mut settings.path_mtu_bytes, has(attr::PATH_MTU), 128 << given.path_mtu.min(16));
    take(&mut settings.timeout, has(attr::TIMEOUT), given.timeout);
    take(&mut settings.retry_cnt, has(attr::RETRY_CNT), given.retry_cnt);
    take(&mut settings.rnr_retry, has(attr::RNR_RETRY), given.rnr_retry);
    take(&mut settings.min_rnr_timer, has(attr::MIN_RNR_TIMER), given.min_rnr_timer);
    take(&mut settings.max_rd_atomic, has(attr::MAX_QP_RD_ATOMIC), given.max_rd_atomic);
    take(&mut settings.max_dest_rd_atomic, has(attr::MAX_DEST_RD_ATOMIC), given.max_dest_rd_atomic);
    if has(attr::AV) {
        let (path, is_global) = (given.ah_attr, given.ah_attr.is_global != 0);
        settings.service_level = Some(path.sl);
        settings.peer_lid = Some(path.dlid).filter(|lid| *lid != 0);
        settings.peer_gid = is_global.then_some(Ipv6Addr::from(path.dgid));
        settings.traffic_class = is_global.then_some(path.traffic_class);
        settings.gid_index = is_global.then_some(path.sgid_index);
        (settings.gid, settings.gid_type) = (None, None);
    }
}
