//! Healthy NCCL and Open MPI: the bytes are the job's own, no window exceeds its queue, and nothing is alarming.

use std::time::Duration;

use rdmatrace_tests::{
    Cmd, ENGINES, Engine, MpiTransport, Nccl, Process, QUEUES, Report, Start, Suite, Test, Tracer, best,
    list, on,
};

use super::{Gates, total};

const LONG: Duration = Duration::from_secs(900);

pub fn register(suite: &mut Suite) {
    for engine in [ENGINES, &[QUEUES]].concat() {
        for start in Start::BOTH {
            for (name, version) in [("old", Nccl::Old), ("new", Nccl::New)] {
                suite.test(&format!("nccl::{name}::{start}::{engine}"), on::CARD, move |t| {
                    nccl(t, engine, start, version)
                });
            }
            for (name, transport) in [("rc_x", MpiTransport::RcX), ("dc_x", MpiTransport::DcX)] {
                suite.test(&format!("mpi::{name}::{start}::{engine}"), on::CARD, move |t| {
                    mpi(t, engine, start, transport, 4)
                });
            }
            for (name, transport) in [("rc_v", MpiTransport::RcV), ("ofi", MpiTransport::Ofi)] {
                let body = move |t: &Test| mpi(t, engine, start, transport, 2);
                suite.test(&format!("mpi::{name}::{start}::{engine}"), on::NEW_KERNEL, body).long(LONG);
            }
        }
        suite.test(&format!("nccl::in_full_flow::{engine}"), on::CARD, move |t| busy_nccl(t, engine));
    }
}

/// Runs `job`, whose `ranks` each say "ready" and then "sent", and traces all of its traffic.
fn trace(t: &Test, engine: Engine, start: Start, job: &Cmd, ranks: usize, gates: &Gates) -> Report {
    let wait_for_all = |process: &mut Process<'_>, word: &str| {
        process.wait_until(word, |output| output.stdout().matches(word).count() == ranks);
    };
    let stat = engine.stat().arg("--interval=200ms");
    if start == Start::Launched {
        let mut tracer = t.launch(stat, job);
        wait_for_all(&mut tracer.process, "ready");
        tracer.wait_for_hooks(t.device());
        gates.open_traffic();
        wait_for_all(&mut tracer.process, " sent ");
        let pids = pids(&tracer.process.output.stdout());
        wait_for_posts(&mut tracer, &pids);
        gates.open_teardown();
        return tracer.finish();
    }
    let mut job = t.spawn(job);
    wait_for_all(&mut job, "ready");
    let pids = pids(&job.output.stdout());
    let mut tracer = t.attach(stat, &pids);
    gates.open_traffic();
    wait_for_all(&mut job, " sent ");
    wait_for_posts(&mut tracer, &pids);
    let report = tracer.interrupt();
    gates.open_teardown();
    job.wait().success();
    report
}

/// UCX makes its QPs as it needs them, and it takes a search to find them.
fn wait_for_posts(tracer: &mut Tracer<'_>, pids: &[u32]) {
    let has_posts = |line: &str| {
        let counts = line.split(' ').filter_map(|word| word.strip_prefix("tx_bytes="));
        // More than the datagrams of its set-up.
        counts
            .filter_map(|count| count.trim_start_matches(['≥', '~']).parse().ok())
            .any(|bytes: u64| bytes > 10_000)
    };
    tracer.process.wait_until("the posts of every rank", |output| {
        pids.iter()
            .all(|pid| output.stdout().lines().any(|line| line.contains(&pid.to_string()) && has_posts(line)))
    });
}

/// What follows each "pid" in a job's output.
fn pids(output: &str) -> Vec<u32> {
    let own = output.lines().filter(|line| line.starts_with("rank "));
    own.filter_map(|line| line.split_once(" pid ")?.1.split(' ').next()?.parse().ok()).collect()
}

#[track_caller]
fn assert_sound(report: &Report, ranks: usize) {
    assert_eq!((report.rdma_pids().len(), list(&report["findings"])), (ranks, &[][..]));
    for qp in report.rdma_pids().into_iter().flat_map(|pid| list(&report.ia(pid)["eps"])) {
        let (window, most) =
            (best(qp, "counters")["send_window_max"].as_u64(), qp["limits"]["max_send_wr"].as_u64());
        assert!(most.is_none() || window <= most, "{qp}");
    }
}

/// Each rank's bytes are `payload` and at most `overhead` of that more, unless they are marked as a lower bound.
#[track_caller]
fn assert_bytes(report: &Report, payload: u64, overhead: f64) {
    const NAMES: &str = "post_send_bytes post_write_bytes post_write_imm_bytes post_read_bytes";
    for pid in report.rdma_pids() {
        let ia = report.ia(pid);
        let is_marked = |key: &str| NAMES.split(' ').any(|name| ia[key][name].is_u64());
        let is_exact = NAMES.split(' ').all(|name| ia["totals"][name].is_u64());
        let (least, slack) = match (!is_exact, is_marked("estimates")) {
            (true, false) => (0.0, 0.0),
            // How close an estimate comes depends on the machine, and is the benchmark's to say.
            (_, true) => (0.0, 1.0),
            _ => (1.0, 0.0),
        };
        let share = total(ia, NAMES) as f64 / payload as f64;
        assert!(
            (least..=1.0 + overhead + slack).contains(&share),
            "{share} of the payload in {}",
            best(ia, "totals")
        );
    }
}

fn ring(t: &Test, version: Nccl, options: &str) -> Cmd {
    let fabric = t.fabric();
    let ranks = [0, 1].map(|rank| t.nccl_rank(&fabric, version, rank, 2, options));
    Cmd::shell(&format!("{} & {} && wait $!", ranks[0], ranks[1]))
}

fn nccl(t: &Test, engine: Engine, start: Start, version: Nccl) {
    let gates = Gates::new(t);
    let job = ring(t, version, &format!("--steps 300 --bytes 50000 --compute-us 1000 {}", gates.options()));
    let report = trace(t, engine, start, &job, 2, &gates);
    assert_sound(&report, 2);
    assert_bytes(&report, 300 * 4 * 50_000, 0.01);
}

/// NCCL repeats its wr_ids and signals few requests, so what is in flight at an attach cannot be guessed.
fn busy_nccl(t: &Test, engine: Engine) {
    let mut job = t.spawn(&ring(t, Nccl::New, "--steps 100000000 --bytes 1000"));
    job.wait_until("both ranks", |output| output.stdout().matches("ready").count() == 2);
    for _ in 0..3 {
        let report = t.attach(engine.stat().arg("--duration=700ms"), &pids(&job.output.stdout())).finish();
        assert_sound(&report, 2);
        assert!(report.rdma_pids().into_iter().all(|pid| total(report.ia(pid), "posts") > 0));
    }
}

fn mpi(t: &Test, engine: Engine, start: Start, transport: MpiTransport, ranks: u32) {
    let (gates, fabric) = (Gates::new(t), t.fabric());
    let options = format!("--steps 100 --bytes 100000 --compute-us 5000 {}", gates.options());
    let report =
        trace(t, engine, start, &t.mpi_job(&fabric, transport, ranks, &options), ranks as usize, &gates);
    assert_sound(&report, ranks as usize);
    assert_bytes(&report, 100 * 100_000 * u64::from(ranks - 1), 0.05);
}
