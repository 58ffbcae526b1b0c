//! What `--engine queues` counts, against what the program says that it did.

use rdmatrace_tests::{Place, QUEUES, Suite, Test, cmd, counter, ep, list, on, read_json};

use super::{Gates, assert_honest, set_up, total};

pub fn register(suite: &mut Suite) {
    for (version, is_65) in [("system_rdma_core", false), ("rdma_core_65", true)] {
        suite.test(&format!("posts_equal_the_ledger::{version}"), on::CARD, move |t| {
            ledger(t, is_65, 3_000_000)
        });
    }
    suite.test("posts_fit_the_ledger", on::NEW_KERNEL, |t| ledger(t, false, 2000));
    suite.test("a_qp_that_is_made_anew_does_not_inherit_counts", on::CARD, churn);
    for transport in ["rc_mlx5", "dc_mlx5"] {
        suite.test(&format!("ucx_perftest::{transport}"), on::CARD, move |t| ucx(t, transport));
    }
}

fn ledger(t: &Test, is_65: bool, requests: u64) {
    for api in ["classic", "extended"] {
        let (gates, ledger) = (Gates::new(t), t.fresh_path("ledger"));
        let options = format!("--api {api} --qps 3 -n {requests} --signal-every 5 --ledger {ledger}");
        let generator = cmd!("rdmatrace-gen {options} {}", gates.options());
        let generator = if is_65 {
            generator.env("LD_LIBRARY_PATH", format!("{}/lib", t.rdma_core_65()))
        } else {
            generator
        };
        let mut generator = set_up(t, generator);
        let tracer = t.attach(QUEUES.stat(), &[generator.pid()]);
        gates.open_traffic();
        generator.wait_for_output("total");
        let report = tracer.interrupt();
        gates.open_teardown();
        generator.wait().success();

        report.assert_no_alarm();
        let (traced, told) = (report.only_ia(), &read_json(ledger)["ias"][0]);
        assert_honest(traced, "posts", requests, 0.05);
        for name in ["post_write_bytes", "post_send_bytes", "post_read_bytes"] {
            // How close an estimate comes depends on the machine, and is the benchmark's to say.
            assert_honest(traced, name, told["totals"][name].as_u64().unwrap(), 0.5);
        }
        if t.place != Place::Card {
            assert!(total(traced, "posts") > 0);
            continue;
        }
        assert_eq!(counter(&traced["totals"], "posts"), Some(requests));
        for qp in list(&told["eps"]) {
            let counters = &ep(traced, qp["qp_num"].as_u64().unwrap())["counters"];
            assert_eq!(counters["send_window"], 0);
        }
    }
}

/// The stand-in card gives each new QP the number of the one before, and the allocator gives it the same address.
fn churn(t: &Test) {
    let generator = cmd!("rdmatrace-gen --count 4000 --rate 3000 --churn 100");
    let probed = t.launch(cmd!("rdmatrace stat --engine probe --interval 50ms"), &generator).finish();
    probed.assert_healthy();
    for engine in ["queues", "auto --budget 0"] {
        let report = t.launch(cmd!("rdmatrace stat --engine {engine} --interval 50ms"), &generator).finish();
        assert!(
            report.only_ia()["totals"]["posts"].is_null() && total(report.only_ia(), "posts") <= 4000,
            "{engine}"
        );
        report.assert_no_alarm();
    }
}

fn ucx(t: &Test, transport: &str) {
    const ITERATIONS: u64 = 200_000;
    for devx in [true, false] {
        let fabric = t.fabric();
        // The card holds the first requests until we are there.
        fabric.pause();
        let program = t.ucx_perftest(
            &fabric,
            transport,
            devx,
            &format!("-t put_bw -D zcopy -s 512 -w 0 -n {ITERATIONS}"),
        );
        let (server, client, relay) = t.pair(&program);
        let _server = t.spawn(&server);
        let mut tracer = t.launch(QUEUES.stat().arg("--interval=100ms"), &client);
        relay.release();
        tracer
            .process
            .wait_until("an open request", |output| output.contain("posts=≥") || output.contain("posts=~"));
        fabric.resume();
        let report = tracer.finish();
        // The program exits at once, so what it posted after the last reading is missed, and the count says so.
        let posts = total(report.only_ia(), "posts");
        println!("{posts} of {ITERATIONS} posts");
        assert!(posts > 0);
        assert_honest(report.only_ia(), "posts", ITERATIONS, 0.01);
    }
}
