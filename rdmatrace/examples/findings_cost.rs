//! Times the rules on made-up QPs, for `cargo xtask bench findings`: findings_cost QPS

#[path = "../tests/recordings/busy.rs"]
mod busy;

use std::time::Instant;

use anyhow::{Context, Result};
use rdmatrace::analysis::findings::Findings;
use rdmatrace::model::*;
use rdmatrace::source::draft::edit;

const FRAMES: u64 = 21;
/// The frame in which the trouble begins.
const ONSET: u64 = 5;

type Harm = fn(&mut EpActivity);

const CASES: [(&str, Harm); 4] = [
    ("all busy", |_| {}),
    ("all fail at once", |activity| {
        let first_error = Some(Failure { status: Status(12), successes: 1, ..Failure::default() });
        activity.trouble = Some(Box::new(Trouble { first_error, ..Trouble::default() }));
    }),
    ("all stall at once", |activity| {
        activity.waiting = Some(Request { posted_ns: ONSET * busy::SECOND_NS, ..Request::default() });
    }),
    ("all retry a full queue", |activity| {
        let refusal = Refusal { errno: Errno(libc::ENOMEM), ..Refusal::default() };
        let (first_refusal, last_refusal) = (Some(Refusal { accepted_since: 1, ..refusal }), Some(refusal));
        activity.trouble = Some(Box::new(Trouble { first_refusal, last_refusal, ..Trouble::default() }));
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
                edit(&mut busy.draft.world.activity, *id).into_iter().for_each(harm);
            }
            let (frame, previous) = (busy.frame(), world.clone());
            world.apply(&frame);
            // The fastest of several tries, so that a busy machine changes little.
            let tries = (0..5).map(|_| {
                let (mut copy, began) = (findings.clone(), Instant::now());
                copy.step(Engine::Probe, &previous, &world, &frame);
                (began.elapsed(), copy)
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
