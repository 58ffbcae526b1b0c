//! Connections and asynchronous errors, against what the programs' sources imply and the port's own counters.

use std::fs;
use std::time::Duration;

use rdmatrace_tests::{
    Cmd, Counts, Process, Report, Signal, Suite, Test, assert_counters, cmd, counter, list, on,
};
use serde_json::Value;

pub fn register(suite: &mut Suite) {
    suite.test("each_process_has_its_own_messages", on::BOTH_KERNELS, own_messages);
    suite.test("failures_name_their_cause", on::BOTH_KERNELS, failures);
    suite.test("a_brief_grandchild_is_ours_and_a_stranger_is_not", on::BOTH_KERNELS, grandchild);
    suite.test("an_older_connection_ends_after_its_process", on::BOTH_KERNELS, older_connection);
    suite.test("a_port_error_reaches_each_user", on::BOTH_KERNELS, port_error);
    suite.test("without_the_probes_the_rest_works", on::CARD, without_probes);
    suite.test("nothing_stays_after_sigkill", on::BOTH_KERNELS, nothing_stays);
    suite.test("the_modules_can_be_unloaded_and_are_probed_again", on::BOTH_KERNELS, modules_return);
    suite.test("silent_peers_time_out", on::BOTH_KERNELS, silence).long(Duration::from_secs(400));
    suite.each_engine("qps_and_cqs_have_their_share", on::BOTH_KERNELS, |t, engine| shares(t, engine.stat()));
}

/// Every table that a test here holds a process to.
pub const EXPECTED: &[&Counts] = &[
    ACTIVE,
    PASSIVE,
    LISTENER,
    ENDS,
    IS_ENDED,
    ASKS_FOR_ADDRESS,
    GRANTS_ADDRESS,
    NOBODY_LISTENS,
    REJECTS,
    KEPT_WAITING,
    OVERRUN_LISTENER,
    UNRESOLVED,
    PORT_ERROR,
    CQ_OVERRUN,
    UNANSWERED,
    KEPT_WAITING_LONG,
    CLIENT_QP,
    CLIENT_CQ,
];

const HERE: &str = "192.0.2.1";
const UDADDY_PORT: u16 = 7174;

// For each connection.
const ACTIVE: &Counts = &[("cm_req_tx", 1), ("cm_rep_rx", 1), ("cm_rtu_tx", 1), ("cm_active_est", 1)];
const PASSIVE: &Counts = &[
    ("cm_req_rx", 1),
    ("cm_rep_tx", 1),
    ("cm_rtu_rx", 1),
    ("cm_passive_est", 1),
    ("conn_requests", 1),
    ("conn_accepted", 1),
];
const ENDS: &Counts = &[("cm_dreq_tx", 1), ("cm_drep_rx", 1)];
const IS_ENDED: &Counts = &[("cm_dreq_rx", 1), ("cm_drep_tx", 1)];
const ASKS_FOR_ADDRESS: &Counts = &[("cm_ah_req_tx", 1), ("cm_ah_resolved", 1)];
const GRANTS_ADDRESS: &Counts =
    &[("cm_ah_req_rx", 1), ("cm_ah_resolved", 1), ("conn_requests", 1), ("conn_accepted", 1)];

const LISTENER: &Counts = &[("listen", 1), ("cm_listen", 1), ("listen_free", 1)];
const NOBODY_LISTENS: &Counts = &[("cm_req_tx", 1), ("cm_err_rej_rx", 1), ("cm_err_refused", 1)];
/// The generator plays both sides, and lets the kernel pick the port.
const REJECTS: &Counts = &[
    ("listen_any", 1),
    ("cm_listen", 1),
    ("listen_free", 1),
    ("cm_req_tx", 1),
    ("cm_req_rx", 1),
    ("conn_requests", 1),
    ("conn_rejected", 1),
    ("cm_user_rej_tx", 1),
    ("cm_user_rej_rx", 1),
];
/// A client that is told to wait, and is then killed.
const KEPT_WAITING: &Counts = &[("cm_req_tx", 1), ("cm_mra_rx", 1), ("cm_err_rej_tx", 1)];
/// A stopped listener with room for three such clients. The count of the requests that it drops is apart.
const OVERRUN_LISTENER: &Counts =
    &[("cm_mra_tx", 3), ("cm_err_rej_rx", 3), ("cm_err_reset", 3), ("cm_err_req_fullq", 1)];
