//! `record`, `report` and `replay` on live runs.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rdmatrace_tests::{Cmd, Report, Signal, Suite, Test, cmd, list, on, read_json};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    suite.test("jq_adds_up_the_gains_to_the_ledger", on::CARD, jq);
    suite.test("a_killed_recorder_and_a_full_disk_lose_no_earlier_frame", on::HOST, cut_short);
    suite.test("a_recording_is_the_callers_and_replaces_nothing", on::HOST, ownership);
    suite.test("replay_steps_and_seeks_without_root", on::HOST, replay);
    suite.test("two_ends_report_as_live_and_are_paired", on::NEW_KERNEL, two_ends);
}

const NOBODY: u32 = 65534;

fn report(t: &Test, files: &str) -> Report {
    Report::parse(&t.run(&cmd!("rdmatrace report --format json {files}")).success().stdout)
}

fn shell(t: &Test, script: &str) -> String {
    t.run(&Cmd::shell(script)).success().stdout
}

fn jq(t: &Test) {
    let (file, ledger) = (t.path("piped.jsonl"), t.path("ledger.json"));
    let generator = cmd!("rdmatrace-gen --ops write --rate 4000 --count 2000 --ledger {ledger}");
    let (ended, live) = t.launch(cmd!("rdmatrace record --engine probe -i 20ms -o -"), &generator).wait();
    fs::write(&file, ended.success().stdout).unwrap();
    assert_eq!(report(t, &file).0, live.0);
    let page = fs::read_to_string(t.repository_path("docs/formats.md")).unwrap();
    let program = page.split("jq -n '").nth(1).and_then(|rest| rest.split('\'').next()).unwrap();
    let sums: Value =
        serde_json::from_str(&t.run(&cmd!("jq -n").arg(program).arg(&file)).success().stdout).unwrap();
    let total: u64 = sums.as_object().unwrap().values().map(|sum| sum.as_u64().unwrap()).sum();
    assert_eq!(total, read_json(&ledger)["ias"][0]["totals"]["post_write_bytes"]);
}

fn cut_short(t: &Test) {
    let is_unfinished = |report: &Report| {
        list(&report["health"]["gaps"]).iter().any(|gap| gap["id"] == "recording-unfinished")
    };
    for name in ["a.jsonl", "a.jsonl.zst"] {
        let file = t.path(name);
        let mut recorder = t.attach(cmd!("rdmatrace record -i 10ms -o {file}"), &[]).process;
        let seen_s = t.wait_for_value("a few frames", || {
            let ended = t.run(&cmd!("rdmatrace report --format json {file}"));
            (ended.status == 0)
                .then(|| Report::parse(&ended.stdout)["elapsed_s"].as_f64())?
                .filter(|seen_s| *seen_s > 0.1)
        });
        recorder.signal(Signal::SIGKILL);
        recorder.wait();
        let after = report(t, &file);
        assert!(is_unfinished(&after) && after["elapsed_s"].as_f64() >= Some(seen_s));

        let (disk, copy) = (t.fresh_path("disk"), t.fresh_path(name));
        let size = if name.ends_with("zst") { "4k" } else { "16k" };
        let script = format!(
            "mkdir {disk} && mount -t tmpfs -o size={size} none {disk} || exit 9
             rdmatrace record -i 10ms -o {disk}/{name}; status=$?; cp {disk}/{name} {copy}; exit $status"
        );
        let ended = t.run(&cmd!("unshare --mount").wrapping(&Cmd::shell(&script)));
        assert!(ended.status == 1 && ended.stderr.contains("No space left"), "{}", ended.stderr);
        let after = report(t, &copy);
        assert!(is_unfinished(&after) && after["elapsed_s"].as_f64() > Some(0.1));
    }
}

