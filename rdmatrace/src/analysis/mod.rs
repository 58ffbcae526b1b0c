//! From frames to a report. Pure: no I/O and no clock, so a recording gives what the live run gave.

pub mod findings;
pub mod fleet;
mod totals;
mod window;

use std::collections::VecDeque;
use std::sync::Arc;

pub use totals::Totals;

use crate::model::{Event, Finding, Frame, Origin, Report, World};

/// The most events that a report lists.
const EVENTS_KEPT: usize = 10_000;

/// All that analysis remembers. A copy is cheap, because objects are shared.
#[derive(Clone, Debug, Default)]
pub struct State {
    pub origin: Origin,
    /// The world after the latest frame.
    pub world: World,
    /// The world one frame earlier.
    pub previous: World,
    /// The world at the start of the window.
    baseline: World,
    events: VecDeque<Arc<Event>>,
    events_omitted: u64,
    findings: findings::Findings,
}

impl State {
    /// The state before the first frame.
    pub fn new(origin: Origin) -> Self {
        Self { origin, ..Self::default() }
    }

    /// Takes in the next frame.
    pub fn step(&mut self, frame: &Frame) {
        self.previous = self.world.clone();
        self.world.apply(frame);
        self.findings.step(self.origin.engine, &self.previous, &self.world, frame);
        self.events.extend(frame.events.iter().cloned().map(Arc::new));
        let excess = self.events.len().saturating_sub(EVENTS_KEPT);
        self.events.drain(..excess);
        self.events_omitted += excess as u64;
    }

    /// Starts a new window at the latest frame. Findings stay.
    pub fn reset(&mut self) {
        self.baseline = self.world.clone();
        self.events.clear();
        self.events_omitted = 0;
    }

    /// This state as it would be after a reset at `start`, an earlier state of the same frames.
    pub fn since(&self, start: &Self) -> Self {
        let seen = |state: &Self| state.events_omitted + state.events.len() as u64;
        let count = seen(self).saturating_sub(seen(start));
        let events: VecDeque<_> =
            self.events.iter().skip(self.events.len().saturating_sub(count as usize)).cloned().collect();
        Self {
            baseline: start.world.clone(),
            events_omitted: count - events.len() as u64,
            events,
            ..self.clone()
        }
    }

    /// The findings so far: the gravest first, and among equals the earliest.
    pub fn findings(&self) -> Vec<Finding> {
        self.findings.list()
    }

    /// The report of the present window.
    pub fn report(&self) -> Report {
        window::report(self)
    }

    /// The same without the lists of EPs, EVDs, SRQs and events, which cost most of the time.
    pub fn summary(&self) -> Report {
        window::summary(self)
    }
}
