//! Reads all the known queues of one process, and gives each QP its completions.

use foldhash::HashMap;

use super::cq::{Cq, News};
use super::facts::{Device, ProcessFacts, SrqFacts};
use super::provider::Found;
use super::qp::{Backlog, Qp, STILL_NS};
use super::ring::{Hint, SrqRing};
use crate::model::{Known, QpType};
use crate::source::process::memory::Peek;

/// About how many blocks of send rings, and how many completions, one reading takes as samples from all the queues.
///
/// Each block that we read costs the target about 100 ns when it next writes there.
const SAMPLED: u64 = 512;
/// The least that a busy queue gets of those.
const LEAST_SAMPLED: u64 = 16;

/// Names a QP: the place of its device in [`QueueSet::devices`], and its number.
type QpKey = (usize, u32);

/// See the module.
#[derive(Default)]
pub struct QueueSet {
    /// Whether the verbs calls are counted in another way, so that the queues of the verbs need no samples.
    pub are_calls_seen: bool,
    devices: Vec<Device>,
    qps: HashMap<QpKey, Qp>,
    /// By the address of their ring, each with the place of its device.
    cqs: HashMap<u64, (usize, Cq)>,
    /// By address, each with what was last told of it.
    srqs: HashMap<u64, (Box<dyn SrqRing>, SrqFacts, bool)>,
    /// When the search began whose finds are being added.
    pub sought_ns: u64,
    /// How many queues moved at the reading before.
    busy: u64,
    /// When a QP that UCX drives last moved.
    pub direct_ns: u64,
    /// Since when no QP of the verbs has moved or had a completion to come.
    pub idle_ns: Option<u64>,
    /// Whether there has been a sign of queues that are not known, such as a completion of theirs, since this was last cleared.
    pub has_met_stranger: bool,
    /// The last facts of the queues that have gone.
    gone: ProcessFacts,
}

impl QueueSet {
    fn place_of(&mut self, device: &Device) -> usize {
        self.devices.iter().position(|known| known == device).unwrap_or_else(|| {
            self.devices.push(device.clone());
            self.devices.len() - 1
        })
    }

    /// Whether the queues of that QP are being read.
    pub fn has_qp(&self, device: &Device, qp_num: u32) -> bool {
        let place = self.devices.iter().position(|known| known == device);
        place.and_then(|place| self.qps.get(&(place, qp_num))).is_some_and(Qp::has_rings)
    }

    /// Whether the CQ whose ring is at `buffer` is being read.
    pub fn has_cq(&self, buffer: u64) -> bool {
        self.cqs.contains_key(&buffer)
    }

    /// Takes in those of `found` that are not known. If they `are_new`, they count from their creation.
    ///
    /// Where a library drives a queue that libmlx5 made, libmlx5's indexes stand still, so the library's take their place.
    pub fn add(&mut self, found: Found, device_of: impl Fn(u64) -> Option<Device>, are_new: bool) {
        for cq in found.cqs {
            let known = self.cqs.get(&cq.buffer).map(|(_, known)| (known.is_direct, known.address));
            if let Some(device) = device_of(cq.context)
                .filter(|_| known.is_none_or(|(is_direct, _)| !is_direct && cq.is_direct))
            {
                let (buffer, place, mut cq) =
                    (cq.buffer, self.place_of(&device), Cq::new(cq, device, are_new));
                if let Some((_, address)) = known {
                    (cq.address, cq.is_in_use) = (address, true);
                }
                self.cqs.insert(buffer, (place, cq));
            }
        }
        for qp in found.qps {
            let Some(device) = device_of(qp.context) else { continue };
            let key = (self.place_of(&device), qp.qp_num);
            let is_better = |known: &Qp| !known.has_rings() || (qp.rings.is_direct() && !known.is_ucx);
            if self.qps.get(&key).is_none_or(is_better) {
                for buffer in qp.cqs.iter().flatten() {
                    if qp.rings.is_direct() && self.cqs.get(buffer).is_some_and(|(_, cq)| !cq.is_direct) {
                        self.cqs.remove(buffer);
                    }
                    self.cqs.entry(*buffer).and_modify(|(_, cq)| cq.is_in_use = true);
                }
                let mut qp = Qp::new(qp, device, are_new, self.sought_ns);
                if let Some(known) = self.qps.remove(&key).filter(|known| !known.has_rings()) {
                    qp.tally = known.tally;
                }
                self.qps.insert(key, qp);
            }
        }
        for srq in found.srqs {
            if let Some(device) = device_of(srq.context) {
                let facts = SrqFacts { device, address: srq.address, depth: Some(Known::UNKNOWN) };
                self.srqs.entry(srq.address).or_insert((srq.ring, facts, true));
            }
        }
    }

