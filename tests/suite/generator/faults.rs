//! `--fault`, as the verbs library sees it.

use rdmatrace_tests::{Suite, Test, cmd, ep, list, on};

use super::{Cable, Generator, POSTS, assert_all_arrived, sum};

const LIMIT: std::time::Duration = std::time::Duration::from_secs(300);

pub fn register(suite: &mut Suite) {
    suite.test("each_fault_has_its_one_failure", on::BOTH_KERNELS, each_fault).long(LIMIT);
    suite.test("traffic_carries_on_beside_a_fault", on::NEW_KERNEL, beside_traffic);
    suite.test("rail_imbalance_uses_two_ports", on::NEW_KERNEL, two_ports).long(LIMIT);
}

/// What the library must say, by the numbers of verbs.h and errno.h, and how many requests fail or are refused.
fn expected(name: &str) -> (&'static str, u64) {
    match name {
        "peer-unreachable" | "peer-lost" => ("(status 12), then 3 flushed", 1),
        "receiver-not-ready-exhausted" => ("(status 13)", 1),
        "receiver-not-ready-stall" | "stalled-silent-peer" => ("no completion", 0),
        "receiver-not-ready-crawl" => ("8 succeeded", 0),
        "stalled-unpolled" => ("no poll", 0),
        "send-queue-full" | "too-many-sges" | "inline-too-long" => ("(os error ", 1),
        "remote-access-right" | "remote-access-overrun" | "remote-access-rkey" => ("(status 10)", 1),
        "local-protection-lkey" | "local-protection-overrun" => ("(status 4)", 1),
        "recv-too-small" => ("at the receiver, local QP operation error (status 2)", 1),
        "qp-failed" => ("(status 9)", 1),
        "cq-overrun" => ("CQ error", 0),
        "memlock-limit" => ("ibv_reg_mr: Cannot allocate memory", 0),
        "call-failed-gid" => ("(os error 61)", 0),
        "call-failed-depth" => ("(os error 22)", 0),
        "resource-leak-qps" | "resource-leak-regions" => ("calls succeeded", 0),
        "connect-failed-no-listener" => ("REJECTED (status 8)", 0),
        "connect-failed-rejected" => ("REJECTED (status 28)", 0),
        _ => panic!("nothing is expected of {name}"),
    }
}

/// All at once, as most of them only wait. Each runs within one process, and towards a listener.
fn each_fault(t: &Test) {
    let listing = t.run(&cmd!("rdmatrace-gen --fault list")).success().stdout;
    let names = listing.lines().map(|line| line.split(' ').next().unwrap());
    let mut runs = Vec::new();
    for name in names.filter(|name| !["rail-imbalance", "no-rdma"].contains(name)) {
        let (_, listener, address) = Generator::listening(t, "192.0.2.1", "");
        for (options, listener) in
            [(String::new(), None), (format!("--api extended --connect {address}"), Some(listener))]
        {
            let generator = Generator::new(t, &format!("--fault {name} {options}"));
            runs.push((name, t.spawn(&generator.command), generator, listener));
        }
    }
    for (name, process, generator, listener) in runs {
        let (said, failures) = expected(name);
        let output = process.wait().success().stdout;
        assert!(output.lines().count() == 1 && output.contains(said), "{name} printed {output:?}");
        listener.map(|listener| listener.wait().success());

        let (fault, ia) = (&generator.ledger()["fault"], generator.ia());
        assert_eq!(fault["name"], name);
        for ep in list(&ia["eps"]).iter().filter(|ep| ep["role"] == "requester") {
            let own = if ep["qp_num"] == fault["qp_num"] { failures } else { 0 };
            assert_eq!(sum(&ep["counters"], "completion_errors post_refused"), own, "{name}: {ep}");
        }
        assert!(failures == 0 || fault["qp_num"].is_u64(), "{name} names no QP");
    }
}

fn beside_traffic(t: &Test) {
    let generator = Generator::new(t, "--fault remote-access --fault-after 100ms --rate 500 -n 300 --check");
    let ia = generator.run(t);
    let victim = ep(&ia, generator.ledger()["fault"]["qp_num"].as_u64().unwrap());
    for counters in [&victim["counters"], &ia["totals"]] {
        assert_eq!((sum(counters, "completion_errors"), sum(counters, "flushes")), (1, 3));
    }
    assert_eq!(sum(&ia["totals"], POSTS), 300 + 4);
    assert_all_arrived(&ia, &ia);
}

fn two_ports(t: &Test) {
    let _cable = Cable::lay(t);
    let generator = Generator::new(t, "--fault rail-imbalance");
    let busy = sum(&generator.run(t)["totals"], "post_write_bytes");
    assert!(busy > 0 && busy == 10 * sum(&generator.ledger()["ias"][1]["totals"], "post_write_bytes"));
}
