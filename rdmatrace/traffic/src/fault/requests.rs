//! Faults of the data path. Each returns what the verbs library said, or fails if it said something else.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::MESSAGE_BYTES;
use super::control::refusal;
use super::rig::Rig;
use super::scene::Scene;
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
    rig: &mut Rig,
    expected: &[Status],
    spoil: impl for<'a> Fn(Request<'a>, &'a Region) -> Request<'a>,
) -> Result<String> {
    let first = rig.statuses.len();
    rig.post(1 + FOLLOWERS, spoil)?;
    rig.drain()?;
    let status = rig.statuses[first];
    ensure!(expected.contains(&status), "the request ended with {status}, not {}", expected[0]);
    let flushed = rig.statuses[first..].iter().filter(|status| **status == Status::FLUSHED).count();
    Ok(format!("{status}, then {flushed} flushed"))
}

/// Posts a sound request, and expects to hear nothing of it.
fn stall(scene: &mut Scene) -> Result<String> {
    scene.polls = true;
    scene.rig.post(1, |request, _| request)?;
    scene.wait(STALL_TIME)?;
    match scene.rig.statuses.first() {
        Some(status) => bail!("the request ended with {status}"),
        None => Ok(format!("no completion in {STALL_TIME:?}")),
    }
}

/// Connects, and waits for the cue.
fn connected<'a>(scene: &'a mut Scene, defect: Option<Defect>, retries: Retries) -> Result<&'a mut Rig> {
    scene.rig.connect(defect, retries)?;
    scene.cue()?;
    Ok(&mut scene.rig)
}

/// Connects to a QP that will not answer, and waits for the cue.
fn unheard<'a>(scene: &'a mut Scene, retries: Retries) -> Result<&'a mut Rig> {
    scene.rig.connect_to_deaf(retries)?;
    scene.cue()?;
    Ok(&mut scene.rig)
}

pub fn peer_unreachable(scene: &mut Scene) -> Result<String> {
    fail(unheard(scene, IMPATIENT)?, &[Status::RETRIES_EXCEEDED], |request, _| request)
}

pub fn peer_lost(scene: &mut Scene) -> Result<String> {
    let rig = connected(scene, None, IMPATIENT)?;
    rig.work(1 + FOLLOWERS)?;
    rig.close_far()?;
    fail(rig, &[Status::RETRIES_EXCEEDED], |request, _| request)
}

pub fn rnr_exhausted(scene: &mut Scene) -> Result<String> {
    let retries = Retries { rnr_retry: 1, min_rnr_timer: BRISK_RNR_TIMER, ..Retries::HEALTHY };
    fail(
        connected(scene, Some(Defect::NoReceives), retries)?,
        &[Status::RNR_RETRIES_EXCEEDED],
        |request, _| request,
    )
}

pub fn rnr_stall(scene: &mut Scene) -> Result<String> {
    connected(
        scene,
        Some(Defect::NoReceives),
        Retries { min_rnr_timer: BRISK_RNR_TIMER, ..Retries::HEALTHY },
    )?;
    stall(scene)
}

pub fn rnr_crawl(scene: &mut Scene) -> Result<String> {
    let retries = Retries { min_rnr_timer: LONGEST_RNR_TIMER, ..Retries::HEALTHY };
    let far = connected(scene, Some(Defect::NoReceives), retries)?.connection()?.far;
    scene.polls = true;
    let start = Instant::now();
    for _ in 0..CRAWLING_SENDS {
        scene.rig.post(1, |request, _| request)?;
        scene.wait(RECEIVE_DELAY)?;
        scene.rig.peer.order(Order::PostReceive { qp: far.qp })?;
        scene.rig.succeed()?;
    }
    let mean = start.elapsed() / CRAWLING_SENDS;
    scene.rig.peer.settle(&far, CRAWLING_SENDS.into(), None)?;
    Ok(format!("{CRAWLING_SENDS} succeeded, in {mean:.0?} each"))
}

pub fn silent_peer(scene: &mut Scene) -> Result<String> {
    unheard(scene, ENDLESS)?;
    stall(scene)
}

pub fn unpolled(scene: &mut Scene) -> Result<String> {
    connected(scene, None, Retries::HEALTHY)?.post(1, |request, _| request)?;
    scene.wait(STALL_TIME)?;
    Ok(format!("posted, and no poll in {STALL_TIME:?}"))
}

/// A card never frees an unsignaled request's slot by itself. Soft-RoCE does, unless the peer is silent.
pub fn send_queue_full(scene: &mut Scene) -> Result<String> {
    let rig = unheard(scene, ENDLESS)?;
    for accepted in 0..MAX_POSTS_TO_FILL {
        if let Err(error) = rig.post(1, |request, _| Request { signaled: false, ..request }) {
            return Ok(format!("{error:#}, after {accepted}"));
        }
    }
    bail!("the queue took {MAX_POSTS_TO_FILL} requests")
}

