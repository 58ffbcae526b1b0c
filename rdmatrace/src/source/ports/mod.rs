//! Ports, from sysfs: their state, their rate and every counter that they have.

mod counter;
pub mod gids;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::tree::{PortReading, Tree};
use super::Source;
use super::draft::Draft;
use super::paced::{Meter, Paced, Taken};
use super::sysfs::DEVICES;
use super::targets::Targets;
use crate::model::{EventKind, Id, PORT_REMOVED, Port, Reading};

/// The time between two rounds, where they are cheap.
const PERIOD: Duration = Duration::from_millis(500);

/// The source of ports.
pub struct Ports {
    rounds: Paced<Vec<PortReading>>,
    interval: Duration,
    ids: HashMap<(String, u8), Id>,
    meters: HashMap<Id, HashMap<String, Meter>>,
    /// The latest state of each port that could be read.
    states: HashMap<Id, String>,
    has_baseline: bool,
}

/// Refuses what is plainly no sysfs. An empty folder passes, as `sim` may be about to fill it.
fn check_root(root: &Path) -> Result<()> {
    if root == Path::new("/sys") {
        return Ok(());
    }
    let remedy = format!(
        "give --sysfs-root the folder that holds {DEVICES}: /sys, a copy of it, or the DIR of `rdmatrace sim`"
    );
    let mut entries = fs::read_dir(root).with_context(|| format!("{remedy}; {root:?} cannot be read"))?;
    ensure!(entries.next().is_none() || root.join("class").is_dir(), "{root:?} has no {DEVICES}; {remedy}");
    Ok(())
}

/// Every port under `root`, read once.
pub fn snapshot(root: &Path) -> Result<Vec<Port>> {
    check_root(root)?;
    Ok(Tree::new(root.to_owned(), PERIOD).read(false).into_iter().map(|reading| reading.port).collect())
}

impl Ports {
    /// Reads the baseline of every port under `root`, and goes on reading on a thread of its own.
    pub fn open(root: &Path, interval: Duration) -> Result<Self> {
        check_root(root)?;
        let mut tree = Tree::new(root.to_owned(), interval);
        let rounds = Paced::start("ports", interval, PERIOD, move |last| tree.read(last))
            .context("cannot start the thread that reads ports")?;
        let (ids, meters, states) = Default::default();
        Ok(Self { rounds, interval, ids, meters, states, has_baseline: false })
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
        reading.port.state.as_deref() != Some(PORT_REMOVED)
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
        "port-counters-reset",
        &|it| it.was_reset,
        "were reset by something else; what they gained just before that is missing",
    );
    note(
        "port-counters-saturated",
        &|it| has(it, Reading::Saturated),
        "stand at their greatest value and count no more; `perfquery -R` clears them, for every user",
    );
    note(
        "port-counters-unavailable",
        &|it| has(it, Reading::Unavailable),
        "cannot all be read; those that fail are null",
    );
}

impl Source for Ports {
    fn sample(&mut self, draft: &mut Draft, _: &mut Targets, last: bool) {
        let mut rounds = self.rounds.take(last).into_iter().peekable();
        while let Some(Taken { value: readings, .. }) = rounds.next() {
            let latest = rounds.peek().is_none();
            if latest {
                note_doubts(draft, &readings);
            }
            readings.into_iter().for_each(|reading| self.list(draft, reading, latest));
            self.has_baseline = true;
        }
        if self.rounds.is_stale() {
            draft
                .world
                .health
                .note("ports-slow", "the card is slow to answer, so port counters lag by more than 5 s");
        } else if last {
            draft.world.health.withdraw("ports-slow");
        }
    }
}
