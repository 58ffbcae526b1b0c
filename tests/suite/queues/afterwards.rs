//! Trouble that began before anyone looked.

use std::fs;

use rdmatrace_tests::{Cmd, Nccl, Place, Report, Suite, Test, cmd, ep, list, on, read_json};
use serde_json::Value;

use super::{Gates, dump, dump_command, set_up};

pub fn register(suite: &mut Suite) {
    suite.test("dump_names_each_fault_that_left_its_evidence", on::EVERY_DEVICE, faults);
    suite.test("dump_names_the_request_that_a_paused_card_holds", on::CARD, paused_card);
    suite.test("dump_has_the_peer_and_the_settings_of_a_qp", on::BOTH_KERNELS, settings);
    suite.test("dump_passes_over_the_copies_in_a_forked_child", on::CARD, forked_child);
    suite.test("dump_needs_no_root", on::CARD, without_root);
    suite.test("dump_of_a_ring_that_waits_for_a_rank_blames_no_card", on::CARD, stopped_rank);
}

/// The generator's faults that leave a request or a completion behind, and the opcode of that request.
const FAULTS: [(&str, &str); 10] = [
    ("peer-unreachable", "write"),
    ("peer-lost", "write"),
    ("receiver-not-ready-stall", "send"),
    ("stalled-unpolled", "write"),
    ("remote-access-right", "write"),
    ("remote-access-overrun", "write"),
    ("remote-access-rkey", "write"),
    ("local-protection-lkey", "read"),
    ("local-protection-overrun", "read"),
    ("recv-too-small", "send"),
];

/// The request that `qp` failed on, or else waits for.
fn culprit(qp: &Value) -> &Value {
    Some(&qp["trouble"]["first_error"]["request"]).filter(|it| !it.is_null()).unwrap_or(&qp["waiting"])
}