pub fn too_many_sges(scene: &mut Scene) -> Result<String> {
    let rig = connected(scene, None, Retries::HEALTHY)?;
    let pieces = rig.connection()?.qp.granted.max_send_sge + 1;
    let posted =
        rig.post(1, |request, region| Request { pieces, local: region.span(0, pieces * 8), ..request });
    Ok(format!("{}, for {pieces} SGEs", refusal(posted)?))
}

pub fn inline_too_long(scene: &mut Scene) -> Result<String> {
    let rig = connected(scene, None, Retries::HEALTHY)?;
    let bytes = rig.connection()?.qp.granted.max_inline_data + 1;
    ensure!(bytes <= MESSAGE_BYTES, "the QP takes {} inline bytes", bytes - 1);
    let posted =
        rig.post(1, |request, region| Request { inline: true, local: region.span(0, bytes), ..request });
    Ok(format!("{}, for {bytes} bytes", refusal(posted)?))
}

pub fn missing_right(scene: &mut Scene) -> Result<String> {
    fail(
        connected(scene, Some(Defect::ReadOnlyRegion), Retries::HEALTHY)?,
        &[Status::REMOTE_ACCESS],
        |request, _| request,
    )
}

pub fn remote_overrun(scene: &mut Scene) -> Result<String> {
    fail(connected(scene, None, Retries::HEALTHY)?, &[Status::REMOTE_ACCESS], |request, _| Request {
        remote: request.remote.offset(OVERSHOOT_BYTES),
        ..request
    })
}

pub fn unknown_rkey(scene: &mut Scene) -> Result<String> {
    fail(connected(scene, None, Retries::HEALTHY)?, &[Status::REMOTE_ACCESS], |request, _| Request {
        remote: Remote { key: request.remote.key ^ Remote::KEY_GARBLE, ..request.remote },
        ..request
    })
}

/// A read, because Soft-RoCE reports a write's bad lkey with another status, or not at all.
pub fn unknown_lkey(scene: &mut Scene) -> Result<String> {
    fail(connected(scene, None, Retries::HEALTHY)?, &[Status::LOCAL_PROTECTION], |request, _| Request {
        local: request.local.with_unknown_key(),
        ..request
    })
}

pub fn local_overrun(scene: &mut Scene) -> Result<String> {
    fail(connected(scene, None, Retries::HEALTHY)?, &[Status::LOCAL_PROTECTION], |request, _| Request {
        local: request.local.shifted(OVERSHOOT_BYTES as u64),
        ..request
    })
}

pub fn recv_too_small(scene: &mut Scene) -> Result<String> {
    let rig = connected(scene, Some(Defect::SmallReceives), Retries::HEALTHY)?;
    let sender =
        fail(rig, &[Status::REMOTE_INVALID_REQUEST, Status::REMOTE_OPERATION], |request, _| request)?;
    let far = rig.connection()?.far;
    let (_, receiver) = rig.peer.settle(&far, 1, None)?;
    Ok(format!("{sender}; at the receiver, {}", receiver.context("the receive succeeded")?))
}

pub fn closed_qp(scene: &mut Scene) -> Result<String> {
    let rig = connected(scene, Some(Defect::ClosedQp), Retries::HEALTHY)?;
    fail(rig, &[Status::REMOTE_INVALID_REQUEST], |request, _| request)
}

pub fn cq_overrun(scene: &mut Scene) -> Result<String> {
    let rig = connected(scene, None, Retries::HEALTHY)?;
    let entries = rig.cq.capacity();
    rig.post(u64::from(entries) + 1, |request, _| request)?;
    let event = rig.host.device.await_cq_error(rig.host.timeout)?;
    // The lost completion would look like a stall for as long as its QP lived.
    rig.poll()?;
    rig.close_far()?;
    rig.connection = None;
    Ok(format!("asynchronous event: {event}, on a CQ of {entries}"))
}

pub fn rail_imbalance(scene: &mut Scene) -> Result<String> {
    let first = scene.rig.host.device.clone();
    let other = Selector { except: Some((first.name.clone(), first.port.number)), ..Selector::default() };
    let device = Device::open(&other, scene.ledger).context("it needs a second active port")?;
    let mut second = Rig::new(&Host { device, ..scene.rig.host.clone() }, &scene.rig.lane, None)?;
    second.connect(None, Retries::HEALTHY)?;
    connected(scene, None, Retries::HEALTHY)?;
    scene.qps = (None, None);
    let (start, mut bytes) = (Instant::now(), 0);
    while start.elapsed() < IMBALANCE_TIME {
        scene.rig.work(IMBALANCE_RATIO)?;
        second.work(1)?;
        bytes += u64::from(MESSAGE_BYTES);
        scene.wait(IMBALANCE_ROUND)?;
    }
    Ok(format!("{} bytes on {}, {bytes} on {}", bytes * IMBALANCE_RATIO, first.name, second.host.device.name))
}