const UNRESOLVED: &Counts = &[("cm_err", 1), ("cm_err_timeout", 1)];
const UNANSWERED: &Counts = &[("cm_req_tx", 1), ("cm_err", 1), ("cm_err_timeout", 1)];
/// A client that is told to wait a second time, when its first wait has run out.
const KEPT_WAITING_LONG: &Counts =
    &[("cm_req_tx", 1), ("cm_mra_rx", 1), ("cm_err_unexpected", 1), ("cm_err_rej_tx", 1)];
const PORT_ERROR: &Counts = &[("async_errors", 1)];
const CQ_OVERRUN: &Counts = &[("async_cq_errors", 1)];
const CLIENT_QP: &Counts = &[("connect", 1), ("disconnect", 1)];
/// The reply, and the disconnect.
const CLIENT_CQ: &Counts = &[("cm_events", 2)];

/// Fails unless the process's counters from the kernel are the sum of `parts`, each so many times, and else zero.
#[track_caller]
fn assert_exactly(report: &Report, pid: u32, parts: &[(u64, &Counts)]) {
    // librdmacm opens every device, so a dump may catch the process with an idle IA on another.
    let ias = list(&report.process(pid)["ias"]).iter().map(|ia| &ia["counters"]);
    let is_from_kernel = |name: &&str| {
        ["listen", "conn_", "cm_", "async_"].iter().any(|start| name.starts_with(start))
            && *name != "cm_req_fullq_poll"
    };
    let sum = |name: &str| -> u64 {
        let of = |counts: &Counts| counts.iter().find(|count| count.0 == name).map_or(0, |count| count.1);
        parts.iter().map(|(times, counts)| times * of(counts)).sum()
    };
    let has_counts = |counters: &&Value| {
        let counts = counters.as_object().expect("counters are a map");
        counts.iter().any(|(name, value)| is_from_kernel(&name.as_str()) && value.as_u64() > Some(0))
    };
    let [counters] = ias.filter(has_counts).collect::<Vec<_>>()[..] else {
        panic!("{pid} has not one IA with counts")
    };
    let names = counters.as_object().expect("counters are a map").keys().map(String::as_str);
    let expected: Vec<_> = names.filter(is_from_kernel).map(|name| (name, sum(name))).collect();
    assert_counters(&format!("{} {pid}", report.process(pid)["comm"]), counters, &expected);
}

fn events<'a>(report: &'a Report, pid: u32, kind: &str) -> Vec<&'a Value> {
    list(&report["events"]).iter().filter(|event| event["pid"] == pid && event["kind"] == kind).collect()
}

/// The process's last connection event, once its steps are seen to be `steps`.
#[track_caller]
fn last_step<'a>(report: &'a Report, pid: u32, steps: &[&str]) -> &'a Value {
    let events = events(report, pid, "connection");
    assert_eq!(
        events.iter().map(|event| &event["step"]).collect::<Vec<_>>(),
        steps.iter().collect::<Vec<_>>()
    );
    events[events.len() - 1]
}

fn port_counter(file: &str) -> u64 {
    let path = format!("/sys/class/infiniband/rxe0/ports/1/{file}");
    fs::read_to_string(path).expect("ib_cm is loaded").trim().parse().expect("a counter is a number")
}

/// Gives what a counter of the port has gained since this call.
fn gain(file: &str) -> impl Fn() -> u64 {
    let start = port_counter(file);
    move || port_counter(file) - start
}

fn listen<'t>(t: &'t Test, server: &Cmd, port: u16) -> Process<'t> {
    let process = t.spawn(server);
    t.wait_for_cm_listener(port);
    process
}

fn rping_client(port: u16) -> Cmd {
    cmd!("rping -c -C 3 -a {HERE} -p {port}")
}

fn ended(process: Process) -> u32 {
    let pid = process.pid();
    process.wait();
    pid
}

