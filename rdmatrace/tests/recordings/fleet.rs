//! Runs that were recorded apart, on hosts whose clocks differ.

use serde_json::json;
use tempfile::{TempDir, tempdir};

use super::*;

struct Host {
    busy: Busy,
    number: u16,
    frames: Vec<Frame>,
}

impl Host {
    /// A host whose clock is an hour behind that of the one before, and which has been recording for longer.
    fn new(number: u16) -> Self {
        let mut busy = Busy::new(&format!("node{number}"), 0, number.into());
        busy.origin.started_unix_ns -= u64::from(number) * 3600 * SECOND_NS;
        let mut host = Self { busy, number, frames: Vec::new() };
        host.wait(u64::from(number) * 7);
        host
    }

    fn wait(&mut self, seconds: u64) {
        self.frames.extend((0..seconds).map(|_| self.busy.frame()));
    }

    fn connect(&mut self, qp_num: u32, (peer, peer_qp_num): (u16, u32)) -> Id {
        let gid = |number| Some(std::net::Ipv4Addr::new(192, 0, 2, number as u8).to_ipv6_mapped());
        let (gid, peer_gid, peer_qp_num) = (gid(self.number), gid(peer), Some(peer_qp_num));
        self.busy.add_qp(qp_num, QpSettings { gid, peer_gid, peer_qp_num, ..QpSettings::default() })
    }

    fn activity(&mut self, id: Id) -> &mut EpActivity {
        edit(&mut self.busy.draft.world.activity, id).unwrap()
    }
}

fn record(hosts: impl IntoIterator<Item = Host>) -> (TempDir, Vec<PathBuf>) {
    let folder = tempdir().unwrap();
    let file = |mut host: Host| {
        host.frames.push(Frame { last: true, ..host.busy.frame() });
        Run { origin: host.busy.origin, frames: host.frames }
            .record(&folder.path().join(host.number.to_string()), None)
    };
    let files = hosts.into_iter().map(file).collect();
    (folder, files)
}

/// Each connection as the sorted hosts and `key`s of its ends.
fn pairs(report: &Value, key: &str) -> Vec<String> {
    let pair = |pair: &Value| {
        let mut ends = [0, 1]
            .map(|end| &pair["ends"][end])
            .map(|end| format!("{}:{}", end["host"].as_str().unwrap(), end[key]));
        ends.sort();
        ends.join(" ")
    };
    let mut pairs: Vec<String> =
        report["fleet"]["connections"].as_array().unwrap().iter().map(pair).collect();
    pairs.sort();
    pairs
}

#[test]
fn equal_qp_numbers_are_told_apart_by_gid_and_by_lid() {
    let mut hosts = [1, 2, 3, 4].map(Host::new);
    for (host, peer) in hosts.iter_mut().zip([3, 4, 1, 2]) {
        host.connect(17, (peer, 17));
        let (lid, peer_lid) = (Some(host.number), Some(5 - host.number));
        host.busy.add_qp(18, QpSettings { lid, peer_lid, peer_qp_num: Some(18), ..QpSettings::default() });
    }
    hosts[0].connect(19, (9, 17));
    // The same LIDs and numbers, but the GIDs say that these are in different subnets.
    for (host, peer) in [(0, 8), (1, 9)] {
        let id = hosts[host].connect(20, (peer, 20));
        let settings = &mut edit(&mut hosts[host].busy.draft.world.eps, id).unwrap().settings;
        (settings.lid, settings.peer_lid) = (Some(host as u16 + 1), Some(2 - host as u16));
    }
    let (_folder, files) = record(hosts);
    let found = json_report(&files, "");
    let expected = ["node1:17 node3:17", "node1:18 node4:18", "node2:17 node4:17", "node2:18 node3:18"];
    assert_eq!(
        (pairs(&found, "qp_num"), &found["fleet"]["unpaired"]),
        (expected.map(String::from).into(), &json!(3))
    );
    assert_eq!(found["processes"].as_array().unwrap().len(), 4);
    assert_eq!(report(&files, "--format csv").unwrap().matches("from_s").count(), 1);
}

