//! The port simulator, beside the real ibsim and as the tracer reads it.

use std::fs::{self, File};

use rdmatrace_tests::{Cmd, Process, Suite, Test, cmd, list, on};
use serde_json::json;

pub fn register(suite: &mut Suite) {
    suite.test("every_field_answers_as_in_ibsim", on::HOST, answers_as_ibsim);
    suite.test("an_incident_shows_in_stat", on::HOST, incident);
    suite.test("a_bad_line_changes_nothing", on::HOST, bad_lines);
    suite.test("a_reader_never_sees_half_a_file", on::HOST, whole_files);
}

/// The attributes and fields that ibsim's help and source name.
fn fields() -> Vec<String> {
    let whole = [
        (
            "PortCounters",
            "SymbolErrorCounter LinkErrorRecoveryCounter LinkDownedCounter PortRcvErrors \
          PortRcvRemotePhysicalErrors PortRcvSwitchRelayErrors PortXmitDiscards PortXmitConstraintErrors \
          PortRcvConstraintErrors LocalLinkIntegrityErrors ExcessiveBufferOverrunErrors VL15Dropped PortXmitData \
          PortRcvData PortXmitPkts PortRcvPkts PortXmitWait",
        ),
        (
            "PortCountersExtended",
            "PortXmitData PortRcvData PortXmitPkts PortRcvPkts PortUnicastXmitPkts \
          PortUnicastRcvPkts PortMultiCastXmitPkts PortMultiCastRcvPkts",
        ),
        (
            "PortRcvErrorDetails",
            "PortLocalPhysicalErrors PortMalformedPacketErrors PortBufferOverrunErrors \
          PortDLIDMappingErrors PortVLMappingErrors PortLoopingErrors",
        ),
        (
            "PortXmitDiscardDetails",
            "PortInactiveDiscards PortNeighborMTUDiscards PortSwLifetimeLimitDiscards \
          PortSwHOQLifetimeLimitDiscards",
        ),
        ("PortOpRcvCounters", "PortOpRcvPkts PortOpRcvData"),
        ("PortFlowCtlCounters", "PortXmitFlowPkts PortRcvFlowPkts"),
    ];
    let by_lane =
        ["PortVLOpPackets", "PortVLOpData", "PortVLXmitFlowCtlUpdateErrors", "PortVLXmitWaitCounters"];
    let whole =
        whole.iter().flat_map(|(name, fields)| fields.split(' ').map(move |field| format!("{name}.{field}")));
    whole
        .chain(by_lane.iter().flat_map(|name| (0..16).map(move |lane| format!("{name}.{name}{lane}"))))
        .collect()
}

const BAD: [&str; 10] = [
    r#""sim9"[1] PortCounters.VL15Dropped=1"#,
    r#""sim0"[3] PortCounters.VL15Dropped=1"#,
    r#""sim0"[0] PortCounters.VL15Dropped=1"#,
    r#""sim0"[1] Nonsense.VL15Dropped=1"#,
    r#""sim0"[1] PortCounters.Nonsense=1"#,
    r#""sim0"[1] PortVLOpData.PortVLOpData16=1"#,
    r#""sim0"[1] PortCounters.VL15Dropped=12x"#,
    r#""sim0"[1] PortCounters.VL15Dropped=08"#,
    r#""sim0"[1] PortCounters.VL15Dropped=18446744073709551616"#,
    r#""sim0"[1] PortCounters.VL15Dropped="#,
];

fn script(lines: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    lines.into_iter().map(|line| format!("PerformanceSet {}\n", line.as_ref())).collect()
}

