//! Follows one CQ from reading to reading: what was polled, what waits to be, and the errors that it still holds.

use std::collections::VecDeque;
use std::ops::Range;

use super::facts::{CqFacts, Device};
use super::provider::FoundCq;
use super::ring::{CqRing, Cqe};
use super::tally::FLUSHED;
use crate::model::{Certainty, EvdCounter, EvdValues, Known, Status};
use crate::source::process::memory::Peek;

/// The most unpolled completions that are read of a CQ that the program is polling.
const UNPOLLED_WHILE_BUSY: usize = 64;

/// What a reading has found.
#[derive(Default)]
pub struct News {
    /// How many completions were polled.
    pub polled: u64,
    /// The latest of those, oldest first.
    pub sample: Vec<Cqe>,
    /// The completions that were not looked at before, polled or not, oldest first. Errors are sought among these.
    pub fresh: Vec<Cqe>,
}

/// See the module.
pub struct Cq {
    pub device: Device,
    /// The address by which it is listed, and that of the description that is read.
    pub address: u64,
    pub description: u64,
    pub is_direct: bool,
    ring: Box<dyn CqRing>,
    /// The number of the next completion to be polled, at the latest reading.
    consumer: Option<u64>,
    /// The completions from there on.
    pub unpolled: VecDeque<Cqe>,
    has_more_unpolled: bool,
    /// Polled completions that no sample took in. They are read for their errors once the CQ is quiet.
    skipped: Range<u64>,
    /// When it was last seen to be polled.
    pub polled_ns: u64,
    /// Whether it is listed. UCX leaves the descriptions of its destroyed CQs as they were, so those wait for a use.
    pub is_in_use: bool,
    completions: u64,
    /// The errors and the flushes among those.
    failures: [f64; 2],
    /// How well its samples tell of its completions.
    pub certainty: Certainty,
    /// Whether it has changed since [`Self::facts`].
    pub has_news: bool,
}

impl Cq {
    /// If it `is_new`, its completions count from its creation; else from its first reading.
    pub fn new(found: FoundCq, device: Device, is_new: bool) -> Self {
        let FoundCq { address, is_direct, ring, .. } = found;
        Self {
            device,
            address,
            description: address,
            is_direct,
            consumer: is_new.then(|| ring.first()),
            unpolled: VecDeque::new(),
            has_more_unpolled: false,
            skipped: 0..0,
            polled_ns: 0,
            is_in_use: !is_direct,
            completions: 0,
            failures: [0.0; 2],
            certainty: if ring.can_hide_laps() { Certainty::AtLeast } else { Certainty::Exact },
            has_news: true,
            ring,
        }
    }

    /// Counts from now on.
    pub fn start_counting(&mut self) {
        (self.completions, self.failures, self.has_news) = (0, [0.0; 2], true);
        self.certainty = if self.ring.can_hide_laps() { Certainty::AtLeast } else { Certainty::Exact };
    }

    /// How many completions wait to be polled.
    pub fn unpolled_count(&self) -> Known {
        Known::exactly(self.unpolled.len() as u64).whole_if(!self.has_more_unpolled)
    }

    fn read(&self, memory: &dyn Peek, numbers: Range<u64>) -> impl Iterator<Item = Cqe> + use<> {
        let len = (numbers.end - numbers.start).min(self.ring.entries());
        let cqes = if len == 0 { Vec::new() } else { self.ring.read(memory, numbers.end - len, len) };
        cqes.into_iter().flatten()
    }

    /// Reads it, with up to `allowance` of the completions that were polled. None once it is gone.
    pub fn advance(&mut self, memory: &dyn Peek, now_ns: u64, allowance: u64) -> Option<News> {
        let consumer = self.ring.consumer(memory)?;
        let before = self.consumer.replace(consumer).unwrap_or_else(|| {
            // A ring whose index wraps with it may have gone round any number of times.
            self.skipped = if self.ring.can_hide_laps() { 0 } else { self.ring.first() }..consumer;
            consumer
        });
        let mut news = News { polled: consumer - before, ..News::default() };
        if news.polled == 0 {
            let skipped = std::mem::take(&mut self.skipped);
            news.fresh = self.read(memory, skipped).collect();
        } else {
            let sampled = consumer - news.polled.min(allowance)..consumer;
            if sampled.start > before {
                self.skipped = if self.skipped.is_empty() { before } else { self.skipped.start }..consumer;
            }
            news.sample = self.read(memory, sampled).collect();
            news.fresh.clone_from(&news.sample);
            self.count(&news);
            self.unpolled.clear();
            (self.polled_ns, self.is_in_use, self.has_news) = (now_ns, true, true);
        }
        let known = self.unpolled.len();
        self.read_unpolled(
            memory,
            consumer,
            if news.polled == 0 { self.ring.entries() as usize } else { UNPOLLED_WHILE_BUSY },
        );
        news.fresh.extend(self.unpolled.range(known..));
        self.has_news |= self.unpolled.len() > known;
        Some(news)
    }

    fn count(&mut self, News { polled, sample, .. }: &News) {
        self.completions += polled;
        if sample.len() as u64 != *polled {
            self.certainty =
                self.certainty.max(if sample.is_empty() { Certainty::AtLeast } else { Certainty::Estimated });
        }
        for cqe in sample.iter().filter(|cqe| cqe.status != Status(0)) {
            self.failures[usize::from(cqe.status == FLUSHED)] += *polled as f64 / sample.len() as f64;
        }
    }

    /// Reads on to the last completion that is written, or until there are `most`. Most often there is none.
    fn read_unpolled(&mut self, memory: &dyn Peek, consumer: u64, most: usize) {
        let mut wanted = 1;
        self.has_more_unpolled = false;
        while self.unpolled.len() < most {
            let (known, len) = (self.unpolled.len(), wanted.min(most - self.unpolled.len()));
            self.unpolled.extend(
                self.ring.read(memory, consumer + known as u64, len as u64).into_iter().map_while(|cqe| cqe),
            );
            if self.unpolled.len() < known + len {
                return;
            }
            wanted *= 16;
        }
        self.has_more_unpolled = (most as u64) < self.ring.entries();
    }

    /// What is known of it now. One that `is_gone` may have been polled since its latest reading.
    pub fn facts(&mut self, is_gone: bool) -> CqFacts {
        let mut counters = EvdValues::UNKNOWN;
        counters.set(
            EvdCounter::Completions,
            Known::exactly(self.completions).whole_if(!is_gone && !self.ring.can_hide_laps()),
        );
        for (counter, count) in
            [EvdCounter::CompletionErrors, EvdCounter::Flushes].into_iter().zip(self.failures)
        {
            counters.set(
                counter,
                Known { value: count.round() as u64, certainty: self.certainty }.whole_if(!is_gone),
            );
        }
        counters.set(EvdCounter::Unpolled, if is_gone { Known::exactly(0) } else { self.unpolled_count() });
        self.has_news = false;
        let (device, entries) = (self.device.clone(), self.ring.entries() as u32);
        CqFacts { device, address: self.address, entries, is_direct: self.is_direct, is_gone, counters }
    }
}