/// The messages that went through the port, without the repeats.
fn port_messages() -> Vec<(String, u64)> {
    let kinds = ["req", "rep", "rtu", "dreq", "drep"];
    let sides = [("tx", "cm_tx_retries"), ("rx", "cm_rx_duplicates")];
    let count = |kind, (side, repeats)| {
        let all = port_counter(&format!("cm_{side}_msgs/{kind}"));
        (format!("cm_{kind}_{side}"), all.saturating_sub(port_counter(&format!("{repeats}/{kind}"))))
    };
    kinds.into_iter().flat_map(|kind| sides.map(|side| count(kind, side))).collect()
}

fn own_messages(t: &Test) {
    let tracer = t.attach(cmd!("rdmatrace stat"), &[]);
    let before = port_messages();
    let ports = [t.port(), t.port(), t.port(), t.port(), UDADDY_PORT];
    // With their connections. rping's client disconnects, and ucmatose's server. Most listen on every address.
    let pairs = [
        (cmd!("rping -s -C 4 -a {HERE} -p {}", ports[0]), rping_client(ports[0]), 1),
        (cmd!("rping -s -C 4 -a 0.0.0.0 -p {}", ports[1]), rping_client(ports[1]), 1),
        (cmd!("ucmatose -C 2 -c 3 -p {}", ports[2]), cmd!("ucmatose -C 2 -c 3 -s {HERE} -p {}", ports[2]), 3),
        (cmd!("ucmatose -C 2 -c 5 -p {}", ports[3]), cmd!("ucmatose -C 2 -c 5 -s {HERE} -p {}", ports[3]), 5),
        (cmd!("udaddy -C 2 -c 2"), cmd!("udaddy -C 2 -c 2 -s {HERE}"), 2),
    ];
    let servers: Vec<_> = pairs.iter().zip(ports).map(|(pair, port)| listen(t, &pair.0, port)).collect();
    let clients: Vec<_> = pairs.iter().map(|pair| t.spawn(&pair.1)).collect();
    let [clients, servers] = [clients, servers].map(|side| side.into_iter().map(ended).collect::<Vec<_>>());
    let gained = || port_messages().into_iter().zip(&before).map(|((name, now), then)| (name, now - then.1));
    t.wait_for("the port to count every message", || gained().all(|(_, messages)| messages >= 10));
    let report = tracer.interrupt();
    report.assert_no_alarm();

    for (index, (_, _, times)) in pairs.iter().enumerate() {
        let (client, server): (&[_], &[_]) = match index {
            0 | 1 => (&[ACTIVE, ENDS], &[PASSIVE, IS_ENDED]),
            2 | 3 => (&[ACTIVE, IS_ENDED], &[PASSIVE, ENDS]),
            _ => (&[ASKS_FOR_ADDRESS], &[GRANTS_ADDRESS]),
        };
        let each = |parts: &[&'static Counts]| parts.iter().map(|part| (*times, *part)).collect::<Vec<_>>();
        assert_exactly(&report, clients[index], &each(client));
        assert_exactly(&report, servers[index], &[each(server), vec![(1, LISTENER)]].concat());
    }
    for (name, messages) in gained() {
        let of = |pid: &u32| counter(&report.ia(*pid)["counters"], &name);
        assert_eq!(clients.iter().chain(&servers).map(of).sum::<Option<u64>>(), Some(messages), "{name}");
    }

    let client = last_step(&report, clients[1], &["request_sent", "established", "disconnected"]);
    let server = last_step(
        &report,
        servers[1],
        &["listening", "request_received", "established", "peer_disconnected"],
    );
    assert_eq!(client["peer_address"], format!("{HERE}:{}", ports[1]));
    assert_eq!([&client["address"], &client["peer_address"]], [&server["peer_address"], &server["address"]]);
    let [asked, established, _] = events(&report, clients[1], "connection")[..] else { unreachable!() };
    let time_ns = |event: &Value| event["time_ns"].as_u64().expect("an event has a time");
    assert_eq!(established["elapsed_ns"], time_ns(established) - time_ns(asked));
}

/// A second Soft-RoCE device, rxe1, on a link where nobody answers ARP.
struct SecondDevice<'t>(&'t Test);

