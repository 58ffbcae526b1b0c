//! A made-up run of busy QPs, seeded, for the tests and the benchmark of recordings.
//!
//! Each QP has 1,000 to 10,000 requests a second, which swing by a fifth from frame to frame.
//! It sends small messages of any size, writes and reads blocks, and receives. Every other QP signals one request in
//! 16. Latencies are log-normal, with a 99th percentile of 2.5 times the median, and each bucket has Poisson noise.

use std::sync::Arc;

use rdmatrace::model::*;
use rdmatrace::source::draft::{Draft, edit};
use rdmatrace_common::buckets::{LATENCY, SIZE};

/// The deviation of the logarithm of a latency.
const SIGMA: f64 = 0.4;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, limit: u64) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) % limit
    }

    fn unit(&mut self) -> f64 {
        self.below(1 << 32) as f64 / (1_u64 << 32) as f64
    }

    /// About normal, from the sum of three even spreads.
    fn around(&mut self, mean: f64, deviation: f64) -> u64 {
        let noise = 2.0 * (self.unit() + self.unit() + self.unit() - 1.5);
        (mean + deviation * noise + 0.5) as u64
    }

    fn poisson(&mut self, mean: f64) -> u64 {
        if mean < 1.0 { (self.unit() < mean).into() } else { self.around(mean, mean.sqrt()) }
    }
}

struct Qp {
    ep: Id,
    evd: Id,
    rate: f64,
    signal_every: u64,
    block_bytes: u64,
    /// For each kind that is timed, its median and each bucket's share.
    spreads: [(f64, Vec<(u8, f64)>); 4],
}

pub struct Busy {
    pub origin: Origin,
    pub draft: Draft,
    pub ia: Id,
    pub random: Random,
    /// How many QPs share a CQ.
    pub qps_per_cq: usize,
    qps: Vec<Qp>,
    published: World,
}

fn add(histogram: &mut Histogram, index: u8, count: u64) {
    match histogram.0.binary_search_by_key(&index, |(index, _)| *index) {
        Ok(at) => histogram.0[at].1 += count,
        Err(at) if count > 0 => histogram.0.insert(at, (index, count)),
        Err(_) => {}
    }
}

fn spread(median_ns: f64) -> (f64, Vec<(u8, f64)>) {
    let share = |index: u8| {
        let range = LATENCY.range(index.into());
        let [low, high] = [*range.start() + 1, *range.end()].map(|end| (end as f64 / median_ns).ln() / SIGMA);
        (index, (high - low) * (-(low + high).powi(2) / 8.0).exp() / std::f64::consts::TAU.sqrt())
    };
    (median_ns, (1..LATENCY.len as u8 - 1).map(share).filter(|(_, share)| *share > 1e-7).collect())
}

impl Busy {
    pub fn new(host: &str, qps: u32, seed: u64) -> Self {
        let mut draft = Draft::default();
        (draft.blank_ia, draft.blank_ep) = (IaValues::ZERO, EpValues::ZERO);
        (draft.blank_evd, draft.blank_srq) = (EvdValues::ZERO, SrqValues::ZERO);
        draft.blank_folded = (EpValues::ZERO, EvdValues::ZERO, SrqValues::ZERO);
        let process =
            draft.add_process(Process { pid: Some(4242), comm: "train".to_owned(), ..Process::default() });
        let ia = draft.ia(process, "mlx5_0");
        let started_unix_ns = 1_800_000_000 * SECOND_NS;
        let origin =
            Origin { host: host.to_owned(), started_unix_ns, interval_ns: SECOND_NS, ..Origin::default() };
        let mut busy = Self {
            origin,
            draft,
            ia,
            random: Random(seed),
            qps_per_cq: 1,
            qps: Vec::new(),
            published: World::default(),
        };
        for number in 0..qps {
            busy.add_qp(256 + number, QpSettings::default());
        }
        busy
    }

    pub fn add_qp(&mut self, qp_num: u32, settings: QpSettings) -> Id {
        let shared =
            self.qps.last().filter(|_| !self.qps.len().is_multiple_of(self.qps_per_cq)).map(|qp| qp.evd);
        let Self { draft, random, ia, .. } = self;
        let (ia, evd) = (*ia, shared.unwrap_or_else(|| draft.new_id()));
        let life = Life { created_ns: Some(draft.world.time_ns), destroyed_ns: None };
        draft
            .world
            .evds
            .insert(evd, Arc::new(Evd { id: evd, ia, life, counters: EvdValues::ZERO, ..Evd::default() }));
        let (kind, state) = (QpType::Rc, QpState::Rts);
        let ep = draft.add_ep(Ep { ia, qp_num, kind, state, visible: true, life, settings, ..Ep::default() });
        let median_ns = 3000.0 * 10_f64.powf(random.unit());
        self.qps.push(Qp {
            ep,
            evd,
            rate: 1000.0 * 10_f64.powf(random.unit()),
            signal_every: if qp_num.is_multiple_of(2) { 1 } else { 16 },
            block_bytes: 4096 << random.below(5),
            spreads: [1.0, 2.0, 3.0, 100.0].map(|times| spread(median_ns * times)),
        });
        ep
    }

