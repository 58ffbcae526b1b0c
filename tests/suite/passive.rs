//! What the kernel alone tells: the passive engine, the whole host, and real ports. iproute2's `rdma` is the oracle.

use std::fs;

use rdmatrace_tests::{Cmd, Process, Signal, Suite, Test, assert_counters, cmd, counter, ep, list, on};
use serde_json::{Value, json};

pub fn register(suite: &mut Suite) {
    suite.test("the_target_of_writes_shows_its_packets", on::BOTH_KERNELS, target_of_writes);
    suite.test("an_ordinary_user_sees_the_whole_host", on::BOTH_KERNELS, whole_host);
    suite.test("a_brief_qp_has_its_gid", on::NEW_KERNEL, brief_qp);
    suite.test("devices_come_and_go", on::NEW_KERNEL, devices_come_and_go);
    suite.test("a_device_without_netlink_is_said_in_health", on::CARD, without_netlink);
}

/// What `rdma` lists of one kind for a process.
fn resources(t: &Test, kind: &str, pid: u32) -> Vec<Value> {
    let listed = t.run(&cmd!("rdma -j resource show {kind} pid {pid}")).success().stdout;
    serde_json::from_str(&listed).expect("rdma -j prints JSON")
}

fn gaps(health: &Value) -> Vec<&Value> {
    list(&health["gaps"]).iter().map(|gap| &gap["id"]).collect()
}

fn target_of_writes(t: &Test) {
    let (server, client, relay) = t.pair(&cmd!("ib_write_bw -x 1 -s 8192 -t 4 -Q 1 --run_infinitely"));
    let [server, mut client] = [server, client].map(|command| t.spawn(&command));
    relay.release();
    let [server_pid, client_pid] = [server.pid(), client.pid()];
    let qp = |pid| resources(t, "qp", pid).pop().unwrap_or_default();
    let psn = |pid, name: &str| qp(pid)[name].as_u64();
    // Lets the client write, stops it, and gives the PSN at which both ends come to rest.
    let burst = |client: &mut Process| {
        let start = psn(client_pid, "sq-psn");
        client.signal(Signal::SIGCONT);
        t.wait_for("writes", || psn(client_pid, "sq-psn") != start);
        client.signal(Signal::SIGSTOP);
        let mut before = None;
        t.wait_for_value("the writes to arrive", || {
            let sent = psn(client_pid, "sq-psn");
            sent.filter(|_| std::mem::replace(&mut before, sent) == sent && psn(server_pid, "rq-psn") == sent)
        })
    };
    t.wait_for("the connection", || qp(client_pid)["state"] == "RTS");
    let first = burst(&mut client);
    let tracer = t.attach(cmd!("rdmatrace stat --engine passive"), &[server_pid]);
    let packets = burst(&mut client).wrapping_sub(first) % (1 << 24);
    let report = tracer.interrupt();

    let (ia, truth) = (report.only_ia(), qp(server_pid));
    let target = ep(ia, truth["lqpn"].as_u64().unwrap());
    assert_eq!(
        (&target["packets"]["rx"], &target["packets"]["tx"]),
        (&json!(packets), &json!(0)),
        "{target}"
    );
    assert!(
        target["packets"]["may_have_wrapped"].is_null() && target["packets"]["partial"].is_null(),
        "{target}"
    );
    assert_eq!((&target["state"], &target["settings"]["peer_qp_num"]), (&truth["state"], &truth["rqpn"]));
    assert_eq!(target["visible"], false);
    assert_eq!([counter(&ia["totals"], "post_recv"), counter(&ia["counters"], "qp_create")], [None; 2]);
    let regions = resources(t, "mr", server_pid);
    let bytes = regions.iter().map(|region| region["mrlen"].as_u64().unwrap()).sum();
    let live = [
        ("qp_live", 1),
        ("pd_live", 1),
        ("srq_live", 0),
        ("mr_live", regions.len() as u64),
        ("mr_live_bytes", bytes),
    ];
    assert_counters("the server", &ia["counters"], &live);

    let port = &report["ports"][0];
    assert_eq!(
        (&port["state"], &port["mtu_bytes"], &port["tx_bytes"]),
        (&json!("ACTIVE"), &json!(4096), &Value::Null)
    );
    assert!(port["counters"]["rcvd_pkts"]["delta"].as_u64().unwrap() >= packets, "{port}");
    assert!(
        gaps(&report["health"]).is_empty() && report["health"]["complete"] == false,
        "{}",
        report["health"]
    );
}

