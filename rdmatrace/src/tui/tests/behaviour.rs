//! What the keys do, and what holds from one report to the next.

use super::*;
use crate::fixtures::{Fixture, ep_id};
use crate::tui::history::{Measure, TOTAL};

/// The EP view of `qps` QPs, of which the first three work, each less than the one before.
fn working(qps: u64) -> (Bench, Fixture) {
    let (mut bench, mut fixture) = (Bench::new((80, 24)), Fixture::new(qps));
    [(0, 10_000), (1, 1000), (2, 100)]
        .into_iter()
        .for_each(|(index, count)| fixture.write(index, count, 5000 * (index + 1)));
    bench.show(fixture.tick());
    bench.press("3");
    (bench, fixture)
}

#[test]
fn the_selection_keeps_its_qp_and_its_line_while_rows_reorder() {
    let (mut bench, mut fixture) = working(100);
    bench.press("ijj");
    let (line, text) = bench.selection();
    assert!(text.contains(" 258 "), "{text}");
    (40..80).for_each(|index| fixture.write(index, 50_000, 5000));
    bench.show(fixture.tick());
    let (line_now, text) = bench.selection();
    assert!(line_now == line && text.contains(" 258 "), "{}", bench.screen());
}

#[test]
fn idle_qps_fold_and_a_filter_finds_them() {
    let (mut bench, _) = working(10_000);
    assert!(bench.screen().contains("9994 idle folded"), "{}", bench.screen());
    assert!(bench.press("/q\x1b/rts 10255\n").is_none(), "a q in the filter is a letter");
    assert!(bench.screen().contains("   10255 ") && bench.screen().contains("2 match"), "{}", bench.screen());
    bench.press("\x1b");
    assert!(bench.selection().1.contains(" 256 "));
}

#[test]
fn sorting_goes_through_the_columns_and_puts_unknown_last() {
    let (mut bench, _) = working(5);
    while !bench.screen().contains("P99▼") {
        bench.press("s");
    }
    assert!(bench.selection().1.contains(" 258 "));
    bench.press("S");
    assert!(bench.selection().1.contains(" 256 ") && bench.screen().contains("P99▲"));
}

#[test]
fn a_pause_holds_the_screen_and_the_export() {
    let (mut bench, mut fixture) = working(3);
    bench.press(" ");
    let held = bench.screen();
    fixture.lose_peer(2);
    bench.show(fixture.tick());
    assert_eq!(bench.screen(), held);
    assert!(matches!(bench.press("e"), Some(Request::Export(report)) if report.findings.is_empty()));
    bench.press(" ");
    assert!(bench.screen().contains("peer-lost") && bench.selection().1.contains(" 258 "));
}

#[test]
fn a_page_closes_when_its_object_is_forgotten() {
    let (mut bench, mut fixture) = working(3);
    bench.press("\n");
    fixture.world.eps.remove(&ep_id(0));
    bench.show(fixture.tick());
    assert!(bench.screen().contains("Queue pairs (2)"));
}

#[test]
fn history_is_bounded_and_follows_a_feed_that_steps_back() {
    let (mut bench, mut fixture) = working(3);
    let rates = |bench: &Bench| bench.app.model.history.rates(TOTAL, Measure::Calls, 0, usize::MAX);
    let second = fixture.tick();
    bench.show(second.clone());
    bench.show(fixture.tick());
    bench.show(second);
    assert_eq!(rates(&bench), [Some(0.0), Some(11_100.0)]);
    (0..1000).for_each(|_| bench.show(fixture.tick()));
    assert_eq!(rates(&bench).len(), 256);
}
