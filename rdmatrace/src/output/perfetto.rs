//! Runs as counter tracks, events and findings, in Chrome's trace format. It is written frame by frame.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Write};

use serde_json::{Value, json};

use super::Pattern;
use crate::analysis::{State, Totals};
use crate::model::*;

/// How many QPs of a run have tracks of their own: the first to move. The others count in their IA's.
const QPS_TRACKED: usize = 64;

/// A trace that is being written.
pub struct Trace<'a, W> {
    out: W,
    pattern: &'a Pattern,
    /// The moment that is zero in the trace, in nanoseconds since 1970.
    zero_unix_ns: u64,
    is_empty: bool,
    /// How many groups of tracks there are. Pids repeat between hosts, so the trace has its own numbers.
    groups_made: u32,
    run: Run,
}

/// What is remembered of the run at hand.
#[derive(Default)]
struct Run {
    /// The group of each process, and under none that of the host.
    groups: HashMap<Option<Id>, u32>,
    totals: Option<BTreeMap<Id, Totals>>,
    qps: HashSet<Id>,
    /// The latest value of each track that is not zero.
    values: HashMap<(u32, String), f64>,
    /// When the window began.
    from_ns: Option<u64>,
}

impl<'a, W: Write> Trace<'a, W> {
    /// Begins a trace with the counters that `pattern` selects.
    pub fn begin(mut out: W, pattern: &'a Pattern, zero_unix_ns: u64) -> io::Result<Self> {
        write!(out, r#"{{"displayTimeUnit":"ms","traceEvents":["#)?;
        Ok(Self { out, pattern, zero_unix_ns, is_empty: true, groups_made: 0, run: Run::default() })
    }

    /// Ends the trace.
    pub fn end(mut self) -> io::Result<()> {
        writeln!(self.out, "\n]}}")?;
        self.out.flush()
    }

    fn put(&mut self, event: &Value) -> io::Result<()> {
        self.out.write_all(if std::mem::take(&mut self.is_empty) { b"\n" } else { b",\n" })?;
        Ok(serde_json::to_writer(&mut self.out, event)?)
    }

    fn micros(&self, state: &State, time_ns: u64) -> u64 {
        state.origin.started_unix_ns.saturating_sub(self.zero_unix_ns).saturating_add(time_ns) / 1000
    }

    /// The group of the process that has the object `id`, or else the host's.
    fn group(&mut self, state: &State, id: Option<Id>) -> io::Result<u32> {
        let State { world, origin, .. } = state;
        let process = id.and_then(|id| world.process_of(id));
        let key = process.map(|process| process.id);
        if let Some(group) = self.run.groups.get(&key) {
            return Ok(*group);
        }
        let name = match process.map(|process| (&process.comm, process.pid)) {
            Some((comm, Some(pid))) => format!("{} {comm} (pid {pid})", origin.host),
            Some((comm, None)) => format!("{} {comm} (kernel)", origin.host),
            None => format!("{} ports", origin.host),
        };
        self.groups_made += 1;
        let group = self.groups_made;
        self.run.groups.insert(key, group);
        self.put(&json!({ "ph": "M", "name": "process_name", "pid": group, "args": { "name": name } }))?;
        Ok(group)
    }

    /// Sets a track for the latest interval. A track begins when it first moves.
    fn set(&mut self, state: &State, group: u32, track: String, value: f64) -> io::Result<()> {
        let key = (group, track);
        if self.run.values.get(&key).copied().unwrap_or(0.0) == value {
            return Ok(());
        }
        let ts = self.micros(state, state.previous.time_ns);
        self.put(&json!({ "ph": "C", "name": key.1, "pid": group, "ts": ts, "args": { "value": value } }))?;
        match value {
            0.0 => self.run.values.remove(&key),
            _ => self.run.values.insert(key, value),
        };
        Ok(())
    }

    /// Draws counters as rates, and levels as they are.
    fn draw<C: Counter, const N: usize>(
        &mut self,
        state: &State,
        (group, prefix): (u32, &str),
        gained: Values<C, N>,
    ) -> io::Result<()> {
        use rdmatrace_common::catalogue::Class;
        for (counter, value) in gained.iter() {
            let row = counter.definition();
            let name = format!("{}{}", row.name, value.certainty.suffix());
            if value.exact().is_none() {
                self.lose(state, group, &format!("{prefix} {}", row.name))?;
            }
            match value.best().filter(|_| self.pattern.selects(row.name, row.dapl)) {
                Some(gain) if row.class == Class::Counter => self.rate(state, group, prefix, &name, gain)?,
                Some(level) if row.class == Class::Level => {
                    self.set(state, group, format!("{prefix} {name}"), level as f64)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Ends the track of a counter that has become unknown. The format has no gaps, so an instant tells it from zero.
    fn lose(&mut self, state: &State, group: u32, name: &str) -> io::Result<()> {
        for track in [name.to_owned(), format!("{name}/s")] {
            if self.run.values.contains_key(&(group, track.clone())) {
                let ts = self.micros(state, state.previous.time_ns);
                self.put(&instant("health", &format!("{track} is unknown from here"), group, ts, json!({})))?;
                self.set(state, group, track, 0.0)?;
            }
        }
        Ok(())
    }

    fn rate(&mut self, state: &State, group: u32, prefix: &str, name: &str, gain: u64) -> io::Result<()> {
        let seconds = (state.world.time_ns - state.previous.time_ns) as f64 / 1e9;
        self.set(state, group, format!("{prefix} {name}/s"), gain as f64 / seconds)
    }

    /// Adds `frame`, which `state` has just taken in.
    pub fn frame(&mut self, state: &State, frame: &Frame) -> io::Result<()> {
        self.run.from_ns.get_or_insert(state.previous.time_ns);
        for event in &frame.events {
            let group = self.group(state, event.subject.object)?;
            let (name, ts) = (event.what.to_string(), self.micros(state, event.time_ns));
            self.put(&instant("event", &name, group, ts, json!(event)))?;
        }
        if state.world.time_ns > state.previous.time_ns {
            self.draw_ias(state)?;
            self.draw_qps(state, frame)?;
            self.draw_ports(state)?;
        }
        Ok(())
    }

    fn draw_ias(&mut self, state: &State) -> io::Result<()> {
        let State { world, previous, .. } = state;
        let (now, before) = (Totals::by_ia(world), self.run.totals.take());
        let before = before.unwrap_or_else(|| Totals::by_ia(previous));
        for (ia, now) in world.ias.values().zip(now.values()) {
            let (group, then) =
                (self.group(state, Some(ia.id))?, before.get(&ia.id).unwrap_or(&Totals::NONE));
            let own = previous.ias.get(&ia.id).map_or(ia.counters, |then| ia.counters.since(&then.counters));
            self.draw(state, (group, &ia.device), own)?;
            self.draw(state, (group, &ia.device), now.eps.since(&then.eps))?;
            self.draw(state, (group, &format!("{} CQs", ia.device)), now.evds.since(&then.evds))?;
            self.draw(state, (group, &format!("{} SRQs", ia.device)), now.srqs.since(&then.srqs))?;
            for (name, per_s) in [("packets_tx", now.packets.tx_per_s), ("packets_rx", now.packets.rx_per_s)]
            {
                if let Some(per_s) = per_s.filter(|_| self.pattern.selects(name, &[])) {
                    let known = Known::exactly(per_s).whole_if(!now.packets.may_have_wrapped);
                    self.set(
                        state,
                        group,
                        format!("{} {name}{}/s", ia.device, known.certainty.suffix()),
                        per_s as f64,
                    )?;
                }
            }
        }
        self.run.totals = Some(now);
        Ok(())
    }

    fn draw_qps(&mut self, state: &State, frame: &Frame) -> io::Result<()> {
        let State { world, previous, .. } = state;
        let moves = |it: &EpActivity| (it.counters.tx_bytes() + it.counters.rx_bytes()).value > 0;
        for activity in frame.activity.iter().filter(|activity| moves(activity)) {
            if self.run.qps.len() < QPS_TRACKED {
                self.run.qps.insert(activity.id);
            }
        }
        let mut ids: Vec<Id> = self.run.qps.iter().copied().collect();
        ids.sort_unstable();
        for id in ids {
            let (Some(ep), Some(ia), Some(now)) =
                (world.eps.get(&id), world.ia_of(id), world.activity.get(&id))
            else {
                continue;
            };
            let gained =
                previous.activity.get(&id).map_or(now.counters, |then| now.counters.since(&then.counters));
            let (group, prefix) =
                (self.group(state, Some(id))?, format!("{} QP {} (id {})", ia.device, ep.qp_num, id.0));
            for (name, gain) in [("tx_bytes", gained.tx_bytes()), ("rx_bytes", gained.rx_bytes())] {
                if let Some(value) = gain.best().filter(|_| self.pattern.selects(name, &[])) {
                    self.rate(state, group, &prefix, &format!("{name}{}", gain.certainty.suffix()), value)?;
                }
            }
        }
        Ok(())
    }

    fn draw_ports(&mut self, state: &State) -> io::Result<()> {
        let seconds = (state.world.time_ns - state.previous.time_ns) as f64 / 1e9;
        for now in state.world.ports.values() {
            let gained =
                state.previous.ports.get(&now.id).map_or_else(|| (**now).clone(), |then| now.since(then));
            let port = gained.steadied(seconds);
            let (group, prefix) = (self.group(state, None)?, format!("{}/{}", port.device, port.port));
            let bytes = [("tx_bytes", port.tx_bytes), ("rx_bytes", port.rx_bytes)];
            let files = port.counters.iter().map(|(file, counter)| (file.as_str(), counter.delta));
            for (name, gain) in bytes.into_iter().chain(files) {
                if let Some(gain) = gain.filter(|_| self.pattern.selects(name, &[])) {
                    self.rate(state, group, &prefix, name, gain)?;
                }
            }
        }
        Ok(())
    }

    /// Ends a run: adds the findings of its window, and brings its tracks to zero.
    pub fn end_run(&mut self, state: &State) -> io::Result<()> {
        let from_ns = self.run.from_ns.unwrap_or(0);
        for finding in state.findings().iter().filter(|finding| finding.time_ns >= from_ns) {
            let group = self.group(state, finding.subject.object)?;
            let name = format!("{} {}", finding.severity.name(), finding.id);
            self.put(&instant("finding", &name, group, self.micros(state, finding.time_ns), json!(finding)))?;
        }
        let mut tracks: Vec<_> = std::mem::take(&mut self.run).values.into_keys().collect();
        tracks.sort_unstable();
        let ts = self.micros(state, state.world.time_ns);
        tracks.into_iter().try_for_each(|(group, track)| {
            self.put(&json!({ "ph": "C", "name": track, "pid": group, "ts": ts, "args": { "value": 0 } }))
        })
    }
}

fn instant(category: &str, name: &str, group: u32, ts: u64, args: Value) -> Value {
    json!({ "ph": "i", "s": "p", "cat": category, "name": name, "pid": group, "tid": group, "ts": ts, "args": args })
}
