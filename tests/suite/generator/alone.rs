//! One generator, with both ends in its process.

use std::fs;
use std::path::Path;

use rdmatrace_tests::{Cmd, Place, Signal, Suite, Test, assert_counters, cmd, list, on};

use super::{Generator, POSTS, assert_all_arrived, assert_fails, assert_torn_down, sum};

pub fn register(suite: &mut Suite) {
    suite.test("bad_settings_are_named", on::HOST, bad_settings);
    suite.test("settings_beyond_the_device_are_named", on::EVERY_DEVICE, beyond_the_device);
    suite.test("the_ledger_adds_up", on::EVERY_DEVICE, ledger_adds_up);
    suite.test("every_option_carries_checked_data", on::BOTH_KERNELS, every_option);
    suite.test("a_check_fails_where_no_payload_moves", on::CARD, check_fails);
    suite.test("nothing_is_allocated_per_operation", on::CARD, no_allocation);
    suite.test("it_holds_where_asked_and_a_signal_ends_it_well", on::CARD, holds_and_signal);
    suite.test("a_rate_is_never_exceeded", on::CARD, rate);
}

fn bad_settings(t: &Test) {
    let cases = [
        ("--ops put", "the operations are send, "),
        ("--transport ud --ops read", "cannot carry read"),
        ("--size 0", "--size must be"),
        ("--size 9-3", "runs backwards"),
        ("--depth 4 --signal-every 5", "--signal-every must be"),
        ("--qps 1 --threads 2", "--qps must be at least"),
        ("--fault gremlins", "--fault list"),
        ("--fault peer-lost --fault-after 2 -d 1", "less than --duration"),
        ("--listen", "a value is required"),
        ("--listen :9880", "give one of this host's addresses"),
        ("--listen 127.0.0.1 --depth 4", "cannot be used with"),
    ];
    for (options, expected) in cases {
        assert_fails(&t.run(&cmd!("rdmatrace-gen {options}")), 2, expected);
    }
    assert_fails(&t.run(&cmd!("rdmatrace-gen --device absent0")), 1, "no RDMA device");
    assert_fails(&t.run(&cmd!("rdmatrace-gen --ledger absent/ledger")), 1, "cannot write the ledger");
}

fn beyond_the_device(t: &Test) {
    let devices = format!("--device may be: {}", t.device());
    let cases = [
        ("--device absent0", devices.as_str()),
        ("--port 9", "no port 9"),
        ("--gid-index 200", "no GID at index 200"),
        ("--sges 999", "(max_sge)"),
        ("--qps 9999999", "(max_qp)"),
        ("--qps 5000 --depth 1000", "(max_cqe)"),
        ("--transport ud --size 5000", "(active_mtu)"),
        ("--inline 99999", "--inline 99999"),
    ];
    for (options, expected) in cases {
        assert_fails(&t.run(&cmd!("rdmatrace-gen -n 1 {options}")), 1, expected);
    }
}

fn ledger_adds_up(t: &Test) {
    for api in ["classic", "extended"] {
        let options =
            format!("--api {api} --ops write-imm -s 100 -n 205 -q 2 --depth 16 --list 7 --signal-every 10");
        let ia = Generator::new(t, &options).run(t);
        let requesters = list(&ia["eps"]).iter().filter(|ep| ep["role"] == "requester");
        for (ep, posts) in requesters.zip([103, 102]) {
            let expected =
                [("post_write_imm", posts), ("post_write_imm_bytes", posts * 100), ("post_signaled", 11)];
            assert_counters(api, &ep["counters"], &expected);
            assert_eq!(ep["latency"]["write"]["count"], 11);
        }
        let expected =
            [("recv_rdma_imm_bytes", 20500), ("post_recv", 205 + 2 * 32), ("connect", 4), ("flushes", 0)];
        assert_counters(api, &ia["totals"], &expected);
        let completions: u64 = list(&ia["evds"]).iter().map(|cq| sum(&cq["counters"], "completions")).sum();
        assert_eq!(completions, 22 + 205);
        assert_torn_down(&ia);
    }
    if t.place == Place::Card {
        let totals =
            |seed: u32| Generator::new(t, &format!("-n 5000 -t 2 --seed {seed}")).run(t)["totals"].take();
        assert!(totals(5) == totals(5) && totals(5) != totals(6), "the seed decides the requests");
    }
}

