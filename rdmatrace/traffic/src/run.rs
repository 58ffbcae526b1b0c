//! The requester's side of a run, alone or towards a listener.

use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::thread::{self, ScopedJoinHandle};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};

use crate::barrier::{Barrier, Phase};
use crate::cli::{Cli, DEFAULT_PORT};
use crate::fault;
use crate::host::Host;
use crate::ledger::Ledger;
use crate::meter::{Display, say};
use crate::protocol::{Hello, Lane, VERSION};
use crate::requester::{self, Job};
use crate::verbs::{self, Device};
use crate::wire::Wire;
use crate::workload::Workload;

/// Runs the traffic that `cli` asks for.
pub fn run(cli: &Cli, barrier: &Barrier, ledger: &Ledger) -> Result<()> {
    let trigger = cli.trigger();
    let lanes = u32::from(trigger.is_some()) + if cli.has_traffic() { cli.threads.get() } else { 0 };
    let cm = cli.workload.cm || trigger.is_some_and(|trigger| trigger.fault.lane(trigger.api).workload.cm);
    if lanes == 1 {
        // SAFETY: the first thread is started below.
        unsafe { verbs::promise_one_thread() };
    }
    Device::require(&cli.selector(None, cm))?;
    let wires =
        cli.connect.as_ref().map(|address| dial(cli, address, lanes, cm)).transpose()?.unwrap_or_default();
    let device = Device::open(&cli.selector(wires.first().map(|wire| wire.local.ip()), cm), ledger)?;
    let host = Host { device, cm_address: cli.cm_address, timeout: cli.timeout, meter: Default::default() };
    let mut workload =
        Workload { depth: cli.depth(host.device.limits.max_cqe as u32), ..cli.workload.clone() };
    workload.complete(&host.device);
    let (qps, limit) =
        (u64::from(cli.connections()) * if wires.is_empty() { 2 } else { 1 }, host.device.limits.max_qp);
    ensure!(
        qps <= limit as u64,
        "--qps needs {qps} QPs here, but {} allows {limit} (max_qp); lower it",
        host.device.name
    );
    let jobs = if cli.has_traffic() { jobs(cli, &workload) } else { Vec::new() };
    let towards =
        wires.first().map_or("within this process".to_owned(), |wire| format!("towards {}", wire.peer));

    let (host, mut wires) = (&host, wires.into_iter());
    thread::scope(|scope| {
        let mut seats: Vec<_> = (0..lanes).map(|_| barrier.participant()).collect();
        let fault_seat = trigger.and_then(|trigger| Some((trigger, seats.pop()?)));
        let threads = jobs.iter().zip(seats).map(|(job, mut participant)| {
            let wire = wires.next();
            scope.spawn(move || requester::run(host, job, wire, &mut participant))
        });
        let mut threads: Vec<_> = threads.collect();
        if let Some((trigger, mut participant)) = fault_seat {
            let wire = wires.next();
            threads.push(scope.spawn(move || fault::run(host, trigger, wire, ledger, &mut participant)));
        }
        let conducted =
            conduct(cli, barrier, host, &format!("{}, {towards}: {}", host.device, summary(cli, &workload)));
        join(threads).and(conducted)
    })
}

/// Takes the threads through the phases of the run, and prints their rates.
fn conduct(cli: &Cli, barrier: &Barrier, host: &Host, headline: &str) -> Result<()> {
    barrier.gather(Phase::Traffic, || ());
    let announced = if barrier.is_aborted() { Ok(()) } else { announce(cli.ready_file.as_deref(), "") };
    if announced.is_err() {
        barrier.abort();
    }
    let is_shown = cli.has_traffic() && !barrier.is_aborted();
    if is_shown {
        say(headline);
    }
    barrier.hold(cli.wait_before_traffic.as_deref());

    let (mut display, start) = (Display::new(&host.meter, cli.interval), Instant::now());
    barrier.begin(Phase::Traffic);
    barrier.gather(Phase::Teardown, || {
        if is_shown {
            display.tick();
        }
        if cli.duration.is_some_and(|duration| start.elapsed() >= duration) {
            barrier.stop();
        }
    });
    if is_shown {
        display.finish();
    }
    barrier.hold(cli.wait_before_teardown.as_deref());
    barrier.begin(Phase::Teardown);
    announced
}

/// Creates the ready file, if one is wanted.
pub fn announce(file: Option<&Path>, text: &str) -> Result<()> {
    file.map_or(Ok(()), |file| {
        std::fs::write(file, text).with_context(|| format!("cannot create {}", file.display()))
    })
}

/// Waits for all threads, and returns the first error.
pub fn join(threads: Vec<ScopedJoinHandle<Result<()>>>) -> Result<()> {
    let outcomes =
        threads.into_iter().map(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("a thread panicked"))));
    outcomes.collect::<Vec<_>>().into_iter().collect()
}

/// Deals the connections out to the threads, and the count and rate out to the connections.
fn jobs(cli: &Cli, workload: &Workload) -> Vec<Job> {
    let (threads, connections) = (cli.threads.get(), cli.connections());
    let quota = |number: u32| {
        let share = |count: u64| {
            count / u64::from(connections) + u64::from(u64::from(number) < count % u64::from(connections))
        };
        (number, cli.count.map_or(u64::MAX, share))
    };
    let job = |thread: u32| {
        let quotas: Vec<_> = (thread..connections).step_by(threads as usize).map(quota).collect();
        let lane =
            Lane { workload: workload.clone(), connections: quotas.len() as u32, paced: cli.rate.is_some() };
        let requests_per_second =
            cli.rate.map(|rate| rate * f64::from(lane.connections) / f64::from(connections));
        Job { lane, quotas, requests_per_second, churn: cli.churn }
    };
    (0..threads).map(job).collect()
}

fn summary(cli: &Cli, workload: &Workload) -> String {
    let ops: Vec<String> = workload.ops.iter().map(|share| share.op.to_string()).collect();
    let least = workload.sizes.iter().map(|range| range.least).min().unwrap_or_default();
    let most = workload.sizes.iter().map(|range| range.most).max().unwrap_or_default();
    let sizes = if least == most { least.to_string() } else { format!("{least} to {most}") };
    let checked = if workload.check { ", checked" } else { "" };
    format!("{} x {}; {}; {sizes} bytes{checked}", cli.connections(), workload.transport, ops.join(", "))
}

/// Opens a connection to the listener for each lane.
fn dial(cli: &Cli, address: &str, lanes: u32, cm: bool) -> Result<Vec<Wire>> {
    let resolved = address.to_socket_addrs().or_else(|_| (address, DEFAULT_PORT).to_socket_addrs());
    let mut candidates: Vec<SocketAddr> =
        resolved.with_context(|| format!("cannot resolve --connect {address}"))?.collect();
    let hello = Hello { rdmatrace_gen: VERSION, run: fastrand::u64(..), lanes, cm };
    let mut wires = Vec::new();
    while wires.len() < lanes as usize {
        let target = *candidates.first().with_context(|| format!("{address} has no address"))?;
        match TcpStream::connect_timeout(&target, cli.timeout) {
            Ok(stream) => {
                let mut wire = Wire::new(stream, cli.timeout)?;
                wire.send(&hello)?;
                wires.push(wire);
            }
            Err(_) if candidates.len() > 1 && wires.is_empty() => drop(candidates.remove(0)),
            Err(error) => {
                return Err(error)
                    .context(format!("cannot reach {target}; start `rdmatrace gen --listen` there first"));
            }
        }
    }
    Ok(wires)
}
