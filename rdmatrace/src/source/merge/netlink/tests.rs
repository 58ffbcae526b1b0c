//! Dumps that race with what the verbs source knows.

use super::*;
use crate::model::{
    Ep, EpCounter, EpValues, IaCounter, IaValues, Id, Life, Process, QpState, QpType, SECOND_NS,
};
use crate::source::clock::monotonic_ns;
use crate::source::draft::edit;
use crate::source::netlink::{Owner, Qp};

const PID: u32 = 4242;

/// A target with one IA, and a clock that only the test moves.
struct Harness {
    draft: Draft,
    view: View,
    ia: Id,
    now_ns: u64,
}

fn qp(qp_num: u32, state: QpState, send_psn: u32) -> Qp {
    Qp {
        owner: Some(Owner::Process(PID)),
        qp_num,
        kind: QpType::Rc,
        state,
        send_psn: Some(send_psn),
        ..Qp::default()
    }
}

impl Harness {
    fn new(engine: Engine) -> Self {
        let mut draft = Draft::default();
        draft.start_ns = monotonic_ns();
        draft.blank_ep = EpValues::ZERO;
        let process = draft.add_process(Process { pid: Some(PID), ..Process::default() });
        let ia = draft.ia(process, "hca0");
        let view = View { engine, interval: Duration::from_secs(1), ..View::default() };
        Self { draft, view, ia, now_ns: 0 }
    }

    /// Lists an EP as the verbs source would.
    fn ep(&mut self, qp_num: u32, created_ns: Option<u64>) -> Id {
        let life = Life { created_ns, destroyed_ns: None };
        self.draft.add_ep(Ep {
            ia: self.ia,
            qp_num,
            kind: QpType::Rc,
            state: QpState::Rts,
            visible: true,
            unconfirmed: created_ns.is_none(),
            life,
            ..Ep::default()
        })
    }

    /// A frame 1000 s after the last, with a dump that was taken half way between them.
    fn frame(&mut self, qps: &[Qp]) {
        self.now_ns += 1000 * SECOND_NS;
        let mut live = IaValues::ZERO;
        live.add(IaCounter::QpLive, qps.len() as u64);
        let users = [(Owner::Process(PID), live)].into();
        let device = Device {
            name: "hca0".to_owned(),
            qps: qps.to_vec(),
            is_whole: true,
            has_live_psns: true,
            users,
            nothing: IaValues::ZERO,
        };
        let begun_ns = self.draft.start_ns + self.now_ns - 500 * SECOND_NS;
        let dump = Taken {
            rest: Duration::ZERO,
            begun_ns,
            ended_ns: begun_ns + 1,
            value: Dump { devices: vec![device], failure: None },
        };
        self.view.frame(
            &mut self.draft,
            &mut Targets::new(Scope::Named),
            Readings { taken: vec![dump], is_stale: false },
            false,
        );
    }

    /// A moment after the next frame's dump.
    fn after_the_dump(&self) -> u64 {
        self.now_ns + 900 * SECOND_NS
    }

    fn sent(&self, id: Id) -> Option<u64> {
        self.draft.world.activity[&id].packets?.tx
    }
}

#[test]
fn a_dump_tells_of_a_failure_but_undoes_no_later_change() {
    let mut harness = Harness::new(Engine::Probe);
    let [failed, reset, destroyed] = [1, 2, 3].map(|qp_num| harness.ep(qp_num, Some(0)));
    harness.draft.set_state(harness.after_the_dump(), reset, QpState::Reset, true);
    harness.draft.end(harness.after_the_dump(), destroyed);
    harness.frame(&[1, 2, 3].map(|qp_num| qp(qp_num, QpState::Err, 0)));
    let states = [failed, reset, destroyed].map(|id| harness.draft.world.eps[&id].state);
    assert_eq!(states, [QpState::Err, QpState::Reset, QpState::Rts]);
    assert_eq!(harness.draft.world.eps.len(), 3);
}

#[test]
fn a_dump_does_not_undo_a_call_that_was_under_way() {
    let mut harness = Harness::new(Engine::Probe);
    let id = harness.ep(1, Some(0));
    harness.draft.set_state(500 * SECOND_NS - 1000, id, QpState::Reset, true);
    harness.frame(&[qp(1, QpState::Err, 0)]);
    assert_eq!(harness.draft.world.eps[&id].state, QpState::Reset);
}

#[test]
fn a_reset_between_two_dumps_is_no_traffic() {
    let mut harness = Harness::new(Engine::Probe);
    let id = harness.ep(1, Some(0));
    harness.frame(&[qp(1, QpState::Rts, 10)]);
    harness.draft.set_state(harness.now_ns, id, QpState::Reset, true);
    harness.draft.set_state(harness.now_ns + 1, id, QpState::Rts, true);
    harness.frame(&[qp(1, QpState::Rts, 500_000)]);
    harness.frame(&[qp(1, QpState::Rts, 500_007)]);
    assert_eq!(harness.sent(id), Some(7));
}

