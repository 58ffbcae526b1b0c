//! Programs that come by their provider in unusual ways, or are written in other languages.

use std::fs;
use std::time::Duration;

use rdmatrace_tests::{Cmd, ENGINES, Engine, Suite, Test, best, cmd, counter, on};

use super::{
    PROBE, assert_owns_up, assert_writes, build, least_writes_in, numbers_after, parked, proc_text,
    trace_to_end, writes_in,
};

const STATIC: &str = "-no-pie -Wl,-u,verbs_provider_mlx5 -l:libmlx5.a -l:libibverbs.a -lnl-route-3 -lnl-3";

pub fn register(suite: &mut Suite) {
    suite.each_engine("a_container_with_its_own_rdma_core", on::CARD, container);
    suite.each_engine("libraries_deleted_and_replaced", on::CARD, replaced);
    suite.each_engine("a_provider_loaded_after_the_attach", on::CARD, loaded_late);
    suite.test("a_static_provider", on::CARD, |t| exact(t, &build(t, "cc -O2", "writer.c", STATIC)));
    suite.test("a_static_provider_without_symbols", on::CARD, stripped);
    suite.test("a_provider_with_cf_protection_is_probed_on_emulated_instructions", on::CARD, branded);
    suite.test("mlx5_built_with_cf_protection", on::CARD, rebuilt).long(Duration::from_secs(900));
    suite.test("go_through_cgo", on::CARD, |t| {
        exact(t, &build(t, &format!("env GOCACHE={} go build", t.path("cache")), "goroutines.go", ""));
    });
    suite.test("exceptions_longjmp_and_cancellation", on::CARD, unwinding);
    suite.test("exceptions_through_verbs_calls", on::CARD, throwing);
    suite.test("a_handler_inside_a_call_on_the_same_qp", on::CARD, interrupted);
}

/// The 100 writes of `program` are counted by each engine, attached and launched.
fn exact(t: &Test, program: &Cmd) {
    for &engine in ENGINES {
        for report in
            [trace_to_end(t, engine, parked(t, program)).1, t.launch(engine.stat(), program).finish()]
        {
            assert_eq!(writes_in(&report), Some(100), "under {engine}");
            report.assert_complete();
        }
    }
}

/// Copies rdma-core from `libraries` to `folder`, and runs 100 writes with that copy.
fn with_own_copy(libraries: &str, folder: &str) -> String {
    format!(
        "cp -L {libraries}/lib{{ibverbs.so.1,mlx5.so.1,nl-3.so.200,nl-route-3.so.200}} {folder}
         LD_LIBRARY_PATH={folder} LD_PRELOAD=$LD_PRELOAD:libmlx5.so.1 exec verbs-edge wr unsignaled 100 10"
    )
}

fn container(t: &Test, engine: Engine) {
    let folder = t.path("lib");
    let run = with_own_copy(&format!("{}/lib", t.rdma_core_65()), &folder);
    fs::create_dir_all(&folder).unwrap();
    let script = Cmd::shell(&format!("set -e; mount -t tmpfs own {folder}; {run}"));
    let container = cmd!("unshare --mount --pid --net --fork --mount-proc").wrapping(&script);
    let outer = parked(t, &container);
    let pid = proc_text(outer.pid(), &format!("task/{}/children", outer.pid())).trim().parse().unwrap();
    assert!(proc_text(pid, "maps").contains(&format!("{folder}/libmlx5")));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0, "the host lacks that copy");
    let tracer = t.attach(engine.stat(), &[pid]);
    outer.wait().success();
    for report in [tracer.finish(), t.launch(engine.stat(), &container).finish()] {
        assert_writes(report.only_ia(), 100);
        report.assert_complete();
    }
}

fn replaced(t: &Test, engine: Engine) {
    let target = parked(t, &Cmd::shell(&with_own_copy("/usr/lib/x86_64-linux-gnu", &t.path(""))));
    let upgrade = format!("rm libibverbs.so.1 libmlx5.so.1; cp -L {}/lib/libmlx5.so.1 .", t.rdma_core_65());
    t.run(&Cmd::shell(&upgrade)).success();
    assert!(proc_text(target.pid(), "maps").contains("libmlx5.so.1 (deleted)"));
    let (_, report) = trace_to_end(t, engine, target);
    assert_writes(report.only_ia(), 100);
    report.assert_complete();
}

fn loaded_late(t: &Test, engine: Engine) {
    let library = build(t, "cc -shared -fPIC", "writer.c", "-libverbs");
    let program = build(t, "cc", "late.c", "").wrapping(&library);
    let mut target = t.spawn(&program);
    target.wait_for_output("waiting");
    let mut tracer = t.attach(engine.stat().arg("--interval=50ms"), &[target.pid()]);
    tracer.process.wait_for_output("no RDMA");
    target.tell("load");
    target.wait_for_output("ready");
    tracer.wait_for_hooks(t.device());
    target.wait().success();
    // It set its queues up before the hooks were in, and nothing proves that it posted nothing then.
    assert_eq!(least_writes_in(&tracer.finish()), Some(100));

    let mut tracer = t.launch(engine.stat(), &program);
    tracer.process.tell("load");
    let report = tracer.finish();
    assert_writes(report.only_ia(), 100);
    report.assert_complete();
}