    /// A second of work on every QP that is still listed and not destroyed.
    pub fn work(&mut self) {
        use EpCounter::*;
        let Self { draft: Draft { world, .. }, random, qps, .. } = self;
        let now_ns = world.time_ns + SECOND_NS;
        for qp in
            qps.iter().filter(|qp| world.eps.get(&qp.ep).is_some_and(|ep| ep.life.destroyed_ns.is_none()))
        {
            let activity = edit(&mut world.activity, qp.ep).unwrap();
            let rate = qp.rate * (0.8 + 0.4 * random.unit());
            let [sends, writes, reads, recvs] =
                [0.3, 0.5, 0.2, 0.3].map(|share| random.poisson(rate * share));
            let [send_bytes, recv_bytes] = [sends, recvs]
                .map(|count| random.around(count as f64 * 512.0, (count as f64).sqrt() * 260.0));
            let signaled = [sends, writes, reads].map(|count| count / qp.signal_every);
            let completions: u64 = signaled.iter().sum();
            #[rustfmt::skip]
            let gains = [
                (Posts, sends + writes + reads), (PostSend, sends), (PostSendBytes, send_bytes), (PostSignaled, completions),
                (PostWrite, writes), (PostWriteBytes, writes * qp.block_bytes),
                (PostRead, reads), (PostReadBytes, reads * qp.block_bytes),
                (SendCompletions, completions), (PostRecv, recvs), (PostRecvBytes, recvs * 1024),
                (RecvCompletions, recvs), (Recv, recvs), (RecvBytes, recv_bytes),
            ];
            gains.into_iter().for_each(|(counter, gain)| activity.counters.add(counter, gain));
            let window = random.below(2 * qp.signal_every + 1);
            activity.counters.set(SendWindow, Some(window));
            activity.counters.set(RecvDepth, Some(512 - random.below(3)));
            activity.oldest_ns = (window > 0).then(|| now_ns - random.below(window * 100_000));
            let mut rest = sends;
            for index in (8..=10).rev() {
                let count = random.poisson(rest as f64 / 2.0).min(rest);
                add(&mut activity.sizes, index, count);
                rest -= count;
            }
            add(&mut activity.sizes, 7, rest);
            add(&mut activity.sizes, SIZE.index(qp.block_bytes) as u8, writes + reads);

            let transfers = if qp.signal_every > 1 { completions } else { 0 };
            let kinds = [Timed::Send, Timed::Write, Timed::Read, Timed::Transfer];
            let counts = signaled.into_iter().chain([transfers]);
            for ((kind, count), (median_ns, shares)) in kinds.into_iter().zip(counts).zip(&qp.spreads) {
                if count == 0 {
                    continue;
                }
                let new = || Latency { min_ns: u64::MAX, first_ns: now_ns - SECOND_NS, ..Latency::default() };
                let latency = activity.latency.get_or_insert_default().entry(kind).or_insert_with(new);
                for &(index, share) in shares {
                    let more @ 1.. = random.poisson(count as f64 * share) else { continue };
                    add(&mut latency.buckets, index, more);
                    let range = LATENCY.range(index.into());
                    latency.min_ns = latency.min_ns.min(*range.start());
                    latency.max_ns = latency.max_ns.max(*range.end());
                }
                latency.total_ns +=
                    random.around(count as f64 * median_ns, (count as f64).sqrt() * median_ns * SIGMA);
                latency.last_ns = now_ns - random.below(2 * SECOND_NS / (count + 1));
            }

            let counters = &mut edit(&mut world.evds, qp.evd).unwrap().counters;
            let (found, empty) =
                (random.poisson((completions + recvs) as f64 * 0.7), random.poisson(rate * 10.0));
            use EvdCounter::{Completions, Polls, PollsEmpty, PollsFound};
            [
                (Polls, found + empty),
                (PollsFound, found),
                (PollsEmpty, empty),
                (Completions, completions + recvs),
            ]
            .into_iter()
            .for_each(|(counter, gain)| counters.add(counter, gain));
        }
    }

    /// The frame of what changed, a second after the last one.
    pub fn frame(&mut self) -> Frame {
        let key = self.published.time_ns == 0;
        self.draft.world.time_ns += SECOND_NS;
        let frame = Frame { key, ..self.draft.world.frame_since(&self.published) };
        self.published = self.draft.world.clone();
        frame
    }
}
