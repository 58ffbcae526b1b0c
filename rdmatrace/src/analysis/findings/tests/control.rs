//! Control calls, connections and leaks.

use super::*;
use crate::model::IaCounter::{MrDereg, MrReg, QpCreate};

fn failed(call: &str, errno: i32, arguments: &[(&str, u64)]) -> EventKind {
    let arguments = arguments.iter().map(|(name, value)| (name.to_string(), *value)).collect();
    EventKind::CallFailed { call: call.to_owned(), errno: Some(Errno(errno)), arguments }
}

fn recovered(call: &str) -> EventKind {
    EventKind::CallRecovered { call: call.to_owned() }
}

#[test]
fn a_registration_is_held_against_the_targets_own_limits() {
    let register = |memlock_limit_bytes, map_count| {
        let mut lab = Lab::new(0);
        lab.process().surroundings =
            Some(ProcessEnv { memlock_limit_bytes, max_map_count: Some(65_530), ..Default::default() });
        let arguments = [("length", 4 << 20), ("pinned_bytes", 6 << 20), ("map_count", map_count)];
        lab.event(IA, failed("ibv_reg_mr", libc::ENOMEM, &arguments)).pass(MS);
        lab
    };
    let mut lab = register(Some(8 << 20), 99);
    lab.finds("memlock-limit", &["error", "asked for 4.00 MiB with 6.00 MiB pinned", "may lock 8.00 MiB"]);
    lab.event(IA, recovered("ibv_reg_mr")).pass(MS).finds("memlock-limit", &["warning"]);
    register(Some(16 << 20), 99).finds("call-failed", &["likely"]);
    register(None, 65_530).finds("call-failed", &["vm.max_map_count is 65530"]);
}

#[test]
fn a_call_that_only_asks_or_is_made_good_is_no_failure() {
    let deep = || failed("ibv_create_qp", libc::EINVAL, &[("qp_type", 2), ("max_send_wr", 99_999)]);
    Lab::new(0)
        .event(IA, deep())
        .event(IA, deep())
        .exit()
        .finds("call-failed", &["max_send_wr 99999", "times=2"]);
    Lab::new(0).event(IA, deep()).pass(MS).event(IA, recovered("ibv_create_qp")).exit().quiet();
    Lab::new(0).event(IA, failed("ibv_create_cq", libc::EOPNOTSUPP, &[])).exit().quiet();
    Lab::new(0).event(IA, failed("ibv_reg_mr", libc::EBADF, &[("dmabuf", 1)])).exit().quiet();
}

#[test]
fn only_the_transition_that_failed_makes_it_good() {
    let moved = |to| EventKind::QpState { from: QpState::Init, to, asked: true };
    let mut lab = Lab::new(2);
    lab.event(ep_id(0), failed("ibv_modify_qp", libc::ENODATA, &[("to_state", 2), ("gid_index", 5)]));
    lab.event(ep_id(1), moved(QpState::Rtr)).event(ep_id(0), recovered("ibv_modify_qp"));
    lab.event(ep_id(0), moved(QpState::Reset))
        .pass(MS)
        .finds("call-failed", &["QP 256", "GID index 5 of that port is empty"]);
    lab.event(ep_id(0), moved(QpState::Rtr)).exit().quiet();
}

#[test]
fn a_rejected_connection_stands_until_that_peer_accepts() {
    let step = |step, port, code: Option<u32>| {
        let (peer_address, reason) = (Some(format!("192.0.2.2:{port}")), code.map(RejectReason::new));
        EventKind::Connection(Connection {
            step,
            address: None,
            peer_address,
            elapsed_ns: None,
            reason,
            errno: None,
        })
    };
    let mut lab = Lab::new(2);
    lab.event(ep_id(0), step(ConnectionStep::Rejected, 4420, Some(8)));
    lab.event(ep_id(1), step(ConnectionStep::Established, 9, None)).pass(MS);
    lab.finds("connect-failed", &["QP 256", "192.0.2.2:4420", "nobody listens"]);
    lab.event(ep_id(1), step(ConnectionStep::Established, 4420, None)).exit().quiet();

    // Requests that cross: the peer refuses ours, before or after we have accepted its own.
    let [asked, accepted, refused] = [
        (ConnectionStep::RequestReceived, 9, None),
        (ConnectionStep::Established, 9, None),
        (ConnectionStep::Rejected, 4420, Some(28)),
    ];
    for (steps, findings) in [
        (vec![asked, accepted, refused], 0),
        (vec![refused, asked, accepted], 0),
        (vec![asked, refused], 1),
        (vec![accepted, refused], 1),
    ] {
        let mut lab = Lab::new(1);
        steps
            .into_iter()
            .for_each(|(what, port, code)| _ = lab.event(ep_id(0), step(what, port, code)).pass(MS));
        assert_eq!(lab.exit().live.findings().len(), findings);
    }
}

#[test]
fn a_leak_is_withdrawn_if_it_levels_off() {
    let create = |count| move |lab: &mut Lab| lab.ia().counters.add(QpCreate, count);
    let mut lab = Lab::new(0);
    lab.repeat(2, create(100)).quiet().repeat(1, create(100));
    lab.finds("resource-leak", &["warning", "QPs rose by 300", "100 a second"]).repeat(2, create(0)).quiet();
    Lab::new(0).repeat(3, create(100)).exit().finds("resource-leak", &[]);
    Lab::new(0).repeat(3, create(66)).quiet();
    Lab::new(0).repeat(1, create(1000)).repeat(9, create(0)).quiet();
}

#[test]
fn where_listings_are_far_apart_a_leak_is_followed_across_them_and_one_sight_of_err_is_no_failure() {
    let sparse = |qps| {
        let mut lab = Lab::new(qps);
        lab.run.world.health.listing_period_s = Some(6);
        lab
    };
    let mut leaking = sparse(0);
    leaking.ia().counters.set(QpCreate, None);
    for live in [100, 200, 300, 400] {
        leaking.ia().counters.set(IaCounter::QpLive, Some(live));
        leaking.repeat(6, |_| {});
    }
    leaking.finds("resource-leak", &[]);

    for is_destroyed in [true, false] {
        let mut lab = sparse(1);
        (lab.ep(0).state, lab.ep(0).state_ns) = (QpState::Err, Some(SECOND_NS));
        lab.repeat(6, |_| {}).quiet().ep(0).life.destroyed_ns = is_destroyed.then_some(7 * SECOND_NS);
        lab.repeat(9, |_| {});
        assert_eq!(lab.live.findings().is_empty(), is_destroyed);
    }
}

#[test]
fn regions_that_are_freed_are_no_leak() {
    let mut lab = Lab::new(0);
    lab.repeat(4, |lab| lab.ia().counters.add(MrReg, 500)).finds("resource-leak", &["memory regions"]);
    lab.ia().counters.add(MrDereg, 2000);
    lab.exit().quiet();
}