fn answers_as_ibsim(t: &Test) {
    let values = ["0", "2", " 0x1F", "017", "+300", "70000", "4294967296", "18446744073709551615", "-1"];
    let mut good: Vec<String> = fields()
        .iter()
        .flat_map(|field| values.map(|value| format!(r#""sim0"[2] {field}={value}"#)))
        .collect();
    good.push(r#""sim0"[1] portcounters.vl15dropped = 9"#.to_owned());
    fs::write(t.path("commands"), script(&good) + &script(BAD) + "Quit\n").unwrap();
    fs::write(t.path("net"), "Hca 2 \"sim0\"\n").unwrap();
    let answers = |command: Cmd| -> Vec<String> {
        let input = File::open(t.path("commands")).unwrap();
        let output = t.spawn_with(&command, |native| _ = native.stdin(input)).wait().success().stdout;
        let answer = |line: &str| match line.trim_start_matches("sim> ") {
            refusal if refusal.starts_with("# ") => Some("#".to_owned()),
            line => line.contains("has been set").then(|| line.to_owned()),
        };
        output.lines().filter_map(answer).collect()
    };
    let theirs =
        answers(cmd!("ibsim -s net").env("IBSIM_SOCKNAME", format!("rdmatrace{}", std::process::id())));
    let ours = answers(cmd!("rdmatrace sim tree --ports 2"));
    assert_eq!((theirs.len(), ours.len()), (good.len() + BAD.len(), theirs.len()));
    assert!(theirs[..good.len()].iter().all(|answer| answer != "#"));
    ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
}

fn start<'t>(t: &'t Test, flags: &str) -> Process<'t> {
    let mut sim = t.spawn(&cmd!("rdmatrace sim tree {flags}"));
    sim.wait_for_output("ready");
    sim
}

fn incident(t: &Test) {
    let mut sim = start(t, "--nodes 2");
    let mut tracer = t.attach(cmd!("rdmatrace stat -i 50ms --sysfs-root tree"), &[]);
    sim.tell(&script([
        r#""sim0"[1] PortCounters.SymbolErrorCounter=70000"#,
        r#""sim0"[1] PortCounters.PortRcvErrors=12"#,
        r#""sim0"[1] PortCountersExtended.PortXmitData=5000000000"#,
    ]));
    sim.tell("Rate \"sim1\"[1] PortCountersExtended.PortRcvData=1000000\nPause 100ms\nLinkDown \"sim1\"[1]");
    tracer.process.wait_for_output("sim1/1 DOWN");
    let words = || -> u64 {
        fs::read_to_string(t.path("tree/class/infiniband/sim1/ports/1/counters/port_rcv_data"))
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    };
    let words_when_down = words();
    sim.tell("Pause 50ms");
    sim.wait().success();
    assert!(words_when_down >= 100_000 && words() == words_when_down);

    let report = tracer.interrupt();
    let [first, second] = list(&report["ports"]) else { panic!("two ports") };
    let reading = |name: &str| ["value", "delta", "state"].map(|part| first["counters"][name][part].clone());
    assert_eq!(reading("symbol_error"), [json!(65535), json!(null), json!("saturated")]);
    assert_eq!(reading("port_rcv_errors"), [json!(12), json!(12), json!("ok")]);
    assert_eq!([&first["tx_bytes"], &second["rx_bytes"]], [20_000_000_000, 4 * words_when_down]);
    assert_eq!(second["counters"]["link_downed"]["delta"], 1);

    let mut again = start(t, "");
    let tracer = t.attach(cmd!("rdmatrace stat --format dapl --sysfs-root tree"), &[]);
    again.tell(&script([r#""sim0"[1] PortCounters.PortRcvErrors=15"#]));
    again.wait().success();
    let mut tracer = tracer.process;
    tracer.signal(rdmatrace_tests::Signal::SIGINT);
    assert!(tracer.wait().success().stdout.ends_with(":0x0: DCNT_IA_LNK_ERR_RCV = 3 \n"));
}

fn bad_lines(t: &Test) {
    fs::write(t.path("commands"), script(BAD)).unwrap();
    let answers = t.run(&cmd!("rdmatrace sim tree commands")).success().stdout;
    let culprits = [
        "sim9",
        "number 3",
        "number 0",
        "Nonsense",
        "Nonsense",
        "PortVLOpData16",
        "12x",
        "08",
        "551616",
        "''",
    ];
    assert_eq!(answers.lines().count(), culprits.len());
    for ((number, answer), culprit) in (1..).zip(answers.lines()).zip(culprits) {
        assert!(answer.starts_with(&format!("# line {number}: ")) && answer.contains(culprit), "{answer}");
    }
    t.run(&cmd!("rdmatrace sim untouched")).success();
    t.run(&cmd!("diff -r tree untouched")).success();

    fs::create_dir_all(t.path("real/class/infiniband/mlx5_0")).unwrap();
    let refused = t.run(&cmd!("rdmatrace sim real"));
    assert!(refused.status == 1 && refused.stderr.contains("new folder"));
}

fn whole_files(t: &Test) {
    let values = ["1", "1000000000000000000"];
    let lines = values.map(|value| format!(r#""sim0"[1] PortCountersExtended.PortXmitData={value}"#));
    fs::write(t.path("commands"), script(lines).repeat(200)).unwrap();
    let mut sim = start(t, "commands");
    while {
        let text =
            fs::read_to_string(t.path("tree/class/infiniband/sim0/ports/1/counters/port_xmit_data")).unwrap();
        assert!(["0\n", "1\n", "1000000000000000000\n"].contains(&&*text), "{text:?}");
        sim.is_running()
    } {}
    sim.wait().success();
}