/// The data path is found through its pointers. The control calls have no name to be found by.
fn stripped(t: &Test) {
    let program = build(t, "cc -O2 -s", "writer.c", STATIC);
    for &engine in ENGINES {
        let (_, report) = trace_to_end(t, engine, parked(t, &program));
        assert_writes(report.only_ia(), 100);
        assert_eq!(counter(&report.only_ia()["counters"], "qp_create"), None);
        assert_owns_up(&report, "no-symbols");
        // It may be over before anything shows that it has a device.
        let launched = t.launch(engine.stat(), &program).finish();
        assert_owns_up(&launched, "no-symbols");
    }
}

fn branded(t: &Test) {
    const ENDBR64_BYTES: u64 = 4;
    let program = build(t, "cc -O2 -fcf-protection=full", "branded.c", "-libverbs");
    let (output, report) = trace_to_end(t, PROBE, parked(t, &program));
    assert_writes(report.only_ia(), 100);
    report.assert_complete();
    assert_eq!(numbers_after(&output, "probe").filter(|offset| *offset >= ENDBR64_BYTES).count(), 2);
    for opcode in output.lines().skip(1).map(|line| line.rsplit(' ').next().unwrap().parse::<u8>().unwrap()) {
        assert!(matches!(opcode, 0x41 | 0x50..=0x57), "the probe is on {opcode:#x}, which is not a push");
    }
}

/// Builds Debian's rdma-core as Ubuntu and Fedora do, so that every function starts with an instruction that is stepped.
fn rebuilt(t: &Test) {
    let script = r#"
        set -e
        package=$(apt-get download --print-uris libibverbs1 | cut -d"'" -f2)
        version=$(dpkg-query --show --showformat '${source:Upstream-Version}' libibverbs1)
        /usr/lib/apt/apt-helper download-file "${package%/*}/rdma-core_$version.orig.tar.gz" source.tar.gz
        tar --extract --strip-components 1 --file source.tar.gz
        CFLAGS=-fcf-protection=full cmake -B made -DCMAKE_BUILD_TYPE=Release -DNO_MAN_PAGES=1 -DNO_PYVERBS=1
        cmake --build made --parallel 2 --target mlx5"#;
    t.run(&Cmd::shell(script)).success();
    let folder = t.path("made/lib");
    for (api, roles) in [
        ("classic", &["PostSend", "PollCq"][..]),
        ("wr", &["WrBuild", "WrSetSge", "WrComplete", "StartPoll", "NextPoll"]),
    ] {
        let program = Cmd::shell(&format!(
            "LD_LIBRARY_PATH={folder} LD_PRELOAD=$LD_PRELOAD:libmlx5.so.1 exec verbs-edge {api} unsignaled 100 10"
        ));
        exact(t, &program);
        let target = parked(t, &program);
        assert!(proc_text(target.pid(), "maps").contains(&format!("{folder}/libmlx5")));
        let log = t.run(&cmd!("rdmatrace stat -v --duration 0 --pid {}", target.pid())).success().stderr;
        for role in roles {
            let probes: Vec<&str> =
                log.lines().filter(|line| line.contains(&format!(": {role} entry"))).collect();
            assert!(
                !probes.is_empty() && probes.iter().all(|line| line.ends_with("emulated")),
                "{role}: {probes:?}"
            );
        }
    }
}

/// The probes know that one call never returned.
fn unwinding(t: &Test) {
    let program = build(t, "g++", "unwinding.cpp", "-libverbs");
    t.run(&program).success();
    for &engine in ENGINES {
        for report in
            [trace_to_end(t, engine, parked(t, &program)).1, t.launch(engine.stat(), &program).finish()]
        {
            assert_eq!(least_writes_in(&report), Some(100), "under {engine}");
            if engine == PROBE {
                assert_owns_up(&report, "unwound");
            }
        }
    }
}

/// The program checks that each destructor ran.
fn throwing(t: &Test) {
    let program = build(t, "g++", "throwing.cpp", "-libverbs");
    t.run(&program).success();
    let launched = t.launch(PROBE.stat(), &program).finish();
    let pds = counter(&launched.only_ia()["counters"], "pd_live");
    assert_eq!(pds, Some(3), "the parent domain was never counted, so its end is not either");
    for report in [trace_to_end(t, PROBE, parked(t, &program)).1, launched] {
        assert_eq!(least_writes_in(&report), Some(100));
        assert_owns_up(&report, "unwound");
    }
}

fn interrupted(t: &Test) {
    let report = t.launch(PROBE.stat(), &build(t, "cc", "interrupted.c", "-libverbs")).finish();
    assert_eq!(counter(&best(report.only_ia(), "totals"), "post_recv"), Some(1));
}
