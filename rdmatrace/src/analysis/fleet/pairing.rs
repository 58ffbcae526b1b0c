//! Finds the other end of each connection, by addresses and QP numbers. The hosts' clocks need not agree.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv6Addr;

use super::Qp;

/// One way to name a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Address<'a> {
    Gid(Ipv6Addr),
    /// As the connection manager knows it.
    Socket(&'a str),
    Lid(u16),
}

/// The number of ways.
const WAYS: usize = 3;

/// The address of `qp` and that of its peer, in each way, from the one that tells most.
fn addresses<'a>(qp: &Qp<'a>) -> [[Option<Address<'a>>; 2]; WAYS] {
    let settings = &qp.ep.ep.settings;
    let port = || qp.report.ports_of(qp.ia).find(|port| Some(port.port.port) == settings.port);
    let lid = settings.lid.or_else(|| port()?.port.lid);
    [
        [settings.gid, settings.peer_gid]
            .map(|gid| gid.filter(|gid| !gid.is_unspecified()).map(Address::Gid)),
        [&settings.address, &settings.peer_address].map(|address| address.as_deref().map(Address::Socket)),
        [lid, settings.peer_lid].map(|lid| lid.filter(|lid| *lid != 0).map(Address::Lid)),
    ]
}

/// The other end of a QP, by its place in the list.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub place: usize,
    pub certain: bool,
}

/// For each of `qps`, the one that it names and that names it.
pub fn pair(qps: &[Qp]) -> Vec<Option<Peer>> {
    let addresses: Vec<_> = qps.iter().map(addresses).collect();
    let mut peers: Vec<Option<Peer>> = vec![None; qps.len()];
    // Two QPs are created at about the same time, so those that are paired tell how two runs' clocks differ.
    let mut offsets: HashMap<(usize, usize), Vec<i128>> = HashMap::new();
    let created = |place: usize| qps[place].ep.ep.life.created_ns.map(i128::from);
    for way in 0..WAYS {
        let mut groups: BTreeMap<_, [Vec<usize>; 2]> = BTreeMap::new();
        for (place, qp) in qps.iter().enumerate().filter(|(place, _)| peers[*place].is_none()) {
            if let ([Some(own), Some(other)], Some(number)) = (addresses[place][way], qp.peer_qp_num()) {
                let (own, other) = ((own, qp.ep.ep.qp_num), (other, number));
                groups.entry((own.min(other), own.max(other))).or_default()[usize::from(own > other)]
                    .push(place);
            }
        }
        let mut join = |one: usize, other: usize, certain| {
            // LIDs repeat between subnets, so GIDs that disagree overrule them.
            let ([own, named], [its_own, its_named]) = (addresses[one][0], addresses[other][0]);
            let agree = |pair: Option<(Address, Address)>| pair.is_none_or(|(left, right)| left == right);
            if agree(own.zip(its_named)) && agree(its_own.zip(named)) {
                peers[one] = Some(Peer { place: other, certain });
                peers[other] = Some(Peer { place: one, certain });
            }
        };
        let groups: Vec<_> = groups.into_values().flat_map(|group| apart(qps, group)).collect();
        let (single, reused): (Vec<_>, Vec<_>) =
            groups.iter().partition(|[left, right]| left.len() == 1 && right.len() == 1);
        for [one, other] in single.iter().map(|[left, right]| [left[0], right[0]]) {
            join(one, other, true);
            if let Some((first, second)) = created(one).zip(created(other)) {
                offsets.entry((qps[one].run, qps[other].run)).or_default().push(second - first);
                offsets.entry((qps[other].run, qps[one].run)).or_default().push(first - second);
            }
        }
        offsets.values_mut().for_each(|all| all.sort_unstable());
        for [left, right] in reused {
            let run = |side: &[usize]| {
                Some(qps[*side.first()?].run).filter(|run| side.iter().all(|at| qps[*at].run == *run))
            };
            let Some(runs) = run(left).zip(run(right)) else { continue };
            let offset =
                if runs.0 == runs.1 { Some(0) } else { offsets.get(&runs).map(|all| all[all.len() / 2]) };
            let timed = |side: &[usize], offset: i128| {
                let mut timed: Vec<_> =
                    side.iter().filter_map(|at| Some((created(*at)? + offset, *at))).collect();
                timed.sort_unstable();
                timed
            };
            match offset {
                Some(offset) => {
                    nearest(&timed(left, offset), &timed(right, 0), |one, other| join(one, other, false))
                }
                None if left.len() == right.len() => {
                    left.iter().zip(right).for_each(|(one, other)| join(*one, *other, false));
                }
                None => {}
            }
        }
    }
    peers
}

/// Parts the candidates for the two ends of a connection: first those of each run that has both, then the rest.
fn apart(qps: &[Qp], sides: [Vec<usize>; 2]) -> Vec<[Vec<usize>; 2]> {
    let mut runs: BTreeMap<usize, [Vec<usize>; 2]> = BTreeMap::new();
    for (side, places) in sides.into_iter().enumerate() {
        places.into_iter().for_each(|place| runs.entry(qps[place].run).or_default()[side].push(place));
    }
    let (mut groups, rest): (Vec<_>, Vec<_>) =
        runs.into_values().partition(|sides| sides.iter().all(|side| !side.is_empty()));
    groups.push([0, 1].map(|side| rest.iter().flat_map(|sides| &sides[side]).copied().collect()));
    groups
}

/// Joins those of two sorted lists of times and places that are each the other's nearest.
fn nearest(left: &[(i128, usize)], right: &[(i128, usize)], mut join: impl FnMut(usize, usize)) {
    let closest = |list: &[(i128, usize)], time: i128| {
        let next = list.partition_point(|(other, _)| *other < time);
        list[next.saturating_sub(1)..].iter().take(2).min_by_key(|(other, _)| other.abs_diff(time)).copied()
    };
    for &(time, one) in left {
        if let Some((its_time, other)) = closest(right, time)
            && closest(left, its_time) == Some((time, one))
        {
            join(one, other);
        }
    }
}

/// For each of `qps`, the only one at the address and number that it names, whomever that one is connected to.
pub fn named(qps: &[Qp]) -> Vec<Option<usize>> {
    /// Maps each key to its value, or to none if it has several.
    fn note<K: std::hash::Hash + Eq, V: PartialEq + Copy>(map: &mut HashMap<K, Option<V>>, key: K, value: V) {
        map.entry(key).and_modify(|held| *held = held.filter(|held| *held == value)).or_insert(Some(value));
    }
    // A QP that was never connected has no address of its own, but its device's other QPs have.
    let (mut devices, mut numbers) = (HashMap::new(), HashMap::new());
    for (place, qp) in qps.iter().enumerate() {
        let device = (qp.report.host.as_str(), qp.ia.device.as_str());
        addresses(qp).iter().filter_map(|[own, _]| *own).for_each(|own| note(&mut devices, own, device));
        note(&mut numbers, (device, qp.ep.ep.qp_num), place);
    }
    let find = |qp: &Qp| {
        let [[_, gid], _, [_, lid]] = addresses(qp);
        *numbers.get(&((*devices.get(&gid.or(lid)?)?)?, qp.peer_qp_num()?))?
    };
    qps.iter().map(find).collect()
}
