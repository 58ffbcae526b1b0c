//! Faults of the data path. Each returns what the verbs library said, or fails if it said something else.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::MESSAGE_BYTES;
use super::control::refusal;
use super::faulty::FaultyConnection;
use super::run::FaultRun;
use crate::host::Host;
use crate::protocol::{Defect, Order};
use crate::verbs::{Device, Region, Remote, Request, Retries, Selector, Status};

/// Gives up on a silent peer in about half a second.
const IMPATIENT: Retries = Retries { timeout: 15, retry_cnt: 3, ..Retries::HEALTHY };
const ENDLESS: Retries = Retries { timeout: 0, ..Retries::HEALTHY };
/// The code for 655 ms.
const LONGEST_RNR_TIMER: u8 = 0;
/// The code for 10 ms.
const BRISK_RNR_TIMER: u8 = 20;
/// Sound requests behind the one that fails, for the QP to flush.
const FOLLOWERS: u64 = 3;
const OVERSHOOT_BYTES: usize = 64;
const STALL_TIME: Duration = Duration::from_secs(4);
const CRAWLING_SENDS: u32 = 8;
const RECEIVE_DELAY: Duration = Duration::from_millis(200);
/// More than any provider rounds the queue up to.
const MAX_POSTS_TO_FILL: u32 = 4096;
const IMBALANCE_TIME: Duration = Duration::from_secs(13);
const IMBALANCE_ROUND: Duration = Duration::from_millis(10);
const IMBALANCE_RATIO: u64 = 10;

/// Posts a request as `spoil` leaves it, with sound ones behind it, and expects it to fail in one of these ways.
fn fail(
    faulty: &mut FaultyConnection,
    expected: &[Status],
    spoil: impl for<'a> Fn(Request<'a>, &'a Region) -> Request<'a>,
) -> Result<String> {
    let first = faulty.statuses.len();
    faulty.post(1 + FOLLOWERS, spoil)?;
    faulty.drain()?;
    let status = faulty.statuses[first];
    ensure!(expected.contains(&status), "the request ended with {status}, not {}", expected[0]);
    let flushed = faulty.statuses[first..].iter().filter(|status| **status == Status::FLUSHED).count();
    Ok(format!("{status}, then {flushed} flushed"))
}

/// Posts a sound request, and expects to hear nothing of it.
fn stall(run: &mut FaultRun) -> Result<String> {
    run.polls = true;
    run.faulty.post(1, |request, _| request)?;
    run.wait(STALL_TIME)?;
    match run.faulty.statuses.first() {
        Some(status) => bail!("the request ended with {status}"),
        None => Ok(format!("no completion in {STALL_TIME:?}")),
    }
}

/// Connects, and waits for the trigger.
fn connected<'a>(
    run: &'a mut FaultRun,
    defect: Option<Defect>,
    retries: Retries,
) -> Result<&'a mut FaultyConnection> {
    run.faulty.connect(defect, retries)?;
    run.trigger()?;
    Ok(&mut run.faulty)
}

/// Connects to a QP that will not answer, and waits for the trigger.
fn unheard<'a>(run: &'a mut FaultRun, retries: Retries) -> Result<&'a mut FaultyConnection> {
    run.faulty.connect_to_deaf(retries)?;
    run.trigger()?;
    Ok(&mut run.faulty)
}

pub fn peer_unreachable(run: &mut FaultRun) -> Result<String> {
    fail(unheard(run, IMPATIENT)?, &[Status::RETRIES_EXCEEDED], |request, _| request)
}

pub fn peer_lost(run: &mut FaultRun) -> Result<String> {
    let faulty = connected(run, None, IMPATIENT)?;
    faulty.work(1 + FOLLOWERS)?;
    faulty.close_far()?;
    fail(faulty, &[Status::RETRIES_EXCEEDED], |request, _| request)
}

pub fn rnr_exhausted(run: &mut FaultRun) -> Result<String> {
    let retries = Retries { rnr_retry: 1, min_rnr_timer: BRISK_RNR_TIMER, ..Retries::HEALTHY };
    fail(connected(run, Some(Defect::NoReceives), retries)?, &[Status::RNR_RETRIES_EXCEEDED], |request, _| {
        request
    })
}

pub fn rnr_stall(run: &mut FaultRun) -> Result<String> {
    connected(run, Some(Defect::NoReceives), Retries { min_rnr_timer: BRISK_RNR_TIMER, ..Retries::HEALTHY })?;
    stall(run)
}

pub fn rnr_crawl(run: &mut FaultRun) -> Result<String> {
    let retries = Retries { min_rnr_timer: LONGEST_RNR_TIMER, ..Retries::HEALTHY };
    let far = connected(run, Some(Defect::NoReceives), retries)?.connection()?.far;
    run.polls = true;
    let start = Instant::now();
    for _ in 0..CRAWLING_SENDS {
        run.faulty.post(1, |request, _| request)?;
        run.wait(RECEIVE_DELAY)?;
        run.faulty.peer.order(Order::PostReceive { qp: far.qp })?;
        run.faulty.succeed()?;
    }
    let mean = start.elapsed() / CRAWLING_SENDS;
    run.faulty.peer.settle(&far, CRAWLING_SENDS.into(), None)?;
    Ok(format!("{CRAWLING_SENDS} succeeded, in {mean:.0?} each"))
}

pub fn silent_peer(run: &mut FaultRun) -> Result<String> {
    unheard(run, ENDLESS)?;
    stall(run)
}

pub fn unpolled(run: &mut FaultRun) -> Result<String> {
    connected(run, None, Retries::HEALTHY)?.post(1, |request, _| request)?;
    run.wait(STALL_TIME)?;
    Ok(format!("posted, and no poll in {STALL_TIME:?}"))
}