fn ownership(t: &Test) {
    let file = t.path("mine.zst");
    let record = |options: &str| {
        let command = cmd!("rdmatrace record -d 50ms -o {file} {options}");
        t.run(&cmd!("env SUDO_UID={NOBODY} SUDO_GID={NOBODY}").wrapping(&command))
    };
    record("").success();
    let (owner, first) = (fs::metadata(&file).unwrap(), fs::read(&file).unwrap());
    assert_eq!((owner.uid(), owner.gid(), owner.mode() & 0o777), (NOBODY, NOBODY, 0o600));
    assert!(record("").stderr.contains("--force"));
    assert_ne!(record("--force -- /no/such/program").status, 0);
    assert_eq!(fs::read(&file).unwrap(), first);
    record("--force").success();
    assert_ne!(fs::read(&file).unwrap(), first);
    assert!(shell(t, &format!("zstd -dc {file} | jq -r .last")).ends_with("true\n"));
}

fn replay(t: &Test) {
    let (file, program) = (t.path("v1.jsonl.zst"), t.path("rdmatrace"));
    let stored = t.repository_path("rdmatrace/tests/recordings/v1/run.jsonl.zst");
    let copies = format!("cp {} {file}; cp $(command -v rdmatrace) {program}", stored.display());
    shell(t, &format!("set -e; {copies}; chmod -R a+rX {}", t.path("")));
    let frames = shell(t, &format!("zstd -dc {file}")).lines().count() - 1;
    let terminal = t.terminal(140, 40);
    let as_nobody =
        cmd!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups {program} replay --paused {file}");
    let process = terminal.spawn(&as_nobody);
    let [last, before_last] = [frames, frames - 1].map(|frame| format!("frame {frame} "));
    let steps = [("", "frame 1 "), ("..", "frame 3 "), (",", "frame 2 "), (">", &last), (",", &before_last)];
    for (keys, position) in steps.into_iter().chain([("<", "frame 1 "), ("+++ ", &last), ("3", "RC")]) {
        terminal.press(keys);
        terminal.wait_to_show(position);
    }
    terminal.press("q");
    process.wait().success();
}

/// Each end has a recorder, a host name and a start of its own, and one's clock is then set an hour ahead.
fn two_ends(t: &Test) {
    let [near, far, ready, ledger] =
        ["near.jsonl.zst", "far.jsonl", "listening", "ledger.json"].map(|name| t.path(name));
    let listener = cmd!("rdmatrace-gen --listen 192.0.2.1:0 --ready-file {ready}");
    let responder = t.launch(cmd!("rdmatrace record --engine probe -i 200ms -o {far}"), &listener);
    let address = t.wait_for_value("the listener", || {
        fs::read_to_string(&ready).ok().filter(|text| text.ends_with('\n'))
    });
    let options = "--qps 3 --count 300 --rate 200 --fault recv-too-small --fault-after 300ms";
    let generator = cmd!("rdmatrace-gen --connect {address} {options} --ledger {ledger}");
    let requester = t.launch(cmd!("rdmatrace record --engine probe -i 200ms -o {near}"), &generator).finish();
    let responder = responder.finish();
    assert_eq!((report(t, &near).0, report(t, &far).0), (requester.0, responder.0));

    let text = fs::read_to_string(&far).unwrap();
    let (header, frames) = text.split_once('\n').unwrap();
    let mut header: Value = serde_json::from_str(header).unwrap();
    header["host"] = "far".into();
    header["started_unix_ns"] = (header["started_unix_ns"].as_u64().unwrap() + 3_600_000_000_000).into();
    fs::write(&far, format!("{header}\n{frames}")).unwrap();

    let (both, ledger) = (report(t, &format!("{near} {far}")), read_json(&ledger));
    let fleet = &both["fleet"];
    assert_eq!((list(&fleet["connections"]).len(), &fleet["unpaired"]), (4, &0.into()), "{fleet:#}");
    let flow = list(&fleet["flows"]).iter().find(|flow| flow["from"]["pid"] == ledger["pid"]).unwrap();
    assert_eq!(flow["to"]["host"], "far");
    assert_eq!(flow["read_bytes"], ledger["ias"][0]["totals"]["post_read_bytes"]);
    let failure =
        list(&fleet["failures"]).iter().find(|it| it["end"]["qp_num"] == ledger["fault"]["qp_num"]).unwrap();
    assert_eq!(failure["other_end"]["qp_num"], ledger["fault"]["peer_qp_num"]);
    assert_eq!([&failure["end"], &failure["other_end"]].map(|end| &end["first_error"]["status"]), [11, 2]);
}
