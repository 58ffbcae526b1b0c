//! What each control call does to the listed objects and to the counters of its IA.

pub mod arguments;
pub mod connections;
pub mod coverage;
pub mod objects;

use std::sync::Arc;

use rdmatrace_common::calls::Call;
use rdmatrace_common::functions::{Function, Role};
use rdmatrace_common::tables::Key;
use rdmatrace_common::verbs;

use self::arguments::{Registered, view};
use self::connections::Connections;
use self::objects::Objects;
use super::attributes::apply_attributes;
use super::draft::{Draft, edit};
use super::merge::gids::Gids;
use super::process::memory::{Memory, device_name};
use crate::model::IaCounter::*;
use crate::model::{Counter, EpCounter, Errno, EventKind, IaCounter, Id, Life, Mr, QpState};

/// The most regions of one process that are listed. More are counted, but cannot explain a failure.
const MAX_REGIONS: usize = 65_536;

/// The counters of an IA that the control calls move.
pub const COUNTED: &[IaCounter] = IaCounter::ALL.split_at(MrLiveBytes as usize + 1).0;

/// The counter that a successful call moves, and the level that it moves with its direction.
fn effect(role: Role) -> Option<(IaCounter, Option<(IaCounter, i64)>)> {
    Some(match role {
        Role::AllocPd => (PdAlloc, Some((PdLive, 1))),
        Role::FreePd => (PdFree, Some((PdLive, -1))),
        Role::RegMr => (MrReg, Some((MrLive, 1))),
        Role::DeregMr => (MrDereg, Some((MrLive, -1))),
        Role::CreateCq => (CqCreate, Some((CqLive, 1))),
        Role::DestroyCq => (CqDestroy, Some((CqLive, -1))),
        Role::CreateQp => (QpCreate, Some((QpLive, 1))),
        Role::DestroyQp => (QpDestroy, Some((QpLive, -1))),
        Role::CreateSrq => (SrqCreate, Some((SrqLive, 1))),
        Role::DestroySrq => (SrqDestroy, Some((SrqLive, -1))),
        Role::AllocMw => (MwAlloc, None),
        Role::FreeMw => (MwFree, None),
        Role::CreateAh => (AhCreate, None),
        Role::DestroyAh => (AhDestroy, None),
        _ => return None,
    })
}

/// Moves a level, unless the IA is late: then only the kernel knows its levels.
fn shift(draft: &mut Draft, ia: Id, level: IaCounter, amount: i64) {
    if let Some(ia) = edit(&mut draft.world.ias, ia).filter(|ia| !ia.late) {
        ia.counters.set(level, ia.counters.get(level).map(|value| value.saturating_add_signed(amount)));
    }
}

/// Takes in one call. Its context is listed by now, if it can be.
pub fn apply(
    objects: &mut Objects,
    connections: &mut Connections,
    gids: &mut Gids,
    draft: &mut Draft,
    memory: &Memory,
    call: &Call,
    function: Function,
) -> Option<()> {
    let (role, time_ns) = (function.role, draft.moment(call.header.time_ns));
    let ia = match objects.contexts.get(&call.context) {
        None if role == Role::Open => draft.ia(objects.process, &device_name(&call.object)),
        context => context?.ia,
    };
    let qp: verbs::Qp = view(&call.object);
    if call.errno != 0 {
        let is_of_a_qp = matches!(role, Role::ModifyQp | Role::DestroyQp);
        let subject =
            is_of_a_qp.then(|| objects.adopt_qp(draft, call.address, &qp, true)).flatten().unwrap_or(ia);
        let (errno, arguments) =
            ((call.errno > 0).then_some(Errno(call.errno)), arguments::of_failure(call, function, memory));
        draft.count(ia, CallsFailed, 1);
        draft.event(
            time_ns,
            subject,
            EventKind::CallFailed { call: arguments::call_name(role).to_owned(), errno, arguments },
        );
        objects.failing.insert((ia, role));
        return None;
    }
    let mut is_counted = true;
    if let Some((counter, level)) = effect(role) {
        draft.count(ia, counter, 1);
        is_counted = level.is_some_and(|(_, amount)| objects.moves_level(call, amount));
        level.into_iter().filter(|_| is_counted).for_each(|(level, amount)| shift(draft, ia, level, amount));
    }
    // One QP's transition says nothing of another's.
    let recovered = objects
        .failing
        .remove(&(ia, role))
        .then(|| EventKind::CallRecovered { call: arguments::call_name(role).to_owned() });
    let subject = (role == Role::ModifyQp)
        .then(|| objects.adopt_qp(draft, call.address, &qp, true))
        .flatten()
        .unwrap_or(ia);
    recovered.into_iter().for_each(|recovered| draft.event(time_ns, subject, recovered));

    let (kind, size) = match role {
        Role::CreateSrq | Role::DestroySrq | Role::FirstUseSrq => (Key::SRQ, None),
        _ => (Key::CQ, Some(view::<verbs::Cq, _>(&call.object).cqe)),
    };
    match role {
        Role::Open => draft.event(time_ns, ia, EventKind::DeviceOpened),
        Role::Close => objects.close(draft, call.context, call.header.time_ns),
        Role::Devx => edit(&mut draft.world.ias, ia)?.devx = true,
        Role::QueryDevice => {
            let (limits, ia): (verbs::DeviceAttr, _) =
                (view(&call.attributes), edit(&mut draft.world.ias, ia)?);
            (ia.max_qps, ia.max_mrs) = (Some(limits.max_qp.into()), Some(limits.max_mr.into()));
        }
        Role::DeregMr if !is_counted => {}
        Role::RegMr | Role::ReregMr | Role::DeregMr => region(objects, draft, ia, call, function),
        Role::CreateCq | Role::CreateSrq => {
            _ = objects.add_queue(
                draft,
                objects.key(kind, call.address),
                call.context,
                Some(call.entered_ns),
                size,
            )
        }
        Role::FirstUseCq | Role::FirstUseSrq | Role::ResizeCq => {
            let id = objects.adopt_queue(draft, kind, call.context, call.address, size)?;
            edit(&mut draft.world.evds, id)?.size = size;
        }
        Role::DestroyCq | Role::DestroySrq => {
            _ = objects.destroy(draft, objects.key(kind, call.address), call.header.time_ns)
        }
        Role::CreateQp => {
            let id = objects.add_qp(draft, call.address, &qp, call.entered_ns)?;
            edit(&mut draft.world.eps, id)?.limits = Some(arguments::limits(&view(&call.attributes)));
        }
        Role::FirstUseQp => _ = objects.adopt_qp(draft, call.address, &qp, true),
        Role::ModifyQp => {
            modify(objects, connections, draft, subject, call);
            gids.fill(draft, subject);
        }
        Role::DestroyQp => {
            objects.adopt_qp(draft, call.address, &qp, true);
            let queue = objects
                .destroy(draft, Key::of_qp(objects.pid, &qp), call.header.time_ns)
                .filter(|queue| queue.connected)?;
            connections.note(time_ns, queue.id, EpCounter::Disconnect);
        }
        _ => {}
    }
    None
}