#[test]
fn a_connection_within_a_run_is_not_confused_with_its_like_in_another() {
    let mut hosts = [1, 2].map(Host::new);
    for host in &mut hosts {
        let number = std::mem::replace(&mut host.number, 7);
        host.connect(17, (7, 18));
        host.connect(18, (7, 17));
        host.number = number;
    }
    let (_folder, files) = record(hosts);
    assert_eq!(pairs(&json_report(&files, ""), "qp_num"), ["node1:17 node1:18", "node2:17 node2:18"]);
}

#[test]
fn reused_numbers_are_paired_by_time_once_the_clocks_are_aligned() {
    let [mut one, mut two] = [1, 2].map(Host::new);
    let mut expected = vec![format!("node1:{} node2:{}", one.connect(5, (2, 6)).0, two.connect(6, (1, 5)).0)];
    // Each end lists three generations, but not the same three.
    for generation in 0..4 {
        [&mut one, &mut two].into_iter().for_each(|host| host.wait(5));
        let first = (generation < 3).then(|| one.connect(17, (2, 18)));
        let second = (generation > 0).then(|| two.connect(18, (1, 17)));
        expected
            .extend(first.zip(second).map(|(first, second)| format!("node1:{} node2:{}", first.0, second.0)));
    }
    expected.sort();
    let (_folder, files) = record([one, two]);
    assert_eq!(pairs(&json_report(&files, ""), "id"), expected);
}

#[test]
fn trouble_is_joined_with_what_the_other_end_saw() {
    let [mut one, mut two] = [1, 2].map(Host::new);
    let [lost, stuck, slow, quick, unanswered] =
        [1, 2, 3, 4, 5].map(|number| one.connect(number, (2, 10 + number)));
    let [gone, ..] = [1, 2, 3, 4].map(|number| two.connect(10 + number, (1, number)));
    let never_connected = two.busy.add_qp(15, QpSettings::default());
    edit(&mut two.busy.draft.world.eps, never_connected).unwrap().state = QpState::Init;
    two.busy.draft.end(15 * SECOND_NS, gone);
    for id in [lost, unanswered] {
        let first_error = Some(Failure { time_ns: 8 * SECOND_NS, status: Status(12), ..Failure::default() });
        one.activity(id).trouble = Some(Box::new(QpErrors { first_error, ..QpErrors::default() }));
    }
    (one.activity(stuck).waiting, one.activity(stuck).oldest_ns) =
        (Some(Request::default()), Some(SECOND_NS));
    for (id, time_ns) in [(slow, 9_000_000), (quick, 4000)] {
        let buckets = Histogram(vec![(rdmatrace_common::buckets::LATENCY.index(time_ns) as u8, 10)]);
        let times = Latency {
            buckets,
            total_ns: 10 * time_ns,
            min_ns: time_ns,
            max_ns: time_ns,
            ..Latency::default()
        };
        let activity = one.activity(id);
        activity.latency = Some([(Timed::Write, times)].into());
        activity.counters.add(EpCounter::PostWrite, 10);
        activity.counters.add(EpCounter::Posts, 10);
        activity.counters.add(EpCounter::PostWriteBytes, 40_960);
    }
    let (_folder, files) = record([one, two]);
    let text = report(&files, "").unwrap();
    let (findings, joined) = text.split_once("\nFailures\n").unwrap();
    assert!(findings.contains("stalled: node1 pid 4242 mlx5_0 QP 2"), "{findings}");
    insta::assert_snapshot!(joined);
    let fleet = &json_report(&files, "")["fleet"];
    assert_eq!(fleet["flows"][0]["sent_bytes"], 81_920);
    let other_ends = [&fleet["failures"][0], &fleet["failures"][1], &fleet["stalled"][0]]
        .map(|it| &it["other_end"]["qp_num"]);
    assert_eq!(other_ends, [11, 15, 12]);
}
