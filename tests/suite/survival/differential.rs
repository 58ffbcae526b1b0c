//! Seeded programs observe the same with a tracer as without, whatever becomes of that tracer.

use std::thread;
use std::time::Duration;

use rdmatrace_tests::{Cmd, Crowd, Engine, Signal, Start, Suite, Test, on};

use super::{assert_exact_or_marked, build, tally, writes_in};

/// The programs that run under one tracer.
const PROGRAMS: u64 = 2;

pub fn register(suite: &mut Suite) {
    for start in Start::BOTH {
        let name = format!("mixed_programs_behave_as_they_do_bare::{start}");
        suite.each_engine(&name, on::CARD, move |t, engine| mixed(t, engine, start, 1));
        suite
            .each_engine(&name, on::CARD, move |t, engine| mixed(t, engine, start, 25))
            .long(Duration::from_secs(1800));
    }
}

fn observations(output: &str) -> Vec<&str> {
    output.lines().filter(|line| !line.starts_with('{')).collect()
}

fn mixed(t: &Test, engine: Engine, start: Start, rounds: usize) {
    let mixer = build(t, "g++ -O1 -pthread", "mixer.cpp", "-libverbs");
    let mut random = fastrand::Rng::with_seed(start as u64);
    for fate in [None, Some(Signal::SIGSTOP), Some(Signal::SIGKILL)].repeat(rounds) {
        let commands: Vec<Cmd> = (0..PROGRAMS).map(|_| mixer.clone().arg(random.u16(..))).collect();
        let Crowd { members, mut tracer } = Crowd::start(t, engine.stat(), start, &commands, |members| {
            members.iter().for_each(|member| member.wait_for_output("ready"));
        });
        members.iter().for_each(|member| member.tell("go"));
        if let Some(signal) = fate {
            let lines = random.usize(1..16);
            t.wait_for("some steps", || members[0].output.stdout().lines().count() >= lines);
            thread::sleep(Duration::from_micros(random.u64(..5000)));
            tracer.process.signal(signal);
        }
        members.iter().for_each(|member| member.wait_for_success());
        let mut writes = 0;
        for (member, command) in members.iter().zip(&commands) {
            let (bare, traced) = (t.run(command).success().stdout, member.output.stdout());
            assert!(bare.contains("recv gave 8, write 1048576, epoll_wait 1") && bare.contains("0 stray"));
            assert_eq!(observations(&traced), observations(&bare), "of {command}, after {fate:?}");
            writes += tally(&traced);
        }
        match fate {
            Some(Signal::SIGKILL) => _ = tracer.process.wait(),
            None if start == Start::Launched => {
                let report = tracer.finish();
                assert_eq!(writes_in(&report), Some(writes), "{}", report["health"]);
                report.assert_complete();
            }
            _ => {
                // It may have woken itself to let a thread go, and ended since.
                _ = nix::sys::signal::kill(
                    nix::unistd::Pid::from_raw(tracer.process.pid() as i32),
                    Signal::SIGCONT,
                );
                assert_exact_or_marked(&tracer.finish(), writes);
            }
        }
    }
}
