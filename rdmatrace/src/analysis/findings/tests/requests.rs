//! Requests that fail, wait or are refused.

use rdmatrace_common::buckets::LATENCY;

use super::*;
use crate::model::Opcode::{Read, Send, Write};

const ALL_RIGHTS: u32 = 15;

#[test]
fn a_peer_never_reached_is_told_from_a_peer_lost() {
    let write = Some(request(Write, 64));
    let path = [
        "gid=192.0.2.1",
        "peer_gid=192.0.2.2",
        "RoCE v2",
        "path_mtu_bytes=4096",
        "tried_for=1",
        "0x81 (129)",
    ];
    Lab::new(1)
        .fail(0, 12, write)
        .exit()
        .finds("peer-unreachable", &path)
        .finds("peer-unreachable", &["QP 256", "never"]);

    let mut late = Lab::new(1);
    late.ep(0).life.created_ns = None;
    late.fail(0, 12, write).exit().finds("peer-unreachable", &["cannot tell"]);

    let mut lab = Lab::new(1);
    lab.run.write(0, 5, 1000);
    lab.pass(SECOND_NS).quiet().fail(0, 12, write).exit().finds("peer-lost", &["likely", "last worked"]);
}

#[test]
fn a_qp_with_the_peers_number_on_this_host_is_not_the_peer() {
    let mut lab = Lab::pair(ALL_RIGHTS);
    lab.ep(1).state = QpState::Init;
    lab.fail(0, 12, None).pass(MS).finds("peer-unreachable", &["still in INIT", "proven"]);

    let mut lab = Lab::new(2);
    (lab.ep(0).settings.peer_qp_num, lab.ep(1).state) = (Some(257), QpState::Init);
    lab.fail(0, 12, None).pass(MS).finds("peer-unreachable", &["never answered"]);
}

#[test]
fn remote_access_names_the_right_or_the_overshoot() {
    let refused = |access, request, phrases: &[&str]| {
        // The responder goes down too, and flushes.
        Lab::pair(access).fail(1, 5, None).fail(0, 10, Some(request)).exit().finds("remote-access", phrases);
    };
    refused(5, request(Write, 4096), &["lacks IBV_ACCESS_REMOTE_WRITE", "proven", "rkey=0x77"]);
    refused(5, request(Read, 4097), &["1 bytes past the end", "proven"]);
    refused(5, request(Read, 4096), &["covers it", "likely"]);
    refused(5, Request { rkey: 1, ..request(Read, 8) }, &["rkey 0x1 is of no region"]);
    Lab::new(1).fail(0, 10, Some(request(Write, 8))).exit().finds("remote-access", &["cannot tell which"]);
}

#[test]
fn local_protection_holds_the_buffer_against_its_region() {
    let failed = |request, phrases: &[&str]| {
        _ = Lab::pair(0).fail(0, 4, Some(request)).exit().finds("local-protection", phrases)
    };
    failed(request(Write, 4160), &["64 bytes past the end"]);
    failed(request(Read, 8), &["lacks IBV_ACCESS_LOCAL_WRITE"]);
    failed(request(Write, 4096), &["covers the buffer", "ACS"]);
    failed(Request { sges: 2, ..request(Write, 8192) }, &["did not see enough"]);
}

#[test]
fn a_short_receive_has_one_finding_whichever_end_is_polled_first() {
    let short = |bytes| {
        let mut lab = Lab::pair(ALL_RIGHTS);
        lab.run.activity(1).recv_capacity_bytes = Some((bytes, bytes));
        lab
    };
    let mut lab = short(1024);
    lab.fail(1, 1, None).pass(MS).finds("recv-too-small", &["QP 257", "buffer of 1024"]);
    lab.fail(0, 9, Some(request(Send, 4096)))
        .pass(MS)
        .finds("recv-too-small", &["QP 256", "4096", "only 1024"]);
    short(4096).fail(0, 9, Some(request(Send, 4096))).exit().finds("qp-failed", &["REM_INV_REQ_ERR (9)"]);
}

