//! Times the rules on made-up QPs, for `cargo xtask bench findings`: findings_cost QPS

#[expect(dead_code, reason = "no recording is written, so its origin is not read")]
#[path = "../tests/recordings/busy.rs"]
mod busy;

use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::ClockId;
use rdmatrace::analysis::findings::Findings;
use rdmatrace::model::*;
use rdmatrace::source::draft::edit;

const FRAMES: u64 = 21;
/// The frame in which the trouble begins.
const ONSET: u64 = 5;

type Harm = fn(&mut EpActivity, u64);

/// Not the wall clock, so that a busy machine changes little.
fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux times its threads").into()
}

const CASES: [(&str, Harm); 4] = [
    ("all busy", |_, _| {}),
    ("all fail at once", |activity, _| {
        let first_error = Some(Failure { status: Status(12), successes: 1, ..Failure::default() });
        activity.trouble = Some(Box::new(QpErrors { first_error, ..QpErrors::default() }));
    }),
    ("all stall at once", |activity, _| {
        activity.waiting = Some(Request { posted_ns: ONSET * SECOND_NS, ..Request::default() });
    }),
    ("all retry a full queue", |activity, posted_ns| {
        let refusal = Refusal {
            errno: Errno(libc::ENOMEM),
            request: Request { posted_ns, ..Request::default() },
            ..Refusal::default()
        };
        let (first_refusal, last_refusal) = (Some(Refusal { accepted_since: 1, ..refusal }), Some(refusal));
        activity.trouble = Some(Box::new(QpErrors { first_refusal, last_refusal, ..QpErrors::default() }));
    }),
];

fn main() -> Result<()> {
    let qps: u32 = std::env::args().nth(1).context("usage: findings_cost QPS")?.parse()?;
    for (name, harm) in CASES {
        let mut busy = busy::Busy::new("node1", 0, 1);
        let gid = "::ffff:192.0.2.1".parse().ok();
        let settings = |number: u32| QpSettings {
            peer_qp_num: Some(number ^ 1),
            gid,
            peer_gid: gid,
            ..QpSettings::default()
        };
        let ids: Vec<Id> = (0..qps).map(|number| busy.add_qp(number, settings(number))).collect();
        let (mut findings, mut world, mut times) = (Findings::default(), World::default(), Vec::new());
        for number in 0..FRAMES {
            if number < ONSET || !name.ends_with("at once") {
                busy.work();
            }
            for id in ids.iter().filter(|_| number >= ONSET) {
                edit(&mut busy.draft.world.activity, *id).into_iter().for_each(|it| harm(it, world.time_ns));
            }
            let (frame, previous) = (busy.frame(), world.clone());
            world.apply(&frame);
            let tries = (0..5).map(|_| {
                let (mut copy, began) = (findings.clone(), cpu_time());
                copy.step(Engine::Probe, &previous, &world, &frame);
                (cpu_time() - began, copy)
            });
            let (time, stepped) = tries.min_by_key(|(time, _)| *time).context("there are tries")?;
            findings = stepped;
            times.push(time.as_secs_f64() * 1e3);
        }
        times.sort_by(f64::total_cmp);
        println!(
            "{qps:7}  {name:24}{:8.2}{:8.2}{:10}",
            times[times.len() / 2],
            times[times.len() - 1],
            findings.list().len()
        );
    }
    Ok(())
}
