//! The formats and the interval lines, on made-up runs.

use super::lines::Lines;
use super::*;
use crate::fixtures::{self, Fixture};
use crate::model::*;
use crate::source::draft::edit;

fn printed(print: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> String {
    let mut bytes = Vec::new();
    print(&mut bytes).unwrap();
    String::from_utf8(bytes).unwrap()
}

fn written(report: &Report, format: Format, text: Option<&str>) -> String {
    printed(|out| write(out, report, format, &Pattern { text: text.map(str::to_owned) }))
}

fn troubled() -> Report {
    let mut fixture = Fixture::new(2);
    fixture.write(0, 12, 5000);
    fixture.lose_peer(1);
    fixture.port_counter("packet_seq_err", Some(3), Reading::Ok);
    fixture.port_counter("symbol_error", None, Reading::Saturated);
    fixture.world.health.complete = false;
    fixture.world.health.note(GapKind::HookedLate, "The process had been running before tracing began.");
    fixture.tick()
}

#[test]
fn the_text_report_leads_with_findings_and_versions() {
    insta::assert_snapshot!(written(&troubled(), Format::Text, None));
}

#[test]
fn the_text_report_of_many_qps_is_short_and_has_the_failed_one_first() {
    let mut fixture = Fixture::new(10_000);
    fixture.write(5000, 10, 5000);
    fixture.lose_peer(9999);
    let text = written(&fixture.tick(), Format::Text, None);
    let mut table = text.lines().skip_while(|line| !line.contains("32 of 10000")).skip(2);
    assert!(table.next().unwrap().contains(" 10255 ") && table.next().unwrap().contains(" 5256 "), "{text}");
    assert!(text.lines().count() < 80, "{text}");
}

#[test]
fn dapl_lines_are_as_udapl_prints_them() {
    let lines = |text| written(&troubled(), Format::Dapl, text);
    let expected = [
        "IA_EP_CREATE = 2",
        "EP_POST_WRITE = 12",
        "EP_POST_WRITE_DATA = 49152",
        "EVD_DEQUEUE = 12",
        "EVD_DEQUEUE_POLL = 12",
        "EVD_DEQUEUE_FOUND = 12",
        "EVD_DEQUEUE_POLL_FOUND = 12",
        "IA_DIAG_ERR_SQ_OOS = 3",
    ];
    let expected = expected.map(|line| format!(" node7:0x1f3a: DCNT_{line} \n"));
    assert_eq!(lines(None), expected.concat());
    assert_eq!(lines(Some("_DIAG_ERR")), expected[7]);
    assert_eq!(lines(Some("dequeue_poll")), [&expected[4][..], &expected[6]].concat());
}

#[test]
fn a_match_narrows_json_and_text() {
    let json: serde_json::Value =
        serde_json::from_str(&written(&troubled(), Format::Json, Some("WRITE_DATA"))).unwrap();
    assert_eq!(json["processes"][0]["ias"][0]["totals"], serde_json::json!({ "post_write_bytes": 49152 }));
    assert_eq!(json["findings"][0]["id"], "peer-lost");
    let text = written(&troubled(), Format::Text, Some("seq_err"));
    assert!(text.contains("packet_seq_err=3") && !text.contains("post_write"), "{text}");
}

#[test]
fn outside_text_stays_text() {
    let mut fixture = Fixture::new(1);
    edit(&mut fixture.world.processes, fixtures::PROCESS).unwrap().comm = "=1+1,\"\x1b[2J\n".to_owned();
    fixture.port_counter("@a, b\x07", Some(1), Reading::Ok);
    fixture.activity(0).counters.set(EpCounter::Recv, None);
    let report = fixture.tick();
    let lines = printed(|out| Lines::new(false).write_interval(out, &report));
    let [text, matching, table] = [(Format::Text, None), (Format::Text, Some("a")), (Format::Csv, None)]
        .map(|(format, text)| written(&report, format, text));
    assert!(![&lines, &text, &matching, &table].iter().any(|text| text.contains(['\x1b', '\x07'])));
    let rows: Vec<_> = ::csv::Reader::from_reader(table.as_bytes()).records().map(Result::unwrap).collect();
    assert!(!rows.iter().flatten().any(|field| field.starts_with(['=', '@'])));
    let value = |name: &str| &rows.iter().find(|row| &row[9] == name).unwrap()[10];
    assert_eq!([value("recv"), value("post_send"), value("qp_create")], ["", "0", "1"]);
}

fn three_seconds(relative: bool) -> String {
    let (mut fixture, mut lines) = (Fixture::new(2), Lines::new(relative));
    printed(|out| {
        for count in [100, 50] {
            fixture.write(0, count, 5000);
            lines.write_interval(out, &fixture.tick())?;
        }
        fixture.write(0, 7, 5000);
        lines.write_final(out, &fixture.tick())
    })
}

fn field<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    text.split_whitespace().filter_map(|word| word.strip_prefix(name)).collect()
}

