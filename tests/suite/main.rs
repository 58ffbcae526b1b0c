//! The end-to-end tests: one file per area, each with a `register` function and a line in the list below.

use std::process::ExitCode;

use rdmatrace_tests::Suite;

mod auto;
mod capabilities;
mod connections;
mod control;
mod dashboard;
mod edge;
mod findings;
mod fixtures;
mod generator;
mod install;
mod leaving;
mod middleware;
mod passive;
mod programs;
mod queues;
mod recordings;
mod refusals;
mod serve;
mod sim;
mod stat;
mod survival;
mod targets;
mod udapl;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    suite.area("fixtures", fixtures::register);
    suite.area("programs", programs::register);
    suite.area("edge", edge::register);
    suite.area("targets", targets::register);
    suite.area("auto", auto::register);
    suite.area("refusals", refusals::register);
    suite.area("capabilities", capabilities::register);
    suite.area("install", install::register);
    suite.area("leaving", leaving::register);
    suite.area("survival", survival::register);
    suite.area("passive", passive::register);
    suite.area("queues", queues::register);
    suite.area("sim", sim::register);
    suite.area("findings", findings::register);
    suite.area("stat", stat::register);
    suite.area("dashboard", dashboard::register);
    suite.area("generator", generator::register);
    suite.area("connections", connections::register);
    suite.area("control", control::register);
    suite.area("middleware", middleware::register);
    suite.area("udapl", udapl::register);
    suite.area("recordings", recordings::register);
    suite.area("serve", serve::register);
    suite.main()
}
