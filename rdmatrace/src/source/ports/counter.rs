//! One counter's file, and what it has gained through resets, wraps and failures.

use std::path::PathBuf;

use rdmatrace_common::catalogue::{Concern, Width, greatest};

use crate::model::{PortCounter, PortGroup, PortMetric, Reading};
use crate::source::sysfs;

/// A counter that has moved is read in every round, until it has stood still for this many.
const LIVELY_ROUNDS: u8 = 20;

/// One counter's file.
#[derive(Debug)]
pub struct CounterFile {
    pub path: PathBuf,
    group: PortGroup,
    width: Width,
    pub is_traffic: bool,
    /// The latest value that could be read.
    value: Option<u64>,
    gain: u64,
    /// The reads in a row that failed.
    failures: u32,
    /// The turns to sit out before the next try.
    rest_turns: u32,
    lively_rounds: u8,
    /// Whether something else has set it back.
    pub was_reset: bool,
}

impl CounterFile {
    /// The counter in the file `name`, not yet read.
    pub fn new(path: PathBuf, name: &str, group: PortGroup) -> Self {
        let metric = PortMetric::of_file(name);
        let width = match metric.map(PortMetric::width) {
            // A driver's own counter may share the name of a narrow one, as Soft-RoCE's link_downed does.
            Some(Width::Sticks(_)) if group != PortGroup::Link || name.ends_with("_64") => Width::Wide,
            width => width.unwrap_or(Width::Wide),
        };
        let is_traffic = metric.is_some_and(|metric| metric.concern() == Concern::Traffic);
        // All of mlx5's queue counters have 32 bits. No wider count of errors stands between 2^31 and 2^32 when it is reset.
        let is_narrow =
            width == Width::Wide && group == PortGroup::Diag && !is_traffic && !name.contains("bytes");
        let width = if is_narrow { Width::Wraps(32) } else { width };
        let (value, gain, failures, rest_turns, lively_rounds, was_reset) = Default::default();
        Self { path, group, width, is_traffic, value, gain, failures, rest_turns, lively_rounds, was_reset }
    }

    /// Whether it has moved of late.
    pub fn is_lively(&self) -> bool {
        self.lively_rounds > 0
    }

    /// Has a failing file tried at its next turn, because something has changed.
    pub fn forgive(&mut self) {
        self.rest_turns = 0;
    }

    /// Leaves it at its last value, because its device has gone: a read that failed meanwhile says nothing of it.
    pub fn freeze(&mut self) {
        self.failures *= u32::from(!self.has_worked());
    }

    /// Whether a read has ever worked.
    pub fn has_worked(&self) -> bool {
        self.value.is_some()
    }

    /// Reads it, unless it is failing: some drivers log every failure in the kernel's log.
    pub fn read(&mut self) {
        if self.rest_turns > 0 {
            self.rest_turns -= 1;
            return;
        }
        match sysfs::read(&self.path).map(|text| text.parse()) {
            Ok(Ok(value)) => self.advance(value),
            failure => {
                let is_hopeless = failure.is_err() && !self.has_worked();
                self.rest_turns = if is_hopeless { u32::MAX } else { 4u32.saturating_pow(self.failures) - 1 };
                self.failures += 1;
            }
        }
    }

    fn advance(&mut self, value: u64) {
        let before = self.value.replace(value).unwrap_or(value);
        if let Width::Sticks(bits) | Width::Wraps(bits) = self.width
            && value > greatest(bits)
        {
            self.width = Width::Wide;
        }
        let gain = match self.width {
            _ if value >= before => value - before,
            Width::Wraps(bits) if before - value > greatest(bits - 1) => {
                value.wrapping_sub(before) & greatest(bits)
            }
            _ => {
                self.was_reset = true;
                value
            }
        };
        self.gain = self.gain.saturating_add(gain);
        self.lively_rounds =
            if value == before { self.lively_rounds.saturating_sub(1) } else { LIVELY_ROUNDS };
        self.failures = 0;
    }

    /// What is known of it now.
    pub fn counter(&self) -> PortCounter {
        let value = self.value.filter(|_| self.failures == 0);
        let state = match (value, self.width) {
            (None, _) => Reading::Unavailable,
            (Some(u64::MAX), _) => Reading::Saturated,
            (Some(value), Width::Sticks(bits)) if value == greatest(bits) => Reading::Saturated,
            _ => Reading::Ok,
        };
        let delta = (state == Reading::Ok).then_some(self.gain);
        PortCounter { group: self.group, value, delta, state, at_least: self.gain, per_s: None }
    }
}