#[test]
fn flushes_after_a_failure_are_told_from_flushes_at_teardown() {
    Lab::new(1).fail(0, 5, None).exit().finds("qp-failed", &["WR_FLUSH_ERR (5)", "likely"]);
    // The call that closed it is seen a frame after its flushes.
    let mut lab = Lab::new(1);
    lab.fail(0, 5, None).pass(MS).quiet().ep(0).closed_ns = Some(SECOND_NS - 1);
    lab.pass(SECOND_NS).quiet().exit().quiet();
}

#[test]
fn a_qp_left_in_the_error_state_is_named_unless_it_soon_goes() {
    for is_destroyed in [false, true] {
        let mut lab = Lab::new(1);
        (lab.ep(0).state, lab.ep(0).state_ns) = (QpState::Err, Some(SECOND_NS));
        lab.pass(SECOND_NS).quiet().ep(0).life.destroyed_ns = is_destroyed.then_some(2 * SECOND_NS);
        lab.pass(5 * SECOND_NS);
        if is_destroyed {
            lab.quiet()
        } else {
            lab.finds("qp-failed", &["cannot tell"])
        };
    }
}

#[test]
fn an_overrun_cq_stands_for_its_qps() {
    let mut lab = Lab::new(9);
    let cq = lab.ep(0).send_cq.unwrap();
    lab.event(IA, EventKind::AsyncError { event: AsyncEvent::PortErr }).pass(MS).quiet();
    lab.event(cq, EventKind::AsyncError { event: AsyncEvent::CqErr }).fail(0, 5, None).exit();
    lab.finds("cq-overrun", &["1023 entries", "1152 requests"]);
}

impl Lab {
    pub(super) fn wait(&mut self, index: u64, opcode: Opcode) -> &mut Self {
        self.run.activity(index).waiting = Some(Request { posted_ns: self.now_ns(), ..request(opcode, 64) });
        self
    }

    fn poll(&mut self) {
        let cq = self.ep(0).send_cq.unwrap();
        edit(&mut self.run.world.evds, cq).unwrap().counters.add(EvdCounter::Polls, 100);
    }

    fn complete(&mut self, kind: Timed, took_ns: u64) {
        let (now_ns, index) = (self.now_ns(), LATENCY.index(took_ns) as u8);
        let times = self.run.activity(0).latency.get_or_insert_default().entry(kind).or_default();
        (times.last_ns, times.max_ns) = (now_ns, took_ns);
        times.buckets = Histogram(vec![(index, times.buckets.total() + 1)]);
    }

    fn get_naks(&mut self) {
        self.run.port_counter("rnr_nak_retry_err", Some(self.now_ns() / SECOND_NS), Reading::Ok);
    }

    fn refuse(&mut self, request: Request, depth: u32, accepted_since: u64) -> &mut Self {
        let request = Request { posted_ns: self.now_ns(), ..request };
        let refusal = Refusal {
            errno: Errno(libc::ENOMEM),
            request,
            depth: Some(depth),
            signaled: Some(0),
            batch: 1,
            accepted_since: 0,
        };
        let activity = self.run.activity(0);
        activity.counters.set(EpCounter::SendWindow, Some(depth.into()));
        activity.counters.add(EpCounter::Posts, accepted_since);
        let trouble = self.trouble(0);
        trouble.first_refusal.get_or_insert(refusal).accepted_since += accepted_since;
        trouble.last_refusal = Some(refusal);
        self
    }
}

#[test]
fn a_stall_on_rnr_is_told_from_a_silent_peer() {
    let mut lab = Lab::new(1);
    lab.ep(0).settings.timeout = Some(20);
    lab.wait(0, Send).repeat(2, Lab::poll).quiet().repeat(1, Lab::poll);
    lab.finds("stalled", &["does not answer", "cq_polled=true", "30.1 s"]);
    lab.get_naks();
    lab.repeat(1, Lab::poll).finds("receiver-not-ready", &["likely", "12 (640 µs)", "rnr_retry=7"]);

    Lab::pair(0)
        .wait(0, Send)
        .repeat(3, Lab::poll)
        .finds("receiver-not-ready", &["proven", "peer_recv_depth=0"]);
    Lab::pair(0).wait(0, Write).repeat(3, Lab::poll).finds("stalled", &["does not answer"]);
    Lab::new(1)
        .fail(0, 13, Some(request(Send, 8)))
        .exit()
        .finds("receiver-not-ready", &["RNR_RETRY_EXC_ERR (13)"]);
}