    /// The QP of that number is destroyed, though its memory may still look alive.
    pub fn remove_qp(&mut self, device: &Device, qp_num: u32) {
        let key = (self.place_of(device), qp_num);
        self.retire(key);
    }

    fn retire(&mut self, key: QpKey) {
        if let Some(mut qp) = self.qps.remove(&key) {
            let cqs = qp.cqs.map(|buffer| self.cqs.get(&buffer?).map(|(_, cq)| (cq.address, cq.certainty)));
            self.gone.qps.push(qp.facts(cqs, true));
        }
    }

    /// Every queue is gone.
    pub fn clear(&mut self) {
        self.advance(&|_: u64, _: &mut [u8]| None, 0);
    }

    /// Counts from the latest reading on.
    pub fn start_counting(&mut self) {
        self.qps.values_mut().for_each(Qp::start_counting);
        self.cqs.values_mut().for_each(|(_, cq)| cq.start_counting());
        self.gone = ProcessFacts::default();
    }

    /// Whether any queue moved at the latest reading.
    pub fn is_busy(&self) -> bool {
        self.busy > 0
    }

    /// Whether there is no queue to read.
    pub fn is_empty(&self) -> bool {
        self.qps.is_empty() && self.cqs.is_empty()
    }

    /// Reads every queue once.
    pub fn advance(&mut self, memory: &dyn Peek, now_ns: u64) {
        let allowance = (SAMPLED / std::mem::take(&mut self.busy).max(1)).max(LEAST_SAMPLED);
        let are_calls_seen = self.are_calls_seen;
        let allowance = |is_direct: bool| if is_direct || !are_calls_seen { allowance } else { 0 };
        let (mut news, mut gone_cqs) = (HashMap::default(), Vec::new());
        for (buffer, (_, cq)) in &mut self.cqs {
            match cq.advance(memory, now_ns, allowance(cq.is_direct)) {
                Some(found) if found.polled == 0 && found.fresh.is_empty() => {}
                Some(found) => _ = news.insert(*buffer, found),
                None => gone_cqs.push(*buffer),
            }
        }
        self.busy += news.values().filter(|news| news.polled > 0).count() as u64;
        let spans = self.attribute(&news);
        let mut gone_qps = Vec::new();
        for (key, qp) in &mut self.qps {
            let hint = qp.cqs[0].filter(|buffer| self.cqs.contains_key(buffer)).map(|buffer| {
                let (polled, sampled) =
                    news.get(&buffer).map_or((0, 0), |it| (it.polled, it.sample.len() as u64));
                Hint { polled, blocks: spans.get(key).copied().unwrap_or(0), is_whole: polled == sampled }
            });
            let has_lost_its_cq =
                !qp.has_rings() && qp.cqs[1].is_some_and(|buffer| gone_cqs.contains(&buffer));
            match qp.advance(memory, now_ns, hint, allowance(qp.is_direct())).filter(|_| !has_lost_its_cq) {
                Some(0) => {}
                Some(_) if qp.is_ucx => (self.busy, self.direct_ns) = (self.busy + 1, now_ns),
                Some(_) => self.busy += 1,
                None => gone_qps.push(*key),
            }
        }
        for key in gone_qps {
            self.retire(key);
        }
        for (_, mut cq) in gone_cqs.iter().filter_map(|buffer| self.cqs.remove(buffer)) {
            self.gone.cqs.extend(cq.is_in_use.then(|| cq.facts(true)));
        }
        self.seek_trouble(memory, now_ns, &news);
        self.read_srqs(memory);
    }

    /// Counts the sampled completions on their QPs, and tells about how many blocks of its send ring each QP's span.
    fn attribute(&mut self, news: &HashMap<u64, News>) -> HashMap<QpKey, u64> {
        let mut spans = HashMap::default();
        for (buffer, News { polled, sample, .. }) in news {
            let ((place, cq), weight) = (&self.cqs[buffer], *polled as f64 / sample.len() as f64);
            // Of each QP: the index of its latest completion, the blocks since its first, and their number.
            let mut steps: HashMap<QpKey, (u16, u64, u64)> = HashMap::default();
            for cqe in sample {
                let key = (*place, cqe.qp_num);
                self.has_met_stranger |= cq.is_direct && !self.qps.contains_key(&key);
                if cq.is_direct && cqe.is_receive == Some(true) {
                    let target = || {
                        Qp::of_receives(cq.device.clone(), cqe.qp_num, QpType::Driver, [None, Some(*buffer)])
                    };
                    self.qps.entry(key).or_insert_with(target);
                }
                let Some(qp) = self.qps.get_mut(&key) else { continue };
                qp.tally.polled(cqe, weight);
                qp.has_news = true;
                if let Some((index, _)) = cqe.wqe.filter(|_| qp.is_ucx) {
                    let (latest, blocks, count) = steps.entry(key).or_insert((index, 0, 0));
                    (*blocks, *count) = (*blocks + u64::from(index.wrapping_sub(*latest)), *count + 1);
                    *latest = index;
                }
            }
            let span = |blocks: u64, count: u64| {
                (blocks as f64 * weight * count as f64 / (count - 1).max(1) as f64) as u64
            };
            spans.extend(steps.into_iter().map(|(key, (_, blocks, count))| (key, span(blocks, count))));
        }
        spans
    }