fn whole_host(t: &Test) {
    let (port, copy) = (t.port(), t.path("rdmatrace"));
    t.run(&Cmd::shell(&format!("cp $(command -v rdmatrace) {copy}"))).success();
    let as_nobody = cmd!("setpriv --reuid 65534 --regid 65534 --clear-groups {copy} stat");
    let tracer = t.attach(as_nobody, &[]);
    let server = t.spawn(&cmd!("rping -s -a 192.0.2.1 -p {port}"));
    t.wait_for_cm_listener(port);
    let mut client = t.spawn(&cmd!("rping -c -v -a 192.0.2.1 -p {port}"));
    client.wait_for_output("ping data");
    client.signal(Signal::SIGSTOP);
    let report = tracer.interrupt();

    let [served, calling] = [server.pid(), client.pid()].map(|pid| &report.ia(pid)["eps"][0]);
    assert_eq!((&calling["type"], &calling["state"]), (&json!("RC"), &json!("RTS")));
    assert_eq!(calling["settings"]["peer_address"], format!("192.0.2.1:{port}"));
    assert_eq!(calling["settings"]["address"], served["settings"]["peer_address"]);
    assert_eq!(calling["settings"]["peer_qp_num"], served["qp_num"]);
    let kernel = list(&report["processes"]).iter().find(|process| process["comm"] == "ib_core").unwrap();
    assert_eq!((&kernel["pid"], &kernel["ias"][0]["eps"][0]["type"]), (&Value::Null, &json!("GSI")));
    let messages = &report["ports"][0]["counters"];
    assert_eq!([&messages["cm_rx_msgs/req"]["delta"], &messages["cm_rx_msgs/dreq"]["delta"]], [1, 0]);
}

fn devices_come_and_go(t: &Test) {
    let mut tracer = t.attach(cmd!("rdmatrace stat -i 200ms"), &[]);
    let add = "ip link add eth7 type dummy && ip link set eth7 up && rdma link add rxe7 type rxe netdev eth7";
    t.run(&Cmd::shell(add)).success();
    tracer.process.wait_for_output("rxe7/1 ACTIVE");
    t.run(&cmd!("ip link set eth7 down")).success();
    // It may have been seen down before it was first active, too.
    tracer.process.wait_until("the fall", |output| {
        output.stdout().split_once("rxe7/1 ACTIVE").is_some_and(|(_, later)| later.contains("rxe7/1 DOWN"))
    });
    t.run(&Cmd::shell("rdma link delete rxe7 && ip link delete eth7")).success();
    t.wait_for("the device to go", || fs::metadata("/sys/class/infiniband/rxe7").is_err());
    let report = tracer.interrupt();
    let changes = list(&report["events"]).iter().filter(|event| event["kind"] == "port_state");
    let states: Vec<&Value> = changes.map(|event| &event["to"]).collect();
    assert_eq!(states[states.len() - 3..], ["ACTIVE", "DOWN", "REMOVED"]);
}

fn brief_qp(t: &Test) {
    let generator = cmd!("rdmatrace-gen --qps 1 --count 10 --gid-index 1");
    let report = t.launch(cmd!("rdmatrace stat --engine probe -i 1h"), &generator).finish();
    let eps = list(&report.only_ia()["eps"]);
    assert_eq!(eps.len(), 2);
    for ep in eps {
        let seen = [&ep["settings"]["gid"], &ep["settings"]["gid_type"], &ep["visible"]];
        assert_eq!(seen, [&json!("::ffff:192.0.2.1"), &json!("RoCE v2"), &json!(true)]);
    }
}

fn without_netlink(t: &Test) {
    let mut target = t.spawn(&cmd!("verbs-edge classic opcodes"));
    target.wait_for_output("ready");
    let report = t.attach(cmd!("rdmatrace stat --engine passive"), &[target.pid()]).interrupt();
    assert!(gaps(&report["health"]).contains(&&json!("no-netlink")), "{}", report["health"]);
    assert_eq!(report["ports"][0]["device"], t.device());
}