fn every_option(t: &Test) {
    let cases = [
        ("--list 5 --signal-every 7 --sges 3 --inline 128 -s 1-300,9000", "post_inline"),
        ("--srq --events -t 2 -q 5", "post_read"),
        ("--cm --churn 50", "flushes"),
        ("--transport uc --flush", "flushes"),
        ("--transport ud --srq", "recv_ud"),
    ];
    let libraries = ["".to_owned(), format!("{}/lib", t.rdma_core_65())];
    for (api, library) in
        [("classic", &libraries[0]), ("extended", &libraries[0]), ("extended", &libraries[1])]
    {
        for (options, witness) in cases {
            let mut generator = Generator::new(t, &format!("--check -n 300 --api {api} {options}"));
            generator.command = generator.command.env("LD_LIBRARY_PATH", library);
            let ia = generator.run(t);
            assert_eq!(sum(&ia["totals"], POSTS), 300);
            assert!(sum(&ia["totals"], witness) > 0, "{options} gave no {witness}");
            assert_all_arrived(&ia, &ia);
            assert_torn_down(&ia);
        }
    }
    let crowded = Generator::new(t, "--qps 1000 -n 1000").run(t);
    assert_eq!(sum(&crowded["totals"], POSTS), 1000, "the default depth fits a thousand QPs on one CQ");
}

fn check_fails(t: &Test) {
    for op in ["send", "write", "write-imm", "read", "cmp-swap", "fetch-add"] {
        assert_fails(&t.run(&cmd!("rdmatrace-gen --check -n 10 --ops {op}")), 1, "corrupt payload");
    }
}

/// glibc's libmemusage counts the calls. A thousand times the requests must not take more of them.
fn no_allocation(t: &Test) {
    for options in ["--api classic --list 4 --sges 2", "--api extended --signal-every 3 --inline 100"] {
        let allocations = |count: u32| -> u64 {
            let script = format!(
                "LD_PRELOAD=\"$LD_PRELOAD libmemusage.so\" exec rdmatrace-gen -i 1h -n {count} {options}"
            );
            let summary = t.run(&Cmd::shell(&script)).success().stderr;
            let rows = summary.lines().filter_map(|line| line.split_once("alloc|"));
            let calls = rows.map(|(_, row)| row.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap());
            calls.sum()
        };
        let (few, many) = (allocations(1000), allocations(1_000_000));
        // The last line's numbers vary in length.
        assert!(few > 0 && many <= few + 10, "{options}: {few} allocations grew to {many}");
    }
}

fn holds_and_signal(t: &Test) {
    let [setup, ready, traffic] = ["setup", "ready", "traffic"].map(|name| t.path(name));
    let gates = format!("--wait-before-setup {setup} --ready-file {ready} --wait-before-traffic {traffic}");
    for opened in 0..=2 {
        let generator = Generator::new(t, &format!("{gates} -i 10ms --signal-every 32 --rate 1000"));
        let mut process = t.spawn(&generator.command);
        // The ledger is opened once signals are caught.
        process.wait_until("the ledger", |_| Path::new(&generator.ledger_path).exists());
        if opened > 0 {
            fs::write(&setup, "").unwrap();
            process.wait_for_output("within this process");
            assert!(Path::new(&ready).exists());
        }
        if opened > 1 {
            fs::write(&traffic, "").unwrap();
            process.wait_for_output("latency");
        }
        process.signal(Signal::SIGINT);
        process.wait().success();
        let ia = generator.ia();
        assert_eq!(ia.is_null(), opened == 0, "a device is opened only after the first hold");
        if opened > 0 {
            assert_eq!(sum(&ia["totals"], POSTS) > 0, opened == 2, "requests come only after the second");
            assert_all_arrived(&ia, &ia);
            assert_torn_down(&ia);
        }
    }
}

fn rate(t: &Test) {
    let start = std::time::Instant::now();
    let ia = Generator::new(t, "--rate 1000 -n 300 -t 2 -q 3").run(t);
    assert!(start.elapsed().as_millis() >= 295, "300 requests took {:?}", start.elapsed());
    assert_eq!(sum(&ia["totals"], POSTS), 300);
}