#[test]
fn an_ias_packets_outlast_the_listing_of_its_eps() {
    let mut harness = Harness::new(Engine::Probe);
    let [old, _] = [1, 2].map(|qp_num| harness.ep(qp_num, Some(0)));
    for psn in [0, 7] {
        harness.frame(&[1, 2].map(|qp_num| qp(qp_num, QpState::Rts, psn * qp_num)));
    }
    harness.draft.forget(old);
    assert_eq!(crate::analysis::Totals::by_ia(&harness.draft.world)[&harness.ia].packets.tx, Some(7 + 14));
}

#[test]
fn only_a_qp_that_the_verbs_source_still_lacks_a_frame_later_is_listed() {
    let mut harness = Harness::new(Engine::Probe);
    let qps = [1, 2].map(|qp_num| qp(qp_num, QpState::Rts, 0));
    harness.frame(&qps);
    assert!(harness.draft.world.eps.is_empty());
    harness.ep(1, Some(0));
    harness.frame(&qps);
    assert_eq!(
        Vec::from_iter(harness.draft.world.eps.values().map(|ep| (ep.qp_num, ep.visible))),
        [(1, true), (2, false)]
    );
    let ours = harness.draft.ep(harness.ia, 2).unwrap().id;
    assert_eq!(harness.draft.world.activity[&ours].counters.posts().best(), None);
    harness.frame(&[]);
    assert_eq!(
        Vec::from_iter(harness.draft.world.eps.values().map(|ep| ep.life.destroyed_ns.is_some())),
        [false, true]
    );
}

#[test]
fn only_an_idle_find_that_the_kernel_never_had_is_forgotten() {
    let mut harness = Harness::new(Engine::Probe);
    let [_stale, busy, once_real] = [1, 2, 3].map(|qp_num| harness.ep(qp_num, None));
    let created = harness.ep(4, Some(0));
    edit(&mut harness.draft.world.activity, busy).unwrap().counters.add(EpCounter::PostRecv, 1);
    harness.frame(&[qp(3, QpState::Rts, 0)]);
    harness.frame(&[]);
    assert_eq!(Vec::from_iter(harness.draft.world.eps.keys().copied()), [busy, once_real, created]);
}

#[test]
fn only_a_qp_that_keeps_sending_without_a_post_is_not_visible() {
    let mut harness = Harness::new(Engine::Probe);
    let [bypassing, posting, retrying, draining] = [Some(0), Some(0), None, None].map(|created_ns| {
        let qp_num = harness.draft.world.eps.len() as u32;
        harness.ep(qp_num, created_ns)
    });
    for (id, counter) in [(posting, EpCounter::Posts), (draining, EpCounter::SendCompletions)] {
        edit(&mut harness.draft.world.activity, id).unwrap().counters.add(counter, 1);
    }
    for step in 0..8 {
        let psns = [step * 100, step * 100, 50 - step % 2 * 20, step * 100];
        harness.frame(&Vec::from_iter((0..).zip(psns).map(|(qp_num, psn)| qp(qp_num, QpState::Rts, psn))));
    }
    let visible = [bypassing, posting, retrying, draining].map(|id| harness.draft.world.eps[&id].visible);
    assert_eq!(visible, [false, true, true, true]);
    assert_eq!(harness.draft.world.health.gaps[0].id, "qps-not-visible");
}

#[test]
fn live_counts_fill_in_only_what_is_unknown() {
    let mut harness = Harness::new(Engine::Probe);
    edit(&mut harness.draft.world.ias, harness.ia).unwrap().counters.set(IaCounter::PdLive, Some(9));
    harness.frame(&[qp(1, QpState::Rts, 0)]);
    harness.frame(&[qp(1, QpState::Rts, 0), qp(2, QpState::Rts, 0)]);
    let counters = harness.draft.world.ias[&harness.ia].counters;
    assert_eq!(
        [IaCounter::PdLive, IaCounter::QpLive, IaCounter::QpCreate].map(|it| counters.get(it)),
        [Some(9), Some(2), None]
    );
}

#[test]
fn a_number_that_comes_back_in_another_domain_is_another_qp() {
    let mut harness = Harness::new(Engine::Passive);
    for (pd, psn) in [(1, 0), (1, 5), (2, 7000)] {
        harness.frame(&[Qp { pd: Some(pd), ..qp(1, QpState::Rts, psn) }]);
    }
    let eps =
        harness.draft.world.eps.values().map(|ep| (ep.life.destroyed_ns.is_some(), harness.sent(ep.id)));
    assert_eq!(Vec::from_iter(eps), [(true, Some(5)), (false, Some(0))]);
}