#[test]
fn lines_are_cumulative_or_add_up_to_the_final_one() {
    assert_eq!(field(&three_seconds(false), "posts="), ["100", "150", "157"]);
    assert_eq!(field(&three_seconds(true), "posts="), ["100", "50", "7", "157"]);
    insta::assert_snapshot!(three_seconds(false));
}

#[test]
fn checks_are_bad_only_where_every_post_was_seen() {
    for (late, receives) in [(false, "BAD"), (true, "-")] {
        let mut fixture = Fixture::new(1);
        edit(&mut fixture.world.ias, fixtures::IA).unwrap().late = late;
        fixture.activity(0).counters.add(EpCounter::RecvCompletions, 10);
        let line = printed(|out| Lines::new(false).write_interval(out, &fixture.tick()));
        assert_eq!([field(&line, "recv_check="), field(&line, "sum_check=")], [[receives], ["BAD"]]);
    }
}

#[test]
fn the_range_of_windows_is_unknown_if_that_of_any_qp_is() {
    for (busy, window) in [(Some(9), "0..9^9"), (None, "-")] {
        let mut fixture = Fixture::new(3);
        for level in [EpCounter::SendWindow, EpCounter::SendWindowMax] {
            fixture.activity(1).counters.set(level, busy);
        }
        let line = printed(|out| Lines::new(false).write_interval(out, &fixture.tick()));
        assert_eq!(field(&line, "window="), [window]);
    }
}

#[test]
fn news_is_told_once() {
    let report = Report { recent_cost_ns: Some(300_000_000), ..troubled() };
    let mut lines = Lines::new(false);
    let news = printed(|out| lines.write_news(out, &report));
    assert!(
        ["peer-lost", "late", "30% of a core", "--engine inline"].iter().all(|part| news.contains(part)),
        "{news}"
    );
    assert_eq!(printed(|out| lines.write_news(out, &report)), "");
}

#[test]
fn a_finding_is_news_again_if_it_is_graver_or_comes_back_later() {
    let (mut report, mut lines) = (troubled(), Lines::new(false));
    let mut is_told = |severity, at_s| {
        (report.findings[0].severity, report.findings[0].time_ns) = (severity, at_s * SECOND_NS);
        printed(|out| lines.write_news(out, &report)).contains("peer-lost")
    };
    use Severity::{Error, Warning};
    let told =
        [(Warning, 0), (Warning, 5), (Error, 5), (Warning, 5), (Error, 70)].map(|(how, at)| is_told(how, at));
    assert_eq!(told, [true, false, true, false, true]);
}

#[test]
fn the_counter_reference_is_current() {
    fixtures::assert_page_is_current("counters.md", &catalogue::markdown());
}

#[test]
fn the_list_of_gaps_is_current() {
    let rows: String = GapKind::ALL.iter().map(|(id, meaning)| format!("| `{id}` | {meaning} |\n")).collect();
    fixtures::assert_page_is_current("health.md", &format!("\n| Gap | Means |\n|---|---|\n{rows}"));
}