impl<'t> SecondDevice<'t> {
    fn new(t: &'t Test) -> Self {
        let script =
            "set -e; ip link add quiet arp on up type dummy; ip address add 198.51.100.1/24 dev quiet
                      rdma link add rxe1 type rxe netdev quiet";
        t.run(&Cmd::shell(script)).success();
        Self(t)
    }
}

impl Drop for SecondDevice<'_> {
    fn drop(&mut self) {
        let _ = std::process::Command::new("sh")
            .args(["-c", "rdma link delete rxe1; ip link delete quiet"])
            .status();
    }
}

/// A listener that never takes a request from the kernel.
fn stopped_listener(t: &Test) -> (Process<'_>, u16) {
    let port = t.port();
    let mut server = listen(t, &cmd!("rping -s -a {HERE} -p {port}"), port);
    server.signal(Signal::SIGSTOP);
    (server, port)
}

fn kill(mut process: Process) -> u32 {
    process.signal(Signal::SIGKILL);
    ended(process)
}

fn failures(t: &Test) {
    let _device = SecondDevice::new(t);
    let tracer = t.attach(cmd!("rdmatrace stat"), &[]);
    let [told_to_wait, rejects, requests] = ["cm_rx_msgs/mra", "cm_rx_msgs/rej", "cm_rx_msgs/req"].map(gain);
    let (server, port) = stopped_listener(t);
    // rping's backlog is three.
    let waiting = [(); 3].map(|()| t.spawn(&rping_client(port)));
    let closed_port = t.port();
    let [refused, refused_datagram, rejects_itself, unresolved, overrun] = [
        rping_client(closed_port),
        cmd!("udaddy -s {HERE}"),
        cmd!("rdmatrace-gen --device rxe0 --fault connect-failed-rejected"),
        cmd!("rping -c -I 198.51.100.1 -a 198.51.100.2"),
        cmd!("rdmatrace-gen --device rxe0 --fault cq-overrun"),
    ]
    .map(|command| t.spawn(&command))
    .map(ended);
    t.wait_for("each client to be told to wait", || told_to_wait() == 3);
    let earlier_requests = requests();
    let dropped = t.spawn(&rping_client(port));
    t.wait_for("one request too many", || requests() > earlier_requests);
    kill(dropped);
    let waiting = waiting.map(kill);
    t.wait_for("every reject", || rejects() == 6);
    let server = kill(server);
    let report = tracer.interrupt();

    assert_exactly(&report, refused, &[(1, NOBODY_LISTENS)]);
    let reject = last_step(&report, refused, &["request_sent", "rejected"]);
    assert_eq!(reject["reason"], serde_json::json!({ "code": 8, "name": "INVALID_SERVICE_ID" }));
    assert_eq!(reject["peer_address"], format!("{HERE}:{closed_port}"));
    assert!(reject["qp_num"].is_u64() && reject["device"] == "rxe0", "{reject}");
    assert_exactly(&report, refused_datagram, &[(1, &[("cm_ah_req_tx", 1), ("cm_err_refused", 1)])]);

    assert_exactly(&report, rejects_itself, &[(1, REJECTS)]);
    let steps = ["listening", "request_sent", "request_received", "reject_sent", "rejected"];
    assert_eq!(last_step(&report, rejects_itself, &steps)["reason"]["code"], 28);

    assert_exactly(&report, unresolved, &[(1, UNRESOLVED)]);
    let failure = last_step(&report, unresolved, &["address_failed"]);
    assert!(failure["errno"] == 110 && failure["device"] == "rxe1", "{failure}");

    waiting.iter().for_each(|pid| assert_exactly(&report, *pid, &[(1, KEPT_WAITING)]));
    // On a slow machine the last client may have asked again before it was killed.
    let drops = requests() - earlier_requests;
    let each_request = &[("cm_req_rx", 1), ("conn_requests", 1)];
    let more_drops = (drops - 1, &[("cm_err_req_fullq", 1)][..]);
    assert_exactly(
        &report,
        server,
        &[(1, LISTENER), (1, OVERRUN_LISTENER), (3 + drops, each_request), more_drops],
    );

    assert_exactly(&report, overrun, &[(1, CQ_OVERRUN)]);
    assert_eq!(events(&report, overrun, "async_error")[0]["event"], "CQ_ERR");
}

