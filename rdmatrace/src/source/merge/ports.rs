//! Lists the ports as they were read, with their rates and their changes of state.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use crate::model::{EventKind, GapKind, Id, PORT_MOVED, PORT_REMOVED, Port, Reading};
use crate::source::draft::Draft;
use crate::source::paced::{Meter, Readings, Taken};
use crate::source::ports::PortReading;

/// What is remembered of the ports from round to round.
#[derive(Default)]
pub struct Ports {
    interval: Duration,
    ids: HashMap<(String, u8), Id>,
    meters: HashMap<Id, HashMap<String, Meter>>,
    /// The latest state of each port that could be read.
    states: HashMap<Id, String>,
    has_baseline: bool,
}

impl Ports {
    /// Before the first round.
    pub fn new(interval: Duration) -> Self {
        Self { interval, ..Self::default() }
    }

    /// Takes in the rounds since the frame before.
    pub fn frame(&mut self, draft: &mut Draft, rounds: Readings<Vec<PortReading>>, last: bool) {
        let mut taken = rounds.taken.into_iter().peekable();
        while let Some(Taken { value: readings, .. }) = taken.next() {
            let latest = taken.peek().is_none();
            if latest {
                note_doubts(draft, &readings);
            }
            for reading in readings {
                self.list(draft, reading, latest);
            }
            self.has_baseline = true;
        }
        let health = &mut draft.world.health;
        if rounds.is_stale {
            health.note(
                GapKind::PortsSlow,
                "the card is slow to answer, so port counters lag by more than 5 s",
            );
        } else if last {
            health.withdraw(GapKind::PortsSlow);
        }
    }

    /// Lists a port as it was read. Only the `latest` reading of a frame ends a span of its rates.
    fn list(&mut self, draft: &mut Draft, reading: PortReading, latest: bool) {
        let PortReading { mut port, read_ns, traffic, .. } = reading;
        let id = *self.ids.entry((port.device.clone(), port.port)).or_insert_with(|| draft.new_id());
        if latest || !self.meters.contains_key(&id) {
            let meters = self.meters.entry(id).or_default();
            meters.retain(|name, _| traffic.contains(name));
            for name in traffic {
                let Some(counter) = port.counters.get_mut(&name) else { continue };
                match counter.delta {
                    Some(delta) => {
                        counter.per_s = meters.entry(name).or_default().rate(delta, read_ns, self.interval)
                    }
                    None => _ = meters.remove(&name),
                }
            }
        }
        let state = port.state.clone();
        draft.world.ports.insert(id, Arc::new(Port { id, ..port }));
        let Some(to) = state else { return };
        let from = self.states.insert(id, to.clone());
        if self.has_baseline && from.as_ref() != Some(&to) {
            draft.event(draft.moment(read_ns), id, EventKind::PortState { from, to });
        }
    }
}

/// Says in health which ports have counters that cannot be taken at their word.
fn note_doubts(draft: &mut Draft, readings: &[PortReading]) {
    let has = |reading: &PortReading, state| {
        !matches!(reading.port.state.as_deref(), Some(PORT_REMOVED | PORT_MOVED))
            && reading.port.counters.values().any(|it| it.state == state)
    };
    let mut note = |id, applies: &dyn Fn(&PortReading) -> bool, what| {
        let devices: BTreeSet<&str> =
            readings.iter().filter(|it| applies(it)).map(|it| &*it.port.device).collect();
        match Vec::from_iter(devices).join(", ") {
            none if none.is_empty() => draft.world.health.withdraw(id),
            devices => draft.world.health.note(id, format!("port counters of {devices} {what}")),
        }
    };
    note(
        GapKind::PortCountersReset,
        &|it| it.was_reset,
        "were reset by something else; what they gained just before that is missing",
    );
    note(
        GapKind::PortCountersSaturated,
        &|it| has(it, Reading::Saturated),
        "stand at their greatest value and count no more; `perfquery -R` clears them, for every user",
    );
    note(
        GapKind::PortCountersUnavailable,
        &|it| has(it, Reading::Unavailable),
        "cannot all be read; those that fail are null",
    );
}
