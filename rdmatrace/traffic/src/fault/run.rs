//! The thread that causes a fault: it prepares, waits for its trigger, acts, and reports.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::Fault;
use super::faulty::FaultyConnection;
use crate::barrier::{Participant, is_interrupted};
use crate::host::Host;
use crate::ledger::{FaultEntry, Ledger};
use crate::meter::say;
use crate::wire::Wire;
use crate::workload::Api;

const NAP: Duration = Duration::from_millis(5);
const NO_RDMA_TIME: Duration = Duration::from_secs(3);

/// A fault, and how long after the start of traffic it comes.
#[derive(Clone, Copy)]
pub struct Trigger {
    pub fault: &'static Fault,
    pub after: Duration,
    pub api: Api,
}

/// The run was cut short, which is not this thread's failure.
#[derive(Debug)]
struct Abandoned;

impl fmt::Display for Abandoned {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("the run was cut short")
    }
}

/// What a fault has to work with.
pub struct FaultRun<'a, 'barrier> {
    pub faulty: FaultyConnection,
    pub ledger: &'a Ledger,
    pub participant: &'a mut Participant<'barrier>,
    /// Whether the CQ is polled while the thread waits.
    pub polls: bool,
    /// The QP that the fault is on, and the one that it faces.
    pub qps: (Option<u32>, Option<u32>),
    after: Duration,
}

impl FaultRun<'_, '_> {
    /// Preparation is over: returns when it is time for the fault.
    pub fn trigger(&mut self) -> Result<()> {
        if let Some(connection) = &self.faulty.connection {
            self.qps = (Some(connection.qp.num()), Some(connection.far.qp));
        }
        self.participant.ready(|| self.faulty.peer.tend())?;
        self.wait(self.after)
    }

    /// Lets `time` pass.
    pub fn wait(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            ensure!(!self.participant.is_aborted(), Abandoned);
            let Some(left) = time.checked_sub(start.elapsed()) else { return Ok(()) };
            std::thread::sleep(NAP.min(left));
            tend(&mut self.faulty, self.polls)?;
        }
    }
}

fn tend(faulty: &mut FaultyConnection, polls: bool) -> Result<()> {
    if polls { faulty.poll() } else { faulty.peer.tend() }
}

/// Causes the fault, and leaves its objects as they are until the run ends.
pub fn run(
    host: &Host,
    trigger: Trigger,
    wire: Option<Wire>,
    ledger: &Ledger,
    participant: &mut Participant,
) -> Result<()> {
    let faulty = FaultyConnection::new(host, &trigger.fault.lane(trigger.api), wire)?;
    let mut run =
        FaultRun { faulty, ledger, participant, polls: false, qps: (None, None), after: trigger.after };
    match trigger.fault.cause.context("this fault takes no device")?(&mut run) {
        Ok(outcome) => report(trigger.fault, run.qps, outcome, ledger),
        Err(error) if error.is::<Abandoned>() => {}
        Err(error) => {
            return Err(error.context(format!("cannot cause {} on {}", trigger.fault.name, host.device.name)));
        }
    }
    run.participant.done(|| tend(&mut run.faulty, run.polls))?;
    run.faulty.finish()
}

/// The fault of a process that never touches RDMA.
pub fn run_without_device(fault: &'static Fault, duration: Option<Duration>, ledger: &Ledger) {
    let (start, time) = (Instant::now(), duration.unwrap_or(NO_RDMA_TIME));
    while start.elapsed() < time && !is_interrupted() {
        std::thread::sleep(NAP);
    }
    report(fault, (None, None), format!("no verbs call in {:.1?}", start.elapsed()), ledger);
}

fn report(
    fault: &Fault,
    (qp_num, peer_qp_num): (Option<u32>, Option<u32>),
    outcome: String,
    ledger: &Ledger,
) {
    let place = qp_num.map(|qp| format!(" on QP {qp}")).unwrap_or_default();
    say(format_args!("fault {}{place}: {}: {outcome}", fault.name, fault.action));
    ledger.note_fault(FaultEntry { name: fault.name, finding: fault.finding, qp_num, peer_qp_num, outcome });
}
