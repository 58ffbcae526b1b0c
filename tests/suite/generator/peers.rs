//! `--listen` and `--connect`.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use rdmatrace_tests::{Cmd, Signal, Suite, Test, cmd, on};
use serde_json::{Value, json};

use super::{Cable, Generator, POSTS, assert_all_arrived, assert_fails, assert_torn_down, sum};

pub fn register(suite: &mut Suite) {
    suite.test("two_processes_exchange_checked_data", on::BOTH_KERNELS, two_processes);
    suite.test("a_peer_that_vanishes_is_an_error", on::BOTH_KERNELS, vanishing);
    suite.test("a_listener_distrusts_its_peer", on::CARD, distrusted_requester);
    suite.test("a_requester_distrusts_its_listener", on::CARD, distrusted_listener);
}

fn two_processes(t: &Test) {
    let exchange = |ip: &str, wrapper: &str, options: &str| {
        let (listener, process, address) = Generator::listening(t, ip, "");
        let mut requester = Generator::new(t, &format!("--connect {address} --check -n 400 {options}"));
        requester.command = cmd!("env {wrapper}").wrapping(&requester.command);
        let sent = requester.run(t);
        process.wait().success();
        let received = listener.ia();
        assert_eq!((sum(&sent["totals"], POSTS), sum(&received["totals"], POSTS)), (400, 0));
        assert_all_arrived(&sent, &received);
        [&sent, &received].map(|ia| {
            assert_torn_down(ia);
            ia["device"].clone()
        })
    };
    exchange("192.0.2.1", "", "--cm --events -t 2 --churn 100");
    exchange("192.0.2.1", "", "--transport ud --api extended");

    // The requester's TCP connection comes from a namespace of its own. The device is shared between them.
    let script = "set -e; ip netns add away; ip link add name door type veth peer name door netns away
        ip address add 203.0.113.1/24 dev door; ip link set dev door up
        ip -n away address add 203.0.113.2/24 dev door; ip -n away link set dev door up";
    t.run(&Cmd::shell(script)).success();
    exchange("203.0.113.1", "ip netns exec away", "");
    t.run(&cmd!("ip netns delete away")).success();

    let _cable = Cable::lay(t);
    let [near, far] = Cable::DEVICES;
    let devices = exchange(Cable::FAR_IP, "", &format!("--device {near} --size 1-20000"));
    assert_eq!(devices, [near, far], "the listener takes the port that has its address");
}

fn vanishing(t: &Test) {
    // A stopped process stands for a host that has lost power: nothing closes its socket.
    let cases = [(Signal::SIGKILL, "--ops write"), (Signal::SIGSTOP, "--transport ud")];
    for ((signal, options), victim) in cases.into_iter().flat_map(|case| [(case, 0), (case, 1)]) {
        let timeout =
            |end: usize| if end != victim && signal == Signal::SIGSTOP { "--timeout 3" } else { "" };
        let (_, listener, address) = Generator::listening(t, "192.0.2.1", timeout(0));
        let mut requester =
            t.spawn(&cmd!("rdmatrace-gen --connect {address} -r 200 -i 50ms {options} {}", timeout(1)));
        requester.wait_for_output("latency");
        let mut ends = vec![listener, requester];
        ends.remove(victim).signal(signal);
        assert_fails(&ends.remove(0).wait(), 1, "has gone");
    }
}

/// What a well-behaved requester would announce, with some settings changed.
fn lane(connections: u32, changes: Value) -> Value {
    let mut workload = json!({
        "ops": [{ "op": "Send", "weight": 1 }], "sizes": [{ "least": 64, "most": 64 }], "transport": "RC", "api": "Classic",
        "depth": 4, "list": 1, "signal_every": 1, "inline": 0, "sges": 1, "seed": 1,
        "srq": false, "events": false, "cm": false, "check": false, "flush": false,
    });
    workload.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    json!({ "workload": workload, "connections": connections, "paced": true })
}

fn distrusted_requester(t: &Test) {
    let hello =
        |version: u32, lanes: u32| json!({ "rdmatrace_gen": version, "run": 1, "lanes": lanes, "cm": false });
    let (sound, create) = (lane(1, json!({})), json!({ "Create": { "defect": null } }));
    let huge = json!({ "sizes": [{ "least": 1, "most": 1 << 30 }], "check": true });
    let cases = [
        (vec![], "did not answer|has gone"),
        (vec![json!("GET / \u{1b}[2J")], "is not an rdmatrace gen"),
        (vec![json!("x".repeat(20_000))], "a line of over"),
        (vec![hello(99, 1)], "run the same release"),
        (vec![hello(1, u32::MAX)], "threads"),
        (vec![hello(1, 1), lane(1, json!({ "depth": 0 }))], "--depth must be"),
        (vec![hello(1, 1), lane(1, json!({ "ops": [] }))], "are refused"),
        (vec![hello(1, 1), lane(1, huge)], "--max-memory"),
        (vec![hello(1, 1), lane(u32::MAX, json!({}))], "--max-memory"),
        (vec![hello(1, 1), sound.clone(), create.clone(), create], "more QPs than it announced"),
        (vec![hello(1, 1), sound.clone(), json!({ "Close": { "qp": 7 } })], "QP 7"),
        (vec![hello(1, 1), sound, json!("Reject")], "did not announce"),
    ];
    for (lines, expected) in cases {
        let (_, listener, address) =
            Generator::listening(t, "127.0.0.1", if lines.is_empty() { "--timeout 1" } else { "" });
        let mut peer = TcpStream::connect(address).unwrap();
        peer.write_all(lines.iter().map(|line| format!("{line}\n")).collect::<String>().as_bytes()).unwrap();
        let ended = listener.wait();
        assert!(
            expected.split('|').any(|text| ended.stderr.contains(text)),
            "no {expected:?} in {:?}",
            ended.stderr
        );
        assert!(ended.status == 1 && !ended.stderr.contains('\u{1b}'));
    }
}

fn distrusted_listener(t: &Test) {
    let connect = |address| -> Cmd { cmd!("rdmatrace-gen --connect {address} -n 1") };
    let cases = [
        (r#"{"Failed":"no\u001b[2J"}"#, "gave up: no?[2J"),
        ("\"Done\"\n\"Done\"", "out of turn"),
        ("SSH-2.0-OpenSSH_9.2", "is not an rdmatrace gen"),
    ];
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    listener.set_nonblocking(true).unwrap();
    for (answer, expected) in cases {
        let requester = t.spawn(&connect(address));
        let (mut peer, _) = t.wait_for_value("the requester to call", || listener.accept().ok());
        writeln!(peer, "{answer}").unwrap();
        assert_fails(&requester.wait(), 1, expected);
    }
    drop(listener);
    assert_fails(&t.run(&connect(address)), 1, "start `rdmatrace gen --listen` there first");
}
