//! Ports and GIDs from small trees, and the counts of processes that are no longer listed.

use std::fs;

use super::gids::Gids;
use super::ports::Ports;
use crate::analysis::State;
use crate::model::*;
use crate::source::draft::{Draft, edit};
use crate::source::ports;
use crate::source::ports::tests::{Host, INTERVAL};

#[test]
fn ports_that_fall_vanish_or_appear_are_events() {
    let host = Host::with(&[
        ("counters/symbol_error", "7"),
        ("../../../hca1/ports/1/state", "4: ACTIVE"),
        ("../../../hca3/ports/1/state", "4: ACTIVE"),
        ("../../../../infiniband_verbs/uverbs3/ibdev", "hca3"),
    ]);
    let mut draft = Draft::default();
    let mut rounds = ports::open(host.root.path(), INTERVAL).unwrap();
    host.write(&[
        ("state", "1: DOWN"),
        ("counters/symbol_error", "2"),
        ("../../../hca2/ports/1/state", "2: INIT"),
    ]);
    for device in ["../../../hca1", "../../../hca3"] {
        fs::remove_dir_all(host.path(device)).unwrap();
    }
    Ports::new(INTERVAL).frame(&mut draft, rounds.take(true), true);
    let frame = draft.publish(|_, _| ());
    let events =
        Vec::from_iter(frame.events.iter().map(|event| format!("{}: {}", event.subject, event.what)));
    assert_eq!(
        events,
        [
            "hca0 port 1: ACTIVE -> DOWN",
            "hca1 port 1: ACTIVE -> REMOVED",
            "hca2 port 1: appeared, INIT",
            "hca3 port 1: ACTIVE -> MOVED"
        ]
    );
    assert_eq!(draft.world.health.gaps[0].id, "port-counters-reset");
}

#[test]
fn an_ep_gets_the_gid_at_its_index() {
    let host = Host::with(&[
        ("gids/1", "0000:0000:0000:0000:0000:ffff:c000:0201"),
        ("gid_attrs/types/1", "RoCE v2"),
        ("gids/2", "0000:0000:0000:0000:0000:0000:0000:0000"),
    ]);
    let mut draft = Draft::default();
    let process = draft.add_process(Process::default());
    let ia = draft.ia(process, "hca0");
    let [used, empty] = [1, 2].map(|index| {
        let settings = QpSettings { port: Some(1), gid_index: Some(index), ..QpSettings::default() };
        draft.add_ep(Ep { ia, settings, ..Ep::default() })
    });
    let mut gids = Gids::new(host.root.path().to_owned());
    for _connection in 0..2 {
        edit(&mut draft.world.eps, used).unwrap().settings.gid = None;
        gids.frame(&mut draft);
    }
    let settings = &draft.world.eps[&used].settings;
    assert_eq!(
        (settings.gid, settings.gid_type.as_deref()),
        ("::ffff:192.0.2.1".parse().ok(), Some("RoCE v2"))
    );
    assert_eq!(draft.world.eps[&empty].settings.gid, None);
}

#[test]
fn a_hundred_thousand_short_processes_keep_their_totals_and_their_rates() {
    let (mut draft, mut state) = (Draft::default(), State::default());
    (draft.blank_ep, draft.blank_folded.0) = (EpValues::ZERO, EpValues::ZERO);
    for pid in 1..=100_000 {
        let process = draft.add_process(Process { pid: Some(pid), ..Process::default() });
        let ia = draft.ia(process, "hca0");
        let ep = draft.add_ep(Ep { ia, visible: true, ..Ep::default() });
        edit(&mut draft.world.activity, ep).unwrap().counters.add(EpCounter::PostWrite, 10);
        draft.end(0, process);
        if pid % 500 == 0 {
            state.step(&draft.publish(|_, _| ()));
            let report = state.summary();
            let sum = |part: fn(&IaReport) -> &EpValues| {
                report.ias().map(|(_, ia)| part(ia).known(EpCounter::PostWrite)).sum()
            };
            let sums: [Known; 2] = [sum(|ia| &ia.totals), sum(|ia| &ia.recent_totals)];
            assert_eq!(sums, [10 * u64::from(pid), 5000].map(Known::exactly));
        }
    }
    let listed = state.summary().processes;
    assert_eq!((listed.len(), listed.iter().find_map(|it| it.stands_for)), (1001, Some(99_000)));
}
