//! Every view as a snapshot, at several sizes and in several states.

use super::{Bench, Message, Options, Request, keys};
use crate::fixtures::{self, Fixture, ep_id};
use crate::model::*;
use crate::source::draft::edit;

const STANDARD: (u16, u16) = (80, 24);

/// The keys that lead to each view and page from any other.
const TOUR: [&str; 16] =
    ["1", "2", "2\n", "3", "3\n", "3\nG", "4", "4\n", "5", "5\n", "6", "6\n", "7", "8", "9", "1?"];

fn tour(bench: &mut Bench) -> String {
    let visit = |keys| {
        bench.press(keys);
        format!("======== after {keys:?}\n{}\n", bench.screen())
    };
    TOUR.map(visit).concat()
}

/// Twelve QPs, of which three work, one is destroyed and one loses its peer.
fn busy(size: (u16, u16)) -> Bench {
    let (mut bench, mut fixture) = (Bench::new(size), Fixture::new(12));
    for second in 0..30 {
        fixture.write(0, 100_000 + second % 7 * 20_000, 9000 + second * 500);
        fixture.write(1, 400_000, 30_000);
        fixture.write(2, 900, 4000);
        fixture.world.health.cost_ns = Some(second * 20_000_000);
        fixture.port_counter("port_xmit_wait", Some(second * 40), Reading::Ok);
        if second < 25 {
            fixture.write(7, 200_000, 7000 + second * 900);
        } else if second == 25 {
            fixture.lose_peer(7);
            edit(&mut fixture.world.eps, ep_id(4)).unwrap().life.destroyed_ns = Some(fixture.world.time_ns);
        }
        bench.show(fixture.tick());
    }
    bench.app.handle(Message::Output("step 1\n10%\r100%\n\x1b[31mred\tloss 0.25\n".to_owned()));
    bench
}

/// A late attach, a QP that is not visible, broken port counters, and escape sequences in every outside text.
fn degraded(size: (u16, u16)) -> Bench {
    let (mut bench, mut fixture) = (Bench::new(size), Fixture::new(2));
    edit(&mut fixture.world.processes, fixtures::PROCESS).unwrap().comm = "\x1b[2J\u{9b}訓練".to_owned();
    edit(&mut fixture.world.ias, fixtures::IA).unwrap().device = "mlx\x1b]0;x\x07".to_owned();
    let hidden = edit(&mut fixture.world.eps, ep_id(1)).unwrap();
    *hidden = Ep { id: hidden.id, ia: hidden.ia, qp_num: hidden.qp_num, ..Ep::default() };
    fixture.world.health.complete = false;
    fixture.world.health.gaps.push(Gap {
        id: "events-lost".into(),
        pid: None,
        detail: "12 events were lost, because the ring was full.".into(),
    });
    fixture.port_counter("symbol_error", None, Reading::Saturated);
    fixture.port_counter("odd\x1b[1m name", None, Reading::Unavailable);
    fixture.event(
        ep_id(1),
        EventKind::CallFailed {
            call: "ibv_modify_qp".to_owned(),
            errno: Some(Errno(22)),
            arguments: [("mtu".to_owned(), 5)].into(),
        },
    );
    for second in 1..4 {
        let packets =
            Packets { tx: Some(0), rx: Some(second * 5000), may_have_wrapped: true, ..Packets::default() };
        *fixture.activity(1) = EpActivity { id: ep_id(1), packets: Some(packets), ..EpActivity::default() };
        bench.show(fixture.tick());
    }
    bench
}

#[test]
fn standard() {
    insta::assert_snapshot!(tour(&mut busy(STANDARD)));
}

#[test]
fn wide() {
    insta::assert_snapshot!(tour(&mut busy((160, 36))));
}

#[test]
fn tiny() {
    insta::assert_snapshot!(tour(&mut busy((40, 10))));
}

#[test]
fn empty() {
    let mut bench = Bench::new(STANDARD);
    let attaching = bench.screen();
    bench.show(Fixture::empty().tick());
    insta::assert_snapshot!(attaching + &tour(&mut bench));
}

#[test]
fn degraded_and_hostile() {
    let screens = tour(&mut degraded(STANDARD));
    assert!(!screens.contains(|character: char| character.is_control() && character != '\n'));
    insta::assert_snapshot!(screens);
}

#[test]
fn host() {
    let (mut bench, mut fixture) = (Bench::new(STANDARD), Fixture::new(1));
    bench.app.options = Options { keys: keys::HOST, ..Options::default() };
    fixture.state.origin.engine = Engine::Passive;
    edit(&mut fixture.world.processes, fixtures::PROCESS).unwrap().named = false;
    for second in 1..9 {
        edit(&mut fixture.world.ports, fixtures::PORT).unwrap().tx_bytes =
            Some(second * second * 100_000_000);
        let packets = Packets { tx: Some(second * 5000), rx: Some(0), ..Packets::default() };
        *fixture.activity(0) = EpActivity { id: ep_id(0), packets: Some(packets), ..EpActivity::default() };
        bench.show(fixture.tick());
    }
    insta::assert_snapshot!(bench.screen());
    assert!(matches!(
        bench.press("t"),
        Some(Request::Feed { action: keys::TRACE, pid: Some(fixtures::PID) })
    ));
}

#[test]
fn every_view_can_be_drawn_at_any_size() {
    for mut bench in [busy(STANDARD), degraded(STANDARD)] {
        for size in [0, 1, 2, 3, 7, 19, 79]
            .into_iter()
            .flat_map(|width| [0, 1, 2, 5, 9, 13, 31].map(|height| (width, height)))
        {
            bench.size = size;
            assert_eq!(bench.screen().lines().count(), if size.0 == 0 { 0 } else { size.1.into() });
            tour(&mut bench);
        }
    }
}
