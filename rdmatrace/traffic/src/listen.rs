//! The responder's side of a run between two processes. Nothing that the peer sends is taken on trust.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;

use crate::barrier::{Barrier, Participant, Phase, is_interrupted};
use crate::cli::Cli;
use crate::host::Host;
use crate::idle::{Idler, MAX_SLEEP};
use crate::ledger::Ledger;
use crate::meter::{Display, say};
use crate::protocol::{Answer, Hello, Lane, Order, VERSION};
use crate::responder::Responder;
use crate::run::{announce, join};
use crate::verbs::{self, Device};
use crate::wire::Wire;
use crate::workload::MAX_THREADS;

/// Busy turns between two looks at the socket.
const TURNS_PER_LOOK: u32 = 64;

/// Serves one run at `address`.
pub fn listen(cli: &Cli, address: SocketAddr, barrier: &Barrier, ledger: &Ledger) -> Result<()> {
    Device::require(&cli.selector(None, false))?;
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen at {address}"))?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    say(format_args!("listening at {address}"));
    announce(cli.ready_file.as_deref(), &format!("{address}\n"))?;

    let Some(mut first) = accept(&listener, cli.timeout, Duration::MAX)? else { return Ok(()) };
    let (host, mut wires) =
        welcome(cli, listener, &mut first, ledger).map_err(|error| give_up(&mut first, error))?;
    say(format_args!(
        "{}, responding to {}; only sends and writes with immediate data show here",
        host.device, first.peer
    ));
    wires.insert(0, first);

    let (host, budget) = (&host, &AtomicU64::new(cli.max_memory.as_u64()));
    thread::scope(|scope| {
        let threads = wires.into_iter().map(|mut wire| {
            let mut participant = barrier.participant();
            scope.spawn(move || {
                serve(host, &mut wire, budget, &mut participant).map_err(|error| give_up(&mut wire, error))
            })
        });
        let threads = threads.collect();
        let mut display = Display::new(&host.meter, cli.interval);
        barrier.begin(Phase::Teardown);
        barrier.gather(Phase::Teardown, || display.tick());
        join(threads).map(|()| display.finish())
    })
}

/// Tells the peer why, if it still listens.
fn give_up(wire: &mut Wire, error: anyhow::Error) -> anyhow::Error {
    let _ = wire.send(&Answer::Failed(format!("{error:#}")));
    error
}

/// The next connection; none if a signal comes, or `patience` ends, first.
fn accept(listener: &TcpListener, timeout: Duration, patience: Duration) -> Result<Option<Wire>> {
    let start = Instant::now();
    while !is_interrupted() && start.elapsed() < patience {
        match listener.accept() {
            Ok((stream, _)) => return Wire::new(stream, timeout).map(Some),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                verbs::wait([None, None], Some(listener.as_fd()), MAX_SLEEP)?
            }
            Err(error) => return Err(error).context("cannot accept a connection"),
        }
    }
    Ok(None)
}

/// Reads the first greeting, takes the run's other connections, stops listening, and opens the device.
fn welcome(cli: &Cli, listener: TcpListener, first: &mut Wire, ledger: &Ledger) -> Result<(Host, Vec<Wire>)> {
    let Hello { rdmatrace_gen: version, run, lanes, cm } = first.receive()?;
    ensure!(
        version == VERSION,
        "the ends speak protocols {version} and {VERSION}; run the same release at both"
    );
    ensure!(
        (1..=MAX_THREADS + 1).contains(&lanes),
        "the peer asks for {lanes} threads; the most is {MAX_THREADS}"
    );
    let mut others = Vec::new();
    for _ in 1..lanes {
        let mut wire = accept(&listener, cli.timeout, cli.timeout)?
            .context("the peer's other threads did not connect")?;
        let is_same_run = wire.peer.ip() == first.peer.ip() && wire.receive::<Hello>()?.run == run;
        ensure!(is_same_run, "a second peer connected from {}; a listener serves one", wire.peer);
        others.push(wire);
    }
    let local_ip = first.local.ip().to_canonical();
    let device = Device::open(&cli.selector(Some(local_ip), cm), ledger)?;
    let cm_address = cli.cm_address.or(device.port.ip()).or(Some(local_ip));
    Ok((Host { device, cm_address, timeout: cli.timeout, meter: Default::default() }, others))
}

/// Checks what the peer means to do, and takes the memory for it out of `budget`.
fn admit(lane: &Lane, budget: &AtomicU64) -> Result<()> {
    lane.workload.validate()?;
    ensure!(
        lane.connections > 0 && !lane.workload.ops.is_empty() && !lane.workload.sizes.is_empty(),
        "they are empty"
    );
    let needed = Responder::memory_bytes(lane);
    budget.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(needed)).map(drop).map_err(|left| {
        anyhow!(
            "a thread needs {} at the listener, which has {} left of its --max-memory",
            ByteSize(needed),
            ByteSize(left)
        )
    })
}

/// Responds to one of the peer's threads until it is finished.
fn serve(host: &Host, wire: &mut Wire, budget: &AtomicU64, participant: &mut Participant) -> Result<()> {
    let lane: Lane = wire.receive()?;
    admit(&lane, budget).context("the requester's settings are refused")?;
    let mut responder = Responder::new(host, &lane)?;
    wire.send(&Answer::Done)?;

    let (mut idler, mut turns) = (Idler::new(lane.workload.events, lane.paced), 0u32);
    loop {
        turns = turns.wrapping_add(1);
        let looks = if responder.progress()? {
            idler.reset();
            turns.is_multiple_of(TURNS_PER_LOOK)
        } else {
            idler.rest(
                [responder.cq(), None],
                Some(wire.socket()),
                responder.cq().is_some(),
                Duration::MAX,
            )?
        };
        if !looks {
            continue;
        }
        host.meter.add(&mut responder.tally);
        if is_interrupted() {
            bail!("the listener was interrupted");
        }
        let Some(order) = wire.try_receive()? else { continue };
        let is_last = matches!(order, Order::Finish);
        let answer = responder.obey(order)?;
        if let Answer::Settled { failure: Some(failure), .. } = &answer {
            say(format_args!("as the peer intended, a receive failed: {failure}"));
        }
        wire.send(&answer)?;
        if is_last {
            return participant.done(|| Ok(()));
        }
    }
}