fn silence(t: &Test) {
    let tracer = t.attach(cmd!("rdmatrace stat"), &[]);
    let told_to_wait = gain("cm_rx_msgs/mra");
    let (_server, port) = stopped_listener(t);
    let (waiting, unanswered) = (t.spawn(&rping_client(port)), t.spawn(&cmd!("rping -c -a 192.0.2.2")));
    t.wait_for("the client to be told to wait twice", || told_to_wait() == 2);
    let (waiting, unanswered) = (kill(waiting), ended(unanswered));
    let report = tracer.interrupt();
    assert_exactly(&report, waiting, &[(1, KEPT_WAITING_LONG)]);
    assert_exactly(&report, unanswered, &[(1, UNANSWERED)]);
    // The kernel tries 16 times, for at least 4.096 µs times 2^20 each.
    let elapsed_ns = last_step(&report, unanswered, &["request_sent", "timed_out"])["elapsed_ns"].as_u64();
    assert!(elapsed_ns > Some(16 * 4_000_000_000), "{elapsed_ns:?}");
}

/// The only frames are the first and the last, so both clients have gone before the tracer hears of them.
fn grandchild(t: &Test) {
    let client = rping_client(t.port());
    let script = Cmd::shell(&format!("read -r; (sh -c 'echo pid $$; exec {client}'; true); true"));
    let mut tracer = t.launch(cmd!("rdmatrace stat --engine passive --interval 10m"), &script);
    t.run(&client);
    tracer.process.tell("go");
    let (ended, report) = tracer.wait();
    let pid = ended
        .stdout
        .lines()
        .find_map(|line| line.strip_prefix("pid ")?.parse().ok())
        .expect("it says its pid");
    assert_eq!(report.rdma_pids(), [pid]);
    assert!(report.process(pid)["comm"] == "rping" && report.process(pid)["exited"] == true);
    assert_exactly(&report, pid, &[(1, NOBODY_LISTENS)]);
}

/// The first that the tracer hears of the server is a message, and the client's last comes after its exit.
fn older_connection(t: &Test) {
    let port = t.port();
    let mut server = listen(t, &cmd!("rping -s -a {HERE} -p {port}"), port);
    let mut client = t.spawn(&cmd!("stdbuf -oL rping -c -v -a {HERE} -p {port}"));
    client.wait_for_output("ping data");
    server.signal(Signal::SIGSTOP);
    let tracer = t.attach(cmd!("rdmatrace stat"), &[]);
    let [requests, replies] = ["cm_rx_msgs/dreq", "cm_rx_msgs/drep"].map(gain);
    let client = kill(client);
    t.wait_for("the disconnect request", || requests() > 0);
    let server = kill(server);
    t.wait_for("its reply", || replies() > 0);
    let report = tracer.interrupt();
    assert_exactly(&report, client, &[(1, ENDS)]);
    assert_exactly(&report, server, &[(1, IS_ENDED), (1, &[("listen_free", 1)])]);
    assert!(last_step(&report, server, &["peer_disconnected"])["elapsed_ns"].is_null());
}

fn port_error(t: &Test) {
    let device = SecondDevice::new(t);
    let [mut reads, mut does_not_read, mut elsewhere] =
        ["rxe1", "rxe1", "rxe0"].map(|device| t.spawn(&cmd!("stdbuf -oL ibv_asyncwatch -d {device}")));
    [&mut reads, &mut does_not_read, &mut elsewhere]
        .into_iter()
        .for_each(|user| user.wait_for_output("async event FD"));
    does_not_read.signal(Signal::SIGSTOP);
    let tracer = t.attach(cmd!("rdmatrace stat"), &[]);
    device.0.run(&cmd!("ip link set quiet down")).success();
    reads.wait_for_output("IBV_EVENT_PORT_ERR");
    let errors = reads.output.stdout().matches("IBV_EVENT_PORT_ERR").count() as u64;
    let report = tracer.interrupt();
    for pid in [reads, does_not_read].map(kill) {
        assert_exactly(&report, pid, &[(errors, PORT_ERROR)]);
        assert_eq!(events(&report, pid, "async_error")[0]["event"], "PORT_ERR");
    }
    assert_eq!(events(&report, elsewhere.pid(), "async_error").len(), 0);
}