fn modify(
    objects: &mut Objects,
    connections: &mut Connections,
    draft: &mut Draft,
    id: Id,
    call: &Call,
) -> Option<()> {
    let (attr, mask): (verbs::QpAttr, _) = (view(&call.attributes), call.arguments[2]);
    // Another thread can poll the flushes that this call causes before it returns.
    let time_ns = draft.moment(call.entered_ns);
    let ep = edit(&mut draft.world.eps, id)?;
    apply_attributes(&mut ep.settings, &attr, mask);
    let state = (mask & verbs::attr::STATE != 0).then_some(QpState::from(attr.qp_state))?;
    let closes = matches!(state, QpState::Err | QpState::Reset);
    match state {
        QpState::Init => ep.closed_ns = None,
        _ if closes => ep.closed_ns = ep.closed_ns.or(Some(time_ns)),
        _ => {}
    }
    let connects = state == QpState::Rtr && ep.kind.is_connected();
    let queue = objects.live(Key::of_qp(objects.pid, &view(&call.object)))?;
    if (connects && !queue.connected) || (closes && queue.connected) {
        queue.connected = connects;
        connections.note(time_ns, id, if connects { EpCounter::Connect } else { EpCounter::Disconnect });
    }
    draft.set_state(time_ns, id, state, true);
    None
}

fn region(objects: &mut Objects, draft: &mut Draft, ia: Id, call: &Call, function: Function) {
    let (mr, time_ns): (verbs::Mr, _) = (view(&call.object), draft.moment(call.header.time_ns));
    let old = objects.regions.remove(&call.address).and_then(|id| draft.world.regions.get(&id).cloned());
    old.iter().for_each(|old| draft.end(time_ns, old.id));
    // An implicit on-demand region has the length of all memory, and registers none of it.
    let length = (mr.length as i64).max(0);
    match function.role {
        Role::DeregMr => return shift(draft, ia, MrLiveBytes, length.wrapping_neg()),
        Role::ReregMr => shift(
            draft,
            ia,
            MrLiveBytes,
            old.as_ref().map_or(0, |old| length.wrapping_sub(old.length as i64)),
        ),
        _ => {
            draft.count(ia, MrRegBytes, length as u64);
            shift(draft, ia, MrLiveBytes, length);
        }
    }
    let registered = match function.role {
        Role::RegMr => Some(Registered::of(call, function)),
        _ => old.map(|old| Registered::again(call, &old)),
    };
    if let Some(Registered { address, access, dmabuf, .. }) =
        registered.filter(|_| objects.regions.len() < MAX_REGIONS)
    {
        let (id, life) = (draft.new_id(), Life { created_ns: Some(time_ns), destroyed_ns: None });
        let region =
            Mr { id, ia, life, address, length: mr.length, lkey: mr.lkey, rkey: mr.rkey, access, dmabuf };
        draft.world.regions.insert(id, Arc::new(region));
        objects.regions.insert(call.address, id);
    }
}
