//! The trace against the generator's ledger, which is kept by code that shares nothing with the tracer.

use fastrand::Rng;
use rdmatrace_tests::{Cmd, Engine, Place, Suite, Test, cmd, counter, ep, list, on};
use serde_json::Value;

use super::{Cable, Generator};

/// Change it to try other settings. Each place draws its own.
const SEED: u64 = 1;
const CASES: u64 = 12;
const DELAY_MS: u64 = 40;

pub fn register(suite: &mut Suite) {
    suite.each_engine("the_trace_equals_the_ledger", on::EVERY_DEVICE, trace_equals_ledger).in_turns(1);
    suite.each_engine("latency_agrees_under_a_delay", on::BOTH_KERNELS, latency_agrees).in_turns(0);
}

/// Any settings that the device at `place` can run.
fn random_options(rng: &mut Rng, place: Place) -> String {
    let is_card = place == Place::Card;
    let (transport, ops) = match if is_card { 0 } else { rng.u8(..5) } {
        0..3 => ("rc", &["send", "send-imm", "write", "write-imm", "read", "cmp-swap", "fetch-add"][..]),
        3 => ("uc", &["send", "send-imm", "write", "write-imm"][..]),
        _ => ("ud", &["send", "send-imm"][..]),
    };
    // Requests that are all alike take a shorter way through the generator.
    let is_constant = rng.u8(..3) == 0;
    let (how_many, most_weight) = if is_constant { (1, 1) } else { (rng.usize(1..=ops.len()), 3) };
    let ops: Vec<String> = rng
        .choose_multiple(ops, how_many)
        .iter()
        .map(|op| format!("{op}:{}", rng.u8(1..=most_weight)))
        .collect();
    let (depth, threads, most_bytes) =
        (rng.u32(1..=48), rng.u32(1..=2), if transport == "ud" { 4096 } else { 10_000 });
    let sizes = match is_constant {
        true => rng.u32(1..300).to_string(),
        false => format!("1-{},{}", rng.u32(1..300), rng.u32(1..=most_bytes)),
    };
    let mut options = vec![
        format!("--seed {} --transport {transport} --ops {}", rng.u32(..), ops.join(",")),
        format!("--api {}", if rng.bool() { "classic" } else { "extended" }),
        format!("--size {sizes} -n {}", rng.u32(50..400)),
        format!("--threads {threads} --qps {} --depth {depth}", rng.u32(threads..=4)),
    ];
    let optional = [
        (true, format!("--list {}", rng.u32(1..=depth))),
        (true, format!("--signal-every {}", rng.u32(1..=depth))),
        (true, format!("--inline {}", rng.u32(1..200))),
        (true, format!("--sges {}", rng.u32(2..=4))),
        (true, format!("--churn {}", rng.u32(30..100))),
        (!is_card, "--events".to_owned()),
        (!is_card, "--flush".to_owned()),
        (!is_card && transport != "uc", "--srq".to_owned()),
        (!is_card && transport == "rc", "--cm".to_owned()),
    ];
    options.extend(
        optional
            .into_iter()
            .filter(|(is_possible, _)| rng.u8(..5) < 2 && *is_possible)
            .map(|(_, option)| option),
    );
    options.join(" ")
}