fn faults(t: &Test) {
    let gates = Gates::new(t);
    gates.open_traffic();
    let mut runs = FAULTS.map(|(name, opcode)| {
        let ledger = t.fresh_path("ledger");
        let generator = cmd!("rdmatrace-gen --fault {name} --ledger {ledger} {}", gates.options());
        (t.spawn(&t.fabric().join(generator)), name, opcode, ledger)
    });
    runs.iter_mut().for_each(|(process, name, ..)| process.wait_for_output(name));
    let report = dump(t, &runs.each_ref().map(|(process, ..)| process.pid()));
    gates.open_teardown();

    let mut wrong = Vec::new();
    for (process, name, opcode, ledger) in runs {
        let pid = process.pid();
        process.wait().success();
        let fault = &read_json(ledger)["fault"];
        let found: Vec<&Value> = list(&report["findings"]).iter().filter(|it| it["pid"] == pid).collect();
        let request = culprit(ep(report.ia(pid), fault["qp_num"].as_u64().unwrap()));
        // The stand-in card has no netlink to name the peer, whose empty queue is the proof.
        let is_guess = |it: &Value| {
            (t.place, name) == (Place::Card, "receiver-not-ready-stall")
                && it["summary"].as_str().unwrap().contains("has no receive posted")
        };
        let is_named =
            |it: &&Value| (it["id"] == fault["finding"] || is_guess(it)) && it["qp_num"] == fault["qp_num"];
        let is_whole = request["opcode"] == opcode
            && request["length"].as_u64() > Some(0)
            && request["address"].as_u64() > Some(0)
            && (opcode == "send" || request["remote_address"].as_u64() > Some(0));
        if !found.iter().any(is_named) || !is_whole {
            wrong.push(format!("{name}: wanted {fault}, found {request} and {found:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

/// perftest prints the address and the key that it is given.
fn paused_card(t: &Test) {
    let fabric = t.fabric();
    fabric.pause();
    let (server, client, relay) =
        t.pair(&cmd!("stdbuf -oL ib_write_bw -d {} -F -s 4242 -t 20 -Q 1", t.device()));
    let [_server, mut client] = [server, client].map(|command| t.spawn(&fabric.join(command)));
    relay.release();
    client.wait_for_output("#bytes");
    let said = client.output.stdout();
    let remote = said.lines().find(|line| line.contains("remote address")).unwrap();
    let [rkey, address] = ["RKey 0x", "VAddr 0x"].map(|label| {
        let digits = remote.split_once(label).unwrap().1.split_whitespace().next().unwrap();
        u64::from_str_radix(digits, 16).unwrap()
    });
    let report = t.wait_for_value("the stall", || {
        Some(dump(t, &[client.pid()])).filter(|report| !report.findings("stalled").is_empty())
    });
    let qp = &report.only_ia()["eps"][0];
    let request = &qp["waiting"];
    assert_eq!((&request["opcode"], &request["length"]), (&"write".into(), &4242.into()));
    assert_eq!((&request["rkey"], &request["remote_address"]), (&rkey.into(), &address.into()));
    assert_eq!(qp["counters"]["send_window"], 20);
    assert!(!report.findings("stalled")[0]["summary"].as_str().unwrap().contains("does not poll"));
}

/// The values are those of perftest's options, and its own fixed ones.
fn settings(t: &Test) {
    let program = cmd!(
        "stdbuf -oL ib_write_bw -d {} -F -x 1 -m 512 -u 17 --tclass 32 -t 2 -Q 1 -s 64 -D 200",
        t.device()
    );
    let (server, client, relay) = t.pair(&program);
    let [_server, mut client] = [server, client].map(|command| t.spawn(&command));
    relay.release();
    client.wait_for_output("#bytes");
    let report = dump(t, &[client.pid()]);
    let found = &report.only_ia()["eps"][0]["settings"];
    let names = ["path_mtu_bytes", "timeout", "retry_cnt", "rnr_retry", "gid_index", "traffic_class"];
    assert_eq!(names.map(|name| found[name].as_u64()), [512, 17, 7, 7, 1, 32].map(Some), "{found}");
    assert_eq!([&found["gid"], &found["peer_gid"]], ["::ffff:192.0.2.1"; 2]);
}

/// As a data loader is forked from a rank.
fn forked_child(t: &Test) {
    let (program, source) = (t.path("forking"), t.repository_path("tests/workloads/foreign/forking.c"));
    t.run(&cmd!("cc -o {program}").arg(source.display()).arg("-libverbs")).success();
    let mut parent = t.spawn(&cmd!("{program}"));
    parent.wait_for_output("\n");
    let report = dump(t, &[parent.pid(), parent.output.stdout().trim().parse().unwrap()]);
    assert_eq!((report.rdma_pids(), list(&report.only_ia()["eps"]).len()), (vec![parent.pid()], 1));
}

fn without_root(t: &Test) {
    let as_user = || cmd!("setpriv --reuid 65534 --regid 65534 --clear-groups");
    let (gates, folder) = (Gates::new(t), t.path(""));
    t.run(&cmd!("chmod 777 {folder}")).success();
    // The build may lie where this user cannot reach it.
    let programs = "$(command -v rdmatrace rdmatrace-gen)";
    t.run(&Cmd::shell(&format!("cp {programs} $LD_PRELOAD {folder}"))).success();
    let card =
        fs::read_dir(&folder).unwrap().flatten().find(|it| it.path().extension() == Some("so".as_ref()));
    let own = |command| {
        as_user()
            .wrapping(&command)
            .env("LD_PRELOAD", card.as_ref().unwrap().path().display())
            .env("PATH", format!("{folder}:/usr/bin"))
    };
    let generator = set_up(t, own(cmd!("rdmatrace-gen --qps 1 --ops send --depth 7 {}", gates.options())));
    let report = Report::parse(&t.run(&own(dump_command(&[generator.pid()]))).success().stdout);
    let depths = list(&report.only_ia()["eps"]).iter().filter_map(|qp| qp["counters"]["recv_depth"].as_u64());
    assert!(depths.max() >= Some(7), "{}", report.only_ia());
}

/// The ranks before the stopped one hold receives and nothing else, which is no fault of a queue's.
fn stopped_rank(t: &Test) {
    let fabric = t.fabric();
    let mut ranks = [(0, "--steps 9"), (1, "--stop-at 4"), (2, "--steps 9")]
        .map(|(rank, options)| t.spawn(&t.nccl_rank(&fabric, Nccl::New, rank, 3, options)));
    ranks[1].wait_for_output("stopped");
    let report = dump(t, &ranks.each_ref().map(|rank| rank.pid()));
    report.assert_no_alarm();
    let waits = |qp: &Value| qp["counters"]["recv_depth"].as_u64() > Some(0);
    assert!(list(&report.ia(ranks[2].pid())["eps"]).iter().any(waits), "{}", report.ia(ranks[2].pid()));
}
