//! The default engine: every call of a quiet program, and the queues of a hot one.

use std::fs;

use rdmatrace_tests::{
    Cmd, Place, Report, Start, Suite, Test, assert_counters, best, cmd, counter, list, on, read_json,
};

pub fn register(suite: &mut Suite) {
    suite.test("a_quiet_program_is_counted_exactly", on::CARD, quiet);
    for start in Start::BOTH {
        suite.test(
            &format!("a_hot_program_loses_its_probes::{start}"),
            &[Place::Card, Place::Linux6_12],
            move |t| hot(t, start),
        );
    }
    suite.test("each_process_is_judged_alone", on::CARD, side_by_side);
    suite.test("without_the_right_to_probe_it_reads_the_queues", on::HOST, unprivileged);
}

/// The gaps of this id, by their pids.
fn gaps(report: &Report, id: &str) -> Vec<u64> {
    list(&report["health"]["gaps"])
        .iter()
        .filter(|gap| gap["id"] == id)
        .filter_map(|gap| gap["pid"].as_u64())
        .collect()
}

fn quiet(t: &Test) {
    let report = t.launch(cmd!("rdmatrace stat"), &cmd!("verbs-loop post 100")).finish();
    assert_eq!(report["engine"], "auto");
    assert_counters(
        "the program",
        &report.only_ia()["totals"],
        &[("post_write", 100), ("send_completions", 100)],
    );
    report.assert_healthy();
}

fn hot(t: &Test, start: Start) {
    let [ready, go, end, ledger] = ["set-up", "go", "end", "ledger"].map(|name| t.path(name));
    let generator = cmd!(
        "rdmatrace-gen --ops write -s 64 -d 2 --ready-file {ready} --ledger {ledger} \
         --wait-before-traffic {go} --wait-before-teardown {end}"
    );
    let stat = cmd!("rdmatrace stat --interval 50ms");
    let is_set_up = || fs::exists(&ready).unwrap();
    let (mut tracer, mut target) = match start {
        Start::Launched => (t.launch(stat, &generator), None),
        Start::Attached => {
            let target = t.spawn(&generator);
            t.wait_for("the generator", is_set_up);
            (t.attach(stat, &[target.pid()]), Some(target))
        }
    };
    t.wait_for("the generator", is_set_up);
    fs::write(go, "").unwrap();
    target.as_mut().unwrap_or(&mut tracer.process).wait_for_output(" total ");
    tracer.wait_for_hooks(t.device());
    fs::write(end, "").unwrap();
    target.map(|target| target.wait().success());
    let (ended, report) = tracer.wait();

    let counts = ended.stdout.split(' ').filter_map(|word| word.strip_prefix("posts="));
    let counts: Vec<u64> =
        counts.filter_map(|count| count.trim_start_matches(['≥', '~']).parse().ok()).collect();
    assert!(counts.len() > 2 && counts.is_sorted(), "{counts:?}");
    let ids: Vec<_> = list(&report["health"]["gaps"]).iter().map(|gap| gap["id"].as_str().unwrap()).collect();
    assert!(
        ids.contains(&"over-budget") && !ids.contains(&"unwound") && !ids.contains(&"hooked-late"),
        "{ids:?}"
    );
    assert_eq!((&report["health"]["complete"], list(&report["findings"])), (&false.into(), &[][..]));

    let (ia, truth) = (report.only_ia(), &read_json(ledger)["ias"][0]);
    let (posts, true_posts) =
        (counter(&best(ia, "totals"), "posts").unwrap(), counter(&truth["totals"], "post_write").unwrap());
    // Soft-RoCE's index goes round with its ring, so there the count may be a lower bound.
    assert!(
        posts == true_posts || (t.device() == "rxe0" && ia["totals"]["posts"].is_null()),
        "{posts} of {true_posts}"
    );
    assert_eq!(ia["counters"]["qp_destroy"], truth["counters"]["qp_destroy"]);
}

fn side_by_side(t: &Test) {
    let script = "verbs-loop post 20000000 </dev/null & verbs-loop post 100 </dev/null & echo quiet=$!; wait";
    let (ended, report) = t.launch(cmd!("rdmatrace stat"), &Cmd::shell(script)).wait();
    let quiet = ended.stdout.lines().find_map(|line| line.strip_prefix("quiet=")?.parse().ok()).unwrap();
    assert_counters("the quiet one", &report.ia(quiet)["totals"], &[("post_write", 100)]);
    let hot = report.rdma_pids().into_iter().filter(|pid| *pid != quiet).map(u64::from);
    assert_eq!(gaps(&report, "over-budget"), Vec::from_iter(hot));
}

fn unprivileged(t: &Test) {
    let target = t.spawn(&cmd!("cat"));
    let bare = cmd!(
        "setpriv --bounding-set -all --inh-caps -all rdmatrace stat --format json -d 0 --pid {}",
        target.pid()
    );
    let report = Report::parse(&t.run(&bare).success().stdout);
    assert_eq!(report["engine"], "queues");
    report.assert_gap("no-probes");
}
