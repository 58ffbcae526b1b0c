//! The recent rates of each object, within a fixed budget.

use std::collections::VecDeque;

use foldhash::{HashMap, HashMapExt};

use crate::model::*;
use crate::output::columns::port;

/// The most samples of one object: more than the widest chart shows.
const DEEPEST: usize = 256;
/// The most samples of all objects together. With many objects, each has fewer.
const BUDGET: usize = 600_000;
/// An object is idle after this many samples without traffic.
const IDLE_SAMPLES: usize = 5;

/// The key of the whole report's traffic. No object has this id.
pub const TOTAL: Id = Id(u64::MAX);

/// What a pair of rates measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    /// Bytes sent and received.
    Bytes,
    /// Posts and receives; of a CQ, polls and completions.
    Calls,
    /// Packets sent and received.
    Packets,
}

/// Per second, a pair for each measure. An unknown rate is NaN, which takes half the room of an `Option`.
#[derive(Clone, Copy, Debug)]
struct Sample([[f32; 2]; 3]);

type Gains = [[Option<u64>; 2]; 3];

/// The samples of every listed object, the latest last.
#[derive(Debug, Default)]
pub struct History {
    /// When each sample was taken, in seconds since counting began.
    times_s: VecDeque<f64>,
    series: HashMap<Id, VecDeque<Sample>>,
}

fn traffic(counters: &EpValues, packets: Packets) -> Gains {
    let calls = [counters.posts(), counters.known(EpCounter::RecvCompletions)].map(Known::best);
    [[counters.tx_bytes(), counters.rx_bytes()].map(Known::best), calls, [packets.tx, packets.rx]]
}

/// Adds what is known of `more`.
fn add(sum: &mut Gains, more: Gains) {
    for (sum, more) in sum.iter_mut().flatten().zip(more.into_iter().flatten()) {
        *sum = sum.iter().copied().chain(more).reduce(u64::saturating_add);
    }
}

/// The rates of every object in one report's last interval.
pub struct Samples {
    time_s: f64,
    all: Vec<(Id, Sample)>,
}

impl Samples {
    /// Those of `report`.
    pub fn of(report: &Report) -> Self {
        let rate = |gain| report.rate(gain).map_or(f32::NAN, |rate| rate as f32);
        let all = gains(report).into_iter().map(|(id, gains)| (id, Sample(gains.map(|pair| pair.map(rate)))));
        Self { time_s: report.until_s(), all: all.collect() }
    }
}

fn gains(report: &Report) -> Vec<(Id, Gains)> {
    let mut all = Vec::new();
    let [mut of_ias, mut of_ports] = [Gains::default(); 2];
    for (_, ia) in report.ias() {
        let mut visible = Gains::default();
        for ep in &ia.eps {
            let gains = traffic(&ep.recent, ep.recent_packets);
            add(&mut visible, gains);
            all.push((ep.ep.id, gains));
        }
        for evd in &ia.evds {
            let calls = [EvdCounter::Polls, EvdCounter::Completions].map(|counter| evd.recent.get(counter));
            all.push((evd.id, [[None; 2], calls, [None; 2]]));
        }
        // One QP that is not visible makes the IA's totals unknown; the chart then shows the others.
        let totals = traffic(&ia.recent_totals, ia.recent_packets);
        let gains = if totals[0][0].is_some() { totals } else { visible };
        add(&mut of_ias, gains);
        all.push((ia.id, gains));
    }
    for PortReport { recent, .. } in &report.ports {
        let gains = [[recent.tx_bytes, recent.rx_bytes], [None; 2], port::packets(recent)];
        add(&mut of_ports, gains);
        all.push((recent.id, gains));
    }
    all.push((TOTAL, if report.is_of_host() { of_ports } else { of_ias }));
    all
}

impl History {
    /// Takes in a report's last interval, in place of any samples from that time on.
    pub fn record(&mut self, Samples { time_s: now_s, all }: Samples) {
        // The same moment, as the sum of another window's start and length, may differ in its last bit.
        let later = self.times_s.iter().rev().take_while(|time_s| **time_s > now_s - 1e-6).count();
        let depth = (BUDGET / all.len()).clamp(IDLE_SAMPLES, DEEPEST);
        fn advance<T>(samples: &mut VecDeque<T>, later: usize, depth: usize, sample: T) {
            samples.truncate(samples.len().saturating_sub(later));
            samples.drain(..samples.len().saturating_sub(depth - 1));
            samples.push_back(sample);
            samples.shrink_to(2 * depth);
        }
        advance(&mut self.times_s, later, DEEPEST, now_s);
        let mut series = HashMap::with_capacity(all.len());
        for (id, sample) in all {
            let mut samples = self.series.remove(&id).unwrap_or_default();
            advance(&mut samples, later, if id == TOTAL { DEEPEST } else { depth }, sample);
            series.insert(id, samples);
        }
        self.series = series;
    }

    fn samples(&self, id: Id) -> impl DoubleEndedIterator<Item = &Sample> {
        self.series.get(&id).into_iter().flatten()
    }

    /// The latest `count` rates of `id` in one direction, the latest first.
    pub fn rates(&self, id: Id, measure: Measure, direction: usize, count: usize) -> Vec<Option<f64>> {
        let rates = self.samples(id).rev().take(count).map(|sample| sample.0[measure as usize][direction]);
        rates.map(|rate| (!rate.is_nan()).then_some(rate.into())).collect()
    }

    /// The first measure by which `id` has moved in `direction`, or else the first that is known.
    pub fn best_measure(&self, id: Id, direction: usize) -> Measure {
        let first = |test: fn(f32) -> bool| {
            let measures = [Measure::Bytes, Measure::Calls, Measure::Packets];
            measures
                .into_iter()
                .find(|measure| self.samples(id).any(|sample| test(sample.0[*measure as usize][direction])))
        };
        // A reader posts requests and sends no payload, which is no reason to leave bytes.
        let reads =
            direction == 0 && self.samples(id).any(|sample| sample.0[0][1] > 0.0 && sample.0[1][0] > 0.0);
        let moved = if reads { None } else { first(|rate| rate > 0.0) };
        moved.or_else(|| first(|rate| !rate.is_nan())).unwrap_or(Measure::Bytes)
    }

    /// The seconds that the latest `count` samples cover.
    pub fn span_s(&self, count: usize) -> f64 {
        let start =
            self.times_s.len().checked_sub(count + 1).map_or(self.times_s.front(), |at| self.times_s.get(at));
        self.times_s.back().zip(start).map_or(0.0, |(end, start)| end - start)
    }

    /// Whether `id` has had no traffic lately.
    pub fn is_idle(&self, id: Id) -> bool {
        !self
            .samples(id)
            .rev()
            .take(IDLE_SAMPLES)
            .any(|sample| sample.0.as_flattened().iter().any(|rate| *rate > 0.0))
    }
}