    /// Looks for errors among the completions, and for the requests that each QP waits for.
    fn seek_trouble(&mut self, memory: &dyn Peek, now_ns: u64, news: &HashMap<u64, News>) {
        for (buffer, News { fresh, .. }) in news {
            let Some((place, cq)) = self.cqs.get_mut(buffer) else { continue };
            for cqe in fresh {
                let Some(qp) = self.qps.get_mut(&(*place, cqe.qp_num)) else { continue };
                // Only its completions tell the CQ of a DC initiator.
                if let Some(is_receive) = cqe.is_receive {
                    qp.cqs[usize::from(is_receive)].get_or_insert(*buffer);
                    cq.is_in_use = true;
                }
                qp.note(memory, now_ns, cqe);
            }
        }
        let mut backlogs: HashMap<QpKey, Backlog> = HashMap::default();
        for (place, cq) in self.cqs.values() {
            for cqe in cq.unpolled.iter().filter(|cqe| cqe.is_receive != Some(true)) {
                match &mut backlogs.entry((*place, cqe.qp_num)).or_default().oldest {
                    Some((oldest, later)) => *later += usize::from(oldest.wr_id == cqe.wr_id),
                    none => *none = Some((*cqe, 0)),
                }
            }
        }
        let mut is_idle = true;
        for (key, qp) in &mut self.qps {
            let backlog = backlogs.get(key).copied();
            let cq = qp.cqs[0].and_then(|buffer| self.cqs.get(&buffer)).map(|(_, cq)| cq);
            // On a CQ that is being polled, a completion is on its way out, and may lie beyond those that were read.
            let is_settled = cq.is_some_and(|cq| {
                now_ns >= cq.polled_ns + STILL_NS
                    || (backlog.is_none() && cq.unpolled_count().exact().is_some())
            });
            qp.examine(memory, now_ns, is_settled.then(|| backlog.unwrap_or_default()));
            is_idle &= qp.is_direct()
                || (qp.is_idle() && backlog.is_none() && (qp.posted_ns < now_ns || self.idle_ns.is_none()));
        }
        self.idle_ns = is_idle.then(|| self.idle_ns.unwrap_or(now_ns));
    }

    fn read_srqs(&mut self, memory: &dyn Peek) {
        let unpolled_on = |address: u64| {
            let cq = self.cqs.values().find(|(_, cq)| cq.description == address);
            cq.map_or(Known::UNKNOWN, |(_, cq)| cq.unpolled_count())
        };
        for (ring, facts, has_news) in self.srqs.values_mut() {
            let depth = ring.depth(memory, &unpolled_on);
            *has_news |= std::mem::replace(&mut facts.depth, depth) != depth;
        }
        self.gone.srqs.extend(
            self.srqs.extract_if(|_, (_, facts, _)| facts.depth.is_none()).map(|(_, (_, facts, _))| facts),
        );
    }

    /// The queues that have gone or changed since this was last asked. Those that have gone come first.
    pub fn take_facts(&mut self) -> ProcessFacts {
        let mut facts = std::mem::take(&mut self.gone);
        let mut qps: Vec<(&QpKey, &mut Qp)> = self.qps.iter_mut().collect();
        qps.sort_unstable_by_key(|(key, _)| **key);
        for (_, qp) in qps {
            let cqs = qp.cqs.map(|buffer| self.cqs.get(&buffer?).map(|(_, cq)| cq));
            if qp.has_news || cqs.iter().flatten().any(|cq| cq.has_news) {
                facts.qps.push(qp.facts(cqs.map(|cq| cq.map(|cq| (cq.address, cq.certainty))), false));
            }
        }
        let mut cqs: Vec<&mut Cq> =
            self.cqs.values_mut().map(|(_, cq)| cq).filter(|cq| cq.has_news && cq.is_in_use).collect();
        cqs.sort_unstable_by_key(|cq| cq.address);
        facts.cqs.extend(cqs.into_iter().map(|cq| cq.facts(false)));
        for (_, srq, has_news) in self.srqs.values_mut() {
            facts.srqs.extend(std::mem::take(has_news).then(|| srq.clone()));
        }
        facts
    }
}