/// A card never frees an unsignaled request's slot by itself. Soft-RoCE does, unless the peer is silent.
pub fn send_queue_full(run: &mut FaultRun) -> Result<String> {
    let faulty = unheard(run, ENDLESS)?;
    for accepted in 0..MAX_POSTS_TO_FILL {
        if let Err(error) = faulty.post(1, |request, _| Request { signaled: false, ..request }) {
            return Ok(format!("{error:#}, after {accepted}"));
        }
    }
    bail!("the queue took {MAX_POSTS_TO_FILL} requests")
}

pub fn too_many_sges(run: &mut FaultRun) -> Result<String> {
    let faulty = connected(run, None, Retries::HEALTHY)?;
    let pieces = faulty.connection()?.qp.granted.max_send_sge + 1;
    let posted =
        faulty.post(1, |request, region| Request { pieces, local: region.span(0, pieces * 8), ..request });
    Ok(format!("{}, for {pieces} SGEs", refusal(posted)?))
}

pub fn inline_too_long(run: &mut FaultRun) -> Result<String> {
    let faulty = connected(run, None, Retries::HEALTHY)?;
    let bytes = faulty.connection()?.qp.granted.max_inline_data + 1;
    ensure!(bytes <= MESSAGE_BYTES, "the QP takes {} inline bytes", bytes - 1);
    let posted =
        faulty.post(1, |request, region| Request { inline: true, local: region.span(0, bytes), ..request });
    Ok(format!("{}, for {bytes} bytes", refusal(posted)?))
}

pub fn missing_right(run: &mut FaultRun) -> Result<String> {
    fail(
        connected(run, Some(Defect::ReadOnlyRegion), Retries::HEALTHY)?,
        &[Status::REMOTE_ACCESS],
        |request, _| request,
    )
}

pub fn remote_overrun(run: &mut FaultRun) -> Result<String> {
    fail(connected(run, None, Retries::HEALTHY)?, &[Status::REMOTE_ACCESS], |request, _| Request {
        remote: request.remote.offset(OVERSHOOT_BYTES),
        ..request
    })
}

pub fn unknown_rkey(run: &mut FaultRun) -> Result<String> {
    fail(connected(run, None, Retries::HEALTHY)?, &[Status::REMOTE_ACCESS], |request, _| Request {
        remote: Remote { key: request.remote.key ^ Remote::KEY_GARBLE, ..request.remote },
        ..request
    })
}

/// A read, because Soft-RoCE reports a write's bad lkey with another status, or not at all.
pub fn unknown_lkey(run: &mut FaultRun) -> Result<String> {
    fail(connected(run, None, Retries::HEALTHY)?, &[Status::LOCAL_PROTECTION], |request, _| Request {
        local: request.local.with_unknown_key(),
        ..request
    })
}

pub fn local_overrun(run: &mut FaultRun) -> Result<String> {
    fail(connected(run, None, Retries::HEALTHY)?, &[Status::LOCAL_PROTECTION], |request, _| Request {
        local: request.local.shifted(OVERSHOOT_BYTES as u64),
        ..request
    })
}

pub fn recv_too_small(run: &mut FaultRun) -> Result<String> {
    let faulty = connected(run, Some(Defect::SmallReceives), Retries::HEALTHY)?;
    let sender =
        fail(faulty, &[Status::REMOTE_INVALID_REQUEST, Status::REMOTE_OPERATION], |request, _| request)?;
    let far = faulty.connection()?.far;
    let (_, receiver) = faulty.peer.settle(&far, 1, None)?;
    Ok(format!("{sender}; at the receiver, {}", receiver.context("the receive succeeded")?))
}

pub fn closed_qp(run: &mut FaultRun) -> Result<String> {
    let faulty = connected(run, Some(Defect::ClosedQp), Retries::HEALTHY)?;
    fail(faulty, &[Status::REMOTE_INVALID_REQUEST], |request, _| request)
}

pub fn cq_overrun(run: &mut FaultRun) -> Result<String> {
    let faulty = connected(run, None, Retries::HEALTHY)?;
    let entries = faulty.cq.capacity();
    faulty.post(u64::from(entries) + 1, |request, _| request)?;
    let event = faulty.host.device.await_cq_error(faulty.host.timeout)?;
    // The lost completion would look like a stall for as long as its QP lived.
    faulty.poll()?;
    faulty.close_far()?;
    faulty.connection = None;
    Ok(format!("asynchronous event: {event}, on a CQ of {entries}"))
}

pub fn rail_imbalance(run: &mut FaultRun) -> Result<String> {
    let first = run.faulty.host.device.clone();
    let other = Selector { except: Some((first.name.clone(), first.port.number)), ..Selector::default() };
    let device = Device::open(&other, run.ledger).context("it needs a second active port")?;
    let mut second =
        FaultyConnection::new(&Host { device, ..run.faulty.host.clone() }, &run.faulty.lane, None)?;
    second.connect(None, Retries::HEALTHY)?;
    connected(run, None, Retries::HEALTHY)?;
    run.qps = (None, None);
    let (start, mut bytes) = (Instant::now(), 0);
    while start.elapsed() < IMBALANCE_TIME {
        run.faulty.work(IMBALANCE_RATIO)?;
        second.work(1)?;
        bytes += u64::from(MESSAGE_BYTES);
        run.wait(IMBALANCE_ROUND)?;
    }
    Ok(format!("{} bytes on {}, {bytes} on {}", bytes * IMBALANCE_RATIO, first.name, second.host.device.name))
}
