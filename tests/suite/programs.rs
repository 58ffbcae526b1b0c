//! Exact counts of programs that we did not write: perftest, and rdma-core's pingpongs.

use rdmatrace_tests::{
    Cmd, Crowd, Engine, Place, Relay, Report, Start, Suite, Test, assert_counters, assert_traffic, cmd,
    counter, list, on,
};

pub fn register(suite: &mut Suite) {
    for start in Start::BOTH {
        for (version, is_65) in [("system_rdma_core", false), ("rdma_core_65", true)] {
            suite
                .each_engine(&format!("{start}::{version}"), on::EVERY_DEVICE, move |t, engine| {
                    exact(t, engine, start, is_65);
                })
                .in_turns(usize::from(is_65));
        }
    }
}

/// What one process must show.
#[derive(Clone, Default)]
struct Side {
    qps: u64,
    each_qp: Vec<(&'static str, u64)>,
    srq: Vec<(&'static str, u64)>,
    completions: u64,
}

struct Pair {
    program: Cmd,
    server: Side,
    client: Side,
}

/// perftest makes `ITERATIONS` requests on each QP, and signals every `SIGNAL_EVERY`th.
fn perftests(t: &Test) -> Vec<Pair> {
    const QPS: u64 = 3;
    const ITERATIONS: u64 = 40;
    const SIGNAL_EVERY: u64 = 10;
    const SIZE: u64 = 2000;
    let (bytes, signaled) = (ITERATIONS * SIZE, ITERATIONS / SIGNAL_EVERY);
    let gid = if t.place == Place::Card { "" } else { "-x 1" };
    let pair = |program: &str, posts: &[(&'static str, u64)]| Pair {
        program: cmd!("{program} {gid} -F -q {QPS} -n {ITERATIONS} -Q {SIGNAL_EVERY}"),
        server: Side { qps: QPS, ..Side::default() },
        client: Side {
            qps: QPS,
            each_qp: [posts, &[("post_signaled", signaled), ("send_completions", signaled)]].concat(),
            srq: vec![],
            completions: QPS * signaled,
        },
    };
    let mut pairs = vec![
        pair(&format!("ib_write_bw -s {SIZE}"), &[("post_write", ITERATIONS), ("post_write_bytes", bytes)]),
        pair(&format!("ib_read_bw -s {SIZE}"), &[("post_read", ITERATIONS), ("post_read_bytes", bytes)]),
        pair("ib_atomic_bw -A FETCH_AND_ADD", &[("post_fetch_add", ITERATIONS)]),
        pair("ib_atomic_bw -A CMP_AND_SWAP", &[("post_cmp_swap", ITERATIONS)]),
    ];
    // Off a fabric, the stand-in card delivers no send to another process.
    if t.place != Place::Card {
        let mut send =
            pair(&format!("ib_send_bw -s {SIZE}"), &[("post_send", ITERATIONS), ("post_send_bytes", bytes)]);
        send.server.each_qp = vec![
            ("post_recv", ITERATIONS),
            ("post_recv_bytes", bytes),
            ("recv", ITERATIONS),
            ("recv_bytes", bytes),
        ];
        send.server.completions = QPS * ITERATIONS;
        pairs.push(send);
    }
    pairs
}

/// Each side sends and receives `ITERATIONS` messages. It posts `DEPTH` receives before it connects, which
/// is before an attach, and tops them up whenever only one is left.
fn pingpongs(start: Start) -> Vec<Pair> {
    const ITERATIONS: u64 = 12;
    const DEPTH: u64 = 6;
    const SIZE: u64 = 500;
    const UD_HEADER: u64 = 40;
    let bytes = ITERATIONS * SIZE;
    let receives = ITERATIONS / (DEPTH - 1) * (DEPTH - 1) + if start == Start::Launched { DEPTH } else { 0 };
    let posted = |capacity| [("post_recv", receives), ("post_recv_bytes", receives * capacity)];
    let connected =
        [("post_send", ITERATIONS), ("post_send_bytes", bytes), ("recv", ITERATIONS), ("recv_bytes", bytes)];
    let datagrams = [
        ("post_send_ud", ITERATIONS),
        ("post_send_ud_bytes", bytes),
        ("recv_ud", ITERATIONS),
        ("recv_ud_bytes", bytes),
    ];
    let shared = [("post_srq_recv", receives), ("post_srq_recv_bytes", receives * SIZE)];
    let pair = |program: &str, each_qp: &[&[(&'static str, u64)]], srq: &[(&'static str, u64)]| {
        let side = Side { qps: 1, each_qp: each_qp.concat(), srq: srq.to_vec(), completions: 2 * ITERATIONS };
        let program = cmd!("{program} -g 1 -n {ITERATIONS} -r {DEPTH} -s {SIZE}");
        Pair { program, server: side.clone(), client: side }
    };
    vec![
        pair("ibv_rc_pingpong", &[&connected, &posted(SIZE)], &[]),
        pair("ibv_rc_pingpong -N", &[&connected, &posted(SIZE)], &[]),
        pair("ibv_uc_pingpong -e", &[&connected, &posted(SIZE)], &[]),
        pair("ibv_ud_pingpong", &[&datagrams, &posted(SIZE + UD_HEADER)], &[]),
        pair("ibv_srq_pingpong -q 1", &[&connected], &shared),
    ]
}

fn exact(t: &Test, engine: Engine, start: Start, is_65: bool) {
    let mut pairs = perftests(t);
    if t.place != Place::Card {
        pairs.extend(pingpongs(start));
    }
    let libraries = format!("{}/lib", t.rdma_core_65());
    let (mut commands, mut relays): (Vec<Cmd>, Vec<Relay<'_>>) = Default::default();
    for Pair { program, .. } in &pairs {
        let program =
            if is_65 { program.clone().env("LD_LIBRARY_PATH", &libraries) } else { program.clone() };
        let (server, client, relay) = t.pair(&program);
        commands.extend([server, client]);
        relays.push(relay);
    }

    let crowd = Crowd::start(t, engine.stat(), start, &commands, |_| {
        relays.iter_mut().for_each(Relay::wait_for_both)
    });
    let pids: Vec<u32> = crowd.members.iter().map(|member| member.pid).collect();
    let maps = std::fs::read_to_string(format!("/proc/{}/maps", pids[0])).unwrap();
    assert_eq!(maps.contains(&format!("{libraries}/libibverbs")), is_65, "the wrong rdma-core is in use");
    for (relay, sides) in relays.into_iter().zip(crowd.members.chunks(2)) {
        relay.release();
        sides.iter().for_each(|side| side.wait_for_success());
    }
    if t.place == Place::Card {
        let banner = crowd.members[1].output.stdout();
        assert!(banner.lines().any(|line| line.contains("ibv_wr* API") && line.ends_with("ON")));
    }

    let report = crowd.finish();
    let sides = pairs.iter().flat_map(|pair| [&pair.server, &pair.client]);
    for ((side, command), pid) in sides.zip(&commands).zip(pids) {
        check(t, &report, pid, &command.to_string(), side);
    }
    report.assert_healthy();
}

fn check(t: &Test, report: &Report, pid: u32, whose: &str, side: &Side) {
    let ia = report.ia(pid);
    assert_eq!(ia["device"], t.device());
    assert_eq!(list(&ia["eps"]).len() as u64, side.qps, "the EPs of {whose}");
    for ep in list(&ia["eps"]) {
        assert_traffic(&format!("QP {} of {whose}", ep["qp_num"]), &ep["counters"], &side.each_qp);
    }
    let totals: Vec<(&str, u64)> =
        side.each_qp.iter().map(|&(name, value)| (name, value * side.qps)).collect();
    assert_traffic(&format!("the totals of {whose}"), &ia["totals"], &totals);

    assert_eq!(list(&ia["srqs"]).len(), usize::from(!side.srq.is_empty()), "the SRQs of {whose}");
    list(&ia["srqs"]).iter().for_each(|srq| assert_counters(whose, &srq["counters"], &side.srq));

    let over_cqs =
        |name| list(&ia["evds"]).iter().map(|evd| counter(&evd["counters"], name).unwrap()).sum::<u64>();
    assert_eq!(over_cqs("completions"), side.completions, "the completions of {whose}");
    // The programs do not say how often they polled, but each poll that found something found at least one.
    let found = over_cqs("polls_found");
    assert!(
        (side.completions.min(1)..=side.completions).contains(&found),
        "{found} polls of {whose} found something"
    );
}