#[test]
fn a_stall_gives_way_to_its_error_and_softens_when_it_ends() {
    let mut lab = Lab::new(1);
    lab.wait(0, Write).pass(60 * SECOND_NS).finds("stalled", &["warning", "does not poll"]);
    lab.fail(0, 12, None).pass(MS).finds("peer-unreachable", &[]);

    let mut lab = Lab::new(1);
    lab.wait(0, Write).repeat(3, Lab::poll).complete(Timed::Write, 3 * SECOND_NS);
    lab.run.activity(0).waiting = None;
    lab.pass(MS).finds("stalled", &["warning", "completed since"]);
}

#[test]
fn a_stall_that_lasts_stays_fresh_for_the_alerts() {
    let mut lab = Lab::new(1);
    lab.wait(0, Write).repeat(1200, Lab::poll);
    assert_eq!(lab.live.findings()[0].seen_ns, lab.now_ns());
}

#[test]
fn what_was_said_of_a_stall_outlasts_its_qp() {
    let mut lab = Lab::new(1);
    lab.wait(0, Write).repeat(3, Lab::poll).ep(0).life.destroyed_ns = Some(4 * SECOND_NS);
    lab.pass(SECOND_NS).run.activity(0).packets = Some(Packets::default());
    lab.pass(SECOND_NS).finds("stalled", &["cq_polled=true"]);
}

#[test]
fn a_deep_queue_that_moves_an_idle_receive_and_a_closed_qp_are_not_stalled() {
    Lab::new(1).wait(0, Write).repeat(9, |lab| lab.complete(Timed::Write, 5 * SECOND_NS)).quiet();
    let mut lab = Lab::new(2);
    lab.run.activity(1).counters.set(EpCounter::RecvDepth, Some(512));
    lab.wait(0, Write).ep(0).closed_ns = Some(SECOND_NS + MS);
    lab.repeat(60, Lab::poll).exit().quiet();
}

#[test]
fn slow_sends_crawl_only_where_rnr_accounts_for_them() {
    let slow = |timer, has_naks: bool, sends| {
        let mut lab = Lab::new(1);
        lab.ep(0).settings.min_rnr_timer = Some(timer);
        lab.repeat(sends, |lab| {
            lab.complete(Timed::Send, 655 * MS);
            has_naks.then(|| lab.get_naks());
        });
        lab
    };
    slow(0, true, 3).finds("receiver-not-ready", &["warning", "0 (655 ms)"]);
    [slow(0, true, 2), slow(0, false, 9), slow(1, true, 9)].iter_mut().for_each(|lab| _ = lab.quiet());

    // The port's reading comes two sends late.
    let mut late = slow(0, false, 2);
    late.repeat(1, |lab| {
        lab.complete(Timed::Send, 655 * MS);
        lab.get_naks();
    });
    late.finds("receiver-not-ready", &["3 sends"]);
}

#[test]
fn one_errno_is_told_apart_by_the_request() {
    let write = request(Write, 64);
    Lab::new(1)
        .refuse(Request { sges: 2, ..write }, 0, 0)
        .exit()
        .finds("too-many-sges", &["2 SGEs, and the QP takes 1"]);
    Lab::new(1)
        .refuse(Request { inline: true, ..write }, 0, 0)
        .exit()
        .finds("inline-too-long", &["64 bytes inline, and the QP takes 0"]);
    Lab::new(1)
        .refuse(write, 128, 0)
        .exit()
        .finds("send-queue-full", &["128 requests of which 0 are signaled"]);

    let mut late = Lab::new(1);
    late.ep(0).limits = None;
    late.refuse(write, 128, 0).exit().finds("send-queue-full", &["likely", "cannot tell"]);
}

#[test]
fn a_full_queue_is_flow_control_for_as_long_as_it_moves() {
    let retry = |accepted| move |lab: &mut Lab| _ = lab.refuse(request(Write, 64), 128, accepted);
    Lab::new(1).repeat(9, retry(1000)).refuse(request(Write, 64), 128, 5).exit().quiet();
    Lab::new(1).repeat(3, retry(1000)).repeat(3, retry(0)).finds("send-queue-full", &[]);
}