fn trace_equals_ledger(t: &Test, engine: Engine) {
    let mut rng = Rng::with_seed(SEED * 4 + t.place as u64);
    let generators: Vec<Generator> =
        (0..CASES).map(|_| Generator::new(t, &random_options(&mut rng, t.place))).collect();
    // One after another: they poll busily, and so would only slow each other down.
    let lines: Vec<String> = generators.iter().map(|generator| generator.command.to_string()).collect();
    let report = t.launch(engine.stat(), &Cmd::shell(&lines.join(" && "))).finish();
    report.assert_healthy();

    let mut wrong = Vec::new();
    for (generator, line) in generators.iter().zip(&lines) {
        let pid = generator.ledger()["pid"].as_u64().unwrap() as u32;
        let differences = compare(&generator.ia(), report.ia(pid), line);
        if !differences.is_empty() {
            wrong.push(format!("{line}\n    {}", differences[..differences.len().min(8)].join("\n    ")));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n  "));
}

/// Where a traced IA differs from the ledger's. After ibv_start_poll, what a QP completed may be unknown.
fn compare(ledger: &Value, traced: &Value, command: &str) -> Vec<String> {
    let (is_extended, uses_cm) = (command.contains("--api extended"), command.contains("--cm"));
    let mut wrong = Vec::new();
    let mut check = |what: String, kept: &Value, seen: Option<u64>, is_of_completions: bool| {
        if kept.as_u64() != seen && !(seen.is_none() && is_extended && is_of_completions) {
            wrong.push(format!("{what} is {seen:?}, not {kept}"));
        }
    };
    let mut objects = vec![("the IA".to_owned(), &ledger["counters"], &traced["counters"])];
    objects.push(("the totals".to_owned(), &ledger["totals"], &traced["totals"]));
    // A QP number may be used again, so those that share one stay in order of creation.
    let [kept_eps, seen_eps] = [ledger, traced].map(|ia| {
        let mut eps: Vec<&Value> = list(&ia["eps"]).iter().collect();
        eps.sort_by_key(|ep| ep["qp_num"].as_u64());
        eps
    });
    for (kept, seen) in kept_eps.into_iter().zip(seen_eps) {
        assert_eq!((&seen["qp_num"], &seen["type"]), (&kept["qp_num"], &kept["type"]));
        objects.push((format!("QP {}", kept["qp_num"]), &kept["counters"], &seen["counters"]));
        for (kind, latency) in kept["latency"].as_object().unwrap() {
            let timed = seen["latency"][kind]["count"].as_u64();
            check(format!("QP {}: timed {kind}", kept["qp_num"]), &latency["count"], timed, true);
        }
    }
    for (whose, kept, seen) in objects {
        // librdmacm allocates protection domains of its own, and where there is no CM its counters are unknown.
        let left_out: &[&str] = if uses_cm { &["pd_"] } else { &["conn_", "listen_"] };
        let is_kept = |(name, _): &(&String, &Value)| !left_out.iter().any(|prefix| name.starts_with(prefix));
        for (name, value) in kept.as_object().unwrap().iter().filter(is_kept) {
            let is_of_completions =
                name.starts_with("recv") || ["completion_errors", "flushes"].contains(&name.as_str());
            check(format!("{whose}: {name}"), value, counter(seen, name), is_of_completions);
        }
    }

    for kind in ["eps", "evds", "srqs"] {
        check(
            format!("the number of {kind}"),
            &list(&ledger[kind]).len().into(),
            Some(list(&traced[kind]).len() as u64),
            false,
        );
    }
    // Queues have no number that both know, and threads create them in any order.
    for kind in ["evds", "srqs"] {
        let Some(first) = list(&ledger[kind]).first() else { continue };
        let names: Vec<&String> = first["counters"].as_object().unwrap().keys().collect();
        let [kept, seen] = [ledger, traced].map(|ia| {
            let row = |queue: &Value| {
                names.iter().map(|name| counter(&queue["counters"], name)).collect::<Vec<_>>()
            };
            let mut rows: Vec<_> = list(&ia[kind]).iter().map(row).collect();
            rows.sort();
            rows
        });
        if kept != seen {
            wrong.push(format!("{kind} have {names:?} of {seen:?}, not {kept:?}"));
        }
    }
    wrong
}

fn latency_agrees(t: &Test, engine: Engine) {
    let _cable = Cable::lay(t);
    t.run(&cmd!("tc qdisc add dev near root netem delay {DELAY_MS}ms")).success();
    let [near, _] = Cable::DEVICES;
    let (_, listener, address) = Generator::listening(t, Cable::FAR_IP, "");
    let options = "--ops send,write,read,fetch-add -s 64 -n 120 -q 1 --depth 4 --signal-every 2 --events";
    let generator = Generator::new(t, &format!("--connect {address} --device {near} {options}"));
    let report = t.launch(engine.stat(), &generator.command).finish();
    listener.wait().success();

    let kept = &generator.ia()["eps"][0];
    let seen = ep(report.only_ia(), kept["qp_num"].as_u64().unwrap());
    for kind in ["send", "write", "read", "atomic"] {
        let [kept, seen] = [kept, seen].map(|ep| ep["latency"][kind]["mean_ns"].as_f64().expect("a mean"));
        assert!(kept >= DELAY_MS as f64 * 1e6, "the delay does not show in {kind}: {kept} ns");
        assert!(
            (seen - kept).abs() <= kept / 10.0,
            "{kind}: traced {seen} ns, but the generator measured {kept}"
        );
    }
}