fn shares(t: &Test, tracer: Cmd) {
    let port = t.port();
    let script = format!(
        "ucmatose -C 2 -p {port} & read -r; ucmatose -C 2 -s {HERE} -p {port}; wait
                          rdmatrace-gen --fault cq-overrun; true"
    );
    let mut tracer = t.launch(tracer, &Cmd::shell(&script));
    t.wait_for_cm_listener(port);
    tracer.process.tell("go");
    let report = tracer.finish();
    let mut pids = report.rdma_pids();
    pids.sort_unstable();
    let [server, client] = [pids[0], pids[1]].map(|pid| &report.ia(pid)["eps"][0]);
    assert_counters("the client's QP", &client["counters"], CLIENT_QP);
    assert_counters("the server's QP", &server["counters"], &[("connect", 0), ("disconnect", 1)]);
    assert_eq!(client["settings"]["peer_address"], format!("{HERE}:{port}"));
    assert_eq!(client["settings"]["address"], server["settings"]["peer_address"]);
    assert!(client["closed_ns"].is_u64() && server["closed_ns"].is_u64());
    assert_eq!(
        last_step(&report, pids[1], &["request_sent", "established", "peer_disconnected"])["object"],
        client["id"]
    );
    let evds = list(&report.ia(pids[1])["evds"]);
    assert_eq!(evds.len(), 2, "ucmatose has a CQ for each direction");
    evds.iter().for_each(|evd| assert_counters("the client's CQ", &evd["counters"], CLIENT_CQ));

    let overrun = events(&report, pids[2], "async_error")[0];
    assert!(list(&report.ia(pids[2])["evds"]).iter().any(|evd| evd["id"] == overrun["object"]), "{overrun}");
}

fn without_probes(t: &Test) {
    let report = t.launch(cmd!("rdmatrace stat --engine probe"), &cmd!("rdmatrace-gen --count 10")).finish();
    report.assert_complete();
    let counters = &report.only_ia()["counters"];
    assert_eq!(
        ["cm_req_tx", "async_errors", "pd_alloc"].map(|name| counter(counters, name)),
        [None, None, Some(1)]
    );
    report.assert_gap("kernel-probes");
}

fn nothing_stays(t: &Test) {
    let kprobes = || fs::read_to_string("/sys/kernel/debug/kprobes/list").expect("debugfs is mounted");
    t.wait_for("earlier tests' kprobes to go", || kprobes().is_empty());
    let tracer = t.attach(cmd!("rdmatrace stat"), &[]);
    assert!(kprobes().contains("cm_recv_handler"));
    kill(tracer.process);
    t.wait_for("the probes to go", || kprobes().is_empty());
}

/// As `openibd restart` does. A dump holds ib_core for a moment, so that may take a second try.
fn modules_return(t: &Test) {
    let mut tracer = t.attach(cmd!("rdmatrace stat --interval 200ms"), &[]);
    let restart = "set -e; loaded=$(grep -oE '^(ib|iw|rdma)_[a-z]+' /proc/modules); rdma link delete rxe0
        rmmod $(grep -vx ib_core <<<$loaded); rmmod ib_core || rmmod ib_core || rmmod ib_core
        for module in $(tac <<<$loaded); do modprobe $module; done; rdma link add rxe0 type rxe netdev eth0";
    t.run(&Cmd::shell(restart)).success();
    // The frame that first shows the device again is made after every module has come, and so after the probes have.
    tracer.process.wait_until("the device to return", |output| {
        let text = output.stdout();
        text.rsplit_once(" REMOVED ").is_some_and(|(_, after)| after.contains("rxe0/1 ACTIVE"))
    });
    let client = ended(t.spawn(&rping_client(t.port())));
    let report = tracer.interrupt();
    assert_exactly(&report, client, &[(1, NOBODY_LISTENS)]);
    report.assert_gap("kernel-events-lost");
}
