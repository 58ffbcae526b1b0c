//! Many processes and devices, whose numbers are alike.

use rdmatrace_tests::{Cmd, Crowd, Engine, Start, Suite, Test, cmd, list, on};

use super::{INLINE, PROBE, assert_writes, parked};

pub fn register(suite: &mut Suite) {
    for start in Start::BOTH {
        suite.each_engine(&format!("sixty_four_processes::{start}"), on::CARD, move |t, engine| {
            many(t, engine, start);
        });
    }
    suite.each_engine("a_pid_that_is_reused", on::CARD, reused_pid);
    suite.test("two_devices_with_one_qp_number_and_one_is_removed", on::NEW_KERNEL, two_devices);
}

fn many(t: &Test, engine: Engine, start: Start) {
    let command = |nth: usize| cmd!("verbs-edge {} unsignaled {nth} {nth}", ["classic", "wr"][nth % 2]);
    let commands: Vec<Cmd> = (1..=64).map(command).collect();
    let crowd = Crowd::start(t, engine.stat(), start, &commands, |members| {
        members.iter().for_each(|member| member.wait_for_output("ready"));
    });
    crowd.members.iter().for_each(|member| member.tell("go"));
    let pids: Vec<u32> = crowd.members.iter().map(|member| member.pid).collect();
    let report = crowd.finish();
    pids.into_iter().zip(1..).for_each(|(pid, writes)| assert_writes(report.ia(pid), writes));
    report.assert_complete();
}

/// In a PID namespace of its own, where the next pid can be chosen. A thread of the tracer's may take it first.
fn reused_pid(t: &Test, engine: Engine) {
    let tracer = cmd!("unshare --pid --fork --mount-proc").wrapping(&engine.stat());
    let script = "for n in {1..6}; do
        until echo 999 >/proc/sys/kernel/ns_last_pid; ( ((BASHPID == 1000)) && exec verbs-edge wr unsignaled $n $n ); do :; done
    done";
    let report = t.launch(tracer, &Cmd::shell(script)).finish();
    let users: Vec<_> =
        list(&report["processes"]).iter().filter(|user| !list(&user["ias"]).is_empty()).collect();
    assert_eq!(users.len(), 6);
    users.iter().zip(1..).for_each(|(user, writes)| assert_writes(&user["ias"][0], writes));
    assert_eq!(report.rdma_pids(), [1000; 6]);
    report.assert_complete();
}

/// New devices number their QPs alike. Soft-RoCE lets a device go only once its users have.
fn two_devices(t: &Test) {
    let add = "for n in 1 2; do
        ip link add twin$n up type dummy; ip address add 198.51.100.$n/32 dev twin$n
        rdma link add rxe_twin$n type rxe netdev twin$n
    done";
    t.run(&Cmd::shell(add)).success();
    let mut target = parked(t, &cmd!("verbs-odd devices rxe_twin1 rxe_twin2"));
    let pid = target.pid();
    let tracers = [PROBE, INLINE].map(|engine| t.attach(engine.stat().arg("--interval=200ms"), &[pid]));
    target.tell("go");
    target.wait_for_output("done");
    let removal = t.spawn(&cmd!("rdma link delete rxe_twin1"));
    t.wait_for("the device to go", || !std::fs::exists("/dev/infiniband/uverbs1").unwrap());
    let reports = tracers.map(|mut tracer| {
        let seen = tracer.process.output.stdout().len();
        tracer.process.wait_until("another line", |output| output.stdout().len() > seen);
        tracer.interrupt()
    });
    target.wait().success();
    removal.wait().success();
    t.run(&Cmd::shell("rdma link delete rxe_twin2; ip link delete twin1; ip link delete twin2")).success();

    for report in reports {
        let ias = list(&report.process(pid)["ias"]);
        let on = |device: &str| ias.iter().find(|ia| ia["device"] == device).expect("the device is listed");
        assert_eq!(on("rxe_twin1")["eps"][0]["qp_num"], on("rxe_twin2")["eps"][0]["qp_num"]);
        assert_writes(on("rxe_twin1"), 100);
        assert_writes(on("rxe_twin2"), 200);
        report.assert_complete();
    }
}
